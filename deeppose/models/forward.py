"""The cascade as a differentiable function of arrays, which calling a `Model` applies."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float, Num

from deeppose.cascade import Stage, StageOutput, apply_stages
from deeppose.device_pyramids import build_pyramids
from deeppose.estimate import Estimate, compute_pose_score


class ModelOutput(NamedTuple):
    """The result of calling a `Model` on B images, for its k joints and S stages.

    Attributes:
        pose: The last stage's (x, y) of each joint in pixels, (B, k, 2).
        confidence: The probability that each of those positions is correct, (B, k).
        present: The probability that each joint is in the image, (B, k).
        stage_poses: Every stage's pose, (B, S, k, 2).
        stage_confidences: Every stage's confidences, (B, S, k).
        head_outputs: For each stage, what its head returned and a loss takes, such as a `Mixture`.
            It is in the normalised coordinates of the unmirrored crops.
        crop_transforms: For each stage, the transforms of those crops: (B, 1, 2, 3) for stage 1,
            and (B, k, 2, 3) for the others.

    Example:
        ```python
        output = model(images, boxes)
        targets = deeppose.normalise_points(true_poses, output.crop_transforms[0])
        losses = deeppose.l2_loss(output.head_outputs[0], targets)
        ```
    """

    pose: Float[jax.Array, "batch joints 2"]
    confidence: Float[jax.Array, "batch joints"]
    present: Float[jax.Array, "batch joints"]
    stage_poses: Float[jax.Array, "batch stages joints 2"]
    stage_confidences: Float[jax.Array, "batch stages joints"]
    head_outputs: tuple[Any, ...]
    crop_transforms: tuple[Float[jax.Array, "batch _ 2 3"], ...]


def apply_cascade(
    stages: Sequence[Stage],
    images: Num[jax.Array, "batch height width 3"],
    boxes: Float[jax.Array, "batch 4"],
    early_exit_confidence: float,
    key: jax.Array | None,
) -> tuple[Estimate, list[StageOutput]]:
    """Return the estimates (batch, stages, ...) and each stage's undecoded output."""
    outputs: list[StageOutput] = []

    def apply_stage(index: int, pyramids: Any, box: jax.Array, previous: Any = None) -> Estimate:
        stage_key = None if key is None else jax.random.fold_in(key, index)
        outputs.append(stages[index].regress(pyramids, box, previous, stage_key))
        return stages[index].decode(outputs[-1], box)

    functions = [partial(apply_stage, index) for index in range(len(stages))]
    estimate = apply_stages(functions, build_pyramids(images, boxes), boxes)
    if early_exit_confidence < 1:  # shapes are static, so the later stages run, and are discarded
        exits = compute_pose_score(estimate[:, 0]) > early_exit_confidence
        estimate = estimate.map(lambda array: jax.vmap(jnp.where)(exits, array[:, :1], array))
    return estimate, outputs


apply_compiled_cascade = jax.jit(apply_cascade, static_argnames="early_exit_confidence")
