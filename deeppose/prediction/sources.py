"""Sorting the inputs of a command into image files, videos and in-memory images."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deeppose.data.images.arrays import convert_to_image, is_image
from deeppose.data.images.camera import Camera
from deeppose.data.images.files import IMAGE_OVERLAY_SUFFIX, IMAGE_SUFFIXES, find_images
from deeppose.data.images.frame_selection import FrameSelection
from deeppose.data.images.pyramids import ImageSource, InMemoryImage
from deeppose.data.images.video import (
    VIDEO_OVERLAY_SUFFIX,
    FrameDirectory,
    InMemoryVideo,
    Video,
    VideoFile,
    is_video_file,
)
from deeppose.errors import ArgumentError
from deeppose.utils.directories import walk_files
from deeppose.utils.hashing import hash_file, make_cache_key

Images = Any  # a path, a Pillow image or an array; or any iterable of them


@dataclass
class Sources:
    """The inputs of one command."""

    paths: list[Path] = field(default_factory=list)  # as the caller gave them
    image_files: list[Path] = field(default_factory=list)
    videos: list[Video] = field(default_factory=list)
    # All the images, paths included, if any is not a path. It is a lazy, single-pass iterator.
    in_memory: Iterable[ImageSource] = ()
    errors: list[str] = field(default_factory=list)  # a message for each skipped video

    def buffer_images(self) -> None:
        """Copy all in-memory images and frames, so that they can be iterated more than once."""
        self.in_memory = list(self.in_memory)
        for video in self.videos:
            video.buffer_frames()

    def select_frames(self, selection: FrameSelection) -> None:
        """Limit each video to `selection`."""
        if selection != FrameSelection() and not self.videos:
            raise ArgumentError(
                "`start`, `end` and `stride` are for video; for a directory of frames, add `fps`"
            )
        for video in self.videos:
            video.selection = selection


def find_camera(images: Images, fps: float | None) -> Sources | None:
    """Return the camera that `images` names: an integer, or digits that are not a file's name."""
    items = images if isinstance(images, list | tuple) else [images]
    indices = [item for item in items if _is_camera_index(item)]
    if not indices:
        return None
    if len(items) > 1:
        raise ArgumentError(
            f"there is no file named {indices[0]}, and a camera must be the only input; correct "
            "the name, or give the camera in its own command"
        )
    if fps is not None:
        raise ArgumentError("a camera has its own frame rate; omit `fps`, or use `stride`")
    return Sources(videos=[Camera.from_index(int(indices[0]))])


def find_sources(images: Images, fps: float | None = None, images_only: bool = False) -> Sources:
    """Classify `images`. With `fps`, a directory of images or a series of arrays is a video.

    With `fps` or `images_only`, video files in a directory of images are skipped.
    """
    if fps is not None and not 0 < fps < math.inf:
        raise ArgumentError(f"`fps={fps}` must be a positive number of frames per second")
    is_single = _is_path(images) or is_image(images) or not isinstance(images, Iterable)
    remaining = iter([images] if is_single else images)
    items = list(itertools.islice(remaining, 1))
    if not items:
        raise ArgumentError("no images were given; name at least one file or directory")
    if _is_path(items[0]):
        items += remaining
    if all(map(_is_path, items)):
        return _find_files(list(dict.fromkeys(map(Path, items))), fps, images_only)
    is_reiterable = not is_single and (isinstance(images, Sequence) or hasattr(images, "shape"))
    all_items = images if is_reiterable else itertools.chain(items, remaining)
    if fps:
        return Sources(videos=[InMemoryVideo(Path("video"), all_items, fps)])
    return Sources(
        in_memory=(
            Path(item)
            if _is_path(item)
            else InMemoryImage(f"image-{index}", convert_to_image(item))
            for index, item in enumerate(all_items)
        )
    )


def get_source_path(source: ImageSource | Video) -> Path:
    return source.path if isinstance(source, Video) else Path(source)


def make_absolute(path: Path) -> Path:
    """Normalise `path` without resolving links, whose names outputs should keep."""
    return Path(os.path.normpath(path.absolute()))


def hash_source(source: ImageSource | Video) -> str:
    """Return a digest of the content of the files of `source`, to record with its outputs.

    It recognises a source that has been moved, and differs for one replaced under its name. All
    in-memory sources have the same digest.
    """
    files = source.list_files() if isinstance(source, Video) else [source]
    return make_cache_key(
        [
            hash_file(file)
            for file in files
            if isinstance(file, Path) and os.access(file, os.R_OK) and file.is_file()
        ]
    )


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_camera_index(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch("[0-9]{1,2}", value)) and not os.path.lexists(value)
    return type(value) is int and value >= 0


def _find_files(paths: list[Path], fps: float | None, images_only: bool) -> Sources:
    image_paths, errors = [], []
    videos: list[Video] = []
    for path in paths:
        video_paths, has_images = _find_videos(path)
        if has_images and (fps or images_only):
            errors += [
                f"{video_path} is a video among images; give it in its own command"
                for video_path in video_paths
            ]
        else:
            videos += map(VideoFile, video_paths)
        if has_images or not video_paths:
            if fps and path.is_dir():
                videos.append(FrameDirectory(path, fps))
            else:
                image_paths.append(path)
    if fps and (image_paths or any(isinstance(video, VideoFile) for video in videos)):
        raise ArgumentError("`fps` is for directories of numbered frames; omit it for other files")
    videos = list({video.path.resolve(): video for video in videos}.values())
    return Sources(paths, find_images(image_paths) if image_paths else [], videos, errors=errors)


def _find_videos(path: Path) -> tuple[list[Path], bool]:
    """Return the video files at `path`, and whether it is a directory that has images."""
    if not path.is_dir():
        return [path] if path.exists() and is_video_file(path) else [], False
    files = [
        file
        for file in walk_files(path)
        if not file.name.endswith((VIDEO_OVERLAY_SUFFIX, IMAGE_OVERLAY_SUFFIX))
    ]
    has_images = any(file.suffix.lower() in IMAGE_SUFFIXES for file in files)
    return list(filter(is_video_file, files)), has_images
