import json
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

import deeppose
from deeppose import DataError, load_dataset
from deeppose.data.splits import split_datasets

POINTS = [[10, 20], [30, 5], [7, 8]]


def write_coco(path, names, keypoints=(10, 20, 2, 30, 5, 1, 0, 0, 0)):
    content = {
        "categories": [
            {"id": 1, "name": "fish", "keypoints": ["nose", "L_Fin", "R_Fin"], "skeleton": [[1, 2]]}
        ],
        "images": [{"id": index, "file_name": name} for index, name in enumerate(names)],
        "annotations": [
            {"image_id": index, "category_id": 1, "keypoints": keypoints, "bbox": [5, 5, 25, 20]}
            for index in range(len(names))
        ],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8")
    return path


def test_coco_is_read_and_scored_by_oks(real_data_directory):
    coco = load_dataset(real_data_directory / "coco-sample", "test-only")
    assert (len(coco.train), len(coco.test), len(coco.skeleton.flip_pairs)) == (0, 12, 8)
    assert all(file.is_file() for file in coco.test.files)
    exact_scores = deeppose.score(coco.test.poses, coco)
    assert exact_scores["oks"]["AP"] == pytest.approx(1)
    assert exact_scores["pcp"]["mean4"] == 1
    assert 0 < deeppose.score(coco.test.poses + 3, coco)["oks"]["AP"] < 0.9


def test_single_file_split_keeps_each_image_in_one_split(real_data_directory):
    coco = load_dataset(real_data_directory / "coco-sample")
    assert [len(set(split.files)) for split in (coco.train, coco.test)] == [3, 1]
    assert not set(coco.train.files) & set(coco.test.files)
    assert deeppose.score(coco.test.poses, coco)["oks"]["AP"] == pytest.approx(1)


def test_mpii_is_read_and_scored_by_pckh(real_data_directory):
    mpii = load_dataset(real_data_directory / "mpii-sample/test_mpii.json", "test-only")
    poses = mpii.test.poses
    assert not mpii.test.mask.all() and poses[mpii.test.mask].min() > 0
    head_offsets = 0.75 * np.linalg.norm(poses[:, 8] - poses[:, 9], axis=1)[:, None, None] * [1, 0]
    assert deeppose.score(poses + 0.49 * head_offsets, mpii)["pckh"]["mean"] == 1
    assert deeppose.score(poses + 0.51 * head_offsets, mpii)["pckh"]["mean"] == 0


def test_point_list_dataset_trains_evaluates_and_predicts(
    run_cli, real_data_directory, tiny_overrides, tmp_path, rng
):
    directory = shutil.copytree(real_data_directory / "tennis-sample", tmp_path / "court")
    (directory / "images").mkdir()
    for red_level, record in enumerate(json.loads((directory / "data_train.json").read_text())):
        Image.new("RGB", (1280, 720), (red_level, 128, 0)).save(
            directory / f"images/{record['id']}.png"
        )
    assert not load_dataset(directory).skeleton.flip_pairs
    names = [f"{side}_{index}" for index in range(7) for side in ("left", "right")]
    (directory / "skeleton.toml").write_text(f"joints = {names}")
    assert len(load_dataset(directory).skeleton.flip_pairs) == 7

    model = deeppose.train("demo", directory, tmp_path / "run", tiny_overrides | {"stages": 1})
    assert model.about.trained_on_full_images
    assert "PDJ@0.2" in run_cli("evaluate", tmp_path / "run", "--data", directory)
    (record, *_) = deeppose.predict(directory / "images", model)
    assert (record["bbox"], len(record["keypoints"])) == ([0, 0, 1280, 720], 42)


def test_windows_paths_bom_and_line_endings_give_same_dataset(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / unicodedata.normalize("NFD", "é.jpg")).touch()
    path = write_coco(tmp_path / "a.json", ["photos/" + unicodedata.normalize("NFD", "é.jpg")])
    reference = load_dataset(path, "test-only")
    assert reference.test.mask.tolist() == [[True, True, False]]
    assert reference.skeleton.flip_pairs == (("L_Fin", "R_Fin"),)

    write_coco(path, ["C:\\Users\\Zoë\\photos\\é.jpg"], [[10, 20], [30, 5, 2], None])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    windows_dataset = load_dataset(path, "test-only")
    assert (windows_dataset.test.files, windows_dataset.test.serialise_labels()) == (
        reference.test.files,
        reference.test.serialise_labels(),
    )


def test_split_files_are_identified_by_path(tmp_path):
    for split_name in ("train", "valid"):
        write_coco(tmp_path / split_name / "_annotations.coco.json", ["a.jpg", "b.jpg"])
        for name in "ab":
            (tmp_path / split_name / f"{name}.jpg").touch()
    dataset = load_dataset(tmp_path)
    assert [file.parent.name for file in dataset.train.files + dataset.test.files] == [
        *["train"] * 2,
        *["valid"] * 2,
    ]
    write_coco(tmp_path / "train_2.json", ["a.jpg"])
    with pytest.raises(DataError, match="could be"):
        load_dataset(tmp_path)
    write_coco(tmp_path / "train_2.json", ["train/a.jpg"])
    with pytest.raises(DataError, match="several label files"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('[{"id": 1, "kps": [[1, 2]],}]', "not valid JSON .*line 1"),
        ('[{"id": "é", "kps": [[1, 2]]}]'.encode("cp1252"), "not in UTF-8"),
        ('[{"id": 1, "kps": [[1, 2]]}, {"kps": [[1, 2]]}]', "record 2 lacks 'id'"),
        ('[{"id": 1, "kps": [[1, 2]]}, {"id": 2, "kps": [[1, 2], [3, 4]]}]', "2 points, not 1"),
        ('[{"id": 1, "kps": [["1,5", 2]]}]', "record 1 is malformed .*1,5"),
        ('{"images": []}', "holds no labelled keypoints"),
    ],
)
def test_invalid_label_file_error_names_cause(tmp_path, text, expected_message):
    (tmp_path / "labels.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(DataError, match=expected_message):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('joint = ["a"]', "did you mean 'joints'"),
        ('joints = ["a", "b", "c"]\ndiam_pair = ["a", "d"]', "no joint 'd'"),
        ('joints = ["a", "b", "c"]\nflip_pairs = [["a", "b"], ["a", "c"]]', "two flip partners"),
        ('joints = ["a", "b"]', "3 joints and a skeleton of 2"),
    ],
)
def test_invalid_skeleton_file_error_names_cause(tmp_path, text, expected_message):
    (tmp_path / "labels.json").write_text(json.dumps([{"id": 1, "kps": POINTS}]))
    (tmp_path / "skeleton.toml").write_text(text)
    with pytest.raises(DataError, match=expected_message):
        load_dataset(tmp_path)


