"""The operations whose implementation depends on the device. Other code calls `get_kernels`.

| kernels | used | bfloat16 is the dtype of |
|---|---|---|
| `CPU_KERNELS` | on a CPU | the operands of matrix products |
| `STANDARD_KERNELS` | on other devices | the operands and the activations |
| `CUDNN_KERNELS` | there, under `enable_fused_attention` | the same |

Weights, normalisation statistics, softmax and the backbone's output are float32 with all three.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Shaped

from deeppose.networks.kernels import cpu, cudnn, standard


class Kernels(NamedTuple):
    """One implementation of each operation. `standard` and `cpu` document the signatures."""

    cast_activations: Callable[[Any, DTypeLike], Any]  # to the dtype in which they are stored
    materialise_array: Callable[[Any], Any]
    materialise_transpose: Callable[[Any], Any]
    apply_convolution: Callable[..., jax.Array]
    apply_depthwise_convolution: Callable[[Any, Any], jax.Array]
    apply_max_pool: Callable[..., jax.Array]
    apply_residual_relu: Callable[[Any, DTypeLike], jax.Array]
    compute_attention: Callable[[Any], jax.Array]


STANDARD_KERNELS = Kernels(
    cast_activations=lambda x, dtype: x.astype(dtype),
    materialise_array=lambda array: array,
    materialise_transpose=lambda array: array.mT,
    apply_convolution=standard.apply_convolution,
    apply_depthwise_convolution=standard.apply_depthwise_convolution,
    apply_max_pool=standard.apply_max_pool,
    apply_residual_relu=lambda x, dtype: jax.nn.relu(x),
    compute_attention=standard.compute_attention,
)
CUDNN_KERNELS = STANDARD_KERNELS._replace(compute_attention=cudnn.compute_attention)
CPU_KERNELS = STANDARD_KERNELS._replace(
    cast_activations=lambda x, dtype: x,  # a CPU has no elementwise bfloat16 arithmetic
    materialise_array=cpu.materialise_array,
    materialise_transpose=cpu.materialise_transpose,
    apply_convolution=cpu.apply_convolution,
    apply_depthwise_convolution=cpu.apply_depthwise_convolution,
    apply_max_pool=cpu.apply_max_pool,
    apply_residual_relu=cpu.apply_residual_relu,
)

# `with use_kernels(kernels):` overrides the device's kernels. It is part of `jit`'s cache key.
use_kernels = jax.make_user_context(None)


def get_kernels() -> Kernels:
    """Return the kernels of the innermost `use_kernels`, or else those of the default device."""
    device = jax.config.values["jax_default_device"] or jax.default_backend()  # or a platform name
    is_cpu = getattr(device, "platform", device) == "cpu"
    return use_kernels.value or (CPU_KERNELS if is_cpu else STANDARD_KERNELS)


def materialise_array(array: Shaped[Any, "*shape"]) -> Shaped[Any, "*shape"]:
    """Prevent XLA from fusing operations across `array` on a CPU. Elsewhere this has no effect."""
    return get_kernels().materialise_array(array)


def enable_fused_attention(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, with cuDNN's attention wherever an accelerator supports it.

    It is opt-in because JAX's cuDNN primitive cannot be exported, has no forward-mode or second
    derivative, and supports `vmap` only over the leading axis of all its operands.
    """
    if get_kernels() is CPU_KERNELS:
        return function

    @functools.wraps(function)
    def call_with_cudnn(*arguments: Any) -> Any:
        with use_kernels(CUDNN_KERNELS):
            return function(*arguments)

    return call_with_cudnn


def may_fuse_attention(dtype: DTypeLike) -> bool:
    """Return True if `enable_fused_attention` may put cuDNN calls in a network of `dtype`."""
    return get_kernels() is not CPU_KERNELS and jnp.dtype(dtype) == jnp.bfloat16
