import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unhaze.config import override
from unhaze.models.base import Decoding
from unhaze.models.ipc.masking import count_masked_tokens, mask_highest, sample_codes
from unhaze.models.registry import build_model
from unhaze.training.presets import preset

TOKENS = 4 * 6


def build_tiny_ipc(**changes):
    torch.manual_seed(0)
    return build_model(override(preset("ipc", "tiny").model, changes)).eval().requires_grad_(False)


def create_hazy_batch(size=3):
    return torch.rand(size, 3, 32, 48, generator=torch.Generator().manual_seed(1))


def record_calls(module):
    calls = []
    module.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output)))
    return calls


def test_paper_preset_has_the_published_size():
    with torch.device("meta"):
        model = build_model(preset("ipc", "paper").model)
    critic = sum(weight.numel() for weight in model.critic.parameters())
    assert round(critic / 1e6, 1) == 10.9
    assert round((sum(weight.numel() for weight in model.parameters()) - critic) / 1e6, 1) == 32.2


@pytest.mark.parametrize("steps", [1, 3, 8])
def test_mask_follows_the_cosine_schedule(steps):
    masks = [mask for _, mask in build_tiny_ipc().trace(create_hazy_batch(), Decoding(steps))]
    expected = [math.ceil(TOKENS * math.cos(math.pi / 2 * step / steps) - 1e-9) for step in range(steps)]
    assert [mask.sum((1, 2)).tolist() for mask in masks] == [[count] * 3 for count in expected]
    assert count_masked_tokens(1, TOKENS) == 0


def test_the_critics_choice_is_what_the_next_step_receives():
    model = build_tiny_ipc()
    predicted, judged = record_calls(model.predictor), record_calls(model.critic)
    latent, _ = model.vqgan.encoder(create_hazy_batch())
    steps = list(model.iterate_steps(latent, Decoding(4)))

    assert len(judged) == 3  # the last pass could change nothing
    assert torch.equal(predicted[0][0], latent)
    for (before, after), (codes, rejection_logits), (tokens, _) in zip(
        pairwise(steps), judged, predicted[1:], strict=True
    ):
        assert torch.equal(codes, before.codes)
        for scores, mask in zip(rejection_logits, after.mask, strict=True):
            assert scores[mask].min() >= scores[~mask].max()
        assert torch.equal(tokens, torch.where(after.mask[:, None], latent, model.vqgan.codebook(codes)))


def test_confidence_masks_the_least_likely_codes_without_the_critic():
    model = build_tiny_ipc(selection="confidence")
    predicted, judged = record_calls(model.predictor), record_calls(model.critic)
    first, second = model.iterate_steps(model.vqgan.encoder(create_hazy_batch(1))[0], Decoding(2))
    likelihood = predicted[0][1].softmax(-1).gather(-1, first.codes[..., None])[..., 0]
    assert not judged
    assert likelihood[second.mask].max() <= likelihood[~second.mask].min()


def test_nearest_matching_never_changes_its_codes():
    model = build_tiny_ipc(matching="nearest", selection="confidence")
    latent, _ = model.vqgan.encoder(create_hazy_batch())
    for step in model.iterate_steps(latent, Decoding(4)):
        assert torch.equal(step.codes, model.vqgan.codebook.find_nearest(latent))


def test_sampling_is_repeatable_and_independent_of_the_batch():
    model, hazy, decoding = build_tiny_ipc(), create_hazy_batch(), Decoding(steps=4, temperature=1)
    together = model(hazy, decoding).decoded
    assert torch.equal(together, model(hazy, decoding).decoded)
    torch.testing.assert_close(together[2:], model(hazy[2:], decoding).decoded, atol=1e-4, rtol=0)


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_codes_are_drawn_from_the_tempered_distribution(temperature):
    logits = torch.tensor([0.0, 1.0, 2.0])
    codes = sample_codes(logits.expand(1, 1, 1000, 3), temperature, (torch.arange(1000) + 0.5) / 1000)
    torch.testing.assert_close(
        codes.flatten().bincount() / 1000, (logits / temperature).softmax(0), atol=2e-3, rtol=0
    )


@given(st.lists(st.integers(-2, 2), min_size=12, max_size=12), st.integers(0, 12))
def test_a_mask_has_the_exact_count_even_with_ties(scores, count):
    assert mask_highest(torch.tensor(scores).view(1, 3, 4), count).sum() == count
