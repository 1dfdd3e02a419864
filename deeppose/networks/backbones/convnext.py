"""ConvNeXt (Liu et al. 2022) and ConvNeXt V2 (Woo et al. 2023), in the sizes that timm has."""

import re
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from deeppose.config import StageConfig
from deeppose.networks.backbones.base import (
    CropCentres,
    Features,
    HubFile,
    Tokens,
    reject_unsupported_settings,
    resolve_depth,
)
from deeppose.networks.backbones.convolutional import (
    SequentialBackbone,
    compute_block_widths,
    convert_conv_kernel,
)
from deeppose.networks.build_context import BuildContext
from deeppose.networks.kernels import get_kernels, materialise_array
from deeppose.networks.kernels.standard import FeatureMaps
from deeppose.networks.layers import Conv, Dense, gelu, make_layer_norm


class ConvNeXtSize(NamedTuple):
    block_counts: tuple[int, ...]  # of each level
    base_width: int
    is_v2: bool = False  # global response normalisation replaces LayerScale


_COMMON_SIZES = {
    "atto": ConvNeXtSize((2, 2, 6, 2), 40),
    "femto": ConvNeXtSize((2, 2, 6, 2), 48),
    "pico": ConvNeXtSize((2, 2, 6, 2), 64),
    "nano": ConvNeXtSize((2, 2, 8, 2), 80),
    "tiny": ConvNeXtSize((3, 3, 9, 3), 96),
    "small": ConvNeXtSize((3, 3, 27, 3), 96),
    "base": ConvNeXtSize((3, 3, 27, 3), 128),
    "large": ConvNeXtSize((3, 3, 27, 3), 192),
}
CONVNEXT_SIZES = {  # by timm's name for the architecture
    **{f"convnext_{name}": size for name, size in _COMMON_SIZES.items()},
    "convnext_xlarge": ConvNeXtSize((3, 3, 27, 3), 256),
    **{f"convnextv2_{name}": size._replace(is_v2=True) for name, size in _COMMON_SIZES.items()},
    "convnextv2_huge": ConvNeXtSize((3, 3, 27, 3), 352, is_v2=True),
}
PATCH_SIZE, KERNEL_SIZE, MLP_RATIO = 4, 7, 4
INITIAL_LAYER_SCALE = EPSILON = 1e-6

# timm's name for each layer of the stem or of a block, and ours.
_LAYER_NAMES = {
    "stem.0": "conv",
    "stem.1": "norm",
    "downsample.0": "downsample_norm",
    "downsample.1": "downsample_conv",
    "conv_dw": "depthwise",
    "norm": "norm",
    "mlp.fc1": "fc1",
    "mlp.grn": "response_norm",
    "mlp.fc2": "fc2",
}
_HUB_KEY = re.compile(r"(?:stages\.(\d)\.(?:blocks\.(\d+)\.)?)?(?:(.+)\.)?(weight|bias|gamma)")


def make_patch_convolution(
    input_width: int, output_width: int, patch_size: int, context: BuildContext
) -> Conv:
    """Return a convolution over non-overlapping patches."""
    shape = patch_size, patch_size
    return Conv(
        input_width,
        output_width,
        shape,
        patch_size,
        padding=0,
        dtype=context.dtype,
        rngs=context.rngs,
    )


class ConvNeXtStem(nnx.Module):
    def __init__(self, width: int, context: BuildContext) -> None:
        self.conv = make_patch_convolution(3, width, PATCH_SIZE, context)
        self.norm = make_layer_norm(width, context.rngs)

    def __call__(self, x: FeatureMaps, training: bool) -> FeatureMaps:
        return self.norm(self.conv(x))


