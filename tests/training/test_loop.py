import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ROOT, find_free_port, run_cli
from tests.training.runs import EVERY_LOSS, STAGES, load_last_checkpoint, read_run_model, steps, tiny
from unhaze.config import override
from unhaze.data.corpus import find_examples
from unhaze.data.sampler import Sampler
from unhaze.errors import TrainingError
from unhaze.storage import Location
from unhaze.training import ranks
from unhaze.training.checkpoints import Checkpoints
from unhaze.training.job import StageJob, build_stage, run_stage
from unhaze.training.loop import Trainer
from unhaze.training.presets import preset
from unhaze.training.recipe import StageConfig
from unhaze.training.reporter import Reporter

CPU = torch.device("cpu")


class Crash(Exception):
    pass


class CrashingReporter(Reporter):
    def __init__(self, step):
        self.step, self.began = step, None

    def on_stage_start(self, stage, step, steps):
        self.began = step

    def on_progress(self, step, metrics):
        if step == self.step:
            raise Crash


def create_job(photos, directory, stage, changes, family="ipc", name="tiny"):
    recipe = override(preset(family, name), changes)
    return StageJob(stage, recipe, find_examples(Location.parse(photos)), Location.parse(directory))


def run_first_step(job, pieces):
    trainer = Trainer(build_stage(job), CPU)
    sampler = Sampler(job.examples, job.recipe.data, 0, pytest.fail)
    metrics = trainer.run_step(1, [sampler.load_batch(piece, CPU) for piece in pieces])
    gradients = [weight.grad.flatten() for weight in trainer.stage.parameters() if weight.grad is not None]
    return metrics, torch.cat(gradients)


@pytest.mark.parametrize(
    ("family", "stage", "changes"),
    [*(("ipc", stage, EVERY_LOSS) for stage in STAGES), ("selfpromer", "prompt", {}), ("depth", "depth", {})],
)
def test_twenty_steps_equal_ten_and_a_resume(clear_photos, tmp_path, family, stage, changes):
    whole = create_job(clear_photos, tmp_path / "whole", stage, changes, family)
    # Validation must leave no trace either.
    broken = create_job(clear_photos, tmp_path / "broken", stage, changes | {"run.validate_every": 6}, family)
    run_stage(whole, CPU, Reporter())
    with pytest.raises(Crash):
        run_stage(broken, CPU, CrashingReporter(15))
    run_stage(broken, CPU, resumed := CrashingReporter(None))

    assert resumed.began == 10
    assert read_run_model(broken.directory) == read_run_model(whole.directory)
    ends = [Checkpoints(job.directory / "checkpoints", 2).load_latest() for job in (whole, broken)]
    torch.testing.assert_close(*(end["stage"] for end in ends), rtol=0, atol=0)


@pytest.mark.parametrize("stage", STAGES)
def test_accumulation_matches_the_plain_batch(clear_photos, stage):
    job = create_job(clear_photos, "unused", stage, EVERY_LOSS)
    metrics, gradient = run_first_step(job, [range(4)])
    summed_metrics, summed = run_first_step(job, [range(3), range(3, 4)])
    assert summed_metrics["loss"] == pytest.approx(metrics["loss"], rel=1e-4)
    assert (summed - gradient).norm() < 1e-3 * gradient.norm()


def test_a_corpus_beyond_the_cache_streams(clear_photos):
    job = create_job(clear_photos, "unused", "vqgan", {})
    cached, streamed = (Sampler(job.examples, job.recipe.data, 0, pytest.fail, limit) for limit in (2**30, 1))
    expected = cached.load_batch(range(16), CPU).image
    assert torch.equal(streamed.load_batch(range(16), CPU).image, expected)
    assert len(streamed._cache) == 1


@given(st.integers(1, 5), st.integers(1, 9), st.integers(0, 10), st.integers(0, 1000))
def test_ranks_and_pieces_cover_a_batch_once(world, share, limit, step):
    config, pieces = StageConfig(batch=world * share, micro_batch=limit), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "get_world_size", lambda: world)
        for rank in range(world):
            patch.setattr(ranks, "get_rank", lambda rank=rank: rank)
            pieces += ranks.split_micro_batches(step, config)
    assert [each for piece in pieces for each in piece] == [
        step * config.batch + n for n in range(config.batch)
    ]
    assert max(map(len, pieces)) <= (limit or share)


