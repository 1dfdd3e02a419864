"""This process's rank and GPUs, from the environment that Slurm's `srun` or Open MPI sets."""

import logging
import re
from collections.abc import Mapping
from typing import NamedTuple

logger = logging.getLogger(__name__)

VISIBLE_GPU_VARIABLES = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
OPEN_MPI_SUFFIXES = "SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"


class Task(NamedTuple):
    """One process of a job. Indices start at 0, and `local` means on this node."""

    total_count: int
    rank: int
    local_count: int
    local_rank: int


def read_task(environment: Mapping[str, str]) -> Task | None:
    """Return the task that the launcher describes, or None if there is no launcher."""
    open_mpi_names = [f"OMPI_COMM_WORLD_{suffix}" for suffix in OPEN_MPI_SUFFIXES]
    if all(name in environment for name in open_mpi_names):  # it may run in a Slurm allocation
        return Task(*(int(environment[name]) for name in open_mpi_names))
    slurm_names = "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"
    if not all(name in environment for name in (*slurm_names, "SLURM_STEP_NODELIST")):
        return None
    count, rank, local_rank = (int(environment[name]) for name in slurm_names)
    # "2(x3),1" is three nodes with two tasks each, then a node with one.
    layout = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE")
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", layout or "")
    node_task_counts = [int(size) for size, repeats in groups for _ in range(int(repeats or 1))]
    if not node_task_counts:
        return None
    return Task(count, rank, node_task_counts[int(environment.get("SLURM_NODEID", 0))], local_rank)


def select_gpu_indices(task: Task, environment: Mapping[str, str]) -> list[int] | None:
    """Return the task's indices among its visible GPUs, or None for all of them."""
    if task.local_count == 1:
        return None
    node_gpu_count = int(environment.get("SLURM_GPUS_ON_NODE", 0))
    visible = next(filter(None, map(environment.get, VISIBLE_GPU_VARIABLES)), None)
    gpu_count = len(visible.split(",")) if visible else node_gpu_count or task.local_count
    requested_count = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # [type:]count
    if requested_count == str(gpu_count) or gpu_count * task.local_count <= node_gpu_count:
        return None  # the launcher shows each task only its own GPUs
    if gpu_count < task.local_count:
        return [task.local_rank % gpu_count]
    gpus_per_task, unused_count = divmod(gpu_count, task.local_count)
    if unused_count and not task.local_rank:
        logger.warning(
            f"{task.local_count} tasks leave {unused_count} of this node's {gpu_count} GPUs unused"
        )
    return list(range(task.local_rank * gpus_per_task, (task.local_rank + 1) * gpus_per_task))
