"""Kernels that are faster than the standard ones on a CPU. Their inputs and outputs are float32.

XLA's CPU convolution widens bfloat16 to float32, and its gradients run at a fraction of the speed
of a matrix product. These functions therefore gather the windows and multiply matrices. Float32
inference keeps XLA's convolution and pooling, so that an exported program suits any device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import DTypeLike
from jaxtyping import Float, Int, Shaped

from deeppose.networks.kernels import standard
from deeppose.networks.kernels.standard import FeatureMaps, Padding

# Below these sizes, gathering windows or compiling the longer program costs more than it saves.
MIN_INPUT_CHANNELS = 32
MIN_MULTIPLICATIONS = 2**22  # per image
MIN_RGB_KERNEL_SIZE = 7  # a kernel this large is worth gathering even from three channels

WINOGRAD_TILE_SIZE = 4  # the side of the block of outputs that is computed together
WINOGRAD_POINTS = 0, 1, -1, 2, -0.5, 0.5, -2  # interpolation points with the least rounding error


def materialise_array(array: Shaped[Any, "*shape"]) -> Shaped[Any, "*shape"]:
    """Force XLA to write `array` and its gradient to memory.

    A gather or a transpose is ten times slower when it is fused with adjacent operations.
    """
    return _apply_barrier(array)


def materialise_transpose(
    array: Shaped[Any, "*batch rows columns"],
) -> Shaped[Any, "*batch columns rows"]:
    """Swap the last two axes of `array` in memory, as XLA's fast matrix product requires."""
    # Without flattening, XLA would only change the layout annotation.
    return materialise_array(array.mT.ravel()).reshape(array.mT.shape)


@jax.custom_vjp
def _apply_barrier(array: Any) -> Any:
    # A call that cannot be inlined, because XLA removes `optimization_barrier` before fusion.
    return set_xla_metadata(_jitted_identity(array), inlineable="false")


_jitted_identity = jax.jit(lambda array: array)
_apply_barrier.defvjp(
    lambda array: (_apply_barrier(array), None), lambda _, cotangent: (_apply_barrier(cotangent),)
)


def apply_convolution(
    x: FeatureMaps,
    kernel: Float[Any, "size size inputs outputs"],
    stride: int,
    padding: Padding,
    dtype: DTypeLike,
) -> FeatureMaps:
    """Convolve the NHWC images `x` with `kernel`, with at least the precision of `dtype`."""
    with_xla = partial(
        standard.apply_convolution, stride=stride, padding=padding, dtype=jnp.float32
    )
    multiplications = _compute_output_size(x, len(kernel), stride, padding).prod() * kernel.size
    is_wide = x.shape[-1] >= MIN_INPUT_CHANNELS or len(kernel) >= MIN_RGB_KERNEL_SIZE
    if not is_wide or multiplications < MIN_MULTIPLICATIONS:
        return with_xla(x, kernel)
    with_matmul = partial(_convolve_with_matmul, stride=stride, padding=padding, dtype=dtype)
    return (_select_by_mode(with_matmul, with_xla) if dtype == jnp.float32 else with_matmul)(
        x, kernel
    )


@jax.custom_vjp
@jax.jit  # so that layers of the same shape are traced only once
def apply_depthwise_convolution(
    x: FeatureMaps, kernel: Float[Any, "size size 1 channels"]
) -> FeatureMaps:
    """Convolve each channel separately, as a sum of shifted images.

    XLA's grouped convolution is over ten times slower.
    """
    padded, (height, width) = _pad_for_kernel(x, kernel), x.shape[1:3]
    terms = [
        padded[:, i : i + height, j : j + width] * kernel[i, j]
        for i, j in np.ndindex(kernel.shape[:2])
    ]
    return materialise_array(sum(terms))


def _compute_depthwise_backward(residuals: Any, d_output: Any) -> tuple[jax.Array, jax.Array]:
    """Return both gradients. Automatic differentiation's take ten times as long to compile."""
    x, kernel = residuals
    padded, offsets = _pad_for_kernel(x, kernel), np.array(list(np.ndindex(kernel.shape[:2])))

    def compute_tap_gradient(offset: jax.Array) -> jax.Array:
        shifted = jax.lax.dynamic_slice(padded, (0, *offset, 0), x.shape)
        return materialise_array(shifted * d_output).sum(axis=(0, 1, 2))

    d_kernel = jax.lax.map(compute_tap_gradient, offsets).reshape(kernel.shape)
    return apply_depthwise_convolution(d_output, kernel[::-1, ::-1]), d_kernel


