"""Prediction on videos, frame by frame."""

import itertools
import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

from deeppose.data.images.camera import Camera
from deeppose.data.images.frame_selection import FrameSelection, Time
from deeppose.data.images.video import DEFAULT_FPS, FrameDirectory, InMemoryVideo, Video
from deeppose.data.records import Poses, Record
from deeppose.detection.localiser import Localiser
from deeppose.errors import ArgumentError
from deeppose.models.model import Effort, Model
from deeppose.prediction.box_providers import BoxOption
from deeppose.prediction.journal import Journal, read_file_state
from deeppose.prediction.pipeline import Pipeline
from deeppose.prediction.sides import correct_sides
from deeppose.prediction.skipped import report_skipped
from deeppose.prediction.smoothing import smooth_tracks_causally
from deeppose.prediction.sources import Images, find_camera, find_sources
from deeppose.prediction.tracking import Tracker, TrackerState
from deeppose.utils.hashing import make_cache_key
from deeppose.utils.prefetch import prefetch_iterator
from deeppose.utils.progress import make_progress_bar

logger = logging.getLogger(__name__)

CHUNK_SIZE = 30  # frames for each journal entry


def stream(
    video: Images,
    model: Model | str | Path | None = None,
    box: BoxOption = "auto",
    *,
    fps: float | None = None,
    start: Time | None = None,
    end: Time | None = None,
    stride: int = 1,
    smooth: bool = False,
    people: int | None = None,
    joints: str | None = None,
    effort: Effort | None = None,
    localiser: Localiser | str | Path | None = None,
    include_images: bool = False,
) -> Iterator[Poses]:
    """Track poses through one video, and yield each frame's result as soon as it is ready.

    A result depends on no later frame. A frame of an iterable is requested only after the previous
    frame's result has been yielded, so the iterable can be a live source.

    Args:
        video: A video file, a directory of frames, an iterable of arrays or Pillow images, or the
            index of a [camera](video.md#cameras), which records until Ctrl-C or `end`.
        model: As in `predict`.
        box: As in `predict`, except that it cannot be a file.
        fps: The frame rate of a directory or an iterable. The default is 30.
        start: As in `predict`.
        end: As in `predict`.
        stride: As in `predict`.
        smooth: Smooth each track with a [causal filter](video.md#smoothing), which lags slightly.
        people: The maximum number of simultaneous tracks.
        joints: As in `predict`.
        effort: As in `predict`.
        localiser: As in `predict`.
        include_images: Add each frame to its result, as the Pillow image `image`, to draw on.

    Yields:
        A `Poses` for each frame, with its index `frame`, its `time` in seconds, and `records`.

    Example:
        ```python
        for poses in deeppose.stream("clip.mp4", smooth=True):
            print(poses.time, [record["track"] for record in poses.records])
        ```
    """
    selection = FrameSelection.from_options(start, end, stride)
    is_file = isinstance(video, str | Path) and not Path(video).is_dir()
    sources = find_camera(video, fps) or find_sources(
        video, fps if is_file or fps is not None else DEFAULT_FPS
    )
    if len(sources.videos) != 1:
        raise ArgumentError(
            "`video` must be one video file, one directory of frames, an iterable of images or a "
            "camera's index"
        )
    sources.select_frames(selection)
    pipeline = Pipeline.from_options(
        model, box, max_instances=people, joints=joints, effort=effort, localiser=localiser
    )
    tracker = Tracker(pipeline)
    with closing(_track_frames(sources.videos[0], tracker, 0, include_images)) as raw_frames:
        frames = correct_sides(raw_frames, pipeline.skeleton, lookahead=0)
        yield from smooth_tracks_causally(frames) if smooth else frames
    report_skipped([*sources.errors, *sources.videos[0].errors])


def track_video(video: Video, pipeline: Pipeline, journal: Journal) -> str:
    """Add the poses of the frames that `journal` lacks, and return their key in `journal`."""
    fps = video.fps if isinstance(video, FrameDirectory | InMemoryVideo) else None
    file_states = map(read_file_state, video.list_files())
    key = make_cache_key(pipeline.cache_key, video.path, fps, video.selection, *file_states)
    start, saved_count, tracker = 0, 0, Tracker(pipeline)
    for entry in journal.read_entries(key):
        start, tracker.state = entry["next_frame"], TrackerState(**entry["state"])
        saved_count += len(entry["frames"])
    if isinstance(video, Camera):
        logger.info("recording from camera %d; press Ctrl-C to stop and save", video.index)
    with (
        make_progress_bar(
            video.path.name, video.count_frames() or 0, initial=saved_count, unit="frame"
        ) as bar,
        closing(_track_frames(video, tracker, start)) as frames,
    ):
        while chunk := list(itertools.islice(frames, CHUNK_SIZE)):
            journal.add_entry(
                key,
                {
                    "frames": [poses._asdict() for poses in chunk],
                    "next_frame": (chunk[-1].frame or 0) + 1,
                    "state": tracker.state.model_dump(),
                },
            )
            bar.update(len(chunk))
    return key


def read_video_poses(journal: Journal, key: str) -> Iterator[Poses]:
    """Yield the poses of each frame that `track_video` saved under `key`."""
    for entry in journal.read_entries(key):
        for frame in entry["frames"]:
            yield Poses(**frame | {"records": list(map(Record, frame["records"]))})


def _track_frames(
    video: Video, tracker: Tracker, start: int, include_images: bool = False
) -> Generator[Poses, None, None]:
    """Decode one frame ahead, unless the source may be live."""
    frames = video.iterate_frames(start)
    for frame in frames if isinstance(video, InMemoryVideo | Camera) else prefetch_iterator(frames):
        poses = Poses(frame.image.name, tracker.track_frame(frame), frame.frame_index, frame.time)
        yield poses._replace(image=frame.image.image) if include_images else poses
