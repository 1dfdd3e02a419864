"""Which pixels training needs: a copy of each image, and the patch of it that an example crops.

Both depend only on the data and the crops, never on memory or devices. Corners are (x, y) pixels of
the image downscaled by the copy's scale, and are multiples of `ALIGNMENT`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from deeppose.config import StageConfig
from deeppose.data.images.planes import ALIGNMENT
from deeppose.data.images.pyramids import LEVEL_COUNT, MAX_PYRAMID_PIXELS
from deeppose.training.sampling import BatchSampler

WINDOW_MARGIN = 0.85  # on every side of an initial box, relative to its longer side
MAX_WINDOW_PIXELS = MAX_PYRAMID_PIXELS * 3 // 4  # as in prediction
PATCH_MARGIN = 2  # in crop pixels: the resampling filter reads up to 1.5 beyond a pixel's centre
LEVEL_TOLERANCE = 1.001  # near a power of two, the device's rounding may select either level


class Patches(NamedTuple):
    """The rectangle of its copy that each example's crops read, and the levels that they read."""

    low: Int[np.ndarray, "2 examples"]  # relative to the copy; on the pixel grid of `last_levels`
    size: Int[np.ndarray, "2 examples"]
    first_levels: Int[np.ndarray, " examples"]
    last_levels: Int[np.ndarray, " examples"]


@dataclass(frozen=True, eq=False)
class ImageCopies:
    """The rectangles of the images that training reads. Crops are grey outside them.

    Each row needs a window around its initial box. The rows of an image share one *copy*, which
    encloses their windows, unless those have different scales or separate copies are smaller.
    """

    index_by_row: Int[np.ndarray, " rows"]
    first_rows: Int[np.ndarray, " copies"]
    low: Int[np.ndarray, "2 copies"]
    size: Int[np.ndarray, "2 copies"]
    scales: Int[np.ndarray, " copies"]  # the lowest power of two that fits in MAX_WINDOW_PIXELS

    @classmethod
    def from_sampler(cls, sampler: BatchSampler[Any]) -> "ImageCopies":
        corners, sizes = np.hsplit(sampler.initial_boxes, 2)
        margins = WINDOW_MARGIN * sizes.max(axis=1, keepdims=True)
        low = (corners - margins).clip(0, sampler.image_sizes - 1)
        high = (corners + sizes + margins).clip(low + 1, sampler.image_sizes)
        excess = np.maximum((high - low).prod(axis=1) / MAX_WINDOW_PIXELS, 1)
        scales = 1 << np.ceil(np.log2(excess) / 2).astype(int)
        low = np.floor(low / scales[:, None] / ALIGNMENT).astype(int) * ALIGNMENT
        high = np.ceil(high / scales[:, None] / ALIGNMENT).astype(int) * ALIGNMENT

        def merge_windows(keys: Int[np.ndarray, " rows"]) -> "ImageCopies":
            _, first_rows, indices = np.unique(keys, return_index=True, return_inverse=True)
            copy_low, copy_high = low[first_rows], high[first_rows]
            np.minimum.at(copy_low, indices, low)
            np.maximum.at(copy_high, indices, high)
            size = copy_high - copy_low
            return cls(indices, first_rows, copy_low.T.copy(), size.T.copy(), scales[first_rows])

        keys = sampler.image_indices * (scales.max() + 1) + scales
        shared = merge_windows(keys)
        separate_areas = np.bincount(shared.index_by_row, (high - low).prod(axis=1))
        is_shared = (shared.size.prod(axis=0) <= separate_areas)[shared.index_by_row]
        return merge_windows(np.where(is_shared, keys, -1 - np.arange(len(keys))))

    def select_whole(self, indices: Int[np.ndarray, " examples"]) -> Patches:
        """Return the patches that cover every level of the copies at `indices`."""
        size, zeros = self.size[:, indices], np.zeros_like(indices)
        return Patches(0 * size, size, zeros, zeros + LEVEL_COUNT - 1)

    def compute_patches(
        self,
        indices: Int[np.ndarray, " examples"],
        crop_transforms: Float[np.ndarray, "examples crops 2 3"],
        visible_region: Float[np.ndarray, "examples 4"] | None,
        config: StageConfig,
    ) -> Patches:
        """Return the part of each copy at `indices` that its `crop_transforms` read.

        What they read outside `visible_region` is arbitrary, since the step erases it.
        """
        if config.loss.distillation_weight:  # the teacher crops at its own size, so at any level
            return self.select_whole(indices)
        # With the examples on the last axis, NumPy's inner loops are long.
        transforms = crop_transforms.transpose(3, 2, 1, 0).copy()
        transforms /= (scales := self.scales[indices].astype(np.float32))
        x_axes, y_axes, centres = transforms  # each is (2, crops, examples)
        width, height = config.crop.input_size
        footprints = np.sqrt(((x_axes / width) ** 2 + (y_axes / height) ** 2).max(axis=0)).clip(1)
        radii = (np.abs(x_axes) + np.abs(y_axes)) / 2 + PATCH_MARGIN * footprints
        bounds = footprints.min(axis=0) / LEVEL_TOLERANCE, footprints.max(axis=0) * LEVEL_TOLERANCE
        first_levels, last_levels = np.log2(bounds).astype(int).clip(max=LEVEL_COUNT - 1)

        origin, size = self.low.take(indices, axis=1), self.size.take(indices, axis=1)
        low, high = (centres - radii).min(axis=1), (centres + radii).max(axis=1)
        if visible_region is not None:
            edges, margins = visible_region.T / scales, PATCH_MARGIN * bounds[1]
            low, high = np.maximum(low, edges[:2] - margins), np.minimum(high, edges[2:] + margins)
        low = (low - origin).clip(0, size - 1).astype(int)
        high = (high - origin + 1).clip(low + 1, size).astype(int)
        low &= -np.maximum(ALIGNMENT[:, None], 1 << last_levels)
        size = (high - low + ALIGNMENT[:, None] - 1) & -ALIGNMENT[:, None]
        return Patches(low, size, first_levels, last_levels)
