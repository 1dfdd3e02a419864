import threading
from functools import partial

import jax
import numpy as np
import pytest

import deeppose
from deeppose import TrainingError
from deeppose.training import loop
from deeppose.training.checkpoints import Checkpoints
from deeppose.training.run import read_log
from deeppose.training.step import Trainer, TrainState, Weights

LOWERING_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"


@pytest.fixture
def train_first_stage(synthetic_directory, tiny_overrides):
    def train_stage(out, changes=None, **options):
        overrides = tiny_overrides | {"stages": 1} | (changes or {})
        return deeppose.train("demo", synthetic_directory, out, overrides, resume=True, **options)

    return train_stage


def read_losses(run_directory):
    entries = [entry for entry in read_log(run_directory) if entry["stage"] == 1]
    return {entry["step"]: entry["loss"] for entry in entries if "loss" in entry}


def test_changing_the_schedule_compiles_nothing(train_first_stage, tmp_path):
    lowered_functions = []  # lowering precedes every compilation, even one that the cache serves

    def record_lowering(event, duration, **details):
        if event == LOWERING_EVENT:
            lowered_functions.append(details)

    train_first_stage(tmp_path / "first")
    changes = {"steps": 9, "check_every": 9, "learning_rate": 0.02, "schedule": "step"}
    changes |= {"warm_up": 2, "milestones": [3, 4, 5], "decay_factor": 0.5}
    jax.monitoring.register_event_duration_secs_listener(record_lowering)
    try:
        train_first_stage(tmp_path / "second", changes)
        assert not lowered_functions
        jax.jit(lambda x: x)(0)
        assert len(lowered_functions) == 1
    finally:
        jax.monitoring.unregister_event_duration_listener(record_lowering)
    assert deeppose.load_model(tmp_path / "second").stage_configs[0].step_count == 9


def test_blocks_end_at_validation_steps():
    blocks = loop.split_into_blocks(2, step_count=13, validation_interval=6, max_length=4)
    assert list(blocks) == [range(2, 6), range(6, 10), range(10, 12), range(12, 13)]


def test_results_do_not_depend_on_the_division_into_blocks(
    train_first_stage, run_directory, assert_same_weights, tmp_path, monkeypatch
):
    run_block, dispatched_steps = Trainer.run_block, []

    def run_faulty_block(trainer, images, batch, steps, padded_length):
        dispatched_steps.append(list(steps))
        if dispatched_steps[-1] == [4, 5, 6]:
            batch.targets.positions[1] = np.nan
        return run_block(trainer, images, batch, steps, padded_length)

    monkeypatch.setattr(loop, "choose_block_length", lambda: 20)
    train_first_stage(tmp_path / "full")
    actual, expected = read_losses(tmp_path / "full"), read_losses(run_directory)
    assert actual == pytest.approx(expected, rel=1e-3)

    monkeypatch.setattr(Trainer, "run_block", run_faulty_block)
    with pytest.raises(TrainingError, match="stage 1, step 5"):
        train_first_stage(tmp_path / "padded")
    assert [path.name for path in tmp_path.glob("padded/checkpoints/*")] == ["stage1-step3"]
    monkeypatch.setattr(loop, "split_into_blocks", lambda *_: [range(3, 4), range(4, 6)])
    train_first_stage(tmp_path / "padded")
    assert dispatched_steps == [[1, 2, 3], [4, 5, 6], [4], [5, 6]]
    assert_same_weights(tmp_path / "padded", tmp_path / "full")
    assert read_losses(tmp_path / "padded") == actual


def test_training_continues_while_a_checkpoint_is_written(
    train_first_stage, assert_same_weights, tmp_path, monkeypatch
):
    write_state, reached_last_step = Checkpoints._write_state, threading.Event()

    def write_after_last_step(*args):
        assert reached_last_step.wait(timeout=30)
        write_state(*args)

    monkeypatch.setattr(Checkpoints, "_write_state", write_after_last_step)
    train_stage = partial(train_first_stage, tmp_path)
    train_stage(on_log=lambda step, _: step == 6 and reached_last_step.set())
    # The delayed checkpoint holds the state of its own step, so resuming from it is exact.
    (tmp_path / "expected").mkdir()
    for name in "model.safetensors", "checkpoints/stage1-step6":
        (tmp_path / name).rename(tmp_path / "expected" / name.rpartition("/")[2])
    train_stage()
    assert_same_weights(tmp_path, tmp_path / "expected")


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("value", [1.0, np.nan, -np.inf])
def test_only_a_finite_state_has_a_snapshot(value, backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    state = jax.device_put(TrainState(Weights({"kernel": np.ones(2)}, {}), np.array([0, value])))
    snapshot = state.take_snapshot()
    state.optimiser_state.delete()  # as donation would
    assert state.take_snapshot() is None
    assert snapshot.optimiser_state.tolist() == [0, 1] if value == 1 else snapshot is None
