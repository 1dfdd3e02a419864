"""Two disk caches that reduce start-up time. Either may be deleted.

`compiled/` is JAX's persistent cache of machine code. JAX consults it only after tracing, so
`programs/` holds serialised traces and their weights; benchmarks/startup_latency.py measures both.
"""

import contextlib
import mmap
import os
import re
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import flax
import jax

from deeppose.errors import OutputError
from deeppose.utils.code_digest import SOURCES_DIGEST
from deeppose.utils.directories import get_cache_directory
from deeppose.utils.files import write_atomically
from deeppose.utils.hashing import make_cache_key

# Above these sizes, the least recently used entries are evicted.
MAX_MACHINE_CODE_BYTES, MAX_TRACE_CACHE_BYTES = 2**28, 2**30
CHECKSUM_BYTES = 4
_CODE_VERSIONS = SOURCES_DIGEST, jax.__version__, flax.__version__
_TRACING_OPTIONS = "jax_default_matmul_precision", "jax_enable_x64"
_READ_WARNING = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def enable_compilation_cache() -> None:
    """Enable JAX's compilation cache, unless it is enabled or its directory cannot be created."""
    directory = get_cache_directory() / "compiled"
    with contextlib.suppress(OSError):
        if not jax.config.values["jax_compilation_cache_dir"]:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(directory))
            jax.config.update("jax_compilation_cache_max_size", MAX_MACHINE_CODE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            _install_corrupt_entry_handler(directory)
            _delete_incomplete_entries(directory)


def _delete_incomplete_entries(directory: Path) -> None:
    """Delete entries that a killed process left with no access-time file. They block all writes."""
    with filelock.FileLock(directory / ".lockfile", timeout=1):  # the lock that JAX uses
        names = {path.name for path in directory.iterdir()}
        for name in names:
            if name.endswith("-cache") and f"{name.removesuffix('-cache')}-atime" not in names:
                (directory / name).unlink()


def _install_corrupt_entry_handler(directory: Path) -> None:
    """Delete an entry when JAX warns that it is corrupt, because JAX never overwrites one."""
    original_handler = warnings.showwarning

    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if match := _READ_WARNING.match(str(message)):
            with contextlib.suppress(OSError):
                for entry in list(directory.glob(f"{match[1]}-*-cache")):
                    entry.unlink(missing_ok=True)
                return
        original_handler(message, *args, **kwargs)

    warnings.showwarning = handle_warning


def get_cached_bytes(key: object, compute_content: Callable[[], bytes]) -> memoryview:
    """Return `compute_content()`, cached on disk by `key`, the source code and JAX's settings."""
    jax_settings = jax.default_backend(), *map(jax.config.values.get, _TRACING_OPTIONS)
    path = get_cache_directory() / "programs" / make_cache_key(key, _CODE_VERSIONS, jax_settings)
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        entry = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        if entry[-CHECKSUM_BYTES:] == _compute_checksum(entry[:-CHECKSUM_BYTES]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return entry[:-CHECKSUM_BYTES]
    content = compute_content()
    with contextlib.suppress(OSError, OutputError):  # a full or read-only disk only costs time
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, content + _compute_checksum(content))
        _evict_entries(path.parent)
    return memoryview(content)


def _compute_checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(CHECKSUM_BYTES)


def _evict_entries(directory: Path) -> None:
    total_bytes = 0
    for path in sorted(directory.iterdir(), key=lambda path: -path.stat().st_mtime):
        if (total_bytes := total_bytes + path.stat().st_size) > MAX_TRACE_CACHE_BYTES:
            path.unlink()
