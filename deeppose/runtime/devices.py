"""Hardware-dependent behaviour: data parallelism, matmul precision and the CPU allocator."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from deeppose.config import Precision
from deeppose.microbatching import attach_pixels, detach_pixels
from deeppose.networks.kernels import enable_fused_attention
from deeppose.runtime.caches import enable_compilation_cache

PyTree = Any

HUGE_PAGE_HEAP_BYTES = 2**33  # enough for the workspace of any built-in recipe
# One heap arena has one lock. With 16 cores, XLA's compiler threads spend minutes waiting for it.
MAX_SINGLE_ARENA_CORES = 4


@dataclass(frozen=True)
class Devices:
    """Data parallelism over a batch's rows: `pmap` on several devices, `jit` on one."""

    local_count: int  # devices in each process
    process_count: int = 1
    process_index: int = 0

    @classmethod
    def from_local_process(cls) -> Self:
        """Return this process's devices only."""
        return cls(jax.local_device_count())

    @classmethod
    def from_all_processes(cls) -> Self:
        """Return the devices of all processes that `jax.distributed` has connected."""
        return cls(jax.local_device_count(), jax.process_count(), jax.process_index())

    @property
    def total_count(self) -> int:
        return self.local_count * self.process_count

    @property
    def axis_name(self) -> str | None:
        """The name of the mapped axis, for layers such as BatchNorm that reduce across it."""
        return "devices" if self.total_count > 1 else None

    def get_process_slice(self, row_count: int) -> slice:
        """Return the slice of `row_count` rows that this process loads. It may overrun the end."""
        length = -(-row_count // self.process_count)
        return slice(self.process_index * length, (self.process_index + 1) * length)

    def gather_rows(self, tree: PyTree) -> PyTree:
        """Concatenate all processes' rows, outside compiled code. It blocks until all call it."""
        is_distributed = self.process_count > 1
        return multihost_utils.process_allgather(tree, tiled=True) if is_distributed else tree

    def sum_across_devices(self, tree: PyTree) -> PyTree:
        """Sum `tree` over all devices, inside a function given to `compile_reduce`."""
        return jax.lax.psum(tree, self.axis_name) if self.axis_name else tree

    def derive_device_key(self, key: jax.Array) -> jax.Array:
        """Return a different random key on each device, inside compiled code."""
        axis_name = self.axis_name
        return jax.random.fold_in(key, jax.lax.axis_index(axis_name)) if axis_name else key

    def replicate_arrays(self, tree: PyTree) -> PyTree:
        """Copy `tree` to each local device once, so that later calls need no transfer."""
        if self.local_count == 1:
            return jax.device_put(tree)
        mesh = jax.sharding.Mesh(np.array(jax.local_devices()[: self.local_count]), ("devices",))
        return jax.device_put(tree, jax.NamedSharding(mesh, jax.P()))

    def compile_map(
        self, function: Callable[[PyTree, PyTree], PyTree]
    ) -> Callable[[PyTree, PyTree], PyTree]:
        """Compile `function(shared, batch)`, which returns one row for each row of `batch`."""
        function = enable_fused_attention(function)
        if self.local_count == 1:
            return jax.jit(function)
        mapped = self._compile_parallel(function, 0, jax.local_devices()[: self.local_count])
        return lambda *args: jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), mapped(*args))

    def compile_reduce(
        self, function: Callable[[PyTree, PyTree, PyTree], PyTree]
    ) -> Callable[..., PyTree]:
        """Compile `function(state, shared, batch)`, whose result is equal on all devices.

        A single process donates `state`, so that the result reuses its memory. With several
        processes it is not donated: if one is lost, the step fails and `state` must stay valid.
        """
        function = enable_fused_attention(function)
        donated = (0,) if self.process_count == 1 else ()
        if self.total_count == 1:
            return jax.jit(function, donate_argnums=donated)
        return self._compile_parallel(function, None, jax.devices()[: self.total_count], donated)

    def _compile_parallel(
        self, function: Callable, out_axes: int | None, devices: list, donated: tuple[int, ...] = ()
    ) -> Callable[..., PyTree]:
        """Apply `pmap`, sharding the rows of the last argument and replicating the others."""

        def apply_to_shard(first: PyTree, others: PyTree, pixels: Any, shard: PyTree) -> PyTree:
            return function(first, *others, attach_pixels(pixels, shard))

        axes: Any = {"in_axes": (None, None, None, 0), "out_axes": out_axes}
        mapped = jax.pmap(
            apply_to_shard, self.axis_name, devices=devices, donate_argnums=donated, **axes
        )

        def apply_to_batch(first: PyTree, *others: PyTree) -> PyTree:
            pixels, rows = detach_pixels(others[-1])
            shards = jax.tree.map(lambda x: x.reshape(self.local_count, -1, *x.shape[1:]), rows)
            return mapped(first, others[:-1], pixels, shards)

        return apply_to_batch


def get_matmul_dtype(precision: Precision) -> DTypeLike:
    """Return the input dtype of matrix products. They always accumulate in float32.

    "auto" is bfloat16 wherever the hardware has it. "mixed" is the same, but float32 on every CPU.
    """
    if precision in ("float32", "bfloat16"):
        return jnp.dtype(precision)
    allows_bfloat16 = precision == "auto" or jax.default_backend() != "cpu"
    return jnp.dtype("bfloat16" if allows_bfloat16 and has_bfloat16() else "float32")


@functools.cache
def has_bfloat16(cpu_info_path: Path = Path("/proc/cpuinfo")) -> bool:
    """Return True if the default device multiplies bfloat16 in hardware."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return cpu_info_path.exists() and "avx512_bf16" in cpu_info_path.read_text()
    return str(getattr(device, "compute_capability", "")).split(".")[0] not in ("5", "6", "7")


def get_physical_memory(memory_info_path: Path = Path("/proc/meminfo")) -> int:
    """Return the RAM in bytes, from `memory_info_path` on Linux and from psutil elsewhere."""
    if memory_info_path.exists():
        return 1024 * int(memory_info_path.read_text().partition("MemTotal:")[2].split()[0])
    import psutil

    return psutil.virtual_memory().total


@functools.cache
def tune_process() -> None:
    """Configure the allocators and enable the compilation cache, for the whole process.

    Only training and the CLI call this: prediction does not change a host program's settings.
    """
    # By default JAX preallocates 75% of every GPU's memory, which leaves none for a second job.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    _retain_freed_memory()
    enable_compilation_cache()


def _retain_freed_memory() -> None:
    """Make glibc reuse freed memory instead of returning it to the kernel.

    XLA allocates a step's workspace at each call. By default each of its pages is then faulted in
    again, which on a CPU takes about as long as the arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from <malloc.h>
        options = {trim_threshold: -1, mmap_max: 0}  # -1: never
        if len(os.sched_getaffinity(0)) <= MAX_SINGLE_ARENA_CORES:
            options[arena_max] = 1
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
        # NumPy requests huge pages for a large array. This one is never written, so it uses no
        # physical memory. Once it is freed, XLA reuses that heap and runs about 10% faster.
        with contextlib.suppress(MemoryError):
            np.empty(min(get_physical_memory() // 2, HUGE_PAGE_HEAP_BYTES), np.uint8)
