"""The one training loop. Plain `torch.distributed`: it runs alone, under torchrun or under Ray Train."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from unhaze.data.batch import Batch
from unhaze.data.sampler import Sampler
from unhaze.errors import TrainingError
from unhaze.training import ranks
from unhaze.training.checkpoints import Checkpoints
from unhaze.training.optimizers import build_optimizers, compute_lr_factor
from unhaze.training.reporter import Reporter
from unhaze.training.stages.base import Stage


class Trainer:
    """A stage on its device, with its optimisers."""

    def __init__(self, stage: Stage, device: torch.device) -> None:
        self.stage, self.device, config = stage, device, stage.config
        stage.to(device, memory_format=torch.channels_last).eval().requires_grad_(False)  # type: ignore[call-overload]
        self.trainable_groups = [nn.ModuleList(stage.get_trainable_modules())]
        self.optimizers = build_optimizers(stage.get_trainable_modules(), config)
        if backbone := stage.get_trainable_backbone():
            self.trainable_groups[0].extend(backbone)
            backbone_lr = config.lr * config.backbone_lr_factor
            self.optimizers += build_optimizers(backbone, replace(config, optimizer="adam", lr=backbone_lr))
        if stage.discriminator:
            self.trainable_groups.append(nn.ModuleList([stage.discriminator]))
            weights = stage.discriminator.parameters()
            self.optimizers.append(torch.optim.Adam(weights, config.discriminator_lr, (0.9, config.beta2)))
        for module_group in self.trainable_groups:
            module_group.requires_grad_(True)
        if stage.recipe.run.compile:
            stage.compile_networks()

        self.network: nn.Module = stage
        if ranks.get_world_size() > 1:
            # The discriminator is idle at first, and ablations leave layers out.
            self.network = DistributedDataParallel(
                stage, broadcast_buffers=False, find_unused_parameters=True
            )
        # bfloat16 has float32's range, so it needs no loss scaling.
        self.uses_autocast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)

    def run_step(self, step: int, batches: list[Batch]) -> dict[str, float]:
        """One update from this rank's micro-batches. Returns means over all ranks."""
        self.stage.zero_grad()
        self.stage.on_step_start(step)
        try:
            metrics = self._accumulate_gradients(batches)
        except torch.OutOfMemoryError:
            raise TrainingError(
                f"{len(batches[0].image)} samples at once do not fit on {self.device}. Set the stage's "
                "micro_batch lower: the run resumes, and its result is the same"
            ) from None
        clip = self.stage.config.clip or math.inf
        norms = [
            nn.utils.clip_grad_norm_(module_group.parameters(), clip)
            for module_group in self.trainable_groups
        ]
        metrics["gradient_norm"] = torch.stack([norm.to(self.device) for norm in norms]).norm()

        means = dict(
            zip(metrics, ranks.average_over_ranks(torch.stack(list(metrics.values()))).tolist(), strict=True)
        )
        if non_finite := [name for name, value in means.items() if not math.isfinite(value)]:
            raise TrainingError(
                f"not finite at step {step + 1}: {', '.join(non_finite)}. The last checkpoint is intact; "
                "a lower learning rate may help"
            )
        means["lr"] = self.stage.config.lr * compute_lr_factor(step, self.stage.config)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * compute_lr_factor(step, self.stage.config)
            optimizer.step()
        self.stage.on_step_end(step)
        return means

    def _accumulate_gradients(self, batches: list[Batch]) -> dict[str, Tensor]:
        metrics: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.device))
        samples = sum(len(batch.image) for batch in batches)
        for batch in batches:
            share = len(batch.image) / samples
            defers_sync = isinstance(self.network, DistributedDataParallel) and batch is not batches[-1]
            with self.network.no_sync() if defers_sync else nullcontext():  # type: ignore[operator]
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_autocast):
                    losses, measures = self.network(batch)
                total: Tensor = reduce(torch.add, losses.values())
                (share * total).backward()
            named = {f"loss/{name}": loss for name, loss in losses.items()}
            for name, value in {"loss": total, **named, **measures}.items():
                metrics[name] += share * value.detach()
        return metrics

    def get_state(self) -> dict[str, Any]:
        """The schedule, the data position and all random numbers follow from the step."""
        return {
            "stage": self.stage.state_dict(),
            "optimizers": [each.state_dict() for each in self.optimizers],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.stage.load_state_dict(state["stage"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


def train(
    name: str,
    trainer: Trainer,
    sampler: Sampler,
    held_out: Sampler,
    checkpoints: Checkpoints,
    reporter: Reporter,
) -> None:
    """Run a stage to its last step, from its latest checkpoint if it has one."""
    stage, device = trainer.stage, trainer.device
    config, run = stage.config, stage.recipe.run
    start = 0
    if state := checkpoints.load_latest():
        trainer.load_state(state)
        start = state["step"]
    is_rank_zero = ranks.get_rank() == 0
    if is_rank_zero:
        reporter.on_stage_start(name, start, config.steps)

    plan = (
        positions
        for step in range(start, config.steps)
        for positions in ranks.split_micro_batches(step, config)
    )
    stream = sampler.iterate_batches(plan, device, run.reader_threads)
    meter = _MetricMeter(config.batch)
    for step in range(start, config.steps):
        meter.record_step(
            trainer.run_step(step, meter.fetch_batches(stream, len(ranks.split_micro_batches(step, config))))
        )
        done = step + 1
        last = done == config.steps
        if not is_rank_zero:
            continue
        if last or done % run.log_every == 0:
            reporter.on_progress(done, meter.pop_means())
        if last or done % run.validate_every == 0:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                photos = held_out.load_batch(range(stage.recipe.data.validation_images), device)
                reporter.on_validation(done, stage.validate(photos))
        if last or done % run.checkpoint_every == 0:
            reporter.on_checkpoint(done, checkpoints.save(done, trainer.get_state()))


class _MetricMeter:
    """Means and speeds since the last report."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._steps: list[dict[str, float]] = []
        self._start_time = self._wait_seconds = self._step_seconds = 0.0

    def fetch_batches(self, stream: Iterator[Batch], count: int) -> list[Batch]:
        self._start_time = time.perf_counter()
        batches = [next(stream) for _ in range(count)]
        self._wait_seconds += time.perf_counter() - self._start_time
        return batches

    def record_step(self, metrics: dict[str, float]) -> None:
        self._steps.append(metrics)
        self._step_seconds += time.perf_counter() - self._start_time

    def pop_means(self) -> dict[str, float]:
        series = {name: [step[name] for step in self._steps if name in step] for name in self._steps[-1]}
        means = {name: sum(values) / len(values) for name, values in series.items()}
        means["images_per_second"] = len(self._steps) * self._batch / self._step_seconds
        means["data_wait_share"] = self._wait_seconds / self._step_seconds
        self._steps, self._wait_seconds, self._step_seconds = [], 0.0, 0.0
        return means
