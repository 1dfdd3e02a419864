"""`predict --format coco-results` and `evaluate --box FILE.json`, against pycocotools."""

import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO as CocoIndex
from pycocotools.cocoeval import COCOeval

import deeppose
from deeppose.data.readers.detections import read_detections
from deeppose.data.readers.image_ids import complete_image_ids
from deeppose.joint_names import reorder_joints
from deeppose.skeleton import COCO, LSP

IMAGE_IDS = [70, 3, 12, 1, 55, 8]  # unrelated to the files' names


@pytest.fixture
def coco_files(synthetic_directory, tmp_path):
    """The paths of labels and of boxes. The last image has no instance, and a box of score 0.01."""
    instances = deeppose.load_dataset(synthetic_directory).test.take(range(len(IMAGE_IDS)))
    poses = reorder_joints(instances.poses, LSP.joints, COCO.joints)
    keypoints = np.dstack([np.nan_to_num(poses), 2 * np.isfinite(poses[..., 0])])
    box = {"category_id": 1, "bbox": [9, 9, 70, 130]}
    annotation = box | {"area": 1e5, "iscrowd": 0, "num_keypoints": 12}
    labels = {
        "info": {},
        "categories": [{"id": 1, "name": "person", "keypoints": COCO.joints}],
        "images": [
            {"id": image_id, "file_name": str(path)}
            for image_id, path in zip(IMAGE_IDS, instances.files, strict=True)
        ],
        "annotations": [
            annotation
            | {"id": image_id, "image_id": image_id, "keypoints": points.ravel().tolist()}
            for image_id, points in zip(IMAGE_IDS[:-1], keypoints, strict=False)
        ],
    }
    boxes = [
        box | {"image_id": image_id, "score": score}
        for image_id, score in [(70, 0.3), (70, 0.9), (3, 0.6), (12, 0.1), (1, 0.7), (8, 0.01)]
    ]
    boxes += [
        box | {"image_id": 3, "score": 0.8, "bbox": [40, 5, 20, 30]},
        box | {"image_id": 999, "score": 1},  # of another split
    ]
    for name, content in {"labels.json": labels, "boxes.json": boxes}.items():
        (tmp_path / name).write_text(json.dumps(content))
    return tmp_path / "labels.json", tmp_path / "boxes.json"


def test_submission_loads_in_pycocotools_and_has_the_scores_of_evaluate(
    run_cli, run_directory, synthetic_directory, coco_files, tmp_path, caplog
):
    (labels_path, boxes_path), out = coco_files, tmp_path / "results.json"
    options = "--box", boxes_path, "--format", "coco-results", "--image-info", labels_path
    run_cli("predict", synthetic_directory, "--model", run_directory, *options, "--out", out)
    assert "the model has no nose" in caplog.text
    results = json.loads(out.read_text())
    assert sorted(entry["image_id"] for entry in results) == [1, 3, 3, 8, 12, 70]
    assert {(*entry, entry["category_id"], len(entry["keypoints"])) for entry in results} == {
        ("image_id", "category_id", "keypoints", "score", 1, 51)
    }
    (entry,) = (entry for entry in results if entry["image_id"] == 70)
    confidence = [value for value in entry["keypoints"][2::3] if value > 0.2]
    assert entry["score"] == pytest.approx(0.9 * np.mean(confidence))

    truth = CocoIndex(labels_path)
    evaluator = COCOeval(truth, truth.loadRes(str(out)), "keypoints")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    scores = deeppose.evaluate(run_directory, labels_path, "test-only", box=boxes_path)[-1]
    expected = dict(
        zip(("AP", "AP50", "AP75", "APL", "AR"), evaluator.stats[[0, 1, 2, 4, 5]], strict=True)
    )
    assert scores["oks"] == pytest.approx(expected) and 0 < expected["AP"] < 1
    assert (scores["images"], scores["detection"]) == (6, {"missed": 0.2, "invented": 1})

    options = "--data", labels_path, "--protocol", "test-only", "--box", boxes_path
    stdout = run_cli("evaluate", run_directory, *options, "--limit", 2)
    assert "2 test poses" in stdout and "first 2 of 6" in stdout and "OKS-NMS" in stdout


def test_image_id_comes_from_known_ids_or_else_from_coco_file_name():
    paths = list(
        map(Path, ["000000000785.jpg", "COCO_test2015_000000000014.jpg", "0.jpg", "9.jpg"])
    )
    assert list(complete_image_ids(paths, {paths[3]: 4}).values()) == [785, 14, 0, 4]
    with pytest.raises(deeppose.DataError, match="both have the id 785"):
        complete_image_ids([paths[0], Path("other/785.png")], {})


def test_box_ids_are_resolved_by_listed_ids_or_else_by_coco_file_name(tmp_path):
    entries = [{"image_id": image_id, "bbox": [0, 0, 9, 9]} for image_id in (14, 14, 5)]
    (path := tmp_path / "boxes.json").write_text(json.dumps(entries))
    file = tmp_path / "COCO_val2014_000000000014.jpg"
    assert read_detections(path, [file], COCO).scores == {file: [1, 1]}
    assert read_detections(path, [file], COCO, paths_by_id={"5": file}).scores == {file: [1]}


def test_missing_ids_are_reported_before_anything_is_written(
    run_failing_cli, run_directory, synthetic_directory, coco_files, tmp_path
):
    (labels_path, boxes_path), out = coco_files, tmp_path / "results.json"
    image = synthetic_directory / "images/im0001.jpg"
    argv = "predict", image, "--model", run_directory, "--box", "image", "--out", out
    assert "--format coco-results" in run_failing_cli(*argv, "--image-info", labels_path)
    argv += "--format", "coco-results"
    assert "--image-info" in run_failing_cli(*argv)
    assert "no 'images'" in run_failing_cli(*argv, "--image-info", boxes_path)
    assert "none of these" in run_failing_cli(*argv, "--image-info", labels_path)
    assert not out.exists()
