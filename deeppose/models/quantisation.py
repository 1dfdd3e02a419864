"""Storing matrices as int8, with a symmetric scale for each output channel."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int8

SCALE_SUFFIX = ":scale"  # a quantised array's scales are stored under its key and this suffix
MAX_LEVEL = 127
MIN_QUANTISED_SIZE = 4096  # elements; a smaller array saves too little to be worth its error
# The axis of the output channels, by the last component of a key. Other arrays are not quantised.
_CHANNEL_AXES = {"kernel": -1, "down": 0, "up": -1, "position_embedding": -1}
# The rounding errors of the layer that outputs coordinates would not average out in a later layer.
_EXCLUDED_SUFFIX = "head.output_projection.kernel"


def quantise_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `arrays` with each large matrix replaced by its int8 levels and its scales."""
    stored = dict(arrays)
    for key, array in arrays.items():
        axis = _CHANNEL_AXES.get(key.rpartition(".")[2])
        is_large_matrix = array.ndim > 1 and array.size >= MIN_QUANTISED_SIZE
        if axis is not None and is_large_matrix and not key.endswith(_EXCLUDED_SUFFIX):
            stored[key], stored[key + SCALE_SUFFIX] = _quantise_array(array, axis)
    return stored


def dequantise_arrays(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Invert `quantise_arrays`. Raise `ValueError` if an int8 array has no matching scales."""
    arrays = dict(stored)
    for key, levels in stored.items():
        if levels.dtype == np.int8:
            scales = arrays.pop(key + SCALE_SUFFIX, None)
            if scales is None or scales.ndim != levels.ndim:
                raise ValueError(f"{key} has no valid scales")
            arrays[key] = levels * np.broadcast_to(scales.astype(np.float32), levels.shape)
    return arrays


def _quantise_array(
    array: Float[np.ndarray, "*shape"], channel_axis: int
) -> tuple[Int8[np.ndarray, "*shape"], Float[np.ndarray, "..."]]:
    """Return levels, and scales of the dtype of `array` that broadcast to its shape."""
    other_axes = tuple(np.delete(np.arange(array.ndim), channel_axis))
    scales = np.abs(array).max(axis=other_axes, keepdims=True) / MAX_LEVEL
    scales = np.nextafter(scales, np.inf)  # rounded up: never 0, and no level exceeds MAX_LEVEL
    return np.rint(array / scales.astype(np.float32)).astype(np.int8), scales
