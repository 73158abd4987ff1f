"""Optimisers and the learning-rate schedule."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from unhaze.training.recipe import StageConfig

# Thinner matrices are inputs and read-outs, whose rows need their own step sizes.
_MIN_MUON_SIDE = 16


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised (Jordan et al., 2024), scaled to take Adam's learning rate.

    PyTorch's own takes no convolution kernels, and iterates in bfloat16, which most CPUs emulate.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group in self.param_groups:
            # Matrices of one shape are updated as a batch, since a GPU is limited by kernel launches here.
            by_shape: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[len(weight), weight.numel() // len(weight)].append(weight)
            for shape, weights in by_shape.items():
                gradients = torch.stack(
                    [weight.grad.reshape(shape) for weight in weights if weight.grad is not None]
                )
                velocities = torch.stack([self._get_velocity(weight, shape) for weight in weights])
                velocities.lerp_(gradients, 1 - group["momentum"])
                updates = _orthogonalise_matrices(gradients.lerp_(velocities, group["momentum"]))
                updates *= 0.2 * group["lr"] * max(shape) ** 0.5
                for weight, velocity, update in zip(weights, velocities, updates, strict=True):
                    self.state[weight]["velocity"] = velocity
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.reshape(weight.shape))

    def _get_velocity(self, weight: Tensor, shape: tuple[int, int]) -> Tensor:
        return self.state[weight]["velocity"] if self.state[weight] else weight.new_zeros(shape)


def _orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value of each matrix of (B, m, n) near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise_matrices(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = torch.bmm(matrices, matrices.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


def build_optimizers(modules: Iterable[nn.Module], config: StageConfig) -> list[torch.optim.Optimizer]:
    """Adam for everything, or Muon for the hidden matrices and Adam for the rest."""
    matrices: list[Tensor] = []
    rest: list[Tensor] = []
    for layer in nn.ModuleList(modules).modules():
        for weight in layer.parameters(recurse=False):
            is_hidden = (
                isinstance(layer, nn.Linear | nn.Conv2d)
                and min(len(weight), weight[0].numel()) >= _MIN_MUON_SIDE
            )
            (matrices if is_hidden and config.optimizer == "muon" else rest).append(weight)
    decay = config.weight_decay if config.optimizer == "adam" else 0.0
    adam = torch.optim.AdamW(rest, config.lr, (0.9, config.beta2), weight_decay=decay, fused=True)
    return [adam, Muon(matrices, config.lr, config.weight_decay)] if matrices else [adam]


def compute_lr_factor(step: int, config: StageConfig) -> float:
    """The factor on the learning rate at `step`, counted from 0."""
    warmup = (step + 1) / max(config.warmup, 1)
    decay = (1 - step / config.steps) / config.decay_share if config.decay_share else 1.0
    return min(1.0, warmup, decay) * 0.5 ** sum(step >= milestone for milestone in config.halve_at)
