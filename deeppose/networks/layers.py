"""Layers that the backbones and heads share.

`Dense`, `Conv` and `gelu` return the dtype of their input. A network therefore stays in float32
until it calls the `cast_activations` kernel, which only backbones and `TransformerBlock` do.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Float

from deeppose.networks.kernels import get_kernels, materialise_array
from deeppose.networks.kernels.standard import FeatureMaps

ATTENTION_HEAD_WIDTH = 64

ModuleT = TypeVar("ModuleT", bound=nnx.Module)


class Frozen(nnx.Variable):
    """A pretrained weight that training does not update and model files do not store."""


def freeze_module(module: nnx.Module) -> None:
    """Convert every variable of `module` and its submodules to `Frozen`, in place."""
    for _, submodule in list(nnx.iter_modules(module)):
        for name, value in list(vars(submodule).items()):
            if isinstance(value, nnx.Variable):
                setattr(submodule, name, Frozen(value.get_value()))


class Adapter(NamedTuple):
    """A low-rank update (LoRA), which adds `down.T @ up` to a kernel."""

    down: Float[jax.Array, "rank inputs"]
    up: Float[jax.Array, "rank outputs"]


class Dense(nnx.Module):
    """A linear layer with an optional low-rank adapter.

    Weights and sums are float32, and the operands of products are rounded to `dtype`. The kernel is
    initialised with a standard deviation of `gain / sqrt(input_width)`.
    """

    def __init__(
        self,
        input_width: int,
        output_width: int,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        gain: float = 1.0,
    ) -> None:
        self.kernel = nnx.Param(
            rngs.params.normal((input_width, output_width)) * (gain / input_width**0.5)
        )
        self.bias = nnx.Param(jnp.zeros(output_width))
        self.dtype, self.rank = dtype, 0

    def add_adapter(self, rank: int, rngs: nnx.Rngs) -> None:
        """Add a trainable update of the given `rank` to the kernel, initially zero."""
        input_width, output_width = self.kernel.shape
        self.down = nnx.Param(rngs.params.normal((rank, input_width)) / input_width**0.5)
        self.up = nnx.Param(jnp.zeros((rank, output_width)))
        self.rank = rank

    def __call__(self, x: Float[Any, "*batch inputs"]) -> Float[jax.Array, "*batch outputs"]:
        rows = _apply_linear(self.dtype, x.reshape(-1, x.shape[-1]), self.kernel[...], self.adapter)
        return (rows + self.bias[...]).astype(rows.dtype).reshape(*x.shape[:-1], -1)

    @property
    def adapter(self) -> Adapter | None:
        return Adapter(self.down[...], self.up[...]) if self.rank else None


class Conv(nnx.Conv):
    """An `nnx.Conv` with a square kernel, whose operands are rounded to `dtype`."""

    strides: int
    padding: int | str
    dtype: DTypeLike

    def __call__(self, x: FeatureMaps, out_sharding: None = None) -> FeatureMaps:
        edges = (
            jax.lax.padtype_to_pads(
                x.shape[1:3], self.kernel_size, [self.strides] * 2, self.padding
            )
            if isinstance(self.padding, str)
            else [(self.padding, self.padding)] * 2
        )
        x = get_kernels().apply_convolution(
            x, self.kernel[...], self.strides, tuple(edges), self.dtype
        )
        return x if self.bias is None else (x + self.bias[...]).astype(x.dtype)


def prepare_for_inference(module: ModuleT) -> ModuleT:
    """Return a copy of `module` whose `Dense` kernels are merged with their adapters and rounded.

    This does once what the layers would otherwise repeat at every call.
    """
    module = nnx.clone(module)
    for _, layer in list(nnx.iter_modules(module)):
        if isinstance(layer, Dense):
            layer.kernel = nnx.Param(_merge_adapter(layer.dtype, layer.kernel[...], layer.adapter))
            if layer.rank:
                del layer.down, layer.up
                layer.rank = 0
    return module


class TransformerBlock(nnx.Module):
    """Pre-norm self-attention and an MLP, each followed by LayerScale, as in DINOv2.

    An `mlp_width` of 0 means four times `width`. The MLP's activation is GELU, or SwiGLU if
    `has_swiglu`. The residual stream is float32 for every `dtype`.
    """

    def __init__(
        self,
        width: int,
        head_count: int,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        mlp_width: int = 0,
        has_swiglu: bool = False,
    ) -> None:
        self.head_count, self.has_swiglu, self.dtype = head_count, has_swiglu, dtype
        attention_width, mlp_width = head_count * ATTENTION_HEAD_WIDTH, mlp_width or 4 * width
        self.norm1, self.norm2 = (make_layer_norm(width, rngs) for _ in range(2))
        self.layer_scale1, self.layer_scale2 = (
            nnx.Param(jnp.full(width, 0.5, jnp.float32)) for _ in range(2)
        )
        self.qkv = Dense(width, 3 * attention_width, dtype, rngs)
        self.out_proj = Dense(attention_width, width, dtype, rngs)
        self.fc1 = Dense(width, 2 * mlp_width if has_swiglu else mlp_width, dtype, rngs)
        self.fc2 = Dense(mlp_width, width, dtype, rngs)

    def add_adapter(self, rank: int, rngs: nnx.Rngs) -> None:
        """Add a low-rank adapter to each of the four linear layers."""
        for layer in (self.qkv, self.out_proj, self.fc1, self.fc2):
            layer.add_adapter(rank, rngs)

    @jax.jit  # so that blocks of the same shape are traced only once
    def __call__(
        self, tokens: Float[jax.Array, "sequences tokens width"]
    ) -> Float[jax.Array, "sequences tokens width"]:
        x = tokens.reshape(-1, tokens.shape[-1])  # XLA fuses best with no reshape between layers
        x += self.layer_scale1[...] * self.out_proj(self.compute_attention(x, len(tokens)))
        x += self.layer_scale2[...] * self.fc2(self.compute_hidden_units(x))
        # Otherwise each block's gradient recomputes the sum over all later blocks.
        return materialise_array(x).reshape(tokens.shape)

    def compute_attention(
        self, x: Float[Any, "rows width"], sequence_count: int
    ) -> Float[jax.Array, "rows attention_width"]:
        """Return the concatenated outputs of the attention heads, before `out_proj`.

        The rows of `x` are the tokens of `sequence_count` sequences, one sequence after another.
        """
        kernels = get_kernels()
        qkv = self.qkv(kernels.cast_activations(self.norm1(x), self.dtype)).reshape(
            sequence_count, -1, 3, self.head_count, ATTENTION_HEAD_WIDTH
        )
        return kernels.compute_attention(qkv).reshape(len(x), -1)

    def compute_hidden_units(
        self, x: Float[Any, "rows width"]
    ) -> Float[jax.Array, "rows mlp_width"]:
        """Return the MLP's activations, before `fc2`."""
        x = self.fc1(get_kernels().cast_activations(self.norm2(x), self.dtype))
        if not self.has_swiglu:
            return gelu(x)
        gate, value = x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]
        return jax.nn.silu(gate) * value


