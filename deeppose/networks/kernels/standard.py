"""Kernels made of standard XLA operations, which run on any device and can be exported."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Float

FeatureMaps = Float[Any, "batch _ _ _"]  # NHWC
Padding = tuple[tuple[int, int], ...]  # ((top, bottom), (left, right))
PackedQKV = Float[Any, "sequences tokens 3 heads head_width"]  # queries, keys and values
AttentionOutput = Float[jax.Array, "sequences tokens heads head_width"]


def apply_convolution(
    x: FeatureMaps,
    kernel: Float[Any, "size size inputs outputs"],
    stride: int,
    padding: Padding,
    dtype: DTypeLike,
) -> FeatureMaps:
    """Convolve `x` with `kernel`, both rounded to `dtype`. The output has the dtype of `x`."""
    output = jax.lax.conv_general_dilated(
        x.astype(dtype),
        kernel.astype(dtype),
        [stride] * 2,
        padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )
    return output.astype(jnp.result_type(x))


def apply_depthwise_convolution(
    x: FeatureMaps, kernel: Float[Any, "size size 1 channels"]
) -> FeatureMaps:
    """Convolve each channel of `x` with its own `kernel` of odd size, keeping the resolution."""
    padding = ((len(kernel) // 2,) * 2,) * 2
    return apply_convolution(x, kernel, 1, padding, jnp.result_type(x))


def apply_max_pool(x: FeatureMaps, window_size: int, stride: int, padding: int = 0) -> FeatureMaps:
    """Return the maximum of each square window of `x`."""
    return nnx.max_pool(x, (window_size, window_size), (stride, stride), ((padding, padding),) * 2)


def compute_attention(qkv: PackedQKV) -> AttentionOutput:
    """Return scaled dot-product attention in the dtype of `qkv`, with a float32 softmax.

    The XLA implementation of `jax.nn.dot_product_attention` is not used, because for bfloat16 it
    requests a product algorithm that GPUs below compute capability 8.0 lack.
    """
    query, key, value = qkv.transpose(2, 0, 3, 1, 4)  # each (sequences, heads, tokens, head_width)
    logits = jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(logits / qkv.shape[-1] ** 0.5)
    return (weights.astype(value.dtype) @ value).swapaxes(1, 2)
