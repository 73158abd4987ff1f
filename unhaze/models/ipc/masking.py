"""The mask schedule and code sampling, shared by Algorithms 1 and 2."""

import math
from functools import lru_cache

import torch
from torch import Tensor


def count_masked_tokens(progress: float, tokens: int) -> int:
    """`ceil(gamma(r) N)` with the cosine schedule: all tokens at 0, none at 1."""
    # Rounding first keeps cos(pi / 2) = 6e-17 from counting as a token.
    return math.ceil(round(math.cos(math.pi / 2 * progress) * tokens, 6))


def mask_highest(scores: Tensor, count: int | Tensor) -> Tensor:
    """True for the `count` highest of each (h, w) grid of scores. A tensor `count` is (B, 1)."""
    ranks = scores.flatten(1).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    return (ranks < count).view(scores.shape)


def mix_tokens(hazy: Tensor, clear: Tensor, mask: Tensor) -> Tensor:
    """Equation 2: the hazy latent where masked, and the code vectors elsewhere."""
    return torch.where(mask[:, None], hazy, clear)


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def get_fixed_uniforms(steps: int, rows: int, columns: int, device: torch.device) -> Tensor:
    """Every image uses the same random numbers, so its result is independent of its batch index."""
    return torch.rand(steps, rows, columns, generator=torch.Generator().manual_seed(0)).to(device)


def sample_codes(logits: Tensor, temperature: float, uniform: Tensor) -> Tensor:
    """Equation 6, by inverting the distribution at `uniform`, which broadcasts to (B, h, w)."""
    if temperature == 0:
        return logits.argmax(-1)
    cumulative = (logits.float() / temperature).softmax(-1).cumsum(-1)
    return (cumulative[..., :-1] <= uniform[..., None]).sum(-1)


def shuffle_codes(codes: Tensor) -> Tensor:
    """Each (h, w) grid in one fixed random order."""
    _, rows, columns = codes.shape
    order = get_fixed_uniforms(1, rows, columns, codes.device).flatten().argsort()
    return codes.flatten(1)[:, order].view(codes.shape)
