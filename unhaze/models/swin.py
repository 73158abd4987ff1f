"""Residual Swin Transformer blocks (RSTB; Liang et al., "SwinIR", 2021)."""

from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from unhaze.models.blocks import build_conv

# Tokens that a CPU takes through a block at once, so that the MLP's activations stay in cache.
_CPU_CHUNK = 1024
_MASKED = -100.0


@dataclass(frozen=True)
class SwinConfig:
    width: int = 256
    groups: int = 4
    """The number of RSTBs."""
    depth: int = 6
    """Swin blocks in each RSTB."""
    heads: int = 8
    window: int = 8
    mlp_ratio: int = 4


def build_mlp(width: int, ratio: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, ratio * width), nn.GELU(), nn.Linear(ratio * width, width))


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # the cache is shared with training
def build_window_layout(
    rows: int, columns: int, window: int, shift: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The token order that groups shifted windows, its inverse, and each window's regions.

    The shift wraps around the border. Tokens attend only within their region, so that
    opposite sides of the image do not interact.
    """
    y, x = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    grids = torch.stack([y * columns + x, 2 * (y < shift) + (x < shift)]).roll((-shift, -shift), (1, 2))
    order, regions = rearrange(grids, "k (h a) (w b) -> k (h w) (a b)", a=window, b=window)
    return order.flatten().to(device), order.flatten().argsort().to(device), regions.to(device)


class SwinBlock(nn.Module):
    offsets: Tensor

    def __init__(self, config: SwinConfig, shifted: bool) -> None:
        super().__init__()
        width, window = config.width, config.window
        self.heads, self.window, self.shift = config.heads, window, window // 2 * shifted
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.position_bias = nn.Parameter(0.02 * torch.randn((2 * window - 1) ** 2, config.heads))
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = build_mlp(width, config.mlp_ratio)

        coordinates = torch.cartesian_prod(torch.arange(window), torch.arange(window))
        dy, dx = (coordinates[:, None] - coordinates[None] + window - 1).unbind(-1)
        self.register_buffer("offsets", dy * (2 * window - 1) + dx, persistent=False)

    def forward(self, tokens: Tensor, rows: int, columns: int) -> Tensor:
        """(B, rows * columns, C) in and out."""
        order, inverse, regions = build_window_layout(rows, columns, self.window, self.shift, tokens.device)
        windows = tokens.index_select(1, order).view(-1, self.window**2, tokens.shape[-1])
        regions = regions.repeat(len(tokens), 1)
        bias = self.position_bias[self.offsets].permute(2, 0, 1).contiguous()[None]  # (1, heads, n, n)

        chunk = (
            len(windows) if tokens.is_cuda or tokens.requires_grad else max(1, _CPU_CHUNK // self.window**2)
        )
        chunks = zip(windows.split(chunk), regions.split(chunk), strict=True)
        windows = torch.cat([self._transform_windows(part, within, bias) for part, within in chunks])
        return windows.view(tokens.shape).index_select(1, inverse)

    def _transform_windows(self, windows: Tensor, regions: Tensor, bias: Tensor) -> Tensor:
        if self.shift:
            bias = bias + _MASKED * (regions[:, None, :, None] != regions[:, None, None, :])
        qkv = self.qkv(self.attention_norm(windows)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (windows, heads, n, C / heads)
        attended = F.scaled_dot_product_attention(query, key, value, bias.to(query.dtype))
        windows = windows + self.project(attended.transpose(1, 2).flatten(2))
        return windows + self.mlp(self.mlp_norm(windows))


class ResidualSwinGroup(nn.Module):
    """One RSTB: Swin blocks, a convolution, and the input added back."""

    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(SwinBlock(config, shifted=i % 2 == 1) for i in range(config.depth))
        self.conv = build_conv(config.width, config.width)

    def forward(self, grid: Tensor) -> Tensor:
        """(B, h, w, C) in and out; h and w are multiples of the window."""
        rows, columns = map(int, grid.shape[1:3])  # in a trace, sizes are tensors and would miss the cache
        tokens = grid.flatten(1, 2)
        for block in self.blocks:
            tokens = block(tokens, rows, columns)
        return grid + self.conv(tokens.view(grid.shape).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class SwinTransformer(nn.Module):
    """RSTBs and a final norm. (B, h, w, C) in and out."""

    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        self.groups = nn.Sequential(*(ResidualSwinGroup(config) for _ in range(config.groups)))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, grid: Tensor) -> Tensor:
        return self.norm(self.groups(grid))
