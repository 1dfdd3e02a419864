"""ResNet (He et al. 2016), with each bottleneck's stride in its 3x3 convolution ("v1.5")."""

import re
from itertools import pairwise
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
)
from deeppose.networks.build_context import BuildContext
from deeppose.networks.kernels import get_kernels
from deeppose.networks.kernels.standard import FeatureMaps


class ResNetSize(NamedTuple):
    block_counts: tuple[int, ...]  # of each level
    has_bottlenecks: bool = False
    stem_width: int = 64
    stem_kernel_size: int = 7


RESNET_SIZES = {  # by the number of layers
    18: ResNetSize((2, 2, 2, 2)),
    26: ResNetSize((2, 2, 2, 2), has_bottlenecks=True),
    34: ResNetSize((3, 4, 6, 3)),
    50: ResNetSize((3, 4, 6, 3), has_bottlenecks=True),
    101: ResNetSize((3, 4, 23, 3), has_bottlenecks=True),
    152: ResNetSize((3, 8, 36, 3), has_bottlenecks=True),
}
RESNET_MINI_SIZE = ResNetSize((0, 1, 1), stem_width=16, stem_kernel_size=3)
BOTTLENECK_EXPANSION = 4

# Flax's names for BatchNorm's variables, and PyTorch's.
_NORM_KEYS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
# The key of a convolution in a block. The groups are its block's level and index, and its own index
# in the block, which a shortcut lacks. timm counts convolutions from 1, and Transformers from 0.
_TIMM_KEY = re.compile(r"layer(\d)\.(\d+)\.(?:conv(\d)|downsample\.0)\.weight")
_TRANSFORMERS_KEY = re.compile(
    r"resnet\.encoder\.stages\.(\d)\.layers\.(\d+)\.(?:layer\.(\d)|shortcut)\.convolution\.weight"
)
_TRANSFORMERS_STEM = "resnet.embedder.embedder.convolution"


class ResidualBlock(nnx.Module):
    """A basic block of two convolutions, or a bottleneck block of three."""

    def __init__(
        self,
        input_width: int,
        output_width: int,
        stride: int,
        is_bottleneck: bool,
        context: BuildContext,
    ) -> None:
        width = output_width // BOTTLENECK_EXPANSION if is_bottleneck else output_width
        # (kernel_size, stride) of the first two convolutions.
        shape1, shape2 = ((1, 1), (3, stride)) if is_bottleneck else ((3, stride), (3, 1))
        self.conv1 = ConvNorm(input_width, width, *shape1, context)
        self.conv2 = ConvNorm(width, width, *shape2, context)
        self.conv3 = ConvNorm(width, output_width, 1, 1, context) if is_bottleneck else None
        self.shortcut = (
            ConvNorm(input_width, output_width, 1, stride, context)
            if input_width != output_width
            else None
        )

    def __call__(self, x: FeatureMaps, training: bool) -> FeatureMaps:
        residual = self.conv2(jax.nn.relu(self.conv1(x, training)), training)
        if self.conv3:
            residual = self.conv3(jax.nn.relu(residual), training)
        x = self.shortcut(x, training) if self.shortcut else x
        return get_kernels().apply_residual_relu(x + residual, self.conv1.conv.dtype)


class ResNetStem(ConvNorm):
    """The first convolution. The standard 7x7 stem is followed by max pooling."""

    def __call__(self, x: FeatureMaps, training: bool) -> FeatureMaps:
        x = jax.nn.relu(super().__call__(x, training))
        has_pooling = self.conv.kernel_size == (7, 7)
        return get_kernels().apply_max_pool(x, 3, stride=2, padding=1) if has_pooling else x


class ResNet(SequentialBackbone):
    """A ResNet without its classifier. Without a `hub_file`, `blocks` can replace its counts."""

    unused_hub_prefixes = "fc.", "classifier."

    def __init__(
        self, size: ResNetSize, hub_file: HubFile | None, config: StageConfig, context: BuildContext
    ) -> None:
        reject_unsupported_settings(config, *(() if hub_file else ("blocks",)))
        self.hub_file = hub_file
        base_width = size.stem_width * (BOTTLENECK_EXPANSION if size.has_bottlenecks else 1)
        widths = compute_block_widths(config.backbone.block_counts or size.block_counts, base_width)
        widths = widths[: resolve_depth(config.backbone, len(widths))]
        stem = ResNetStem(3, size.stem_width, size.stem_kernel_size, 2, context)
        # The first block of each level, except the first level, halves the resolution.
        blocks = [
            ResidualBlock(
                previous,
                width,
                1 if width in (previous, base_width) else 2,
                size.has_bottlenecks,
                context,
            )
            for previous, width in pairwise([size.stem_width, *widths])
        ]
        super().__init__(stem, blocks, config, context)

    @classmethod
    def convert_weights(cls, hub_weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        weights = {}
        for path, conv in _locate_hub_convolutions(list(hub_weights)).items():
            norm = conv.replace("convolution", "normalization").replace("conv", "bn")
            norm = norm.replace("downsample.0", "downsample.1")
            weights[f"{path}.conv.kernel"] = convert_conv_kernel(hub_weights.pop(f"{conv}.weight"))
            for name, hub_name in _NORM_KEYS.items():
                weights[f"{path}.norm.{name}"] = hub_weights.pop(f"{norm}.{hub_name}")
            hub_weights.pop(f"{norm}.num_batches_tracked", None)
        return weights


def _locate_hub_convolutions(keys: list[str]) -> dict[str, str]:
    """Map the path of each `ConvNorm` to its convolution among timm's or Transformers' `keys`."""
    is_timm = f"{_TRANSFORMERS_STEM}.weight" not in keys
    matches = list(filter(None, map((_TIMM_KEY if is_timm else _TRANSFORMERS_KEY).fullmatch, keys)))
    positions = [(int(match[1]), int(match[2])) for match in matches]
    block_positions = sorted(set(positions))
    convolutions = {"stem": "conv1" if is_timm else _TRANSFORMERS_STEM}
    for match, position in zip(matches, positions, strict=True):
        name = f"conv{int(match[3]) + (0 if is_timm else 1)}" if match[3] else "shortcut"
        convolutions[f"blocks.{block_positions.index(position)}.{name}"] = match[0].removesuffix(
            ".weight"
        )
    return convolutions
