"""PCKh against the MPII benchmark's formula."""

import json
import shutil

import numpy as np
import pytest
import scipy.io

from deeppose import DataError, load_dataset, score
from deeppose.reports.score_tables import format_score_tables

INSTANCE_COUNT, NECK, HEAD_TOP = 40, 8, 9
COLUMNS = ["Head", "Shoulder", "Elbow", "Wrist", "Hip", "Knee", "Ankle", "Mean", "Mean@0.1"]


@pytest.fixture
def labels(rng):
    """Return MPII records, their poses, visibility masks and head boxes (N, 2, 2)."""
    poses, mask = (
        rng.uniform(100, 300, (INSTANCE_COUNT, 16, 2)),
        rng.random((INSTANCE_COUNT, 16)) > 0.3,
    )
    diagonals = rng.uniform(30, 80, INSTANCE_COUNT)
    poses[:, HEAD_TOP] = poses[:, NECK] - 0.8 * diagonals[:, None] * [0, 1]
    head_boxes = np.stack([poses[:, NECK], poses[:, NECK] + diagonals[:, None] * [0.6, 0.8]], 1)
    records = [
        {
            "image": f"{index}.jpg",
            "joints": poses[index].tolist(),
            "joints_vis": mask[index].astype(int).tolist(),
            "center": [200, 200],
            "scale": 0.6 * diagonals[index] / 25,
        }
        for index in range(INSTANCE_COUNT)
    ]
    return records, poses, mask, head_boxes


@pytest.mark.parametrize("source", ["headbox", "gt_valid.mat", "mpii_gt_val.mat", "other", "none"])
def test_pckh_equals_benchmark_formula(labels, tmp_path, rng, source):
    records, poses, mask, head_boxes = labels
    if source == "headbox":
        head_boxes = 1.3 * head_boxes  # so that the estimate would differ
        for record, box in zip(records, head_boxes, strict=True):
            record["headbox"] = box.ravel().tolist()
    elif source.endswith(".mat"):
        head_boxes = 1.3 * head_boxes
        variables = {"pos_gt_src": poses, "headboxes_src": head_boxes}
        scipy.io.savemat(
            tmp_path / source, {name: array.transpose(1, 2, 0) for name, array in variables.items()}
        )
    elif source == "other":  # another split's head boxes are not used
        variables = {
            "pos_gt_src": np.ones((16, 2, INSTANCE_COUNT)),
            "headboxes_src": np.ones((2, 2, INSTANCE_COUNT)),
        }
        scipy.io.savemat(tmp_path / "gt_train.mat", variables)
    (tmp_path / "valid.json").write_text(json.dumps(records))
    predicted = poses + rng.normal(0, 14, poses.shape)
    scores = score(predicted, load_dataset(tmp_path / "valid.json", "test-only"))

    head_sizes = 0.6 * np.linalg.norm(head_boxes[:, 1] - head_boxes[:, 0], axis=1)
    hits = (np.linalg.norm(predicted - poses, axis=2) / head_sizes[:, None] <= 0.5) & mask
    rates, scored = hits.sum(axis=0) / mask.sum(axis=0), np.r_[0:6, 8:16]
    assert scores["pckh"]["mean"] == pytest.approx(hits[:, scored].sum() / mask[:, scored].sum())
    assert scores["pckh"]["ankle"] == pytest.approx((rates[0] + rates[5]) / 2)
    is_estimate = source in ("other", "none")
    assert scores["pckh_estimated"] == is_estimate
    assert ("PCKh@0.5 (estimate)" in format_score_tables({"test": scores})) == is_estimate


def write_ground_truth(path, poses, mask, head_boxes):
    """Write the layout of mpii_gt_val.mat, in which the instances are the last axis."""
    variables = {"pos_gt_src": poses * mask[..., None], "headboxes_src": head_boxes}
    arrays = {name: array.transpose(1, 2, 0) for name, array in variables.items()}
    scipy.io.savemat(path, arrays | {"jnt_missing": (~mask).T.astype(np.uint8)})


def parse_pckh_table(stdout):
    """Return the cells of the first table, by column name."""
    header, _, row, *_ = (line.split("|")[2:-1] for line in stdout.splitlines() if "|" in line)
    return {name.strip(): float(cell) for name, cell in zip(header, row, strict=True)}


