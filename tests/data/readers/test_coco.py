import json

import numpy as np
import pytest

from deeppose import DataError, load_dataset, score
from deeppose.data.images.path_resolver import ImagePathResolver
from deeppose.data.readers.coco import read_coco
from deeppose.skeleton import COCO


def make_minimal_labels(joints=("a", "b"), **annotation):
    points = [10, 20, 2, 50, 50, 2][: 3 * len(joints)]
    return {
        "images": [
            {"id": image_id, "file_name": f"{image_id}.jpg", "width": 64, "height": 48}
            for image_id in (1, 2)
        ],
        "categories": [{"id": 1, "name": "fish", "keypoints": joints}],
        "annotations": [{"id": 1, "image_id": 1, "keypoints": points} | annotation],
    }


@pytest.fixture
def load_labels(tmp_path):
    def write_and_load(content):
        (tmp_path / "labels.json").write_text(json.dumps(content))
        return load_dataset(tmp_path / "labels.json", "test-only")

    return write_and_load


def test_zero_size_box_is_treated_as_absent(load_labels):
    zero_box, no_box = (
        load_labels(make_minimal_labels(bbox=[0, 0, 0, 0], area=0, num_keypoints=0)),
        load_labels(make_minimal_labels()),
    )
    assert np.isnan(zero_box.test.boxes).all()
    assert zero_box.test_annotations.areas.tolist() == [40 * 30]
    assert score(zero_box.test.poses + 1, zero_box) == score(no_box.test.poses + 1, no_box)
    assert score(zero_box.test.poses, zero_box)["oks"]["AP"] == pytest.approx(1)


def test_all_annotations_and_stated_sizes_are_retained(tmp_path):
    content = make_minimal_labels(bbox=[1, 2, 30, 40])
    content["annotations"].append({"id": 1, "image_id": 1, "bbox": [5, 6, 7, 8]})
    labels = read_coco(tmp_path / "labels.json", content, ImagePathResolver([], tmp_path))
    assert len(labels.instances) == 1
    assert labels.annotations.boxes.tolist() == [[1, 2, 30, 40], [5, 6, 7, 8]]
    assert labels.image_sizes == dict.fromkeys(labels.annotations.images.values(), (64, 48))
    assert len(labels.image_sizes) == 2


@pytest.mark.parametrize(
    ("list_key", "name_key"), [("images", "file_name"), ("categories", "name")]
)
def test_conflicting_duplicate_id_raises(load_labels, list_key, name_key):
    content = make_minimal_labels()
    content[list_key].append(content[list_key][0])
    assert len(load_labels(content).test) == 1
    content[list_key][-1] = content[list_key][0] | {name_key: "other.jpg"}
    with pytest.raises(DataError, match=r"'other\.jpg' both have the id 1"):
        load_labels(content)


@pytest.mark.parametrize(
    ("invalid_fields", "expected_message"),
    [
        ({"image_id": 9}, "no image has the id 9"),
        ({"bbox": [1, 2, 3]}, r"the box \[1, 2, 3\]"),
        ({"keypoints": [1, 2, 2, 3, 4]}, "it has 5 numbers"),
    ],
)
def test_invalid_annotation_error_names_its_position(load_labels, invalid_fields, expected_message):
    content = make_minimal_labels()
    content["annotations"].append(content["annotations"][0] | invalid_fields)
    with pytest.raises(DataError, match=f"annotation 2 is malformed .{expected_message}"):
        load_labels(content)


def test_single_keypoint_error_is_normalised_by_box_diagonal(load_labels):
    dataset = load_labels(make_minimal_labels(["nose"], bbox=[0, 0, 50, 50]))
    diagonal = 62 * 2**0.5  # of the box as enlarged
    scores = score(dataset.test.poses + np.array([0.15 * diagonal, 0]), dataset)
    assert (scores["pdj"]["0.1"]["mean"], scores["pdj"]["0.2"]["mean"]) == (0, 1)
    assert scores["auc"]["mean"] == pytest.approx(0.25)


def make_labels(joints, poses, edges=(), **annotation):
    """Return a COCO file with one image and annotation for each of `poses` (N, k, 2)."""
    return {
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in range(len(poses))],
        "categories": [{"id": 1, "name": "person", "keypoints": joints, "skeleton": edges}],
        "annotations": [
            {"image_id": index, "category_id": 1, "keypoints": flatten_pose(pose)}
            | {"bbox": [0, 0, 200, 100]}
            | annotation
            for index, pose in enumerate(poses)
        ],
    }


def flatten_pose(pose):
    return np.c_[pose, np.full(len(pose), 2)].ravel().tolist()


