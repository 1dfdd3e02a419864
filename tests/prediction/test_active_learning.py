"""Suggested frames never replace, or mix with, those of another source."""

import json

import numpy as np
from PIL import Image

from deeppose.data.images.video import VideoFile
from deeppose.prediction.active_learning import Candidate, save_frames
from deeppose.utils.outputs import OutputManifest


def save_and_read_frames(output_directory, *locations):
    """Save each (source, frame index), and return the content of every image by its name."""
    manifest = OutputManifest("suggest", output_directory, force=True)
    save_frames([Candidate(*location) for location in locations], manifest)
    paths = output_directory.rglob("*.png")
    return {path.relative_to(output_directory).as_posix(): path.read_bytes() for path in paths}


def test_suggest_saves_distinct_frames_unchanged(
    run_cli, run_directory, frames, write_video, tmp_path
):
    video_path, output_directory = write_video([frames[0]] * 6 + frames[1:3]), tmp_path / "next"
    options = "--model", run_directory, "--count", 3, "--out", output_directory, "--json"
    suggestions = json.loads(run_cli("suggest", video_path, *options))
    assert sorted(suggestion["frame"] for suggestion in suggestions)[1:] == [6, 7]
    expected = next(VideoFile(video_path).iterate_frames(7)).image.image
    saved = Image.open(output_directory / "clip/img000007.png")
    np.testing.assert_equal(np.asarray(saved), np.asarray(expected))


def test_videos_with_same_name_get_separate_directories(write_video, rng, tmp_path):
    videos = []
    for day, frame_count in enumerate((4, 4, 2)):
        (tmp_path / f"day{day}").mkdir()
        frames = rng.integers(256, size=(frame_count, 16, 16, 3))
        videos.append(VideoFile(write_video(frames, f"day{day}/clip.mp4")))
    output_directory = tmp_path / "out"
    first = save_and_read_frames(output_directory, (videos[0], 3))
    second = save_and_read_frames(output_directory, (videos[1], 3), (videos[2], 0))
    assert first.items() <= second.items()
    assert set(second) == {"clip/img000003.png", "clip-2/img000003.png", "clip-3/img000000.png"}

    moved_video = VideoFile(videos[1].path.rename(tmp_path / "clip.mp4"))
    third = save_and_read_frames(output_directory, (moved_video, 1))
    assert third.keys() - second.keys() == {"clip-2/img000001.png"}


def test_images_with_same_name_get_separate_files(tmp_path):
    paths = [tmp_path / name for name in ("day1/cam/a.png", "day1/cam/a.bmp", "day2/cam/a.png")]
    for value, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), value).save(path)
    output_directory = tmp_path / "out"
    save_and_read_frames(output_directory, (paths[0], None), (paths[1], None))
    saved = save_and_read_frames(output_directory, (paths[2], None), (paths[0], None))
    values = {name: np.max(Image.open(output_directory / name)) for name in saved}
    assert values == {"cam/a.png": 0, "cam-2/a.png": 1, "cam-3/a.png": 2}
