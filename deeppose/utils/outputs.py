"""Output manifests, which keep a command from replacing a file that it did not write."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from deeppose.errors import OutputError
from deeppose.utils.files import append_line, check_writable, lock_output, open_atomic_write
from deeppose.utils.hashing import hash_file

# Manifests are stored beside the outputs and list relative paths, so that both can move together.
MANIFEST_DIRECTORY = ".deeppose-outputs"


class OutputEntry(NamedTuple):
    """The command that wrote an output, and the `owner` tag that it passed, if any."""

    command: str = ""
    owner: str = ""


@dataclass(frozen=True)
class OutputManifest:
    """Checks, writes and records the outputs of `command` at any depth under `directory`.

    The manifest is `<directory>/.deeppose-outputs/<command>.jsonl`, with a line of
    `[relative path, SHA-256, owner]` for each version of an output. It is only ever appended to, so
    jobs can run concurrently. An instance reads the manifests once: create one for each job.

    Attributes:
        force: Whether to replace files that `command` did not write, or that have changed since.
        inputs: The job's inputs, which are never replaced, under any name or link. A directory,
            such as a run, stands for the files directly in it, except outputs of `command`. Items
            that are not paths are ignored.
    """

    command: str
    directory: Path
    force: bool = False
    inputs: Iterable[object] = ()

    def check_outputs(self, paths: Iterable[Path]) -> None:
        """Raise `OutputError` if one of `paths` is not writable, or writing it would lose data."""
        for path in paths:
            check_writable(path)
            if not path.exists():
                continue
            is_output = self.command in (
                entry.command for entry in self._read_entries(path).values()
            )
            if _get_file_id(path) in self._input_ids or (
                _get_file_id(path.parent) in self._input_ids
                and not is_output
                and path.stat().st_size
            ):
                raise OutputError(f"{path} is also an input; choose another name for the output")
            if conflict := self._find_conflict(path):
                raise OutputError(
                    f"{path} {conflict}; choose another name, or replace it with `force=True`"
                )

    def write_output(self, path: Path, content: bytes, owner: str = "", sync: bool = True) -> None:
        """Write `content` to `path` through `open_output`."""
        with self.open_output(path, owner, sync) as temporary_path:
            temporary_path.write_bytes(content)

    @contextmanager
    def open_output(self, path: Path, owner: str = "", sync: bool = True) -> Iterator[Path]:
        """Write `path` as `open_atomic_write` does, and record it. Call `check_outputs` first.

        `owner` is a tag that distinguishes jobs of one command that share this file name.
        """
        with open_atomic_write(path, sync) as temporary_path:
            yield temporary_path
            digest, entry = hash_file(temporary_path), OutputEntry(self.command, owner)
            # Record the file before it is renamed, so that it is recognised after a crash.
            if (entries := self._entries[path]).get(digest) != entry:
                manifest_path = self.directory / MANIFEST_DIRECTORY / f"{self.command}.jsonl"
                manifest_path.parent.mkdir(exist_ok=True)
                line = json.dumps([path.relative_to(self.directory).as_posix(), digest, owner])
                append_line(manifest_path, f"\n{line}")  # the last line may be truncated
                entries[digest] = entry

    def remove_output(self, path: Path) -> None:
        """Delete the outdated output `path`, if it exists and may be replaced."""
        if path.is_file() and not self._find_conflict(path):
            path.unlink()

    def has_record(self, path: Path) -> bool:
        """Return True if any command has recorded an output at `path`, whatever it holds now."""
        return bool(self._read_entries(path))

    def find_entry(self, path: Path) -> OutputEntry | None:
        """Return the record of `path`, or None unless it is an unchanged output of deeppose."""
        entries = self._read_entries(path)
        return entries.get(hash_file(path)) if entries and path.is_file() else None

    def _find_conflict(self, path: Path) -> str | None:
        """Return the reason why the existing file `path` may not be replaced, if there is one."""
        if self.force or not path.stat().st_size:  # `mktemp` leaves an empty file
            return None
        if not self.has_record(path):
            return "exists, and deeppose has no record of writing it"
        if not (entry := self.find_entry(path)):
            return "has been changed since deeppose wrote it"
        command = entry.command or "another command"
        return None if entry.command == self.command else f"holds the output of {command}"

    def _read_entries(self, path: Path) -> dict[str, OutputEntry]:
        """Return the entry of each recorded version of `path`, by its digest."""
        # Earlier releases wrote a record for each output, with lines of "digest command", either
        # beside the output or at the root of its tree.
        records = (
            root / MANIFEST_DIRECTORY / f"{path.relative_to(root)}.sha256"
            for root in {self.directory, path.parent}
        )
        text = "\n".join(
            record.read_text(errors="replace") for record in records if record.is_file()
        )
        rows = (line.split(" ", 2) for line in text.splitlines() if line)
        return {digest: OutputEntry(*fields) for digest, *fields in rows} | self._entries[path]

    @cached_property
    def _entries(self) -> defaultdict[Path, dict[str, OutputEntry]]:
        """The content of every command's manifest, by path and then by digest."""
        entries: defaultdict[Path, dict[str, OutputEntry]] = defaultdict(dict)
        manifest_paths = (self.directory / MANIFEST_DIRECTORY).glob("*.jsonl")
        # This command's manifest is read last, in case another has written the same content.
        for manifest_path in sorted(manifest_paths, key=lambda path: path.stem == self.command):
            for line in filter(None, manifest_path.read_bytes().splitlines()):
                with suppress(RecursionError, TypeError, ValueError):  # a damaged line
                    name, digest, owner = json.loads(line)
                    entries[self.directory / name][digest] = OutputEntry(manifest_path.stem, owner)
        return entries

    @cached_property
    def _input_ids(self) -> set[tuple[int, int] | None]:
        return {_get_file_id(item) for item in self.inputs if isinstance(item, str | Path)} - {None}


@contextmanager
def reserve_output(
    path: Path | None, command: str, force: bool = False, inputs: Iterable[object] = ()
) -> Iterator[OutputManifest | None]:
    """Lock `path`, check that it may be replaced and yield its manifest, or None without `path`."""
    if path is None:
        yield None
        return
    check_writable(path)
    with lock_output(path):
        manifest = OutputManifest(command, path.parent, force, inputs)
        manifest.check_outputs([path])
        yield manifest


def _get_file_id(path: str | Path) -> tuple[int, int] | None:
    """Return the device and inode numbers, or None if `path` names nothing accessible."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
