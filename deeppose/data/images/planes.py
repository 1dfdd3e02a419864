"""The compact form in which training stores and transfers images: planes of Y, Cb and Cr.

A region is a sequence of *segments* of 16 bytes, each of which covers 16 pixels of one row. The
luma plane comes first, and then the chroma as (Cb, Cr) pairs:

- At level 0 it has half the resolution on each axis (4:2:0, as in most JPEG files).
- At a higher level, which is the region halved that many times, it has the luma's resolution. One
  plane holds the even columns and another holds the odd columns.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from deeppose.data.images.files import (
    ImageSize,
    get_file_version,
    read_downscaled_image,
    scan_image_file,
)
from deeppose.errors import MediaError

Plane = UInt8[np.ndarray, "_height _width"]

SEGMENT_LENGTH = 16
ALIGNMENT = np.array([SEGMENT_LENGTH, 2])  # of a region's corners in pixels, along x and y
GREY = 128  # in every channel, of YCbCr and of RGB alike; it pads a region beyond its image
# JFIF's conversion as a matrix for Pillow, which rounds the results; its "YCbCr" mode truncates.
RGB_TO_YCBCR = (
    *(0.299, 0.587, 0.114, 0),
    *(-0.168736, -0.331264, 0.5, GREY),
    *(0.5, -0.418688, -0.081312, GREY),
)
# By FFmpeg's pixel format, the function that returns a chroma plane at 4:2:0 in a new array.
CHROMA_CONVERTERS: dict[str, Callable[[Plane], Plane]] = {
    "yuvj420p": np.copy,
    "yuvj422p": lambda plane: _halve_plane(plane.repeat(2, axis=1)),
    "yuvj444p": lambda plane: _halve_plane(plane),
}


class ImageRegion(NamedTuple):
    """A rectangle of an image file, and the resolution at which to read it."""

    path: Path
    image_size: ImageSize  # as the file was validated
    scale: int  # image pixels per pixel of level 0: a power of two
    edges: tuple[int, int, int, int]  # left, top, right, bottom at level 0; multiples of ALIGNMENT
    level: int = 0


class ImagePlanes(NamedTuple):
    """A decoded image. The chroma has half the resolution, rounded up."""

    luma: Plane
    cb: Plane
    cr: Plane


def decode_planes(path: Path, image_size: ImageSize, scale: int) -> ImagePlanes:
    """Return the image at `path`, which must still have `image_size`, downscaled by `scale`."""
    if scale == 1 and (planes := _decode_stored_planes(path, image_size)):
        return planes
    image, actual_size = read_downscaled_image(path, lambda _: scale, allow_ycbcr=True)
    if actual_size != image_size:
        raise MediaError(f"{path} changed during training; restore it")
    if image.mode == "RGB":
        image = image.convert("RGB", RGB_TO_YCBCR)
    return ImagePlanes(*map(np.asarray, (image.getchannel(0), *image.reduce(2).split()[1:])))


def read_planes(
    region: ImageRegion, decode: Callable[[Path, ImageSize, int], ImagePlanes] = decode_planes
) -> UInt8[np.ndarray, " bytes"]:
    """Return the planes of `region`, which are `count_segments` segments long.

    `decode` may be a cached version of `decode_planes`.
    """
    luma, *chroma = decode(region.path, region.image_size, region.scale)
    (left, top, right, bottom), level = region.edges, region.level
    width, height = compute_level_size((right - left, bottom - top), level)
    width *= SEGMENT_LENGTH
    chroma_size = (width, height) if level else (width // 2, height // 2)
    chroma_window = np.s_[top // 2 : bottom // 2, left // 2 : right // 2]
    cb, cr = (_pad_and_halve(plane[chroma_window], chroma_size, level - 1) for plane in chroma)
    pairs = cr.astype(np.uint16) << 8 | cb  # several times faster than interleaving bytes
    if level:
        pairs = np.stack([pairs[:, 0::2], pairs[:, 1::2]])
    luma = _pad_and_halve(luma[top:bottom, left:right], (width, height), level)
    return np.concatenate([luma, pairs.view(np.uint8)], axis=None)


def compute_level_size(size: Any, level: Any) -> tuple[Any, Any]:
    """Return the segments per row and the rows, at `level`, of a region of `size` pixels."""
    width, height = size
    return -(-(width // SEGMENT_LENGTH) >> level), -(-height >> level)


def count_segments(size: Any, level: Any = 0) -> Any:
    """Return the length of a region's planes. The arguments are integers or arrays."""
    segments_per_row, row_count = compute_level_size(size, level)
    return 3 * segments_per_row * row_count // np.where(level, 1, 2)


def _decode_stored_planes(path: Path, image_size: ImageSize) -> ImagePlanes | None:
    """Return the planes that an intact, upright, baseline JPEG stores, or None for any other file.

    FFmpeg returns them as they are. Pillow would upsample the chroma and interleave the channels,
    and undoing that costs as much as decoding.
    """
    import av

    with suppress(OSError, av.FFmpegError):  # Pillow then decodes the file, or reports the cause
        scan = scan_image_file(path, *get_file_version(path))
        if not scan.is_upright_ycbcr or scan.jpeg_size != image_size:
            return None
        decoder = av.CodecContext.create("mjpeg", "r")  # a reused one keeps an earlier file's state
        decoder.options = {"err_detect": "explode"}  # otherwise it skips the rest of a corrupt scan
        for frame in decoder.decode(av.Packet(path.read_bytes())):
            if convert_chroma := CHROMA_CONVERTERS.get(frame.format.name):
                luma, *chroma = map(_view_plane, frame.planes)
                # A view, unlike a copy, would keep the whole frame in memory.
                return ImagePlanes(luma.copy(), *map(convert_chroma, chroma))
    return None


def _view_plane(plane: Any) -> Plane:
    """Return the pixels of a PyAV `plane`, without the padding of its rows."""
    return np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1))


def _pad_and_halve(plane: Plane, size: ImageSize, halving_count: int) -> Plane:
    """Pad `plane` with GREY so that it has `size` after being halved `halving_count` times."""
    shift = max(halving_count, 0)
    padded = np.full((size[1] << shift, size[0] << shift), GREY, np.uint8)
    padded[: plane.shape[0], : plane.shape[1]] = plane
    for _ in range(halving_count):  # each halving rounds, exactly as it does on the device
        padded = _halve_plane(padded)
    return padded


def _halve_plane(plane: Plane) -> Plane:
    """Return the rounded mean of each 2x2 block. An odd last row or column is repeated."""
    if plane.shape[0] % 2 or plane.shape[1] % 2:
        plane = np.pad(plane, [(0, length % 2) for length in plane.shape], "edge")
    # Each word holds the sums of two columns. This is several times faster than Pillow's `reduce`.
    words = np.add(plane[0::2], plane[1::2], dtype=np.uint16).view(np.uint32)
    return ((words + (words >> 16) + 2) >> 2).astype(np.uint8)
