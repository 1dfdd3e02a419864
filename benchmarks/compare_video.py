"""Frames per second from a video file to poses, beside MediaPipe Pose's video mode.

    python -m benchmarks.compare_video --data DATA [--mediapipe ENVIRONMENT]

MediaPipe tracks one person on one core; two processes, each given the whole video, use both cores.
Each method is warmed up first, and its time includes decoding.
Cost: about a minute and a half on two cores.
"""

import json
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import deeppose
from benchmarks.baselines import MEDIAPIPE_VERSION, read_response, start_mediapipe
from deeppose.runtime.devices import tune_process
from experiments.common import make_parser, save_results


def count_deeppose_poses(video_path: str, **options: Any) -> list[int]:
    """Return the number of poses in each frame. `options` are those of `stream`."""
    return [len(frame.records) for frame in deeppose.stream(video_path, **options)]


def count_mediapipe_poses(workers: list[subprocess.Popen], video_path: str) -> list[int]:
    """Return the number of poses in each frame, for each of `workers` in turn."""
    for worker in workers:
        print(json.dumps(video_path), file=worker.stdin, flush=True)
    return [bool(pose) for worker in workers for pose in read_response(worker)]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--mediapipe", type=Path, help="its virtual environment (default: RUNS/mediapipe)"
    )
    args = parser.parse_args()
    tune_process()  # as the command line does
    video_path = str(args.data / "video/sports.mp4")
    workers = start_mediapipe(args.mediapipe or args.runs / "mediapipe")
    runners: dict[str, Callable[[str], list[int]]] = {
        "MediaPipe": partial(count_mediapipe_poses, workers[:1]),
        "MediaPipe, two processes": partial(count_mediapipe_poses, workers),
        "--effort fast --people 1": partial(count_deeppose_poses, effort="fast", people=1),
        "--people 1": partial(count_deeppose_poses, people=1),
        "--effort fast": partial(count_deeppose_poses, effort="fast"),
        "default": count_deeppose_poses,
    }
    count_mediapipe_poses(workers, video_path)
    for effort in ("fast", "balanced"):  # long enough for every network and detector to run
        count_deeppose_poses(video_path, effort=effort, end=0.5)
    results = {}
    for name, runner in runners.items():
        start_time = time.perf_counter()
        pose_counts = runner(video_path)
        results[name] = {
            "frames/s": len(pose_counts) / (time.perf_counter() - start_time),
            "poses a frame": sum(pose_counts) / len(pose_counts),
        }
    print(save_results(__file__, results, mediapipe=MEDIAPIPE_VERSION).read_text())


if __name__ == "__main__":
    main()
