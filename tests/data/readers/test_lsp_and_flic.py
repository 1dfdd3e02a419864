import shutil

import numpy as np
import pytest
import scipy.io

from deeppose import DataError, Dataset, People, load_dataset
from deeppose.data.splits import split_datasets, validate_compatible
from deeppose.geometry import compute_torso_diameter
from deeppose.skeleton import LSP


def test_lsp_keeps_occluded_joints_and_uses_full_image(real_data_directory):
    lsp = load_dataset(real_data_directory / "lsp")
    assert (len(lsp.train), len(lsp.test), lsp.test.files[0].name) == (1000, 1000, "im1001.jpg")
    assert lsp.train.mask.all() and lsp.test.mask.all()
    assert np.isnan(lsp.test.boxes).all()


def test_lspet_masks_unlabelled_joints_and_encloses_labelled_joints(real_data_directory):
    lspet = load_dataset(real_data_directory / "lspet")
    instances = lspet.train
    assert (len(instances), len(lspet.test), instances.files[0].name) == (10000, 0, "im00001.jpg")
    assert instances.mask.all(axis=1).sum() == 3945
    assert not instances.poses[~instances.mask].any()
    relative_positions = (instances.poses - instances.boxes[:, None, :2]) / instances.boxes[
        :, None, 2:
    ]
    assert ((relative_positions > 0) & (relative_positions < 1))[instances.mask].all()

    no_torso_mask = ~instances.mask[:, LSP.torso_diagonals].all(axis=2).any(axis=1)
    assert no_torso_mask.sum() == 1705
    sizes = compute_torso_diameter(instances.poses, instances.boxes, LSP, instances.mask)
    assert np.median(sizes[no_torso_mask]) == pytest.approx(
        np.median(sizes[~no_torso_mask]), rel=0.25
    )


def test_observer_centric_labels_differ_and_cannot_be_combined(real_data_directory):
    person, observer = (
        load_dataset(real_data_directory / name) for name in ("lsp", "lsp-observer-centric")
    )
    pairs = (person.train, observer.train), (person.test, observer.test)
    assert sum((a.poses != b.poses).any(axis=(1, 2)).sum() for a, b in pairs) == 756
    with pytest.raises(DataError, match="observer-centric"):
        validate_compatible([observer, load_dataset(real_data_directory / "lspet")])


def test_flic_swaps_arms_and_keeps_joints_outside_the_image(real_data_directory):
    modec, raw = (load_dataset(real_data_directory / "flic-labels", name) for name in (None, "raw"))
    assert (len(modec.train), len(modec.test), modec.test.poses.shape[1]) == (3987, 1016, 11)
    changed_mask = (modec.test.poses != raw.test.poses).any(axis=2)
    assert changed_mask.any(axis=1).sum() == 48
    assert not changed_mask[:, 6:].any()
    poses, mask = (
        np.concatenate([getattr(raw.train, a), getattr(raw.test, a)]) for a in ("poses", "mask")
    )
    assert (((poses < 0) | (poses > [720, 480])).any(axis=2) & mask).sum() == 14


def test_instances_of_one_image_share_a_split(real_data_directory):
    data = split_datasets([load_dataset(real_data_directory / "flic-labels")], 200, seed=0)
    assert len(data.validation) > len(set(data.validation.files)) > 100
    assert not set(data.train.files) & set(data.validation.files)


def test_flic_full_drops_bad_entries_and_the_neighbours_of_test_frames(tmp_path):
    fields = ["filepath", "moviename", "currframe", "istrain", "istest", "isbad", "isunchecked"]
    rows = [
        ("test.jpg", "a", 1000, 0, 1, 0, 0),
        ("near.jpg", "a", 1010, 1, 0, 0, 0),
        ("far.jpg", "a", 5000, 1, 0, 0, 0),
        ("bad.jpg", "b", 10, 1, 0, 1, 0),
        ("unchecked.jpg", "b", 1000, 0, 0, 0, 1),
    ]
    examples = np.array(
        [(*row, np.ones((2, 29)), np.array([0.0, 0, 20, 30])) for row in rows],
        dtype=[(name, object) for name in (*fields, "coords", "torsobox")],
    )
    scipy.io.savemat(tmp_path / "examples.mat", {"examples": examples})
    full = load_dataset(tmp_path)
    assert (full.name, full.benchmark_id) == ("FLIC-full", "flic-full")
    assert [file.name for file in full.train.files] == ["far.jpg", "unchecked.jpg"]
    np.testing.assert_allclose(full.test.boxes, [[-29, -24, 78, 78]])


def test_validation_split_is_seeded_subset_of_training_data(synthetic_directory):
    dataset = load_dataset(synthetic_directory)
    first, repeated, other = (split_datasets([dataset], 50, seed) for seed in (1, 1, 2))
    assert first.validation.files == repeated.validation.files != other.validation.files
    assert sorted(first.train.files + first.validation.files) == list(dataset.train.files)
    assert (dataset.name, dataset.is_synthetic) == ("synthetic figures", True)


def test_balance_repeats_the_smaller_data_set(real_data_directory):
    data = split_datasets(
        [load_dataset(real_data_directory / name) for name in ("lsp", "lspet")], 200, 0, balance=0.5
    )
    assert data.repeats.tolist() == [3 if "lsp" in path.parts else 1 for path in data.train.files]


def test_repeated_dataset_raises(synthetic_directory):
    with pytest.raises(DataError, match="twice"):
        validate_compatible([load_dataset(synthetic_directory)] * 2)


def test_instances_constructed_from_arrays_are_validated():
    instances = People(["a.jpg"], [[0, 0, 9, 9]], [[[1, 2], [np.nan, 4], [5, 6]]], [[1, 1, 0]])
    assert instances.mask.tolist() == [[True, False, False]]
    assert instances.poses.tolist() == [[[1, 2], [0, 0], [0, 0]]]
    with pytest.raises(DataError, match="boxes"):
        People(["a.jpg", "b.jpg"], instances.boxes, instances.poses, instances.mask)
    with pytest.raises(DataError, match="poses of 3 joints and a skeleton of 14"):
        Dataset("mine", "raw", LSP, instances, instances)


CORRUPTIONS = {
    "is an HTML page": lambda directory: (directory / "joints.mat").write_text(
        "\n<!DOCTYPE html><p>Not found"
    ),
    "is truncated or": lambda directory: (directory / "joints.mat").write_bytes(
        (directory / "joints.mat").read_bytes()[:900]
    ),
    "'joints' is 2x14x9": lambda directory: scipy.io.savemat(
        directory / "joints.mat", {"joints": np.ones((2, 14, 9))}
    ),
    "no 'joints'": lambda directory: scipy.io.savemat(
        directory / "joints.mat", {"pred": np.ones(3)}
    ),
    "joints.mat or examples.mat": lambda directory: (directory / "joints.mat").unlink(),
    "im0007.jpg is missing": lambda directory: (directory / "images/im0007.jpg").unlink(),
    "im0009.jpg (image file is truncated": lambda directory: (
        directory / "images/im0009.jpg"
    ).write_bytes((directory / "images/im0009.jpg").read_bytes()[:-200]),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_cli_prints_one_line_on_corrupt_data_before_training(
    run_failing_cli, synthetic_directory, tmp_path, message
):
    directory = shutil.copytree(synthetic_directory, tmp_path / "data")
    CORRUPTIONS[message](directory)
    line = run_failing_cli(
        "train", "--recipe", "demo", "--data", directory, "--out", tmp_path / "run"
    )
    assert message in line and str(directory) in line
    assert not (tmp_path / "run").exists()
