"""`unhaze train --local`: its options, and what a rerun does."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import create_hazy_scene, create_scene, find_free_port, run_cli
from tests.training.runs import STAGES, read_run_model, steps, tiny
from unhaze import Dehazer
from unhaze.data.corpus import find_examples
from unhaze.data.sampler import Sampler
from unhaze.data.scenes import DataConfig
from unhaze.errors import StorageError
from unhaze.model_resolver import resolve_model

SHORT = steps(2)


def train(data, out, *options, changes=SHORT, family="ipc"):
    return run_cli("train", family, "--local", "--device=cpu", *tiny(data, out, changes), *options)


def read_recorded_values(out):
    return json.loads((out / "recipe.json").read_text())["recipe"]


def list_modification_times(directory):
    return {file: file.stat().st_mtime_ns for file in directory.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def finished_run(clear_photos, tmp_path_factory):
    torch.set_num_threads(1)
    out = tmp_path_factory.mktemp("finished")
    assert train(clear_photos, out) == 0
    return out


@pytest.fixture
def out(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "out")


def test_a_rerun_skips_finished_stages_and_may_change_how_it_runs(clear_photos, out):
    before = list_modification_times(out / "stages")
    assert train(clear_photos, out, "--set=run.log_every=1", "--set=critic.micro_batch=1") == 0
    assert list_modification_times(out / "stages") == before


def test_a_changed_recipe_is_refused_by_its_keys(clear_photos, out, capsys):
    assert train(clear_photos, out, "--set=seed=3", "--set=critic.steps=9") == 2
    assert "critic.steps (2 -> 9), seed (0 -> 3)" in capsys.readouterr().err


def test_data_may_move_or_grow_but_not_be_swapped(clear_photos, out, tmp_path, capsys):
    moved = shutil.copytree(clear_photos, tmp_path / "moved")
    assert train(moved, out) == 0
    (moved / "clear" / "0.png").unlink()
    assert train(moved, out) == 2
    assert "--data" in capsys.readouterr().err
    assert train(moved, tmp_path / "new", "--stage=vqgan") == 0
    (moved / "clear" / "1.png").unlink()
    assert train(moved, tmp_path / "new") == 0
    assert "photos were added to or taken from" in capsys.readouterr().err


def test_a_run_that_saved_nothing_binds_nothing(clear_photos, tmp_path):
    assert train(clear_photos, tmp_path, "--set=vqgan.losses.pixel=.inf") == 2
    assert train(clear_photos, tmp_path) == 0


def test_another_model_is_never_replaced(clear_photos, finished_run, tmp_path, capsys):
    shutil.copytree(finished_run / "model", tmp_path / "model")
    assert train(clear_photos, tmp_path, "--from", tmp_path / "model") == 2
    assert "would replace" in capsys.readouterr().err


def test_stage_by_stage_equals_all_at_once(clear_photos, finished_run, tmp_path):
    for stage in STAGES:
        assert train(clear_photos, tmp_path, "--stage", stage) == 0
        assert read_run_model(tmp_path) == read_run_model(finished_run / "stages" / stage)


def test_one_stage_from_given_weights(clear_photos, finished_run, tmp_path, capsys):
    assert train(clear_photos, tmp_path, "--stage=critic", "--from", finished_run / "model") == 0
    before, after = read_run_model(finished_run).load_tensors(), read_run_model(tmp_path).load_tensors()
    assert {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])} == {"critic"}
    assert train(clear_photos, tmp_path, "--from", finished_run / "model") == 2
    assert "a critic stage that did not start from predictor" in capsys.readouterr().err


def test_fine_tuning_on_pairs_and_clear_photos_keeps_the_network_and_its_codebook(tmp_path):
    for key, pixels in {
        "clear/0001.png": create_scene(seed=1),
        "hazy/0001_0.8_0.2.jpg": create_hazy_scene(seed=1),
        "clear/01_GT.png": create_scene(seed=2),
        "hazy/01_hazy.png": create_hazy_scene(seed=2),
        "clear/alone.png": create_scene(seed=3),
    }.items():
        (tmp_path / "data" / key).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "data" / key)
    out = tmp_path / "out"
    assert train(tmp_path / "data", out, "--from=ipc") == 0

    original, tuned = resolve_model("ipc"), read_run_model(out)
    assert sorted(stage.name for stage in (out / "stages").iterdir()) == ["critic", "predictor"]
    assert tuned.weights != original.weights
    assert torch.equal(
        *(model.load_tensors()["vqgan.codebook.weight"].float() for model in (original, tuned))
    )
    assert [file.name for file in list_modification_times(out / "depth-maps")] == ["alone.png.png"]


def test_selfpromer_starts_from_an_ipc_model(clear_photos, finished_run, tmp_path):
    changes = {"prompt.steps": 2, "depth_model": "depth"}
    assert (
        train(clear_photos, tmp_path, "--from", finished_run / "model", family="selfpromer", changes=changes)
        == 0
    )
    assert [stage.name for stage in (tmp_path / "stages").iterdir()] == ["prompt"]
    codes = [
        read_run_model(run).load_tensors()["vqgan.codebook.weight"].half() for run in (finished_run, tmp_path)
    ]
    assert torch.equal(*codes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_file_as_windows_saves_it(clear_photos, tmp_path, encoding):
    file = tmp_path / "recipe.yaml"
    file.write_text(
        "# café\nvqgan:\n  lr: 1e-4\n  steps: 7\nseed: 5\ncritic.lr: 2E-3\n", encoding, newline="\r\n"
    )
    assert train(clear_photos, tmp_path / "out", "--recipe", file, "--stage=vqgan") == 0
    values = read_recorded_values(tmp_path / "out")
    assert [values[key] for key in ("vqgan.lr", "critic.lr", "seed", "vqgan.steps")] == [1e-4, 2e-3, 5, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stage=decoder"], "choose from vqgan, predictor, critic"),
        (["--stage=critic"], "train vqgan first, or give --from"),
        (["--from=nowhere"], "no model at nowhere"),
        (["--register=a/b"], "cannot register a model as 'a/b'"),
        (["--workers=2"], "are for Ray"),
        (["--set=data.size=30"], "data.size must be a multiple of"),
        (["--recipe=absent.yaml"], "no such file"),
        (["--recipe=list.yaml"], "must hold lines of `key: value`"),
        (["--out=runtime_resources/working_dir_files/job/out"], "which Ray deletes"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(
    clear_photos, tmp_path, monkeypatch, capsys, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "list.yaml").write_text("- seed")
    assert train(clear_photos, "out", *options) == 2
    assert message in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["list.yaml"]


def test_missing_depth_maps_are_estimated_once_and_kept_out_of_the_data(clear_photos, tmp_path, capsys):
    data, out = shutil.copytree(clear_photos / "clear", tmp_path / "data"), tmp_path / "out"
    (data / "bad.jpg").write_text("no")
    given = list_modification_times(data)
    assert train(data, out, "--stage=vqgan") == 0
    assert capsys.readouterr().err.count("skipped") == 1
    maps = list_modification_times(out / "depth-maps")
    assert len(maps) == 8
    assert all(np.ptp(np.asarray(Image.open(file))) > 10_000 for file in maps)

    assert train(data, out) == 0
    assert (list_modification_times(data), list_modification_times(out / "depth-maps")) == (given, maps)


def test_a_run_inside_its_data_does_not_train_on_its_own_maps(clear_photos, tmp_path):
    data = shutil.copytree(clear_photos / "clear", tmp_path / "data")
    assert train(data, data / "run", "--stage=vqgan") == train(data, data / "run") == 0
    assert len(list_modification_times(data / "run" / "depth-maps")) == 8


def test_a_depth_model_needs_maps_and_can_then_make_them(clear_photos, tmp_path, capsys):
    changes = {"depth.steps": 2}
    assert train(clear_photos / "clear", tmp_path / "depth", family="depth", changes=changes) == 2
    assert "learns from depth maps" in capsys.readouterr().err
    assert train(clear_photos, tmp_path / "depth", family="depth", changes=changes) == 0
    assert train(clear_photos / "clear", tmp_path / "out", "--depth-model", tmp_path / "depth" / "model") == 0
    assert [each.name for each in (tmp_path / "out" / "depth-maps").iterdir()] == [
        read_run_model(tmp_path / "depth").digest
    ]


def test_data_and_run_in_a_bucket(clear_photos, finished_run, bucket):
    for file in list_modification_times(clear_photos):
        (bucket / "data" / str(file.relative_to(clear_photos))).write(file.read_bytes())
    assert train(bucket / "data", bucket / "run") == 0
    assert read_run_model(bucket / "run") == read_run_model(finished_run)
    assert (bucket / "run/stages/critic/checkpoints").list_keys() == ["step-000000002.pt"]
    assert Dehazer(str(bucket / "run/model"))(create_hazy_scene()).shape == create_hazy_scene().shape


def test_an_outage_of_the_bucket_is_not_blamed_on_photos(clear_photos, bucket, monkeypatch):
    (bucket / "a.png").write((clear_photos / "clear" / "0.png").read_bytes())
    sampler = Sampler(find_examples(bucket), DataConfig(size=16), 0, pytest.fail)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")
    with pytest.raises(StorageError, match="cannot read"):
        sampler.load_batch([0], torch.device("cpu"))


def test_a_run_that_was_begun_before_a_key_existed_carries_on(finished_run, clear_photos, tmp_path):
    out = shutil.copytree(finished_run, tmp_path / "older")
    record = json.loads((out / "recipe.json").read_text())
    del record["recipe"]["predictor.losses.contrast"]
    (out / "recipe.json").write_text(json.dumps(record))
    shutil.rmtree(out / "stages/critic")
    assert train(clear_photos, out) == 0
    assert resolve_model(out / "model") == resolve_model(finished_run / "model")


def test_rejected_credentials_stop_training_instead_of_skipping_photos(clear_photos, bucket, monkeypatch):
    (bucket / "a.png").write((clear_photos / "clear" / "0.png").read_bytes())
    sampler = Sampler(find_examples(bucket), DataConfig(size=16), 0, pytest.fail)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "expired")
    with pytest.raises(StorageError, match="cannot read"):
        sampler.load_batch([0], torch.device("cpu"))
