"""Prediction on still images, in chunks."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from deeppose.data.dataset import WHOLE_IMAGE
from deeppose.data.images.files import map_catching_errors
from deeppose.data.images.pyramids import ImageSource, ImageWindow, read_window
from deeppose.data.records import Poses, Record
from deeppose.errors import DeepPoseError
from deeppose.prediction.box_providers import FixedBoxProvider
from deeppose.prediction.journal import Journal, read_file_state
from deeppose.prediction.pipeline import Pipeline
from deeppose.runtime.batching import MAX_UNBATCHED_CPU_COUNT
from deeppose.utils.hashing import make_cache_key
from deeppose.utils.prefetch import prefetch_map
from deeppose.utils.progress import make_progress_bar

CHUNK_SIZE = 128  # files for each journal entry
IN_MEMORY_CHUNK_SIZE = 32  # arrays or video frames that are copied at a time
MAX_SMALL_FILE_BYTES = 2**17  # several chunks of larger files would need too much memory decoded


@dataclass
class ImageResults:
    """The poses in each usable image, and an error message for each skipped image or box."""

    poses: list[Poses] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    partial_names: set[str] = field(default_factory=set)  # images with some of their boxes skipped


def predict_files(
    files: Sequence[Path], pipeline: Pipeline, journal: Journal | None = None
) -> ImageResults:
    """Predict the poses in image `files`, except those that `journal` has and are unchanged."""
    journal, job_key = journal or Journal(None), pipeline.cache_key
    keys = {
        file.as_posix(): make_cache_key(
            [box.tolist() for box in pipeline.box_provider.get_precomputed_boxes(file)],
            read_file_state(file),
        )
        for file in files
    }
    saved = {key: value for entry in journal.read_entries(job_key) for key, value in entry.items()}
    poses_by_name = {
        name: Poses(name, list(map(Record, saved[key])))
        for name, key in keys.items()
        if key in saved
    }
    remaining_files, errors = [file for file in files if file.as_posix() not in poses_by_name], []
    with make_progress_bar("images", len(files), initial=len(poses_by_name), unit="image") as bar:
        for results in _predict_chunks(remaining_files, pipeline):
            poses_by_name |= {poses.file_name: poses for poses in results.poses}
            errors += results.errors
            # An image with an error is not saved, so that a resumed job lists the error again.
            entry = {
                keys[poses.file_name]: poses.records
                for poses in results.poses
                if poses.file_name not in results.partial_names
            }
            journal.add_entry(job_key, entry)
            bar.update(len(results.poses))
    return ImageResults([poses_by_name[name] for name in keys if name in poses_by_name], errors)


def split_into_chunks(files: Sequence[Path], chunk_size: int) -> list[Sequence[Path]]:
    """Split `files`. A short remainder joins the last chunk, to avoid compiling another shape."""
    last_start = len(files) - min(MAX_UNBATCHED_CPU_COUNT, chunk_size // 2)
    bounds = [0, *range(chunk_size, last_start, chunk_size), len(files)]
    return [files[start:stop] for start, stop in itertools.pairwise(bounds) if start < stop]


def predict_iterable(images: Iterable[ImageSource], pipeline: Pipeline) -> Iterator[ImageResults]:
    """Read arrays, or a mix of arrays and files, lazily, and yield each chunk's results."""
    iterator = iter(images)
    while chunk := list(itertools.islice(iterator, IN_MEMORY_CHUNK_SIZE)):
        yield _predict_chunk(_read_chunk(chunk, pipeline), pipeline)


def _predict_chunks(files: Sequence[Path], pipeline: Pipeline) -> Iterator[ImageResults]:
    """Yield each chunk's results.

    If the networks take little more time than decoding, one chunk is computed while the next is
    decoded.
    """
    can_overlap = (
        pipeline.model.is_pruned
        and isinstance(pipeline.box_provider, FixedBoxProvider)
        and all(
            os.access(file, os.R_OK) and file.stat().st_size < MAX_SMALL_FILE_BYTES
            for file in files
        )
    )
    chunks = split_into_chunks(files, CHUNK_SIZE // 2 if can_overlap else CHUNK_SIZE)
    map_chunks = partial(prefetch_map, max_workers=2) if can_overlap else map
    windows = (_read_chunk(chunk, pipeline) for chunk in chunks)
    return map_chunks(partial(_predict_chunk, pipeline=pipeline), windows)


def _read_chunk(
    images: Sequence[ImageSource], pipeline: Pipeline
) -> list[ImageWindow | DeepPoseError]:
    """Decode `images` on threads. Of an image with one precomputed box, keep only that region."""

    def read_region(image: ImageSource) -> ImageWindow:
        boxes = pipeline.box_provider.get_precomputed_boxes(image)
        return read_window(image, boxes[0] if len(boxes) == 1 else WHOLE_IMAGE)

    return list(map_catching_errors(read_region, images))  # type: ignore[arg-type]


def _predict_chunk(
    windows: Sequence[ImageWindow | DeepPoseError], pipeline: Pipeline
) -> ImageResults:
    results, usable_windows = ImageResults(), []
    for window in windows:
        if isinstance(window, DeepPoseError):
            results.errors.append(str(window))
            continue
        if box_errors := pipeline.box_provider.find_box_errors(window):
            results.errors += box_errors
            results.partial_names.add(Path(window).as_posix())
            if len(box_errors) == len(pipeline.box_provider.get_precomputed_boxes(window)):
                continue
        usable_windows.append(window)
    results.poses = pipeline.predict_records(usable_windows)
    return results
