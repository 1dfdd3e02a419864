"""OKS scores are compared with pycocotools' results on the same files."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from deeppose import load_dataset, score
from deeppose.data.annotations import CocoPredictions
from deeppose.data.readers.detections import read_detections
from deeppose.data.record_writers import serialise_coco, serialise_pose_map, serialise_records
from deeppose.data.records import Record
from deeppose.errors import DataError
from deeppose.evaluation.oks import score_oks
from deeppose.skeleton import COCO as COCO_SKELETON

JOINTS = list(COCO_SKELETON.joints)


def generate_coco_files(seed, category_ids=(1,)):
    """Return labels (with crowds, keypoint-free instances and empty images) and results."""
    rng = np.random.default_rng(seed)
    image_ids = rng.permutation(120)[:30].tolist()
    annotations, results = [], []

    def add_result(image_id, category_id, pose, error):
        points = np.c_[pose + rng.normal(0, error, pose.shape), rng.uniform(0.01, 1, 17)]
        entry = {
            "image_id": image_id,
            "category_id": category_id,
            "keypoints": points.ravel().tolist(),
        }
        results.append(entry | {"score": round(rng.random(), 1)})  # with many ties

    for image_id in image_ids:
        for _ in range(rng.integers(4)):
            corner, category_id = rng.uniform(0, 500, 2), int(rng.choice(category_ids))
            pose, visibility = corner + rng.uniform(0, 100, (17, 2)), rng.integers(3, size=(17, 1))
            visibility *= rng.random() > 0.2
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": category_id,
                    "keypoints": (np.c_[pose, visibility] * (visibility > 0)).ravel().tolist(),
                    "num_keypoints": int((visibility > 0).sum() * (rng.random() > 0.05)),
                    "bbox": [*corner, 100, 100],
                    "area": rng.uniform(3000, 12000),
                    "iscrowd": int(rng.random() < 0.15),
                }
            )
            for _ in range(rng.integers(3)):
                add_result(image_id, category_id, pose, rng.uniform(1, 6 * category_id))
        for _ in range(25 if image_id == image_ids[0] else rng.integers(2)):  # pycocotools keeps 20
            add_result(image_id, int(rng.choice(category_ids)), rng.uniform(0, 600, (17, 2)), 1)
    labels = {
        "images": [
            {"id": image_id, "file_name": f"clip{image_id}/1.jpg"} for image_id in image_ids
        ],
        "categories": [
            {"id": category_id, "name": f"category {category_id}", "keypoints": JOINTS}
            for category_id in category_ids
        ],
        "annotations": annotations,
    }
    return labels, results


@pytest.fixture
def save_json(tmp_path):
    def write_file(content, name="results.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write_file


def compute_expected_oks(labels, results, image_ids=None, sigmas=None):
    truth = COCO()
    truth.dataset = json.loads(json.dumps(labels))
    truth.createIndex()
    keys = "image_id", "category_id", "keypoints", "score"  # with a "bbox", areas would be its own
    results = [{key: entry[key] for key in keys} for entry in results]
    evaluator = COCOeval(truth, truth.loadRes(json.loads(json.dumps(results))), "keypoints")
    evaluator.params.imgIds = image_ids or evaluator.params.imgIds
    if sigmas is not None:
        evaluator.params.kpt_oks_sigmas = sigmas
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert evaluator.stats[0] > 0
    scores = dict(zip(("AP", "AP50", "AP75", "APM", "APL", "AR"), evaluator.stats, strict=False))
    return pytest.approx(scores, abs=1e-12)


def load_test_only(labels, save_json):
    return load_dataset(save_json(labels, "labels.json"), "test-only")


@pytest.mark.parametrize(
    ("seed", "category_ids"), [(0, (1,)), (1, (1,)), (2, (1, 3)), (3, (2, 1, 5))]
)
def test_results_list_matches_pycocotools(save_json, seed, category_ids):
    labels, results = generate_coco_files(seed, category_ids)
    scores = score(save_json(results), load_test_only(labels, save_json))
    assert scores["oks"] == compute_expected_oks(labels, results)


def test_held_out_split_matches_pycocotools_on_its_images(save_json):
    labels, results = generate_coco_files(4)
    dataset = load_dataset(save_json(labels, "labels.json"))
    test_images, train_images = dataset.test_annotations.images, dataset.train_annotations.images
    all_ids = sorted(image["id"] for image in labels["images"])
    assert sorted(map(int, [*test_images, *train_images])) == all_ids
    expected = compute_expected_oks(labels, results, [*map(int, test_images)])
    assert score(save_json(results), dataset)["oks"] == expected


def test_nan_joint_is_a_miss_and_its_instance_is_scored(save_json):
    labels, results = generate_coco_files(0)
    dataset = load_test_only(labels, save_json)
    for result in results:
        result["keypoints"][0] = 50_000
    expected = compute_expected_oks(labels, results)
    for result in results:
        result["keypoints"][0] = float("nan")
    actual = score(save_json(results), dataset)["oks"]
    # A NaN joint is outside the bounds that give a pose's area, unlike a distant one.
    assert actual | {key: expected.expected[key] for key in ("APM", "APL")} == expected


def test_array_predictions_are_ranked_by_mean_confidence(save_json, rng):
    labels, _ = generate_coco_files(2, (1, 3))
    dataset = load_test_only(labels, save_json)
    entries = [a for a in labels["annotations"] if any(a["keypoints"]) and not a["iscrowd"]]
    poses = dataset.test.poses + rng.normal(0, 4, dataset.test.poses.shape)
    points = np.dstack([poses, rng.random(poses.shape[:2])])
    results = [
        entry | {"keypoints": keypoints.ravel().tolist(), "score": keypoints[:, 2].mean()}
        for entry, keypoints in zip(entries, points, strict=True)
    ]
    points[0] = np.nan  # no prediction for the first instance
    assert score(points, dataset)["oks"] == compute_expected_oks(labels, results[1:])


def test_output_formats_keep_ids_and_score_equally(save_json, rng):
    labels, _ = generate_coco_files(2, (1, 3))
    dataset = load_test_only(labels, save_json)
    files = list(dict.fromkeys(dataset.test.files))
    detections = read_detections(save_json(labels, "labels.json"), files, dataset.skeleton)
    records = [
        {
            "file_name": str(file),
            "bbox": box.round(3).tolist(),
            "keypoints": np.c_[pose + rng.normal(0, 4, (17, 2)), rng.random(17)].ravel().tolist(),
            "score": rng.random(),
            "present": [1] * 17,
            "image_size": [640, 640],
        }
        for file, box, pose in zip(
            dataset.test.files, dataset.test.boxes, dataset.test.poses, strict=True
        )
    ]
    records = list(map(Record, records))
    outputs = {"records": "".join(serialise_records(records))}
    for name, serialise in {"coco": serialise_coco, "map": serialise_pose_map}.items():
        outputs[name] = serialise(records, dataset.skeleton, detections)
    scores = {name: score(save_json(text), dataset) for name, text in outputs.items()}
    assert scores["coco"] == scores["records"]
    assert scores["coco"]["oks"] == compute_expected_oks(
        labels, json.loads(outputs["coco"])["annotations"]
    )
    assert 0 < scores["map"]["pdj"]["0.2"]["mean"] < scores["coco"]["pdj"]["0.2"]["mean"]

    single_category = load_test_only(labels | {"categories": labels["categories"][1:]}, save_json)
    generated_id_scores = score(
        save_json(serialise_coco(records, dataset.skeleton, None)), single_category
    )
    assert generated_id_scores == score(save_json(outputs["records"]), single_category)


def test_joint_subset_is_scored_by_name(save_json):
    labels, results = generate_coco_files(1)
    truth = load_test_only(labels, save_json).test_annotations
    for entry in labels["annotations"] + results:
        entry["keypoints"] = entry["keypoints"][15:]
        entry["num_keypoints"] = entry.get("num_keypoints") and any(entry["keypoints"])
    predictions = CocoPredictions(
        np.array([str(result["image_id"]) for result in results]),
        np.array(["1"] * len(results)),
        np.reshape([result["keypoints"] for result in results], (-1, 12, 3))[:, ::-1, :2],
        np.array([result["score"] for result in results]),
    )
    sigmas = Params("keypoints").kpt_oks_sigmas
    np.testing.assert_allclose(COCO_SKELETON.oks_sigmas, sigmas)
    expected = compute_expected_oks(labels, results, sigmas=sigmas[5:])
    assert score_oks(predictions, truth, JOINTS[:4:-1], sigmas[:4:-1]) == expected


def test_results_with_unknown_ids_are_rejected(save_json):
    labels, results = generate_coco_files(0)
    with pytest.raises(DataError, match="999"):
        score(save_json([results[0] | {"image_id": 999}]), load_test_only(labels, save_json))
    with pytest.raises(DataError, match="no record of a test image"):
        score(save_json([results[0] | {"category_id": 7}]), load_test_only(labels, save_json))
