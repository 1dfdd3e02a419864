"""Choosing the settings that a recipe gives as `auto`, from the training labels and image sizes.

The bundled models' settings suit an instance that fills its box. Three kinds of project, all
labelled on full frames, get *frame settings* instead: see `_needs_frame_settings`.
`python -m experiments.auto_settings` compares the two.
"""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from deeppose import geometry
from deeppose.config import Recipe, StageConfig, format_settings
from deeppose.config.components import FULL_REGION, Region
from deeppose.data.dataset import People
from deeppose.data.images.files import read_image_size
from deeppose.networks.backbones.dinov2 import PATCH_SIZE
from deeppose.skeleton import Skeleton

logger = logging.getLogger(__name__)

# The crops of the bundled models, and a short schedule: for stage 1, and for a later stage.
FIRST_STAGE_DEFAULTS: dict[str, Any] = {
    "region": FULL_REGION,
    "size": (98, 140),
    "shift": 0.06,
    "rotation": 30,
    "batch": 16,
    "steps": 150,
}
REFINEMENT_DEFAULTS: dict[str, Any] = {
    "sigma": 0.8,
    "sigma_unit": "torso",
    "size": (42, 42),
    "shift": 0.1,
    "rotation": 30,
    "batch": 16,
    "steps": 100,
}
DEFAULT_GRID = np.array(FIRST_STAGE_DEFAULTS["size"]) // PATCH_SIZE
MAX_ASPECT_DISTORTION = 2  # of a typical box in the default size; above it, the size is chosen
MAX_INSTANCES = 1000  # a larger data set is subsampled, since each image's header is read

MIN_REGION_IMAGES, MIN_ANCHOR_LABELS = 20, 10  # fewer do not show where a joint can be
REGION_MARGIN = 0.15  # around all labels, relative to the longer side of their bounds
MAX_REGION_AREA = 0.8  # a larger fraction of the frame gains too little resolution
MAX_INCOMPLETE_FRACTION = 0.25  # if more poses lack a joint, their extent is an unstable unit

# Frame settings. A *token side* is the side of the square of image pixels that one token covers.
TARGET_TOKEN_SIDE, MAX_TOKEN_COUNT = 64, 100  # of stage 1
CROP_TOKEN_SIDES = 1.25  # a joint's crop, in stage 1's token sides, to which its errors scale
MAX_CROP_DOWNSCALE, DETAILED_CROP_SIZE = 1.5, 56  # a crop reduced by more gets the larger size
FIXED_CAMERA_ROTATION = 15
REFINEMENT_SHIFT = 0.2  # stage 1's errors on new frames exceed those on a few training frames
FRAME_BATCH_SIZE = 8  # the output layers start from zero, so they need updates more than samples
FIRST_STAGE_TOKEN_BUDGET = 144_000  # tokens in all steps, to which training time is proportional
MAX_COST_RATIO, MAX_STEP_COUNT = 1.4, 400  # the ratio is to the default settings' tokens


@dataclass(frozen=True, eq=False)
class _LabelStatistics:
    """What the settings depend on. Lengths are medians in pixels."""

    joint_count: int
    box_size: Float[np.ndarray, "2"]  # of an initial box
    region: Region
    torso_diameter: float
    needs_frame_settings: bool


def resolve_auto_settings(
    recipe: Recipe, instances: People, skeleton: Skeleton, run_recipe: Recipe | None = None
) -> Recipe:
    """Return `recipe` with a value for each `auto` setting, and log those values.

    `instances` are labelled training instances. A stage that is in `run_recipe`, the recipe of a
    run that is being resumed, keeps its values, whichever version chose them.
    """
    if not any(stage.auto_keys for stage in recipe.stages):
        return recipe
    statistics, stages = _compute_label_statistics(instances, skeleton), list[StageConfig]()
    for index, stage in enumerate(recipe.stages):
        if run_recipe and index < len(run_recipe.stages):
            values = run_recipe.stages[index].to_settings()
        elif index:
            values = _choose_refinement_settings(stage, stages[0], statistics)
        else:
            values = _choose_first_stage_settings(stage, statistics)
        # Any other `auto` key, such as stage 1's sigma, has no effect on this stage.
        settings = {key: value for key, value in values.items() if key in stage.auto_keys}
        stages.append(stage.replace(auto_keys=()).replace_settings(settings))
        if settings:
            logger.info(f"stage {index + 1}, chosen from the data: {format_settings(settings)}")
    if "region" in recipe.stages[0].auto_keys and stages[0].crop.has_region:
        logger.info(
            "the model will look for joints only in that region of a frame; "
            "if the camera or the apparatus may move, set region=[0,0,1,1]"
        )
    return recipe.replace(stages=tuple(stages))