def split_wholebody(pose):
    keys = "keypoints", "foot_kpts", "face_kpts", "lefthand_kpts", "righthand_kpts"
    return dict(zip(keys, map(flatten_pose, np.split(pose, [17, 23, 91, 112])), strict=True))


def test_crowdpose_uses_its_own_sigmas_area_and_anatomical_limbs(load_labels, rng):
    poses = rng.uniform(10, 90, (3, 14, 2))
    dataset = load_labels(
        make_labels([*COCO.joints[5:], "head", "neck"], poses, [[16, 14], [6, 12]])
    )
    scores = score(poses + np.array([9, 12]), dataset)
    sigmas = np.r_[COCO.oks_sigmas[5:], 0.079, 0.079]
    expected = np.exp(-(15**2) / (2 * sigmas) ** 2 / (0.53 * 200 * 100) / 2).mean()
    assert scores["mean_oks"]["mean"] == pytest.approx(expected)
    assert scores["oks"]["AR"] == pytest.approx(np.mean(np.linspace(0.5, 0.95, 10) <= expected))
    assert set(dataset.skeleton.limbs) == set(COCO.limbs[:8])


def test_out_of_range_limbs_are_reported_and_omitted(load_labels, rng, caplog):
    dataset = load_labels(make_labels(["a", "b"], rng.uniform(10, 90, (1, 2, 2)), [[1, 2], [2, 3]]))
    assert [limb.name for limb in dataset.skeleton.limbs] == ["a-b"]
    assert "1 limb(s)" in caplog.text


@pytest.mark.parametrize("categories", [[{"id": 1, "keypoints": []}], [{"id": 1}], []])
def test_unnamed_points_take_names_and_sigmas_from_skeleton_file(
    load_labels, rng, tmp_path, categories
):
    poses = rng.uniform(10, 90, (2, 3, 2))
    content = make_labels([], poses, area=100) | {"categories": categories}
    assert load_labels(content).skeleton.joints == ("1", "2", "3")
    (tmp_path / "skeleton.toml").write_text('joints = ["a", "b", "c"]\nsigmas = 0.5')
    scores = score(poses + np.array([5, 0]), load_labels(content))
    assert scores["mean_oks"]["mean"] == pytest.approx(np.exp(-25 / 200))
    assert scores["oks"]["AP"] == pytest.approx(0.8)


def test_unnamed_xy_pairs_raise(load_labels, rng):
    content = make_labels([], rng.uniform(10, 90, (1, 3, 2)), keypoints=[10, 20, 30, 40, 50, 60])
    with pytest.raises(DataError, match="count is ambiguous"):
        load_labels(content)


def test_wholebody_loads_and_scores_all_133_points(load_labels, rng, tmp_path):
    poses = rng.uniform(10, 90, (2, 133, 2))
    content = make_labels(COCO.joints, poses)
    for annotation, pose in zip(content["annotations"], poses, strict=True):
        annotation |= split_wholebody(pose)
    dataset = load_labels(content)
    np.testing.assert_array_equal(dataset.test.poses, poses)
    mirror = dataset.skeleton.flip_indices
    assert [mirror[index] for index in (17, 23, 31, 59, 63, 91)] == [20, 39, 31, 68, 70, 112]

    body_only = [{"keypoints": flatten_pose(pose[:17])} for pose in poses]
    for results, joint_count in ((list(map(split_wholebody, poses)), 133), (body_only, 17)):
        records = [result | {"image_id": index} for index, result in enumerate(results)]
        (tmp_path / "results.json").write_text(json.dumps(records))
        scores = score(tmp_path / "results.json", dataset)
        assert (scores["joints"], scores["oks"]["AP"]) == (joint_count, pytest.approx(1))
    assert score(poses[:, :17], dataset)["joints"] == 17


@pytest.mark.parametrize(("margin", "expected"), [(0, True), (0.4, True), (4, False)])
def test_boxes_equal_to_label_bounds_are_flagged(load_labels, rng, margin, expected):
    poses = rng.uniform(10, 90, (5, 3, 2))
    content = make_labels(["a", "b", "c"], poses)
    for annotation, pose in zip(content["annotations"], poses, strict=True):
        annotation["bbox"] = [*pose.min(axis=0) - margin, *np.ptp(pose, axis=0) + 2 * margin]
    assert load_labels(content).boxes_from_labels == expected


def test_annotations_of_undeclared_categories_are_used_or_reported(load_labels, rng, caplog):
    content = make_labels(["a", "b"], rng.uniform(10, 90, (3, 2, 2)))
    content["annotations"][1] |= {"category_id": 4}
    content["annotations"][2] |= {"category_id": 5, "keypoints": [20, 20, 2]}
    assert len(load_labels(content).test) == 2
    assert "categories [5] are left out" in caplog.text
