import csv
import json

import numpy as np
import pytest
from PIL import Image

import deeppose
from deeppose.data.images.video import VideoFile
from deeppose.data.records import Poses, Record
from deeppose.errors import ArgumentError
from deeppose.prediction import videos
from deeppose.prediction.smoothing import smooth_tracks, smooth_tracks_causally
from deeppose.prediction.tracking import Tracker


def test_csv_and_overlay_keep_video_timestamps(
    run_cli, run_directory, frames, write_video, tmp_path
):
    times_ms = [500, 540, 580, 900, 910, 1000]
    video_path, out = write_video(frames[:6], "=clip.mp4", times_ms), tmp_path / "poses.csv"
    options = "--model", run_directory, "--out", out, "--draw", tmp_path, "--stages"
    for _ in range(2):  # the second run must not read the overlay as an input
        run_cli("predict", tmp_path, *options)
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert [(row["frame"], row["stage"], row["track"]) for row in rows[2:4]] == [
        ("1", "1", "0"),
        ("1", "2", "0"),
    ]
    expected_times = [(time - 500) / 1000 for time in times_ms]
    assert [float(row["time"]) for row in rows[::2]] == expected_times
    first_record = next(deeppose.stream(video_path, run_directory)).records[0]
    assert float(rows[1]["left_wrist_y"]) == first_record.joints["left_wrist"][1]
    overlay_frames = list(VideoFile(tmp_path / "=clip.mp4.pose.mp4").iterate_frames())
    assert [frame.time for frame in overlay_frames] == expected_times
    assert overlay_frames[0].image.image.size == (128, 96)


@pytest.mark.parametrize("name", ["clip.mp4", "image.png"])
def test_overlay_is_not_replaced_by_other_source_of_same_name(
    model, frames, write_video, save_image, tmp_path, caplog, name
):
    def draw_source(index, directory_name):
        (tmp_path / directory_name).mkdir(exist_ok=True)
        if name.endswith(".mp4"):
            path = write_video([frames[index]] * 2, f"{directory_name}/{name}")
        else:
            path = save_image(frames[index], f"{directory_name}/{name}")
        deeppose.predict(path, model, "image", draw=tmp_path / "overlays")
        return {path.name: path.read_bytes() for path in tmp_path.glob("overlays/*.pose.*")}

    first = draw_source(0, "day1")
    second = draw_source(1, "day2")
    (new_name,) = second.keys() - first.keys()
    assert first.items() < second.items() and new_name in caplog.text
    assert draw_source(1, "day2").keys() == draw_source(0, "moved").keys() == second.keys()
    assert len(draw_source(2, "day1")) == 3  # other content at the first source's path


@pytest.mark.parametrize("quarter_turns", [1, 2, -1])
def test_rotation_tag_is_applied(frames, write_video, quarter_turns):
    rotated_frames = [np.rot90(frame, -quarter_turns) for frame in frames[:3]]
    video = VideoFile(write_video(rotated_frames, rotation=90 * quarter_turns))
    for frame, expected in zip(video.iterate_frames(), frames, strict=False):
        assert np.abs(np.asarray(frame.image.image) - expected.astype(int)).mean() < 8


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_truncated_video_gives_frames_before_truncation(
    model, frames, write_video, tmp_path, name, options
):
    path = write_video(frames * 5, name, **options)
    all_records = deeppose.predict(path, model)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    records = deeppose.predict(path, model, out=tmp_path / "poses.json")
    assert 20 < len(records) < 40 and records[:-1] == all_records[: len(records) - 1]
    assert name in (tmp_path / "poses.skipped.txt").read_text()


def test_cli_rejects_unreadable_video_and_invalid_formats(run_failing_cli, run_directory, tmp_path):
    (path := tmp_path / "clip.mp4").write_text("<html>")
    argv = "predict", path, "--model", run_directory, "--out", tmp_path / "poses.json"
    assert "clip.mp4" in run_failing_cli(*argv)
    assert "--format coco" in run_failing_cli(*argv, "--format", "coco")
    assert ".csv" in run_failing_cli(*argv, "--format", "deeplabcut")


