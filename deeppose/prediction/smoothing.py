"""Smoothing tracks: a centred filter, which adds no lag, and a causal one for live use."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from deeppose.data.records import Poses, Record, round_to_list

KEYPOINT_KEYS = ("keypoints", "face")  # of a record: flat x, y and confidence
WINDOW_RADIUS = 4  # frames on each side
# The causal filter. Speeds are in lengths of the box's longer side per second.
MIN_CUTOFF_HZ = 1.0
CUTOFF_HZ_PER_SPEED = 15.0
SPEED_CUTOFF_HZ = 2.0
MAX_GAP_SECONDS = 1.0  # a track's filter restarts after a longer gap


class _FilterState(NamedTuple):
    time: float
    points: Float[np.ndarray, "joints 2"]
    velocities: Float[np.ndarray, "joints 2"]


def smooth_tracks(frames: Iterable[Poses]) -> Iterator[Poses]:
    """Yield one video's `frames` with smoothed keypoints, with one window in memory at a time."""
    padding = [Poses("", [])] * WINDOW_RADIUS
    window = deque[Poses](maxlen=2 * WINDOW_RADIUS + 1)
    for frame in itertools.chain(padding, frames, padding):
        window.append(frame)
        if len(window) == window.maxlen:
            tracks: dict[int, dict[int, Record]] = {}
            for offset, poses in enumerate(window, -WINDOW_RADIUS):
                for record in poses.records:
                    tracks.setdefault(record["track"], {})[offset] = record
            centre = window[WINDOW_RADIUS]
            yield centre._replace(
                records=[_fit_record(tracks[record["track"]]) for record in centre.records]
            )


def smooth_tracks_causally(frames: Iterable[Poses]) -> Iterator[Poses]:
    """Yield each of `frames` with smoothed keypoints, before the next one is requested.

    This is the One Euro filter (Casiez et al., 2012): a low-pass filter whose cutoff rises with
    each joint's speed, so that a slow joint has little jitter and a fast one little lag.
    """
    states: dict[int, _FilterState] = {}  # by track id
    for frame in frames:
        time, records = frame.time or 0, []
        states = {key: item for key, item in states.items() if time - item.time <= MAX_GAP_SECONDS}
        for record in frame.records:
            points = read_keypoints(record)[:, :2]
            state = _FilterState(time, points, np.zeros_like(points))
            if (previous := states.get(record["track"])) and (duration := time - previous.time):
                steps = points - previous.points
                velocities = previous.velocities + _compute_gain(SPEED_CUTOFF_HZ, duration) * (
                    steps / duration - previous.velocities
                )
                speeds = np.linalg.norm(velocities, axis=1, keepdims=True) / max(record["bbox"][2:])
                gains = _compute_gain(MIN_CUTOFF_HZ + CUTOFF_HZ_PER_SPEED * speeds, duration)
                state = _FilterState(time, previous.points + gains * steps, velocities)
            states[record["track"]] = state
            records.append(_replace_points(record, state.points))
        yield frame._replace(records=records)


def read_keypoints(record: Record) -> Float[np.ndarray, "joints 3"]:
    """Return x, y and confidence for the joints of "keypoints", and then for those of "face"."""
    return np.reshape([x for key in KEYPOINT_KEYS for x in record.get(key, ())], (-1, 3))


def replace_keypoints(record: Record, keypoints: Float[np.ndarray, "joints 3"]) -> Record:
    """Return `record` with `keypoints`, which are in the order of `read_keypoints`."""
    values, length = round_to_list(keypoints), len(record["keypoints"])
    face = {"face": values[length:]} if "face" in record else {}
    return Record(record, keypoints=values[:length], **face)


def _replace_points(record: Record, points: Float[np.ndarray, "joints 2"]) -> Record:
    return replace_keypoints(record, np.c_[points, read_keypoints(record)[:, 2]])


def _compute_gain(cutoff_hz: float | np.ndarray, duration: float) -> float | np.ndarray:
    """Return the weight of the newest sample in a first-order low-pass filter."""
    return 1 / (1 + 1 / (2 * np.pi * cutoff_hz * duration))


def _fit_record(track: Mapping[int, Record]) -> Record:
    """Smooth `track[0]`, given the records of its track by their offset in frames.

    A quadratic in time is fitted to each joint, weighted by confidence and by a tricube kernel.
    This is a Savitzky-Golay filter that allows for missing frames and uneven timestamps. Motion at
    constant acceleration is unchanged.
    """
    if len(track) <= 3:
        return track[0]
    keypoints = np.stack(list(map(read_keypoints, track.values())), axis=1)
    times = np.array([other["time"] - track[0]["time"] for other in track.values()])
    offsets = np.array(list(track)) / (WINDOW_RADIUS + 2)
    root_weights = np.sqrt(keypoints[..., 2:] * (1 - np.abs(offsets[:, None]) ** 3) ** 3)
    powers = np.vander(times / max(np.abs(times).max(), 1e-9), 3, increasing=True)
    coefficients = np.linalg.pinv(root_weights * powers) @ (root_weights * keypoints[..., :2])
    return _replace_points(track[0], coefficients[:, 0])
