"""The device side of the image cache: a sharded store of planes, and the pyramids built from it.

The store is an array of *pages*. Each local device holds `SHARD_SEGMENTS` segments of every page,
so the shards are equal whatever the images' sizes. An address is a page and an offset from it, so
32-bit indices do not limit the store's size.

All the arithmetic is on integers, and so a patch's pyramid is the same on every device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, UInt8, UInt32

from deeppose.data.images.planes import ALIGNMENT, GREY, SEGMENT_LENGTH, compute_level_size
from deeppose.data.images.pyramids import LEVEL_COUNT
from deeppose.errors import TrainingError
from deeppose.training.image_regions import Patches

AXIS_NAME = "devices"
LEVELS = np.arange(LEVEL_COUNT)[:, None]
SHARD_SEGMENTS = 16
WORDS_PER_SEGMENT = SEGMENT_LENGTH // 4
TRANSFER_PAGE_COUNTS = 2**14, 2**10  # only these sizes are transferred, so only they are compiled
MAX_BUFFER_PIXELS = 2**31 - 2**26  # a crop's indices into the pyramids are int32
# Segments per iteration of a compiled loop: few enough for a CPU's cache, or enough to fill a GPU.
CPU_CHUNK_SEGMENTS, ACCELERATOR_CHUNK_SEGMENTS = 2**11, 2**18
# Until it is converted to RGB, a pixel has 10 bits for each of Y, Cb and Cr, so that one addition
# sums all the channels of four pixels. This value has a 1 in each channel.
CHANNEL_ONES = 1 | 1 << 10 | 1 << 20


class StoredRegions(NamedTuple):
    """The region in the store that contains each patch: either its whole copy, or just itself."""

    pages: Int[np.ndarray, " patches"]
    low: Int[np.ndarray, "2 patches"]
    size: Int[np.ndarray, "2 patches"]
    levels: Int[np.ndarray, " patches"]


class _Addresses(NamedTuple):
    """Where each patch's planes are in the store. Offsets count segments from its page's start."""

    page: Int[Any, " patches"]
    luma_offset: Int[Any, " patches"]
    even_chroma_offset: Int[Any, " patches"]
    odd_chroma_offset: Int[Any, " patches"]
    stride: Int[Any, " patches"]  # segments from one row to the next
    chroma_shift: Int[Any, " patches"]  # 1 if two rows share their chroma, and otherwise 0


class _Layout(NamedTuple):
    """Where each level of each patch is in the pixel buffer, in segments of 16 pixels."""

    offsets: Int[Any, "levels patches"]
    ends: Int[Any, "levels patches"]
    widths: Int[Any, "levels patches"]
    heights: Int[Any, "levels patches"]


class ImageStore:
    """Planes on the local devices, and one buffer of pyramids that each of the devices can crop.

    Both arrays grow if they must, at the cost of compiling again whatever reads them.
    """

    def __init__(
        self, device_count: int, page_count: int, pixel_count: int, max_patch_count: int
    ) -> None:
        self._mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:device_count]), (AXIS_NAME,))
        self._page_sharding = self._make_sharding(jax.P(None, AXIS_NAME))
        page_shape = SHARD_SEGMENTS * device_count, WORDS_PER_SEGMENT
        self.pages = jnp.zeros((page_count, *page_shape), np.uint32, device=self._page_sharding)
        self.pixels, self._max_patch_count = self._allocate_pixels(pixel_count), max_patch_count
        self._kept_segments = 0
        is_cpu = jax.default_backend() == "cpu"
        chunk_length = CPU_CHUNK_SEGMENTS if is_cpu else ACCELERATOR_CHUNK_SEGMENTS
        self._chunk_length = min(chunk_length, pixel_count // SEGMENT_LENGTH // 8)

    def write_pages(self, first_page: int, content: UInt8[np.ndarray, " bytes"]) -> None:
        """Transfer `content`, a multiple of the smallest of TRANSFER_PAGE_COUNTS in length."""
        pages = content.view("<u4").reshape(-1, *self.pages.shape[1:])
        if (missing_count := first_page + len(pages) - len(self.pages)) > 0:
            padded = jnp.pad(self.pages, ((0, 2 * missing_count), (0, 0), (0, 0)))
            self.pages = jax.device_put(padded, self._page_sharding)
        for count in TRANSFER_PAGE_COUNTS:
            while len(pages) >= count:
                chunk = jax.device_put(pages[:count], self._page_sharding)
                self.pages = _write_chunk(self.pages, chunk, first_page)
                pages, first_page = pages[count:], first_page + count

    def build_pyramids(
        self, patches: Patches, stored: StoredRegions, keep: bool = False
    ) -> tuple[Int[np.ndarray, "levels patches"], Int[np.ndarray, "levels patches"]]:
        """Write the patches' pyramids to `pixels`. The next call overwrites them, unless `keep`.

        Returns each level's offset and stride, with which it is indexed as if its whole copy were
        there. They are meaningless for the levels that a patch does not have.
        """
        patch_count = len(stored.pages)
        assert patch_count <= self._max_patch_count, "the table would omit the last patches"
        built_levels = LEVELS + stored.levels
        widths, heights = compute_level_size(patches.size, built_levels)
        lengths = widths * heights * (built_levels <= patches.last_levels)
        ends = self._kept_segments + lengths.cumsum().reshape(lengths.shape)
        layout = _Layout(ends - lengths, ends, widths, heights)
        if (length := int(ends[-1, -1] + self._chunk_length) * SEGMENT_LENGTH) > len(self.pixels):
            assert not keep, "a buffer that keeps pyramids must be allocated at its full length"
            self.pixels = self._allocate_pixels(length)
        self._kept_segments = int(ends[-1, -1]) if keep else 0

        indices = np.maximum(LEVELS - stored.levels, 0) * patch_count + np.arange(patch_count)
        offsets, strides = layout.offsets.take(indices), widths.take(indices) * SEGMENT_LENGTH
        first_used_segment = offsets[patches.first_levels, np.arange(patch_count)].min()
        table = np.vstack([*_compute_addresses(patches, stored), *layout], dtype=np.int32)
        # Repeating the last patch changes nothing, and lets blocks of any length share a program.
        table = table.take(np.arange(self._max_patch_count), axis=1, mode="clip")
        self.pixels = _build_pyramids(
            self.pixels, self.pages, table, int(first_used_segment), self._mesh, self._chunk_length
        )
        x, y = patches.low[:, None] >> LEVELS
        return offsets * SEGMENT_LENGTH - y * strides - x, strides

    def _allocate_pixels(self, pixel_count: int) -> UInt32[jax.Array, " pixels"]:
        if pixel_count > MAX_BUFFER_PIXELS:
            raise TrainingError(
                f"a batch's images have {pixel_count:,} pixels, above the limit of "
                f"{MAX_BUFFER_PIXELS:,}; reduce batch"
            )
        return jnp.zeros(round_up_size(pixel_count), np.uint32, device=self._make_sharding(jax.P()))

    def _make_sharding(self, spec: jax.P) -> jax.NamedSharding | None:
        """Return None for one device, on which `jit` runs the training step.

        The first step would pass a sharding on to the state, and the second would compile again.
        """
        return jax.NamedSharding(self._mesh, spec) if self._mesh.size > 1 else None


def round_up_size(size: float) -> int:
    """Round up to a power of two, or to a multiple of 2**26, so that few sizes are compiled."""
    multiple = min(1 << max(int(size) - 1, 0).bit_length(), 2**26)
    return -(-int(size) // multiple) * multiple


def count_buffer_pixels(size: Int[np.ndarray, "2 copies"]) -> Int[np.ndarray, " copies"]:
    """Return how much of the pixel buffer the whole pyramid of each copy takes."""
    widths, heights = compute_level_size(size, LEVELS)
    return (widths * heights).sum(axis=0) * SEGMENT_LENGTH


def _compute_addresses(patches: Patches, stored: StoredRegions) -> _Addresses:
    stride, row_count = compute_level_size(stored.size, stored.levels)
    x, chroma_y = (patches.low - stored.low) // ALIGNMENT[:, None]  # 0 unless the level is 0
    even_chroma_offset = (row_count + chroma_y) * stride + x
    return _Addresses(
        page=stored.pages,
        luma_offset=2 * chroma_y * stride + x,
        even_chroma_offset=even_chroma_offset,
        odd_chroma_offset=even_chroma_offset + (stored.levels > 0) * row_count * stride,
        stride=stride,
        chroma_shift=stored.levels == 0,
    )


@partial(jax.jit, donate_argnums=0)
def _write_chunk(pages: jax.Array, chunk: jax.Array, first_page: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(pages, chunk, first_page, axis=0)


@partial(jax.jit, donate_argnums=0, static_argnums=(4, 5))
def _build_pyramids(
    pixels: UInt32[jax.Array, " pixels"],
    pages: UInt32[jax.Array, "pages segments words"],
    table: Int[Any, "fields patches"],
    first_used_segment: Int[Any, ""],
    mesh: jax.sharding.Mesh,
    chunk_length: int,
) -> UInt32[jax.Array, " pixels"]:
    """Overwrite `pixels` with the pyramids that `table` describes: addresses, then a layout."""
    fill_buffer: Callable = partial(_fill_buffer, chunk_length=chunk_length, shard_count=mesh.size)
    if mesh.size > 1:
        in_specs = jax.P(), jax.P(None, AXIS_NAME), jax.P(), jax.P()
        fill_buffer = jax.shard_map(fill_buffer, mesh=mesh, in_specs=in_specs, out_specs=jax.P())
    return fill_buffer(pixels, pages, table, first_used_segment)


def _fill_buffer(
    pixels: jax.Array,
    shard: jax.Array,
    table: jax.Array,
    first_used_segment: jax.Array,
    chunk_length: int,
    shard_count: int,
) -> jax.Array:
    """Read level 0 of every patch, halve it level by level, and convert the result to RGB."""
    field_count = len(_Addresses._fields)
    layout = _Layout(*table[field_count:].reshape(len(_Layout._fields), LEVEL_COUNT, -1))

    def fill_range(buffer: jax.Array, start: Any, end: Any, compute_chunk: Callable) -> jax.Array:
        # The trip count is dynamic, so the cost follows the patches' area, not the buffer's length.
        # The last chunk overruns into segments that are written later or never read.
        def fill_chunk(index: jax.Array, buffer: jax.Array) -> jax.Array:
            offset = start + index * chunk_length
            return jax.lax.dynamic_update_slice(buffer, compute_chunk(buffer, offset), (offset, 0))

        return jax.lax.fori_loop(0, -((start - end) // chunk_length), fill_chunk, buffer)

    def locate_segments(level: Any, offset: jax.Array, fields: Any) -> tuple[jax.Array, ...]:
        """Return the column, the row and the patch's `fields` for each segment of a chunk."""
        # A segment's patch is the number of patches that end before it.
        boundaries = jnp.maximum(layout.ends[level] - offset, 0)
        patches = jnp.zeros(chunk_length, int).at[boundaries].add(1, mode="drop").cumsum()
        fields = jnp.stack([layout.offsets[level], layout.widths[level], *fields], axis=1)
        start, width, *values = jax.lax.optimization_barrier(fields.at[patches].get(mode="clip")).T
        y, x = jnp.divmod(offset + jnp.arange(chunk_length) - start, width)
        return x, y, *values

    def read_chunk(_: jax.Array, offset: jax.Array) -> jax.Array:
        x, y, *addresses = locate_segments(0, offset, table[:field_count])
        return _read_segments(shard, shard_count, _Addresses(*addresses), x, y)

    def fill_level(level: jax.Array, buffer: jax.Array) -> jax.Array:
        def halve_chunk(buffer: jax.Array, offset: jax.Array) -> jax.Array:
            x, y, *source = locate_segments(level, offset, [field[level - 1] for field in layout])
            return _halve_segments(buffer, _Layout(*source), x, y)

        return fill_range(buffer, layout.offsets[level, 0], layout.ends[level, -1], halve_chunk)

    def convert_chunk(buffer: jax.Array, offset: jax.Array) -> jax.Array:
        return _convert_to_rgb(jax.lax.dynamic_slice_in_dim(buffer, offset, chunk_length))

    buffer = pixels.reshape(-1, SEGMENT_LENGTH)  # before the first offset are the kept pyramids
    buffer = fill_range(buffer, layout.offsets[0, 0], layout.ends[0, -1], read_chunk)
    buffer = jax.lax.fori_loop(1, LEVEL_COUNT, fill_level, buffer)
    return fill_range(buffer, first_used_segment, layout.ends[-1, -1], convert_chunk).ravel()


