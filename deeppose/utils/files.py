"""Atomic writes, locks and checks on output paths."""

import os
import shutil
import tomllib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from deeppose.errors import ArgumentError, ConfigError, DeepPoseError, OutputError

TEMPORARY_SUFFIX = ".part"  # of a file that is still being written


def read_toml(path: Path, error_type: type[DeepPoseError] = ConfigError) -> dict[str, Any]:
    """Parse a TOML file, which may have a byte order mark. Raise `error_type` if it is invalid."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (RecursionError, tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise error_type(f"{path} is not TOML in UTF-8: {error}") from None


def write_atomically(path: Path, content: bytes, sync: bool = True) -> None:
    """Write `content` to `path` through `open_atomic_write`."""
    with open_atomic_write(path, sync) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def open_atomic_write(path: Path, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` if the block succeeds.

    A crash leaves either the old file or the new one. So does a power failure if `sync` is set,
    which is slow for many small files.
    """
    # A process id is not unique among threads, containers or the nodes of a cluster.
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if path.is_file():  # it may be private, so its new content must not be readable yet
                temporary_path.touch(0o600)
            yield temporary_path
            if sync:
                with temporary_path.open("r+b") as file:
                    os.fsync(file.fileno())
            if path.is_file():
                _copy_permissions(path, temporary_path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    """Copy the group, owner, mode and ACL, as far as the user and the file system may set them."""
    status = source.stat()
    with suppress(AttributeError, OSError):  # Windows has no `os.chown`
        os.chown(target, -1, status.st_gid)
        os.chown(target, status.st_uid, -1)  # only root may do this
    with suppress(PermissionError):
        shutil.copystat(source, target)
        os.utime(target)  # `copystat` also copied the old modification time


def append_line(path: Path, line: str) -> None:
    with translate_write_errors(path), path.open("a") as file:
        file.write(line + "\n")


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` from writing `path`, such as a full disk, to an `OutputError`."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write {path} ({error.strerror or error}); earlier results are intact, so "
            "free some space and repeat the command (to continue training, with `resume=True`)"
        ) from None


@contextmanager
def lock_output(path: Path, wait: bool = False) -> Iterator[None]:
    """Hold an exclusive lock on the output `path`. The system releases it if the process dies.

    If another job holds the lock, block with `wait`, and otherwise raise `OutputError`.
    """
    lock_path = path.with_name(f".{path.name}.lock")
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(lock_path, timeout=-1 if wait else 0).acquire()
        except filelock.Timeout:
            raise OutputError(
                f"another job is writing {path}; wait for it, or choose another `out`"
            ) from None
    with lock:
        try:
            yield
        finally:
            with suppress(PermissionError):  # Windows does not delete an open file
                lock_path.unlink(missing_ok=True)


def check_directory_empty(directory: Path, output_type: str) -> None:
    """Raise `OutputError` if `directory` is a file, or contains anything that is not hidden."""
    if directory.is_file() or any(directory.glob("[!.]*")):
        raise OutputError(
            f"{directory} exists and is not a {output_type}; choose a new or empty `out`"
        )


def check_suffix(path: Path, suffix: str) -> None:
    """Require `suffix`, so that not even a forced `--out *.jpg` can overwrite an image."""
    if path.suffix.lower() != suffix:
        raise ArgumentError(f"`out` must end in {suffix}, got {path}")


def check_writable(path: Path) -> None:
    """Raise `OutputError` if `path` cannot be written, so that a long job fails at its start."""
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    is_special = path.exists() and not path.is_file()
    if is_special or not directory.is_dir() or not os.access(directory, os.W_OK):
        raise OutputError(f"cannot write {path}; name a file in a writable directory")
