"""Processing a batch a few instances at a time, to bound its memory use."""

from collections.abc import Callable
from typing import Any

import jax

from deeppose.crops import ImagePyramids  # which registers it as a pytree

# A batch is split if it has more crops than 16 instances of 18 joints. Its microbatches are smaller
# than that, because the cost of attention between a large skeleton's crops grows quadratically.
MAX_CROPS_PER_BATCH = 288
MAX_CROPS_PER_MICROBATCH = 144
ACCELERATOR_MULTIPLIER = 16  # for both limits, on a GPU or TPU


def choose_microbatch_size(batch_size: int, crops_per_instance: int) -> int:
    """Return the number of instances to process at a time, which is a divisor of `batch_size`."""
    multiplier = 1 if jax.default_backend() == "cpu" else ACCELERATOR_MULTIPLIER
    if batch_size * crops_per_instance <= multiplier * MAX_CROPS_PER_BATCH:
        return batch_size
    max_size = max(multiplier * MAX_CROPS_PER_MICROBATCH // crops_per_instance, 1)
    return max(size for size in range(1, max_size + 1) if batch_size % size == 0)


def split_into_microbatches(batch: Any, microbatch_size: int) -> Any:
    """Reshape each array of the pytree `batch` to (microbatches, microbatch_size, ...)."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, microbatch_size, *leaf.shape[1:]), batch)


def map_microbatches(
    function: Callable[..., Any], microbatch_size: int, images: ImagePyramids, *batch: Any
) -> Any:
    """Return `function(images, *batch)`, computed for `microbatch_size` instances at a time."""
    if microbatch_size == len(images.levels):
        return function(images, *batch)
    pixels, rows = detach_pixels((images, *batch))
    results = jax.lax.map(
        lambda microbatch: function(*attach_pixels(pixels, microbatch)),
        split_into_microbatches(rows, microbatch_size),
    )
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), results)


def detach_pixels(batch: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Return the pixel buffer that the instances share, if any, and `batch` without it.

    Every remaining array has one row per instance, and so can be split along axis 0.
    """
    pixels = next((item.pixels for item in batch if isinstance(item, ImagePyramids)), None)
    return pixels, attach_pixels(None, batch)


def attach_pixels(pixels: Any, batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return `batch` with `pixels` as the buffer of its `ImagePyramids`."""
    return tuple(
        item.replace(pixels=pixels) if isinstance(item, ImagePyramids) else item for item in batch
    )
