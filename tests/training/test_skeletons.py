"""Training on the union of several skeletons, and scoring on the joints that two share."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import deeppose
from deeppose import ArgumentError, DataError, DeepPoseError, Skeleton
from deeppose.data.splits import build_split, choose_split_indices, validate_compatible
from deeppose.joint_names import reorder_joints
from deeppose.skeleton import COCO, FLIC, LSP, merge_skeletons
from deeppose.training.pose_sampling import PoseSampler
from deeppose.training.run import read_log


@pytest.fixture(scope="module")
def coco_directory(tmp_path_factory):
    """A second synthetic data set, with COCO's format and joints. Eyes and ears are unlabelled."""
    directory = tmp_path_factory.mktemp("coco")
    dataset = deeppose.load_dataset(deeppose.write_figures(directory / "source", 24, seed=1))
    for name, instances in {"train": dataset.train, "test": dataset.test}.items():
        poses = reorder_joints(instances.poses, LSP.joints, COCO.joints)
        poses[:, 0] = instances.poses[:, 12:].mean(axis=1)
        keypoints = np.dstack([np.nan_to_num(poses), 2 * np.isfinite(poses[..., 0])])
        content = {
            "categories": [{"id": 1, "name": "person", "keypoints": COCO.joints}],
            "images": [
                {"id": index, "file_name": path.name} for index, path in enumerate(instances.files)
            ],
            "annotations": [
                {
                    "image_id": index,
                    "bbox": [9, 9, 70, 130],
                    "area": 1e5,
                    "keypoints": points.ravel().tolist(),
                }
                for index, points in enumerate(keypoints)
            ],
        }
        (directory / f"{name}.json").write_text(json.dumps(content))
    return directory


@pytest.fixture(scope="module")
def merged_run(tmp_path_factory, synthetic_directory, coco_directory, tiny_overrides):
    """The directory of a run on the union of LSP's and COCO's joints."""
    settings = tiny_overrides | {"head": "cells", "head_layers": 0, "loss": "laplace", "steps": 30}
    settings |= {"presence": True, "mark_box": True, "displacements": "real", "truncation": 0.3}
    settings |= {"context": "pose", "uncropped": ["left_ear", "right_ear"]}
    settings |= {"weights": [1, 3], "check_every": 99}
    directory = tmp_path_factory.mktemp("merged")
    deeppose.train("demo", [synthetic_directory, coco_directory], directory, settings)
    return directory


def test_merging_matches_joint_names_in_any_spelling():
    joints = "LAnkle", "RAnkle", "LToe", "RToe"
    feet = Skeleton.from_joint_names("feet", joints, [("LAnkle", "LToe")])
    merged = merge_skeletons([LSP, feet, LSP])
    assert merged.joints == (*LSP.joints, "LToe", "RToe") and merged.flip_indices[14:] == [15, 14]
    assert (merged.limbs[-1].start, merged.limbs[-1].end) == (("left_ankle",), ("LToe",))
    assert merge_skeletons([COCO, FLIC]) == COCO
    paws = Skeleton.from_joint_names("paws", ("paw1", "paw2"))
    assert not merge_skeletons([LSP, paws]).flip_pairs


def test_datasets_are_weighted_and_only_coco_marks_joints_absent(
    synthetic_directory, coco_directory
):
    datasets = [deeppose.load_dataset(source) for source in (synthetic_directory, coco_directory)]
    split = build_split(datasets, choose_split_indices(datasets, 2, 0), weights=[1, 3])
    is_coco = split.train.areas > 0
    ear, neck = split.skeleton.get_joint_indices(("left_ear", "neck"))
    assert (split.train.mask[:, neck] == ~is_coco).all() and not split.train.mask[:, ear].any()
    assert (split.absent[:, ear] == is_coco).all() and not split.absent[:, neck].any()
    sampler = PoseSampler(split, deeppose.load_recipe("demo").stages[0], (0, 1))
    rows = np.concatenate([sampler.get_rows(index) for index in range(150)])
    assert is_coco[rows].mean() == pytest.approx(0.75, abs=0.02)
    assert list(np.flatnonzero(sampler.count_samples_per_row())) == sorted(set(rows))


