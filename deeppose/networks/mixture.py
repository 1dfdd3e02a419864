"""The output of a pose head: for each joint, a mixture of Laplace densities over its position.

The paper's plain regression is the special case of one component, whose mean is the output.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from deeppose.geometry import denormalise_points

MAX_MODE_CANDIDATES = 16  # `find_mode` considers only this many components, by descending weight
MIRROR_SIGNS = np.array([-1, 1], np.float32)  # mirror a point in normalised coordinates


class Mixture(NamedTuple):
    """For each joint, a mixture of M Laplace densities over its position.

    A head returns one, and a loss receives one. Positions and scales are in normalised crop
    coordinates, from -0.5 to 0.5.

    Attributes:
        logits: The unnormalised log weight of each component, (batch, joints, M).
        means: The (x, y) centre of each component, (batch, joints, M, 2). A plug-in head may give
            any shape that broadcasts to this, here and for `scales`.
        scales: The Laplace scale of each component along x and y, (batch, joints, M, 2).
        presence: Each component's log-odds that the joint is in the image, (batch, joints, M), or
            None if the head does not predict presence.
        position: The expected position of each joint, (batch, joints, 2). Read-only.

    Example:
        ```python
        def l1_loss(output: deeppose.Mixture, targets):
            return abs(output.position - targets).sum(axis=-1)
        ```
    """

    logits: Float[jax.Array, "batch joints components"]
    means: Float[jax.Array, "batch joints components dims"]
    scales: Float[jax.Array, "batch joints components dims"]
    presence: Float[jax.Array, "batch joints components"] | None = None

    @property
    def position(self) -> Float[jax.Array, "batch joints dims"]:
        """The expected position of each joint, (batch, joints, 2)."""
        return compute_mean(self)


def denormalise_mixture(
    mixture: Mixture, crop_transforms: Float[Any, "batch crops 2 3"]
) -> Mixture:
    """Convert `mixture` from normalised crop coordinates to pixels.

    `crop_transforms` has one transform for all joints or one per joint. They may be mirrored, but
    not rotated.
    """
    crop_transforms = crop_transforms[:, :, None]
    scales = mixture.scales * jnp.abs(jnp.diagonal(crop_transforms, axis1=-2, axis2=-1))
    return mixture._replace(means=denormalise_points(mixture.means, crop_transforms), scales=scales)


def mirror_mixture(mixture: Mixture) -> Mixture:
    """Reflect `mixture`, in normalised coordinates, about the vertical axis of its crop."""
    return mixture._replace(means=mixture.means * MIRROR_SIGNS)


def average_mixtures(*mixtures: Mixture) -> Mixture:
    """Return the equally weighted average of `mixtures`, which has all of their components."""
    normalised = [item._replace(logits=jax.nn.log_softmax(item.logits)) for item in mixtures]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=2), *normalised)


def compute_mean(mixture: Mixture) -> Float[jax.Array, "batch joints dims"]:
    """Return the weighted mean of the components' means."""
    return (jax.nn.softmax(mixture.logits)[..., None] * mixture.means).sum(axis=2)


def compute_log_density(
    mixture: Mixture, points: Float[Any, "#batch #joints dims"]
) -> Float[jax.Array, "batch joints"]:
    """Return the log density of each joint's mixture at that joint's point."""
    deviations = jnp.abs(points[:, :, None] - mixture.means) / mixture.scales
    component_log_densities = -(deviations + jnp.log(2 * mixture.scales)).sum(axis=-1)
    return jax.nn.logsumexp(jax.nn.log_softmax(mixture.logits) + component_log_densities, axis=-1)


def compute_log_presence(
    mixture: Mixture, present: bool = True
) -> Float[jax.Array, "batch joints"]:
    """Return the log probability that each joint is in the image, or outside if not `present`."""
    assert mixture.presence is not None
    log_probabilities = jax.nn.log_sigmoid(mixture.presence if present else -mixture.presence)
    return jax.nn.logsumexp(jax.nn.log_softmax(mixture.logits) + log_probabilities, axis=-1)


def find_mode(
    mixture: Mixture, radius: Float[Any, "batch"]
) -> Float[jax.Array, "batch joints dims"]:
    """Return the mean of the components near the highest mode, in a Gaussian window of `radius`.

    The mean of all components would lie between the ankles when left and right are ambiguous.
    """
    logits, indices = jax.lax.top_k(
        mixture.logits, min(MAX_MODE_CANDIDATES, mixture.logits.shape[-1])
    )
    means = jnp.take_along_axis(mixture.means, indices[..., None], axis=2)
    # Entry [..., i, j] is the log weight of candidate j in a window centred on candidate i.
    squared_distances = ((means[:, :, :, None] - means[:, :, None]) ** 2).sum(axis=-1)
    log_weights = logits[:, :, None] - squared_distances / (2 * radius[:, None, None, None] ** 2)
    best_index = jax.nn.logsumexp(log_weights, axis=-1).argmax(axis=-1)
    best_logits = jnp.take_along_axis(log_weights, best_index[:, :, None, None], axis=2)[:, :, 0]
    return compute_mean(mixture._replace(logits=best_logits, means=means))


def compute_mass_near(
    mixture: Mixture, points: Float[Any, "batch joints 2"], radius: Float[Any, "batch"]
) -> Float[jax.Array, "batch joints"]:
    """Return the probability that each joint lies within `radius` of its point.

    The disc is approximated by the square of equal area, over which the integral has a closed form.
    """
    half_side = radius[:, None, None, None] * jnp.pi**0.5 / 2
    offsets = points[:, :, None] - mixture.means
    upper, lower = (
        jax.scipy.stats.laplace.cdf((offsets + sign * half_side) / mixture.scales)
        for sign in (1, -1)
    )
    return (jax.nn.softmax(mixture.logits) * (upper - lower).prod(axis=-1)).sum(axis=-1)
