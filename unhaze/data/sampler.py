"""An endless, shuffled stream of samples with random access by position."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from unhaze.data.batch import Batch
from unhaze.data.corpus import Example, ExampleKind
from unhaze.data.rng import PerSampleRng
from unhaze.data.scenes import LABEL_SCALE, DataConfig, Scene, crop_batch, crop_scene, read_scene
from unhaze.errors import ImageError, StorageError, TrainingError
from unhaze.storage.errors import ArchivedObjectError, MissingFileError, get_s3_error_code
from unhaze.threads import map_in_threads

# Multiples of it are evenly distributed modulo 1, so every batch has close to the configured shares.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Sampler:
    """Sample `n` depends only on `n` and the seed, so the step number determines the data position.

    Photos are read on first use, and up to `cache_bytes` of them stay in memory.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        config: DataConfig,
        seed: int,
        on_skip: Callable[[str], None],
        cache_bytes: float = 2**30,
    ) -> None:
        self._examples, self._config, self._seed, self._on_skip = examples, config, seed, on_skip
        self._indices = {
            kind: [index for index, example in enumerate(examples) if example.kind is kind]
            for kind in ExampleKind
        }
        self._cache: dict[int, Scene] = {}
        self._free_bytes = cache_bytes
        self._unreadable: set[int] = set()

    def load_batch(self, positions: Sequence[int], device: torch.device) -> Batch:
        examples, scenes, seeds = zip(*map(self._load_sample, positions), strict=True)
        rng, is_pair = PerSampleRng(seeds, device), [example.hazy is not None for example in examples]
        layers = [
            _upload_layer([scene.image for scene in scenes], device) / 255,
            _upload_layer([scene.labels for scene in scenes], device) / LABEL_SCALE,
        ]
        if any(is_pair):
            layers.append(_upload_layer([scene.hazy for scene in scenes], device) / 255)
        planes = torch.cat(layers, 1)
        if self._config.crop == "device":
            planes = crop_batch(planes, self._config, rng)
        return Batch(
            image=planes[:, :3].contiguous(),
            nearness=planes[:, 3:4].contiguous(),
            sky=planes[:, 4:5].contiguous(),
            real_hazy=planes[:, -3:].contiguous(),
            is_pair=torch.tensor(is_pair, device=device).view(-1, 1, 1, 1),
            kind=torch.tensor([int(example.kind) for example in examples], device=device).view(-1, 1, 1, 1),
            rng=rng,
        )

    def iterate_batches(
        self, plan: Iterable[Sequence[int]], device: torch.device, thread_count: int
    ) -> Iterator[Batch]:
        """Yield one batch for each entry of `plan`, prefetched while the caller trains."""
        return map_in_threads(lambda positions: self.load_batch(positions, device), plan, thread_count)

    def _select_indices(self, position: int) -> list[int]:
        """Return the indices of the examples of the kind that `position` samples."""
        fraction, config = position * _GOLDEN_RATIO % 1, self._config
        kind = ExampleKind.SCENE
        if fraction < config.haze_free_share:
            kind = ExampleKind.HAZE_FREE
        elif fraction >= 1 - config.unpaired_share:
            kind = ExampleKind.UNPAIRED
        return self._indices[kind] or self._indices[ExampleKind.SCENE]

    def _load_sample(self, position: int) -> tuple[Example, Scene, int]:
        """Return the example at `position`, its pixels, and the seed of its random numbers."""
        indices = self._select_indices(position)
        epoch, start = divmod(position, len(indices))
        order = _build_permutation(len(indices), self._seed, epoch)
        for attempt in range(len(indices)):  # an unreadable photo is replaced by the next one
            index = indices[order[(start + attempt) % len(indices)]]
            if scene := self._read_cached(index):
                if self._config.crop != "device":
                    scene = crop_scene(scene, self._config, np.random.default_rng([self._seed, position, 1]))
                return self._examples[index], scene, (self._seed << 64) + position
        raise TrainingError(
            f"none of the {len(indices)} training photos can be read, such as {self._examples[index].image}"
        )

    def _read_cached(self, index: int) -> Scene | None:
        if index in self._cache or index in self._unreadable:
            return self._cache.get(index)
        example = self._examples[index]
        try:
            scene = read_scene(example, self._config)
        except (ImageError, StorageError) as error:
            if is_outage(error, example):
                raise
            self._unreadable.add(index)
            self._on_skip(f"skipped {example.image}: {error}")
            return None
        # Photos are sampled uniformly, so an eviction policy would not raise the hit rate.
        if self._free_bytes > 0:
            self._cache[index] = scene
            self._free_bytes -= scene.labels.nbytes + scene.image.nbytes * (2 if example.hazy else 1)
        return scene


def is_outage(error: Exception, example: Example) -> bool:
    """Whether a remote store failed, not the photo. Skipping it would shrink the corpus for the whole run."""
    if example.image.is_local or isinstance(error, ImageError | MissingFileError | ArchivedObjectError):
        return False
    # s3fs also raises PermissionError for expired credentials, which affect every object.
    return get_s3_error_code(error.__cause__ or error) != "AccessDenied"


def _upload_layer(arrays: list[np.ndarray], device: torch.device) -> Tensor:
    """Stack (H, W, C) arrays into a float32 (B, C, H, W) tensor on `device`."""
    stacked = torch.from_numpy(np.stack(arrays))
    if device.type == "cuda":
        stacked = stacked.pin_memory()
    return stacked.to(device, non_blocking=True).float().permute(0, 3, 1, 2)


@lru_cache(maxsize=16)
def _build_permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