apply_depthwise_convolution.defvjp(
    lambda x, kernel: (apply_depthwise_convolution(x, kernel), (x, kernel)),
    _compute_depthwise_backward,
)


def _pad_for_kernel(x: Any, kernel: Any) -> jax.Array:
    edges = (len(kernel) // 2,) * 2
    return materialise_array(jnp.pad(x, ((0, 0), edges, edges, (0, 0))))


def apply_max_pool(x: FeatureMaps, window_size: int, stride: int, padding: int = 0) -> FeatureMaps:
    """Return the maximum of each square window of the NHWC images `x`."""
    edges = ((padding, padding),) * 2

    def pool_with_gather(x: Any) -> jax.Array:
        output_size = _compute_output_size(x, window_size, stride, edges)
        pixels, indices = _index_windows(x, window_size, stride, edges, output_size, -np.inf)
        maxima = _gather_pixels(pixels, indices.T).max(axis=0)
        return materialise_array(maxima).reshape(len(x), *output_size, -1)

    return _select_by_mode(
        pool_with_gather, lambda x: standard.apply_max_pool(x, window_size, stride, padding)
    )(x)


def apply_residual_relu(x: Float[Any, "*shape"], dtype: DTypeLike) -> Float[jax.Array, "*shape"]:
    """Apply the ReLU that ends a residual block. Training stores its output in `dtype`.

    Otherwise XLA's CPU compiler recomputes the output from the preceding blocks at every use.
    """

    def compute_forward(x: Any) -> tuple[jax.Array, jax.Array]:
        output = materialise_array(jax.nn.relu(x).astype(dtype))
        return output.astype(jnp.float32), output

    relu = jax.custom_vjp(lambda x: jax.nn.relu(x))
    relu.defvjp(
        compute_forward,
        lambda output, d_output: (materialise_array(jnp.where(output > 0, d_output, 0)),),
    )
    return relu(x)


def _select_by_mode(
    training_function: Callable[..., jax.Array], inference_function: Callable[..., jax.Array]
) -> Callable[..., jax.Array]:
    """Combine two equivalent functions, so that `training_function` runs only under a gradient."""
    combined = jax.custom_vjp(lambda *arrays: inference_function(*arrays))
    combined.defvjp(
        lambda *arrays: jax.vjp(training_function, *arrays), lambda vjp, d_output: vjp(d_output)
    )
    return combined


@partial(jax.jit, static_argnums=(2, 3, 4))  # so that layers of the same shape are traced only once
def _convolve_with_matmul(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Padding, dtype: DTypeLike
) -> jax.Array:
    """Convolve by Winograd's method where it is faster, and otherwise by im2col."""
    kernel_size, output_size = len(kernel), _compute_output_size(x, len(kernel), stride, padding)
    # Winograd's method needs float32. It is still faster than bfloat16 unless the output is small.
    size_threshold = (1 if dtype == jnp.float32 else 2) * WINOGRAD_TILE_SIZE
    if kernel_size in (3, 5) and stride == 1 and output_size.min() > size_threshold:
        return _convolve_with_winograd(x, kernel, padding)
    if x.shape[-1] < MIN_INPUT_CHANNELS:
        x = _gather_window_rows(
            *_index_windows(x, kernel_size, stride, padding, output_size), kernel_size
        )
    elif (kernel_size, stride, padding) != (1, 1, ((0, 0), (0, 0))):
        x = _gather_pixels(*_index_windows(x, kernel_size, stride, padding, output_size))
    kernel = kernel.reshape(-1, kernel.shape[-1])
    output = _multiply_materialised(x.reshape(-1, len(kernel)), kernel, dtype)
    return output.reshape(-1, *output_size, kernel.shape[-1])


def _convolve_with_winograd(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    """Apply F(4x4, 3x3) or F(4x4, 5x5) of Lavin and Gray (2016): 4 or 6.25 times fewer products."""
    (kernel_size, _, input_channels, output_channels), tile_size = kernel.shape, WINOGRAD_TILE_SIZE
    output_size = _compute_output_size(x, kernel_size, 1, padding)
    window_size, tile_counts = tile_size + kernel_size - 1, -(-output_size // tile_size)

    def make_vandermonde(column_count: int) -> np.ndarray:
        finite_rows = np.vander(WINOGRAD_POINTS[: window_size - 1], column_count, increasing=True)
        return np.vstack([finite_rows, np.eye(column_count)[-1]])  # the last point is infinity

    def transform_tiles(matrix: np.ndarray, tiles: jax.Array) -> jax.Array:
        matrix = np.kron(matrix, matrix).astype(np.float32)  # along both spatial axes
        return _multiply_materialised(matrix, tiles.reshape(matrix.shape[1], -1), jnp.float32)

    pixels, indices = _index_windows(x, window_size, tile_size, padding, tile_counts)
    x = transform_tiles(
        np.linalg.inv(make_vandermonde(window_size)).T, _gather_pixels(pixels, indices.T)
    )
    kernel = transform_tiles(make_vandermonde(kernel_size), kernel)
    x = _multiply_materialised(
        x.reshape(window_size**2, -1, input_channels),
        kernel.reshape(-1, input_channels, output_channels),
        jnp.float32,
    )
    x = transform_tiles(make_vandermonde(tile_size).T, x)
    x = x.reshape(tile_size, tile_size, -1, *tile_counts, output_channels).transpose(
        2, 3, 0, 4, 1, 5
    )
    x = materialise_array(x).reshape(-1, *tile_counts * tile_size, output_channels)
    return x[:, : output_size[0], : output_size[1]]


def _compute_output_size(
    x: Any, window_size: int, stride: int, padding: Padding
) -> Int[np.ndarray, "2"]:
    """Return the number of windows along the height and the width of `x`."""
    return np.maximum((x.shape[1:3] + np.sum(padding, axis=1) - window_size) // stride + 1, 0)


def _index_windows(
    x: Any,
    window_size: int,
    stride: int,
    padding: Padding,
    output_size: Int[np.ndarray, "2"],
    fill_value: float = 0.0,
) -> tuple[Float[jax.Array, "pixels channels"], Int[jax.Array, "windows window_area"]]:
    """Return the padded pixels of all images, and the indices of the pixels in each window."""
    padded_size, leading = (output_size - 1) * stride + window_size, np.array(padding)[:, 0]
    edges = zip(leading, padded_size - leading - x.shape[1:3], (0, 0), strict=True)
    x = jax.lax.pad(
        materialise_array(x), np.array(fill_value, x.dtype), [(0, 0, 0), *edges, (0, 0, 0)]
    )
    image, row, column, i, j = jnp.ogrid[
        : len(x), : output_size[0], : output_size[1], :window_size, :window_size
    ]
    indices = (image * padded_size[0] + row * stride + i) * padded_size[1] + column * stride + j
    return materialise_array(x).reshape(-1, x.shape[-1]), indices.reshape(-1, window_size**2)


def _gather_pixels(pixels: jax.Array, indices: jax.Array) -> jax.Array:
    selection = pixels.at[materialise_array(indices)]
    return materialise_array(selection.get(mode="promise_in_bounds", wrap_negative_indices=False))


def _gather_window_rows(pixels: jax.Array, indices: jax.Array, window_size: int) -> jax.Array:
    """Gather as `_gather_pixels` does, but a window row at a time: faster for few channels."""
    channels, dimensions = pixels.shape[-1], jax.lax.GatherDimensionNumbers((1,), (), (0,))
    starts = materialise_array(channels * indices[:, ::window_size].reshape(-1, 1))
    return materialise_array(
        jax.lax.gather(pixels.ravel(), starts, dimensions, (window_size * channels,), mode="clip")
    )


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _multiply_materialised(a: Any, b: Any, dtype: DTypeLike) -> jax.Array:
    """Return `a @ b` with no fused operations, the only form that XLA's fast CPU kernel accepts."""
    a, b = materialise_array(a.astype(dtype)), materialise_array(b.astype(dtype))
    return materialise_array(jnp.matmul(a, b, preferred_element_type=jnp.float32))


def _compute_matmul_backward(
    dtype: DTypeLike, residuals: Any, d_output: Any
) -> tuple[jax.Array, jax.Array]:
    a, b, d_output = (materialise_array(x.astype(dtype)) for x in (*residuals, d_output))
    if a.shape[-1] > d_output.shape[-1]:  # transpose the smaller operand
        d_b = materialise_transpose(
            _multiply_materialised(materialise_transpose(d_output), a, dtype)
        )
    else:
        d_b = _multiply_materialised(materialise_transpose(a), d_output, dtype)
    d_a = jnp.einsum("...mn,...kn->...mk", d_output, b, preferred_element_type=jnp.float32)
    return materialise_array(d_a), d_b


_multiply_materialised.defvjp(
    lambda a, b, dtype: (_multiply_materialised(a, b, dtype), (a, b)), _compute_matmul_backward
)
