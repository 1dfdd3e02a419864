"""Eq. 1 for images, N(x; b): resampling an image through a crop transform, in compiled code.

Training, prediction, reports and calls of a model all crop with `crop_images`.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from deeppose.data.images.pyramids import LEVEL_COUNT, ImagePyramids
from deeppose.geometry import cell_centres
from deeppose.networks.kernels import materialise_array
from deeppose.utils.pytrees import register_pytree

FILL_VALUE = 128  # of each channel outside the image, from 0 to 255
TAP_COUNT = 3  # source pixels per axis that can overlap an output pixel
CHANNEL_SHIFTS = np.array([[0], [8], [16]], np.uint8)  # of red, green and blue in a packed pixel

register_pytree(ImagePyramids)


def crop_images(
    images: ImagePyramids, crop_transforms: Float[Any, "batch crops 2 3"], size: tuple[int, int]
) -> Float[jax.Array, "batch crops height width 3"]:
    """Eq. 1 for images, N(x; b): resample each image through its crop transforms.

    Downsampling does not alias, and what lies outside an image is grey. The crops are
    differentiable with respect to the transforms and to float pixels.

    Args:
        images: The result of `build_pyramids` for B images.
        crop_transforms: (B, n, 2, 3) transforms from `make_crop_transform`: n crops of each image.
        size: The (width, height) of a crop in pixels.

    Returns:
        RGB crops (B, n, height, width, 3), from 0 to 1.

    Example:
        ```python
        transforms = deeppose.make_crop_transform(*deeppose.compute_centre_and_size(boxes[:, None]))
        crops = deeppose.crop_images(deeppose.build_pyramids(images, boxes), transforms, (220, 220))
        ```
    """

    def crop_image(image: ImagePyramids, transforms: jax.Array) -> jax.Array:
        image = image.replace(pixels=images.pixels)  # one buffer holds the pixels of all images
        return jax.vmap(lambda transform: _resample_crop(image, transform, size))(transforms)

    return jax.vmap(crop_image)(images.replace(pixels=None), crop_transforms)


def _resample_crop(
    image: ImagePyramids, crop_transform: Float[jax.Array, "2 3"], size: tuple[int, int]
) -> Float[jax.Array, "height width 3"]:
    """Average `image` over each output pixel's footprint, so that downsampling does not alias.

    It reads the pyramid level at which the footprint is one to two pixels wide, and so overlaps at
    most 3x3 pixels. When upsampling, the footprint stays one pixel wide: bilinear interpolation.
    """
    footprint = jnp.linalg.norm(crop_transform[:, :2] / np.array(size), axis=1) / image.scale
    level = jnp.clip(jnp.floor(jnp.log2(footprint.max())), 0, LEVEL_COUNT - 1)
    level_offset, width, height, *strides = image.levels[level.astype(int)]
    stride = strides[0] if strides else width  # training holds only the cropped part of a level
    level_scale = image.scale * 2**level  # image pixels per pixel of this level
    level_footprint = jnp.clip(footprint / 2**level, 1, 2)  # (x, y)
    grid_x, grid_y = cell_centres(*size).reshape(-1, 2).T

    def compute_axis_taps(axis: int, length: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        # `denormalise_points` for one axis, which XLA vectorises better than both together.
        a, b, centre = crop_transform[axis] / level_scale
        offset = centre - image.origin[axis] / level_scale - level_footprint[axis] / 2
        return _compute_box_filter(a * grid_x + b * grid_y + offset, level_footprint[axis], length)

    (x, x_weights), (y, y_weights) = compute_axis_taps(0, width), compute_axis_taps(1, height)
    # Materialise the indices; otherwise XLA fuses this expression into each gather and repeats it.
    start_indices = materialise_array(level_offset + y * stride + x)
    rows = (
        _sum_taps(_gather_taps(image.pixels, start_indices + row * stride), x_weights)
        for row in range(TAP_COUNT)
    )
    channels = materialise_array((_sum_taps(rows, y_weights) + FILL_VALUE) / 255)
    return channels.T.reshape(*size[::-1], 3)


def _compute_box_filter(
    low: Float[jax.Array, "pixels"], footprint: Float[jax.Array, ""], length: Int[jax.Array, ""]
) -> tuple[Int[jax.Array, "pixels"], list[jax.Array]]:
    """Return the first pixel under each interval `[low, low + footprint]`, and each tap's weight.

    A weight is the fraction of the interval that the tap's pixel covers. Pixels outside
    `[0, length)` have no weight.
    """
    high, first = jnp.minimum(low + footprint, length), jnp.clip(jnp.floor(low), 0, length - 1)
    overlaps = (
        jnp.minimum(first + tap + 1, high) - jnp.maximum(first + tap, low)
        for tap in range(TAP_COUNT)
    )
    return first.astype(int), [jnp.maximum(overlap, 0) * (1 / footprint) for overlap in overlaps]


def _gather_taps(
    pixels: Any, start_indices: Int[jax.Array, "pixels"]
) -> Float[jax.Array, "taps 3 pixels"]:
    """Read `TAP_COUNT` consecutive pixels from each start index, minus `FILL_VALUE`.

    Gathering contiguous slices is much faster than gathering single pixels.
    """
    dimensions = jax.lax.GatherDimensionNumbers((1, 2)[: pixels.ndim], (), (0,))
    taps = jax.lax.gather(
        pixels, start_indices[:, None], dimensions, (TAP_COUNT, *pixels.shape[1:]), mode="clip"
    )
    if pixels.ndim == 2:  # float channels
        return taps.transpose(1, 2, 0) - FILL_VALUE
    return ((taps.T[:, None] >> CHANNEL_SHIFTS) & 255).astype(int).astype(jnp.float32) - FILL_VALUE


def _sum_taps(taps: Iterable[jax.Array], weights: list[jax.Array]) -> Float[jax.Array, "3 pixels"]:
    first, second, third = (tap * weight[None] for tap, weight in zip(taps, weights, strict=True))
    return first + second + third
