"""Videos as sequences of upright frames: a video file, a directory of frames, or an iterable."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from deeppose.data.images.arrays import convert_to_image
from deeppose.data.images.decoding import (
    DEFAULT_FPS,
    DisplayConverter,
    StreamDecoder,
    UnreadableVideoError,
    open_video_stream,
    read_high_depth_values,
)
from deeppose.data.images.files import IMAGE_SUFFIXES, find_images, map_catching_errors, read_image
from deeppose.data.images.frame_selection import FrameSelection, TimedFrame
from deeppose.data.images.pixels import BrightnessScale
from deeppose.data.images.pyramids import InMemoryImage
from deeppose.errors import DeepPoseError

# Files with these suffixes are videos even if corrupt; any other file is probed.
VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".m2ts"),
    *(".ts", ".wmv", ".flv", ".ogv", ".3gp", ".mxf", ".h264", ".h265", ".mjpeg", ".mjpg"),
)
# Never probed: labels and arrays, which come in thousands, and raw photos in MP4 containers.
NON_VIDEO_SUFFIXES = (*IMAGE_SUFFIXES, ".txt", ".json", ".xml", ".csv", ".npy", ".cr3")
# FFmpeg's demuxers that present text or a still image as a video stream.
NON_VIDEO_FORMATS = ("tty", "bin", "adf", "idf", "ico", "image2", "image2pipe", "_pipe")
VIDEO_OVERLAY_SUFFIX = ".pose.mp4"  # written by `predict`, and skipped in directories
OUTPUT_TIME_BASE = Fraction(1, 90_000)  # seconds per timestamp unit in `write_video`

# Decimal seconds, Unix time, 20240131_235959, 2024-01-31 or 23-59-59, and 23h59m59s.
TIMESTAMP = re.compile(
    r"\d+\.\d|(?<!\d)1\d{9}|\d{14}|\d{8}\D\d{4}|\d{2,4}(\D)\d\d\1\d\d|\d+h\d+m\d", re.ASCII
)


class VideoFrame(NamedTuple):
    frame_index: int  # from 0
    time: float  # in seconds from the first frame
    image: InMemoryImage


@dataclass(eq=False)
class Video:
    """The base class of frame sequences. `errors` describes the last `iterate_frames` pass."""

    path: Path
    selection: FrameSelection = field(default_factory=FrameSelection, kw_only=True)
    errors: list[str] = field(default_factory=list, kw_only=True)

    def iterate_frames(self, start: int = 0, step: int = 1) -> Iterator[VideoFrame]:
        """Yield every `step`-th frame of `selection`, from the frame index `start`."""
        raise NotImplementedError

    def count_frames(self) -> int | None:
        """Return the number of selected frames, which may be inexact, or None if it is unknown."""
        return None

    def list_files(self) -> list[Path]:
        """Return the files that store the frames."""
        return []

    def buffer_frames(self) -> None:
        """Ensure that the frames can be iterated twice."""

    def _select_frames(self, frames: Iterable[TimedFrame], step: int) -> Iterator[TimedFrame]:
        return itertools.islice(self.selection.select_frames(frames, self.path), 0, None, step)


class VideoFile(Video):
    """A video file as a player displays it. Prediction and the label readers share this decoder."""

    def iterate_frames(self, start: int = 0, step: int = 1) -> Iterator[VideoFrame]:
        frames = self._decode_frames(self.selection.start)
        for index, time, convert_frame in self._select_frames(frames, step):
            if index >= start:
                yield VideoFrame(index, time, InMemoryImage(self.path.as_posix(), convert_frame()))

    def read_frames(self, indices: Iterable[int]) -> Iterator[tuple[int, Image.Image]]:
        """Yield (index, image) for each of `indices`, in ascending order."""
        if not (remaining_indices := set(indices)):
            return
        for index, _, convert_frame in self._decode_frames():
            if index in remaining_indices:
                yield index, convert_frame()
                remaining_indices.remove(index)
                if not remaining_indices:
                    return
        raise UnreadableVideoError(
            f"{self.path} has {index + 1} frames, so no frame {min(remaining_indices)}; "
            "use the complete video that was labelled"
        )

    def get_label_scale(self) -> tuple[float, float]:
        """Return the (x, y) factors for labels made without the sample aspect ratio."""
        with open_video_stream(self.path) as stream:
            for *_, frame in StreamDecoder(stream).decode_frames():
                return DisplayConverter(stream, frame, BrightnessScale()).label_scale
        return 1.0, 1.0

    def count_frames(self) -> int | None:
        with open_video_stream(self.path) as stream:
            fps = float(stream.guessed_rate or DEFAULT_FPS)
            frame_count = stream.frames or round((stream.container.duration or 0) / 1e6 * fps)
            return self.selection.count_frames(frame_count, fps)

    def list_files(self) -> list[Path]:
        return [self.path]

    def _decode_frames(
        self, start: float = 0
    ) -> Iterator[tuple[int, float, Callable[[], Image.Image]]]:
        """Yield each frame's index, its time and a function that converts it, from `start` s."""
        self.errors, converter = [], None
        with open_video_stream(self.path) as stream:
            decoder = StreamDecoder(stream)
            for index, time, frame in decoder.decode_frames(start):
                if converter is None:
                    has_fixed_range = read_high_depth_values(frame) is None
                    converter = DisplayConverter(
                        stream, frame, BrightnessScale() if has_fixed_range else self._brightness
                    )
                # The caller may stop at this frame.
                self.errors = [f"{self.path} {error}" for error in decoder.errors]
                yield index, time, partial(converter.convert_frame, frame)
        if converter is None:
            raise UnreadableVideoError(f"{self.path} has no decodable frame; replace the file")
        self.errors = [f"{self.path} {error}" for error in decoder.errors]

    @cached_property
    def _brightness(self) -> BrightnessScale:
        brightness = BrightnessScale()
        with open_video_stream(self.path) as stream:
            for *_, frame in StreamDecoder(stream).decode_frames():
                if (values := read_high_depth_values(frame)) is not None:
                    brightness.extend_range(values)
        return brightness


