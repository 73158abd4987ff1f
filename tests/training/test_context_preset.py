"""The `context` presets, reduced to a size that trains in seconds."""

import shutil

import pytest
import torch
from PIL import Image

from tests.support import create_hazy_scene, create_scene, run_cli
from tests.training.runs import read_run_model
from unhaze import Dehazer
from unhaze.model_resolver import resolve_model
from unhaze.pipelines.train_plan import choose_default_preset
from unhaze.storage import Location

SMALL = {
    "networks.pretrained": False,
    "model.context.backbone": "test_efficientnet",
    "model.working_size": 64,
    "data.size": 64,
    "data.validation_images": 2,
}
SMALL_STAGES = {"ipc": ("vqgan", "predictor", "critic"), "selfpromer": ("prompt",)}


def train_small(family, data, output_directory, *options):
    changes = SMALL | {f"{stage}.{key}": 4 for stage in SMALL_STAGES[family] for key in ("steps", "batch")}
    if family == "ipc":
        changes |= {"model.predictor.window": 2, "model.critic.window": 2}
    assignments = [f"--set={key}={value}" for key, value in changes.items()]
    arguments = ["--local", "--device=cpu", "--data", data, "--out", output_directory, *assignments, *options]
    assert run_cli("train", family, *arguments) == 0
    return output_directory


def load_tensors(directory, prefix):
    tensors = read_run_model(directory).load_tensors()
    return torch.cat([tensors[name].flatten().float() for name in sorted(tensors) if name.startswith(prefix)])


@pytest.fixture(scope="module")
def data(clear_photos, tmp_path_factory):
    directory = shutil.copytree(clear_photos, tmp_path_factory.mktemp("context") / "data")
    for name, pixels in {
        "haze-free": create_scene(seed=20),
        "hazy-unpaired": create_hazy_scene(seed=21),
    }.items():
        (directory / name).mkdir()
        Image.fromarray(pixels).save(directory / name / "a.png")
    return directory


@pytest.fixture(scope="module")
def ipc_run(data):
    return train_small("ipc", data, data.parent / "ipc")


def test_the_default_preset_trains_a_model_with_a_classifier(ipc_run):
    before, after = ipc_run / "stages/vqgan", ipc_run / "stages/predictor"
    for prefix in ("context.blocks", "context.backbone", "head.to_density", "head.to_exposure_and_gate"):
        assert not torch.equal(load_tensors(before, prefix), load_tensors(after, prefix))
    assert Dehazer(ipc_run / "model", force=True)(create_hazy_scene()).shape == create_hazy_scene().shape


def test_true_codes_come_from_the_encoder_that_never_saw_haze(data, ipc_run, tmp_path):
    expected = load_tensors(ipc_run / "stages/vqgan", "vqgan.encoder")
    assert not torch.equal(load_tensors(ipc_run, "vqgan.encoder"), expected)
    train_small("selfpromer", data, tmp_path, "--from", ipc_run / "model")
    for run in (ipc_run, tmp_path):
        assert torch.equal(load_tensors(run, "frozen_encoder"), expected)


def test_the_default_preset_follows_the_run_or_the_starting_model(ipc_run, tmp_path):
    empty, plain_model = Location.parse(tmp_path), resolve_model("ipc-fast")
    assert choose_default_preset("ipc", None, empty) == "context"
    assert choose_default_preset("depth", None, empty) == "compact"
    assert choose_default_preset("selfpromer", read_run_model(ipc_run), empty) == "context"
    assert choose_default_preset("ipc", read_run_model(ipc_run), empty) == "tune"
    assert choose_default_preset("selfpromer", plain_model, empty) == "compact"
    assert choose_default_preset("ipc", None, Location.parse(ipc_run)) == "context"
    (tmp_path / "recipe.json").write_text(
        '{"format_version": 1, "key": "", "data": "", "photos": "", "recipe": {"seed": 0}}'
    )
    assert choose_default_preset("ipc", None, empty) == "compact"
