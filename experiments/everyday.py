"""Claim: the default pipeline detects the people in everyday images, with few false positives.

    python -m experiments.everyday --data DATA

Scores the everyday set's `val` images, on which no weights were trained, and LSP's test images.
Cost: about twenty minutes of two cores.
"""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

import deeppose
from deeppose.data.records import Record
from deeppose.joint_names import reorder_joints
from deeppose.models.model import Effort
from deeppose.skeleton import COCO, LSP
from experiments.common import load_saved_results, make_parser, save_results

LEG_JOINTS = COCO.get_joint_indices(("left_knee", "right_knee", "left_ankle", "right_ankle"))


def compute_average_precision(records: list[Record], dataset: deeppose.Dataset) -> dict[str, float]:
    """Return the OKS AP of `records` on COCO's 12 limb joints, and on all its 17."""
    keypoints = np.reshape([record["keypoints"] for record in records], (len(records), -1, 3))
    metrics = {}
    for joint_names in (LSP.joints[:12], COCO.joints):
        poses = reorder_joints(keypoints, COCO.joints, joint_names).reshape(len(records), -1)
        subset_records = [
            {**record, "keypoints": pose, "joint_names": joint_names}
            for record, pose in zip(records, poses.tolist(), strict=True)
        ]
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, "poses.json")).write_text(json.dumps(subset_records))
            metrics[f"AP, {len(joint_names)} joints"] = deeppose.score(path, dataset)["oks"]["AP"]
    return metrics


def score_detected_boxes(dataset: deeppose.Dataset, effort: Effort) -> dict[str, float]:
    """Return AP, and the fractions of positive images with no pose and negative ones with one."""
    annotations = dataset.test_annotations
    assert annotations
    records = deeppose.predict(annotations.images.values(), joints="coco", effort=effort)
    predicted_paths = {Path(record["file_name"]) for record in records}
    negative_paths = [
        path
        for image_id, path in annotations.images.items()
        if image_id not in annotations.image_ids
    ]
    return compute_average_precision(records, dataset) | {
        "missed": fmean(path not in predicted_paths for path in dataset.test.indices_by_file),
        "invented": fmean(path in predicted_paths for path in negative_paths),
    }


def score_true_boxes(
    dataset: deeppose.Dataset, label_path: Path, effort: Effort
) -> dict[str, float]:
    """Return AP, and the fraction of leg joints outside the image with a confidence above 0.5.

    A leg joint counts as outside if it is unlabelled and the box reaches the bottom of the image.
    """
    content = json.loads(label_path.read_text())
    content["annotations"] = [entry for entry in content["annotations"] if entry["num_keypoints"]]
    with tempfile.TemporaryDirectory() as directory:
        (box_path := Path(directory, "boxes.json")).write_text(json.dumps(content))
        records = deeppose.predict(dataset.test.files, box=box_path, joints="coco", effort=effort)
    annotations, is_confident = dataset.test_annotations, []
    assert annotations
    tight_boxes = annotations.boxes[annotations.has_keypoints_mask]
    for record in records:
        rows = dataset.test.indices_by_file[Path(record["file_name"])]
        row = rows[np.abs(dataset.test.boxes[rows] - record["bbox"]).sum(axis=1).argmin()]
        if tight_boxes[row, 1] + tight_boxes[row, 3] > 0.98 * record["image_size"][1]:
            is_confident += [
                record["keypoints"][3 * joint + 2] > 0.5
                for joint in LEG_JOINTS
                if not dataset.test.mask[row, joint]
            ]
    metrics = compute_average_precision(records, dataset)
    return metrics | {"sure of legs out of frame": fmean(is_confident)}


def score_lsp(lsp_directory: Path, effort: Effort) -> dict[str, float]:
    scores = deeppose.evaluate("shipped:everyday", lsp_directory, effort=effort)[-1]
    return {"PCP mean4": scores["pcp"]["mean4"], "PDJ@0.2": scores["pdj"]["0.2"]["mean"]}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", nargs="+", help="measure only these, and keep the saved others")
    args = parser.parse_args()
    everyday = deeppose.load_dataset(args.data / "everyday")
    label_path = args.data / "everyday/annotations/person_keypoints_val.json"
    efforts: tuple[Effort, ...] = "fast", "balanced", "full"
    measurements: dict[str, Callable[[], dict[str, float]]] = {
        **{
            f"auto, {effort}": partial(score_detected_boxes, everyday, effort)
            for effort in efforts[:2]
        },
        **{
            f"true boxes, {effort}": partial(score_true_boxes, everyday, label_path, effort)
            for effort in efforts
        },
        **{f"LSP, {effort}": partial(score_lsp, args.data / "lsp", effort) for effort in efforts},
    }
    for name in args.rows or measurements:
        path = save_results(__file__, load_saved_results(__file__) | {name: measurements[name]()})
    print(path.read_text())


if __name__ == "__main__":
    main()
