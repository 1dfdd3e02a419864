"""A stage's input pipeline: images are cached on the devices where they fit, and else streamed.

docs/input-pipeline.md has an overview.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from deeppose.crops import ImagePyramids
from deeppose.data.images import planes
from deeppose.data.images.planes import SEGMENT_LENGTH, ImageRegion
from deeppose.training.batch import TrainingBatch
from deeppose.training.image_regions import ImageCopies, Patches
from deeppose.training.image_store import (
    CPU_CHUNK_SEGMENTS,
    LEVELS,
    MAX_BUFFER_PIXELS,
    SHARD_SEGMENTS,
    TRANSFER_PAGE_COUNTS,
    ImageStore,
    StoredRegions,
    count_buffer_pixels,
    round_up_size,
)
from deeppose.training.memory import get_image_budget, get_pyramid_budget
from deeppose.training.sampling import BatchSampler
from deeppose.utils.prefetch import prefetch_map

PREFETCHED_BLOCKS, MAX_DECODING_THREADS = 2, 16  # the threads are for each block
# Sizes are rounded up to these, so that short runs and small data sets share compiled programs.
MIN_BUFFER_PIXELS, MIN_PATCH_COUNT, MIN_CPU_PAGES, PAGE_MULTIPLE = 2**20, 64, 2**18, 2**16
# On a CPU, pyramids are kept if the mean copy has this many uses, or if they are few in any case.
MIN_USES_TO_KEEP, ALWAYS_KEPT_PIXELS = 3, 2**26
BYTES_PER_PIXEL, PLANE_BYTES_PER_PIXEL = 4, 1.5
MAX_DECODED_BYTES = 5e8  # of whole images on the host, which await their other streamed rows
BUFFER_HEADROOM = 1.2  # a block's pyramids rarely exceed their copies' mean size by this factor


class _BlockPlan(NamedTuple):
    """A block's examples, and what the devices must receive and build before they are cropped."""

    batch: TrainingBatch[Any]
    copy_indices: Int[np.ndarray, "steps batch"]
    regions: list[ImageRegion]  # to decode and transfer
    region_pages: Int[np.ndarray, " boundaries"]  # the first page of each, then the end of the last
    built_copies: Int[np.ndarray, " patches"]
    patches: Patches
    stored: StoredRegions


