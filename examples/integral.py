"""A plug-in head with its own decoding, and a plug-in loss with learned parameters.

    deeppose train --plugin examples/integral.py --data lsp --out runs/integral \
        --set head=integral loss=weighted-l1
"""

import jax
import jax.numpy as jnp
from flax import nnx

import deeppose


def compute_expectation(logits: jax.Array) -> jax.Array:
    """Return the soft arg-max (N, joints, 2) of `logits` (N, joints, h, w)."""
    centres = deeppose.cell_centres(logits.shape[3], logits.shape[2])
    return jnp.einsum("njhw,hwc->njc", jax.nn.softmax(logits, axis=(2, 3)), centres)


class IntegralHead(nnx.Module):
    """Integral regression (Sun et al., ECCV 2018): a joint is the expectation of a softmax map."""

    def __init__(self, shape: tuple[int, ...], joints: int, rngs: nnx.Rngs) -> None:
        self.out = nnx.Linear(shape[-1], joints, rngs=rngs)

    def __call__(self, features: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.out(features).transpose(0, 3, 1, 2)

    def decode(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the positions, and each map's highest probability as the confidence."""
        return compute_expectation(logits), jax.nn.softmax(logits, axis=(2, 3)).max(axis=(2, 3))


class WeightedL1Loss(nnx.Module):
    """The L1 loss, divided by a learned scale for each joint, as in a Laplace likelihood."""

    def __init__(self, joints: int, rngs: nnx.Rngs) -> None:
        self.log_scales = nnx.Param(jnp.zeros(joints))

    def __call__(
        self, logits: jax.Array, targets: jax.Array, joint_indices: jax.Array
    ) -> jax.Array:
        log_scales = self.log_scales[...][joint_indices]
        errors = jnp.abs(compute_expectation(logits) - targets).sum(axis=-1)
        return errors * jnp.exp(-log_scales) + 2 * log_scales


deeppose.register_head("integral", IntegralHead)
deeppose.register_loss("weighted-l1", WeightedL1Loss)
