"""The paper's network, without its last linear layer (section 3.1; Krizhevsky et al. 2012)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from deeppose.config import StageConfig
from deeppose.errors import ConfigError
from deeppose.networks.backbones.base import (
    Backbone,
    CropCentres,
    CropGroups,
    Tokens,
    reject_unsupported_settings,
)
from deeppose.networks.backbones.convolutional import make_he_convolution
from deeppose.networks.build_context import BuildContext
from deeppose.networks.kernels import get_kernels
from deeppose.networks.kernels.standard import FeatureMaps
from deeppose.networks.layers import Dense


class ConvLayerSpec(NamedTuple):
    channels: int
    kernel_size: int
    stride: int = 1
    has_response_norm: bool = False
    has_pooling: bool = False


CONVOLUTIONS = (
    ConvLayerSpec(96, 11, stride=4, has_response_norm=True, has_pooling=True),
    ConvLayerSpec(256, 5, has_response_norm=True, has_pooling=True),
    ConvLayerSpec(384, 3),
    ConvLayerSpec(384, 3),
    ConvLayerSpec(256, 3, has_pooling=True),
)
DENSE_WIDTH = 4096
MIN_INPUT_SIZE = 57  # a smaller input leaves nothing after the last pooling layer


class AlexNet(Backbone):
    """Five convolutions and two dense layers, which give one token per crop."""

    def __init__(self, config: StageConfig, context: BuildContext) -> None:
        reject_unsupported_settings(config, "dropout")
        if min(config.crop.input_size) < MIN_INPUT_SIZE or config.backbone.depth:
            raise ConfigError(f"backbone=alexnet needs size={MIN_INPUT_SIZE} or more, and depth=0")
        self.grid, self.width, self.dropout_rate = (1, 1), DENSE_WIDTH, config.backbone.dropout_rate
        self.dtype = context.dtype
        channels = (3, *(spec.channels for spec in CONVOLUTIONS))
        self.convolutions = nnx.List(
            make_he_convolution(input_width, spec.channels, spec.kernel_size, spec.stride, context)
            for input_width, spec in zip(channels, CONVOLUTIONS, strict=False)
        )
        # After the stride of 4 and the three pooling layers; an input of 220 pixels gives 6.
        columns, rows = ((-(-size // 4) - 7) // 8 for size in config.crop.input_size)
        self.dense = nnx.List(
            Dense(input_width, DENSE_WIDTH, context.dtype, context.rngs, gain=2**0.5)
            for input_width in (columns * rows * channels[-1], DENSE_WIDTH)
        )

    def __call__(
        self, features: CropGroups, crop_centres: CropCentres, key: jax.Array | None
    ) -> Tokens:
        kernels = get_kernels()
        x = kernels.cast_activations(features.reshape(-1, *features.shape[2:]), self.dtype)
        for spec, convolution in zip(CONVOLUTIONS, self.convolutions, strict=True):
            x = jax.nn.relu(convolution(x))
            x = apply_local_response_norm(x) if spec.has_response_norm else x
            x = kernels.apply_max_pool(x, window_size=3, stride=2) if spec.has_pooling else x
        x = x.reshape(*features.shape[:2], -1)
        for index, layer in enumerate(self.dense):
            x = jax.nn.relu(layer(x))
            if key is not None and self.dropout_rate:
                dropped_mask = jax.random.bernoulli(
                    jax.random.fold_in(key, index), self.dropout_rate, x.shape
                )
                x = jnp.where(dropped_mask, 0, x / (1 - self.dropout_rate))
        return x.astype(jnp.float32)


def apply_local_response_norm(x: FeatureMaps) -> FeatureMaps:
    """Normalise across channels with Krizhevsky's constants: k=2, n=5, alpha=1e-4, beta=0.75."""
    channels = np.arange(x.shape[-1])
    window = np.abs(channels[:, None] - channels) <= 2  # a product is faster than shifted sums
    root = jnp.sqrt(2 + (x**2 @ (1e-4 * window).astype(x.dtype)).astype(jnp.float32))
    return (x / (root * jnp.sqrt(root))).astype(x.dtype)  # the power 0.75
