"""Wing loss (Feng et al., CVPR 2018): logarithmic for small errors, and L1 for large ones.

    deeppose sweep --plugin examples/wing.py --recipe classic --data lsp --out runs/wing \
        --set stages=1 loss=wing --grid options.width=0.05,0.1,0.2
"""

import jax
import jax.numpy as jnp

import deeppose


def wing_loss(
    output: deeppose.Mixture, targets: jax.Array, width: float = 0.1, bend: float = 0.02
) -> jax.Array:
    """Return each joint's loss (batch, joints), for `targets` (batch, joints, 2).

    `width` and `bend` are the paper's w and epsilon, as fractions of the crop's side length.
    """
    errors = jnp.abs(output.position - targets)
    clipped_errors = jnp.minimum(errors, width)
    return (width * jnp.log1p(clipped_errors / bend) + errors - clipped_errors).sum(axis=-1)


deeppose.register_loss("wing", wing_loss)
