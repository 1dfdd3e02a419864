"""Selecting a video's frames by time and stride, and parsing the times that users write."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self, TypeVar

from deeppose.data.images.decoding import UnreadableVideoError
from deeppose.errors import ArgumentError

Time = float | str | timedelta  # seconds, or text such as "1:30" or "1m30s"
TimedFrame = TypeVar("TimedFrame", bound=tuple[int, float, Any])  # index, time, content

_NUMBER = r"\d+\.?\d*|\.\d+"
# Each pattern's groups are hours, minutes, seconds and, optionally, milliseconds.
_TIME_PATTERNS = (
    r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]?\d(?:[.,]\d+)?)",  # subtitles have a decimal comma
    rf"(?:({_NUMBER})h)?(?:({_NUMBER})m(?:in)?)?(?:({_NUMBER})s)?(?:({_NUMBER})ms)?",
    rf"()()({_NUMBER})",
)


@dataclass(frozen=True)
class FrameSelection:
    """Every `stride`-th frame from the first one at or after `start`, until before `end`."""

    start: float = 0  # in seconds from the video's first frame
    end: float = math.inf
    stride: int = 1

    @classmethod
    def from_options(cls, start: Time | None, end: Time | None, stride: int) -> Self:
        """Validate and convert the options of `predict` and `stream`."""
        start_seconds = 0 if start is None else parse_time(start, "start")
        end_seconds = math.inf if end is None else parse_time(end, "end")
        if end_seconds <= start_seconds:
            raise ArgumentError(
                f"`end={end}` must be after `start={start or 0}`; it is a time, not a duration"
            )
        if not isinstance(stride, Integral) or not 1 <= stride < 2**31:
            raise ArgumentError(f"`stride={stride}` must be a positive integer number of frames")
        return cls(start_seconds, end_seconds, int(stride))

    def select_frames(self, frames: Iterable[TimedFrame], path: Path) -> Iterator[TimedFrame]:
        """Yield the selected `frames` of the video at `path`. None after `end` is requested."""
        last_time, counter = None, itertools.count()
        for frame in frames:
            if (last_time := frame[1]) >= self.end:
                break
            if last_time >= self.start and next(counter) % self.stride == 0:
                yield frame
        if last_time is not None and not next(counter):
            raise UnreadableVideoError(
                f"{path} has its last frame at {last_time:g} s; give an earlier `start`"
                if last_time < self.start
                else f"{path} has no frame between `start` and `end`; give a longer interval"
            )

    def count_frames(self, frame_count: int, fps: float) -> int:
        """Return how many of `frame_count` frames are selected, if they are evenly spaced."""
        stop = math.ceil(min(frame_count, self.end * fps))
        return len(range(math.ceil(min(self.start * fps, stop)), stop, self.stride))


def parse_time(value: Time, parameter: str) -> float:
    """Return `value` in seconds. `parameter` is its name, for the error message."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str) and (text := re.sub(r"(?<=[a-z]) +| +(?=[a-z])", "", value.lower())):
        matches = (re.fullmatch(pattern, text.strip(), re.ASCII) for pattern in _TIME_PATTERNS)
        if (match := next(filter(None, matches), None)) and match[0]:
            fields = (float((field or "0").replace(",", ".")) for field in match.groups())
            seconds = sum(x * unit for x, unit in zip(fields, (3600, 60, 1, 1e-3), strict=False))
    if isinstance(seconds, Real) and 0 <= float(seconds) < math.inf:
        return round(float(seconds), 6)  # as frames' times are
    raise ArgumentError(
        f"`{parameter}={value}` must be a time from the video's first frame, such as 90.5, 1:30.5, "
        "0:01:30 or 1m30s"
    )
