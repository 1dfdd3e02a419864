"""Boxes, crop transforms and the size of a pose. Equation numbers are the paper's.

Points are (x, y) in pixels; pixel (i, j) covers [i, i + 1] x [j, j + 1]. A *box* is (x, y, w, h).
A *tight box* encloses an instance, and an *initial box*, which stage 1 crops, adds a margin to it.
A *crop transform* is the 2x3 affine map from a crop's normalised coordinates, -0.5 to 0.5, to
pixels. It may rotate and mirror. The same transform crops an image and normalises its joints.

A function annotated with `Any` arrays takes NumPy or JAX arrays, and returns the same type.
Leading axes broadcast.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Real

from deeppose.config import CropConfig, Sigma, SigmaUnit, StageConfig, resolve_joint_sigmas
from deeppose.skeleton import Skeleton

# The torso diameter divided by the pose's extent in LSP's training set: typical, and low.
TYPICAL_TORSO_RATIO, MIN_TORSO_RATIO = 0.36, 0.2
MIN_EXTENT_RATIO = 0.2  # relative to the initial box, for a pose that has collapsed to a point
CONFIDENCE_RADIUS = 0.2  # a confidence is the probability of an error below this many diameters
TIGHT_BOX_MARGIN = 0.12  # from a tight box to its initial box, relative to its longer side
MIN_PRESENCE_PROBABILITY = 0.5  # from which a joint or an instance counts as being in the image

Points = Real[Any, "... 2"]  # also sizes, as (width, height)
Boxes = Real[Any, "... 4"]
Corners = Real[Any, "... 2 2"]  # the minimum (x, y), then the maximum
CropTransforms = Float[Any, "... 2 3"]
Poses = Real[Any, "... joints 2"]
JointMask = Bool[Any, "... joints"]


def make_crop_transform(
    centre: Points, size: Points, angle: Real[Any, "..."] | float = 0.0
) -> CropTransforms:
    """Make the affine maps from crops' normalised coordinates, -0.5 to 0.5, to pixels.

    Args:
        centre: The (x, y) centre of each crop in pixels, (..., 2).
        size: Its (width, height) in pixels, (..., 2). A negative width mirrors the crop.
        angle: Its rotation in radians.

    Returns:
        The transforms (..., 2, 3), which `crop_images` and `normalise_points` take.

    Example:
        ```python
        transform = deeppose.make_crop_transform(np.array([50.0, 80]), np.array([100.0, 160]))
        ```
    """
    xp = centre.__array_namespace__()
    x, y, w, h = centre[..., 0], centre[..., 1], size[..., 0], size[..., 1]
    cos, sin = xp.cos(angle), xp.sin(angle)
    entries = xp.stack(xp.broadcast_arrays(w * cos, -h * sin, x, w * sin, h * cos, y), axis=-1)
    return entries.reshape(*entries.shape[:-1], 2, 3)


def compute_centre_and_size(box: Boxes) -> tuple[Points, Points]:
    """Convert boxes to the form of the paper and of `make_crop_transform`.

    Args:
        box: Boxes (..., 4) as x, y, w, h.

    Returns:
        Their centres (..., 2) and their sizes (..., 2).

    Example:
        ```python
        transforms = deeppose.make_crop_transform(*deeppose.compute_centre_and_size(boxes[:, None]))
        ```
    """
    return box[..., :2] + box[..., 2:] / 2, box[..., 2:]


def normalise_points(points: Points, crop_transform: CropTransforms) -> Points:
    """Eq. 1, N(y; b): map `points` from pixels to the normalised coordinates of a crop.

    Args:
        points: Positions (..., 2) in pixels, such as poses (B, k, 2).
        crop_transform: Transforms (..., 2, 3) that broadcast with them: (B, 1, 2, 3) for one crop
            of each pose, or (B, k, 2, 3) for one of each joint.

    Returns:
        Positions (..., 2), from -0.5 to 0.5 within the crop.

    Example:
        ```python
        targets = deeppose.normalise_points(poses, transforms)
        ```
    """
    xp = crop_transform.__array_namespace__()
    a, b, c, d = (crop_transform[..., row, column] for row in (0, 1) for column in (0, 1))
    x, y = (points[..., axis] - crop_transform[..., axis, 2] for axis in (0, 1))
    return xp.stack([d * x - b * y, a * y - c * x], axis=-1) / (a * d - b * c)[..., None]


def denormalise_points(points: Points, crop_transform: CropTransforms) -> Points:
    """Invert eq. 1. For a joint's crop, this is the update: new = old + side * output.

    Args:
        points: Normalised positions (..., 2), such as a network's output.
        crop_transform: Transforms (..., 2, 3) that broadcast with them.

    Returns:
        Positions (..., 2) in pixels.

    Example:
        ```python
        poses = deeppose.denormalise_points(outputs, transforms)
        ```
    """
    x_axis, y_axis, centre = (crop_transform[..., column] for column in range(3))
    return centre + x_axis * points[..., :1] + y_axis * points[..., 1:]


def compute_distance(points: Points, other_points: Points | float) -> Float[Any, "..."]:
    """Return Euclidean distances. Their gradient at 0 is 0, where that of a plain norm is NaN."""
    squared_distance = ((points - other_points) ** 2).sum(axis=-1)
    is_zero = squared_distance == 0
    return (squared_distance + is_zero) ** 0.5 - is_zero


def compute_bounds(pose: Poses, mask: JointMask | None = None) -> tuple[Points, Points]:
    """Return the minimum and maximum (x, y) of the joints in `mask`, by default all of them."""
    xp = pose.__array_namespace__()
    is_valid = True if mask is None else mask[..., None]
    return (
        xp.where(is_valid, pose, xp.inf).min(axis=-2),
        xp.where(is_valid, pose, -xp.inf).max(axis=-2),
    )


def compute_torso_diameter(
    pose: Poses, box: Boxes, skeleton: Skeleton, mask: JointMask | None = None
) -> Float[Any, "..."]:
    """Return the paper's diam(y), which sizes the joints' crops: the mean torso diagonal.

    If `mask` contains no diagonal, it is estimated from the pose's extent. It is at least
    0.2 of that extent, so that a foreshortened torso still gives a usable crop.

    Args:
        pose: Poses (..., k, 2) in pixels.
        box: Their boxes (..., 4) as x, y, w, h, which give a size to a collapsed pose.
        skeleton: The joints of `pose`, such as `model.skeleton`.
        mask: (..., k), true for the joints to use. The default is all of them.

    Returns:
        The diameters (...) in pixels.

    Example:
        ```python
        diameters = deeppose.compute_torso_diameter(poses, boxes, model.skeleton)
        ```
    """
    xp = pose.__array_namespace__()
    mask = xp.ones(pose.shape[:-1], dtype=bool) if mask is None else mask
    minimum, maximum = compute_bounds(pose, mask)
    min_extent = MIN_EXTENT_RATIO * box[..., 2:].max(axis=-1)
    extent = xp.maximum((maximum - minimum).max(axis=-1), min_extent)
    total = count = xp.zeros_like(extent)
    for start, end in skeleton.torso_diagonals:
        is_valid = mask[..., start] & mask[..., end]
        length = compute_distance(pose[..., start, :], pose[..., end, :])
        total, count = total + xp.where(is_valid, length, 0), count + is_valid
    diameter = xp.where(count > 0, total / xp.maximum(count, 1), TYPICAL_TORSO_RATIO * extent)
    return xp.maximum(diameter, MIN_TORSO_RATIO * extent)


def compute_reference_length(
    pose: Poses, box: Boxes, skeleton: Skeleton, mask: JointMask | None = None
) -> Float[Any, "..."]:
    """Return the length by which PDJ, and so confidence, normalises a predicted pose's errors."""
    if skeleton.diam_pair:
        return compute_torso_diameter(pose, box, skeleton, mask)
    if len(skeleton) > 1:
        return compute_distance(*compute_bounds(pose))
    return compute_distance(box[..., 2:], 0.0)


