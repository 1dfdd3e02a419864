"""Selecting frames by time and stride, with and without seeking."""

import itertools
from datetime import timedelta
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from deeppose.data.images.decoding import StreamDecoder, open_video_stream
from deeppose.data.images.frame_selection import FrameSelection, parse_time
from deeppose.data.images.video import (
    FrameDirectory,
    InMemoryVideo,
    UnreadableVideoError,
    VideoFile,
)
from deeppose.errors import ArgumentError

GRADIENT = np.add.outer(np.arange(32) * 3, np.arange(128) ** 2 // 40).astype(np.uint8)
OPEN_GOP = {"x264-params": "keyint=10:min-keyint=10:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}


def encode_variable_rate_clip(path, codec, options, first_pts):
    """Write 40 frames at 25 frames a second, with a pause of 0.2 s after frame 5."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, {"g": "10"} | options)
        stream.codec_context.width = stream.codec_context.height = 32
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for index in range(40):
            frame = av.VideoFrame.from_ndarray(GRADIENT[:, index : index + 32].copy(), "gray")
            frame.pts, frame.time_base = first_pts + index + 5 * (index > 5), Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def describe_frames(video):
    return [(*frame[:2], frame.image.image.tobytes()) for frame in video.iterate_frames()]


@pytest.mark.parametrize(
    ("name", "codec", "options", "first_pts", "can_seek"),
    [
        ("a.mp4", "libx264", OPEN_GOP, 0, True),
        ("edit-list.mp4", "libx264", {}, -3, True),
        ("a.mkv", "libx264", OPEN_GOP, 7, True),
        ("a.webm", "libvpx-vp9", {"deadline": "realtime"}, 0, True),
        ("mjpeg.avi", "mjpeg", {}, 0, True),
        ("a.avi", "libx264", {}, 0, False),
        ("a.ts", "libx264", {}, 0, False),
    ],
)
def test_selection_matches_sequential_decoding(tmp_path, name, codec, options, first_pts, can_seek):
    encode_variable_rate_clip(path := tmp_path / name, codec, options, first_pts)
    all_frames = describe_frames(VideoFile(path))
    for start in (0.01, 0.56, 0.6, 0.98, 1.0, 1.3):
        video = VideoFile(path, selection=FrameSelection(start, 1.6, 3))
        expected = [frame for frame in all_frames if start <= frame[1] < 1.6][::3]
        assert describe_frames(video) == expected and video.errors == []
    with open_video_stream(path) as stream:
        first_index = next(StreamDecoder(stream).decode_frames(1.3))[0]
    assert first_index >= 15 if can_seek else first_index == 0
    with pytest.raises(UnreadableVideoError, match=f"last frame at {all_frames[-1][1]:g} s"):
        describe_frames(VideoFile(path, selection=FrameSelection(start=60)))


def test_directory_and_endless_iterable_keep_source_indices(tmp_path):
    for index in range(10):
        Image.fromarray(GRADIENT).save(tmp_path / f"{index}.png")
    (tmp_path / "0.png").write_text("corrupt, but not selected")
    selection = FrameSelection(0.3, 0.8, 2)
    directory = FrameDirectory(tmp_path, 10, selection=selection)
    iterable = InMemoryVideo(Path("video"), itertools.repeat(GRADIENT), 10, selection=selection)
    iterable.buffer_frames()
    for video in (directory, iterable):
        assert [frame[:2] for frame in video.iterate_frames()] == [(3, 0.3), (5, 0.5), (7, 0.7)]
        assert [frame[0] for frame in video.iterate_frames(start=4)] == [5, 7]
    assert directory.errors == [] and directory.count_frames() == 3
    with pytest.raises(UnreadableVideoError, match="no frame between"):
        describe_frames(FrameDirectory(tmp_path, 10, selection=FrameSelection(0.31, 0.32)))


def test_parse_time_accepts_common_notations():
    values = [90.5, np.float32(90.5), timedelta(seconds=90.5), "90.5", " 90.5 s", "1:30.5"]
    values += ["0:01:30.5", "00:01:30,500", "1m30.5s", "1 min 30.5 s", "1M30S500ms", "90500ms"]
    assert {parse_time(value, "start") for value in values} == {90.5}
    assert {parse_time(value, "start") for value in ("90:00", "1:30:00", "1.5h", 5400)} == {5400}


@pytest.mark.parametrize(
    "options",
    [
        *({"start": text} for text in ("", " ", "-1", "1:75", "1:75:00", "1,000", "1:2:3:4", "s")),
        *({"end": value} for value in (0, -1, float("nan"), "inf", [1])),
        *({"stride": value} for value in (0, -1, 1.5, "2")),
        {"start": "1:00", "end": 10},
    ],
)
def test_invalid_selection_names_its_parameter(options):
    with pytest.raises(ArgumentError, match=f"`{[*options][-1]}="):
        FrameSelection.from_options(**{"start": None, "end": None, "stride": 1} | options)
