"""VGG's convolutions (Simonyan and Zisserman 2015)."""

from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from deeppose.config import StageConfig
from deeppose.networks.backbones.base import HubFile, reject_unsupported_settings, resolve_depth
from deeppose.networks.backbones.convolutional import (
    ConvNorm,
    SequentialBackbone,
    compute_block_widths,
    convert_conv_kernel,
    make_he_convolution,
)
from deeppose.networks.build_context import BuildContext
from deeppose.networks.kernels import get_kernels
from deeppose.networks.kernels.standard import FeatureMaps


class VGGSize(NamedTuple):
    block_counts: tuple[int, ...]  # of each level, without the stem
    base_width: int
    has_batch_norm: bool


VGG16_SIZE = VGGSize((1, 2, 3, 3, 3), 64, has_batch_norm=False)
VGG_MINI_SIZE = VGGSize((0, 1, 1, 1), 16, has_batch_norm=True)


class ConvBias(nnx.Module):
    """A convolution with a bias and no normalisation, with the interface of `ConvNorm`."""

    def __init__(
        self,
        input_width: int,
        output_width: int,
        kernel_size: int,
        stride: int,
        context: BuildContext,
    ) -> None:
        self.conv = make_he_convolution(input_width, output_width, kernel_size, stride, context)

    def __call__(self, x: FeatureMaps, training: bool) -> FeatureMaps:
        return self.conv(x)


class VGGBlock(nnx.Module):
    """A 3x3 convolution and a ReLU, preceded by max pooling in the first block of a level."""

    def __init__(self, layer: ConvBias | ConvNorm, has_pooling: bool) -> None:
        self.layer, self.has_pooling = layer, has_pooling

    def __call__(self, x: FeatureMaps, training: bool) -> FeatureMaps:
        x = get_kernels().apply_max_pool(x, window_size=2, stride=2) if self.has_pooling else x
        return jax.nn.relu(self.layer(x, training))


class VGG(SequentialBackbone):
    """A VGG without its dense layers. Without a `hub_file`, `blocks` can replace its counts."""

    unused_hub_prefixes = "pre_logits.", "head."

    def __init__(
        self, size: VGGSize, hub_file: HubFile | None, config: StageConfig, context: BuildContext
    ) -> None:
        reject_unsupported_settings(config, *(() if hub_file else ("blocks",)))
        self.hub_file = hub_file
        layer_type = ConvNorm if size.has_batch_norm else ConvBias
        block_counts = config.backbone.block_counts or size.block_counts
        # The output width and the level of the stem, and then of each block.
        widths = [size.base_width, *compute_block_widths(block_counts, size.base_width)]
        levels = [0, *np.repeat(range(len(block_counts)), block_counts).tolist()]
        stem = VGGBlock(layer_type(3, widths[0], 3, 1, context), has_pooling=False)
        blocks = [
            VGGBlock(
                layer_type(widths[index], widths[index + 1], 3, 1, context),
                has_pooling=levels[index] < levels[index + 1],
            )
            for index in range(resolve_depth(config.backbone, sum(block_counts)))
        ]
        super().__init__(stem, blocks, config, context)

    @classmethod
    def convert_weights(cls, hub_weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        hub_indices = {int(key.split(".")[1]) for key in hub_weights if key.startswith("features.")}
        weights = {}
        for index, hub_index in enumerate(sorted(hub_indices)):
            path = f"blocks.{index - 1}.layer.conv" if index else "stem.layer.conv"
            weights[f"{path}.kernel"] = convert_conv_kernel(
                hub_weights.pop(f"features.{hub_index}.weight")
            )
            weights[f"{path}.bias"] = hub_weights.pop(f"features.{hub_index}.bias")
        return weights
