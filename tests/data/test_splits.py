import hashlib
import json
import shutil

import numpy as np
import pytest

import deeppose
from deeppose import load_dataset
from deeppose.data.leakage import TrainingImageManifest, select_test_split
from deeppose.data.split_hashing import hash_to_fraction, parse_frame_id
from deeppose.data.splits import choose_split_indices, split_datasets
from deeppose.errors import DataError
from deeppose.models.loading import resolve_model
from deeppose.models.migrations.runs import reload_format1_dataset

IMAGE_NAMES = [f"images/photo{index}.jpg" for index in range(200)]


@pytest.fixture
def write_labels(tmp_path):
    """Write a label file, and for each image name a placeholder file with unique contents."""

    def write_label_file(file_name, image_names):
        for name in image_names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if not (tmp_path / name).exists():
                (tmp_path / name).write_text(name)
        records = [{"id": name, "kps": [[1, 2], [30, 40]]} for name in image_names]
        (tmp_path / file_name).write_text(json.dumps(records))
        return tmp_path / file_name

    return write_label_file


def compute_split_paths(label_path):
    """Return the sets of training, validation and test images."""
    split = split_datasets([dataset := load_dataset(label_path)], 200, seed=0)
    return [set(instances.files) for instances in (split.train, split.validation, dataset.test)]