def test_selected_frames_keep_source_index_and_time(
    run_cli, run_directory, model, frames, write_video, tmp_path
):
    path, out = write_video(frames), tmp_path / "poses.csv"
    options = "--start", "0:00.1", "--end", "400ms", "--stride", "2", "--smooth", "--out", out
    run_cli("predict", path, "--model", run_directory, *options, "--draw", tmp_path, "--draw-boxes")
    expected = [(3, 0.12), (5, 0.2), (7, 0.28), (9, 0.36)]
    rows = csv.DictReader(out.read_text().splitlines())
    assert [(int(row["frame"]), float(row["time"])) for row in rows] == expected
    overlay_frames = VideoFile(tmp_path / "clip.mp4.pose.mp4").iterate_frames()
    assert [frame.time for frame in overlay_frames] == [0, 0.08, 0.16, 0.24]
    streamed = deeppose.stream(path, model, start=0.1, end=0.4, stride=2)
    assert [(poses.frame, poses.time) for poses in streamed] == expected


@pytest.mark.parametrize("options", [{"start": 1}, {"stride": 2}, {"draw_scores": True}])
def test_inapplicable_option_is_rejected(model, frames, options):
    with pytest.raises(ArgumentError, match=f"`{next(iter(options))}`"):
        deeppose.predict(frames[0], model, **options)


def test_interrupted_video_resumes_after_last_chunk(
    model, frames, write_video, tmp_path, monkeypatch
):
    path, out = write_video(frames * 2), tmp_path / "poses.json"
    track_frame, frame_indices = Tracker.track_frame, []

    def interrupt_seventh_frame(tracker, frame):
        frame_indices.append(frame.frame_index)
        if len(frame_indices) == 7:
            raise KeyboardInterrupt
        return track_frame(tracker, frame)

    options = {"smooth": True, "start": 0.04, "end": 0.72, "stride": 2}
    expected = deeppose.predict(path, model, **options)
    monkeypatch.setattr(videos, "CHUNK_SIZE", 5)
    monkeypatch.setattr(Tracker, "track_frame", interrupt_seventh_frame)
    with pytest.raises(KeyboardInterrupt):
        deeppose.predict(path, model, out=out, **options)
    assert deeppose.predict(path, model, out=out, each=len, **options) == []
    assert frame_indices[7:] == [11, 13, 15, 17] and json.loads(out.read_text()) == expected


def test_frame_directory_and_lazy_iterable_give_same_poses(model, frames, tmp_path):
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"cam2_{index}.png")
    records, requested_frames = deeppose.predict(tmp_path, model, fps=1), []
    assert (records[10]["file_name"][-11:], records[10]["time"]) == ("cam2_10.png", 10)
    lazy_frames = (requested_frames.append(frame) or frame for frame in frames)
    for poses in deeppose.stream(lazy_frames, model, fps=1):
        assert len(requested_frames) == poses.frame + 1
        assert poses.records[0]["keypoints"] == records[poses.frame]["keypoints"]
    assert len(requested_frames) == 12


def test_smoothing_reduces_noise_without_lag(rng):
    times = np.cumsum(rng.uniform(0.02, 0.05, 200))
    parabola = 100 + 400 * times[:, None] ** 2 + np.zeros(2)

    def smooth_points(points):
        records = [
            Record(frame=5 * index, time=time, track=0, keypoints=[*point, 0.9])
            for index, (time, point) in enumerate(zip(times, points, strict=True))
        ]
        frames = smooth_tracks(Poses("", [record]) for record in records)
        return np.array([poses.records[0]["keypoints"][:2] for poses in frames])

    np.testing.assert_allclose(smooth_points(parabola), parabola, atol=0.002)
    assert (smooth_points(parabola + rng.normal(0, 1, parabola.shape)) - parabola).std() < 0.65


def test_causal_smoothing_reduces_noise_with_under_one_frame_of_lag(rng):
    def smooth_points(points):
        requested_indices = []

        def iterate_frames():
            for index, point in enumerate(points):
                requested_indices.append(index)
                keypoints = [*point, 0.9]
                record = Record(track=0, bbox=[0, 0, 100, 200], keypoints=keypoints, face=keypoints)
                yield Poses("", [record], index, index / 30)

        for poses in smooth_tracks_causally(iterate_frames()):
            (record,) = poses.records
            assert requested_indices[-1] == poses.frame and record["face"] == record["keypoints"]
            yield record["keypoints"][:2]

    assert np.std(list(smooth_points(rng.normal(0, 1, (200, 2))))) < 0.55
    line = np.arange(30)[:, None] * np.array([5.0, 0])
    assert np.abs(list(smooth_points(line)) - line).max() < 5
