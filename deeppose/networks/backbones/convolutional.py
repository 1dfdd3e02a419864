"""The layers that convolutional backbones share, and their base class."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from deeppose.config import StageConfig
from deeppose.networks.backbones.base import Backbone, CropCentres, CropGroups, Features, Tokens
from deeppose.networks.build_context import BuildContext
from deeppose.networks.kernels import get_kernels
from deeppose.networks.kernels.standard import FeatureMaps
from deeppose.networks.layers import Conv, freeze_module

MAX_WIDTH_MULTIPLIER = 8  # relative to the first level
TRUNCATED_NORMAL_STD = 0.87962566103423978  # of a standard normal that is truncated to [-2, 2]
MIN_SAMPLE_COUNT = 2**18


def sample_kernel(
    key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32, variance_gain: float = 1
) -> jax.Array:
    """Return the values of JAX's `lecun_normal`, or with a `variance_gain` of 2, of `he_normal`.

    Those take seconds to compile for each shape, whereas these flat samples have few lengths.
    """
    size = math.prod(shape)
    sample_count = max(4 ** math.ceil(math.log(size, 4)), MIN_SAMPLE_COUNT)
    std = np.sqrt(np.float32(variance_gain * shape[-1] / size)) / np.float32(TRUNCATED_NORMAL_STD)
    values = jax.random.truncated_normal(key, -2, 2, (sample_count,), dtype) * std
    return jax.lax.slice(values, (0,), (size,)).reshape(shape)


def make_he_convolution(
    input_width: int, output_width: int, kernel_size: int, stride: int, context: BuildContext
) -> Conv:
    """Return a convolution with a bias, SAME padding and He initialisation."""
    return Conv(
        input_width,
        output_width,
        (kernel_size, kernel_size),
        stride,
        kernel_init=partial(sample_kernel, variance_gain=2),
        dtype=context.dtype,
        rngs=context.rngs,
    )


class ConvNorm(nnx.Module):
    """A convolution followed by BatchNorm."""

    def __init__(
        self,
        input_width: int,
        output_width: int,
        kernel_size: int,
        stride: int,
        context: BuildContext,
    ) -> None:
        self.conv = Conv(
            input_width,
            output_width,
            (kernel_size, kernel_size),
            stride,
            padding=kernel_size // 2,
            use_bias=False,
            kernel_init=sample_kernel,
            dtype=context.dtype,
            rngs=context.rngs,
        )
        self.norm = nnx.BatchNorm(
            output_width, momentum=0.9, axis_name=context.axis_name, rngs=context.rngs
        )

    def __call__(self, x: FeatureMaps, training: bool) -> FeatureMaps:
        x, norm = self.conv(x), self.norm
        assert norm.scale is not None and norm.bias is not None
        mean, variance = self._update_statistics(x) if training else (norm.mean[...], norm.var[...])
        # As a single scale and shift, BatchNorm's gradient needs half as many passes over `x`.
        scale = norm.scale[...] * jax.lax.rsqrt(variance + norm.epsilon)
        return (x * scale + (norm.bias[...] - mean * scale)).astype(x.dtype)

    def _update_statistics(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Update the running mean and variance, and return those of the batch, in float32."""
        x = x.astype(jnp.float32)
        norm, moments = self.norm, (x.mean(axis=(0, 1, 2)), (x * x).mean(axis=(0, 1, 2)))
        mean, mean_square = jax.lax.pmean(moments, norm.axis_name) if norm.axis_name else moments
        variance = jnp.maximum(mean_square - mean**2, 0)
        for running, current in ((norm.mean, mean), (norm.var, variance)):
            running[...] += (1 - norm.momentum) * jax.lax.stop_gradient(current - running[...])
        return mean, variance


class SequentialBackbone(Backbone):
    """A stem followed by blocks. If any blocks are frozen, so is the stem."""

    def __init__(
        self,
        stem: nnx.Module,
        blocks: Sequence[nnx.Module],
        config: StageConfig,
        context: BuildContext,
    ) -> None:
        self.stem, self.blocks, self.dtype = stem, nnx.List(blocks), context.dtype
        self.frozen_block_count = config.backbone.frozen_block_count
        for layer in (stem, *blocks[: self.frozen_block_count]) if self.frozen_block_count else ():
            freeze_module(layer)
        self.infer_output_shape(
            lambda backbone, images: backbone._apply_blocks(images[None], 0, len(blocks))[0],
            config.crop.input_size,
        )

    def apply_frozen_layers(self, crops: CropGroups, crop_centres: CropCentres) -> Features:
        return (
            self._apply_blocks(crops, 0, self.frozen_block_count)
            if self.frozen_block_count
            else crops
        )

    def __call__(
        self, features: Features, crop_centres: CropCentres, key: jax.Array | None
    ) -> Tokens:
        x = self._apply_blocks(features, self.frozen_block_count, len(self.blocks), key is not None)
        return x.reshape(len(x), -1, self.width)

    def _apply_blocks(
        self, groups: Features, start: int, stop: int, training: bool = False
    ) -> Features:
        """Apply `blocks[start:stop]` to each crop, preceded by the stem if `start` is 0."""
        x = get_kernels().cast_activations(groups.reshape(-1, *groups.shape[2:]), self.dtype)
        for layer in ([self.stem] if start == 0 else []) + list(self.blocks[start:stop]):
            x = layer(x, training)
        return x.reshape(*groups.shape[:2], *x.shape[1:]).astype(jnp.float32)


def compute_block_widths(block_counts: Sequence[int], base_width: int) -> list[int]:
    """Return each block's width. Level i has `block_counts[i]` blocks, and doubles the width."""
    multipliers = [min(2**level, MAX_WIDTH_MULTIPLIER) for level in range(len(block_counts))]
    return (base_width * np.repeat(multipliers, block_counts)).tolist()


def convert_conv_kernel(weight: np.ndarray) -> np.ndarray:
    """Transpose a kernel from PyTorch's (outputs, inputs, y, x) to (y, x, inputs, outputs)."""
    return weight.transpose(2, 3, 1, 0)
