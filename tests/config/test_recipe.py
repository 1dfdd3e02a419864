import json

import pytest

from deeppose import ConfigError, PluginError, Recipe, load_recipe
from deeppose.config import (
    RECIPE_DIRECTORY,
    BackboneConfig,
    StageConfig,
    parse_overrides,
    resolve_joint_sigmas,
)
from deeppose.config.recipe import RECIPE_KEYS
from deeppose.config.stage import STAGE_KEYS

JOINT_NAMES = "nose", "left_wrist", "right_wrist"
RECIPE_NAMES = sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml"))


@pytest.mark.parametrize("name", [n for n in RECIPE_NAMES if not load_recipe(n).predicts_boxes])
def test_cascade_recipe_accepts_common_overrides(name):
    recipe = load_recipe(name, parse_overrides(["stages=4", "sigma=1.7", "seed=3", "steps=5"]))
    assert [(stage.refinement.sigma, stage.step_count) for stage in recipe.stages] == [(1.7, 5)] * 4
    assert recipe.seed == 3


@pytest.mark.parametrize(("name", "sigma"), [("paper", 2.0), ("paper-flic", 1.0)])
def test_paper_recipe_matches_published_settings(name, sigma):
    recipe = load_recipe(name)
    assert (len(recipe.stages), recipe.max_validation_images, recipe.flip_average) == (3, 50, False)
    for stage in recipe.stages:
        assert stage.backbone == BackboneConfig(name="alexnet", pretrained=False, dropout_rate=0.6)
        assert (stage.crop.input_size, stage.loss.name, stage.batch_size) == ((220, 220), "l2", 128)
        assert (stage.optimiser.name, stage.optimiser.learning_rate) == ("adagrad", 0.0005)
        assert (stage.refinement.sigma, stage.displacement.sample_count) == (sigma, 40)
        assert stage.refinement.has_independent_crops


def test_stage_inherits_settings_from_previous_stage():
    recipe = load_recipe("paper", {"stage2.steps": 7, "steps": 3, "stages": 4, "stage4.steps": 9})
    assert [stage.step_count for stage in recipe.stages] == [3, 7, 7, 9]


def test_file_with_bom_and_crlf_extends_its_base(tmp_path):
    (tmp_path / "base.toml").write_text('base = "paper"\nseed = 4\n')
    text = 'base = "base.toml"\r\n[stage2]\r\nsize = [64, 96]\r\n'
    (tmp_path / "mine.toml").write_bytes(text.encode("utf-8-sig"))
    expected = load_recipe("paper", {"seed": 4, "stage2.size": (64, 96)})
    assert load_recipe(tmp_path / "mine.toml") == expected


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_recipe_round_trips_through_flat_keys(name):
    recipe = load_recipe(name, {"options.widths": [1, 2]})
    stored = json.loads(recipe.model_dump_json())
    assert (tuple(stored), list(stored["stages"][0])) == (RECIPE_KEYS, list(STAGE_KEYS))
    assert len({recipe, Recipe.model_validate(stored), load_recipe(recipe)}) == 1


def test_every_field_has_exactly_one_flat_key():
    field_paths = []
    for name, value in StageConfig().model_dump().items():
        field_paths += [f"{name}.{field}" for field in value] if isinstance(value, dict) else [name]
    assert sorted(field_paths) == sorted([*STAGE_KEYS.values(), "auto_keys"])


def test_settings_are_read_and_replaced_by_flat_key():
    config = StageConfig().replace_settings({"batch": 8, "rank": 4})
    assert (config.batch_size, config.backbone.lora_rank, config.get_setting("rank")) == (8, 4, 4)
    assert config.to_settings(exclude_defaults=True) == {"rank": 4, "batch": 8}
    assert load_recipe("paper", {"stage2.sigma": 1}).get_setting("stage3.sigma") == 1
    for key in ("rank", "lora_rank"):
        with pytest.raises(ConfigError, match=rf"\b{key}\b"):
            config.replace_settings({key: -1})


