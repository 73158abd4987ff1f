"""Depth from both sources: the bundled model, and a tiny Hugging Face one saved here."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import create_scene, run_cli
from unhaze.config import override
from unhaze.errors import ModelError
from unhaze.evaluation.fidelity import compute_rank_correlation
from unhaze.inference.depth import open_depth_engine
from unhaze.model_resolver import resolve_depth_model
from unhaze.models.depth.loading import load_depth_estimator
from unhaze.models.registry import load_model, save_model
from unhaze.models.weights import BUNDLED_DIRECTORY
from unhaze.storage import Location
from unhaze.training.presets import preset
from unhaze.training.stages.depth import standardise_nearness
from unhaze.training.starting import build_starting_model


@pytest.fixture(scope="module", params=["dpt", "depth_anything"])
def hub_directory(request, tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    encoder = {
        "hidden_size": 16,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    }
    neck = {"neck_hidden_sizes": [8, 8, 8, 8], "fusion_hidden_size": 8}
    if request.param == "dpt":
        config = transformers.DPTConfig(
            **encoder, **neck, intermediate_size=16, backbone_out_indices=[0, 1, 2, 3]
        )
    else:
        backbone = transformers.Dinov2Config(**encoder, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)
        config = transformers.DepthAnythingConfig(
            backbone_config=backbone, patch_size=8, reassemble_hidden_size=16, head_hidden_size=8, **neck
        )
    torch.manual_seed(0)
    network = transformers.AutoModelForDepthEstimation.from_config(config)
    for weight in network.parameters():  # the library's initialisation gives a blank map
        torch.nn.init.normal_(weight, 0.03, 0.2)
    directory = tmp_path_factory.mktemp(request.param)
    network.save_pretrained(directory)
    transformers.DPTImageProcessor(
        size={"height": 32, "width": 32},
        image_mean=[0.4, 0.5, 0.6],
        keep_aspect_ratio=request.param == "depth_anything",
        ensure_multiple_of=8,
    ).save_pretrained(directory)
    return directory


def test_the_command_writes_16_bit_maps_in_which_near_is_bright(tmp_path):
    assert run_cli("depth", BUNDLED_DIRECTORY.parent / "samples", "-o", tmp_path) == 0
    nearness = cv2.imread(tmp_path / "china.jpg.png", cv2.IMREAD_UNCHANGED)
    assert (nearness.dtype, nearness.shape) == (np.uint16, (427, 640))
    sky, trees = nearness[:100, 400:], nearness[-60:]
    assert sky.mean() < 0.2 * 65535 < 0.5 * 65535 < trees.mean()


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (30, 2000)])
def test_any_size_has_a_map(shape):
    assert open_depth_engine().nearness(create_scene(*shape)).shape == shape


@pytest.mark.parametrize("shape", [(32, 32), (32, 64)])
def test_a_hub_model_gives_what_its_library_gives(hub_directory, shape):
    import transformers

    photo = create_scene(*shape)
    processor = transformers.AutoImageProcessor.from_pretrained(hub_directory)
    inputs = processor(Image.fromarray(photo), return_tensors="pt")
    assert inputs.pixel_values.shape[2:] == (shape if processor.keep_aspect_ratio else (32, 32))
    expected = transformers.AutoModelForDepthEstimation.from_pretrained(hub_directory)(
        **inputs
    ).predicted_depth
    for size in (inputs.pixel_values.shape[2:], shape):
        expected = torch.nn.functional.interpolate(expected[None], size, mode="bilinear", antialias=True)[0]
    actual = open_depth_engine(resolve_depth_model(hub_directory)).nearness(photo)
    is_resized = inputs.pixel_values.shape[2:] != shape  # the processor's filter differs from the engine's
    assert np.corrcoef(actual.ravel(), expected.detach().ravel())[0, 1] > (0.97 if is_resized else 0.999)


def test_a_selfpromer_directory_keeps_its_hub_estimator(hub_directory, tmp_path):
    recipe = override(preset("selfpromer", "tiny"), {"depth_model": str(hub_directory)})
    save_model(build_starting_model(recipe, None), Location.parse(tmp_path))
    photo = torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(load_model(tmp_path).depth(photo), load_depth_estimator(hub_directory)(photo))


def test_a_model_that_estimates_no_depth_is_refused():
    with pytest.raises(ModelError, match="estimates no depth"):
        load_depth_estimator("ipc")


def test_the_loss_ignores_scale_and_shift():
    nearness = torch.rand(2, 1, 8, 8)
    torch.testing.assert_close(
        standardise_nearness(3 * nearness + 5), standardise_nearness(nearness), atol=0.01, rtol=0
    )


def test_rank_correlation_shares_ranks_among_ties():
    first, second = torch.tensor([[1.0, 2, 2, 30]]), torch.tensor([[1.0, 3, 2, 4]])
    assert compute_rank_correlation(first, second).item() == pytest.approx(0.9**0.5)
