import shutil
from collections import OrderedDict

import jax
import numpy as np
import pytest

from deeppose import ModelError
from deeppose.training.checkpoints import Checkpoints
from deeppose.training.step import TrainState, Weights


def make_state(value, key="head.kernel", shape=(2, 3)):
    params = OrderedDict({key: np.full(shape, value, np.float32)})
    return TrainState(Weights(params, OrderedDict()), np.int32(7))


def write_checkpoint(checkpoints, stage_number, step):
    checkpoints.save_state(stage_number, step, make_state(step))
    checkpoints.wait_for_write()


def assert_same_state(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    np.testing.assert_equal(jax.tree.leaves(actual), jax.tree.leaves(expected))


def test_last_two_checkpoints_are_kept_in_a_path_with_glob_characters(tmp_path):
    directory = tmp_path / "run [1] *"
    (directory / "stage1-step5.orbax-checkpoint-tmp").mkdir(parents=True)  # left by SIGKILL
    for stage_number, step in (1, 9), (1, 10), (2, 3):
        write_checkpoint(Checkpoints(directory), stage_number, step)
    assert sorted(path.name for path in directory.iterdir()) == ["stage1-step10", "stage2-step3"]
    step, state = Checkpoints(directory).restore_state(1, make_state(0))
    assert step == 10
    assert_same_state(state, make_state(10))
    write_checkpoint(Checkpoints(directory), 1, 4)  # stage 1 is being trained again
    assert [path.name for path in directory.iterdir()] == ["stage1-step4"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"key": "neck.kernel"}, "neck.kernel' is absent"), ({"shape": (3, 2)}, r"is \(2, 3\)")],
)
def test_restore_rejects_other_keys_or_shapes(tmp_path, changes, message):
    Checkpoints(tmp_path).save_state(1, 3, make_state(3))  # restoring waits for the write
    with pytest.raises(ModelError, match=message):
        Checkpoints(tmp_path).restore_state(1, make_state(0, **changes))


def test_missing_or_truncated_file_never_gives_wrong_weights_or_blocks_saving(tmp_path):
    intact_directory = tmp_path / "intact"
    for step in 1, 2:
        write_checkpoint(Checkpoints(intact_directory), 1, step)
    paths = [path for path in intact_directory.glob("stage1-step2/**/*") if path.is_file()]
    for index, path in enumerate(paths * 2):
        directory = shutil.copytree(intact_directory, tmp_path / str(index))
        damaged_path = directory / path.relative_to(intact_directory)
        damaged_path.unlink()
        if index < len(paths):
            damaged_path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        step, state = (checkpoints := Checkpoints(directory)).restore_state(1, make_state(0))
        assert step
        assert_same_state(state, make_state(step))
        write_checkpoint(checkpoints, 1, 3)
