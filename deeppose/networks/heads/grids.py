"""Heads that score a grid of positions in each crop: heatmaps, and SimCC's two axes."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from deeppose.config import StageConfig
from deeppose.networks.backbones.base import Backbone
from deeppose.networks.build_context import BuildContext
from deeppose.networks.grids import (
    SIMCC_SIGMA,
    AxisLogits,
    Heatmaps,
    compute_gaussian,
    find_peak,
)
from deeppose.networks.heads.base import HeadSpec, Keypoints, PoseHead, TokenLayout
from deeppose.networks.heads.token_mixer import TokenMixer
from deeppose.networks.layers import Dense
from deeppose.networks.registry import check_positive_options

SIMCC_MAP_STRIDE = 8  # in input pixels, of the map that SimCC's two classifiers read
SIMCC_INITIAL_GAIN = 4.0  # from the mean of a row or column of that map to the logits near it


class MapHead(TokenMixer, PoseHead):
    """Upsamples each crop's tokens to a map for each joint, of about `stride` input pixels a cell.

    Attributes:
        upscale: The (columns, rows) of map cells that one token predicts.
    """

    has_own_decoding = True

    def __init__(
        self,
        config: StageConfig,
        backbone: Backbone,
        spec: HeadSpec,
        context: BuildContext,
        stride: float,
    ) -> None:
        PoseHead.__init__(self, spec)
        self.upscale = tuple(
            max(1, round(length / count / stride))
            for length, count in zip(config.crop.input_size, backbone.grid, strict=True)
        )
        output_count = spec.joint_count * self.upscale[0] * self.upscale[1]
        TokenMixer.__init__(self, config, backbone, output_count, context)

    def compute_maps(
        self, tokens: Float[jax.Array, "groups tokens width"], layout: TokenLayout
    ) -> Float[jax.Array, "crops joints rows columns"]:
        """Mix the tokens of each group, and rearrange their outputs as a sub-pixel convolution."""
        (columns, rows), (x_upscale, y_upscale) = self.grid, self.upscale
        blocks = self.output_projection(self.mix_tokens(tokens, layout))
        blocks = blocks.reshape(-1, rows, columns, self.joint_count, y_upscale, x_upscale)
        maps = blocks.transpose(0, 3, 1, 4, 2, 5)
        return maps.reshape(-1, self.joint_count, rows * y_upscale, columns * x_upscale)


class HeatmapHead(MapHead):
    """Predicts a heatmap for each joint. Its peak gives the position and the confidence."""

    def __init__(
        self,
        config: StageConfig,
        backbone: Backbone,
        spec: HeadSpec,
        context: BuildContext,
        heatmap_stride: float = 4,
    ) -> None:
        check_positive_options(heatmap_stride=heatmap_stride)
        super().__init__(config, backbone, spec, context, heatmap_stride)

    def __call__(
        self, tokens: Float[jax.Array, "groups tokens width"], layout: TokenLayout
    ) -> Heatmaps:
        return Heatmaps(self.compute_maps(tokens, layout))

    def decode_keypoints(self, output: Heatmaps) -> Keypoints:
        # The maximum over one axis has its peak where the heatmap does, on the other axis.
        x_profile, y_profile = output.heatmaps.max(axis=-2), output.heatmaps.max(axis=-1)
        peaks = [find_peak(jnp.log(profile.clip(1e-10))) for profile in (x_profile, y_profile)]
        return jnp.stack(peaks, axis=-1), x_profile.max(axis=-1).clip(0, 1)

    def decode_flip_average(self, output: Heatmaps, mirrored_output: Heatmaps) -> Keypoints:
        heatmaps = (output.heatmaps + _reverse_columns(mirrored_output.heatmaps)) / 2
        return self.decode_keypoints(Heatmaps(heatmaps))


class SimCCHead(MapHead):
    """Classifies each joint's x and y into `simcc_split` bins a pixel (Li et al. 2022).

    As in that paper, each axis has one linear classifier, which reads a joint's flattened map.
    """

    def __init__(
        self,
        config: StageConfig,
        backbone: Backbone,
        spec: HeadSpec,
        context: BuildContext,
        simcc_split: float = 2,
        simcc_sigma: float = SIMCC_SIGMA,
    ) -> None:
        check_positive_options(simcc_split=simcc_split, simcc_sigma=simcc_sigma)
        super().__init__(config, backbone, spec, context, SIMCC_MAP_STRIDE)
        self.target_peak = 1 / (simcc_sigma * (2 * np.pi) ** 0.5)
        self.x_classifier, self.y_classifier = (
            self._make_classifier(axis, max(1, round(simcc_split * length)), context)
            for axis, length in enumerate(config.crop.input_size)
        )

    def _make_classifier(self, axis: int, bin_count: int, context: BuildContext) -> Dense:
        """Return a classifier in which each map cell initially votes for the bins that it covers.

        A randomly initialised one would first have to learn the geometry of the map.
        """
        map_size = np.multiply(self.grid, self.upscale)
        cell_indices = np.indices(map_size[::-1].tolist())[1 - axis].ravel()
        positions = jnp.asarray((cell_indices + 0.5) / map_size[axis] - 0.5)
        weights = compute_gaussian(positions, bin_count, 0.6 * bin_count / float(map_size[axis]))
        classifier = Dense(len(positions), bin_count, context.dtype, context.rngs)
        classifier.kernel = nnx.Param(SIMCC_INITIAL_GAIN * weights / weights.sum(axis=0))
        return classifier

    def __call__(
        self, tokens: Float[jax.Array, "groups tokens width"], layout: TokenLayout
    ) -> AxisLogits:
        maps = self.compute_maps(tokens, layout)
        maps = maps.reshape(*maps.shape[:2], -1)
        return AxisLogits(self.x_classifier(maps), self.y_classifier(maps))

    def decode_keypoints(self, output: AxisLogits) -> Keypoints:
        """The confidence is the lower of the axes' peak probabilities, relative to the target's."""
        x_peak, y_peak = (jax.nn.softmax(logits).max(axis=-1) for logits in output)
        confidence = (jnp.minimum(x_peak, y_peak) / self.target_peak).clip(max=1)
        return jnp.stack([find_peak(logits) for logits in output], axis=-1), confidence

    def decode_flip_average(self, output: AxisLogits, mirrored_output: AxisLogits) -> Keypoints:
        x_logits = (output.x_logits + _reverse_columns(mirrored_output.x_logits)) / 2
        y_logits = (output.y_logits + mirrored_output.y_logits) / 2
        return self.decode_keypoints(AxisLogits(x_logits, y_logits))


def _reverse_columns(array: Float[jax.Array, "*shape"]) -> Float[jax.Array, "*shape"]:
    """Reverse the last axis with a gather, which, unlike `jnp.flip`, can be exported to ONNX."""
    return jnp.take(array, np.arange(array.shape[-1])[::-1], axis=-1, mode="clip")
