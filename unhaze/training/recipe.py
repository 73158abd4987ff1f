"""A recipe holds everything that decides a training run's result."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from unhaze.config import require_positive
from unhaze.data.haze import HazeConfig
from unhaze.data.scenes import DataConfig
from unhaze.errors import ConfigError
from unhaze.models.depth.config import DepthConfig
from unhaze.models.ipc.config import IPCConfig
from unhaze.models.selfpromer.config import SelfPromerConfig


@dataclass(frozen=True)
class LossWeights:
    """A loss with weight 0 is not computed, and needs none of its networks."""

    pixel: float = 1.0
    ssim: float = 0.0
    contrast: float = 0.0
    """Matches local contrast, which the pixel loss reduces wherever the prediction is uncertain."""
    boldness: float = 0.0
    """From 0 to 1: how much more the contrast loss penalises a deficit than an excess."""
    contrast_windows: tuple[int, ...] = (8,)
    """The window sizes, in pixels, of the contrast and structure losses."""
    structure: float = 0.0
    """SSIM's contrast and structure terms on those windows, which is much cheaper than `ssim`."""
    gradient: float = 0.0
    """L1 on the error's spatial gradients, which penalises halos."""
    haze_free: float = 1.0
    """The factor on the image losses of a sample without haze."""
    classifier: float = 0.05
    """Binary cross-entropy of the guided head's probability of haze."""
    perceptual: float = 0.0
    adversarial: float = 0.0
    code: float = 1.0
    latent: float = 0.0
    """Pulls the hazy latent towards the clear photo's codes."""
    semantic: float = 0.0
    """The VGG-feature term of IPC-Dehaze's equation 8."""
    decoded: float = 0.0
    """L1 on the decoder's pixels, when the image losses apply to the correction head."""


@dataclass(frozen=True)
class StageConfig:
    steps: int = 1000
    batch: int = 16
    """Over all workers."""
    micro_batch: int = 0
    """The most samples on a device at once; gradients accumulate to the batch. 0 is no limit."""
    optimizer: Literal["adam", "muon"] = "adam"
    lr: float = 1e-4
    backbone_lr_factor: float = 0.2
    """The factor on `lr` for the context encoder's pretrained backbone."""
    beta2: float = 0.99
    weight_decay: float = 0.0
    warmup: int = 0
    decay_share: float = 0.0
    """The last part of the stage, over which the learning rate falls to zero."""
    halve_at: tuple[int, ...] = ()
    clip: float = 0.0
    """The largest gradient norm. 0 is no limit."""
    losses: LossWeights = LossWeights()
    discriminator_lr: float = 4e-4
    adversarial_from: int = 5000
    end_to_end: bool = False
    """Image losses also train the decoder, and reach the transformer through the choice of codes."""
    grain: float = 0.0
    """The largest noise level that the correction is applied to, beyond what the network saw. A working copy
    averages out a large photo's noise; this teaches the head not to amplify it."""
    own_codes: bool = False
    """IPC's predictor receives its own first-step codes, as at inference, instead of the true codes."""

    def __post_init__(self) -> None:
        require_positive(self, "steps", "batch", "lr")
        if self.micro_batch < 0:
            raise ConfigError(f"micro_batch must be 0 or more, not {self.micro_batch}")


@dataclass(frozen=True)
class LossNetworks:
    backbone: str = "vgg19.tv_in1k"
    """The timm model whose features the perceptual and semantic losses compare."""
    pretrained: bool = True
    """False leaves timm models, a depth model's encoder too, at random weights, and downloads nothing."""
    discriminator_width: int = 64


@dataclass(frozen=True)
class RunConfig:
    """How a run is carried out. These may change between a crash and the resume."""

    log_every: int = 50
    checkpoint_every: int = 500
    validate_every: int = 1000
    keep_checkpoints: int = 2
    reader_threads: int = 4
    cache_gib: float = 1.0
    """The memory for decoded photos on each worker."""
    compile: bool = False

    def __post_init__(self) -> None:
        require_positive(self, *(field.name for field in fields(self) if field.type is int))


@dataclass(frozen=True)
class Recipe:
    """Each family adds its `model` config, then one `StageConfig` for each stage, in order."""

    model: Any
    seed: int = 0
    data: DataConfig = DataConfig()
    haze: HazeConfig = HazeConfig()
    networks: LossNetworks = LossNetworks()
    run: RunConfig = RunConfig()

    @property
    def stages(self) -> dict[str, StageConfig]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.type is StageConfig}


@dataclass(frozen=True)
class IPCRecipe(Recipe):
    model: IPCConfig
    vqgan: StageConfig = StageConfig()
    predictor: StageConfig = StageConfig()
    critic: StageConfig = StageConfig()


@dataclass(frozen=True)
class SelfPromerRecipe(Recipe):
    model: SelfPromerConfig
    depth_model: str = ""
    """The frozen estimator behind the prompt. Empty keeps the starting model's, or takes the bundled one."""
    prompted_share: float = 1.0
    """The other samples train the network without a prompt, which inference runs first."""
    vqgan: StageConfig = StageConfig()
    prompt: StageConfig = StageConfig()


@dataclass(frozen=True)
class DepthRecipe(Recipe):
    model: DepthConfig
    depth: StageConfig = StageConfig()
