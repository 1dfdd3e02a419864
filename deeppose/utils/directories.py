"""Recursive directory search, and the location of the cache."""

import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs

logger = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    return Path(os.environ.get("DEEPPOSE_CACHE") or platformdirs.user_cache_dir("deeppose"))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")  # macOS's zips; NAS thumbnails


def walk_files(root: str | Path) -> Iterator[Path]:
    """Yield the files at any depth under `root` in sorted order, except hidden ones.

    Symbolic links are followed, unless they lead to a directory that the search is already inside.
    """
    return map(Path, walk_file_names(root))


def walk_file_names(
    root: str | Path, max_depth: float = math.inf, suffix: str = ""
) -> Iterator[str]:
    """Yield the paths of `walk_files` as strings, which are several times cheaper to create.

    A `max_depth` of 1 searches only `root` itself. `suffix` is lower case, and matches any case.
    """
    if (real_root := Path(root).resolve()).is_dir():
        ancestor_ids = set(map(_get_directory_id, (real_root, *real_root.parents)))
        yield from _walk_directory(os.fspath(root), ancestor_ids, max_depth, suffix)


def _walk_directory(
    directory: str, ancestor_ids: set[tuple[int, int]], max_depth: float, suffix: str
) -> Iterator[str]:
    try:
        with os.scandir(directory) as entries:
            visible_entries = [
                entry
                for entry in entries
                if entry.name.lower().endswith(suffix) or _is_directory(entry)
                if not is_hidden(entry.name)
            ]
    except PermissionError:
        logger.warning("skipped: no permission to read the directory %s", directory)
        return
    for entry in sorted(visible_entries, key=lambda entry: entry.name):
        if not _is_directory(entry):
            yield entry.path
        elif max_depth > 1 and (directory_id := _get_directory_id(entry.path)) not in ancestor_ids:
            inner_ids = ancestor_ids | {directory_id}
            yield from _walk_directory(entry.path, inner_ids, max_depth - 1, suffix)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    """Return False for a broken link, so that reading it as a file reports its name."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _get_directory_id(directory: str | Path) -> tuple[int, int]:
    status = os.stat(directory)
    return status.st_dev, status.st_ino
