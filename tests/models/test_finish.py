"""The finishing step, on a photo four times the size of its working copy."""

import torch
import torch.nn.functional as F

from unhaze.models.correction import Correction
from unhaze.models.finish import FinishConfig, finish

AIRLIGHT = 0.8


def apply_finish(photo, gain, enabled=True, **config):
    gain = gain * torch.ones(1, 3, 32, 32)
    maps = Correction(gain, AIRLIGHT * (1 - gain))
    return finish(maps, F.avg_pool2d(photo, 4), FinishConfig(enabled=enabled, **config)).apply(photo)


def create_noise(amplitude):
    return amplitude * torch.randn(1, 1, 128, 128, generator=torch.Generator().manual_seed(0)).repeat(
        1, 3, 1, 1
    )


def test_no_correction_stays_none():
    photo = 0.5 + create_noise(0.1)
    torch.testing.assert_close(apply_finish(photo, 1.0, veil=1.0), photo, atol=1e-4, rtol=0)


def test_the_grain_of_a_blank_sky_is_not_amplified():
    sky = AIRLIGHT + create_noise(0.003)
    assert apply_finish(sky, 5.0).std() < 0.4 * apply_finish(sky, 5.0, enabled=False).std()


def test_texture_gets_at_least_the_heads_gain():
    wall = 0.7 + create_noise(0.03)
    assert apply_finish(wall, 2.0).std() > 2 * wall.std()


def test_a_veil_that_the_head_left_comes_off_texture_and_not_off_the_sky():
    wall, sky = 0.4 + create_noise(0.05), torch.full((1, 3, 128, 128), 0.4)
    assert apply_finish(wall, 1.1, veil=1.0).std() > 1.15 * apply_finish(wall, 1.1).std()
    torch.testing.assert_close(apply_finish(sky, 1.1, veil=1.0), apply_finish(sky, 1.1), atol=1e-4, rtol=0)


def test_a_gain_that_spills_over_an_outline_draws_less_of_a_rim():
    photo = torch.full((1, 3, 128, 128), 0.7)
    photo[..., :62] = 0.3  # something near, in front of fog
    gain = torch.where(torch.arange(32) < 15, 1.0, 4.0)

    def measure_rim(result):
        return 0.3 - result[..., 50:62].min()

    assert measure_rim(apply_finish(photo, gain)) < 0.5 * measure_rim(
        apply_finish(photo, gain, enabled=False)
    )


def test_clarity_goes_to_faint_texture_and_spares_what_is_lively_already():
    def measure_gain(amplitude):
        wall = 0.6 + F.interpolate(create_noise(amplitude)[..., :64, :64], scale_factor=2)
        plain, clearer = (apply_finish(wall, 2.0, clarity=each, ample_contrast=0.04) for each in (0, 3))
        return clearer.std() / plain.std()

    assert measure_gain(0.01) > 1.5
    assert measure_gain(0.15) < 1.05
