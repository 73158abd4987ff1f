"""The haze that the papers train on."""

import torch
from torch import Tensor

from unhaze import images
from unhaze.data.haze.operations import apply_scattering
from unhaze.data.rng import PerSampleRng


def synthesise_paper_haze(image: Tensor, nearness: Tensor, rng: PerSampleRng) -> Tensor:
    """RIDCP's recipe (Wu et al., 2023), on which IPC-Dehaze trains. The target is `image`."""
    scene = torch.where(rng.sample_bernoulli(0.5), image ** rng.sample_uniform(1.5, 3), image)
    noise_level = rng.sample_bernoulli(0.5) * rng.sample_uniform(2, 25) / 255
    scene = scene + noise_level * rng.sample_normal(image.shape[1:])
    airlight = rng.sample_uniform(0.25, 1) + rng.sample_uniform(-0.025, 0.025, (3, 1, 1))
    hazy = apply_scattering(scene.clamp(0, 1), airlight, 2 * rng.sample_uniform(0.3, 1.5) * (1 - nearness))
    return _compress_jpeg(hazy, rng.sample_bernoulli(0.5), rng.sample_uniform(30, 95))


def _compress_jpeg(batch: Tensor, is_selected: Tensor, quality: Tensor) -> Tensor:
    pixels = batch.clamp(0, 1).mul(255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
    for index in is_selected.flatten().nonzero().flatten().tolist():
        jpeg = images.encode_pixels(pixels[index], "jpeg", quality=int(quality[index]))
        pixels[index] = images.decode(jpeg).pixels
    return torch.from_numpy(pixels).to(batch.device).permute(0, 3, 1, 2) / 255
