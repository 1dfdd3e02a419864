import itertools
import json
import shutil
from contextlib import contextmanager
from dataclasses import replace

import filelock
import numpy as np
import pytest

import deeppose
from deeppose import ConfigError, DataError, Dataset, OutputError, People, Skeleton, TrainingError
from deeppose.data.images.files import read_image_size
from deeppose.data.splits import split_datasets
from deeppose.evaluation.mean_pose_baseline import compare_with_mean_pose
from deeppose.evaluation.score_models import predict_test_split
from deeppose.evaluation.stage_predictions import StagePredictions
from deeppose.training.run import read_log
from deeppose.training.step import Trainer


@pytest.fixture
def assert_same_run(assert_same_weights):
    """A function that asserts that two runs have equal weights, and logs apart from times."""

    def compare_runs(*run_directories):
        assert_same_weights(*run_directories)
        actual_log, expected_log = (
            [entry | {"seconds": 0} for entry in read_log(path)] for path in run_directories
        )
        assert actual_log == expected_log

    return compare_runs


@contextmanager
def inject_fault(call_number, faulty_step):
    """Replace the call `call_number` of `Trainer.run_step`, counted from 1 over all stages."""
    run_step, call_numbers = Trainer.run_step, itertools.count(1)

    def dispatch_step(*args):
        return (faulty_step if next(call_numbers) == call_number else run_step)(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "run_step", dispatch_step)
        yield


def raise_interrupt(*_):
    raise KeyboardInterrupt


def test_run_directory_records_its_settings_and_progress(run_directory, tiny_overrides):
    content = json.loads((run_directory / "run.json").read_text())
    assert (content["format"], content["seed"]) == (3, 0)
    assert content["data"][0]["name"] == "synthetic figures"
    assert {"python", "jax", "flax", "deeppose"} <= content["versions"].keys()
    expected_recipe = deeppose.load_recipe("demo", tiny_overrides)
    assert deeppose.load_recipe(run_directory / "recipe.toml") == expected_recipe
    entries = [entry for entry in read_log(run_directory) if "validation" in entry]
    assert [(entry["stage"], entry["step"]) for entry in entries] == [
        (1, 3),
        (1, 6),
        (2, 3),
        (2, 6),
    ]
    checkpoint_names = {path.name for path in run_directory.glob("checkpoints/*")}
    assert checkpoint_names == {"stage2-step3", "stage2-step6"}


def test_resumed_run_equals_uninterrupted_run(
    run_directory, synthetic_directory, tiny_overrides, assert_same_run, tmp_path
):
    for _ in range(3):  # inside stage 1, at the start of stage 2, and inside stage 2
        with inject_fault(4, raise_interrupt), pytest.raises(KeyboardInterrupt):
            deeppose.train("demo", synthetic_directory, tmp_path, tiny_overrides, resume=True)
    deeppose.train("demo", synthetic_directory, tmp_path, tiny_overrides, resume=True)
    assert_same_run(tmp_path, run_directory)


def test_non_finite_loss_stops_the_run_and_keeps_its_checkpoint(
    run_directory, synthetic_directory, tiny_overrides, assert_same_run, tmp_path
):
    run_step, single_stage = Trainer.run_step, tiny_overrides | {"stages": 1}

    def run_nan_step(trainer, images, batch, step):
        batch = batch.replace(colour_transforms=batch.colour_transforms * np.nan)
        return run_step(trainer, images, batch, step)

    with inject_fault(6, run_nan_step), pytest.raises(TrainingError, match="stage 1, step 6"):
        deeppose.train("demo", synthetic_directory, tmp_path, single_stage)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["stage1-step3"]
    for settings in single_stage, tiny_overrides:  # a resumed run may gain stages
        deeppose.train("demo", synthetic_directory, tmp_path, settings, resume=True)
    assert_same_run(tmp_path, run_directory)


def test_existing_run_is_never_overwritten(
    run_directory, synthetic_directory, tiny_overrides, assert_same_run, tmp_path
):
    run_copy, data = shutil.copytree(run_directory, tmp_path / "run"), synthetic_directory
    other_data = deeppose.write_figures(tmp_path / "other", 20, seed=1)
    for error_type, message, source, out, changes, resume in [
        (OutputError, "resume=True", data, run_copy, {}, False),
        (OutputError, "not a run", data, other_data, {}, True),
        (ConfigError, "stage1.steps=6, not 7", data, run_copy, {"steps": 7}, True),
        (ConfigError, "stages=2, not 1", data, run_copy, {"stages": 1}, True),
        (DataError, "other data", other_data, run_copy, {}, True),
    ]:
        with pytest.raises(error_type, match=message):
            deeppose.train("demo", source, out, tiny_overrides | changes, resume)
    with filelock.FileLock(run_copy / ".lock"), pytest.raises(OutputError, match="another process"):
        deeppose.train("demo", data, run_copy, tiny_overrides, resume=True)
    assert_same_run(run_copy, run_directory)


