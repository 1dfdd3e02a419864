"""The default models' accuracy and speed beside MediaPipe and YOLO, from image files to poses.

    python -m benchmarks.compare_lsp --data DATA --weights yolo11n-pose.pt --python PYTHON

Each method gets LSP's 1,000 test images, in interleaved chunks of 500. Our initial box is the full
image; the baselines also detect the person. YOLO's input is 256 pixels. Its weights are AGPL, and
are used only for this comparison. MediaPipe is installed into RUNS, and needs Python 3.12 or older.
--rows selects rows, and the others keep their saved results. Cost: about 12 minutes on two cores,
of which `full` takes six.
"""

import json
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

import deeppose
from benchmarks import baselines
from benchmarks.common import add_rows_option, list_supported_precisions
from deeppose.evaluation.scores import score_poses
from deeppose.joint_names import reorder_joints
from deeppose.models.model import Effort
from deeppose.runtime.devices import tune_process
from deeppose.skeleton import COCO, LSP
from experiments.common import load_saved_results, make_parser, save_results

CHUNK_SIZE, YOLO_INPUT_SIZE = 500, 256
MIN_CHUNK_SECONDS = 20  # one pass of a fast method is too short to time reliably
SMALL_IMAGE_COUNT = 8
ROWS, MEDIAPIPE_ROW = ["mediapipe", "yolo", *get_args(Effort)], "MediaPipe, two processes"
MISSING_POSE = np.full((len(LSP), 2), np.nan)


def predict_with_deeppose(effort: Effort, paths: Sequence[Path]) -> list[np.ndarray]:
    records = deeppose.predict(paths, box="image", effort=effort)
    return [np.reshape(record["keypoints"], (-1, 3))[:, :2] for record in records]


def predict_with_mediapipe(
    workers: Sequence[subprocess.Popen], paths: Sequence[Path]
) -> list[np.ndarray]:
    """Return poses in LSP's skeleton, with NaN for the neck and the head top."""
    return [
        np.vstack([limb_joints, MISSING_POSE[:2]]) if limb_joints else MISSING_POSE
        for limb_joints in baselines.query_workers(workers, paths)
    ]


def predict_with_yolo(
    workers: Sequence[subprocess.Popen], paths: Sequence[Path]
) -> list[np.ndarray]:
    """Return each image's highest-scoring pose, in LSP's skeleton."""
    top_poses = (np.array(poses[:1]) for poses in baselines.query_workers(workers, paths))
    return [
        reorder_joints(pose, COCO.joints, LSP.joints)[0] if pose.size else MISSING_POSE
        for pose in top_poses
    ]


def main() -> None:
    parser = add_rows_option(baselines.add_yolo_options(make_parser(__doc__)), ROWS)
    parser.add_argument("--small", action="store_true", help="check it on a few training images")
    args = parser.parse_args()
    tune_process()  # as the command line does
    dataset = deeppose.load_dataset(args.data / "lsp")
    instances = dataset.train.take(range(SMALL_IMAGE_COUNT)) if args.small else dataset.test
    runners: dict[str, baselines.Runner] = {}
    if "mediapipe" in args.rows:
        workers = baselines.start_mediapipe(args.runs / "mediapipe")
        runners[MEDIAPIPE_ROW] = partial(predict_with_mediapipe, workers)
    if "yolo" in args.rows:
        for name, workers in baselines.start_yolo(args, YOLO_INPUT_SIZE).items():
            runners[name] = partial(predict_with_yolo, workers)
    precision = list_supported_precisions()[-1]  # which the bundled models select
    for effort in (effort for effort in get_args(Effort) if effort in args.rows):
        runners[f"--effort {effort}, {precision}"] = partial(predict_with_deeppose, effort)

    measurements = baselines.run_interleaved(
        runners, instances.files, CHUNK_SIZE, 0 if args.small else MIN_CHUNK_SECONDS
    )
    results = {}
    for name, measurement in measurements.items():
        poses = np.array(measurement.results)
        results[name] = {
            "images/s": measurement.images_per_second,
            "PCP mean4": score_poses(poses, instances, LSP).means["pcp"]["mean4"],
            "found": np.isfinite(poses).any(axis=(1, 2)).mean(),
        }
    for row in results.values() if MEDIAPIPE_ROW in results else ():
        row["ratio to MediaPipe"] = row["images/s"] / results[MEDIAPIPE_ROW]["images/s"]
    print(json.dumps(results, indent=1))
    if not args.small:
        saved = {} if {*args.rows} == {*ROWS} else load_saved_results(__file__)
        save_results(__file__, saved | results, mediapipe=baselines.MEDIAPIPE_VERSION)


if __name__ == "__main__":
    main()
