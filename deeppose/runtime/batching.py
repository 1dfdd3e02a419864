"""Batched inference over images, with one batch shape so that one compilation serves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from deeppose.data.images.pyramids import MAX_PYRAMID_PIXELS, ImageSource, load_pyramids
from deeppose.errors import ArgumentError
from deeppose.runtime.devices import Devices
from deeppose.utils.prefetch import prefetch_map
from deeppose.utils.progress import make_progress_bar

CPU_BATCH_SIZE, ACCELERATOR_BATCH_SIZE = 8, 64  # instances per device
SMALL_NETWORK_BATCH_SIZE = 32  # on a CPU; at 8, reading the weights takes a tenth of the time
# Up to this many instances per device run at batch size 1, which needs no padding and no second
# compilation.
MAX_UNBATCHED_CPU_COUNT, MAX_UNBATCHED_ACCELERATOR_COUNT = 32, 4
MAX_BUFFER_LENGTH = 2**31 - 1  # pixel indices are int32

Outputs = TypeVar("Outputs")


@dataclass(frozen=True, eq=False)
class BatchedResult(Generic[Outputs]):
    """The result of `run_batched`, with one row for each image."""

    outputs: Outputs
    boxes: Float[np.ndarray, "images 4"]  # the initial boxes in pixels, with no NaN


def run_batched(
    function: Callable[..., Outputs],
    images: Sequence[ImageSource],
    boxes: Float[np.ndarray, "images 4"],
    *extra_inputs: Any,
    devices: Devices | None = None,
    cpu_batch_size: int = CPU_BATCH_SIZE,
) -> BatchedResult[Outputs]:
    """Call `function(pyramids, initial_boxes, *extra_inputs)` in batches, and join the results.

    Each of `extra_inputs` is a pytree with one row for each image. If `devices` spans several
    processes, each process decodes a slice of `images` and receives the results for all of them.
    """
    if not images:
        raise ArgumentError("no images were given; provide at least one")
    devices = devices or Devices.from_local_process()
    local_slice = devices.get_process_slice(len(images))
    row_count = local_slice.stop - local_slice.start
    is_cpu = jax.default_backend() == "cpu"
    max_unbatched_count = MAX_UNBATCHED_CPU_COUNT if is_cpu else MAX_UNBATCHED_ACCELERATOR_COUNT
    batch_size = devices.local_count
    if row_count > devices.local_count * max_unbatched_count:
        batch_size *= cpu_batch_size if is_cpu else ACCELERATOR_BATCH_SIZE
    buffer_length = min(batch_size * MAX_PYRAMID_PIXELS, MAX_BUFFER_LENGTH)

    def load_inputs(start: int) -> tuple[Any, ...]:
        # The final batch is padded with copies of the last image.
        rows = np.minimum(start + np.arange(batch_size), len(images) - 1)
        sources = [images[row] for row in rows]
        pyramids, initial_boxes = load_pyramids(sources, boxes[rows], buffer_length * is_cpu)
        extras = jax.tree.map(lambda array: array[rows].astype(np.float32), extra_inputs)
        return pyramids, initial_boxes, extras

    def apply_function(inputs: tuple[Any, ...]) -> tuple[Outputs, np.ndarray]:
        pyramids, initial_boxes, extras = inputs
        if padding := buffer_length - len(pyramids.pixels):  # on the device, to avoid its transfer
            pyramids = pyramids.replace(pixels=jnp.pad(pyramids.pixels, (0, padding)))
        return function(pyramids, initial_boxes, *extras), initial_boxes

    batches = prefetch_map(load_inputs, range(local_slice.start, local_slice.stop, batch_size))
    results: list[tuple[Outputs, np.ndarray]] = []
    with make_progress_bar("predicting", row_count, unit="image", leave=False) as progress_bar:
        # Two concurrent calls use the cores better than one.
        for result in prefetch_map(apply_function, batches, max_workers=2):
            progress_bar.update(min(batch_size, row_count - batch_size * len(results)))
            results.append(result)
    local_results = jax.tree.map(lambda *arrays: np.concatenate(arrays)[:row_count], *results)
    all_results = devices.gather_rows(local_results)
    return BatchedResult(*jax.tree.map(lambda array: array[: len(images)], all_results))
