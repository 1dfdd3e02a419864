"""Claim: tracks are stable, key frames cost little accuracy, and left and right rarely swap.

    python -m experiments.video --data DATA [--aisle FILE] [--seconds S]

Neither video has labels. In DATA/video/sports.mp4 an athlete jumps in front of the sun; he is
track 0, and is visible in every frame. Jitter is a joint's distance from the midpoint of its
positions in the two adjacent frames, so it includes true acceleration. Deviation is its distance
from the result of refining every frame, where that is confident, up to a swap of sides.

FILE is store-aisle-detection.mp4 of github.com/intel-iot-devkit/sample-videos (CC BY 4.0). For
four seconds from 32.5 s, five shoppers have their backs to the camera, so a left shoulder to the
right of the right one is a swap. The constants of `prediction.sides` and `prediction.propagation`
were chosen on these two videos. Cost: about two minutes on two cores.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import deeppose
from deeppose.geometry import compute_distance
from deeppose.prediction import propagation, sides, videos
from deeppose.prediction.smoothing import smooth_tracks, smooth_tracks_causally
from deeppose.runtime.devices import tune_process
from deeppose.skeleton import LSP
from experiments.common import make_parser, save_results

ATHLETE_TRACK_ID, MIN_CONFIDENCE = 0, 0.5
AISLE_START_SECONDS, AISLE_SECONDS, AISLE_STRIDE = 32.5, 4, 3  # 20 frames a second
WOMAN_POSITION = np.array([400, 195])  # in the first frame; she wears a green top
SWAP_COSTS = (1.0, sides.SWAP_COST_PER_SECOND, 4.0)
KEY_FRAME_INTERVALS = (0.09, 0.29)  # beside the default


def track_without_correction(path: Path, **options: Any) -> list[deeppose.Poses]:
    """Return the tracker's results, with the sides that the networks gave."""
    with patch.object(videos, "correct_sides", lambda frames, *_, **__: frames):
        return list(deeppose.stream(path, **options))


def read_athlete_keypoints(frames: Iterable[deeppose.Poses]) -> np.ndarray:
    """Return (frames, joints, 3), with NaN in the frames that lack the athlete's track."""
    missing_keypoints = np.full(3 * len(LSP), np.nan)
    tracks = [{item["track"]: item["keypoints"] for item in frame.records} for frame in frames]
    keypoints = [by_id.get(ATHLETE_TRACK_ID, missing_keypoints) for by_id in tracks]
    return np.reshape(keypoints, (len(tracks), -1, 3))


def measure_track_stability(
    frames: Sequence[deeppose.Poses], reference: np.ndarray
) -> dict[str, float]:
    keypoints = read_athlete_keypoints(frames)
    poses = keypoints[..., :2]
    jitter = compute_distance(poses[1:-1], (poses[:-2] + poses[2:]) / 2)
    matched = np.array(
        [sides.match_sides(*pair, LSP) for pair in zip(poses, reference, strict=True)]
    )
    deviations = compute_distance(matched, reference[..., :2])[reference[..., 2] > MIN_CONFIDENCE]
    return {
        "frames on one track": float(np.isfinite(poses[:, 0, 0]).mean()),
        "median jitter": float(np.nanmedian(jitter)),
        "90th-percentile jitter": float(np.nanpercentile(jitter, 90)),
        "median deviation": float(np.nanmedian(deviations)),
        "90th-percentile deviation": float(np.nanpercentile(deviations, 90)),
    }


def count_swaps(frames: Sequence[deeppose.Poses]) -> dict[str, int]:
    """Count the poses that face the camera, on the tracks that start in the first frame."""
    distances = {
        record["track"]: compute_distance(np.nanmean(record.xy, axis=0), WOMAN_POSITION)
        for record in frames[0].records
    }
    tracks: dict[int, list[bool]] = {track_id: [] for track_id in distances}
    for record in (record for frame in frames for record in frame.records):
        left_x, right_x = (record.joints[f"{side}_shoulder"][0] for side in ("left", "right"))
        tracks.get(record["track"], []).append(bool(left_x > right_x))
    woman = tracks[min(distances, key=distances.__getitem__)]
    return {
        "poses of the woman in green": len(woman),
        "of those, swapped": sum(woman),
        "poses of everyone": sum(map(len, tracks.values())),
        "swapped": sum(map(sum, tracks.values())),
    }


def compare_stability(path: Path, seconds: float | None) -> dict[str, Any]:
    def track_athlete(key_frame_interval: float, **options: Any) -> list[deeppose.Poses]:
        with patch.object(propagation, "KEY_FRAME_INTERVAL_SECONDS", key_frame_interval):
            return track_without_correction(path, people=1, end=seconds, **options)

    every_frame = list(sides.correct_sides(track_athlete(0), LSP))
    raw_frames = track_athlete(propagation.KEY_FRAME_INTERVAL_SECONDS)
    frames = list(sides.correct_sides(raw_frames, LSP))
    variants = {
        "default": frames,
        "--smooth": smooth_tracks(frames),
        "stream(smooth=True)": smooth_tracks_causally(sides.correct_sides(raw_frames, LSP, 0)),
        "sides not corrected": raw_frames,
        "stage 2 on every frame": every_frame,
        **{
            f"stage 2 every {interval} s": sides.correct_sides(track_athlete(interval), LSP)
            for interval in KEY_FRAME_INTERVALS
        },
        "--effort fast": sides.correct_sides(track_athlete(0, effort="fast"), LSP),
    }
    reference = read_athlete_keypoints(every_frame)
    return {name: measure_track_stability([*item], reference) for name, item in variants.items()}


def compare_swaps(path: Path, seconds: float | None) -> dict[str, Any]:
    end = AISLE_START_SECONDS + min(seconds or AISLE_SECONDS, AISLE_SECONDS)
    frames = track_without_correction(path, start=AISLE_START_SECONDS, end=end, stride=AISLE_STRIDE)
    results = {"sides not corrected": count_swaps(frames)}
    for cost in SWAP_COSTS:
        suffix = "" if cost == sides.SWAP_COST_PER_SECOND else f", swap cost {cost}"
        with patch.object(sides, "SWAP_COST_PER_SECOND", cost):
            results[f"predict{suffix}"] = count_swaps([*sides.correct_sides(frames, LSP)])
            results[f"stream{suffix}"] = count_swaps([*sides.correct_sides(frames, LSP, 0)])
    return results


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--aisle", type=Path, help="(default: DATA/video/store-aisle-detection.mp4)"
    )
    parser.add_argument("--seconds", type=float, help="use this much of each video; save nothing")
    args = parser.parse_args()
    tune_process()
    aisle_path = args.aisle or args.data / "video/store-aisle-detection.mp4"
    results = {
        "video_sides": compare_swaps(aisle_path, args.seconds),
        "video": compare_stability(args.data / "video/sports.mp4", args.seconds),
    }
    for name, table in results.items():
        print(table if args.seconds else save_results(__file__, table, name).read_text())


if __name__ == "__main__":
    main()