def compute_initial_crop(
    box: Real[Any, "batch 4"], crop_config: CropConfig
) -> tuple[Real[Any, "batch 1 2"], Real[Any, "batch 1 2"]]:
    """Return stage 1's crop: the `region` of `box`, widened to limit aspect distortion."""
    centre, size = compute_centre_and_size(box[:, None])
    if crop_config.has_region:
        region = np.array(crop_config.region, np.float32)
        region_centre, region_size = compute_centre_and_size(region)
        centre, size = centre + size * (region_centre - 0.5), size * region_size
    if crop_config.max_aspect_distortion:
        input_size = np.array(crop_config.input_size, np.float32)
        downscale = (size / input_size).max(axis=-1, keepdims=True)
        min_size = input_size * downscale / crop_config.max_aspect_distortion
        size = box.__array_namespace__().maximum(size, min_size)
    return centre, size


def compute_joint_crops(
    pose: Poses,
    box: Boxes,
    skeleton: Skeleton,
    sigma: Sigma,
    present_mask: JointMask | None = None,
    sigma_unit: SigmaUnit = "torso",
) -> tuple[Poses, Poses]:
    """Eq. 7: return the centre and size of a square of side sigma * diam(y) on each joint.

    Args:
        pose: The previous stage's poses (..., k, 2) in pixels.
        box: Their boxes (..., 4) as x, y, w, h.
        skeleton: The joints of `pose`.
        sigma: The side of a square in torso diameters: a number, or a tuple with one per joint.
        present_mask: (..., k). A joint where it is false does not affect diam(y), and its centre
            is clipped to `box`.
        sigma_unit: `"box"` replaces diam(y) with the longer side of `box`, which does not depend
            on which joints are present.

    Returns:
        The centres (..., k, 2) and the sizes (..., k, 2), for `make_crop_transform`.

    Example:
        ```python
        centres, sizes = deeppose.compute_joint_crops(poses, boxes, model.skeleton, sigma=2.0)
        ```
    """
    xp = pose.__array_namespace__()
    if sigma_unit == "box":
        unit_length = box[..., 2:].max(axis=-1)
    else:
        unit_length = compute_torso_diameter(pose, box, skeleton, present_mask)
    side_length = resolve_joint_sigmas(sigma, skeleton.joints) * unit_length[..., None]
    if present_mask is not None:
        corner, size = box[..., None, :2], box[..., None, 2:]
        pose = xp.where(present_mask[..., None], pose, xp.clip(pose, corner, corner + size))
    return pose, xp.broadcast_to(side_length[..., None], pose.shape)


