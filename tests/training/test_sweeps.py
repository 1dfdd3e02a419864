import shutil
from dataclasses import replace

import filelock
import pytest
from PIL import Image

import deeppose
from deeppose import TrainingError
from deeppose.config import parse_grid
from deeppose.training import sweeps, train_cascade
from deeppose.training.run import Run, read_log
from deeppose.utils import code_digest

EMPTY_SWEEP = '{"format": 1, "cells": []}'


@pytest.fixture
def count_pending_stages(finished_sweep, synthetic_directory, tiny_overrides, caplog):
    """A function that counts the stages that a sweep would add to `finished_sweep`."""
    sweep_directory, _ = finished_sweep

    def count_stages(grid, data=synthetic_directory, **overrides):
        caplog.clear()
        settings = tiny_overrides | overrides
        deeppose.sweep("demo", data, sweep_directory, grid, settings, dry_run=True)
        return len(caplog.messages) - 1  # a summary, then one message for each stage

    return count_stages


def make_stage_lock(run_directory):
    return filelock.FileLock(run_directory.with_name(f".{run_directory.name}.lock"))


def test_trial_equals_the_run_that_train_gives(finished_sweep, run_directory, assert_same_weights):
    sweep_directory, (other_trial, trial) = finished_sweep
    assert len(list(sweep_directory.glob("runs/[!.]*"))) == 3  # the trials share stage 1
    assert_same_weights(trial.run, run_directory)
    with pytest.raises(AssertionError):
        assert_same_weights(other_trial.run, run_directory)
    trial_losses = [entry.get("loss") for entry in read_log(trial.run)]
    assert trial_losses == [entry.get("loss") for entry in read_log(run_directory)]


def test_only_stages_with_changed_settings_are_trained(count_pending_stages):
    assert count_pending_stages({"sigma": [1, 1.5]}) == 0
    assert count_pending_stages({"stages": [1, 2, 3, 4]}) == 2
    assert count_pending_stages({"sigma": [1, 2, 3]}) == 2
    assert count_pending_stages({"stage2.steps": [6, 7]}) == 1
    assert count_pending_stages({"seed": [0, 1], "sigma": [1, 1.5]}) == 3
    assert count_pending_stages({"sigma": [1, 1.5]}, learning_rate=0.02) == 3


def test_changed_image_retrains_but_moved_data_does_not(
    count_pending_stages, synthetic_directory, tmp_path
):
    data_copy = shutil.copytree(synthetic_directory, tmp_path / "copy")
    assert count_pending_stages({"sigma": [1]}, data_copy) == 0
    Image.new("RGB", (90, 90)).save(data_copy / "images/im0003.jpg")
    assert count_pending_stages({"sigma": [1]}, data_copy) == 2


@pytest.mark.parametrize(
    ("module_name", "addition", "expected_count"),
    [
        ("crops", b"EDITED = True", 2),
        ("training.step", b"EDITED = True", 2),
        ("training.train_cascade", b"EDITED = True", 2),
        ("networks.backbones.convolutional", b"EDITED = True", 2),
        ("crops", b"# a comment", 0),
        ("cli", b"EDITED = True", 0),
        ("reports.report", b"EDITED = True", 0),
    ],
)
def test_code_edit_retrains_only_if_it_can_affect_training(
    count_pending_stages, monkeypatch, module_name, addition, expected_count
):
    key = f"deeppose.{module_name}"
    monkeypatch.setitem(code_digest.SOURCES, key, code_digest.SOURCES[key] + addition)
    monkeypatch.setattr(sweeps, "hash_module_code", code_digest.hash_module_code.__wrapped__)
    assert count_pending_stages({"sigma": [1]}) == expected_count


def test_changed_skeleton_or_plugin_retrains(
    count_pending_stages, synthetic_directory, monkeypatch
):
    dataset = deeppose.load_dataset(synthetic_directory)
    assert count_pending_stages({"sigma": [1]}, replace(dataset, name="renamed")) == 0
    skeleton = deeppose.Skeleton("LSP", tuple(joint.upper() for joint in dataset.skeleton.joints))
    assert count_pending_stages({"sigma": [1]}, replace(dataset, skeleton=skeleton)) == 2
    monkeypatch.setattr(sweeps, "compute_plugin_digest", lambda config: "edited")
    assert count_pending_stages({"sigma": [1]}) == 2