def test_resume_keeps_split_and_skeleton_after_data_is_moved(
    run_directory, synthetic_directory, tiny_overrides, assert_same_run, tmp_path, monkeypatch
):
    run_copy = shutil.copytree(run_directory, tmp_path / "run")
    data_copy = shutil.copytree(synthetic_directory, tmp_path / "new")
    dataset = replace(deeppose.load_dataset(data_copy), name="new")
    changes = {"joints": dataset.skeleton.joints[::-1], "flip_pairs": (), "diam_pair": None}
    for key, value in changes.items():
        changed_dataset = replace(dataset, skeleton=replace(dataset.skeleton, **{key: value}))
        with pytest.raises(DataError, match=f"has {key} ="):
            deeppose.train("demo", changed_dataset, run_copy, tiny_overrides, resume=True)
    for name in ("model.safetensors", "validation.npz", "checkpoints"):
        (run_copy / name).rename(tmp_path / name)
    monkeypatch.setattr("deeppose.data.splits.VALIDATION_FRACTION", 0.5)
    deeppose.train("demo", dataset, run_copy, tiny_overrides, resume=True)
    assert_same_run(run_copy, run_directory)


def test_shuffled_test_labels_change_neither_weights_nor_predictions(
    run_directory, synthetic_directory, tiny_overrides, assert_same_run, tmp_path, rng, monkeypatch
):
    dataset = deeppose.load_dataset(synthetic_directory)
    shuffled = replace(dataset, test=replace(dataset.test, poses=rng.permuted(dataset.test.poses)))
    deeppose.train("demo", shuffled, tmp_path, tiny_overrides)
    assert_same_run(tmp_path, run_directory)

    estimates = []

    def record_predictions(*args, **options):
        output = predict_test_split(*args, **options)
        estimates.append(output.estimate.get_fields())
        return output

    monkeypatch.setattr("deeppose.evaluation.score_models.predict_test_split", record_predictions)
    deeppose.evaluate(run_directory, dataset)
    deeppose.evaluate(tmp_path, shuffled)
    expected, actual = estimates
    assert actual["pose"].shape[1] == 2  # both stages
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(("pixel_error", "is_warned"), [(0, False), (1000, True)])
def test_model_no_better_than_mean_pose_logs_a_warning(
    synthetic_directory, caplog, pixel_error, is_warned
):
    split = split_datasets([deeppose.load_dataset(synthetic_directory)], 200, seed=0)
    boxes = [[0, 0, *read_image_size(path)] for path in split.validation.files]
    instances = replace(split.validation, boxes=boxes)
    poses = instances.poses[:, None] + pixel_error
    compare_with_mean_pose(StagePredictions(instances, poses, None, None), split)
    assert ("no better than the mean pose" in caplog.text) == is_warned


def test_invalid_later_stage_is_rejected_before_training(synthetic_directory, tmp_path):
    for key, value in {"depth": 9, "pretrained": True}.items():
        with pytest.raises(ConfigError, match=key):
            deeppose.train("demo", synthetic_directory, tmp_path / "run", {f"stage3.{key}": value})
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_custom_skeleton_trains_and_evaluates(synthetic_directory, tiny_overrides, tmp_path):
    lsp = deeppose.load_dataset(synthetic_directory)
    train, test = (
        People(split.files, split.boxes, split.poses[:, [0, 12, 13]], split.mask[:, :3])
        for split in (lsp.train, lsp.test)
    )
    dataset = Dataset(
        "three points", "raw", Skeleton("three", ("foot", "neck", "top")), train, test
    )
    settings = {"head": "cells", "loss": "laplace", "flip_average": True, "displacements": "real"}
    settings |= {"context": "pose", "check_every": 6, "stage1.head_layers": 0}
    settings |= {"stage2.head_layers": 1}
    model = deeppose.train("demo", dataset, tmp_path, tiny_overrides | settings)
    joint_names = [list(scores["pdj"]["0.2"]) for scores in deeppose.evaluate(model, dataset)]
    assert joint_names == [["foot", "neck", "top", "mean"]] * 2
    assert deeppose.evaluate(model, synthetic_directory)[-1]["joint_names"] == ["neck"]


def test_cached_features_are_computed_once_and_resume_exactly(
    real_data_directory, assert_same_run, tmp_path, monkeypatch
):
    settings = {"stages": 1, "backbone": "resnet18", "pretrained": True, "depth": 2, "frozen": 1}
    settings |= {"cache": 2, "steps": 6, "check_every": 3, "batch": 2, "optimiser": "adam"}
    settings |= {"size": 16, "validation": 1}
    dataset = deeppose.load_dataset(real_data_directory / "flic-sample")
    reference_directory, resumed_directory = tmp_path / "reference", tmp_path / "resumed"
    extract_features, calls = Trainer.extract_features, []
    monkeypatch.setattr(
        Trainer, "extract_features", lambda *args: calls.append(1) or extract_features(*args)
    )
    deeppose.train("demo", dataset, reference_directory, settings)
    assert len(calls) == 2
    monkeypatch.setenv("DEEPPOSE_FEATURE_GB", "0")  # from here on, the cache spills to disk
    with inject_fault(4, raise_interrupt), pytest.raises(KeyboardInterrupt):
        deeppose.train("demo", dataset, resumed_directory, settings)
    deeppose.train("demo", dataset, resumed_directory, settings, resume=True)
    assert_same_run(resumed_directory, reference_directory)
    assert len(list(resumed_directory.iterdir())) == len(list(reference_directory.iterdir()))
