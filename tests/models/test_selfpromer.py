"""SelfPromer's equations, on small tensors."""

import pytest
import torch
import torch.nn.functional as F

from unhaze.config import override
from unhaze.errors import ConfigError
from unhaze.models.base import Decoding
from unhaze.models.selfpromer.fusion import GuidedDeformation
from unhaze.models.selfpromer.model import SelfPromer
from unhaze.training.presets import preset

ROUND = Decoding(steps=1, temperature=0, render="decode")


def build_selfpromer(**changes):
    torch.manual_seed(0)
    depth = {"size": 32, "scales": 2, "width": 8}
    model = SelfPromer(override(preset("selfpromer", "tiny").model, {"depth": depth} | changes))
    for weight in model.fusions.parameters():  # they start at zero, which would hide the Transformer
        torch.nn.init.normal_(weight, std=0.1)
    return model.eval().requires_grad_(False)


@pytest.fixture
def hazy():
    return torch.rand(2, 3, 32, 48, generator=torch.Generator().manual_seed(1))


def decode_once(model, image, difference):
    return model.run_single_pass(image, model.vqgan.encoder(image), difference).restored.decoded


def test_a_zero_depth_difference_equals_the_promptless_network(hazy):
    model = build_selfpromer()
    zero = model.compute_depth_difference(hazy, hazy)
    assert not zero.any()
    assert torch.equal(decode_once(model, hazy, zero), decode_once(model, hazy, None))
    assert torch.equal(decode_once(model, hazy, zero), build_selfpromer(prompt="none")(hazy, ROUND).decoded)
    assert not torch.allclose(decode_once(model, hazy, zero + 0.5), decode_once(model, hazy, None))


def test_the_depth_difference_is_taken_between_frozen_features(hazy):
    model, clear = build_selfpromer(), hazy.flip(2)
    first, second = (model.frozen_encoder(model.depth(each).repeat(1, 3, 1, 1))[0] for each in (hazy, clear))
    torch.testing.assert_close(model.compute_depth_difference(hazy, clear), (first - second).abs())


def test_the_prompt_is_a_product_and_its_embedding_a_sum():
    transformer = build_selfpromer(width=8, **{"vqgan.unit_codes": False}).transformer
    latent, difference = torch.randn(2, 1, 8, 2, 3)
    seen = []
    transformer.blocks[0].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    transformer(latent, difference)
    tokens, prompt = (each.transpose(1, 2).reshape(latent.shape) for each in seen)
    torch.testing.assert_close(prompt, difference * latent)
    torch.testing.assert_close(tokens, difference * latent + latent)


def test_the_prompt_changes_the_query_and_neither_key_nor_value(monkeypatch):
    block, calls = build_selfpromer().transformer.blocks[0], []
    attend = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *qkv: calls.append(qkv) or attend(*qkv))
    tokens, prompt = torch.randn(2, 1, 6, 16)
    block(tokens, None), block(tokens, prompt)
    (query, key, value), (prompted_query, prompted_key, prompted_value) = calls
    torch.testing.assert_close((prompted_query - query).transpose(1, 2).flatten(2), prompt)
    assert torch.equal(prompted_key, key)
    assert torch.equal(prompted_value, value)


@pytest.mark.parametrize("inference", ["self_prompt", "recurrent"])
def test_each_round_consumes_the_round_before(hazy, inference):
    model, image = build_selfpromer(inference=inference, correction_head=False), hazy
    for rounds in (1, 2, 3):
        promptless = decode_once(model, image, None).clamp(0, 1)
        prompted = decode_once(model, image, model.compute_depth_difference(image, promptless)).clamp(0, 1)
        image = prompted if inference == "self_prompt" else promptless
        result = model(hazy, Decoding(steps=rounds, render="decode")).decoded.clamp(0, 1)
        torch.testing.assert_close(result, image)


def test_the_corrections_of_all_rounds_add_up_to_the_last_picture(hazy):
    model, flat = build_selfpromer(), 0.6 + 0.02 * hazy  # faint enough that no round clips
    once, twice = (Decoding(steps=rounds, render="transfer") for rounds in (1, 2))
    first = model.restore(flat, once).picture(flat)
    expected = model.restore(first, once).picture(first)
    torch.testing.assert_close(model.restore(flat, twice).picture(flat), expected, atol=5e-3, rtol=0)


def test_ground_truth_guidance_reads_the_clear_photo(hazy):
    model, clear = build_selfpromer(inference="ground_truth"), hazy.flip(2)
    expected = decode_once(model, hazy, model.compute_depth_difference(hazy, clear))
    torch.testing.assert_close(model(hazy, ROUND, clear).decoded, expected)
    with pytest.raises(ConfigError, match="needs the clear photo"):
        model(hazy, ROUND)


@pytest.mark.parametrize(
    "switch",
    [
        {"prompt": "none"},
        {"prompt": "image"},
        {"prompt": "concatenate"},
        {"embedding": "none"},
        {"embedding": "position"},
        {"attention": "regular"},
    ],
    ids=str,
)
def test_each_ablation_changes_the_result_of_the_same_weights(hazy, switch):
    model, ablated = build_selfpromer(), build_selfpromer(**switch)
    ablated.load_state_dict(model.state_dict(), strict=False)
    assert not torch.allclose(ablated(hazy, ROUND).decoded, model(hazy, ROUND).decoded)


def test_a_result_does_not_depend_on_its_batch(hazy):
    model = build_selfpromer()
    torch.testing.assert_close(model(hazy, ROUND).decoded[1:], model(hazy[1:], ROUND).decoded)


def test_the_offsets_learn_to_undo_a_shift():
    torch.manual_seed(0)
    layer = GuidedDeformation(1)
    layer.deform.requires_grad_(False).bias.zero_()
    torch.nn.init.dirac_(layer.deform.weight)
    wave = torch.sin(torch.arange(24) / 2).expand(1, 1, 8, 24).contiguous()
    optimizer = torch.optim.Adam(layer.to_offsets.parameters(), 0.05)
    for _ in range(120):
        optimizer.zero_grad()
        F.mse_loss(layer(wave, 0 * wave)[..., :-1], wave[..., 1:]).backward()
        optimizer.step()
    centre_tap_across = layer.to_offsets.bias[9]
    assert centre_tap_across.item() == pytest.approx(1, abs=0.1)


def test_the_paper_preset_is_near_the_papers_34_million_parameters():
    with torch.device("meta"):
        model = SelfPromer(preset("selfpromer", "paper").model)
    parts = [model.vqgan, model.transformer, model.to_latent, model.fusions]
    assert len(model.transformer.blocks) == 10
    assert sum(weight.numel() for part in parts for weight in part.parameters()) == pytest.approx(
        34e6, rel=0.1
    )
