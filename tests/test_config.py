import json

import pytest

from unhaze.config import from_dict, override, parse_assignments, parse_changes, to_dict
from unhaze.errors import ConfigError
from unhaze.training.presets import PRESETS, preset


def apply_assignments(*assignments):
    return override(preset("ipc", "tiny"), parse_assignments(assignments))


@pytest.mark.parametrize(
    ("family", "name"), [(family, name) for family in PRESETS for name in PRESETS[family]]
)
def test_every_preset_round_trips_through_json(family, name):
    recipe = preset(family, name)
    assert from_dict(type(recipe), json.loads(json.dumps(to_dict(recipe)))) == recipe


def test_numbers_are_parsed_in_any_notation():
    stage = apply_assignments(
        "vqgan.lr=1e-4", "vqgan.steps=4e5", "vqgan.clip=2", "vqgan.halve_at=[10, 20_000]"
    ).vqgan
    assert (stage.lr, stage.steps, stage.clip, stage.halve_at) == (0.0001, 400_000, 2.0, (10, 20_000))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("vqgan.stpes=3", "did you mean vqgan.steps"),
        ("vqgan.steps=1.5", "vqgan.steps must be a whole number"),
        ("vqgan.steps=true", "vqgan.steps must be a whole number"),
        ("vqgan.steps=0", "vqgan.steps must be above 0"),
        ("haze.recipe=thick", "haze.recipe must be one of paper, rich"),
        ("seed", "expected key=value"),
    ],
)
def test_bad_changes_are_refused_by_name(assignment, message):
    with pytest.raises(ConfigError, match=message):
        apply_assignments(assignment)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "critic:\n  steps: 2\nhaze:\n  recipe: rich\ncritic:\n  lr: 0.1\n",
            "critic is repeated, on lines 1 and 5",
        ),
        ("critic: {steps: 2, 'steps': 3}", "steps is repeated"),
        ("critic.steps: 2\ncritic:\n  steps: 3\n", "sets critic.steps more than once"),
    ],
)
def test_a_key_that_a_recipe_repeats_is_refused_by_name(text, message):
    with pytest.raises(ConfigError, match=f"recipe.yaml .*{message}"):
        parse_changes(text.encode(), "recipe.yaml")


def test_a_recipe_may_mix_dotted_keys_sections_and_merges():
    text = b"vqgan: &shared {steps: 2, lr: 0.5}\ncritic: {<<: *shared, steps: 3}\ncritic.clip: 4\n"
    critic = override(preset("ipc", "tiny"), parse_changes(text, "recipe.yaml")).critic
    assert (critic.steps, critic.lr, critic.clip) == (3, 0.5, 4)
