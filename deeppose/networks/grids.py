"""Head outputs that score a grid of positions, and conversions between positions and grids.

A grid of n cells spans a crop, so cell i is centred on (i + 0.5) / n - 0.5.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

SIMCC_SIGMA = 4.0  # the default standard deviation of SimCC's targets, in bins


class Heatmaps(NamedTuple):
    """The output of `head = "heatmap"`, and the input of `loss = "heatmap"`.

    Attributes:
        heatmaps: A map over the crop for each joint, (batch, joints, rows, columns).

    Example:
        ```python
        def sparsity_loss(output: deeppose.Heatmaps, targets):
            return abs(output.heatmaps).mean(axis=(2, 3))
        ```
    """

    heatmaps: Float[jax.Array, "batch joints rows columns"]


class AxisLogits(NamedTuple):
    """The output of `head = "simcc"`, and the input of `loss = "simcc"`.

    Attributes:
        x_logits: The logits of equal bins across the crop's width, (batch, joints, bins).
        y_logits: The logits of equal bins across its height.

    Example:
        ```python
        def logit_penalty(output: deeppose.AxisLogits, targets):
            return (output.x_logits**2).mean(axis=-1) + (output.y_logits**2).mean(axis=-1)
        ```
    """

    x_logits: Float[jax.Array, "batch joints x_bins"]
    y_logits: Float[jax.Array, "batch joints y_bins"]


def compute_gaussian(
    coordinates: Float[Any, "*batch"], cell_count: int, sigma: float
) -> Float[jax.Array, "*batch cells"]:
    """Sample a Gaussian of height 1 and a width of `sigma` cells on each normalised coordinate."""
    offsets = np.arange(cell_count) + 0.5 - (coordinates[..., None] + 0.5) * cell_count
    return jnp.exp(-0.5 * (offsets / sigma) ** 2)


def find_peak(log_values: Float[jax.Array, "*batch cells"]) -> Float[jax.Array, "*batch"]:
    """Return the normalised coordinate of the maximum, to a fraction of a cell.

    It is the vertex of the parabola through the highest cell and its neighbours, which is exact for
    the logarithm of a Gaussian and, unlike the index alone, has a gradient.
    """
    cell_count, index = log_values.shape[-1], log_values.argmax(axis=-1)
    neighbourhood = jnp.clip(index[..., None] + np.array([-1, 0, 1]), 0, cell_count - 1)
    values = jnp.take_along_axis(log_values, neighbourhood, axis=-1, mode="clip")
    before, peak, after = (values[..., position] for position in range(3))
    offset = (after - before) / (2 * jnp.maximum(2 * peak - before - after, 1e-6))
    return (index + offset + 0.5) / cell_count - 0.5
