"""YOLO-pose: `data.yaml`, and for each image a text file with one line for each instance."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from deeppose.data.images.files import (
    IMAGE_SUFFIXES,
    ImageSize,
    find_images,
    map_catching_errors,
    read_header_size,
)
from deeppose.data.images.path_resolver import ImagePathResolver
from deeppose.data.readers.instances import InstanceAnnotation, build_labels
from deeppose.data.readers.parsing import LabelsByPath, Omission, locate_errors
from deeppose.errors import DataError, DeepPoseError
from deeppose.skeleton import COCO, check_joint_count
from deeppose.utils.directories import walk_file_names
from deeppose.utils.text import read_text, read_yaml

MAX_RELATIVE_COORDINATE = (
    2  # coordinates are fractions of the image size, and may exceed 1 slightly
)
_TRAIN_KEY = re.compile(rb"\btrain[\"']?\s*:")
# Lists of class names or of images are text files too, but do not start with a class index.
_LABEL_LINE = re.compile(rb"\W*[\d.]+[ \t]+[-.\d]")


def is_yolo_config(path: Path) -> bool:
    """Return True for a data set's YAML file. A model's has `kpt_shape` too, but no `train`."""
    content = path.read_bytes()
    is_model_config = b"backbone" in content and not _TRAIN_KEY.search(content)
    return b"kpt_shape" in content and not is_model_config


def read_yolo(path: Path, resolver: ImagePathResolver) -> LabelsByPath:
    """Return each split's labels, under a key that is `path` with the split as its last name."""
    config = read_yaml(path)
    with locate_errors(path, "the file"):
        joint_count, values_per_point = map(int, config["kpt_shape"])
        check_joint_count(joint_count, path)
        flip_indices = [int(index) for index in config.get("flip_idx") or range(joint_count)]
        is_involution = [flip_indices[index] for index in flip_indices] == list(range(joint_count))
        if values_per_point not in (2, 3) or not is_involution:
            raise ValueError(
                f"'kpt_shape' must be [{joint_count}, 2 or 3], and 'flip_idx' must swap pairs of "
                f"its {joint_count} points"
            )
        joints, names = _parse_joint_names(config, flip_indices), config.get("names") or {}
        class_names = names if isinstance(names, dict) else dict(enumerate(names))
        splits, omissions = _list_split_images(path, config)

    labels_by_path = {}
    flip_pairs = tuple(
        (joints[index], joints[partner])
        for index, partner in enumerate(flip_indices)
        if index < partner
    )
    for split, image_paths in splits.items():
        results = list(
            zip(image_paths, map_catching_errors(read_header_size, image_paths), strict=True)
        )
        # An unreadable image is omitted, because its labels are fractions of an unknown size.
        errors = [result for _, result in results if isinstance(result, DeepPoseError)]
        sizes = {
            str(image_path): result
            for image_path, result in results
            if not isinstance(result, DeepPoseError)
        }
        if not sizes:
            raise errors[0]
        omissions += [Omission("images that cannot be read", str(error)) for error in errors]
        instances = [
            instance
            for name, size in sizes.items()
            for instance in _read_instances(Path(name), size, joints, values_per_point, class_names)
        ]
        if instances or split != "test":
            labels = build_labels(
                path,
                instances,
                resolver,
                joints,
                image_sizes=sizes,
                negative_images=sizes,
                omissions=omissions,
            )
            if flip_pairs and labels.skeleton != COCO:
                labels = replace(labels, skeleton=replace(labels.skeleton, flip_pairs=flip_pairs))
            labels_by_path[path.with_name(split)] = labels
    return labels_by_path


def _parse_joint_names(config: dict[str, Any], flip_indices: list[int]) -> list[str]:
    """Return `kpt_names`, or COCO's names if `flip_indices` are COCO's, or else numbers from 1."""
    if names := config.get("kpt_names"):
        names = next(iter(names.values())) if isinstance(names, dict) else names
        if len(names) != len(flip_indices):
            raise ValueError(f"'kpt_names' has {len(names)} names, not {len(flip_indices)}")
        return list(map(str, names))
    numbers = [str(index + 1) for index in range(len(flip_indices))]
    return list(COCO.joints) if flip_indices == COCO.flip_indices else numbers


def _read_instances(
    image_path: Path,
    image_size: ImageSize,
    joints: list[str],
    values_per_point: int,
    class_names: dict[int, Any],
) -> Iterator[InstanceAnnotation]:
    """Yield one image's instances. A line has a class index, a box's centre and size, and points.

    The label file is under `labels`, or else beside the image. With neither, the image is negative.
    """
    path = _get_label_directory(image_path.parent) / f"{image_path.stem}.txt"
    path = path if path.is_file() else image_path.with_suffix(".txt")
    for line_number, line in enumerate(read_text(path).splitlines() if path.is_file() else (), 1):
        with locate_errors(path, f"line {line_number}"):
            if not len(values := np.array(line.split(), float)):
                continue
            if len(values) != (expected := 5 + len(joints) * values_per_point):
                raise ValueError(f"it has {len(values)} numbers, and 'kpt_shape' needs {expected}")
            centre, size, points = values[1:3], values[3:5], values[5:].reshape(len(joints), -1)
            mask = (
                points[:, 2] > 0 if values_per_point == 3 else (points >= 0).all(1) & points.any(1)
            )
            if np.abs([centre, size, *points[mask, :2]]).max() > MAX_RELATIVE_COORDINATE:
                raise ValueError("its coordinates must be fractions of the image size, from 0 to 1")
            yield InstanceAnnotation(
                str(image_path),
                {joints[index]: points[index, :2] * image_size for index in np.flatnonzero(mask)},
                np.ravel([(centre - size / 2) * image_size, size * image_size]).tolist(),
                str(class_names.get(int(values[0]), int(values[0]))),
            )


