"""The output of a stage. This module does not import JAX, so that scoring can use it."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Float

from deeppose.utils.array_struct import ArrayStruct


@dataclass(frozen=True, eq=False)
class Estimate(ArrayStruct):
    """Estimated poses, as NumPy or JAX arrays with any number of leading axes.

    Attributes:
        pose: The (x, y) position of each joint, in pixels.
        confidence: The probability that each position is correct. It is NaN if the stage's head
            does not predict a density.
        present: The probability that each joint is in the image. It is 1 if the stage's head does
            not predict presence.
    """

    pose: Float[Any, "*batch joints 2"]
    confidence: Float[Any, "*batch joints"]
    present: Float[Any, "*batch joints"]


def compute_pose_score(estimate: Estimate) -> Float[Any, "*batch"]:
    """Return the mean confidence of the joints that are present in the image."""
    xp = estimate.confidence.__array_namespace__()
    return xp.nansum(estimate.confidence, -1) / xp.maximum(xp.nansum(estimate.present, -1), 1)