@pytest.mark.parametrize(
    ("assignment", "pattern"),
    [
        ("sigam=1", "'sigam'.*'sigma'"),
        ("stage2.step=1", "'steps'"),
        ("later.steps=1", "'stage2.steps'"),
        ("stage2.seed=1", "'stage2.seed'.*'seed'"),
        ("stage5.steps=1", "3 stages"),
        ("sigma=-1", "sigma=-1: .*above 0"),
        ("sigma=nan", "sigma=nan: .*above 0"),
        ("sigma=[]", "sigma="),
        ("sigma={wrist=0}", "sigma="),
        ("stage2.sigma.wrist=1", "one table"),
        ("steps=many", "steps=many: .*integer"),
        ("stage2.colour=-1", "stage 2: colour=-1"),
        ("size=[64, 4]", " size=4"),
        ("validation=0", "^validation=0"),
        ("weights=[1, 0]", "^weights=0"),
        ("stages=0", "stages=0"),
        ("head=box", "head=box, loss=box"),
        ("loss=detector", "head=detector, loss=detector"),
        ("mark_box=true", "head=cells"),
        ("cache=2", "frozen"),
        ("sigma", "KEY=VALUE"),
    ],
)
def test_invalid_setting_error_names_flat_key(assignment, pattern):
    with pytest.raises(ConfigError, match=pattern):
        load_recipe("paper", parse_overrides([assignment]))


@pytest.mark.parametrize("key", ["backbone", "head", "loss"])
def test_unknown_component_is_reported_before_a_conflict(key):
    with pytest.raises(PluginError, match=f"{key} 'missing'"):
        load_recipe("quick", {f"stage2.{key}": "missing", "pretrained": False})


def test_epochs_resolve_to_steps_unless_steps_are_set_later():
    recipe = load_recipe("coco-resnet50-rle", {"stages": 2, "stage2.steps": 100})
    first, second = recipe.resolve_epochs(512 * 300).stages
    assert (first.step_count, first.warm_up_steps) == (210 * 300, 500)
    assert first.milestone_steps == (170 * 300, 200 * 300)
    assert (second.step_count, second.milestone_steps) == (100, (81, 95))
    config = first.replace_settings({"epochs": 4, "milestones": [3], "warm_up": 0.1})
    config = config.resolve_epochs(512 * 5)
    assert (config.step_count, config.milestone_steps, config.warm_up_steps) == (20, (15,), 2)


@pytest.mark.parametrize(
    "sigma", ["[1, 3, 2]", "{default=1, wrist=2, LWrist=3}", "{nose=1, wrist=3, right_wrist=2}"]
)
def test_sigma_for_each_joint_resolves_and_round_trips(sigma):
    recipe = load_recipe("paper", parse_overrides([f"stage2.sigma={sigma}", "stage3.sigma=0.5"]))
    sigmas = [stage.refinement.sigma for stage in recipe.stages]
    assert list(resolve_joint_sigmas(sigmas[1], JOINT_NAMES)) == [1, 3, 2]
    assert resolve_joint_sigmas(sigmas[2], JOINT_NAMES) == 0.5
    assert (
        len({recipe, load_recipe(recipe), Recipe.model_validate_json(recipe.model_dump_json())})
        == 1
    )


@pytest.mark.parametrize(
    ("sigma", "pattern"),
    [([1, 2], "2 numbers for 3"), ({"wrist": 1}, "no value for nose"), ({"noze": 1}, "'nose'")],
)
def test_sigma_that_does_not_fit_the_skeleton_raises(sigma, pattern):
    config = StageConfig.from_settings({"sigma": sigma})
    with pytest.raises(ConfigError, match=pattern):
        resolve_joint_sigmas(config.refinement.sigma, JOINT_NAMES)


def test_unknown_recipe_error_suggests_closest_name():
    with pytest.raises(ConfigError, match="'classic'"):
        load_recipe("clasic")


@pytest.mark.parametrize(
    ("text", "pattern"),
    [('base = "r.toml"', "base"), ("steps: 3", "TOML"), ("", "settings"), ('base = ""', "''")],
)
def test_invalid_recipe_file_raises(tmp_path, text, pattern):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(ConfigError, match=pattern):
        load_recipe(tmp_path / "r.toml")


def test_every_setting_is_documented(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/training.md").read_text(encoding="utf-8")
    assert [key for key in (*RECIPE_KEYS, *STAGE_KEYS) if f"| `{key}` |" not in manual] == []
