import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import create_scene
from unhaze.data.corpus import ExampleKind
from unhaze.data.haze import HazeConfig, synthesise_haze
from unhaze.data.haze.augmentation import remove_existing_haze
from unhaze.data.haze.operations import label_by_difference
from unhaze.data.rng import PerSampleRng

IMAGE = torch.from_numpy(create_scene(32, 32)).permute(2, 0, 1)[None] / 255
NEARNESS = torch.linspace(0, 1, 32).view(1, 1, 32, 1).expand(1, 1, 32, 32)
NO_SKY = torch.zeros_like(NEARNESS)


def synthesise_pairs(seeds, kind=ExampleKind.SCENE, **config):
    planes = (layer.expand(len(seeds), -1, -1, -1) for layer in (IMAGE, NEARNESS, NO_SKY))
    kinds = torch.full((len(seeds), 1, 1, 1), int(kind))
    return synthesise_haze(*planes, kinds, PerSampleRng(seeds), HazeConfig(**config))


@given(
    st.lists(st.integers(0, 2**62), min_size=2, max_size=4),
    st.sampled_from(["paper", "rich"]),
    st.sampled_from(ExampleKind),
)
def test_a_samples_haze_is_in_range_and_depends_on_its_seed_alone(seeds, recipe, kind):
    in_batch, alone = (synthesise_pairs(part, kind, recipe=recipe) for part in (seeds, seeds[-1:]))
    for actual, expected in zip(in_batch, alone, strict=True):
        assert 0 <= actual.min() <= actual.max() <= 1
        assert (actual[-1:] - expected).abs().mean() < 1e-3


def test_the_streams_of_consecutive_seeds_are_uniform_and_uncorrelated():
    rng = PerSampleRng(range(2000))
    first, second = rng.sample_uniform().flatten(), rng.sample_uniform().flatten()
    assert torch.histc(first, 4, 0, 1).tolist() == pytest.approx([500] * 4, abs=60)
    correlations = torch.corrcoef(torch.stack([first, second, first.roll(1), second.roll(1)]))
    assert (correlations - torch.eye(4)).abs().max() < 0.07


@pytest.mark.parametrize("recipe", ["paper", "rich"])
def test_haze_thickens_with_distance(recipe):
    dark_channel = synthesise_pairs(range(64), recipe=recipe, veil_share=0).hazy.amin(1)
    assert dark_channel[:, :8].mean() > dark_channel[:, -8:].mean() + 0.1


def test_the_papers_target_is_the_source_photo():
    assert torch.equal(synthesise_pairs([0], recipe="paper").target, IMAGE)


def test_the_stated_share_of_samples_has_no_haze():
    hazy, target, label = synthesise_pairs(range(400), clear_share=0.25, thin_share=0)
    is_unchanged = (hazy - target).abs().mean((1, 2, 3)) < 0.03  # only the camera's noise differs
    assert is_unchanged.float().mean() == pytest.approx(0.25, abs=0.06)
    assert label[is_unchanged].mean() < 0.01 < 0.95 < label[~is_unchanged].mean()


def test_haze_free_photos_appear_with_and_without_haze():
    labels = synthesise_pairs(range(200), ExampleKind.HAZE_FREE).haze_label
    assert (labels == 0).float().mean() > 0.5
    assert (labels == 1).float().mean() > 0.2


@pytest.mark.parametrize("recipe", ["paper", "rich"])
def test_real_haze_is_labelled_hazy_and_gets_no_more(recipe):
    hazy, target, label = synthesise_pairs(range(32), ExampleKind.UNPAIRED, recipe=recipe)
    assert label.tolist() == [1] * 32
    assert (hazy - target).abs().mean() < 0.02


def test_the_label_rises_gradually_as_haze_thickens():
    veil = torch.linspace(0, 0.2, 41).view(-1, 1, 1, 1)
    labels = label_by_difference(torch.lerp(IMAGE, torch.tensor(0.9), veil), IMAGE)
    assert (labels[0], labels[-1]) == (0, 1)
    assert 0 <= labels.diff().min() <= labels.diff().max() < 0.08


def test_a_photos_own_haze_is_removed_from_the_distance_only():
    hazy = 0.6 * IMAGE + 0.3
    far, near = (remove_existing_haze(hazy, NO_SKY + nearness, NO_SKY, 0.9) for nearness in (0.2, 0.9))
    assert far.amin(1).mean() < hazy.amin(1).mean() - 0.1
    assert torch.equal(near, hazy)
