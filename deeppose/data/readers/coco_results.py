"""COCO results files, of boxes or of poses, and the matching of their image names with files."""
# ruff: noqa: PTH100 (`Path.resolve` would follow links, whose own names the results refer to)

import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from deeppose.data.images.path_resolver import ImagePathResolver
from deeppose.data.readers.coco import EntriesById, index_entries
from deeppose.data.readers.parsing import JsonObject, locate_errors
from deeppose.errors import DataError, DeepPoseError

COCO_NAME_PREFIX = r"COCO_[a-z]+\d{4}_"  # precedes the id in the file names of 2014 and 2015


class CocoResults(NamedTuple):
    """A complete COCO file, or a bare list of results, which has no images or categories."""

    entries: list[JsonObject]
    images: EntriesById
    categories: EntriesById

    def get_image_name(self, entry: JsonObject) -> str | None:
        """Return the `file_name` of `entry` or of its image, if the file has either."""
        image = entry if entry.get("file_name") else self.images.get(str(entry["image_id"]), {})
        return str(image.get("file_name") or "") or None


def parse_results(path: Path, content: Any) -> CocoResults:
    with locate_errors(path, "the file"):
        content = content if isinstance(content, dict) else {"annotations": content}
        entries = list(content["annotations"])
        return CocoResults(
            entries,
            index_entries(path, content, "images", "file_name"),
            index_entries(path, content, "categories"),
        )


def match_images(
    names: Iterable[str],
    image_paths: Collection[Path],
    results_path: Path,
    other_paths: Collection[Path] = (),
) -> dict[str, Path]:
    """Map each of `names`, from the file `results_path`, to the one of `image_paths` it refers to.

    A name is a path, or a number such as 785 for 000000000785.jpg. A name that refers to none of
    `image_paths`, or to one of `other_paths`, is absent from the result.
    """
    target_resolver = ImagePathResolver(image_paths, results_path.parent)
    full_resolver = ImagePathResolver([*image_paths, *other_paths], results_path.parent)
    exact_paths = {os.path.abspath(path): path for path in image_paths}
    numeric_stems = {
        digits.lstrip("0"): path.stem
        for path in image_paths
        if (digits := re.sub(f"^{COCO_NAME_PREFIX}", "", path.stem)).isdecimal()
    }
    path_suffixes = {
        components[start:]
        for components in map(_split_path, exact_paths)
        for start in range(len(components))
    }
    matches, ambiguity_errors = {}, {}
    depths: dict[str, float] = {}  # how many of a name's directories agree with an image's path
    for name in dict.fromkeys(names):
        path = exact_paths.get(os.path.abspath(results_path.parent / name))
        if path := path or exact_paths.get(os.path.abspath(name)):
            matches[name], depths[name] = path, math.inf
            continue
        components = _split_path(
            numeric_stems.get(name.lstrip("0"), name) if name.isdecimal() else name
        )
        depths[name] = sum(
            components[start:] in path_suffixes for start in range(len(components) - 1)
        )
        resolver = full_resolver if len(components) > 1 else target_resolver
        try:
            path = resolver.find_path("/".join(components))
        except DeepPoseError as error:
            ambiguity_errors[name] = error
        if path and os.path.abspath(path) in exact_paths:
            matches[name] = path
    return _drop_weak_matches(matches, depths, ambiguity_errors, results_path)


def _drop_weak_matches(
    matches: dict[str, Path],
    depths: dict[str, float],
    ambiguity_errors: dict[str, DeepPoseError],
    results_path: Path,
) -> dict[str, Path]:
    """Drop the names that refer to another directory. Raise if a remaining name is ambiguous.

    A name refers to another directory if it matches only partially, and another name matches the
    same directory to a greater depth.
    """
    max_depths = defaultdict[Path, float](int)
    for name, path in matches.items():
        max_depths[path.parent] = max(max_depths[path.parent], depths[name])

    def is_partial(name: str) -> bool:
        return depths[name] < len(_split_path(name)) - 1

    for name, error in ambiguity_errors.items():
        if not is_partial(name) or depths[name] >= max(max_depths.values(), default=0):
            raise error
    name_by_path: dict[Path, str] = {}
    for name in list(filter(is_partial, matches)):
        if depths[name] < max_depths[(path := matches[name]).parent]:
            del matches[name]
        elif _split_path(first := name_by_path.setdefault(path, name)) != _split_path(name):
            raise DataError(
                f"{results_path}: '{first}' and '{name}' could both be {path}; keep one"
            )
    return matches


def _split_path(name: str) -> tuple[str, ...]:
    return PureWindowsPath(unicodedata.normalize("NFC", name.strip())).parts
