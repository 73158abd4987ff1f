"""The codebook (van den Oord et al., "Neural Discrete Representation Learning", 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Codebook(nn.Module):
    """K vectors of d numbers. Latents are (B, d, h, w) and codes are (B, h, w)."""

    def __init__(self, size: int, dim: int, unit_length: bool) -> None:
        super().__init__()
        self.unit_length = unit_length
        spread = dim**-0.5 if unit_length else 1 / size
        self.weight = nn.Parameter(torch.empty(size, dim).uniform_(-spread, spread))

    @property
    def vectors(self) -> Tensor:
        return F.normalize(self.weight, dim=1) if self.unit_length else self.weight

    def forward(self, codes: Tensor) -> Tensor:
        return F.embedding(codes, self.vectors).permute(0, 3, 1, 2)

    def compute_distances(self, latent: Tensor) -> Tensor:
        """Squared distances to every code, (B, h, w, K)."""
        # Half precision cannot distinguish close codes.
        with torch.autocast(latent.device.type, enabled=False):
            points, vectors = latent.float().permute(0, 2, 3, 1), self.vectors
            cross = F.linear(points, -2 * vectors, vectors.square().sum(-1))
            return cross + points.square().sum(-1, keepdim=True)

    @torch.no_grad()
    def find_nearest(self, latent: Tensor) -> Tensor:
        """IPC-Dehaze's equation 1."""
        return self.compute_distances(latent).argmin(-1)


def apply_straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return `value` in the forward pass, with the gradient of `surrogate` in the backward pass."""
    return value.detach() + (surrogate - surrogate.detach())
