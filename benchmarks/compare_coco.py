"""OKS AP and time of the whole pipeline on COCO val2017, beside YOLO11n-pose on the same photos.

    python -m benchmarks.compare_coco --data DATA --weights yolo11n-pose.pt --python PYTHON

DATA/coco has val2017 in COCO's layout. PYTHON has ultralytics, onnx and onnxruntime. Every sixth
photo of people is scored, by pycocotools. Our time is that of the whole command, with the disk
caches filled. YOLO's is once warm, in the faster of one and two onnxruntime processes.

--rows selects rows, and the others keep their saved results; time ratios need `yolo` in the same
run. With --labels, --images or --stride, nothing is saved. Cost: about 15 minutes on two cores, of
which `true-boxes` takes eight.
"""

import argparse
import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pycocotools.coco import COCO

from benchmarks import baselines
from benchmarks.common import add_rows_option, measure_process
from experiments.common import load_saved_results, make_parser, save_results
from experiments.photo_pipeline import CocoResults, Metrics, list_posed_images, score_results

LABELS, IMAGES, IMAGE_STRIDE = "coco/annotations/person_keypoints_val2017.json", "coco/val2017", 6
WARM_UP_IMAGE_COUNT = 48  # enough to compile the batched programs; one image compiles the others
YOLO_DEFAULT_THRESHOLD, YOLO_INPUT_SIZE = 0.25, 640


class Row(NamedTuple):
    """The options of one `predict` command."""

    name: str
    effort: str
    is_submission: bool = False  # with --format coco-results
    has_true_boxes: bool = False


ROWS = {
    "default": Row("predict", "balanced"),
    "default-results": Row("predict --effort balanced --format coco-results", "balanced", True),
    "fast": Row("predict --effort fast", "fast"),
    "fast-results": Row("predict --effort fast --format coco-results", "fast", True),
    "true-boxes": Row("predict --effort full, true boxes", "full", True, True),
}


def run_predict(row: Row, labels: COCO, paths: dict[int, Path]) -> tuple[CocoResults, float]:
    """Run the command of `row` on `paths`, by image id. Return its results and its seconds."""
    with tempfile.TemporaryDirectory() as directory:
        labels_path, output_path = Path(directory, "labels.json"), Path(directory, "poses.json")
        annotations = labels.loadAnns(labels.getAnnIds(list(paths)))
        subset = {
            "images": labels.loadImgs(list(paths)),
            "annotations": [entry for entry in annotations if entry["num_keypoints"]],
        }
        labels_path.write_text(json.dumps(labels.dataset | subset))
        options: list[object] = ["--joints", "coco", "--effort", row.effort, "--out", output_path]
        if row.is_submission:
            options += "--format", "coco-results", "--image-info", labels_path
        if row.has_true_boxes:
            options += "--box", labels_path
        seconds = measure_process(["-m", "deeppose", "predict", *paths.values(), *options]).seconds
        results = json.loads(output_path.read_text())
    if not row.is_submission:
        image_ids = {path.name: image_id for image_id, path in paths.items()}
        results = [
            {key: record[key] for key in ("keypoints", "score")}
            | {"image_id": image_ids[Path(record["file_name"]).name], "category_id": 1}
            for record in results
        ]
    return results, seconds


def measure_deeppose(row: Row, labels: COCO, paths: dict[int, Path]) -> Metrics:
    if not row.has_true_boxes:  # that row has no target for its time
        posed_ids = list_posed_images(labels, paths)
        for count in (WARM_UP_IMAGE_COUNT, 1):
            run_predict(row, labels, {key: paths[key] for key in posed_ids[:count]})
    results, seconds = run_predict(row, labels, paths)
    return score_results(labels, results, list(paths)) | {"ms a photo": 1e3 * seconds / len(paths)}


def measure_yolo(args: argparse.Namespace, labels: COCO, paths: dict[int, Path]) -> dict[str, Any]:
    """Return YOLO's two rows. It is timed at its default threshold, under onnxruntime."""
    worker_path = Path(__file__).with_name("yolo_coco_worker.py")
    with tempfile.TemporaryDirectory() as directory:
        index_path, results_path = Path(directory, "index.json"), Path(directory, "results.json")
        index_path.write_text(json.dumps(paths, default=str))
        command = [args.python, worker_path, args.weights, index_path, results_path]
        subprocess.run(command, check=True)
        results = json.loads(results_path.read_text())
    runners: dict[str, baselines.Runner] = {
        name: partial(baselines.query_workers, workers)
        for name, workers in baselines.start_yolo(args, YOLO_INPUT_SIZE).items()
        if "onnxruntime" in name
    }
    measurements = baselines.run_interleaved(runners, list(paths.values()), len(paths))
    milliseconds = 1e3 / max(item.images_per_second for item in measurements.values())
    results_by_name = {
        "YOLO11n-pose, every detection": results,
        "YOLO11n-pose, default threshold": [
            result for result in results if result["score"] >= YOLO_DEFAULT_THRESHOLD
        ],
    }
    return {
        name: score_results(labels, results, list(paths)) | {"ms a photo": milliseconds}
        for name, results in results_by_name.items()
    }


def main() -> None:
    parser = add_rows_option(baselines.add_yolo_options(make_parser(__doc__)), ["yolo", *ROWS])
    parser.add_argument("--labels", default=LABELS, help="a COCO keypoint file, relative to DATA")
    parser.add_argument("--images", default=IMAGES, help="its images' directory, relative to DATA")
    parser.add_argument("--stride", type=int, default=IMAGE_STRIDE, help="between scored photos")
    args = parser.parse_args()
    labels = COCO(args.data / args.labels)
    paths = {
        image_id: args.data / args.images / labels.imgs[image_id]["file_name"]
        for image_id in sorted(labels.imgToAnns)[:: args.stride]
    }
    results = measure_yolo(args, labels, paths) if "yolo" in args.rows else {}
    yolo_milliseconds = next((metrics["ms a photo"] for metrics in results.values()), None)
    for row in (row for key, row in ROWS.items() if key in args.rows):
        results[row.name] = measure_deeppose(row, labels, paths)
    for metrics in results.values() if yolo_milliseconds else ():
        metrics["time ratio"] = metrics["ms a photo"] / yolo_milliseconds
    print(json.dumps(results, indent=1))
    if (args.labels, args.images, args.stride) == (LABELS, IMAGES, IMAGE_STRIDE):
        save_results(__file__, load_saved_results(__file__) | results)


if __name__ == "__main__":
    main()
