from dataclasses import replace

import numpy as np
import pytest
import scipy.io

import deeppose
from deeppose.data.checks import find_dataset_issues, validate_training_data
from deeppose.data.images.files import read_image_size
from deeppose.errors import DataError


@pytest.fixture
def dataset(synthetic_directory):
    return deeppose.load_dataset(synthetic_directory)


@pytest.mark.parametrize(
    ("corrupt_fields", "expected_cause"),
    [
        (lambda instances: {"poses": instances.poses / 200}, "from 0 to 1"),
        (lambda instances: {"poses": instances.poses * 9}, "outside their images"),
        (lambda instances: {"boxes": np.full_like(instances.boxes, 0.4)}, "outside their boxes"),
    ],
)
def test_invalid_labels_raise_only_if_frequent_in_training_split(
    dataset, corrupt_fields, expected_cause
):
    invalid = replace(dataset.train, **corrupt_fields(dataset.train))
    with pytest.raises(DataError, match=f"31 of 31 .*{expected_cause}"):
        validate_training_data(replace(dataset, train=invalid))
    mostly_valid = deeppose.People.join([dataset.train, invalid.take(range(3))])
    validate_training_data(replace(dataset, train=mostly_valid, test=invalid))


def test_size_mismatch_reports_actual_and_stated_sizes(dataset):
    width, height = read_image_size(path := dataset.train.files[3])
    dataset = replace(dataset, stated_sizes={path: (40, 50)})
    with pytest.raises(DataError, match=f"{path.name}.*{width}x{height}.*40x50"):
        validate_training_data(dataset)
    issues = find_dataset_issues(dataset, {path: (width, height)})
    locations = {issue.category: issue.location for issue in issues}
    assert "40x50" in locations["images that are not of the stated size"]


@pytest.mark.parametrize("name", ["lsp", "lspet", "flic-sample", "coco-sample", "mpii-sample"])
def test_public_dataset_passes_validation(real_data_directory, name):
    dataset = deeppose.load_dataset(real_data_directory / name)
    validate_training_data(dataset, process_index=0, process_count=20)


def test_high_resolution_lspet_matches_images_by_sort_order(tmp_path, save_image):
    joints = np.ones((14, 3, 3)) * [10, 20, 30]
    joints[:, 2], joints[0, :, 0], joints[1, 2, 0] = 1, (0, -64, 0), 0
    scipy.io.savemat(tmp_path / "joints.mat", {"joints": joints})
    paths = [save_image(np.zeros((40, 40, 3)), f"im{index:05d}.png") for index in (2, 5, 10000)]
    instances = deeppose.load_dataset(tmp_path).train
    assert list(instances.files) == paths and instances.poses[:, 2, 0].tolist() == [10, 20, 30]
    assert instances.mask[0, :2].tolist() == [False, True]
    paths[1].unlink()
    with pytest.raises(DataError, match=r"3 images.* 2 PNG"):
        deeppose.load_dataset(tmp_path)