def _compute_label_statistics(instances: People, skeleton: Skeleton) -> _LabelStatistics:
    instances = instances.take(range(0, len(instances), -(-len(instances) // MAX_INSTANCES)))
    boxes, full_image_mask = instances.boxes.copy(), np.isnan(instances.boxes).any(axis=1)
    for index in np.flatnonzero(full_image_mask):
        boxes[index] = 0, 0, *read_image_size(instances.files[index])
    low, high = geometry.compute_bounds(instances.poses, instances.mask)
    box_size, extent = np.median(boxes[:, 2:], axis=0), float(np.median((high - low).max(axis=1)))
    # A model of people keeps the crops that it was pretrained with, and predicts from a detector.
    has_frames = bool(full_image_mask.all()) and not skeleton.is_human
    has_one_size = bool((boxes[:, 2:] == box_size).all())
    region = FULL_REGION
    if has_frames and has_one_size and _is_anchored(instances, extent):
        region = _choose_region(low.min(axis=0), high.max(axis=0), box_size)
    diameters = geometry.compute_torso_diameter(instances.poses, boxes, skeleton, instances.mask)
    return _LabelStatistics(
        joint_count=len(skeleton),
        box_size=box_size,
        region=region,
        torso_diameter=float(np.median(diameters)),
        needs_frame_settings=has_frames
        and _needs_frame_settings(instances, region, extent / box_size),
    )


def _needs_frame_settings(
    instances: People, region: Region, relative_extent: Float[np.ndarray, "2"]
) -> bool:
    """Return True if joints keep to a `region`, are often hidden, or all fit in one token."""
    return bool(
        region != FULL_REGION
        or np.mean(~instances.mask.all(axis=1)) > MAX_INCOMPLETE_FRACTION
        or (relative_extent * DEFAULT_GRID).min() < 1
    )


def _is_anchored(instances: People, extent: float) -> bool:
    """Return True if some joint moves by less than a pose's `extent` over all the frames.

    Otherwise the animal moves freely, and may go where no labelled frame shows it.
    """
    joint_indices = np.flatnonzero(instances.mask.sum(axis=0) >= MIN_ANCHOR_LABELS)
    ranges = (
        np.ptp(instances.poses[instances.mask[:, index], index], axis=0).max()
        for index in joint_indices
    )
    return len(instances) >= MIN_REGION_IMAGES and min(ranges, default=np.inf) < extent


def _choose_region(
    low: Float[np.ndarray, "2"], high: Float[np.ndarray, "2"], image_size: Float[np.ndarray, "2"]
) -> Region:
    """Return the fractions of the frame that enclose `low` and `high` with a margin."""
    margin = REGION_MARGIN * (high - low).max()
    low, high = (np.array([low - margin, high + margin]) / image_size).clip(0, 1).round(2)
    x, y, width, height = np.r_[low, high - low].round(2).tolist()
    return (x, y, width, height) if 0 < width * height <= MAX_REGION_AREA else FULL_REGION


def _choose_first_stage_settings(
    stage: StageConfig, statistics: _LabelStatistics
) -> dict[str, Any]:
    """Return the keys of `FIRST_STAGE_DEFAULTS`, given the settings that `stage` fixes."""
    settings = dict(FIRST_STAGE_DEFAULTS)
    settings["region"] = statistics.region if "region" in stage.auto_keys else stage.crop.region
    crop_size = statistics.box_size * settings["region"][2:]
    token_sides, token_count = crop_size / DEFAULT_GRID, DEFAULT_GRID.prod()
    if statistics.needs_frame_settings:
        token_count = np.clip(crop_size.prod() / TARGET_TOKEN_SIDE**2, token_count, MAX_TOKEN_COUNT)
    elif token_sides.max() <= MAX_ASPECT_DISTORTION * token_sides.min():
        return settings
    settings["size"] = _choose_input_size(crop_size, float(token_count))
    if statistics.needs_frame_settings:
        size = settings["size"] if "size" in stage.auto_keys else stage.crop.input_size
        settings |= _choose_schedule(FIRST_STAGE_TOKEN_BUDGET, _count_tokens(size))
    if statistics.region != FULL_REGION:
        settings["rotation"] = FIXED_CAMERA_ROTATION
    return settings


def _choose_refinement_settings(
    stage: StageConfig, first_stage: StageConfig, statistics: _LabelStatistics
) -> dict[str, Any]:
    """Return the keys of `REFINEMENT_DEFAULTS`, given `first_stage` and what `stage` fixes."""
    settings = dict(REFINEMENT_DEFAULTS)
    crop_side = settings["sigma"] * statistics.torso_diameter
    if statistics.needs_frame_settings:
        area = (statistics.box_size * first_stage.crop.region[2:]).prod()
        token_side = (area / _count_tokens(first_stage.crop.input_size)) ** 0.5
        crop_side = max(crop_side, CROP_TOKEN_SIDES * token_side)
        if crop_side > MAX_CROP_DOWNSCALE * settings["size"][0]:
            settings["size"] = DETAILED_CROP_SIZE, DETAILED_CROP_SIZE
        size = settings["size"] if "size" in stage.auto_keys else stage.crop.input_size
        default_budget = _count_training_tokens(FIRST_STAGE_DEFAULTS)
        default_budget += statistics.joint_count * _count_training_tokens(REFINEMENT_DEFAULTS)
        budget = MAX_COST_RATIO * default_budget - FIRST_STAGE_TOKEN_BUDGET
        settings |= _choose_schedule(budget, statistics.joint_count * _count_tokens(size))
        settings["shift"] = REFINEMENT_SHIFT
        if "sigma" in stage.auto_keys:  # a sigma that is given alone is in torso diameters
            settings["sigma_unit"] = "box"
    if "sigma_unit" not in stage.auto_keys:
        settings["sigma_unit"] = stage.refinement.sigma_unit
    if settings["sigma_unit"] == "box":
        settings["sigma"] = float(f"{crop_side / statistics.box_size.max():.2g}")
    return settings


def _choose_input_size(crop_size: Float[np.ndarray, "2"], token_count: float) -> tuple[int, ...]:
    """Return the input size with about `token_count` tokens that distorts `crop_size` least."""
    aspect_ratio = crop_size.max() / crop_size.min()
    short_count = max(round((token_count / aspect_ratio) ** 0.5), 3)
    long_count = max(round(token_count / short_count), short_count)
    grid = (long_count, short_count) if crop_size[0] >= crop_size[1] else (short_count, long_count)
    return tuple(PATCH_SIZE * count for count in grid)


def _choose_schedule(token_budget: float, tokens_per_instance: float) -> dict[str, int]:
    step_count = round(token_budget / tokens_per_instance / FRAME_BATCH_SIZE)
    step_count = min(max(step_count, REFINEMENT_DEFAULTS["steps"]), MAX_STEP_COUNT)
    return {"batch": FRAME_BATCH_SIZE, "steps": step_count}


def _count_tokens(input_size: tuple[int, int]) -> float:
    return input_size[0] * input_size[1] / PATCH_SIZE**2


def _count_training_tokens(settings: dict[str, Any]) -> float:
    """Return the tokens of one crop of each instance in all the steps of `settings`."""
    return _count_tokens(settings["size"]) * int(settings["batch"] * settings["steps"])