@pytest.mark.parametrize(("data", "label_offset"), [("", 0), ("", -1), ("mpii_gt_val.mat", 0)])
def test_score_prints_usual_table(run_cli, labels, tmp_path, rng, data, label_offset):
    records, poses, mask, head_boxes = labels
    for record, pose in zip(records, poses, strict=True):
        record["joints"] = (pose + label_offset).tolist()
    (tmp_path / "mpii_val.json").write_text(json.dumps(records))
    predicted = poses + rng.normal(0, 10, poses.shape)
    poses[np.argmax(mask[:, 0]), 0, 0] = 0  # as in ten poses of the published file
    write_ground_truth(tmp_path / "mpii_gt_val.mat", poses, mask, head_boxes)
    scipy.io.savemat(tmp_path / "preds_valid.mat", {"preds": predicted + label_offset})
    stdout = run_cli("score", tmp_path / "preds_valid.mat", "--data", tmp_path / data)

    head_sizes = 0.6 * np.linalg.norm(head_boxes[:, 1] - head_boxes[:, 0], axis=1)
    errors = np.linalg.norm(predicted - poses, axis=2) / head_sizes[:, None]
    rates, scored = 100 * ((errors <= 0.5) & mask).sum(axis=0) / mask.sum(axis=0), np.r_[0:6, 8:16]
    pooled_errors = errors[:, scored][mask[:, scored]]
    pairs = (9, 9), (12, 13), (11, 14), (10, 15), (2, 3), (1, 4), (0, 5)
    expected = [*rates[np.array(pairs)].mean(axis=1)]
    expected += [100 * (pooled_errors <= threshold).mean() for threshold in (0.5, 0.1)]
    table = parse_pckh_table(stdout)
    assert list(table) == COLUMNS
    assert list(table.values()) == pytest.approx(expected, abs=0.006)
    assert f"pytorch-pose: {rates[scored].mean():.2f}" in stdout and "estimate" not in stdout


def test_ground_truth_in_another_order_is_reported_and_not_used(labels, tmp_path, caplog):
    records, poses, mask, head_boxes = labels
    (tmp_path / "mpii_val.json").write_text(json.dumps(records[::-1]))
    write_ground_truth(tmp_path / "mpii_gt_val.mat", poses, mask, head_boxes)
    assert score(poses[::-1], load_dataset(tmp_path, "test-only"))["pckh_estimated"]
    assert "mpii_gt_val.mat has other poses" in caplog.text


@pytest.mark.parametrize(
    "variables", [{"joints": np.ones((3, 14, 2))}, {"pos_gt_src": 1, "headboxes_src": "text"}]
)
def test_other_matlab_file_is_rejected_as_labels(tmp_path, variables):
    scipy.io.savemat(tmp_path / "labels.mat", variables)
    with pytest.raises(DataError, match=r"labels\.mat"):
        load_dataset(tmp_path / "labels.mat")


def test_tompson_predictions_have_the_scores_of_pytorch_pose(
    run_cli, real_data_directory, tmp_path
):
    """The expected values follow from its evaluation/eval_PCKh.py, and the means from MMPose's."""
    if not (directory := real_data_directory / "pytorch-pose").exists():
        pytest.skip(f"{directory} is missing; see docs/scoring.md for its files")
    ground_truth_path = directory / "evaluation/data/detections_our_format.mat"
    shutil.copy(ground_truth_path, tmp_path / "mpii_gt_val.mat")
    records = [
        {
            "image": record["img_paths"],
            "joints": [point[:2] for point in record["joint_self"]],
            "joints_vis": [any(point) for point in record["joint_self"]],
            "center": record["objpos"],
            "scale": record["scale_provided"],
        }
        for record in json.loads((directory / "data/mpii/mpii_annotations.json").read_bytes())
        if record["isValidation"]
    ]
    (tmp_path / "mpii_val.json").write_text(json.dumps(records))
    expected = [95.60, 92.71, 83.36, 76.74, 81.93, 73.36, 65.45, 82.34, 28.97]
    for predictions, data in (
        (ground_truth_path, tmp_path),
        (ground_truth_path.with_name("detections.mat"), ground_truth_path.parent),
    ):
        stdout = run_cli("score", predictions, "--data", data)
        assert parse_pckh_table(stdout) == dict(zip(COLUMNS, expected, strict=True))
        assert "2958 test poses" in stdout and "pytorch-pose: 81.46" in stdout