def compute_stage_crops(
    pose: Poses | None,
    box: Real[Any, "batch 4"],
    skeleton: Skeleton,
    config: StageConfig,
    present_mask: JointMask | None = None,
) -> tuple[Real[Any, "batch crops 2"], Real[Any, "batch crops 2"]]:
    """Return the centres and sizes of a stage's crops, given the previous stage's `pose`."""
    if pose is None:  # eq. 5: the whole pose from the initial box
        return compute_initial_crop(box, config.crop)
    # Eq. 6: each joint from its own square.
    sigma, sigma_unit = config.refinement.sigma, config.refinement.sigma_unit
    return compute_joint_crops(pose, box, skeleton, sigma, present_mask, sigma_unit)


def compute_tight_box_size(size: Points) -> Points:
    """Return the size of the tight box that `pad_boxes` grows to an initial box of `size`."""
    padding = size.max(axis=-1, keepdims=True) * (2 * TIGHT_BOX_MARGIN / (1 + 2 * TIGHT_BOX_MARGIN))
    return size.__array_namespace__().maximum(size - padding, size / 5)


def compute_relative_tight_box_size(
    box: Real[Any, "batch 4"], crop_config: CropConfig
) -> Float[Any, "batch 2"]:
    """Return the size of the tight box within each initial box, relative to stage 1's crop."""
    _, crop_size = compute_initial_crop(box, crop_config)
    return compute_tight_box_size(box[:, 2:]) / crop_size[:, 0]


def compute_enclosing_box(
    pose: Poses, margins: Sequence[float] | Real[Any, "... 4"], mask: JointMask | None = None
) -> Float[np.ndarray, "... 4"]:
    """Return each pose's box, with `margins` (left, top, right, bottom) relative to its extent."""
    minimum, maximum = compute_bounds(pose, mask)
    padding = np.maximum((maximum - minimum).max(axis=-1, keepdims=True), 1) * np.asarray(margins)
    corner = minimum - padding[..., :2]
    return np.concatenate([corner, np.maximum(maximum + padding[..., 2:] - corner, 1)], axis=-1)


def compute_box_margins(box: Boxes, pose: Poses, mask: JointMask) -> Float[np.ndarray, "... 4"]:
    """Return the `margins` with which `compute_enclosing_box` gives `box`."""
    minimum, maximum = compute_bounds(pose, mask)
    padding = np.concatenate([minimum - box[..., :2], box[..., :2] + box[..., 2:] - maximum], -1)
    return padding / np.maximum((maximum - minimum).max(axis=-1, keepdims=True), 1)


def pad_boxes(box: Boxes, margin: float = TIGHT_BOX_MARGIN) -> Float[np.ndarray, "... 4"]:
    """Grow boxes on all sides by `margin` times their longer side."""
    return compute_enclosing_box(convert_xywh_to_corners(box), (margin,) * 4)


def convert_xywh_to_corners(box: Boxes) -> Real[np.ndarray, "... 2 2"]:
    return np.stack([box[..., :2], box[..., :2] + box[..., 2:]], axis=-2)


def compute_iou(corners: Corners, other_corners: Corners) -> Float[Any, "..."]:
    """Return the intersection over union of boxes, as a NumPy array or scalar."""
    minimum = np.maximum(corners, other_corners)[..., 0, :]
    maximum = np.minimum(corners, other_corners)[..., 1, :]
    intersection = np.maximum(maximum - minimum, 0).prod(axis=-1)
    areas = sum(np.diff(box, axis=-2).prod(axis=(-2, -1)) for box in (corners, other_corners))
    return intersection / np.maximum(areas - intersection, 1e-9)


def cell_centres(width: int, height: int) -> Float[np.ndarray, "height width 2"]:
    """Compute the centres of a grid's cells in a crop's normalised coordinates.

    Args:
        width: The number of columns, such as the width of a feature map.
        height: The number of rows.

    Returns:
        A float32 array (height, width, 2) of (x, y), between -0.5 and 0.5.

    Example:
        ```python
        deeppose.cell_centres(2, 1)  # [[[-0.25, 0], [0.25, 0]]]
        ```
    """
    x, y = ((np.arange(count, dtype=np.float32) + 0.5) / count - 0.5 for count in (width, height))
    return np.stack(np.meshgrid(x, y), axis=-1)
