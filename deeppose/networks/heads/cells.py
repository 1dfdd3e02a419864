"""The mixture head, in which each token predicts one component for each joint."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from deeppose.config import StageConfig
from deeppose.geometry import cell_centres, compute_distance
from deeppose.networks.backbones.base import Backbone, compute_token_positions
from deeppose.networks.build_context import BuildContext
from deeppose.networks.heads.base import HeadSpec, PoseHead, TokenLayout, compute_scales
from deeppose.networks.heads.token_mixer import (
    ENCODING_WIDTH,
    HIDDEN_WIDTH,
    TokenMixer,
    encode_positions,
    select_positions,
)
from deeppose.networks.layers import Dense
from deeppose.networks.mixture import Mixture


class CellHead(TokenMixer, PoseHead):
    """Predicts, for each token and joint, a logit, an offset from the token's cell and a scale."""

    def __init__(
        self, config: StageConfig, backbone: Backbone, spec: HeadSpec, context: BuildContext
    ) -> None:
        PoseHead.__init__(self, spec)
        TokenMixer.__init__(self, config, backbone, 4 * spec.joint_count, context)
        self.presence_projection = (
            Dense(HIDDEN_WIDTH, spec.joint_count, context.dtype, context.rngs, gain=0.0)
            if config.head.predicts_presence
            else None
        )
        self.box_position_projection = (
            Dense(ENCODING_WIDTH, HIDDEN_WIDTH, context.dtype, context.rngs, gain=0.0)
            if config.head.encode_box_position
            else None
        )
        if spec.crop_count > 1:
            # Identifies the joint whose crop each token comes from.
            self.joint_embedding = nnx.Param(
                jnp.zeros((1, spec.crop_count * np.prod(self.grid), HIDDEN_WIDTH))
            )
            # Lowers the logits of the tokens that are far from a joint's previous estimate.
            self.distance_penalty = nnx.Param(jnp.ones((1, spec.joint_count, 1)))

    def embed_tokens(
        self, tokens: Float[jax.Array, "groups tokens width"], layout: TokenLayout
    ) -> Float[jax.Array, "groups tokens hidden"]:
        x = super().embed_tokens(tokens, layout)
        if self.box_position_projection and layout.tight_box_size is not None:
            # The position relative to the box distinguishes the instance from its neighbours.
            box_positions = self._compute_cell_centres(layout) / layout.tight_box_size[:, None]
            x += self.box_position_projection(encode_positions(box_positions.clip(-1, 1) / 2))
        return x + self.joint_embedding[...] if self.crop_count > 1 else x

    def __call__(
        self, tokens: Float[jax.Array, "groups tokens width"], layout: TokenLayout
    ) -> Mixture:
        x = self.mix_tokens(tokens, layout)
        # (groups, joints, tokens, 4)
        output = self.output_projection(x).reshape(*tokens.shape[:2], -1, 4).swapaxes(1, 2)
        logits, offsets, raw_scales = 2 * output[..., 0], output[..., 1:3], output[..., 3:]

        # Each cell's centre, relative to each joint's origin: (groups, 1 or joints, tokens, 2).
        anchors = self._compute_cell_centres(layout)[:, None] - layout.origins[:, :, None]
        if self.crop_count > 1:
            logits -= self.distance_penalty[...] * compute_distance(anchors, 0.0)
        cell_size = 1 / np.array(self.grid)
        means, scales = anchors + cell_size * offsets, cell_size * compute_scales(raw_scales)
        # The offset of 2 makes every joint initially present.
        presence = (
            2 + 2 * self.presence_projection(x).swapaxes(1, 2) if self.presence_projection else None
        )
        return Mixture(logits, means, scales, presence)

    def _compute_cell_centres(self, layout: TokenLayout) -> Float[Any, "groups tokens 2"]:
        positions = compute_token_positions(self.grid, layout.crop_centres)
        if layout.crop_sizes is not None:
            positions += (layout.crop_sizes[:, :, None, None, None] - 1) * cell_centres(*self.grid)
        return select_positions(positions, layout)