class DepthwiseConv(nnx.Module):
    """A convolution of each channel with its own kernel."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        shape = KERNEL_SIZE, KERNEL_SIZE, 1, width
        self.kernel = nnx.Param(rngs.params.normal(shape) / KERNEL_SIZE)
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        return get_kernels().apply_depthwise_convolution(x, self.kernel[...]) + self.bias[...]


class GlobalResponseNorm(nnx.Module):
    """Rescales each channel by its L2 norm over the image, relative to the mean of those norms."""

    def __init__(self, width: int) -> None:
        self.scale, self.bias = nnx.Param(jnp.zeros(width)), nnx.Param(jnp.zeros(width))

    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        squared_norms = (x.astype(jnp.float32) ** 2).sum(axis=(1, 2), keepdims=True)
        norms = jnp.sqrt(squared_norms + EPSILON**2)  # the gradient is finite for a zero channel
        relative_norms = norms / (norms.mean(axis=-1, keepdims=True) + EPSILON)
        return (x * (1 + self.scale[...] * relative_norms) + self.bias[...]).astype(x.dtype)


class ConvNeXtBlock(nnx.Module):
    """A depthwise convolution and an MLP. A block that changes the width first halves the size."""

    def __init__(self, input_width: int, width: int, is_v2: bool, context: BuildContext) -> None:
        self.dtype, self.has_downsampling, rngs = context.dtype, input_width != width, context.rngs
        if self.has_downsampling:
            self.downsample_norm = make_layer_norm(input_width, rngs)
            self.downsample_conv = make_patch_convolution(input_width, width, 2, context)
        self.depthwise, self.norm = DepthwiseConv(width, rngs), make_layer_norm(width, rngs)
        self.fc1 = Dense(width, MLP_RATIO * width, self.dtype, rngs)
        self.fc2 = Dense(MLP_RATIO * width, width, self.dtype, rngs)
        self.response_norm = GlobalResponseNorm(MLP_RATIO * width) if is_v2 else None
        self.layer_scale = (
            None if is_v2 else nnx.Param(jnp.full(width, INITIAL_LAYER_SCALE, jnp.float32))
        )

    def __call__(self, x: FeatureMaps, training: bool) -> FeatureMaps:
        cast_activations = get_kernels().cast_activations
        if self.has_downsampling:
            x = self.downsample_conv(cast_activations(self.downsample_norm(x), self.dtype))
        residual = self.norm(self.depthwise(cast_activations(x, self.dtype)))
        residual = gelu(self.fc1(cast_activations(residual, self.dtype)))
        residual = self.fc2(self.response_norm(residual) if self.response_norm else residual)
        if self.layer_scale is not None:
            residual *= self.layer_scale[...]
        return materialise_array(x.astype(jnp.float32) + residual)  # as in `TransformerBlock`


class ConvNeXt(SequentialBackbone):
    """A ConvNeXt without its classifier, whose tokens are standardised over their channels.

    The classifier has the network's last LayerNorm, so the raw features have an arbitrary scale.
    """

    unused_hub_prefixes = ("head.",)

    def __init__(
        self, size: ConvNeXtSize, hub_file: HubFile, config: StageConfig, context: BuildContext
    ) -> None:
        reject_unsupported_settings(config)
        self.hub_file = hub_file
        widths = compute_block_widths(size.block_counts, size.base_width)
        widths = widths[: resolve_depth(config.backbone, len(widths))]
        stem = ConvNeXtStem(size.base_width, context)
        blocks = [
            ConvNeXtBlock(previous, width, size.is_v2, context)
            for previous, width in pairwise([size.base_width, *widths])
        ]
        super().__init__(stem, blocks, config, context)

    def __call__(
        self, features: Features, crop_centres: CropCentres, key: jax.Array | None
    ) -> Tokens:
        tokens = super().__call__(features, crop_centres, key)
        return jax.nn.standardize(tokens, epsilon=EPSILON)

    @classmethod
    def convert_weights(cls, hub_weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        matches = [
            match
            for match in map(_HUB_KEY.fullmatch, hub_weights)
            if match and match[3] in (None, *_LAYER_NAMES)
        ]
        positions = sorted({(int(match[1]), int(match[2])) for match in matches if match[2]})
        weights = {}
        for match in matches:
            level, index_in_level, layer, name = match.groups()
            # A level's downsampling belongs to its first block.
            path = (
                f"blocks.{positions.index((int(level), int(index_in_level or 0)))}"
                if level
                else "stem"
            )
            array = hub_weights.pop(match[0])
            if name == "weight" and array.ndim == 1:
                name = "scale"
            elif name == "weight":  # the small sizes store their MLPs as 1x1 convolutions
                is_dense = layer.startswith("mlp.")
                name, array = (
                    "kernel",
                    array.squeeze().T if is_dense else convert_conv_kernel(array),
                )
            weights[f"{path}.{_LAYER_NAMES[layer]}.{name}" if layer else f"{path}.layer_scale"] = (
                array
            )
        return weights
