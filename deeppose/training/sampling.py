"""The base class of samplers. A batch is a pure function of the seed, the stage and its index."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Generic

import numpy as np
from jaxtyping import Float, Int

from deeppose.config import StageConfig
from deeppose.data.dataset import number_files
from deeppose.data.images.files import read_image_size
from deeppose.data.images.pyramids import ImagePyramids, load_pyramids
from deeppose.runtime.devices import Devices
from deeppose.training.augmentation import sample_colour_transforms
from deeppose.training.batch import Occluders, Targets, TrainingBatch

# Independent random streams. Changing their values changes the batches of every run.
SHUFFLE_STREAM, BATCH_STREAM, NOISE_STREAM, ERASING_STREAM, OFFSET_STREAM = range(5)
MAX_COUNTED_EPOCHS = 100  # with more epochs, samples per row are estimated instead of counted
# The batches of a group of consecutive steps are sampled together, to amortise NumPy's overhead.
# These limits fix the groups, so changing them also changes the batches of every run.
MAX_GROUP_ROWS, SMALL_BATCH_GROUP_STEPS = 4096, 8
# If images have this many rows on average, an image's rows are shuffled into one window of
# consecutive batches, so that a streamed image is decoded once for all of them.
MIN_ROWS_PER_IMAGE, WINDOW_STEPS, MIN_WINDOW_LENGTH = 1.25, 8, 1024
GOLDEN_RATIO = (1 + 5**0.5) / 2  # the fractional parts of its multiples are evenly spread
SINGLE_DEVICE = Devices(1)


@dataclass(eq=False, repr=False)
class BatchSampler(ABC, Generic[Targets]):
    """Selects the rows of each batch. A subclass samples their crops and targets.

    A row is one training example, identified by its index into `image_paths`.
    """

    image_paths: Sequence[Path]
    window_boxes: Float[np.ndarray, "rows 4"]  # images are decoded around these; NaN: in full
    repeats: Float[np.ndarray, " rows"]  # each row's mean number of occurrences per epoch
    config: StageConfig
    seed: tuple[int, int]  # the run's seed, and the stage number (from 1)
    devices: Devices = SINGLE_DEVICE

    def __post_init__(self) -> None:
        self.stage_number = self.seed[1]
        self._epoch_length = max(1, round(self.repeats.sum()))
        batch_size = self.config.batch_size  # a small one implies a CPU, and slow steps
        step_count = max(batch_size // 4, SMALL_BATCH_GROUP_STEPS)
        self._group_length = min(max(MAX_GROUP_ROWS // batch_size, 1), step_count)
        # Without the cache, the cost of a batch would grow with the size of the data set.
        self._get_epoch_rows = functools.lru_cache(maxsize=2)(self._shuffle_epoch)
        self._get_group = functools.lru_cache(maxsize=2)(self._sample_group)

    @abstractmethod
    def sample_examples(
        self, rows: Int[np.ndarray, " examples"], group_index: int
    ) -> TrainingBatch[Targets]:
        """Return one example for each of `rows`, using `make_rng` and `build_batch`."""

    def sample_batch(self, batch_index: int) -> TrainingBatch[Targets]:
        """Return this process's slice of a batch."""
        return self.sample_block([batch_index])[1][0]

    def sample_block(
        self, batch_indices: Sequence[int]
    ) -> tuple[Int[np.ndarray, "steps batch"], TrainingBatch[Targets]]:
        """Return this process's rows and examples of several batches, with a leading steps axis."""
        rows, batches = [], []
        for group_index, indices in groupby(batch_indices, lambda i: i // self._group_length):
            group_rows, group_batches = self._get_group(group_index)
            offsets = np.array(list(indices)) % self._group_length
            rows.append(group_rows[offsets])
            batches.append(group_batches[offsets])
        return np.concatenate(rows), TrainingBatch.concatenate(batches)

    def load_batch(self, batch_index: int) -> tuple[ImagePyramids, TrainingBatch[Targets]]:
        """Return one batch with its decoded images. Training uses a `DeviceImageCache` instead."""
        rows = self.get_rows(batch_index)[self.devices.get_process_slice(self.config.batch_size)]
        images, _ = load_pyramids(
            [self.image_paths[row] for row in rows.tolist()], self.window_boxes[rows]
        )
        return images, self.sample_batch(batch_index)

    def make_rng(self, group_index: int, stream: int = BATCH_STREAM) -> np.random.Generator:
        """Return the generator of one group of batches in one random `stream`."""
        return np.random.default_rng([*self.seed, stream, group_index])

    def get_rows(self, batch_index: int, batch_count: int = 1) -> Int[np.ndarray, " examples"]:
        """Return all processes' rows of `batch_count` batches, from a series of shuffled epochs."""
        batch_size, length = self.config.batch_size, self._epoch_length
        start, stop = batch_index * batch_size, (batch_index + batch_count) * batch_size
        epochs = range(start // length, -(-stop // length))
        return np.concatenate(
            [
                self._get_epoch_rows(epoch)[max(start - epoch * length, 0) : stop - epoch * length]
                for epoch in epochs
            ]
        )

    def count_samples_per_row(self) -> Float[np.ndarray, " rows"]:
        """Return how many times each row occurs in the distinct batches of the stage."""
        config = self.config
        batch_count = min(config.step_count, config.cached_batch_count or config.step_count)
        sample_count = batch_count * config.batch_size
        if (epoch_count := -(-sample_count // self._epoch_length)) > MAX_COUNTED_EPOCHS:
            return epoch_count * self.repeats
        rows = np.concatenate([self._get_epoch_rows(epoch) for epoch in range(epoch_count)])
        return np.bincount(rows[:sample_count], minlength=len(self.repeats))

    @functools.cached_property
    def image_indices(self) -> Int[np.ndarray, " rows"]:
        """An index for each row's image, counted from 0 in order of first occurrence."""
        return number_files(self.image_paths)

    @functools.cached_property
    def shuffle_window_length(self) -> int:
        """How many consecutive examples contain all the rows of an image; 0 means no limit."""
        length = max(WINDOW_STEPS * self.config.batch_size, MIN_WINDOW_LENGTH)
        row_count = min(self._epoch_length, len(self.repeats))
        shares_images = row_count >= MIN_ROWS_PER_IMAGE * (self.image_indices.max() + 1)
        return length if shares_images and row_count > length else 0

    @functools.cached_property
    def image_sizes(self) -> Int[np.ndarray, "rows 2"]:
        """The width and height of each row's image."""
        first_rows = np.unique(self.image_indices, return_index=True)[1].tolist()
        sizes = np.array([read_image_size(self.image_paths[row]) for row in first_rows])
        return sizes[self.image_indices]

    @functools.cached_property
    def initial_boxes(self) -> Float[np.ndarray, "rows 4"]:
        """`window_boxes` in pixels, with each NaN box replaced by the box of its full image."""
        boxes = self.window_boxes.astype(np.float32)
        if (full_image_mask := np.isnan(boxes).any(axis=1)).any():
            boxes[full_image_mask, :2] = 0
            boxes[full_image_mask, 2:] = self.image_sizes[full_image_mask]
        return boxes

    def build_batch(
        self,
        crop_transforms: Float[np.ndarray, "batch crops 2 3"],
        targets: Targets,
        rng: np.random.Generator,
        visible_region: Float[np.ndarray, "batch 4"] | None = None,
        occluders: Occluders | None = None,
    ) -> TrainingBatch[Targets]:
        """Sample colour jitter and plug-in seeds, and return the examples in float32."""
        count, config = len(crop_transforms), self.config.augmentation
        colours = sample_colour_transforms(count, config.colour_jitter, rng)
        seeds = rng.integers(2**31, size=count, dtype=np.int32) if config.plugin_names else None
        batch = TrainingBatch(crop_transforms, colours, targets, visible_region, occluders, seeds)
        return batch.map(
            lambda array: np.ascontiguousarray(
                array, np.float32 if array.dtype.kind == "f" else None
            )
        )

    def _sample_group(
        self, group_index: int
    ) -> tuple[Int[np.ndarray, "steps batch"], TrainingBatch[Targets]]:
        step_count, batch_size = self._group_length, self.config.batch_size
        rows = self.get_rows(group_index * step_count, step_count)
        process_slice = self.devices.get_process_slice(batch_size)

        def split_steps(array: np.ndarray) -> np.ndarray:
            return array.reshape(step_count, batch_size, *array.shape[1:])[:, process_slice]

        return split_steps(rows), self.sample_examples(rows, group_index).map(split_steps)

    def _shuffle_epoch(self, epoch: int) -> Int[np.ndarray, " epoch_length"]:
        # Systematic sampling: a row with 0.3 repeats occurs in three epochs of ten.
        seed = [*self.seed, SHUFFLE_STREAM, epoch]
        offset = np.random.default_rng([*seed, OFFSET_STREAM]).random()
        rows = np.searchsorted(
            self.repeats.cumsum(), np.arange(self._epoch_length) + offset, "right"
        )
        rows, rng = rows.clip(max=len(self.repeats) - 1), np.random.default_rng(seed)
        if not self.shuffle_window_length:
            return rng.permutation(rows)
        # An epoch is a circle of length 1, and each image's window starts at a random point on it.
        # A row that is repeated uses another window each time.
        counts = np.bincount(rows)
        repeat_indices = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        starts = rng.random(len(self.repeats))[self.image_indices[rows]]
        offsets = rng.random(len(rows)) * (self.shuffle_window_length / len(rows))
        return rows[np.argsort(np.modf(starts + GOLDEN_RATIO * repeat_indices + offsets)[0])]


def take_rows(array: np.ndarray, rows: Int[np.ndarray, " examples"]) -> np.ndarray:
    """Return `array[rows]` in Fortran order, which NumPy's operations then preserve.

    Their inner loops run over the examples instead of over (x, y), and are several times faster.
    """
    return np.asfortranarray(array.take(rows, axis=0))
