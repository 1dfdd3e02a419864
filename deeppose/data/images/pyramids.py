"""Packing images of any size into batches of a fixed shape.

Each image becomes a pyramid whose levels halve in size, and the pyramids of a batch are
concatenated in one flat buffer. Compiled code can then sample crops at any scale, and is not
recompiled for each image size.
"""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt32
from PIL import Image

from deeppose.data.images.files import ImageSize, read_downscaled_image
from deeppose.geometry import compute_centre_and_size
from deeppose.utils.array_struct import ArrayStruct

LEVEL_COUNT = 7
MAX_PYRAMID_PIXELS = 2**21  # enough for all levels of a 1.5-megapixel window
PADDING_PIXELS = 2  # after the last level: a crop may read them, with zero weight
WINDOW_SCALE = 3  # the window's side length, in units of the initial box's longer side

Box = Float[np.ndarray, "4"]  # x, y, width, height; NaN stands for the full image


@dataclass(frozen=True, eq=False)
class ImagePyramids(ArrayStruct):
    """The pyramids of a batch of image windows.

    Attributes:
        pixels: The pixels of all pyramids, from 0 to 255: (length,) packed RGBX integers, or
            (length, 3) floats where a gradient is needed. It has no batch axis, and is None while
            the buffer is held separately.
        levels: Each level's offset in `pixels`, width and height, and optionally the stride between
            its rows.
        origin: The position of each window's top-left corner in its image.
        scale: The number of image pixels spanned by one pixel of level 0.
    """

    pixels: Any
    levels: Int[Any, "batch levels columns"]
    origin: Float[Any, "batch 2"]
    scale: Float[Any, "batch"]


@dataclass(frozen=True, eq=False)
class InMemoryImage:
    """An upright RGB image that has no file of its own: an array, or a frame of a video."""

    name: str
    image: Image.Image

    def __fspath__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class ImageWindow:
    """The decoded region of an image around an initial box. It can be passed as its source."""

    source: str | Path | InMemoryImage
    image_size: ImageSize  # of the full upright image
    box_key: bytes  # the box as float64 bytes, so that a NaN box equals itself
    pixels: Image.Image
    origin: Int[np.ndarray, "2"]  # in image pixels
    scale: int  # image pixels per window pixel

    def __fspath__(self) -> str:
        return os.fspath(self.source)


class WindowExtent(NamedTuple):
    """A window's top-left and bottom-right corners, in the image downscaled by `scale`."""

    low: Int[np.ndarray, "2"]
    high: Int[np.ndarray, "2"]
    scale: int


ImageSource = str | Path | InMemoryImage | ImageWindow


def load_pyramids(
    sources: Sequence[ImageSource], boxes: Float[np.ndarray, "batch 4"], buffer_length: int = 0
) -> tuple[ImagePyramids, Float[np.ndarray, "batch 4"]]:
    """Return the pyramids of the windows around `boxes`, and the initial boxes in pixels.

    The pixel buffer is padded to `buffer_length`, or to a power of two if that is 0. The padding
    is never written, so on a CPU it uses no memory.
    """
    full_windows: dict[ImageSource, ImageSource] = {  # a repeated file is decoded only once
        source: read_window(source, np.full(4, np.nan))
        for source, count in Counter(sources).items()
        if count > 1 and isinstance(source, str | Path)
    }
    windows = [
        read_window(full_windows.get(source, source), box)
        for source, box in zip(sources, boxes, strict=True)
    ]
    sizes = np.array([window.pixels.size for window in windows])
    pixel_counts = count_pyramid_pixels(*sizes.T)
    pyramids = ImagePyramids(
        pixels=pack_pyramids(windows, buffer_length or 1 << int(pixel_counts.sum()).bit_length()),
        levels=make_level_table(sizes, pixel_counts.cumsum() - pixel_counts),
        origin=np.array([window.origin for window in windows], np.float32),
        scale=np.array([window.scale for window in windows], np.float32),
    )
    initial_boxes = [
        resolve_initial_box(window.image_size, box)
        for window, box in zip(windows, boxes, strict=True)
    ]
    return pyramids, np.array(initial_boxes, np.float32)


