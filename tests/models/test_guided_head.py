import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unhaze.config import override
from unhaze.errors import ConfigError
from unhaze.models.base import Decoding
from unhaze.models.context import stretch_levels
from unhaze.models.correction import Correction
from unhaze.models.guided_head import add_clarity, fit_guided_filter
from unhaze.models.registry import build_model
from unhaze.training.presets import preset

CONTEXT = {
    "context.enabled": True,
    "context.backbone": "test_efficientnet",
    "context.width": 32,
    "guided_head.enabled": True,
    "finish.enabled": False,
    "downscale": 2,
}


def create_image(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def build_context_model(family):
    torch.manual_seed(0)
    return build_model(override(preset(family, "tiny").model, CONTEXT)).eval().requires_grad_(False)


@given(st.floats(0.5, 10), st.floats(-5, 1), st.integers(0, 100))
def test_the_guided_filter_recovers_a_linear_correction(gain, offset, seed):
    hazy = create_image(1, 3, 9, 12, seed=seed)
    correction = fit_guided_filter(hazy, gain * hazy + offset, torch.full_like(hazy[:, :1], gain))
    torch.testing.assert_close(correction.gain, torch.full_like(hazy, gain), atol=0.01, rtol=0)
    torch.testing.assert_close(correction.offset, torch.full_like(hazy, offset), atol=0.01, rtol=0)


def test_the_detail_gain_sets_the_slope_in_flat_regions_and_not_at_edges():
    hazy = torch.full((1, 3, 8, 16), 0.8)
    hazy[..., 8:] = 0.2
    slopes = fit_guided_filter(hazy, 2 * hazy - 0.7, torch.full_like(hazy[:, :1], 5)).gain[0, 0, 4]
    assert slopes[2] == pytest.approx(5, abs=0.01)
    assert slopes[7] == pytest.approx((5 + 2 + 2) / 3, abs=0.1)  # two of its three windows contain the edge


def test_clarity_amplifies_faint_texture_but_not_noise_or_strong_edges():
    pattern = create_image(1, 1, 32, 32).expand(-1, 3, -1, -1) - 0.5
    identity = Correction(torch.ones_like(pattern), torch.zeros_like(pattern))
    results = {
        level: add_clarity(identity, 0.5 + level * pattern, 1).apply(0.5 + level * pattern)
        for level in (0.002, 0.06, 1)
    }
    noise, texture, edges = (result.std() / (level * pattern.std()) for level, result in results.items())
    assert max(noise, edges) < 1.1 < 1.7 < texture
    assert results[0.06].mean().item() == pytest.approx(0.5 + 0.06 * pattern.mean().item(), abs=1e-3)


def test_the_backbone_sees_the_same_image_under_uniform_haze():
    image = create_image(1, 3, 4, 4).repeat_interleave(4, 2).repeat_interleave(4, 3)
    torch.testing.assert_close(stretch_levels(0.3 * image + 0.6), stretch_levels(image))


@pytest.mark.parametrize("family", ["ipc", "selfpromer"])
def test_a_samples_maps_have_the_inputs_size_and_do_not_depend_on_its_batch(family):
    model, batch, decoding = (
        build_context_model(family),
        create_image(3, 3, 64, 96),
        Decoding(2, 0, "transfer"),
    )
    in_batch, alone = model(batch, decoding), model(batch[1:2], decoding)
    assert in_batch.correction.gain.shape == batch.shape
    torch.testing.assert_close(in_batch.correction.offset[1:2], alone.correction.offset, atol=1e-3, rtol=0)
    torch.testing.assert_close(in_batch.haze_logit[1:2], alone.haze_logit, atol=1e-3, rtol=0)
    assert model(batch, Decoding(1, 0, "decode")).decoded.shape == batch.shape


def test_selfpromer_classifies_the_input_and_not_a_later_round():
    model, hazy = build_context_model("selfpromer"), create_image(1, 3, 64, 64)
    one_round, two_rounds = (model(hazy, Decoding(steps, 0, "transfer")) for steps in (1, 2))
    assert torch.equal(one_round.haze_logit, two_rounds.haze_logit)
    assert not torch.equal(one_round.correction.gain, two_rounds.correction.gain)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classifier.clear_probability": 0.9}, "must be below hazy_probability"),
        ({"guided_head.enabled": True, "correction_head": False}, "requires correction_head"),
        ({"downscale": 2, "correction_head": False}, "requires correction_head"),
        ({"context.width": 50}, "multiple of 32"),
    ],
)
def test_inconsistent_configs_are_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        override(preset("ipc", "tiny").model, changes)