class DeviceImageCache:
    """Supplies a sampler's batches with their images, in blocks of steps.

    An image's planes are cached on first use, within a memory budget. For any other image, each
    example transfers only the patch that it crops. The devices build the pyramids of each block's
    patches, except that a CPU, on which this is slow, keeps whole pyramids instead if all of them
    fit. The crops are identical in all three cases.

    Attributes:
        max_block_length: The most steps in a block: as requested, or fewer if memory requires.
        keeps_pyramids: True if whole pyramids are cached instead of planes.
        cached_bytes: The size of the cached planes once all are loaded, over all local devices.
    """

    def __init__(self, sampler: BatchSampler[Any], max_block_length: int = 1) -> None:
        self._sampler, devices = sampler, sampler.devices
        self._copies = copies = ImageCopies.from_sampler(sampler)
        self._page_bytes = SHARD_SEGMENTS * SEGMENT_LENGTH * devices.local_count
        sample_counts = sampler.count_samples_per_row() / devices.process_count
        use_counts = np.bincount(copies.index_by_row, sample_counts)
        pixel_counts, page_counts = count_buffer_pixels(copies.size), self._count_pages(copies.size)
        budget, is_cpu = get_image_budget(devices), jax.default_backend() == "cpu"
        total_pixels = int(pixel_counts.sum()) + CPU_CHUNK_SEGMENTS * SEGMENT_LENGTH
        self.keeps_pyramids = bool(
            is_cpu
            and total_pixels <= min(budget // BYTES_PER_PIXEL, MAX_BUFFER_PIXELS)
            and (total_pixels <= ALWAYS_KEPT_PIXELS or use_counts.mean() >= MIN_USES_TO_KEEP)
        )
        budget_pages = (
            0 if self.keeps_pyramids else budget * devices.local_count // self._page_bytes
        )
        self._cached_mask = _select_cached_copies(use_counts, page_counts, budget_pages)
        cached_pages = int(page_counts[self._cached_mask].sum())
        self.cached_bytes = cached_pages * self._page_bytes
        self._loaded_mask = np.zeros_like(self._cached_mask)
        self._pages, self._end_page = np.zeros_like(page_counts), 0
        self._kept_layout = np.zeros((2, len(LEVELS), len(page_counts) * self.keeps_pyramids), int)

        # The rows of a streamed image share one decoding, while the shuffle's window lasts.
        is_streaming = not self.keeps_pyramids and (use_counts[~self._cached_mask] > 1).any()
        image_pixels = sampler.image_sizes[copies.first_rows].prod(axis=1) / copies.scales**2
        image_count = int(MAX_DECODED_BYTES / PLANE_BYTES_PER_PIXEL / image_pixels.mean())
        image_count = min(image_count, sampler.shuffle_window_length) if is_streaming else 0
        self._decode_planes = lru_cache(image_count)(planes.decode_planes)

        batch_size = sampler.config.batch_size // devices.process_count
        mean_pixels = np.average(pixel_counts[copies.index_by_row], weights=sampler.repeats)
        step_pixels = BUFFER_HEADROOM * batch_size * mean_pixels
        step_count = get_pyramid_budget(devices) // (BYTES_PER_PIXEL * step_pixels)
        # The processes must agree, although their devices' memory may differ.
        step_count = (
            devices.gather_rows(np.array([step_count])).min() if max_block_length > 1 else 1
        )
        self.max_block_length = int(np.clip(step_count, 1, max_block_length))
        block_pixels = min(
            self.max_block_length * step_pixels + pixel_counts.max(), MAX_BUFFER_PIXELS
        )
        self._pixel_count = max(
            total_pixels if self.keeps_pyramids else int(block_pixels), MIN_BUFFER_PIXELS
        )
        self._max_patch_count = max(self.max_block_length * batch_size, MIN_PATCH_COUNT)

        page_count = min(int(page_counts.sum()), budget_pages)
        if is_cpu:  # a short run would spend seconds zeroing pages that it never uses
            page_count = min(page_count, max(round_up_size(cached_pages), MIN_CPU_PAGES))
        # Streamed patches follow the cached copies, at 1.5 bytes for 4/3 pixels of their pyramids.
        page_count += int(block_pixels * 9 / 8 / self._page_bytes) + TRANSFER_PAGE_COUNTS[-1]
        self._page_count = -(-page_count // PAGE_MULTIPLE) * PAGE_MULTIPLE

    @cached_property
    def store(self) -> ImageStore:
        """The arrays on the devices, which are allocated on first use."""
        device_count = self._sampler.devices.local_count
        return ImageStore(device_count, self._page_count, self._pixel_count, self._max_patch_count)

    def iterate_blocks(
        self, blocks: Iterable[Sequence[int]]
    ) -> Iterator[tuple[ImagePyramids, TrainingBatch[Any]]]:
        """Yield the images and the batches of each of `blocks`, a sequence of batch indices.

        Every array but `pixels` has the leading axes (steps, batch). A block's `pixels` are valid
        until the next block is requested. Blocks are planned in advance, so do not use the cache
        again after abandoning an iterator.
        """
        plans = map(self._plan_block, blocks)
        for plan, content in prefetch_map(self._decode_regions, plans, PREFETCHED_BLOCKS):
            self.store.write_pages(int(plan.region_pages[0]), content)
            if len(plan.built_copies):
                layout = self.store.build_pyramids(plan.patches, plan.stored, self.keeps_pyramids)
                if self.keeps_pyramids:
                    self._kept_layout[..., plan.built_copies] = layout
            if self.keeps_pyramids:
                layout = tuple(self._kept_layout[..., plan.copy_indices.ravel()])
            yield self._describe_pyramids(plan.copy_indices, *layout), plan.batch

    def iterate_batches(
        self, batch_indices: Iterable[int]
    ) -> Iterator[tuple[ImagePyramids, TrainingBatch[Any]]]:
        """Like `iterate_blocks`, but yield one batch at a time, without the steps axis."""
        for images, batch in self.iterate_blocks([index] for index in batch_indices):
            yield images.replace(pixels=None)[0].replace(pixels=images.pixels), batch[0]

    def _count_pages(self, size: Int[np.ndarray, "2 regions"], levels: Any = 0) -> np.ndarray:
        return -(-planes.count_segments(size, levels) * SEGMENT_LENGTH // self._page_bytes)

    def _plan_block(self, batch_indices: Sequence[int]) -> _BlockPlan:
        """Sample a block, and assign pages to the regions that it lacks. Call it in block order."""
        copies, (rows, batch) = self._copies, self._sampler.sample_block(batch_indices)
        indices = (copy_indices := copies.index_by_row[rows]).ravel()
        if self.keeps_pyramids:  # each new copy passes through the store once, as a streamed patch
            indices = np.unique(indices[~self._loaded_mask[indices]])
            patches, self._loaded_mask[indices] = copies.select_whole(indices), True
        else:
            transforms = batch.crop_transforms.reshape(len(indices), -1, 2, 3)
            edges = None if batch.visible_region is None else batch.visible_region.reshape(-1, 4)
            patches = copies.compute_patches(indices, transforms, edges, self._sampler.config)
        is_streamed = ~self._cached_mask[indices]
        stored = StoredRegions(
            pages=self._pages[indices],
            low=patches.low * is_streamed,
            size=np.where(is_streamed, patches.size, copies.size.take(indices, axis=1)),
            levels=patches.first_levels * is_streamed,
        )
        regions: list[ImageRegion] = []
        region_pages = np.array([self._end_page])
        if len(examples := np.flatnonzero(is_streamed | ~self._loaded_mask[indices])):
            regions, region_pages = self._allocate_pages(indices, stored, examples)
        return _BlockPlan(batch, copy_indices, regions, region_pages, indices, patches, stored)

    def _allocate_pages(
        self,
        indices: Int[np.ndarray, " patches"],
        stored: StoredRegions,
        missing_patches: Int[np.ndarray, " missing"],
    ) -> tuple[list[ImageRegion], Int[np.ndarray, " boundaries"]]:
        """Place new copies, then streamed patches, after the loaded copies; update `stored.pages`.

        Returns the regions to transfer, and their pages.
        """
        copies, is_cached = self._copies, self._cached_mask[indices[missing_patches]]
        cached, streamed = missing_patches[is_cached], missing_patches[~is_cached]
        new_copies, first_uses = np.unique(indices[cached], return_index=True)
        order = np.concatenate([cached[first_uses], streamed])
        size, levels = stored.size[:, order], stored.levels[order]
        pages = self._end_page + np.append(0, self._count_pages(size, levels).cumsum())
        self._pages[new_copies], self._loaded_mask[new_copies] = pages[: len(new_copies)], True
        self._end_page = int(pages[len(new_copies)])
        stored.pages[cached] = self._pages[indices[cached]]
        stored.pages[streamed] = pages[len(new_copies) : -1]

        rows = copies.first_rows[indices[order]]
        low = copies.low[:, indices[order]] + stored.low[:, order]
        regions = map(
            ImageRegion,
            [self._sampler.image_paths[row] for row in rows.tolist()],
            map(tuple, self._sampler.image_sizes[rows].tolist()),
            copies.scales[indices[order]].tolist(),
            map(tuple, np.vstack([low, low + size]).T.tolist()),
            levels.tolist(),
        )
        return list(regions), pages

    def _decode_regions(self, plan: _BlockPlan) -> tuple[_BlockPlan, UInt8[np.ndarray, " bytes"]]:
        """Return `plan` with the pages of its regions, which Grain decodes on all cores."""
        *offsets, length = ((plan.region_pages - plan.region_pages[0]) * self._page_bytes).tolist()
        multiple = TRANSFER_PAGE_COUNTS[-1] * self._page_bytes
        content = np.empty(-(-length // multiple) * multiple, np.uint8)
        if plan.regions:
            options = grain.ReadOptions(min(os.cpu_count() or 1, MAX_DECODING_THREADS))
            read_planes = partial(planes.read_planes, decode=self._decode_planes)
            dataset = grain.MapDataset.source(plan.regions).map(read_planes)
            for offset, decoded in zip(offsets, dataset.to_iter_dataset(options), strict=True):
                content[offset : offset + len(decoded)] = decoded
        return plan, content

    def _describe_pyramids(
        self,
        copy_indices: Int[np.ndarray, "steps batch"],
        offsets: Int[np.ndarray, "levels examples"],
        strides: Int[np.ndarray, "levels examples"],
    ) -> ImagePyramids:
        copies, indices = self._copies, copy_indices.ravel()
        sizes, scales = copies.size.take(indices, axis=1), copies.scales[indices]
        levels = np.array([offsets, *-(-sizes[:, None] >> LEVELS), strides], np.int32)
        images = ImagePyramids(
            pixels=None,
            levels=levels.T,
            origin=(copies.low.take(indices, axis=1) * scales).T.astype(np.float32),
            scale=scales.astype(np.float32),
        ).map(lambda array: array.reshape(*copy_indices.shape, *array.shape[1:]))
        return images.replace(pixels=self.store.pixels)


def _select_cached_copies(
    use_counts: Float[np.ndarray, " copies"],
    page_counts: Int[np.ndarray, " copies"],
    budget_pages: int,
) -> Bool[np.ndarray, " copies"]:
    """Return the mask of the reused copies with the most uses per page that fit the budget."""
    order = np.argsort(-use_counts / page_counts, kind="stable")
    order = order[use_counts[order] > 1]
    mask = np.zeros(len(use_counts), bool)
    mask[order[page_counts[order].cumsum() <= budget_pages]] = True
    return mask
