"""A camera as the source. FFmpeg's `lavfi` test pattern replaces the capture device."""

import json
import signal
import threading
import time
from pathlib import Path

import av
import pytest

import deeppose
from deeppose.data.images import camera
from deeppose.data.images.video import VideoFile
from deeppose.errors import ArgumentError, MediaError
from deeppose.prediction.sources import find_camera
from deeppose.prediction.tracking import Tracker


@pytest.fixture
def fake_camera(monkeypatch):
    def open_test_pattern(index):
        return av.open("testsrc=size=64x96:rate=50,realtime", "r", "lavfi")

    monkeypatch.setattr(camera, "open_camera", open_test_pattern)


def test_ctrl_c_ends_recording_and_keeps_results(
    fake_camera, run_cli, run_failing_cli, run_directory, tmp_path, monkeypatch
):
    track_frame, frame_indices = Tracker.track_frame, []

    def interrupt_fourth_frame(tracker, frame):
        frame_indices.append(frame.frame_index)
        if len(frame_indices) == 4:
            signal.raise_signal(signal.SIGINT)
        return track_frame(tracker, frame)

    monkeypatch.setattr(Tracker, "track_frame", interrupt_fourth_frame)
    monkeypatch.chdir(tmp_path)
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    argv = "predict", "0", "--model", run_directory, "--box", "image", "--out", "poses.json"
    run_cli(*argv, "--draw", "overlays", "--smooth")
    assert signal.signal(signal.SIGINT, original_handler) is signal.default_int_handler
    records = json.loads(Path("poses.json").read_text())
    assert [record["frame"] for record in records] == frame_indices and len(records) == 4
    (overlay_path,) = tmp_path.glob("overlays/camera-0-*.pose.mp4")
    assert len(list(VideoFile(overlay_path).iterate_frames())) == 4
    assert "--force" in run_failing_cli(*argv)  # a recording cannot be repeated


def test_stream_skips_frames_while_consumer_is_busy(fake_camera, model):
    thread_count = threading.active_count()
    frames = deeppose.stream(0, model, "image", stride=2, smooth=True, include_images=True)
    first = next(frames)
    time.sleep(0.3)
    second = next(frames)
    frames.close()
    assert second.frame > first.frame + 2 and second.frame % 2 == 0
    assert second.time == pytest.approx(second.frame / 50) and second.image.size == (64, 96)
    assert threading.active_count() <= thread_count
    assert list(deeppose.stream(0, model, "image", end=0.1))[-1].frame == 4


def test_file_named_like_an_index_is_not_a_camera(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("0").touch()
    assert find_camera(["0"], None) is None and find_camera(Path("1"), None) is None
    assert [find_camera(source, None).videos[0].index for source in (0, "1", ["2"])] == [0, 1, 2]
    for source, fps in ((["1", "clip.mp4"], None), (1, 30)):
        with pytest.raises(ArgumentError):
            find_camera(source, fps)


def test_missing_camera_raises_media_error(model, monkeypatch):
    def raise_not_found(*arguments):
        raise FileNotFoundError(2, "No such file or directory")

    monkeypatch.setattr(av, "open", raise_not_found)
    with pytest.raises(MediaError, match="camera 3 cannot be opened"):
        deeppose.predict(3, model, "image")
