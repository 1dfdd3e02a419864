"""The small transformer that the token-based pose heads and the detection heads share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from deeppose.config import StageConfig
from deeppose.networks.backbones.base import Backbone, compute_token_positions, normalise_positions
from deeppose.networks.build_context import BuildContext
from deeppose.networks.heads.base import TokenLayout
from deeppose.networks.layers import Dense, TransformerBlock, make_layer_norm

HIDDEN_WIDTH, ATTENTION_HEAD_COUNT = 128, 2
FREQUENCIES = np.pi * 2.0 ** np.arange(4)
ENCODING_WIDTH = 4 * len(FREQUENCIES)  # a sine and a cosine of x and of y, at each frequency


class TokenMixer(nnx.Module):
    """A small transformer over a backbone's tokens.

    A subclass calls `mix_tokens`, and then `output_projection`, which gives `output_count` values
    per token and is initially zero.
    """

    def __init__(
        self, config: StageConfig, backbone: Backbone, output_count: int, context: BuildContext
    ) -> None:
        self.grid, dtype, rngs = backbone.grid, context.dtype, context.rngs
        self.input_projection = Dense(backbone.width, HIDDEN_WIDTH, dtype, rngs)
        self.position_projection = Dense(ENCODING_WIDTH, HIDDEN_WIDTH, dtype, rngs, gain=0.5)
        self.blocks = nnx.List(
            TransformerBlock(HIDDEN_WIDTH, ATTENTION_HEAD_COUNT, dtype, rngs)
            for _ in range(config.head.layer_count)
        )
        self.norm = make_layer_norm(HIDDEN_WIDTH, rngs)
        self.output_projection = Dense(HIDDEN_WIDTH, output_count, dtype, rngs, gain=0.0)

    def mix_tokens(
        self, tokens: Float[jax.Array, "groups tokens width"], layout: TokenLayout
    ) -> Float[jax.Array, "groups tokens hidden"]:
        """Embed `tokens`, and apply the transformer blocks."""
        x = self.embed_tokens(tokens, layout)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def embed_tokens(
        self, tokens: Float[jax.Array, "groups tokens width"], layout: TokenLayout
    ) -> Float[jax.Array, "groups tokens hidden"]:
        """Project `tokens` to `HIDDEN_WIDTH`, and add an encoding of their positions."""
        positions = compute_token_positions(self.grid, layout.crop_centres)
        positions = select_positions(normalise_positions(positions, layout.crop_centres), layout)
        return self.input_projection(tokens) + self.position_projection(encode_positions(positions))


def select_positions(
    positions: Float[Any, "groups crops rows columns 2"], layout: TokenLayout
) -> Float[Any, "groups tokens 2"]:
    """Flatten the grids of `positions`, and remove those of dropped tokens."""
    positions = positions.reshape(len(positions), -1, 2)
    if layout.kept_indices is None:
        return positions
    return jnp.take_along_axis(positions, layout.kept_indices[..., None], axis=1, mode="clip")


def encode_positions(positions: Float[Any, "*batch 2"]) -> Float[jax.Array, "*batch encoding"]:
    """Return the Fourier features of `positions`, `ENCODING_WIDTH` for each."""
    angles = positions[..., None] * FREQUENCIES
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1).reshape(*angles.shape[:-2], -1)