def hash_text(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@pytest.mark.parametrize(
    "names",
    [
        IMAGE_NAMES,
        [f"images/{index:04d}.jpg" for index in range(200)],
        [f"clip{clip}/{index:06d}.jpg" for clip in range(100) for index in (1, 2)],
        [f"video/{index:06d}.jpg" for index in range(0, 8000, 40)],
    ],
)
def test_image_keeps_its_split_when_labels_are_appended(write_labels, names):
    final_splits = _, validation, test = compute_split_paths(write_labels("labels.json", names))
    assert sum(map(len, final_splits)) == 200 and 10 < len(validation) < 30 < len(test) < 55
    for count in (80, 120, 160):
        splits = compute_split_paths(write_labels("labels.json", names[:count]))
        for paths, final_paths in zip(splits, final_splits, strict=True):
            assert paths <= final_paths


def test_split_hashes_and_fingerprint_keep_their_released_values(write_labels):
    dataset = load_dataset(write_labels("labels.json", IMAGE_NAMES[:20]))
    (indices,) = choose_split_indices([dataset], 200, seed=0)
    assert hash_to_fraction("key") == 0.17359740554277278
    assert indices.train == [4, 13, 1, 10, 9, 11, 3, 8, 14, 12, 6, 0, 7, 2]
    assert indices.validation == [5]
    assert dataset.pool.compute_fingerprint().startswith("76c02a28f3964969")


@pytest.mark.parametrize("pattern", ["clip{}/{:06d}.jpg", "videos/{}/{}.jpg", "{}/frame_{}.png"])
@pytest.mark.parametrize("clip_count", [3, 12])
def test_short_clip_stays_in_one_split(write_labels, pattern, clip_count):
    names = [pattern.format(clip, index) for clip in range(clip_count) for index in range(10)]
    splits = compute_split_paths(write_labels("labels.json", names))
    directories = [{path.parent for path in paths} for paths in splits]
    assert all(directories) and sum(map(len, directories)) == clip_count


@pytest.mark.parametrize("frame_count", [5, 40, 60, 120])
def test_single_clip_fills_every_split(write_labels, frame_count):
    names = [f"clip/{index}.jpg" for index in range(frame_count)]
    splits = compute_split_paths(write_labels("labels.json", names))
    assert all(splits) and sum(map(len, splits)) == frame_count


def test_flic_validation_frames_are_far_from_training_frames(real_data_directory):
    split = split_datasets([load_dataset(real_data_directory / "flic-labels")], 200, seed=0)
    train_frames = list(map(parse_frame_id, split.train.files))
    clips = np.array([frame.clip for frame in train_frames])
    indices = np.array([frame.frame_index for frame in train_frames])
    assert len(split.train) > 3600 and len(set(split.validation.files)) == 200
    for frame in map(parse_frame_id, split.validation.files):
        assert not ((clips == frame.clip) & (abs(indices - frame.frame_index) <= 250)).any()


def test_duplicates_of_test_and_validation_images_are_excluded(write_labels, tmp_path, caplog):
    write_labels("train.json", IMAGE_NAMES[:100])
    write_labels("val.json", IMAGE_NAMES[100:120])
    (tmp_path / "more").mkdir()
    copy_names = [f"more/copy{index}.jpg" for index in range(120)]
    for name, copy_name in zip(IMAGE_NAMES, copy_names, strict=False):
        shutil.copy(tmp_path / name, tmp_path / copy_name)
    original = load_dataset(tmp_path)
    duplicate = load_dataset(write_labels("copies.json", copy_names))
    split = split_datasets([original, duplicate], 200, seed=0)
    test_paths = original.test.files + duplicate.test.files
    train, validation, test = (
        {path.read_bytes() for path in paths}
        for paths in (split.train.files, split.validation.files, test_paths)
    )
    assert len(train) + len(validation) + len(test) == len(train | validation | test) == 120
    assert "left out of training" in caplog.text


def test_test_file_passed_as_training_data_adds_no_instances(write_labels, tmp_path, caplog):
    write_labels("train.json", IMAGE_NAMES[:40])
    repeated = load_dataset(write_labels("val.json", IMAGE_NAMES[40:60]))
    expected = split_datasets([load_dataset(tmp_path)], 200, seed=0, balance=1)
    actual = split_datasets([load_dataset(tmp_path), repeated], 200, seed=0, balance=1)
    assert actual.train.files == expected.train.files
    assert actual.validation.files == expected.validation.files
    assert f"val.json: {len(repeated.train)} image(s)" in caplog.text


def test_dataset_of_identical_images_is_rejected(write_labels, tmp_path):
    label_path = write_labels("labels.json", IMAGE_NAMES[:20])
    for name in IMAGE_NAMES[:20]:
        (tmp_path / name).write_text("identical")
    with pytest.raises(DataError, match="too few images"):
        compute_split_paths(label_path)


def test_test_split_of_single_file_depends_on_training_manifest(write_labels):
    trained_path = write_labels("a.json", IMAGE_NAMES[:100])
    unseen_path = write_labels("b.json", IMAGE_NAMES[100:120])
    split = split_datasets([load_dataset(trained_path)], 200, seed=0)
    manifest = TrainingImageManifest.from_paths(split.train.files, split.validation.files)

    def describe_split(path, manifest, protocol=None):
        dataset = select_test_split(load_dataset(path, protocol), [manifest])
        return dataset.protocol, len(dataset.test), manifest.count_leaked_images(dataset.test.files)

    count, unseen_count = (len(load_dataset(path).test) for path in (trained_path, unseen_path))
    assert describe_split(trained_path, manifest) == ("held-out", count, 0)
    assert describe_split(trained_path, manifest, "test-only") == ("test-only", 100, 100 - count)
    assert describe_split(unseen_path, manifest) == ("test-only", 20, 0)
    assert describe_split(unseen_path, manifest, "held-out") == ("held-out", unseen_count, 0)
    full_manifest = TrainingImageManifest(trained=[*map(hash_text, IMAGE_NAMES)], complete=True)
    assert describe_split(trained_path, full_manifest) == ("fifth-by-name", count, count)
    incomplete = TrainingImageManifest()
    assert describe_split(trained_path, incomplete) == ("fifth-by-rank", 20, None)
    assert describe_split(trained_path, incomplete, "held-out") == ("fifth-by-name", count, None)


def test_migrated_run_tests_on_fifth_with_lowest_name_hashes(write_labels, tmp_path):
    dataset = load_dataset(write_labels("labels.json", IMAGE_NAMES))
    test = reload_format1_dataset(dataset, tmp_path / "run").test
    expected = sorted((f"photo{index}" for index in range(200)), key=hash_text)[:40]
    assert {path.stem for path in test.files} == set(expected)


def test_evaluate_counts_leaked_images(run_cli, run_directory, synthetic_directory):
    dataset = load_dataset(synthetic_directory)
    test = deeppose.People.join([dataset.train.take(range(9)), dataset.test.take(range(3))])
    leaky_dataset = deeppose.Dataset("mixed", "raw", dataset.skeleton, dataset.test, test)
    stage_scores = deeppose.evaluate(run_directory, leaky_dataset)
    assert [(scores["seen"], scores["images"]) for scores in stage_scores] == [(9, 12)] * 2
    assert "none of the 31" in run_cli("evaluate", run_directory, "--data", synthetic_directory)


def test_bundled_lsp_manifest_lists_only_training_images(real_data_directory):
    manifest = resolve_model("shipped:lsp").about.training_images
    lsp = load_dataset(real_data_directory / "lsp")
    assert manifest.count_leaked_images(lsp.train.files) == 1000
    assert manifest.count_leaked_images(lsp.test.files) == 0
