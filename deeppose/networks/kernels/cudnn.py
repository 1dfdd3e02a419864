"""Fused attention through cuDNN, which never writes the attention weights to memory."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from deeppose.networks.kernels import standard
from deeppose.networks.kernels.standard import AttentionOutput, PackedQKV

logger = logging.getLogger(__name__)

MAX_GRADIENT_ERROR = 0.05  # relative; rounding to bfloat16 causes about 0.005


def compute_attention(qkv: PackedQKV) -> AttentionOutput:
    """Compute attention with cuDNN if it supports `qkv`, and otherwise with standard operations."""
    if qkv.dtype == jnp.bfloat16 and is_shape_supported(qkv.shape):
        return _compute_fused_attention(qkv)
    return standard.compute_attention(qkv)


def _compute_fused_attention(qkv: PackedQKV) -> AttentionOutput:
    # JAX rejects the gradient of an odd number of tokens, which a class token usually causes. The
    # padding token is masked as a key, and its output as a query is discarded.
    sequence_count, token_count = qkv.shape[:2]
    padding = token_count % 2
    output = jax.nn.dot_product_attention(
        *jnp.unstack(jnp.pad(qkv, ((0, 0), (0, padding), (0, 0), (0, 0), (0, 0))), axis=2),
        key_value_seq_lengths=jnp.full(sequence_count, token_count, jnp.int32) if padding else None,
        implementation="cudnn",
    )
    return output[:, :token_count]


@functools.cache
def is_shape_supported(shape: tuple[int, ...]) -> bool:
    """Return True if fused attention gives correct gradients for a bfloat16 `PackedQKV` of `shape`.

    Support depends on the GPU, the cuDNN version and the shape. JAX checks only some of these
    constraints while tracing and XLA raises for the others, so the reliable test is a trial run.
    """
    # JAX's trace is thread-local, so another thread executes the trial instead of tracing it.
    with ThreadPoolExecutor(1) as executor:
        error = executor.submit(_check_fused_attention, shape).exception()
    if error:
        cause = str(error).partition("\n")[0]
        logger.info(f"attention with qkv.shape={shape} is not fused: {cause}")
    return error is None


def _check_fused_attention(shape: tuple[int, ...]) -> None:
    """Raise an exception unless fused attention runs, and agrees with standard attention."""

    def compute_gradient(
        attend: Callable[[PackedQKV], AttentionOutput], qkv: jax.Array
    ) -> jax.Array:
        gradient = jax.grad(lambda qkv: (attend(qkv).astype(jnp.float32) ** 2).sum())(qkv)
        return gradient[0].astype(jnp.float32)

    @jax.jit
    def compute_relative_error(sequence: jax.Array) -> jax.Array:
        qkv = jnp.broadcast_to(sequence.astype(jnp.bfloat16), shape)
        actual = compute_gradient(_compute_fused_attention, qkv)
        expected = compute_gradient(standard.compute_attention, qkv[:1])
        return jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected)

    error = float(compute_relative_error(np.random.default_rng(0).normal(size=shape[1:])))
    if not error <= MAX_GRADIENT_ERROR:  # also if it is NaN
        raise FloatingPointError(f"the relative error of its gradient is {error:.2g}")