def read_window(source: ImageSource, box: Box) -> ImageWindow:
    """Return the window around `box`. The image is decoded unless `source` already covers it."""
    get_extent, box_key = cache(partial(compute_window_extent, box)), box.astype(float).tobytes()
    if isinstance(source, ImageWindow):
        if source.box_key == box_key:
            return source
        extent = get_extent(source.image_size)
        edges = np.r_[extent.low, extent.high] - np.tile(source.origin // extent.scale, 2)
        if (
            extent.scale == source.scale
            and edges.min() >= 0
            and (edges[2:] <= source.pixels.size).all()
        ):
            pixels = source.pixels.crop(edges.tolist())
            return replace(source, box_key=box_key, pixels=pixels, origin=extent.low * extent.scale)
        source = source.source
    image, image_size = read_source(source, lambda size: get_extent(size).scale)
    extent = get_extent(image_size)
    pixels = image.crop((*extent.low.tolist(), *extent.high.tolist()))
    return ImageWindow(source, image_size, box_key, pixels, extent.low * extent.scale, extent.scale)


def read_source(
    source: ImageSource, get_factor: Callable[[ImageSize], int]
) -> tuple[Image.Image, ImageSize]:
    """Return the full image downscaled by `get_factor(full_size)`, and its full size."""
    source = source.source if isinstance(source, ImageWindow) else source
    if isinstance(source, InMemoryImage):
        return source.image.reduce(get_factor(source.image.size)), source.image.size
    return read_downscaled_image(Path(source), get_factor)


def resolve_initial_box(image_size: ImageSize, box: Box) -> Box:
    """Return `box`, or the bounds of the image if `box` is NaN (WHOLE_IMAGE)."""
    return np.array([0, 0, *image_size], float) if np.isnan(box).any() else box


def pack_pyramids(windows: Sequence[ImageWindow], buffer_length: int) -> UInt32[np.ndarray, "n"]:
    """Return a buffer of `buffer_length` pixels that starts with the pyramids of `windows`."""
    buffer, offset = _allocate_aligned_buffer(buffer_length), 0
    for window in windows:
        level = window.pixels
        for level_index in range(LEVEL_COUNT):
            level = level.reduce(2) if level_index else level
            values = np.frombuffer(level.tobytes("raw", "RGBX"), "<u4")
            buffer[offset : offset + len(values)] = values
            offset += len(values)
        offset += PADDING_PIXELS
    return buffer


def make_level_table(
    sizes: Int[np.ndarray, "batch 2"], offsets: Int[np.ndarray, "batch"]
) -> Int[np.ndarray, "batch levels 3"]:
    """Return `ImagePyramids.levels` for windows of `sizes` whose pyramids start at `offsets`."""
    level_sizes = -(-sizes[:, None] >> np.arange(LEVEL_COUNT)[:, None])  # halved, rounding up
    pixel_counts = level_sizes.prod(axis=-1)
    level_offsets = offsets[:, None] + pixel_counts.cumsum(axis=1) - pixel_counts
    return np.dstack([level_offsets, level_sizes]).astype(np.int32)


def compute_window_corners(
    box: Float[Any, "4"], image_size: Int[Any, "2"]
) -> tuple[Int[Any, "2"], Int[Any, "2"]]:
    """Return the top-left and bottom-right corners of the window around an initial `box`."""
    xp, (centre, size) = box.__array_namespace__(), compute_centre_and_size(box)
    radius = WINDOW_SCALE * size.max() / 2
    low = xp.clip(xp.floor(centre - radius), 0, image_size - 1).astype(int)
    return low, xp.clip(xp.ceil(centre + radius), low + 1, image_size).astype(int)


def compute_window_extent(box: Box, image_size: ImageSize) -> WindowExtent:
    """Return the window around `box`, at the finest scale that fits in MAX_PYRAMID_PIXELS."""
    low, high = compute_window_corners(resolve_initial_box(image_size, box), np.array(image_size))
    scale = 1
    while exceeds_pyramid_capacity(low, high, scale):
        scale *= 2
    return WindowExtent(low // scale, -(-high // scale), scale)


def exceeds_pyramid_capacity(low: Int[Any, "2"], high: Int[Any, "2"], scale: int) -> Any:
    """Return True if the window from `low` to `high`, downscaled by `scale`, is too large."""
    return count_pyramid_pixels(*(-(-high // scale) - low // scale)) > MAX_PYRAMID_PIXELS


def count_pyramid_pixels(width: Any, height: Any) -> Any:
    """Return the buffer length of a window's pyramid. The arguments are integers or arrays."""
    return PADDING_PIXELS + sum(
        -(-width >> level) * -(-height >> level) for level in range(LEVEL_COUNT)
    )


def _allocate_aligned_buffer(length: int) -> UInt32[np.ndarray, "length"]:
    """Return an uninitialised array on a 64-byte boundary, which JAX reads without copying."""
    buffer = np.empty(length + 16, np.uint32)
    return buffer[-buffer.ctypes.data % 64 // 4 :][:length]