@jax.checkpoint  # recomputing the terms of the derivative is faster than storing them
def gelu(x: Float[jax.Array, "*shape"]) -> Float[jax.Array, "*shape"]:
    return (x * (0.5 + 0.5 * jax.lax.erf(x.astype(jnp.float32) / 2**0.5))).astype(x.dtype)


def make_layer_norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-6, use_fast_variance=False, rngs=rngs)


def set_matmul_precision(dtype: DTypeLike) -> AbstractContextManager[Any]:
    """Return a context in which a float32 network computes its matrix products in full float32.

    By default, an accelerator rounds the operands to a lower precision.
    """
    return jax.default_matmul_precision("highest" if jnp.dtype(dtype) == jnp.float32 else None)


def multiply_matrices(
    a: Float[Any, "rows _"],
    b: Float[Any, "_ _"],
    dtype: DTypeLike,
    transpose_b: bool = False,
    output_dtype: DTypeLike = jnp.float32,
) -> Float[jax.Array, "rows columns"]:
    """Return `a @ b` or `a @ b.T`, with operands rounded to `dtype` and sums in float32."""
    dimension_numbers = ((1,), (int(transpose_b),)), ((), ())
    with set_matmul_precision(dtype):
        return jax.lax.dot_general(
            a.astype(dtype), b.astype(dtype), dimension_numbers, preferred_element_type=output_dtype
        )


@partial(jax.jit, static_argnums=0)
def _merge_adapter(dtype: DTypeLike, kernel: jax.Array, adapter: Adapter | None) -> jax.Array:
    transpose = get_kernels().materialise_transpose
    with set_matmul_precision(dtype):
        return (kernel + transpose(adapter.down) @ adapter.up if adapter else kernel).astype(dtype)


# The linear layer has a custom gradient for speed. Fast matrix products need both operands in
# bfloat16, and on a CPU no fused transpose; automatic differentiation provides neither. The custom
# rule also lets an adapter be merged into the kernel without computing the kernel's gradient.


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply_linear(dtype: DTypeLike, x: Any, kernel: Any, adapter: Adapter | None) -> jax.Array:
    return _compute_linear_forward(dtype, x, kernel, adapter)[0]


def _compute_linear_forward(
    dtype: DTypeLike, x: Any, kernel: Any, adapter: Adapter | None
) -> tuple[jax.Array, Any]:
    output_dtype = dtype if x.dtype == dtype else jnp.float32
    x, kernel = x.astype(dtype), _merge_adapter(dtype, kernel, adapter)
    return multiply_matrices(x, kernel, dtype, output_dtype=output_dtype), (x, kernel, adapter)


def _compute_linear_backward(dtype: DTypeLike, residuals: Any, d_output: Any) -> tuple[Any, ...]:
    x, kernel, adapter = residuals
    matmul = partial(multiply_matrices, dtype=dtype)
    d_adapter = adapter and Adapter(
        down=matmul(matmul(adapter.up, d_output, transpose_b=True), x),
        up=matmul(matmul(adapter.down, x, transpose_b=True), d_output),
    )
    return (
        matmul(d_output, kernel, transpose_b=True, output_dtype=d_output.dtype),
        matmul(get_kernels().materialise_transpose(x), d_output),
        d_adapter,
    )


_apply_linear.defvjp(_compute_linear_forward, _compute_linear_backward)
