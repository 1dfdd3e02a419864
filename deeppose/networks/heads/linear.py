"""Heads that regress coordinates with one linear layer: the paper's, and RLE's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from deeppose.config import StageConfig
from deeppose.errors import ConfigError, format_suggestion
from deeppose.geometry import cell_centres
from deeppose.networks.backbones.base import Backbone
from deeppose.networks.build_context import BuildContext
from deeppose.networks.heads.base import HeadSpec, Keypoints, PoseHead, TokenLayout, compute_scales
from deeppose.networks.layers import Dense
from deeppose.networks.mixture import Mixture

POOLING_NAMES = "pooled", "moments", "dense"


class LinearHead(PoseHead):
    """The paper's last layer: 2k coordinates, and k scales if those are learned.

    It reads every token of a crop ("dense"), their mean ("pooled"), or their mean and first moments
    in x and y ("moments"), which encode position in few weights.
    """

    def __init__(
        self, config: StageConfig, backbone: Backbone, spec: HeadSpec, context: BuildContext
    ) -> None:
        super().__init__(spec)
        self._build_layer(config, backbone, config.head.name, 2 + spec.learns_scales, context)

    def _build_layer(
        self,
        config: StageConfig,
        backbone: Backbone,
        pooling: str,
        outputs_per_joint: int,
        context: BuildContext,
    ) -> None:
        self.grid, self.config, self.pooling = backbone.grid, config.head, pooling
        self.output_projection = Dense(
            input_width=len(self._make_pooling_weights()) * backbone.width,
            output_width=self.joint_count * outputs_per_joint,
            dtype=context.dtype,
            rngs=context.rngs,
            gain=0.0,
        )

    def _make_pooling_weights(self) -> Float[np.ndarray, "sums tokens"]:
        """Return the weight of each token in each of the sums that the linear layer reads."""
        x, y = cell_centres(*self.grid).reshape(-1, 2).T  # each has a variance of about 1/12
        moments = np.array([np.ones(len(x)), 12 * x, 12 * y]) / len(x)
        weights_by_name = {"dense": np.eye(len(x)), "pooled": moments[:1], "moments": moments}
        return weights_by_name[self.pooling]

    def __call__(
        self, tokens: Float[jax.Array, "groups tokens width"], layout: TokenLayout
    ) -> Mixture:
        tokens = tokens.reshape(len(tokens) * self.crop_count, -1, tokens.shape[-1])
        x = jnp.einsum("st,gtw->gsw", self._make_pooling_weights(), tokens).reshape(len(tokens), -1)
        if self.config.scale_features:
            # Otherwise an adaptive optimiser's step on the output grows with the layer's width.
            x /= x.shape[-1] ** 0.5
        output = self.output_projection(x).reshape(len(x), self.joint_count, 1, -1)
        means, scales = output[..., :2], self._compute_scales(output[..., 2:])
        return Mixture(jnp.zeros(output.shape[:-1]), means, jnp.broadcast_to(scales, means.shape))

    def _compute_scales(self, raw_scales: jax.Array) -> Any:
        return compute_scales(raw_scales) / 4 if self.learns_scales else 1.0


class RLEHead(LinearHead):
    """The head of Li et al. (2021): each joint's position, and a scale from 0 to 1 per axis."""

    def __init__(
        self,
        config: StageConfig,
        backbone: Backbone,
        spec: HeadSpec,
        context: BuildContext,
        rle_pooling: str = "pooled",
    ) -> None:
        if rle_pooling not in POOLING_NAMES:
            hint = format_suggestion(str(rle_pooling), POOLING_NAMES)
            raise ConfigError(f"options.rle_pooling={rle_pooling} is unknown; {hint}")
        PoseHead.__init__(self, spec)
        self.has_own_decoding = spec.learns_scales  # untrained scales give no confidence
        self._build_layer(config, backbone, rle_pooling, 4, context)

    def _compute_scales(self, raw_scales: jax.Array) -> Any:
        return jax.nn.sigmoid(raw_scales)

    def decode_keypoints(self, output: Mixture) -> Keypoints:
        """Return the positions, and the authors' confidence: 1 minus the mean scale."""
        return output.position, 1 - output.scales.mean(axis=(2, 3))
