"""Reporting the inputs that a batch command could not use."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from deeppose.data.records import Poses
from deeppose.errors import MediaError
from deeppose.skeleton import Skeleton
from deeppose.utils.outputs import OutputManifest

logger = logging.getLogger(__name__)


def report_skipped(errors: Sequence[str], has_results: bool = True) -> None:
    """Log each of `errors`, or raise the first if the command has no results at all."""
    if errors and not has_results:
        remainder = f" ({len(errors) - 1} more skipped)" if len(errors) > 1 else ""
        raise MediaError(errors[0] + remainder)
    for error in errors:
        logger.warning("skipped: %s", error)


def report_empty_images(results: Iterable[Poses], skeleton: Skeleton) -> None:
    """Log a warning for each image that has no records."""
    for poses in (poses for poses in results if not poses.records):
        logger.warning("no %s in %s", "person" if skeleton.is_human else "subject", poses.file_name)


def get_skipped_list_path(output_path: Path, manifest: OutputManifest) -> Path:
    """Return the path of the list of skipped inputs: `poses.skipped.txt` for `poses.csv`.

    It is `poses.csv.skipped.txt` if the shorter name belongs to another output, as to `poses.json`.
    """
    short_path = output_path.with_suffix(".skipped.txt")
    long_path = output_path.with_name(f"{output_path.name}.skipped.txt")
    entry = manifest.find_entry(short_path)
    owner_path = output_path.with_suffix(entry.owner) if entry and entry.owner else output_path
    is_taken = owner_path != output_path and owner_path.exists()
    return long_path if is_taken or long_path.exists() else short_path


def write_skipped_list(output_path: Path, errors: Sequence[str], manifest: OutputManifest) -> None:
    """Write `errors` beside `output_path`, one a line. With no errors, delete an outdated list."""
    path = get_skipped_list_path(output_path, manifest)
    if errors:
        content = "".join(f"{error}\n" for error in errors).encode(errors="backslashreplace")
        manifest.write_output(path, content, owner=output_path.suffix)
        logger.warning("the skipped inputs are listed in %s", path)
    else:
        manifest.remove_output(path)