def test_second_process_trains_only_unlocked_stages(tmp_path, monkeypatch):
    parent, *children = (tmp_path / name for name in ("parent", "a", "b", "c"))
    jobs = [sweeps._StageJob("", None, parent, None)]
    jobs += [sweeps._StageJob("", None, child, parent) for child in children]
    locks = {job.run_directory: make_stage_lock(job.run_directory) for job in jobs}
    finished_runs, trained_names = set(), []
    events = iter([(parent, children[0]), (children[0], None)])

    def advance_other_process(seconds):
        finished_run, started_run = next(events)
        finished_runs.add(finished_run)
        locks[finished_run].release()
        if started_run:
            locks[started_run].acquire()

    def record_training(recipe, datasets, run_directory, **_):
        trained_names.append(run_directory.name)

    monkeypatch.setattr(sweeps, "_is_finished", finished_runs.__contains__)
    monkeypatch.setattr(sweeps, "sleep", advance_other_process)
    monkeypatch.setattr(train_cascade, "fit_cascade", record_training)
    locks[parent].acquire()
    sweeps._run_jobs(jobs, [])
    assert trained_names == ["b", "c"]


def test_interrupted_sweep_resumes_to_the_same_weights(
    run_directory, synthetic_directory, tiny_overrides, assert_same_weights, tmp_path, monkeypatch
):
    arguments = "demo", synthetic_directory, tmp_path, {"stages": [1, 2]}, tiny_overrides
    save_checkpoint = Run.save_checkpoint

    def save_and_interrupt(run, stage_number, step, state):
        save_checkpoint(run, stage_number, step, state)
        if (stage_number, step) == (2, 3):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "save_checkpoint", save_and_interrupt)
        deeppose.sweep(*arguments)
    assert [trial.finished for trial in sweeps.read_sweep(tmp_path)] == [True, False]
    assert_same_weights(deeppose.sweep(*arguments)[1].run, run_directory)


def test_failing_or_locked_trial_does_not_block_the_others(
    synthetic_directory, tiny_overrides, tmp_path, monkeypatch
):
    settings, attempted_seeds = tiny_overrides | {"stages": 1}, []
    arguments = "demo", synthetic_directory, tmp_path, {"seed": [0, 1, 2]}, settings
    lock = make_stage_lock(deeppose.sweep(*arguments, dry_run=True)[0].run)
    assert not any(tmp_path.iterdir())
    (tmp_path / "sweep.json").write_text(EMPTY_SWEEP)
    lock.acquire()

    def fail_training(recipe, *_, **__):
        attempted_seeds.append(recipe.seed)
        lock.release()
        raise TrainingError("the loss is not finite")

    monkeypatch.setattr(train_cascade, "fit_cascade", fail_training)
    with pytest.raises(TrainingError, match=r"3 stage.*seed=1: the loss"):
        deeppose.sweep(*arguments)
    assert attempted_seeds == [1, 0, 2]


def test_damaged_model_fails_only_its_own_stage(
    synthetic_directory, tiny_overrides, tmp_path, monkeypatch
):
    settings, trained_runs = tiny_overrides | {"stages": 1}, []
    arguments = "demo", synthetic_directory, tmp_path, {"seed": [0, 1]}, settings
    damaged_run, intact_run = (trial.run for trial in deeppose.sweep(*arguments, dry_run=True))
    (tmp_path / "sweep.json").write_text(EMPTY_SWEEP)
    damaged_run.mkdir(parents=True)
    (damaged_run / "model.safetensors").write_bytes(b"truncated")
    monkeypatch.setattr(
        train_cascade, "fit_cascade", lambda *args, **_: trained_runs.append(args[2])
    )
    with pytest.raises(TrainingError, match=r"1 stage.*model\.safetensors"):
        deeppose.sweep(*arguments)
    assert trained_runs == [intact_run]


def test_grid_values_are_parsed_as_toml_or_text():
    grid = parse_grid(["sigma=0.5, 1", "head=cells,dense", "size=[98,140],112", "flip=true"])
    sizes = [[98, 140], 112]
    assert grid == {"sigma": [0.5, 1], "head": ["cells", "dense"], "size": sizes, "flip": [True]}


def test_invalid_sweep_is_rejected_before_training(
    run_failing_cli, synthetic_directory, run_directory, tmp_path
):
    argv = "sweep", "--recipe", "demo", "--data", synthetic_directory, "--out"
    assert "'sigma'" in run_failing_cli(*argv, tmp_path, "--grid", "sgima=1,2")
    assert "sigma=-2" in run_failing_cli(*argv, tmp_path, "--grid", "sigma=1,-2")
    assert "list of values" in run_failing_cli(*argv, tmp_path, "--grid", "sigma=")
    assert "twice" in run_failing_cli(*argv, tmp_path, "--grid", "seed=0", "seed=1")
    assert "not a sweep" in run_failing_cli(*argv, run_directory, "--grid", "seed=0")
    assert not any(tmp_path.iterdir())
