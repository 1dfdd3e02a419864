"""Claim: a labelling project trains to a useful model in minutes, without writing code.

    python -m experiments.custom_datasets --data DATA

Runs the commands of docs/labs.md on DeepLabCut's open-field mouse, a YOLO-pose set of salmon and
directories of yoga poses. The mouse is timed, so run nothing else at the same time.
Cost: about 25 minutes on two cores.
"""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deeppose
from deeppose.data.images.files import find_images
from deeppose.prediction.pose_classifier import NO_DETECTION_LABEL
from experiments.common import load_saved_results, make_parser, save_results

YOGA_STRIDE, MAX_UNSAMPLED_CLASS_SIZE = 5, 50


def measure_minutes(function: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    function()
    return (time.perf_counter() - start_time) / 60


def score_last_stage(run: Path, dataset_directory: Path, **options: Any) -> dict[str, float]:
    """Return the pixel errors and the OKS AP of `run`. `options` are those of `evaluate`."""
    scores = deeppose.evaluate(run, dataset_directory, **options)[-1]
    return {
        "test poses": scores["people"],
        **{name: scores["pixels"][name] for name in ("mean", "median", "rmse")},
        "AP": scores["oks"]["AP"],
        "unpredicted joints": scores["pixels"]["unpredicted"],
    }


def clear_directory(directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    return directory


def measure_mouse(data_directory: Path, runs_directory: Path) -> dict[str, Any]:
    mouse, run = data_directory / "mouse", clear_directory(runs_directory / "mouse")
    training_minutes = measure_minutes(lambda: deeppose.train("finetune", mouse, run))
    video_minutes = measure_minutes(
        lambda: deeppose.predict(
            mouse / "videos/m3v1mp4.mp4",
            run,
            effort="balanced",
            out=runs_directory / "mouse.csv",
            format="deeplabcut",
            draw=runs_directory / "labelled",
        )
    )
    scores = score_last_stage(run, mouse)
    return {"mouse": {"minutes": training_minutes, **scores, "video minutes": video_minutes}}


def measure_salmon(data_directory: Path, runs_directory: Path) -> dict[str, Any]:
    """Score a cascade with true and with detected boxes. The true boxes are the labels' bounds."""
    salmon, run = data_directory / "salmon", clear_directory(runs_directory / "salmon")
    detector_run = clear_directory(runs_directory / "salmon-detector")
    deeppose.train("finetune", salmon, run)
    deeppose.train_localiser("detector", salmon, detector_run)
    return {
        "salmon, true boxes": score_last_stage(run, salmon, box="labels"),
        "salmon, own detector": score_last_stage(run, salmon, box="auto", localiser=detector_run),
    }


def measure_student(data_directory: Path, runs_directory: Path) -> dict[str, Any]:
    """Distil the salmon model, and score the student beside the teacher's stage 1."""
    salmon, teacher_run = data_directory / "salmon", runs_directory / "salmon"
    student_run = clear_directory(runs_directory / "salmon-fast")
    deeppose.train("finetune", salmon, teacher_run, resume=True)
    deeppose.train("fast", salmon, student_run, {"teacher": teacher_run.as_posix()})
    return {
        "salmon, true boxes, stage 1": score_last_stage(
            teacher_run, salmon, box="labels", effort="fast"
        ),
        "salmon, true boxes, distilled": score_last_stage(student_run, salmon, box="labels"),
    }


def measure_yoga(data_directory: Path, runs_directory: Path) -> dict[str, Any]:
    """Classify poses, subsampling the large classes and excluding the class `no_pose`."""
    yoga, subset = data_directory / "yoga", clear_directory(runs_directory / "yoga")
    for class_directory in (path for path in yoga.glob("*/*") if path.name != "no_pose"):
        (link_directory := subset / class_directory.relative_to(yoga)).mkdir(parents=True)
        paths = find_images(class_directory)
        for path in paths[:: YOGA_STRIDE if len(paths) > MAX_UNSAMPLED_CLASS_SIZE else 1]:
            (link_directory / path.name).symlink_to(path.absolute())
    classifier = deeppose.train_classifier(subset / "train")
    test_counts = deeppose.confusion(
        subset / "test", deeppose.classify(subset / "test", classifier)
    )
    return {
        "yoga": {
            "cross-validated": summarise_confusion(classifier.about.confusion),
            "test": summarise_confusion(test_counts),
        }
    }


def summarise_confusion(counts: dict[str, dict[str, int]]) -> dict[str, float]:
    image_count = sum(sum(row.values()) for row in counts.values())
    return {
        "images": image_count,
        "accuracy": sum(row[name] for name, row in counts.items()) / image_count,
        "left out": sum(row.get(NO_DETECTION_LABEL, 0) for row in counts.values()),
    }


def main() -> None:
    measurements = {
        "mouse": measure_mouse,
        "salmon": measure_salmon,
        "student": measure_student,
        "yoga": measure_yoga,
    }
    parser = make_parser(__doc__)
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=measurements,
        help="measure only these, and keep the saved others",
    )
    args = parser.parse_args()
    for name in args.rows or measurements:
        rows = measurements[name](args.data, args.runs)
        path = save_results(__file__, load_saved_results(__file__) | rows)
    print(path.read_text())


if __name__ == "__main__":
    main()
