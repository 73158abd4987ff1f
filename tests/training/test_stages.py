import copy

import pytest
import torch

from unhaze.config import override
from unhaze.data.corpus import find_examples
from unhaze.data.sampler import Sampler
from unhaze.storage import Location
from unhaze.training.job import StageJob, build_stage
from unhaze.training.loop import Trainer
from unhaze.training.presets import preset
from unhaze.training.stages.critic import compute_roc_auc

CPU = torch.device("cpu")
PREDICTOR_PARTS = {"vqgan.encoder", "predictor", "fusions", "head"}
PROMPT_PARTS = {"vqgan.encoder", "transformer", "to_latent", "fusions", "head"}


def get_part_name(name):
    return ".".join(name.split(".")[: 2 if name.startswith("vqgan.") else 1])


def create_trainer(photos, family, stage, changes):
    recipe = override(preset(family, "tiny"), changes)
    examples = find_examples(Location.parse(photos))
    trainer = Trainer(build_stage(StageJob(stage, recipe, examples, Location.parse("unused"))), CPU)
    return trainer, Sampler(examples, recipe.data, 0, pytest.fail)


@pytest.mark.parametrize(
    ("family", "stage", "changes", "trained"),
    [
        ("ipc", "vqgan", {}, {"vqgan.encoder", "vqgan.codebook", "vqgan.decoder"}),
        ("ipc", "predictor", {"predictor.end_to_end": False}, PREDICTOR_PARTS),
        ("ipc", "predictor", {}, PREDICTOR_PARTS | {"vqgan.decoder"}),
        ("ipc", "critic", {}, {"critic"}),
        ("selfpromer", "prompt", {"prompt.end_to_end": False, "prompted_share": 1.0}, PROMPT_PARTS),
        ("depth", "depth", {"depth.lr": 3e-3}, {"source"}),
    ],
)
def test_a_stage_lowers_its_loss_and_leaves_frozen_weights_alone(
    clear_photos, family, stage, changes, trained
):
    trainer, sampler = create_trainer(clear_photos, family, stage, changes)
    before = copy.deepcopy(trainer.stage.state_dict())
    losses = [trainer.run_step(step, [sampler.load_batch(range(4), CPU)])["loss"] for step in range(15)]

    assert losses[-1] < 0.97 * losses[0]
    after = trainer.stage.state_dict()
    moved = {
        name for name, _ in trainer.stage.named_parameters() if not torch.equal(before[name], after[name])
    }
    assert {get_part_name(name.removeprefix("model.")) for name in moved} == trained


def test_the_critic_learns_from_samples_at_temperature_two(clear_photos, monkeypatch):
    temperatures = []

    def sample(logits, temperature, uniform):
        temperatures.append(temperature)
        return logits.argmax(-1)

    monkeypatch.setattr("unhaze.training.stages.critic.sample_codes", sample)
    trainer, sampler = create_trainer(clear_photos, "ipc", "critic", {})
    trainer.run_step(0, [sampler.load_batch(range(4), CPU)])
    assert temperatures == [2]


def test_unused_codes_are_restarted(clear_photos):
    trainer, sampler = create_trainer(clear_photos, "ipc", "vqgan", {"vqgan.steps": 100})
    codes = trainer.stage.model.vqgan.codebook.weight
    codes.data[1:] = codes.data[0]  # ties go to the first, so the rest start dead
    use = [trainer.run_step(step, [sampler.load_batch(range(4), CPU)])["codebook_use"] for step in range(45)]
    assert use[0] == 1 / 32
    assert use[-1] > 0.3


def test_area_under_roc():
    scores = torch.tensor([0.1, 0.4, 0.35, 0.8])
    assert compute_roc_auc(scores, torch.tensor([False, False, True, True])) == 0.75
    assert compute_roc_auc(scores, torch.ones(4, dtype=torch.bool)) == 0.5


def test_boldness_charges_more_for_too_little_contrast_than_for_too_much(clear_photos):
    stage = create_trainer(clear_photos, "ipc", "predictor", {"predictor.losses.boldness": 0.5})[0].stage
    pattern = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    flat, harsh = (
        stage.compute_image_losses(each * pattern, 0.2 * pattern)["contrast"] for each in (0.1, 0.3)
    )
    assert flat / harsh == pytest.approx(3, abs=0.05)
