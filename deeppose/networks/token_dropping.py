"""Faster inference, by dropping the tokens that are predicted to contribute least to any joint."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Float, Int

from deeppose.networks.backbones.dinov2 import DROP_INTERVAL, DinoV2


class ProbeWeight(nnx.Variable):
    """A weight that is fitted by regression after training, and not by gradient descent."""


class TokenDropping(nnx.Module):
    """One linear probe per drop, which predicts each token's weight in the head's mixtures.

    After drop i, `keep_fractions[i]` of the tokens of the original `grid` remain. `width` is
    that of the backbone's blocks.
    """

    def __init__(
        self, keep_fractions: tuple[float, ...], grid: tuple[int, int], width: int
    ) -> None:
        self.keep_counts = tuple(
            math.ceil(fraction * math.prod(grid)) for fraction in keep_fractions
        )
        self.probes = ProbeWeight(jnp.zeros((len(keep_fractions), width)))

    def __call__(
        self, backbone: DinoV2, crops: Float[jax.Array, "batch 1 height width 3"]
    ) -> tuple[Float[jax.Array, "batch kept channels"], Int[jax.Array, "batch kept"]]:
        """Run `backbone`, and return the remaining tokens with their indices in the grid."""
        outputs = [backbone.embedding(crops, jnp.zeros((1, 1, 2)))]
        kept_indices = jnp.arange(outputs[0].shape[1] - 1)[None]
        for block_index, block in enumerate(backbone.blocks):
            drop_index, remainder = divmod(block_index, DROP_INTERVAL)
            if not remainder and drop_index < len(self.keep_counts):
                scores = compute_probe_inputs(outputs[-1]) @ self.probes[...][drop_index]
                _, top_indices = jax.lax.top_k(scores, self.keep_counts[drop_index])
                kept_indices = jnp.take_along_axis(kept_indices, top_indices, axis=1, mode="clip")
                # The class token, at index 0, is always kept.
                rows = jnp.pad(top_indices + 1, ((0, 0), (1, 0)))[..., None]
                outputs = [jnp.take_along_axis(x, rows, axis=1, mode="clip") for x in outputs]
            outputs.append(block(outputs[-1]))
        return backbone.concatenate_layer_outputs(outputs), kept_indices


def compute_probe_inputs(
    tokens: Float[jax.Array, "batch tokens width"],
) -> Float[jax.Array, "batch tokens-1 width"]:
    """Remove the class token, and standardise each other token to zero mean and unit variance."""
    patch_tokens = tokens[:, 1:]
    centred = patch_tokens - patch_tokens.mean(axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5)
