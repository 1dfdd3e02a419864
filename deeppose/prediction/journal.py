"""An append-only log of partial results, from which an interrupted job resumes."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deeppose.utils.files import append_line


class Journal:
    """JSON entries under keys, one a line, in a file beside `output_path` or else in memory."""

    def __init__(self, output_path: Path | None) -> None:
        self._path = output_path and output_path.with_name(f".{output_path.name}.journal")
        self._lines: list[bytes] = []

    def add_entry(self, key: str, entry: Any) -> None:
        line = f"{key} {json.dumps(entry)}"
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            append_line(self._path, f"\n{line}")  # the previous line may be truncated
        else:
            self._lines.append(line.encode())

    def read_entries(self, key: str) -> Iterator[Any]:
        """Yield the entries under `key` in order, with one in memory at a time."""
        prefix = f"{key} ".encode()
        path = self._path if self._path and self._path.exists() else None
        with path.open("rb") if path else contextlib.nullcontext(self._lines) as lines:
            for line in (line for line in lines if line.startswith(prefix)):
                with contextlib.suppress(ValueError):  # a crash truncated this line
                    yield json.loads(line.removeprefix(prefix))

    def delete_file(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)


def read_file_state(file: Path) -> object:
    """Return a cache key part that changes when `file` does, or None if it is inaccessible."""
    try:
        status = file.stat()
    except OSError:
        return None
    return file, status.st_size, status.st_mtime_ns
