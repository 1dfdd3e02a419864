import json

import numpy as np
import pytest
import scipy.io

from deeppose import Dataset, People, Skeleton, load_dataset, score
from deeppose.errors import DataError
from deeppose.evaluation.prediction_files import read_predictions


@pytest.fixture
def dataset(synthetic_directory):
    return load_dataset(synthetic_directory)


def make_records(instances):
    return [
        {
            "file_name": f"C:\\data\\{file.name}",
            "bbox": box.tolist(),
            "keypoints": np.c_[pose, np.ones(len(pose))].ravel().tolist(),
        }
        for file, box, pose in zip(instances.files, instances.boxes, instances.poses, strict=True)
    ]


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_array_is_read_in_any_axis_order(dataset, tmp_path, axes):
    array = dataset.test.poses.transpose(axes)
    np.save(tmp_path / "p.npy", array)
    scipy.io.savemat(tmp_path / "p.mat", {"anything": array, "seconds": 3})
    (tmp_path / "p.JSON").write_bytes(json.dumps(array.tolist()).encode("utf-8-sig"))
    for name in ("p.npy", "p.mat", "p.JSON"):
        np.testing.assert_array_equal(
            read_predictions(tmp_path / name, dataset).poses, dataset.test.poses
        )


def test_records_are_matched_by_file_name(dataset, tmp_path):
    (tmp_path / "p.json").write_text(
        json.dumps(make_records(dataset.test)[::-1] + make_records(dataset.train))
    )
    assert score(tmp_path / "p.json", dataset)["auc"]["mean"] == 1


def test_instances_in_one_image_are_matched_by_box(real_data_directory, tmp_path):
    flic = load_dataset(real_data_directory / "flic-labels")
    (tmp_path / "p.json").write_text(json.dumps(make_records(flic.test)[::-1]))
    assert score(tmp_path / "p.json", flic)["pdj"]["0.1"]["mean"] == 1


def test_image_without_record_is_a_miss(dataset, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(make_records(dataset.test)[1:]))
    assert score(tmp_path / "p.json", dataset)["pdj"]["0.2"]["mean"] == pytest.approx(30 / 31)


def score_sticks(tmp_path, instances, predictions):
    """Return the AUC of vertical sticks, given as (image name, x) and (name, x, confidence)."""
    files, positions = zip(*instances, strict=True)
    poses = np.array([[[x, 0], [x, 100]] for x in positions])
    boxes, mask = np.full((len(files), 4), np.nan), np.ones((len(files), 2))
    test = People([tmp_path / name for name in files], boxes, poses, mask)
    dataset = Dataset("sticks", "raw", Skeleton.from_joint_count(2), test.take([]), test)
    records = [{"file_name": name, "keypoints": [x, 0, c, x, 100, c]} for name, x, c in predictions]
    (tmp_path / "p.json").write_text(json.dumps(records))
    return score(tmp_path / "p.json", dataset)["auc"]["mean"]


def test_records_are_matched_by_path_suffix(tmp_path):
    instances = [("a/img/1.jpg", 0), ("b/img/1.jpg", 500)]
    predictions = [("/far/b/img/1.jpg", 500, 1), ("D:\\a\\img\\1.jpg", 0, 1)]
    assert score_sticks(tmp_path, instances, predictions) == 1

    instances = [("val/img/1.jpg", 0), ("val/img/2.jpg", 0)]
    predictions = [("train/img/1.jpg", 0, 1), ("/far/val/img/2.jpg", 0, 1)]
    assert score_sticks(tmp_path, instances, predictions) == 0.5
    with pytest.raises(DataError, match=r"a/1\.jpg"):
        score_sticks(tmp_path, instances, [("a/1.jpg", 0, 1), ("b/1.jpg", 0, 1)])


def test_prediction_matches_at_most_one_instance(tmp_path):
    assert score_sticks(tmp_path, [("1.jpg", 4), ("1.jpg", 0)], [("1.jpg", 0, 1)]) == 0.5


def test_instance_takes_highest_scored_nearby_pose(tmp_path):
    predictions = [("1.jpg", 0, 0.1), ("1.jpg", 10, 0.5), ("1.jpg", 900, 0.9)]
    assert score_sticks(tmp_path, [("1.jpg", 0)], predictions) == pytest.approx(0.5)


def test_nan_prediction_for_one_instance_is_a_miss(dataset):
    poses = dataset.test.poses.copy()
    poses[0] = np.nan
    scores = score(poses, dataset)
    assert scores["pcp"]["mean4"] == scores["pdj"]["0.2"]["mean"] == pytest.approx(30 / 31)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[[1, 2]]", "1x2.* 31 .* 14 joints"),
        ("[[1, 2], [3]]", "array of numbers"),
        ('{"a": 1}', "record 1"),
        ("[", "JSON"),
        ('[{"keypoints": []}]', "record 1 needs 'file_name'"),
        ('[{"file_name": "a", "keypoints": [1]}]', "record 1"),
        (json.dumps([{"file_name": "a", "keypoints": [1] * 42}]), "no record of a test image"),
    ],
)
def test_malformed_predictions_raise_data_error(dataset, tmp_path, content, message):
    (tmp_path / "p.json").write_text(content)
    with pytest.raises(DataError, match=message):
        score(tmp_path / "p.json", dataset)


def test_pickled_array_is_rejected(dataset, tmp_path):
    np.save(tmp_path / "p.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(DataError, match=r"p\.npy"):
        score(tmp_path / "p.npy", dataset)