def _list_split_images(
    config_path: Path, config: dict[str, Any]
) -> tuple[dict[str, list[Path]], list[Omission]]:
    """Return each split's images. A split that repeats another is dropped; `test` may be absent."""
    validation = config.get("val") or config.get("validation") or config.get("valid")
    entries = {"train": config["train"], "val": validation, "test": config.get("test")}
    names = {
        split: list(map(str, entry if isinstance(entry, list) else filter(None, [entry])))
        for split, entry in entries.items()
    }
    root = _find_root(config_path, str(config.get("path") or ""), names["train"])
    resolver = _PathResolver(config_path, root)
    splits: dict[str, list[Path]] = {}
    omissions, image_directories = [], set()
    for split, split_names in names.items():
        image_paths = []
        for name in split_names:
            if not (path := resolver.resolve_path(name)):
                if split != "test":
                    raise DataError(
                        f"{config_path}: '{split}' names {name}, which is missing; correct it"
                    )
                omissions.append(
                    Omission("splits whose images are missing", f"{config_path}: test: {name}")
                )
            elif path.is_file():
                listed_paths = [
                    resolver.resolve_path(line, path.parent) or path.parent / line
                    for line in filter(None, map(str.strip, read_text(path).splitlines()))
                ]
                image_paths += listed_paths
                image_directories |= {image_path.parent for image_path in listed_paths}
            else:
                image_paths += find_images(path)
                image_directories.add(path)
        if image_paths and image_paths not in splits.values():
            splits[split] = image_paths
    orphans = _find_orphan_labels(image_directories)
    return splits, omissions + [Omission("label files with no image", name) for name in orphans]


def _find_root(config_path: Path, stated_root: str, train_names: list[str]) -> Path:
    """Return `stated_root`, the `path` key, or else the one directory that has `train_names`."""
    directory, stated = config_path.absolute().parent, PureWindowsPath(stated_root)

    def has_train_images(root: Path) -> bool:
        resolved = (_PathResolver(config_path, root).resolve_path(name) for name in train_names)
        return root.is_dir() and all(resolved)

    if has_train_images(literal_root := directory / stated.as_posix()):
        return literal_root
    tails = [Path(*stated.parts[start:]) for start in range(bool(stated.anchor), len(stated.parts))]
    tails = [tail for tail in tails if ".." not in tail.parts]
    for candidates in (
        [directory / tail for tail in tails] + [directory],
        [directory.parent / tail for tail in tails],
    ):
        roots = list(
            {root.resolve(): root for root in filter(has_train_images, candidates)}.values()
        )
        if len(roots) > 1:
            raise DataError(
                f"{config_path}: 'path' is {stated_root}, which is missing, and could be "
                f"{roots[0]} or {roots[1]}; correct it"
            )
        if roots:
            return roots[0]
    return directory


@dataclass
class _PathResolver:
    """Resolves a path literally, and only if that is absent, by its last components."""

    config_path: Path
    root: Path
    # For each result: the stated path that first gave it, and whether that path was shortened.
    _origins: dict[Path, tuple[PureWindowsPath, bool]] = field(default_factory=dict)

    def resolve_path(self, name: str, *directories: Path) -> Path | None:
        """Return the existing path for `name`, relative to one of `directories` or to the root."""
        stated = PureWindowsPath(name)  # which accepts both separators
        tails = [stated.as_posix()]
        if stated.anchor or stated.parts[:1] == ("..",):  # another machine's path, or Roboflow's
            tails += ["/".join(stated.parts[start:]) for start in range(1, len(stated.parts))]
        for index, tail in enumerate(tails):
            if index > 1 and tail == "images":  # that directory may hold every split
                continue
            for directory in (*directories, self.root):
                if (path := directory / tail).exists():
                    self._record_origin(path, stated, is_shortened=index > 0)
                    return path
        return None

    def _record_origin(self, path: Path, stated: PureWindowsPath, is_shortened: bool) -> None:
        """Raise if shortening has made two different stated paths resolve to `path`."""
        other, is_other_shortened = self._origins.setdefault(path, (stated, is_shortened))
        if other != stated and (is_shortened or is_other_shortened):
            raise DataError(
                f"{self.config_path}: {other.as_posix()} and {stated.as_posix()} could both be "
                f"{path}; correct the path that is missing"
            )


def _get_label_directory(image_directory: Path) -> Path:
    """Replace the last `images` component, if there is one, with `labels`."""
    before, separator, after = f"{image_directory.as_posix()}/".rpartition("/images/")
    return Path(f"{before}/labels/{after}") if separator else image_directory


def _find_orphan_labels(image_directories: Iterable[Path]) -> list[str]:
    """Return the label files for which no image has the same relative path and stem."""

    def index_stems(directory: Path, suffixes: tuple[str, ...]) -> dict[str, str]:
        names = (name for name in walk_file_names(directory) if name.lower().endswith(suffixes))
        return {name.rpartition(".")[0].removeprefix(str(directory)): name for name in names}

    orphans = set()
    for directory in image_directories:
        image_names = index_stems(directory, IMAGE_SUFFIXES)
        label_names = index_stems(_get_label_directory(directory), (".txt",))
        orphans |= {name for stem, name in label_names.items() if stem not in image_names}
    return sorted(name for name in orphans if _LABEL_LINE.match(Path(name).read_bytes()))
