import logging
from dataclasses import replace

import numpy as np
import pytest
import tomli_w
from PIL import Image

from deeppose import ConfigError, Dataset, People, Skeleton, load_recipe
from deeppose.geometry import compute_initial_crop
from deeppose.skeleton import LSP
from deeppose.training import auto_settings
from deeppose.training.auto_settings import resolve_auto_settings
from deeppose.training.input_validation import load_training_inputs
from deeppose.training.run import RECIPE_FILE

FRAME_SIZE, FRAME_COUNT = (832, 747), 40
FIXED_OVERRIDES = {
    "stage1": auto_settings.FIRST_STAGE_DEFAULTS,
    "stage2": auto_settings.REFINEMENT_DEFAULTS,
}
FIXED_RECIPE = load_recipe("finetune", FIXED_OVERRIDES)


@pytest.fixture
def make_frames(tmp_path, rng):
    """Return a function that makes poses of a given `extent`, whose centres move by `travel`."""

    def make_instances(travel, extent=200, joint_count=5, image_size=FRAME_SIZE, hidden=0):
        paths = [tmp_path / f"{index}.png" for index in range(2)]
        for path in paths:
            Image.new("1", image_size).save(path)
        centres = np.divide(image_size, 2) + travel * rng.uniform(-0.5, 0.5, (FRAME_COUNT, 1, 2))
        poses = centres + extent * np.linspace(-0.5, 0.5, joint_count)[:, None]
        mask = rng.random(poses.shape[:2]) >= hidden
        boxes = np.full((FRAME_COUNT, 4), np.nan)
        return People(paths * (FRAME_COUNT // 2), boxes, poses, mask).select_labelled()

    return make_instances


def resolve_recipe(instances, overrides=None, skeleton=None):
    skeleton = skeleton or Skeleton.from_joint_count(instances.mask.shape[1])
    return resolve_auto_settings(load_recipe("finetune", overrides), instances, skeleton)


def count_training_tokens(recipe, joint_count):
    return sum(
        crop_count * np.prod(stage.crop.input_size) / 14**2 * stage.batch_size * stage.step_count
        for crop_count, stage in zip((1, joint_count), recipe.stages, strict=True)
    )


def test_anchored_joints_get_a_logged_region_that_encloses_them(make_frames, caplog):
    instances = make_frames(travel=100)
    with caplog.at_level(logging.INFO, "deeppose"):
        first, second = resolve_recipe(instances).stages
    centre, size = compute_initial_crop(np.array([[0.0, 0, *FRAME_SIZE]]), first.crop)
    assert (np.abs(instances.poses - centre) < 0.45 * size).all() and (size < 450).all()
    assert second.refinement.sigma_unit == "box" and not first.auto_keys + second.auto_keys
    assert f"sigma={second.refinement.sigma}" in caplog.text and "region=[0,0,1,1]" in caplog.text


def test_free_animal_keeps_the_full_frame_and_the_fixed_settings(make_frames):
    assert resolve_recipe(make_frames(travel=250)) == FIXED_RECIPE


def test_people_keep_the_fixed_settings(make_frames):
    instances = make_frames(travel=100, joint_count=len(LSP), hidden=0.3)
    assert resolve_recipe(instances, skeleton=LSP) == FIXED_RECIPE


def test_wide_boxes_change_only_the_first_input_size(make_frames):
    instances = make_frames(travel=100, hidden=0.3)
    recipe = resolve_recipe(replace(instances, boxes=np.tile([0, 0, 600, 300], (FRAME_COUNT, 1))))
    assert recipe == load_recipe(FIXED_RECIPE, {"stage1.size": (168, 84)})


@pytest.mark.parametrize(
    "arguments",
    [
        {"travel": 400, "hidden": 0.3},
        {"travel": 400, "hidden": 0.3, "joint_count": 30},
        {"travel": 900, "extent": 60, "image_size": (1920, 1080)},
        {"travel": 400, "joint_count": 1},
    ],
)
def test_hidden_joints_or_small_animals_get_frame_settings_within_the_cost_limit(
    make_frames, arguments
):
    instances = make_frames(**arguments)
    recipe, joint_count = resolve_recipe(instances), instances.mask.shape[1]
    first, second = recipe.stages
    assert not first.crop.has_region and first.crop.input_size[0] >= first.crop.input_size[1]
    assert (second.refinement.sigma_unit, second.crop.input_size) == ("box", (56, 56))
    fixed_cost = count_training_tokens(FIXED_RECIPE, joint_count)
    assert count_training_tokens(recipe, joint_count) < 1.45 * fixed_cost


def test_explicit_settings_are_kept_and_the_others_follow_them(make_frames):
    instances = make_frames(travel=100)
    first, second = resolve_recipe(instances, {"sigma": 1.5, "steps": 7}).stages
    assert (second.refinement.sigma, second.refinement.sigma_unit) == (1.5, "torso")
    assert first.step_count == second.step_count == 7 and first.crop.has_region
    first, second = resolve_recipe(instances, {"region": [0, 0, 1, 1], "stage1.size": 112}).stages
    assert first.crop.input_size == (112, 112) and not first.crop.has_region
    token_side = np.prod(FRAME_SIZE) ** 0.5 / 8
    assert second.refinement.sigma * FRAME_SIZE[0] == pytest.approx(1.25 * token_side, rel=0.05)


def test_resumed_run_keeps_the_values_in_its_recipe(make_frames, tmp_path):
    instances, run_directory = make_frames(travel=100), tmp_path / "run"
    dataset = Dataset("frames", "", Skeleton.from_joint_count(5), instances, instances.take([]))
    arguments = load_recipe("finetune"), dataset, None, run_directory, True
    assert load_training_inputs(*arguments)[0].stages[0].crop.has_region
    run_directory.mkdir()
    (run_directory / "run.json").write_text('{"format": 3}')
    (run_directory / RECIPE_FILE).write_text(tomli_w.dumps(FIXED_RECIPE.to_tables(True)))
    recipe, _ = load_training_inputs(*arguments)
    assert [stage.crop for stage in recipe.stages] == [stage.crop for stage in FIXED_RECIPE.stages]
    assert recipe.stages[1].refinement == FIXED_RECIPE.stages[1].refinement


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("detector", {"size": "auto"}),
        ("detector", {"region": [0, 0, 0.5, 0.5]}),
        ("finetune", {"rank": "auto"}),
        ("finetune", {"region": [0.5, 0, 0.6, 1]}),
        ("finetune", {"region": [10, 10, 300, 200]}),
        ("finetune", {"region": [0, 0, 1]}),
        ("finetune", {"sigma_unit": "pixels"}),
    ],
)
def test_invalid_value_error_names_its_key(name, overrides):
    with pytest.raises(ConfigError, match=next(iter(overrides))):
        load_recipe(name, overrides)
