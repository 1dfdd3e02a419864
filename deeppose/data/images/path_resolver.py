"""Resolving the image names in a label file to paths on this machine.

Paths are strings in this module, because pathlib would dominate the load time of a large file.
"""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Self

from deeppose.data.images.files import IMAGE_SUFFIXES
from deeppose.errors import DataError
from deeppose.utils.directories import walk_file_names

Components = tuple[str, ...]  # of a path in reverse: the file name, its directory, and so on


class ImagePathResolver:
    """Matches the image names in a label file with files.

    A name may use either path separator and any Unicode normalisation, may lack its suffix, and
    may include the directories of another machine. It is first tried literally, relative to
    `label_directory` and then to `root`. Only if no such file exists is it compared with
    `candidate_paths`.

    Attributes:
        exact_paths: Files that were found at the location that a name gives.
        inferred_matches: For each name that was matched with a file elsewhere, that file.
        partial_matches: For each name that shares only its last directories with a file, that file.
    """

    def __init__(
        self,
        candidate_paths: Iterable[str | Path],
        label_directory: Path,
        suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
        root: Path | None = None,
    ) -> None:
        self._candidate_paths, self._suffixes = candidate_paths, suffixes
        self._label_directory = os.fspath(label_directory)
        self._base_directories = dict.fromkeys(
            map(os.fspath, (label_directory, root or label_directory))
        )
        self._label_components = _split_path(os.path.abspath(label_directory))
        self._parse_directory = cache(Path)
        self._split_absolute_path = cache(lambda path: _split_path(os.path.abspath(path)))
        self._groups_by_match: dict[Components, dict[Components, list[str]]] = {}
        self._nearest_by_match: dict[Components, list[str]] = {}
        self._resolved_paths: dict[str, Path | None] = {}
        self.exact_paths: set[str] = set()
        self.inferred_matches: dict[str, str] = {}
        self.partial_matches: dict[str, str] = {}

    @classmethod
    def from_directory(
        cls, root: Path, label_directory: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES
    ) -> Self:
        """Return a resolver whose candidates are the files at any depth under `root`."""
        return cls(walk_file_names(root), label_directory, suffixes, root)

    def find_literal_path(self, name: str) -> str | None:
        """Return `name` joined to the label directory or to the root, if that is a file."""
        for directory in self._base_directories:
            path = os.path.join(directory, name.replace("\\", "/"))
            # `access` is faster than `isfile` for a missing path, since it raises no exception.
            if os.access(path, os.F_OK) and os.path.isfile(path):
                if directory == self._label_directory:
                    self.exact_paths.add(path)
                else:
                    self.inferred_matches[name] = path
                return path
        return None

    def find_path(self, name: str) -> Path | None:
        """Return the literal path, or else the candidate whose path ends most like `name`."""
        if name not in self._resolved_paths:
            path = self.find_literal_path(name) or self._match_candidates(name)
            self._resolved_paths[name] = self._make_path(path) if path else None
        return self._resolved_paths[name]

    def resolve_path(self, name: str) -> Path:
        """Return `find_path(name)`, or the path that `name` implies if no file matches."""
        return self.find_path(name) or self._make_path(
            os.path.join(self._label_directory, name.replace("\\", "/"))
        )

    def _match_candidates(self, name: str) -> str | None:
        paths = self._paths_by_name.get(name, [])
        if len(paths) == 1 and not self._is_under_label_directory(paths[0]):
            self.inferred_matches[name] = paths[0]  # a fast path for COCO's layout
            return paths[0]
        components = _split_path(name.strip())
        if not components or not (paths := self._paths_by_name.get(components[0], [])):
            return None
        match_length = 1  # the number of `components` that all of `paths` have
        while match_length < len(components) and (
            deeper_matches := self._filter_by_directory(paths, components[: match_length + 1])
        ):
            paths, match_length = deeper_matches, match_length + 1
        if match_length == 1 and components[1:] and components[1:2] in self._directory_names:
            return None  # its directory exists without it, so `paths` are different images
        best_path, *other_paths = (
            self._select_nearest(paths, components[:match_length]) if len(paths) > 1 else paths
        )
        if other_paths:
            raise DataError(
                f"'{name}' could be {best_path} or {other_paths[0]}; add its directory to the name"
            )
        if match_length > 1 or (len(components) == 1 and self._is_under_label_directory(best_path)):
            self.exact_paths.add(best_path)
            self.partial_matches[name] = best_path
        else:
            self.inferred_matches[name] = best_path
        return best_path

    def _filter_by_directory(self, paths: list[str], components: Components) -> list[str] | None:
        """Return those of `paths` that match the last of `components`. All match the others."""
        matched_components, depth = components[:-1], len(components) - 1
        if not (groups := self._groups_by_match.get(matched_components)):
            groups = defaultdict(list)
            for path in paths:
                groups[self._split_directory(path)[depth - 1 : depth]].append(path)
            if len(paths) > 1:
                self._groups_by_match[matched_components] = groups
        return groups.get(components[-1:])

    def _select_nearest(self, paths: list[str], matched_components: Components) -> list[str]:
        """Return the `paths` under the label directory, or else all, without symlinked repeats."""
        if matched_components not in self._nearest_by_match:
            nearest_paths = list(filter(self._is_under_label_directory, paths)) or paths
            unique_paths = {os.path.realpath(path): path for path in reversed(nearest_paths)}
            self._nearest_by_match[matched_components] = list(unique_paths.values())[::-1]
        return self._nearest_by_match[matched_components]

    def _is_under_label_directory(self, path: str) -> bool:
        components = self._split_directory(path)
        return components[::-1][: len(self._label_components)] == self._label_components[::-1]

    def _make_path(self, path: str) -> Path:
        """Return `Path(path)`, parsing each directory only once."""
        directory, separator, name = path.rpartition(os.sep)
        return self._parse_directory(directory + separator) / name

    def _split_directory(self, path: str) -> Components:
        """Return the components of the absolute directory that contains `path`."""
        return self._split_absolute_path(path[: path.rfind(os.sep) + 1])

    @cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        """The candidates by file name, both with and without the suffix."""
        paths_by_name = defaultdict(list)
        for path in map(str, self._candidate_paths):
            name = unicodedata.normalize("NFC", path.rpartition(os.sep)[2])
            if name.lower().endswith(self._suffixes):
                paths_by_name[name].append(path)
                paths_by_name[name.rpartition(".")[0]].append(path)
        return paths_by_name

    @cached_property
    def _directory_names(self) -> set[Components]:
        return {
            self._split_directory(path)[:1]
            for paths in self._paths_by_name.values()
            for path in paths
        }


