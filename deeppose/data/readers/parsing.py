"""The `Labels` that readers return, and the parsing and error reporting that they share."""

import csv
import gc
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from deeppose.data.annotations import CocoAnnotations
from deeppose.data.dataset import WHOLE_IMAGE, People
from deeppose.errors import DataError
from deeppose.skeleton import Skeleton

if TYPE_CHECKING:
    from deeppose.data.readers.mpii import PckhScorer

BACKGROUND_POINTS = "points of no subject"  # an `Omission.category` of several readers
_SPLIT_WORDS = {"train": {"train"}, "test": {"test"}, "val": {"val", "valid", "validation"}}
T = TypeVar("T")
JsonObject = dict[str, Any]


class Omission(NamedTuple):
    """A label that was not read. `inspect` lists the locations under each category."""

    category: str
    location: str


@dataclass(frozen=True, eq=False)
class Labels:
    """The contents of one label file, or of one split of a labelling tool's project."""

    skeleton: Skeleton
    instances: People
    scorer: "PckhScorer | None" = None  # the format's own metrics, with a row for each instance
    is_model_labelled: bool = False
    image_sizes: Mapping[Path, tuple[int, int]] = field(default_factory=dict)  # as the file states
    annotations: CocoAnnotations | None = None  # for OKS
    boxes_from_labels: bool = False  # true if initial boxes were computed from the poses
    omissions: tuple[Omission, ...] = ()
    unused_files: tuple[Path, ...] = ()  # the project's label files that were not read
    is_benchmark_test_split: bool = False  # if so, a single file is by default all test data


# The key is the label file or directory. If that has several splits, each key ends in a split name.
LabelsByPath = dict[Path, Labels]


def make_instances(
    image_paths: Sequence[Path], poses: ArrayLike, boxes: ArrayLike | None = None
) -> People:
    """Return instances with `poses` (N, k, 2), in which NaN marks an unlabelled joint.

    `boxes` (N, 4) are the initial boxes, by default the full images.
    """
    boxes = np.tile(WHOLE_IMAGE, (len(image_paths), 1)) if boxes is None else boxes
    mask = np.ones(np.shape(poses)[:2], bool)
    return People(tuple(image_paths), np.reshape(boxes, (-1, 4)), np.asarray(poses), mask)


def find_split_names(name: str) -> list[str]:
    """Return those of "train", "test" and "val" that a word of `name` refers to."""
    words = {*re.split("[^a-z]", name.lower())}
    return [split for split, synonyms in _SPLIT_WORDS.items() if synonyms & words]


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable cycle detection, which slows down a large file although parsed JSON has no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_json(path: Path) -> Any:
    """Return the parsed content of `path`. Raise `DataError` if it is not UTF-8 JSON."""
    try:
        return json.loads(path.read_bytes())
    except UnicodeDecodeError:
        raise DataError(f"{path} is not in UTF-8; save it in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON ({error}); correct the syntax") from None


@contextmanager
def locate_errors(path: Path, location: str) -> Iterator[None]:
    """Convert a missing key or an invalid value to a `DataError` that names `path` and `location`.

    Code inside the block reports an invalid value by raising `ValueError` with the reason.
    """
    try:
        yield
    except KeyError as error:
        raise DataError(f"{path}: {location} lacks {error}; add it") from None
    except (
        AttributeError,
        IndexError,
        OverflowError,
        TypeError,
        ValueError,
        csv.Error,
        SyntaxError,
    ) as error:
        raise DataError(f"{path}: {location} is malformed ({error}); correct it") from None


def parse_batch(path: Path, noun: str, entries: list[Any], parse: Callable[[list[Any]], T]) -> T:
    """Apply `parse` to all `entries` at once; if that fails, to each, to name the invalid one."""
    try:
        with locate_errors(path, f"the {noun} list"):
            return parse(entries)
    except DataError:
        for position, entry in enumerate(entries, 1):
            with locate_errors(path, f"{noun} {position}"):
                parse([entry])
        raise


def parse_points(values: Any, joint_count: int) -> Float[np.ndarray, "joints 2"]:
    """Parse a flat or nested list of points. A null point, or a visibility of 0, becomes NaN."""
    if any(isinstance(value, list) for value in values) or len(values) == joint_count:
        points = [[None, None] if value in (None, []) else value for value in values]
        if any(not isinstance(point, list) or len(point) not in (2, 3) for point in points):
            raise ValueError("each point must be [x, y], [x, y, visibility] or null")
        if len(points) != joint_count:
            raise ValueError(f"it has {len(points)} points, not {joint_count}")
        values = [value for point in points for value in [*point, 1][:3]]
    if len(values) not in (2 * joint_count, 3 * joint_count):
        raise ValueError(
            f"it has {len(values)} numbers, not 2 or 3 for each of {joint_count} points"
        )
    array = np.array(values, float).reshape(joint_count, -1)
    return np.where((array[:, 2:] > 0).all(axis=1, keepdims=True), array[:, :2], np.nan)