def test_two_ranks_under_torchrun_match_one(clear_photos, tmp_path):
    # A low rate keeps rounding from tipping a choice of code, which would part the two runs.
    changes = EVERY_LOSS | steps(3) | {f"{stage}.lr": 1e-6 for stage in STAGES}
    changes |= {f"{stage}.discriminator_lr": 1e-6 for stage in STAGES}
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launch += [f"--master-port={find_free_port()}", "-m", "tests.training.each_rank", tmp_path]
    two = tiny(clear_photos, tmp_path / "two", changes | {"predictor.micro_batch": 1})
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    done = subprocess.run(
        [*launch, "train", "ipc", *two],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The model is in") == 1
    assert (
        run_cli("train", "ipc", "--local", "--device=cpu", *tiny(clear_photos, tmp_path / "one", changes))
        == 0
    )

    for stage in STAGES:
        held = [torch.load(tmp_path / f"{stage}-{rank}.pt") for rank in range(2)]
        torch.testing.assert_close(*held, rtol=0, atol=0)
        # The optimisers' running means hold every step's gradient.
        one, two = (get_mean_gradients(load_last_checkpoint(tmp_path / run, stage)) for run in ("one", "two"))
        assert len(one) == len(two)
        for alone, shared in zip(one, two, strict=True):
            assert (alone - shared).norm() < 1e-3 * alone.norm()


def get_mean_gradients(checkpoint):
    states = [optimizer["state"].values() for optimizer in checkpoint["optimizers"]]
    return [
        torch.cat([each.get("exp_avg", each.get("velocity")).flatten() for each in state]) for state in states
    ]


def test_a_loss_that_is_not_finite_spoils_no_checkpoint(clear_photos, tmp_path, monkeypatch):
    def inject_nan(stage, step):
        if step == 19:
            stage.model.vqgan.codebook.weight.data.fill_(torch.nan)

    job = create_job(clear_photos, tmp_path, "vqgan", {})
    monkeypatch.setattr("unhaze.training.stages.vqgan.VQGANStage.on_step_start", inject_nan)
    with pytest.raises(TrainingError, match="not finite at step 20: loss"):
        run_stage(job, CPU, Reporter())
    saved = Checkpoints(job.directory / "checkpoints", 2).load_latest()
    assert saved["step"] == 10
    assert all(tensor.isfinite().all() for tensor in saved["stage"].values())
    assert not job.result.exists()


@pytest.mark.parametrize(
    "damage", [lambda whole: whole[: len(whole) // 2], lambda whole: whole[:2000] + bytes(99) + whole[2099:]]
)
def test_old_checkpoints_are_pruned_and_damaged_ones_never_used(tmp_path, damage):
    checkpoints = Checkpoints(Location.parse(tmp_path), keep=2)
    (tmp_path / ".unhaze-0.partial").write_bytes(b"left by a kill")
    for step in (10, 20, 30):
        newest = checkpoints.save(step, {"stage": torch.ones(2000)})
    assert sorted(os.listdir(tmp_path)) == ["step-000000020.pt", "step-000000030.pt"]
    newest.write(damage(newest.read()))
    assert checkpoints.load_latest()["step"] == 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "stage", "losses"),
    [
        ("ipc", "vqgan", {"pixel", "perceptual", "adversarial", "discriminator", "code", "semantic"}),
        ("ipc", "predictor", {"pixel", "perceptual", "adversarial", "discriminator", "code", "latent"}),
        ("ipc", "critic", {"critic"}),
        ("selfpromer", "prompt", {"pixel", "ssim", "perceptual", "adversarial", "discriminator", "code"}),
    ],
)
def test_each_stage_of_the_paper_presets_takes_a_step(clear_photos, family, stage, losses):
    changes = {"networks.pretrained": False, "data.size": 32, f"{stage}.adversarial_from": 0}
    changes |= {"depth_model": "depth"} if family == "selfpromer" else {}
    job = create_job(clear_photos, "unused", stage, changes, family, "paper")
    assert job.recipe.networks.backbone.startswith("vgg19")
    metrics, gradient = run_first_step(job, [range(1)])
    assert {
        name.removeprefix("loss/") for name in metrics if name.startswith("loss/") and metrics[name]
    } == losses
    assert gradient.norm() > 0


@pytest.mark.gpu
def test_a_gpu_trains_in_mixed_precision(clear_photos):
    job, gpu = create_job(clear_photos, "unused", "predictor", EVERY_LOSS), torch.device("cuda", 0)
    batch = Sampler(job.examples, job.recipe.data, 0, pytest.fail).load_batch(range(4), gpu)
    loss = Trainer(build_stage(job), gpu).run_step(1, [batch])["loss"]
    assert loss == pytest.approx(run_first_step(job, [range(4)])[0]["loss"], rel=0.1)
