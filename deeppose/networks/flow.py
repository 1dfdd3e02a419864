"""A RealNVP normalising flow (Dinh et al. 2017) over two dimensions, with the sizes used by RLE."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Float

COUPLING_COUNT = 6
LAYER_WIDTHS = 1, 64, 64, 1  # of the MLPs that map one coordinate to the other's scale and shift


class RealNVP(nnx.Module):
    """A learned density, which is initially the standard normal.

    Attributes:
        kernels: For each layer of the MLPs, an array (couplings, 2, inputs, outputs). Axis 1 holds
            the scale's MLP and then the shift's. `biases` has the same layout, with one input.
    """

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.kernels, self.biases = nnx.List[nnx.Param](), nnx.List[nnx.Param]()
        for input_width, output_width in itertools.pairwise(LAYER_WIDTHS):
            bound = 0 if output_width == 1 else input_width**-0.5
            shape = COUPLING_COUNT, 2, input_width + 1, output_width
            weights = bound * rngs.params.uniform(shape, minval=-1)
            self.kernels.append(nnx.Param(weights[:, :, 1:]))
            self.biases.append(nnx.Param(weights[:, :, :1]))

    def compute_log_density(self, points: Float[Any, "*batch 2"]) -> Float[jax.Array, "*batch"]:
        """Map `points` to the latent space, and apply the change-of-variables formula."""
        layers = [(k[...], b[...]) for k, b in zip(self.kernels, self.biases, strict=True)]
        coordinates = tuple(jnp.reshape(points, (-1, 2)).astype(jnp.float32).T)
        (x, y), log_scales = jax.lax.scan(_invert_coupling, coordinates, layers)
        log_density = -(x**2 + y**2) / 2 - jnp.log(2 * jnp.pi) - log_scales.sum(axis=0)
        return log_density.reshape(points.shape[:-1])


def _invert_coupling(coordinates: Any, layers: Any) -> tuple[Any, jax.Array]:
    """Shift and scale the second coordinate as a function of the first, and swap the two."""
    fixed, transformed = coordinates
    x = fixed[None, :, None]
    for index, (kernel, bias) in enumerate(layers):
        x = (jax.nn.leaky_relu(x) if index else x) @ kernel + bias
    log_scale, shift = jnp.tanh(x[0, :, 0]), x[1, :, 0]
    return ((transformed - shift) * jnp.exp(-log_scale), fixed), log_scale
