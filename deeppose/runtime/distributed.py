"""Multi-process training: each process has its own devices and loads a slice of every batch."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from deeppose.errors import ArgumentError, TrainingError
from deeppose.runtime.devices import Devices
from deeppose.runtime.launchers import read_task, select_gpu_indices
from deeppose.utils.hashing import make_cache_key


def join(coordinator: str, processes: int | None = None, process: int | None = None) -> None:
    """Connect to the other processes of a job, to train on several machines.

    Call it before anything else that uses JAX. It blocks until all processes have called it. Under
    Slurm or Open MPI, `processes` and `process` are read from the environment, and each node's GPUs
    are divided among its processes. See [several machines](performance.md#several-machines).

    Args:
        coordinator: The address at which process 0 listens, as `"HOST:PORT"`.
        processes: The number of processes in the job.
        process: The index of this process, from 0.

    Example:
        ```python
        deeppose.join("node0:7700", processes=2, process=0)
        deeppose.train("best", "lsp", "runs/best")
        ```
    """
    if not re.fullmatch(r"\S+:\d{1,5}", coordinator):
        raise ArgumentError(f"`coordinator` must be process 0's HOST:PORT, got '{coordinator}'")
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    # Only process 0 would get cache hits, and its cached executables can deadlock with the freshly
    # compiled ones of the other processes.
    jax.config.update("jax_enable_compilation_cache", False)
    options: dict[str, Any] = {}
    if task := read_task(os.environ):
        processes = task.total_count if processes is None else processes
        process = task.rank if process is None else process
        options["cluster_detection_method"] = "deactivate"  # it would assign one GPU per process
        if not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
            options["local_device_ids"] = select_gpu_indices(task, os.environ)
    try:
        # Without `coordinator_bind_address`, the coordinator listens on every interface.
        jax.distributed.initialize(
            coordinator, processes, process, coordinator_bind_address=coordinator, **options
        )
    except (RuntimeError, ValueError) as error:
        raise TrainingError(
            f"cannot join the job at {coordinator} ({error}); give each process the same "
            "`processes` and a distinct `process`, counted from 0"
        ) from None


def check_equal_device_counts() -> None:
    """Raise unless all processes have the same number of devices, which `pmap` requires."""
    device_counts = set(Counter(device.process_index for device in jax.devices()).values())
    if len(device_counts) > 1:
        raise TrainingError(
            f"the processes have from {min(device_counts)} to {max(device_counts)} devices each; "
            "give every node the same number of tasks and of GPUs"
        )


def check_equal_across_processes(devices: Devices, description: str, value: object) -> None:
    """Raise unless `repr(value)` is equal in all processes. It blocks until all have called it."""
    if devices.process_count == 1:  # the digest of a large data set takes seconds
        return
    digest = np.frombuffer(make_cache_key(value).encode(), np.uint8)
    if (devices.gather_rows(digest[None]) != digest).any():
        raise TrainingError(
            f"the processes do not have the same {description}; "
            "run the same command in all of them, with `out` on a shared file system"
        )


@contextmanager
def translate_collective_errors(devices: Devices) -> Iterator[None]:
    """Convert the failure of a collective operation between processes to a `TrainingError`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if devices.process_count == 1 or not re.search("gloo|nccl", str(error), re.IGNORECASE):
            raise
        raise TrainingError(
            "another process of this job has stopped; restart all of them with `resume=True`"
        ) from None