def _read_segments(
    shard: jax.Array, shard_count: int, addresses: _Addresses, x: jax.Array, y: jax.Array
) -> UInt32[jax.Array, "segments 16"]:
    """Return the pixels of segment `x` of row `y`. Each device contributes what its shard holds."""
    chroma_offset = (y >> addresses.chroma_shift) * addresses.stride
    offsets = x + jnp.stack(
        [
            addresses.luma_offset + y * addresses.stride,
            addresses.even_chroma_offset + chroma_offset,
            addresses.odd_chroma_offset + chroma_offset,
        ]
    )
    pages, owners = jnp.divmod(offsets // SHARD_SEGMENTS, shard_count)
    indices = addresses.page + pages, offsets % SHARD_SEGMENTS
    words = shard.at[jax.lax.optimization_barrier(indices)].get(mode="clip")
    if shard_count > 1:
        is_owner = owners == jax.lax.axis_index(AXIS_NAME)
        words = jnp.where(is_owner[..., None], jax.lax.optimization_barrier(words), 0)
        words = jax.lax.psum(words, AXIS_NAME)
    luma, even, odd = jax.lax.optimization_barrier(words).reshape(3, -1)
    pairs = even, odd, even >> 16, odd >> 16  # of the four pixels in a word of luma
    pixels = [
        (luma >> 8 * index & 255) | (pair & 255) << 10 | (pair >> 8 & 255) << 20
        for index, pair in enumerate(pairs)
    ]
    return jnp.stack(pixels, axis=-1).reshape(-1, SEGMENT_LENGTH)


def _halve_segments(
    buffer: jax.Array, source: _Layout, x: jax.Array, y: jax.Array
) -> UInt32[jax.Array, "segments 16"]:
    """Return segment `x` of row `y` of a level: the mean of 2x2 pixels of the `source` level."""
    columns, rows = 2 * x[:, None] + np.arange(2), 2 * y[:, None] + np.arange(2)[:, None, None]
    offsets, _, widths, heights = (field[:, None] for field in source)
    indices = jax.lax.optimization_barrier(offsets + rows * widths + columns)
    segments = buffer.at[indices].get(mode="clip")
    is_inside = (columns < widths) & (rows < heights)
    upper, lower = jnp.where(is_inside[..., None], segments, GREY * CHANNEL_ONES)
    pairs = jax.lax.optimization_barrier(upper + lower).reshape(-1, 2)
    means = (pairs[:, 0] + pairs[:, 1] + 2 * CHANNEL_ONES) >> 2 & 255 * CHANNEL_ONES
    return means.reshape(-1, SEGMENT_LENGTH)


def _convert_to_rgb(pixels: UInt32[jax.Array, "*shape"]) -> UInt32[jax.Array, "*shape"]:
    """Convert packed YCbCr to packed RGBX by JFIF's equations, with 16 fractional bits."""
    signed = pixels.astype(np.int32)
    luma, cb, cr = signed & 255, (signed >> 10 & 255) - GREY, (signed >> 20) - GREY
    red, green, blue = (
        (luma + ((round(cb_gain * 2**16) * cb + round(cr_gain * 2**16) * cr + 2**15) >> 16)).clip(
            0, 255
        )
        for cb_gain, cr_gain in ((0, 1.402), (-0.344136, -0.714136), (1.772, 0))
    )
    return (red | green << 8 | blue << 16).astype(np.uint32)
