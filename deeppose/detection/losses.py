"""The training objectives of the detection heads: their targets and losses.

Targets are in the crop's normalised coordinates.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Bool, Float, Int

from deeppose.detection.outputs import CellBoxOutput, MainBoxOutput
from deeppose.networks.mixture import compute_log_density
from deeppose.utils.array_struct import ArrayStruct
from deeppose.utils.pytrees import register_pytree

PRESENCE_WEIGHT = 4  # equal to the number of coordinates in the box term
MIN_SCORE_WEIGHT = 0.3  # the weight of a background cell's score


@register_pytree
@dataclass(frozen=True, eq=False)
class MainBoxTargets(ArrayStruct):
    """The targets of `MainBoxHead`."""

    centres: Float[Any, "batch 2"]
    log_sizes: Float[Any, "batch 2"]
    is_present: Bool[Any, "batch"]  # False for a background crop, whose box and class are unused
    class_indices: Int[Any, "batch"]

    @property
    def mask(self) -> Bool[Any, "batch 3"]:
        """Whether each crop's box, presence and class terms count in the loss."""
        return jnp.stack([self.is_present, jnp.ones_like(self.is_present), self.is_present], axis=1)


@register_pytree
@dataclass(frozen=True, eq=False)
class CellBoxTargets(ArrayStruct):
    """The targets of `DetectorHead`: each cell has those of the box that is assigned to it."""

    edges: Float[Any, "*batch cells 4"]  # left, top, right, bottom
    centreness: Float[Any, "*batch cells"]  # 1 at the box's centre, 0 for background
    weights: Float[Any, "*batch cells"]  # of the cell's loss; 0 for background
    class_indices: Int[Any, "*batch cells"]

    @property
    def mask(self) -> Bool[Any, "batch 1"]:
        """Every crop has one loss term, which always counts."""
        return jnp.ones((len(self.edges), 1), bool)


def main_box_loss(output: MainBoxOutput, targets: MainBoxTargets) -> Float[jax.Array, "batch 3"]:
    """Return the box's negative log-likelihood, and the cross-entropies of presence and class."""
    boxes = jnp.hstack([targets.centres, targets.log_sizes])
    terms = (
        -compute_log_density(output.box, boxes[:, None])[:, 0],
        PRESENCE_WEIGHT
        * optax.sigmoid_binary_cross_entropy(output.presence_logits, targets.is_present),
        optax.softmax_cross_entropy_with_integer_labels(output.class_logits, targets.class_indices),
    )
    return jnp.stack(terms, axis=1)


def detector_loss(output: CellBoxOutput, targets: CellBoxTargets) -> Float[jax.Array, "batch 1"]:
    """Sum over cells: GIoU and L1 on the edges, class cross-entropy, and a quality focal loss.

    The score's target is the predicted box's IoU times the cell's centreness.
    """
    predicted, truth = output.edges, targets.edges
    maxima, minima = jnp.maximum(predicted, truth), jnp.minimum(predicted, truth)
    intersection, hull = _compute_area(maxima, minima), _compute_area(minima, maxima) + 1e-9
    union = _compute_area(predicted, predicted) + _compute_area(truth, truth) - intersection + 1e-9
    giou = intersection / union - 1 + union / hull
    sizes = jnp.tile(truth[..., 2:] - truth[..., :2], 2) + 0.05
    l1_error = (jnp.abs(predicted - truth) / sizes).mean(axis=-1)
    class_loss = optax.softmax_cross_entropy_with_integer_labels(
        output.class_logits, targets.class_indices
    )
    quality = jax.lax.stop_gradient(intersection / union) * targets.centreness
    focal_loss = optax.sigmoid_binary_cross_entropy(output.score_logits, quality)
    focal_loss *= jnp.abs(jax.nn.sigmoid(output.score_logits) - quality)
    cell_losses = focal_loss * jnp.maximum(targets.weights, MIN_SCORE_WEIGHT)
    cell_losses += targets.weights * (1 - giou + l1_error + class_loss)
    return cell_losses.sum(axis=-1, keepdims=True) / 4


DETECTION_LOSSES = {"box": main_box_loss, "detector": detector_loss}


def _compute_area(
    start: Float[jax.Array, "*boxes 4"], end: Float[jax.Array, "*boxes 4"]
) -> Float[jax.Array, "*boxes"]:
    """Return the area from the (left, top) of `start` to the (right, bottom) of `end`, or 0."""
    return jnp.maximum(end[..., 2:] - start[..., :2], 0).prod(axis=-1)
