"""Building pyramids in compiled code, equal to those that `load_pyramids` builds on the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Num, Real

from deeppose.crops import ImagePyramids  # which registers it as a pytree
from deeppose.data.images.pyramids import (
    LEVEL_COUNT,
    PADDING_PIXELS,
    compute_window_corners,
    exceeds_pyramid_capacity,
)
from deeppose.errors import ArgumentError

MAX_FLOAT_ERROR = 1e-4  # of an 8-bit value that was divided by 255 and multiplied again in float32
MAX_PIXEL_VALUE = 4  # above any perturbed image from 0 to 1, and far below one from 0 to 255


def build_pyramids(
    images: Num[Any, "batch height width 3"], boxes: Real[Any, "batch 4"]
) -> ImagePyramids:
    """Prepare images for `crop_images`, at each of the resolutions that it reads.

    As in `predict`, only a square of three times its box's longer side is kept of each image, at up
    to 1.5 megapixels.

    Args:
        images: RGB images (B, H, W, 3): floats from 0 to 1, which are differentiable, or uint8.
        boxes: (B, 4) boxes as x, y, w, h in pixels. A row of NaN is the full image.

    Returns:
        A pytree of arrays.

    Example:
        ```python
        pyramids = deeppose.build_pyramids(images, boxes)
        ```
    """
    return _build_pyramids(*prepare_inputs(images, boxes))


def prepare_inputs(images: Any, boxes: Any) -> tuple[jax.Array, jax.Array]:
    """Validate a user's `images` and `boxes`, and replace NaN boxes with the full image."""
    images, boxes = (jnp.asarray(x) if isinstance(x, list | tuple) else x for x in (images, boxes))
    if len(shape := np.shape(images)) != 4 or shape[3] != 3 or 0 in shape:
        raise ArgumentError(f"`images` must be RGB with shape (B, H, W, 3), got {shape}")
    if np.shape(boxes) != (len(images), 4):
        raise ArgumentError(
            f"`boxes` must have shape ({len(images)}, 4), an x, y, w, h for each image, "
            f"got {np.shape(boxes)}"
        )
    if images.dtype != np.uint8 and not jnp.issubdtype(images.dtype, jnp.floating):
        raise ArgumentError(f"`images` must be floats from 0 to 1 or uint8, got {images.dtype}")
    if images.dtype != np.uint8 and not isinstance(images, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            if (max_value := float(images.max())) > MAX_PIXEL_VALUE:
                raise ArgumentError(
                    f"float `images` must be from 0 to 1, got {max_value:g}; divide by 255"
                )
    if not isinstance(boxes, jax.core.Tracer) and (np.asarray(boxes)[:, 2:] <= 0).any():
        raise ArgumentError("`boxes` must have positive widths and heights; give x, y, w, h")
    boxes, full_box = jnp.asarray(boxes, np.float32), np.array([0, 0, shape[2], shape[1]])
    return jnp.asarray(images), jnp.where(jnp.isnan(boxes).any(1, keepdims=True), full_box, boxes)


@jax.jit
def _build_pyramids(images: jax.Array, boxes: jax.Array) -> ImagePyramids:
    """Apply `build_pyramid` to each image, and concatenate the pyramids in one buffer."""
    size = jnp.array(images.shape[2:0:-1])
    pyramids = jax.vmap(build_pyramid, (0, None, 0))(images, size, boxes)
    offsets = np.arange(len(images))[:, None, None] * np.array([pyramids.pixels.shape[1], 0, 0, 0])
    pyramids = pyramids.map(lambda array: array.reshape(-1, *array.shape[2:]))
    return pyramids.replace(levels=pyramids.levels + offsets)


def build_pyramid(
    image: Num[Any, "height width 3"], size: Int[Any, "2"], box: Float[Any, "4"]
) -> ImagePyramids:
    """Return the pyramid of the window around the initial `box`, as a batch of one.

    The pixels occupy the top-left corner of `image`, with (width, height) `size`. A uint8 image
    gives packed pixels. A float image, from 0 to 1, gives float pixels that are differentiable.
    """
    low, high = compute_window_corners(box, size)
    # The host halves a large window until it fits. Here, that skips the finest levels.
    max_halvings = 0
    while exceeds_pyramid_capacity(np.zeros(2, int), np.array(image.shape[:2]), 2**max_halvings):
        max_halvings += 1
    halvings = sum(exceeds_pyramid_capacity(low, high, 2**index) for index in range(max_halvings))
    scale = 2**halvings
    low, high = low // scale * scale, jnp.minimum(-(-high // scale) * scale, size)

    level_count = LEVEL_COUNT + max_halvings
    if image.dtype == np.uint8:
        values, table = _build_levels(image.astype(np.float32), low, high, level_count)
        pixels = (values.astype(np.int32) * np.array([1, 2**8, 2**16], np.int32)).sum(axis=1)
    else:
        # The host rounds each level to 8 bits, which has no gradient. Only the image's 8-bit part
        # is treated so; the remainder, which is 0 for a decoded file, is averaged exactly.
        rounded = jnp.round(scaled := 255 * image.astype(np.float32))
        remainder = scaled - rounded
        remainder -= jax.lax.stop_gradient(remainder * (abs(remainder) < MAX_FLOAT_ERROR))
        values, table = _build_levels(jnp.dstack([rounded, remainder]), low, high, level_count)
        pixels = values[:, :3] + values[:, 3:]
    return ImagePyramids(
        pixels=jnp.pad(pixels, [(0, PADDING_PIXELS), (0, 0)][: pixels.ndim]),
        levels=table[None, halvings + np.arange(LEVEL_COUNT)],
        origin=low[None].astype(np.float32),
        scale=jnp.ones(1) * scale,
    )


def _build_levels(
    image: Float[Any, "height width channels"],
    low: Int[Any, "2"],
    high: Int[Any, "2"],
    level_count: int,
) -> tuple[Float[jax.Array, "length channels"], Int[jax.Array, "levels 4"]]:
    """Return the concatenated levels of the window from `low` to `high`, and their table.

    Shapes must be static, so each level has the size for the whole image, with the window in its
    top-left corner and zeros elsewhere. The first three channels are rounded at each level.
    """
    height, width, channel_count = image.shape
    x, y = low[0] + jnp.arange(width), low[1] + jnp.arange(height)[:, None]
    window = image.reshape(-1, channel_count).take(y * width + x, axis=0, mode="clip")
    levels = [jnp.where(((x < high[0]) & (y < high[1]))[..., None], window, 0)]
    sizes = -(-(high - low) // 2 ** np.arange(level_count)[:, None])  # halved, rounding up
    for size in sizes[:-1]:
        level = jnp.pad(levels[-1], [(0, height % 2), (0, width % 2), (0, 0)])
        height, width = -(-height // 2), -(-width // 2)
        sums = level.reshape(height, 2, width, 2, channel_count).sum(axis=(1, 3))
        # At the edge of a window of odd size, a block has only one column or one row.
        x_weights = jnp.where(2 * jnp.arange(width) + 1 < size[0], 0.5, 1)
        y_weights = jnp.where(2 * jnp.arange(height) + 1 < size[1], 0.5, 1)
        means = sums * x_weights[:, None] * y_weights[:, None, None]
        levels.append(jnp.where(np.arange(channel_count) < 3, jnp.floor(means + 0.5), means))
    heights, strides = np.array([level.shape[:2] for level in levels]).T[..., None]
    offsets = (heights * strides).cumsum(axis=0) - heights * strides
    pixels = jnp.concatenate([level.reshape(-1, channel_count) for level in levels])
    return pixels, jnp.concatenate([offsets, sizes, strides], axis=1)
