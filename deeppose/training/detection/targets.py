"""A detector's targets: sampled on the host as boxes, and assigned to cells on the device."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from deeppose.detection.losses import CellBoxTargets
from deeppose.geometry import cell_centres, normalise_points
from deeppose.training.batch import TrainingBatch
from deeppose.training.detection.datasets import compute_box_areas
from deeppose.utils.array_struct import ArrayStruct
from deeppose.utils.pytrees import register_pytree

MIN_VISIBLE_FRACTION = 0.15  # a box with less of its area in the visible region is not a target
MIN_PROXIMITY = 0.25  # a cell with a lower proximity to every box is background


@register_pytree
@dataclass(frozen=True, eq=False)
class ImageBoxes(ArrayStruct):
    """The boxes of each example's image in pixels, padded with boxes that have no area."""

    corners: Float[Any, "batch boxes 2 2"]
    class_indices: Int[Any, "batch boxes"]

    @property
    def mask(self) -> Bool[Any, "batch 1"]:
        """Every crop has one loss term, which always counts."""
        return jnp.ones((len(self.corners), 1), bool)


def compute_cell_targets(batch: TrainingBatch[ImageBoxes], grid: tuple[int, int]) -> CellBoxTargets:
    """Clip the boxes of `batch` to its visible regions, and assign them to the cells of `grid`."""
    assert batch.visible_region is not None  # the detector's sampler always sets it
    boxes, region = batch.targets, jnp.reshape(batch.visible_region, (-1, 1, 2, 2))
    corners = jnp.clip(boxes.corners, region[:, :, :1], region[:, :, 1:])
    min_areas = MIN_VISIBLE_FRACTION * compute_box_areas(boxes.corners)
    visible_mask = compute_box_areas(corners) > min_areas
    corners = normalise_points(corners, jnp.asarray(batch.crop_transforms)[:, None])
    corners = jnp.stack([corners.min(axis=2), corners.max(axis=2)], axis=2)  # mirroring swaps them
    assign_targets = jax.vmap(partial(assign_cell_targets, grid=grid))
    return assign_targets(corners, boxes.class_indices, visible_mask)


def assign_cell_targets(
    corners: Float[jax.Array, "boxes 2 2"],
    class_indices: Int[jax.Array, "boxes"],
    visible_mask: Bool[jax.Array, "boxes"],
    grid: tuple[int, int],
) -> CellBoxTargets:
    """Assign one crop's visible boxes to the cells of a (width, height) `grid`, row by row."""
    anchors, grid_size = cell_centres(*grid).reshape(-1, 2), np.array(grid)
    corners = jnp.where(visible_mask[:, None, None], corners, 0)
    centres, sizes = corners.mean(axis=1), corners[:, 1] - corners[:, 0]
    stds = jnp.maximum(sizes / 5, 0.35 / grid_size)
    squared_distances = (((anchors[:, None] - centres) / stds) ** 2).sum(axis=-1)  # (cells, boxes)
    # A Gaussian, scaled to 1 at each box's nearest cell, so that even a tiny box has a cell.
    log_proximity = (squared_distances.min(axis=0) - squared_distances) / 2
    priority = log_proximity - 0.15 * jnp.log(sizes.prod(axis=1))  # favours small boxes
    box_indices = jnp.where(visible_mask, priority, -jnp.inf).argmax(axis=1)
    assigned_mask = visible_mask & (box_indices[:, None] == jnp.arange(len(corners)))
    proximity = jnp.exp(log_proximity)
    proximity = jnp.where(assigned_mask & (proximity > MIN_PROXIMITY), proximity, 0)
    # A box's total weight grows only as the fourth root of its cell count, and is reduced if its
    # area is under 1.5 cells.
    totals = jnp.maximum(proximity.sum(axis=0), 1)
    area_factors = jnp.minimum((sizes * grid_size).prod(axis=1) / 1.5, 1)
    return CellBoxTargets(
        edges=corners[box_indices].reshape(-1, 4),
        centreness=proximity.sum(axis=1) ** 0.5,
        weights=(proximity / totals**0.75 * area_factors).sum(axis=1),
        class_indices=class_indices[box_indices],
    )
