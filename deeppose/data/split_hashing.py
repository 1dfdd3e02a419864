"""Hashes that assign images to splits, keeping duplicates and nearby video frames together.

Runs and models store these digests, and splits depend on these hashes, so they must not change.
"""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from deeppose.data.images.files import get_file_version, scan_image_file
from deeppose.utils.hashing import hash_bytes
from deeppose.utils.progress import make_progress_bar

SAME_SHOT_FRAME_COUNT = 250  # about ten seconds of video
SEGMENT_FRAME_COUNT = 2500  # a clip is assigned to splits in segments of this length
# A data set with a single clip uses the longest of these that gives MIN_SEGMENT_COUNT segments,
# since otherwise too little of the clip might be left for training.
SINGLE_CLIP_SEGMENT_FRAME_COUNTS, MIN_SEGMENT_COUNT = (50, 10), 8

_FLIC_FRAME_PATTERN = re.compile(r"(.+)-(0\d{7})")
_NUMBERED_STEM_PATTERN = re.compile(r"(.*?)(\d{1,9})")
_CLIP_PATTERN = re.compile(r"(?<![a-z])(clip|video|vid|seq|sequence|shot|frame|mp4)(?![a-z])")
_CLIP_PARENT_NAMES = ("clips", "videos", "sequences", "frames", "labeled-data")


class FrameId(NamedTuple):
    clip: str
    frame_index: int


def hash_image(path: Path) -> str:
    """Return 12 hex digits of the file's SHA-256, or the path itself if it cannot be read."""
    try:
        return scan_image_file(path, *get_file_version(path)).digest[:12]
    except (OSError, ValueError):
        return str(path)


def hash_each_image(paths: Sequence[Path]) -> list[str]:
    """Return `hash_image` of each of `paths`, visiting a repeated path once, with progress."""
    unique_paths = dict.fromkeys(paths)
    bar = make_progress_bar(
        "hashing images", len(unique_paths), iterable=unique_paths, unit="image"
    )
    digests = {path: hash_image(path) for path in bar}
    return [digests[path] for path in paths]


def hash_images(paths: Iterable[Path]) -> set[str]:
    return set(hash_each_image(list(paths)))


def make_duplicate_mask(
    reference_paths: Iterable[Path], digests: Sequence[str]
) -> Bool[np.ndarray, "images"]:
    """Return True for each of `digests` that is the `hash_image` of a reference file."""
    reference_digests = hash_images(reference_paths)
    return np.array([digest in reference_digests for digest in digests], bool)


def make_same_shot_mask(
    reference_paths: Iterable[Path], image_paths: Sequence[Path]
) -> Bool[np.ndarray, "images"]:
    """Return True for each of `image_paths` that is near a reference frame of the same clip.

    Near means within SAME_SHOT_FRAME_COUNT frames. If `image_paths` come from a single clip, the
    mask is all False, since nothing else would be left to train on.
    """
    reference_indices = defaultdict(list)
    for reference in filter(None, map(parse_frame_id, set(reference_paths))):
        reference_indices[reference.clip].append(reference.frame_index)
    if not reference_indices or _is_single_clip(frames := list(map(parse_frame_id, image_paths))):
        return np.zeros(len(image_paths), bool)
    indices_by_clip = {clip: np.array(indices) for clip, indices in reference_indices.items()}
    return np.array(
        [
            frame is not None
            and frame.clip in indices_by_clip
            and abs(indices_by_clip[frame.clip] - frame.frame_index).min() <= SAME_SHOT_FRAME_COUNT
            for frame in frames
        ],
        bool,
    )


def compute_split_hashes(
    image_paths: Sequence[Path], get_key: Callable[[Path], str], salt: str = ""
) -> Float[np.ndarray, "images"]:
    """Return a deterministic hash in [0, 1) for each of `image_paths`.

    A still image hashes `salt + get_key(path)`. Frames in one segment of a video share a hash, so
    that thresholding assigns them to the same split.
    """
    frames, get_key = (
        list(map(functools.cache(parse_frame_id), image_paths)),
        functools.cache(get_key),
    )
    is_single_clip = _is_single_clip(frames)
    segment_length = _choose_segment_length(frames) if is_single_clip else SEGMENT_FRAME_COUNT

    keys = [
        get_key(path)
        if frame is None
        else ("" if is_single_clip else f"{frame.clip} ") + str(frame.frame_index // segment_length)
        for path, frame in zip(image_paths, frames, strict=True)
    ]
    if len(set(keys)) == 1:  # a single segment can only be split frame by frame
        keys = list(map(get_key, image_paths))
    fractions = {key: hash_to_fraction(salt + key) for key in set(keys)}
    return np.array([fractions[key] for key in keys])


def hash_to_fraction(key: str) -> float:
    """Map `key` to [0, 1) by the first 64 bits of its SHA-256 digest."""
    return int(hash_bytes(key.encode(errors="replace"))[:16], 16) / 2**64


def make_holdout_mask(
    hashes: Float[np.ndarray, "images"], fraction: float
) -> Bool[np.ndarray, "images"]:
    """Return `hashes < fraction`, but including the minimum and excluding the maximum.

    This keeps both splits of a very small data set non-empty.
    """
    return ((hashes < fraction) & (hashes < hashes.max())) | (hashes == hashes.min())


def parse_frame_id(path: Path) -> FrameId | None:
    """Return the clip and frame index of an image, or None if `path` suggests no video frame."""
    stem = normalise_stem(path).lower()
    if match := _FLIC_FRAME_PATTERN.fullmatch(stem):
        return FrameId(match[1], int(match[2]))
    if not (match := _NUMBERED_STEM_PATTERN.fullmatch(stem)):
        return None
    directories = (path if len(path.parts) > 2 else path.absolute()).parts[-3:-1]
    clip = _infer_clip_name(directories, match[1])
    return FrameId(clip, int(match[2])) if clip else None


def normalise_stem(path: Path) -> str:
    """Return the stem of `path` in Unicode NFC, which is the same on every file system."""
    return unicodedata.normalize("NFC", path.stem)


@functools.lru_cache(maxsize=4096)
def _infer_clip_name(directories: tuple[str, ...], stem_prefix: str) -> str | None:
    """Return "directory/prefix" if the last two `directories` or the prefix suggest a clip."""
    parent, directory = (
        unicodedata.normalize("NFC", name).lower() for name in ("", "", *directories)[-2:]
    )
    clip = f"{directory}/{stem_prefix}"
    is_clip_directory = parent in _CLIP_PARENT_NAMES and directory != "images"
    return clip if is_clip_directory or _CLIP_PATTERN.search(clip) else None


def _choose_segment_length(frames: Iterable[FrameId | None]) -> int:
    """Return the number of frames in each segment of a data set's only clip."""
    frame_indices = {frame.frame_index for frame in frames if frame}
    return max(
        (
            length
            for length in SINGLE_CLIP_SEGMENT_FRAME_COUNTS
            if len({index // length for index in frame_indices}) >= MIN_SEGMENT_COUNT
        ),
        default=1,
    )


def _is_single_clip(frames: Iterable[FrameId | None]) -> bool:
    return len({frame.clip for frame in frames if frame}) == 1