@dataclass(eq=False)
class FrameDirectory(Video):
    """A directory of frames, in the order of the counter or timestamp in each name."""

    fps: float

    def iterate_frames(self, start: int = 0, step: int = 1) -> Iterator[VideoFrame]:
        self.errors = []
        frames = list(self._select_frames(_enumerate_frames(self.list_files(), self.fps), step))
        # Frames before `start` are read too, so that a resumed job lists their errors.
        images = map_catching_errors(
            partial(read_image, brightness=self._brightness), [path for *_, path in frames]
        )
        for (index, time, path), image in zip(frames, images, strict=True):
            if isinstance(image, DeepPoseError):
                self.errors.append(str(image))
            elif index >= start:
                yield VideoFrame(index, time, InMemoryImage(path.as_posix(), image))

    def count_frames(self) -> int:
        return self.selection.count_frames(len(self.list_files()), self.fps)

    def list_files(self) -> list[Path]:
        return sort_frame_files(find_images(self.path))

    @cached_property
    def _brightness(self) -> BrightnessScale:
        brightness, paths = BrightnessScale(), self.list_files()
        for image in map_catching_errors(partial(read_image, brightness=brightness), paths):
            if not isinstance(image, DeepPoseError) and not brightness.is_measured:
                break  # 8-bit frames need no scale
        return brightness


@dataclass(eq=False)
class InMemoryVideo(Video):
    """An iterable of images. It is consumed one frame at a time, so it may be a live camera."""

    images: Iterable[Any]
    fps: float

    def iterate_frames(self, start: int = 0, step: int = 1) -> Iterator[VideoFrame]:
        frames = _enumerate_frames(self._convert_images(), self.fps)
        for index, time, image in self._select_frames(frames, step):
            if index >= start:
                yield VideoFrame(index, time, InMemoryImage(self.path.name, image))

    def buffer_frames(self) -> None:
        end = self.selection.end  # the iterable may be endless
        frame_count = math.ceil(end * self.fps) + 1 if end < math.inf else None
        self.images = list(itertools.islice(self._convert_images(), frame_count))

    def _convert_images(self) -> Iterator[Image.Image]:
        """Convert lazily. A list or stack is measured first; an iterator is measured as it runs."""
        brightness = BrightnessScale()
        for image in self.images if isinstance(self.images, Sized) else ():
            convert_to_image(image, brightness)
            if not brightness.is_measured:
                break  # 8-bit frames need no scale
        return (convert_to_image(image, brightness) for image in self.images)