def find_mismatched_names(*resolvers: ImagePathResolver) -> dict[str, Path]:
    """Return each name that was matched with a file that another name fits at least as well."""
    inferred_matches = [
        (name, os.path.abspath(path))
        for resolver in resolvers
        for name, path in resolver.inferred_matches.items()
    ]
    exact_paths = {
        os.path.abspath(path)
        for resolver in (resolvers if inferred_matches else ())  # `abspath` is slow in bulk
        for path in resolver.exact_paths
    }
    mismatches = {name: Path(path) for name, path in inferred_matches if path in exact_paths}

    names_by_path = defaultdict(set)
    for resolver in resolvers:
        for name, path in (resolver.inferred_matches | resolver.partial_matches).items():
            if "/" in name or "\\" in name:  # a name with no directory conflicts with no other
                names_by_path[os.path.abspath(path)].add(name)
    for path, names in names_by_path.items():
        if len(names) > 1:
            mismatches |= dict.fromkeys(_find_conflicting_names(names, path), Path(path))
    return mismatches


def _find_conflicting_names(names: set[str], path: str) -> list[str]:
    """Of several `names` for `path`, return those whose directories differ from the best one's."""
    directories = {name: _split_path(name)[1:] for name in sorted(names)}
    depths = {
        name: _count_common_prefix(directories[name], _split_path(path)[1:]) for name in names
    }
    best_name = max(directories, key=lambda name: (depths[name], len(directories[name])))
    conflicts = [
        name
        for name, components in directories.items()
        if _count_common_prefix(components, directories[best_name])
        < min(len(components), len(directories[best_name]))
    ]
    return conflicts + [best_name] * any(depths[name] == depths[best_name] for name in conflicts)


def _count_common_prefix(first: Components, second: Components) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b),
        min(len(first), len(second)),
    )


def _split_path(path: str) -> Components:
    components = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return tuple([component for component in components[::-1] if component not in ("", ".")])
