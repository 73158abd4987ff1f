import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from tests.support import run_cli
from unhaze.errors import ConfigError, ModelError
from unhaze.model_resolver import resolve_model
from unhaze.models.registry import FAMILIES, build_model, load_model, pack_model, save_model
from unhaze.models.weights import BUNDLED_DIRECTORY
from unhaze.storage import Location
from unhaze.training.presets import preset


@pytest.fixture
def model_directory(tmp_path):
    save_model(build_model(preset("ipc", "tiny").model), Location.parse(tmp_path))
    return tmp_path


def edit_config(model_directory, change):
    header = json.loads((model_directory / "config.json").read_text())
    change(header)
    (model_directory / "config.json").write_text(json.dumps(header))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_model_round_trips(family, tmp_path):
    model = build_model(preset(family, "tiny").model)
    save_model(model, Location.parse(tmp_path))
    loaded = load_model(tmp_path)
    assert loaded.config == model.config
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_store_half_halves_the_weights(family):
    config = preset(family, "tiny").model
    half, full = (pack_model(build_model(replace(config, store_half=flag))) for flag in (True, False))
    assert torch.float32 not in {tensor.dtype for tensor in half.load_tensors().values()}
    assert len(half.weights) < len(full.weights)
    assert {parameter.dtype for parameter in load_model(half).parameters()} == {torch.float32}


@pytest.mark.parametrize("name", ["ipc", "ipc-fast", "selfpromer", "depth"])
def test_bundled_models_are_listed_and_have_a_card(name, capsys):
    model = resolve_model(name)
    assert f"unhaze train {model.family}" in (BUNDLED_DIRECTORY / name / "README.md").read_text()
    assert run_cli("models") == 0
    assert f"\n{name} " in capsys.readouterr().out


def test_the_bundled_models_keep_the_wheel_under_50_mb():
    assert sum(file.stat().st_size for file in BUNDLED_DIRECTORY.glob("*/*")) < 48e6


def test_ipc_fast_has_the_digests_that_version_0_1_0_wrote_to_ledgers():
    assert resolve_model("ipc-fast").digest == "5f89866adcd615a1"
    overrides = {"finish.veil": 0, "selection": "confidence"}
    assert resolve_model("ipc-fast", overrides).digest == "7eb8350a5cfbceb6"


def test_loading_preserves_the_callers_rng_state(model_directory):
    state = torch.get_rng_state()
    load_model(model_directory)
    assert torch.equal(state, torch.get_rng_state())


def test_a_missing_tensor_is_named(model_directory):
    tensors = safetensors.torch.load((model_directory / "model.safetensors").read_bytes())
    del tensors["vqgan.codebook.weight"]
    safetensors.torch.save_file(tensors, model_directory / "model.safetensors")
    with pytest.raises(ModelError, match=r"vqgan\.codebook\.weight is missing"):
        load_model(model_directory)


def test_damaged_weights_are_refused(model_directory):
    (model_directory / "model.safetensors").write_bytes(
        (model_directory / "model.safetensors").read_bytes()[:-9]
    )
    with pytest.raises(ModelError, match="damaged"):
        load_model(model_directory)


def test_a_later_format_is_refused(model_directory):
    edit_config(model_directory, lambda header: header.update(format_version=2))
    with pytest.raises(ModelError, match="format version 2"):
        load_model(model_directory)


def test_an_unknown_key_is_refused(model_directory):
    edit_config(model_directory, lambda header: header["config"]["vqgan"].update(colour=1))
    with pytest.raises(ConfigError, match=r"vqgan\.colour"):
        load_model(model_directory)


def test_an_unknown_name_lists_the_bundled_models():
    with pytest.raises(ModelError, match="give depth, ipc, ipc-fast"):
        load_model("icp")