def is_video_file(path: Path) -> bool:
    """Return True if `path` has a video suffix, or FFmpeg finds more than one frame in it."""
    from av import FFmpegError

    if (suffix := path.suffix.lower()) in VIDEO_SUFFIXES:
        return True
    if suffix in NON_VIDEO_SUFFIXES or not path.is_file():
        return False
    try:
        with open_video_stream(path) as stream:
            if stream.container.format.name.endswith(NON_VIDEO_FORMATS):
                return False
            packets = (packet for packet in stream.container.demux(stream) if packet.size)
            return len(list(itertools.islice(packets, 2))) == 2
    except (UnreadableVideoError, FFmpegError, OSError):
        return False


def write_video(path: Path, frames: Iterable[tuple[float, Image.Image]]) -> None:
    """Write (time in seconds, image) pairs as H.264 in MP4, with the first's size and at time 0."""
    import av

    with av.open(str(path.absolute()), "w", "mp4") as container:
        stream = container.add_stream("libx264", DEFAULT_FPS, {"preset": "superfast", "crf": "21"})
        codec, timestamp = stream.codec_context, -1
        codec.time_base, codec.max_b_frames = OUTPUT_TIME_BASE, 0
        for time, image in frames:
            if timestamp < 0:
                size, start_time = image.size, time
                # Chroma subsampling needs even dimensions.
                codec.width, codec.height = (length + length % 2 for length in size)
            if image.size != size:  # letterbox it, to keep its aspect ratio
                image = ImageOps.pad(image, size)
            frame = av.VideoFrame.from_image(image)
            timestamp = max(round((time - start_time) / OUTPUT_TIME_BASE), timestamp + 1)
            frame.pts, frame.time_base = timestamp, OUTPUT_TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def sort_frame_files(files: Sequence[Path]) -> list[Path]:
    """Sort by the timestamp in each name or, with none, by the last number that varies."""
    for file in files:
        if not re.search("[0-9]", file.stem):
            raise UnreadableVideoError(f"{file} has no frame number; remove it from the directory")
    starts = {file: _find_timestamp(file.stem) for file in files}
    if is_timestamped := None not in starts.values():
        keys = _parse_timestamps([file.stem[starts[file] :] for file in files])
    else:
        keys = _parse_counters([file.stem for file in files])
    files_by_key: dict[tuple[int, ...], Path] = {}
    for key, file in zip(keys, files, strict=True):
        if (other_file := files_by_key.setdefault(key, file)) != file:
            raise UnreadableVideoError(
                f"{other_file} and {file} have the same frame number; separate the videos"
            )
    sorted_files = [files_by_key[key] for key in sorted(files_by_key)]
    prefixes = [file.parent / f"{file.stem[: starts[file]]}*" for file in sorted_files]
    runs = [prefix for prefix, _ in itertools.groupby(prefixes)]
    if is_timestamped and len(runs) > len(set(runs)):
        raise UnreadableVideoError(f"{runs[0]} and {runs[1]} overlap in time; separate the videos")
    return sorted_files


def _enumerate_frames(frames: Iterable[Any], fps: float) -> Iterator[tuple[int, float, Any]]:
    """Yield each of `frames` after its index and its time in seconds."""
    return ((index, round(index / fps, 6), frame) for index, frame in enumerate(frames))


def _find_timestamp(name: str) -> int | None:
    """Return the timestamp's offset in `name`. A single number counts as one, in seconds."""
    numbers = list(re.finditer("[0-9]+", name))
    match = numbers[0] if len(numbers) == 1 else TIMESTAMP.search(name)
    return match.start() if match else None


def _parse_counters(names: Sequence[str]) -> list[tuple[int, ...]]:
    """Return a sort key for each name: the last number that differs among `names`."""
    numbers = [[int(digits) for digits in re.findall("[0-9]+", name)][::-1] for name in names]
    columns = list(zip(*numbers, strict=False))
    counters = next((column for column in columns if len(set(column)) > 1), columns[0])
    return [(counter,) for counter in counters]


def _parse_timestamps(names: Sequence[str]) -> list[tuple[int, ...]]:
    """Return a sort key for each name: its numeric fields, the most significant first."""
    fields = [re.findall(r"([0-9]+)(?:\.([0-9]+))?", name) for name in names]
    fractions = [fraction for pairs in fields for _, fraction in pairs if fraction]
    width = max(map(len, fractions), default=0)
    # In take1.9 and take1.10 the digits are a counter: unpadded decimals never end in zero.
    if any(re.fullmatch("[0-9]+0", fraction) for fraction in fractions):
        width = 0
    return [
        tuple(
            int(digits or 0)
            for integer, fraction in pairs
            for digits in (integer, fraction.ljust(width, "0"))
        )
        for pairs in fields
    ]