def test_missing_image_is_not_matched_with_another_of_equal_name(tmp_path, save_image):
    (tmp_path / "train").mkdir()
    existing_paths = [save_image(np.zeros((9, 9, 3)), f"train/{name}.jpg") for name in "ab"]
    foreign_labels = write_coco(
        tmp_path / "labels.json", ["C:\\photos\\a.jpg", "/data/photos/b.jpg"]
    )
    assert list(load_dataset(foreign_labels, "test-only").test.files) == existing_paths

    conflicting_labels = write_coco(
        tmp_path / "labels.json", ["val/a.jpg", "train/a.jpg", "train/b.jpg"]
    )
    with pytest.raises(DataError, match=r"'val/a\.jpg' is missing"):
        load_dataset(conflicting_labels)

    (tmp_path / "val").mkdir()
    save_image(np.zeros((9, 9, 3)), "val/c.jpg")
    partial_labels = write_coco(tmp_path / "labels.json", ["val/a.jpg", "val/c.jpg"])
    assert load_dataset(partial_labels, "test-only").test.files[0] == tmp_path / "val/a.jpg"

    partial_labels.unlink()
    write_coco(tmp_path / "train/labels.json", ["a.jpg", "b.jpg"])
    write_coco(tmp_path / "val/labels.json", ["a.jpg", "c.jpg"])
    with pytest.raises(DataError, match=r"'a\.jpg' is missing"):
        load_dataset(tmp_path)


def test_every_label_file_is_used_or_listed_as_unused(tmp_path):
    for split_name in ("train", "valid", "test", "batch2"):
        write_coco(
            tmp_path / split_name / "_annotations.coco.json",
            [f"{split_name}{letter}.jpg" for letter in "ab"],
        )
    unrelated_content = {"categories": [{"id": 1, "name": "sky"}], "images": [], "annotations": []}
    (tmp_path / "stuff_train.json").write_text(json.dumps(unrelated_content))
    dataset = load_dataset(tmp_path)
    splits = dataset.train, dataset.validation, dataset.test
    assert [split.files[0].parent.name for split in splits] == ["train", "valid", "test"]
    assert dataset.unused_label_files == (
        tmp_path / "batch2/_annotations.coco.json",
        tmp_path / "stuff_train.json",
    )
    data = split_datasets([dataset], 200, seed=0)
    assert {*data.train.files} == {*dataset.train.files}
    assert {*data.validation.files} == {*dataset.validation.files}


@pytest.mark.parametrize("subdirectory", ["", "annot"])
def test_mpii_loads_in_hrnet_layout(tmp_path, subdirectory):
    for directory in ("images", "annot"):
        (tmp_path / directory).mkdir()
    for split_name, names in {"train": "ab", "valid": "c", "trainval": "abc", "test": "d"}.items():
        joints = {} if split_name == "test" else {"joints": [[index, index] for index in range(16)]}
        records = [
            {"image": f"{name}.jpg", "center": [9, 9], "scale": 1} | joints for name in names
        ]
        (tmp_path / f"annot/{split_name}.json").write_text(json.dumps(records))
        for name in names:
            (tmp_path / f"images/{name}.jpg").touch()
    dataset = load_dataset(tmp_path / subdirectory)
    assert dataset.train.files + dataset.test.files == tuple(
        tmp_path / f"images/{name}.jpg" for name in "abc"
    )
    assert [path.name for path in dataset.unused_label_files] == ["test.json", "trainval.json"]
