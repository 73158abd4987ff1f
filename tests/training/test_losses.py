"""Each loss against a value worked out by hand."""

import pytest
import torch

from unhaze.training.losses import clamp_overshoot, compute_pixel_losses
from unhaze.training.recipe import LossWeights

STRIPES = torch.tensor([1.0, -1.0]).repeat(1, 3, 8, 4)  # mean 0 and standard deviation 1


def compute_losses(result, target, **weights):
    return {
        name: value.item()
        for name, value in compute_pixel_losses(result, target, LossWeights(**weights)).items()
    }


def test_a_constant_error_has_only_a_pixel_loss():
    target = 0.5 + 0.2 * STRIPES
    losses = compute_losses(target + 0.1, target, gradient=1, contrast=1, structure=1)
    assert losses == pytest.approx({"pixel": 0.1, "gradient": 0, "contrast": 0, "structure": 0}, abs=1e-5)


def test_halved_contrast_has_the_expected_losses():
    losses = compute_losses(0.5 + 0.1 * STRIPES, 0.5 + 0.2 * STRIPES, gradient=1, contrast=1, structure=1)
    expected = {
        "pixel": 0.1,
        "gradient": 0.2,
        "contrast": 0.0401**0.5 - 0.0101**0.5,
        "structure": 1 - (2 * 0.02 + 0.001) / (0.01 + 0.04 + 0.001),
    }
    assert losses == pytest.approx(expected, abs=1e-5)


def test_overshoot_is_clamped_only_where_the_target_is_clipped():
    result, target = torch.tensor([1.3, 1.3, -0.2, -0.2]), torch.tensor([1.0, 0.9, 0.0, 0.1])
    assert clamp_overshoot(result, target).tolist() == pytest.approx([1, 1.3, 0, -0.2])
