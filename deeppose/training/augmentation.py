"""Built-in augmentations: affine and colour jitter, half-body crops, truncation and occlusion.

These functions sample the parameters on the host. `batch.crop_training_images` applies them.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from deeppose import geometry
from deeppose.config import AugmentationConfig
from deeppose.data.dataset import MAX_COORDINATE
from deeppose.training.batch import Occluders

EDGE_PROBABILITIES = 0.1, 0.1, 0.1, 0.7  # of cropping a body from the left, top, right and bottom
MIN_VISIBLE_JOINTS = 3  # a body is not cropped if fewer joints would remain
BODY_MARGIN = 0.3  # how far a body extends beyond its joints, as a fraction of their extent
UNBOUNDED_REGION = np.array([-1, -1, 1, 1], np.float32) * MAX_COORDINATE


class LabelledPoses(NamedTuple):
    """The labels of some instances: `People` without its cost of validation."""

    poses: Float[np.ndarray, "batch joints 2"]
    mask: Bool[np.ndarray, "batch joints"]


class HalfBodyCrops(NamedTuple):
    """The result of cropping away one side of some instances."""

    boxes: Float[np.ndarray, "batch 4"]  # initial boxes around the remaining joints
    visible_region: Float[np.ndarray, "batch 4"]  # unbounded unless the image is truncated
    removed_mask: Bool[np.ndarray, "batch joints"]  # the labelled joints that were cropped away


def sample_crop_transforms(
    centre: Float[np.ndarray, "batch crops 2"],
    size: Float[np.ndarray, "batch crops 2"],
    mirrored: Bool[np.ndarray, "batch 1"],
    config: AugmentationConfig,
    rng: np.random.Generator,
) -> Float[np.ndarray, "batch crops 2 3"]:
    """Return jittered transforms for crops with the given `centre` and `size`.

    An instance's crops share one rotation, scale and reflection. Each crop has its own shift.
    """
    angle = np.radians(config.rotation) * rng.triangular(-1, 0, 1, mirrored.shape)
    scale = (1 + config.scale) ** rng.uniform(-1, 1, (*mirrored.shape, 1))
    size = size * np.asfortranarray(scale * np.where(mirrored[..., None], [-1, 1], 1), size.dtype)
    transforms = geometry.make_crop_transform(centre, size, angle.astype(size.dtype))
    shifts = 2 * config.shift * (rng.random(centre.shape[::-1]).astype(size.dtype) - 0.5)
    shift_x, shift_y = shifts.swapaxes(1, 2)
    for row in np.moveaxis(transforms, -2, 0):  # `denormalise_points`, an axis at a time for speed
        row[..., 2] += row[..., 0] * shift_x + row[..., 1] * shift_y
    return transforms


def sample_colour_transforms(
    count: int, strength: float, rng: np.random.Generator
) -> Float[np.ndarray, "count 4 3"]:
    """Return affine maps of (r, g, b, 1) that jitter saturation, contrast, tint and brightness."""
    saturation, contrast, brightness = strength * rng.uniform(-1, 1, (3, count))
    tint = 1 + strength / 4 * rng.uniform(-1, 1, (count, 3)).T.copy()
    transforms = np.empty((4, 3, count), np.float32)  # so that NumPy's inner loops are long
    transforms[:3] = ((1 + saturation) * np.eye(3)[..., None] - saturation / 3) * (
        (1 + contrast) * tint
    )
    transforms[3] = brightness / 3 - contrast / 2
    return transforms.transpose(2, 0, 1)


def sample_half_body_crops(
    instances: LabelledPoses,
    boxes: Float[np.ndarray, "batch 4"],
    config: AugmentationConfig,
    rng: np.random.Generator,
) -> HalfBodyCrops:
    """Shrink some `boxes` to one part of the body. Truncation also erases the image beyond it."""
    count = len(boxes)
    uniform_sample, edge_indices = rng.random(count), rng.choice(4, count, p=EDGE_PROBABILITIES)
    fractions = rng.uniform(0.2, 0.8, (count, 1))
    rows = np.flatnonzero(
        uniform_sample < config.truncation_probability + config.half_body_probability
    )
    poses, mask = (np.asfortranarray(array[rows]) for array in instances)
    low, high = geometry.compute_bounds(poses, mask)
    boundary, edge_indices = low + fractions[rows] * (high - low), edge_indices[rows]
    region, indices = np.tile(UNBOUNDED_REGION, (len(rows), 1)), np.arange(len(rows))
    region[indices, edge_indices] = boundary[indices, edge_indices % 2]
    region = np.asfortranarray(region)
    is_inside = (poses >= region[:, None, :2]) & (poses <= region[:, None, 2:])
    visible_mask = mask & is_inside.all(axis=-1)
    is_cropped = visible_mask.sum(axis=1) >= MIN_VISIBLE_JOINTS
    visible_mask |= mask & ~is_cropped[:, None]

    # Clip the original tight box to the region, and to a margin around the visible joints.
    low, high = geometry.compute_bounds(poses, visible_mask)
    centre, size = geometry.compute_centre_and_size(boxes[rows])
    margin = BODY_MARGIN * (high - low).max(axis=1, keepdims=True)
    half_size = geometry.compute_tight_box_size(size) / 2
    low = np.maximum((centre - half_size).clip(low - margin, low), region[:, :2])
    high = np.minimum((centre + half_size).clip(high, high + margin), region[:, 2:])
    cropped_boxes = geometry.pad_boxes(np.hstack([low, np.maximum(high - low, 1)]))

    crops = HalfBodyCrops(
        boxes.copy("K"), np.tile(UNBOUNDED_REGION, (count, 1)), np.zeros_like(instances.mask)
    )
    is_truncated = is_cropped & (uniform_sample[rows] < config.truncation_probability)
    crops.boxes[rows[is_cropped]] = cropped_boxes[is_cropped]
    crops.visible_region[rows[is_truncated]] = region[is_truncated]
    crops.removed_mask[rows] = mask & ~visible_mask
    return crops


def sample_occluders(
    boxes: Float[np.ndarray, "batch 4"], probability: float, rng: np.random.Generator
) -> Occluders:
    """Place an occluder inside each box with the given `probability`. Labels are unaffected."""
    count = len(boxes)
    fractions = np.asfortranarray(rng.uniform(0.2, 0.45, (count, 2)))
    size = boxes[:, 2:] * fractions * (rng.random((count, 1)) < probability)
    low = boxes[:, :2] + (boxes[:, 2:] - size) * np.asfortranarray(rng.random((count, 2)))
    return Occluders(region=np.hstack([low, low + size]), colour=rng.random((count, 3)))
