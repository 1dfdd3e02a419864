import os
from unittest import mock

import jax
import pytest

import deeppose
from deeppose.runtime.devices import get_physical_memory
from deeppose.runtime.launchers import Task, read_task, select_gpu_indices

SLURM = {
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "1",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
}
FOUR_GPUS = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}


@pytest.mark.parametrize(
    ("local_count", "environment", "expected"),
    [
        (1, FOUR_GPUS, None),
        (1, {}, None),
        (2, FOUR_GPUS, [2, 3]),
        (2, {"SLURM_GPUS_ON_NODE": "4"}, [2, 3]),
        (3, FOUR_GPUS, [2]),
        (4, FOUR_GPUS, [3]),
        (4, {}, [3]),
        (4, {"CUDA_VISIBLE_DEVICES": "0"}, [0]),
        (2, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "a100:2"}, None),
        (2, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_ON_NODE": "4"}, None),
        (2, FOUR_GPUS | {"SLURM_GPUS_PER_TASK": "2"}, [2, 3]),
    ],
)
def test_select_gpu_indices_for_last_task_on_node(local_count, environment, expected):
    task = Task(8, 7, local_count, local_count - 1)
    assert select_gpu_indices(task, environment) == expected


def test_read_task_parses_slurm_and_open_mpi():
    layout = {"SLURM_STEP_TASKS_PER_NODE": "4,2(x2),1", "SLURM_NODEID": "2"}
    assert read_task(SLURM | layout) == Task(2, 1, 2, 0)
    open_mpi = {"SIZE": "8", "RANK": "5", "LOCAL_SIZE": "4", "LOCAL_RANK": "1"}
    open_mpi = {f"OMPI_COMM_WORLD_{suffix}": value for suffix, value in open_mpi.items()}
    assert read_task(SLURM | open_mpi) == Task(8, 5, 4, 1)
    assert read_task({}) is None


def test_join_keeps_all_gpus_with_one_task_per_node():
    with (
        mock.patch.dict(os.environ, SLURM | FOUR_GPUS),
        mock.patch.object(jax.config, "update"),
        mock.patch.object(jax.distributed, "initialize") as initialize,
    ):
        deeppose.join("127.0.0.1:7700")
    assert initialize.call_args.args == ("127.0.0.1:7700", 2, 1)
    assert initialize.call_args.kwargs["local_device_ids"] is None
    assert initialize.call_args.kwargs["cluster_detection_method"] == "deactivate"


def test_physical_memory_needs_no_sysconf(monkeypatch, tmp_path):
    expected = get_physical_memory(tmp_path / "absent")
    monkeypatch.delattr(os, "sysconf", raising=False)
    assert get_physical_memory() == expected > 0