def test_incompatible_skeletons_are_rejected(synthetic_directory, coco_directory, run_directory):
    lsp, coco = (deeppose.load_dataset(source) for source in (synthetic_directory, coco_directory))
    numbered = replace(coco, skeleton=Skeleton.from_joint_count(17))
    with pytest.raises(DataError, match=r"skeleton\.toml"):
        validate_compatible([lsp, numbered])
    with pytest.raises(DeepPoseError, match="17"):
        deeppose.evaluate(run_directory, numbered)
    with pytest.raises(DataError, match="observer-centric"):
        validate_compatible(
            [replace(lsp, convention="observer-centric"), replace(coco, convention="raw")]
        )
    with pytest.raises(ArgumentError, match="nose"):
        deeppose.predict(lsp.test.files[0], run_directory, "image", joints="coco")


def test_per_dataset_options_are_validated(
    run_failing_cli, synthetic_directory, coco_directory, tmp_path
):
    argv = "train", "--recipe", "demo", "--out", tmp_path
    argv += "--data", synthetic_directory, "--data", coco_directory
    message = run_failing_cli(*argv, "--protocol=default", "--protocol=raw")
    assert str(coco_directory) in message and "'raw'" in message
    message = run_failing_cli(*argv, *["--protocol=default"] * 3)
    assert "--protocol" in message and "2 data sets" in message
    assert "weights has 1 numbers" in run_failing_cli(*argv, "--set", "weights=[1]")
    assert "did you mean 'nose'" in run_failing_cli(*argv, "--set", 'uncropped=["noze"]')


def test_merged_model_learns_which_joints_are_absent(merged_run, coco_directory, tmp_path):
    assert "mean OKS" in read_log(merged_run)[-1]["validation"]
    image_path = shutil.copy(coco_directory / "source/images/im0020.jpg", tmp_path)
    model, output_path = deeppose.load_model(merged_run), tmp_path / "poses.json"
    (default_record,) = deeppose.predict(image_path, model, "image")
    (coco_record,) = deeppose.predict(image_path, model, "image", joints="coco")
    (full_record,) = deeppose.predict(image_path, model, "image", joints="all", out=output_path)
    records = default_record, coco_record, full_record
    assert [len(record["keypoints"]) // 3 for record in records] == [14, 17, 19]
    assert full_record["joint_names"][:14] == list(LSP.joints)
    presence = np.array(coco_record["present"])
    assert presence[1:5].max() < 0.5 < presence[5:9].min()
    assert (np.array(coco_record["keypoints"][2::3]) <= presence + 0.001).all()

    labels = deeppose.load_dataset(output_path)
    assert labels.skeleton.joints[14] == "nose" and not labels.train.mask[0, 15:].any()


def test_evaluate_score_and_report_agree_on_shared_joints(
    run_cli, run_directory, coco_directory, tmp_path
):
    *_, evaluated = deeppose.evaluate(run_directory, coco_directory)
    assert evaluated["joint_names"] == list(COCO.joints[5:]) and evaluated["oks"]["AP"] > 0
    assert ": left_shoulder" in run_cli("evaluate", run_directory, "--data", coco_directory)

    output_path, labels_path = tmp_path / "poses.json", coco_directory / "test.json"
    deeppose.predict(coco_directory / "source", run_directory, labels_path, out=output_path)
    scored = deeppose.score(output_path, coco_directory)
    assert scored["oks"] == pytest.approx(evaluated["oks"]) and scored["pcp"] == evaluated["pcp"]

    (entry,) = deeppose.report(output_path, coco_directory, tmp_path / "report")["entries"].values()
    assert entry["joints"] == evaluated["joint_names"]
    assert entry["test"]["oks"] == [pytest.approx(evaluated["oks"])]
    mean_oks, *_ = entry["test"]["stages"][-1]["mean_oks"]["mean"]
    assert mean_oks == pytest.approx(evaluated["mean_oks"]["mean"], abs=1e-4)


@pytest.mark.slow
def test_report_and_evaluate_agree_on_a_model_with_extra_joints(
    merged_run, coco_directory, tmp_path
):
    (entry,) = deeppose.report(merged_run, coco_directory, tmp_path)["entries"].values()
    stage_scores = deeppose.evaluate(merged_run, coco_directory)
    assert entry["test"]["oks"] == [pytest.approx(scores["oks"]) for scores in stage_scores]
    assert "mean OKS" in (tmp_path / "tables.md").read_text()
