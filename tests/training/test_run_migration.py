"""Resuming the stored runs of earlier formats, and reading their checkpoints and sweeps."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import deeppose
from deeppose import DataError
from deeppose.models.migrations.runs import migrate_checkpoint
from deeppose.training.input_validation import load_training_inputs
from deeppose.training.step import Trainer
from deeppose.training.sweeps import read_sweep

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=["format-1", "format-2"])
def stored_directory(request):
    return STORED_DIRECTORY / request.param


@pytest.fixture
def run_copy(stored_directory, tmp_path):
    """A copy of the stored run, whose last checkpoint is at step 3 of stage 2."""
    return shutil.copytree(stored_directory / "run", tmp_path / "run")


def read_files(*paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    return {file: file.read_bytes() for file in files}


def test_old_run_resumes_after_a_second_interruption(
    stored_directory, run_copy, monkeypatch, caplog
):
    arguments = run_copy / "recipe.toml", stored_directory / "figures", run_copy
    names = "run.json", "model.safetensors", "validation.npz", "checkpoints/stage2-step3"
    original_files = read_files(*(run_copy / name for name in names))
    run_step, steps = Trainer.run_step, []

    def interrupt_once_at_step_5(trainer, features, batch, step):
        steps.append(step)
        if steps == [4, 5]:
            raise KeyboardInterrupt
        # The stored poses were trained on the batches that their version sampled, so replay those.
        structure, prefix = jax.tree.structure(batch), f"{stored_directory.name}/{step}"
        with np.load(STORED_DIRECTORY / "resumed-inputs.npz") as inputs:
            features, *leaves = (inputs[f"{prefix}/{i}"] for i in range(structure.num_leaves + 1))
        return run_step(trainer, features, jax.tree.unflatten(structure, leaves), step)

    monkeypatch.setattr(Trainer, "run_step", interrupt_once_at_step_5)
    with pytest.raises(KeyboardInterrupt):
        deeppose.train(*arguments, resume=True)
    assert read_files(*(run_copy / name for name in names)) == original_files
    model = deeppose.train(*arguments, resume=True)
    assert steps == [4, 5, 5, 6] and "cannot be read" not in caplog.text
    assert "damaged" not in caplog.text and "corrupt" not in caplog.text
    (expected,) = json.loads((stored_directory / "poses.json").read_text())
    (actual,) = deeppose.predict(stored_directory / expected["file_name"], model, "image")
    np.testing.assert_allclose(actual["keypoints"], expected["keypoints"], atol=0.02)


def test_old_run_rejects_other_data(run_copy, synthetic_directory):
    with pytest.raises(DataError, match="other data"):
        deeppose.train(run_copy / "recipe.toml", synthetic_directory, run_copy, resume=True)


def test_sweep_of_old_runs_opens(stored_directory, run_copy, tmp_path):
    entries = [{"settings": {"sigma": 1.5}, "run": run_copy.name}]
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 1, "cells": entries}))
    (trial,) = read_sweep(tmp_path)
    assert trial.name == "sigma=1.5" and not trial.finished
    shutil.copy(stored_directory / "model.safetensors", run_copy)
    assert trial.finished


def test_start_from_shipped_names_the_lsp_model(synthetic_directory, tmp_path):
    recipe = deeppose.load_recipe("finetune", {"start_from": "shipped"})
    recipe, _ = load_training_inputs(recipe, synthetic_directory, None, tmp_path, resume=False)
    assert recipe.start_from == "shipped:lsp@1"


def test_format_1_arrays_follow_the_old_attribute_order_in_each_collection():
    # The old names, in order: blocks.2.mix, blocks.2.narrow, blocks.2.widen, blocks.10.mix.
    old_order = ["blocks.2.out_proj", "blocks.2.fc2", "blocks.2.fc1", "blocks.10.out_proj"]
    new_order = ["blocks.2.fc1", "blocks.2.fc2", "blocks.2.out_proj", "blocks.10.out_proj"]

    def list_keys(layers):
        weight_keys = [f"backbone.{layer}.kernel" for layer in layers]
        keys = [f"weights.params.{key}" for key in weight_keys] + ["optimiser_state.1.0.count"]
        return keys + [
            f"optimiser_state.1.0.{m}.{key}" for m in ("mu", "nu") for key in weight_keys
        ]

    arrays = {f"{index:05d}": key for index, key in enumerate(list_keys(old_order))}
    assert migrate_checkpoint(arrays, list_keys(new_order)) == {key: key for key in arrays.values()}


def test_format_2_keys_are_renamed_in_every_collection():
    expected_keys = {
        "params.head.marks": "weights.params.head.joint_embedding",
        "statistics.backbone.entry.norm.var": "weights.batch_stats.backbone.stem.norm.var",
        "optimiser.1.0.mu.head.trust": "optimiser_state.1.0.mu.head.distance_penalty",
        "average.0.backbone.module.out.kernel": "ema_weights.params.backbone.module.out.kernel",
        "average.1.backbone.entry.norm.var": "ema_weights.batch_stats.backbone.stem.norm.var",
    }
    migrated = migrate_checkpoint(expected_keys, list(expected_keys.values()))
    assert migrated == {key: key for key in expected_keys.values()}
