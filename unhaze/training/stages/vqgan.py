"""Learning the codebook on clear photos (IPC-Dehaze, appendix B.1). Both families start here."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unhaze.data.batch import Batch
from unhaze.evaluation.fidelity import compute_psnr
from unhaze.models.base import DehazingModel
from unhaze.models.blocks import build_conv
from unhaze.models.correction import resize_bilinear
from unhaze.models.quantizer import apply_straight_through
from unhaze.training.recipe import Recipe, StageConfig
from unhaze.training.stages.base import StageOutput
from unhaze.training.stages.image import ImageStage
from unhaze.training.validation import Validation, build_image_grid

COMMITMENT = 0.25
_RESTART_EVERY = 20
_RESTART_UNTIL = 0.8  # the share of the stage; after it the codes settle


class VQGANStage(ImageStage):
    model: DehazingModel
    pull: Tensor

    def __init__(self, model: DehazingModel, recipe: Recipe, config: StageConfig) -> None:
        super().__init__(model, recipe, config)
        sizes = model.config.vqgan
        guided = self.features and config.losses.semantic
        self.to_semantics = (
            build_conv(sizes.code_dim, self.features.deepest_channels, 1)
            if self.features and guided
            else None
        )
        # Each code's summed gradient norm since the last restart; 0 means unused. DDP has already reduced it.
        self.register_buffer("pull", torch.zeros(sizes.codes))

    def get_trainable_modules(self) -> list[nn.Module]:
        return [self.model.vqgan, *filter(None, [self.to_semantics])]

    def forward(self, batch: Batch) -> StageOutput:
        vqgan, weights = self.model.vqgan, self.config.losses
        image = self.model.downscale_image(batch.image)
        latent, _ = vqgan.encoder(image)
        codes = vqgan.codebook.find_nearest(latent)
        vectors = vqgan.codebook(codes)
        picture, _ = vqgan.decoder(apply_straight_through(vectors, latent))

        losses = self.compute_image_losses(picture, image)
        code = F.mse_loss(vectors, latent.detach()) + COMMITMENT * F.mse_loss(latent, vectors.detach())
        losses["code"] = weights.code * code
        if self.features and self.to_semantics:
            semantics = resize_bilinear(self.features.extract_deepest(image), latent)
            losses["semantic"] = weights.semantic * F.mse_loss(self.to_semantics(latent), semantics)
        used = torch.zeros_like(self.pull).index_fill(0, codes.flatten(), 1)
        return StageOutput(losses, {"codebook_use": used.mean()})

    @torch.no_grad()
    def on_step_end(self, step: int) -> None:
        """Restart unused codes beside those with the largest gradients, which splits their clusters."""
        if step + 1 == self.config.steps:
            self.model.freeze_encoder_copy()
        codes = self.model.vqgan.codebook.weight
        assert codes.grad is not None
        self.pull += codes.grad.norm(dim=1)
        if (step + 1) % _RESTART_EVERY or step > _RESTART_UNTIL * self.config.steps:
            return
        unused = (self.pull == 0).nonzero().flatten()
        used_codes = self.pull.argsort(descending=True, stable=True)[: len(codes) - len(unused)]
        if len(used_codes):
            parents = codes[used_codes[torch.arange(len(unused)) % len(used_codes)]]
            noise = torch.randn(parents.shape, generator=torch.Generator().manual_seed(step))
            codes[unused] = parents + 0.1 * parents.abs().mean(1, keepdim=True) * noise.to(codes)
        self.pull.zero_()

    def validate(self, batch: Batch) -> Validation:
        vqgan, image = self.model.vqgan, self.model.downscale_image(batch.image)
        codes = [vqgan.codebook.find_nearest(vqgan.encoder(photo)[0]) for photo in image.split(1)]
        pictures = torch.cat([vqgan.decoder(vqgan.codebook(grid))[0] for grid in codes]).clamp(0, 1)
        scores = {
            "psnr": compute_psnr(pictures, image).mean().item(),
            "codebook_use": len(torch.cat(codes).unique()) / len(self.pull),
        }
        return Validation(scores, build_image_grid(image, pictures))
