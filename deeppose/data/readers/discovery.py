"""Find the files that hold a data set's labels, and select the reader for their format."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from deeppose.data.images.path_resolver import ImagePathResolver
from deeppose.data.readers import deeplabcut, labelme, mpii, yolo
from deeppose.data.readers.coco import read_coco
from deeppose.data.readers.cvat import is_cvat_file, read_cvat
from deeppose.data.readers.label_studio import read_label_studio
from deeppose.data.readers.parsing import (
    JsonObject,
    Labels,
    LabelsByPath,
    find_split_names,
    read_json,
)
from deeppose.data.readers.record_lists import read_point_list, read_prediction_records
from deeppose.data.readers.sleap import read_sleap
from deeppose.errors import DataError, DeepPoseError
from deeppose.utils.directories import walk_file_names

logger = logging.getLogger(__name__)

JsonReader = Callable[[Path, Any, ImagePathResolver], Labels | None]

YAML_SUFFIXES = ".yaml", ".yml"
LABEL_SUFFIXES = ".json", ".csv", ".xml", ".slp", ".mat", *YAML_SUFFIXES
# The formats that are lists of records, by the keys that identify their first record.
_LIST_READERS: dict[tuple[str, ...], JsonReader] = {
    ("kps",): read_point_list,
    ("center", "image"): mpii.read_mpii,
    ("file_name", "keypoints"): read_prediction_records,
    ("data", "annotations"): read_label_studio,
    ("data", "completions"): read_label_studio,  # exports of older versions
    ("annotation_id",): read_label_studio,  # JSON-MIN
}
# An unparsable file that contains one of these keys is a corrupt label file, not an unrelated file.
_LABELME_KEYS = re.compile(rb'"(shapes|imagePath)"')
_LABEL_KEYS = re.compile(rb'"(annotations|categories|file_name|joints|keypoint(s|labels)|kps)"')
_LABEL_DIRECTORY_NAMES = ("annotations", "annot")  # the images are in a sibling of these


@dataclass
class LabelDiscovery:
    """Searches `source`: one file, or a directory and its immediate subdirectories."""

    source: Path
    resolvers: dict[Path, ImagePathResolver] = field(default_factory=dict)  # by label file
    _labelme_files: dict[Path, labelme.ImageShapes] = field(default_factory=dict)
    _labelme_directories: set[Path] = field(default_factory=set)
    _labelme_error: DeepPoseError | None = None
    _unrelated_error: DeepPoseError | None = None  # raised only if no file has labels

    @property
    def directory(self) -> Path:
        return self.source if self.source.is_dir() else self.source.parent

    def read_labels(self) -> LabelsByPath:
        """Return the labels of one format. Model-labelled files are used only as a last resort.

        A labelling tool's project is chosen over JSON files that are unreadable or label fewer
        images, so that an unrelated file neither blocks nor replaces it.
        """
        candidates, errors = [], []
        for read in self._read_json_files, self._read_project:
            try:
                candidates.append(_select_labels(read()))
            except DeepPoseError as error:
                errors.append(error)
        if ground_truth := list(filter(_is_ground_truth, candidates)):
            for ignored_error in errors:
                logger.warning(f"not used: {ignored_error}")
            return max(ground_truth, key=_count_images) if ground_truth[1:] else ground_truth[0]
        if errors:
            raise errors[-1]
        if labels_by_path := self._read_mpii_ground_truth():
            return labels_by_path
        if model_labelled := next(filter(None, candidates), None):
            return model_labelled
        if self.source.suffix.lower() == ".mat":
            raise DataError(
                f"{self.source} is not MPII's ground truth; pass the data set's directory"
            )
        raise self._unrelated_error or DataError(
            f"{self.source} holds no labelled keypoints of COCO, MPII, DeepLabCut, Lightning Pose, "
            "YOLO, SLEAP, CVAT, LabelMe, Label Studio or 'deeppose predict', nor a list of 'id' "
            "and 'kps', Parse's labels.mat, Buffy's sticks, joints.mat or examples.mat; pass the "
            "directory or file that has the labels"
        )

    def find_unused_files(self, used_paths: list[Path]) -> tuple[Path, ...]:
        """Return the JSON, SLEAP and CVAT files that did not contribute to `used_paths`."""
        paths = [*self._find_files(".json", ".slp"), *self._find_cvat_files()]
        used_files = {*used_paths, *(path.parent for path in used_paths)}
        if self._labelme_directories.issuperset(used_paths):
            used_files.update(self._labelme_files)
        return tuple(path for path in paths if path not in used_files)

    def find_path_splits(self, path: Path) -> list[str]:
        """Return the splits that `path` names, ignoring the directories above the source."""
        return find_split_names(str(path.relative_to(self.directory)))

    def _find_files(self, *suffixes: str, max_depth: float = 2) -> list[Path]:
        """Return the files with one of `suffixes`, except COCO's captions and segmentations."""
        if not self.source.is_dir():
            return [self.source] if self.source.suffix.lower() in suffixes else []
        names = chain(*(walk_file_names(self.source, max_depth, suffix) for suffix in suffixes))
        return [
            path
            for path in map(Path, names)
            if not path.name.startswith(("captions_", "instances_"))
        ]

    def _find_cvat_files(self) -> list[Path]:
        return list(filter(is_cvat_file, self._find_files(".xml")))

    def _get_resolver(self, path: Path) -> ImagePathResolver:
        """Return the resolver for the label file or project directory `path`, creating it once."""
        absolute = self.directory.absolute()
        root = absolute.parent if absolute.name in _LABEL_DIRECTORY_NAMES else self.directory
        resolver = ImagePathResolver.from_directory(root, path if path.is_dir() else path.parent)
        return self.resolvers.setdefault(path, resolver)

    def _read_json_files(self) -> LabelsByPath:
        labels_by_path, errors = {}, []
        for path in self._find_files(".json"):
            try:  # continue after an error, since this loop also collects LabelMe's files
                if labels := self._read_json_labels(path):
                    labels_by_path[path] = labels
            except DeepPoseError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return labels_by_path

    def _read_json_labels(self, path: Path) -> Labels | None:
        content = self._load_json(path)
        read = _select_json_reader(content)
        try:
            return read(path, content, self._get_resolver(path)) if read else None
        except DeepPoseError as error:
            # Unrelated files can resemble these two formats: COCO detections, and others' results.
            if read is not read_prediction_records and (
                read is not read_coco or _has_keypoints(content)
            ):
                raise
            self._unrelated_error = self._unrelated_error or error
            return None

    def _load_json(self, path: Path) -> Any:
        """Return the content, or None for an unrelated file or a LabelMe file, which is stored."""
        try:
            if (
                not isinstance(content := read_json(path), dict)
                or {"shapes", "imagePath"} - content.keys()
            ):
                return content
            self._labelme_files[path] = labelme.parse_file(path, content)
        except OSError as error:
            logger.warning(f"skipped: cannot read {path} ({error.strerror})")
        except DeepPoseError as error:
            if _LABELME_KEYS.search(raw_bytes := path.read_bytes()):
                self._labelme_error = self._labelme_error or error
            elif _LABEL_KEYS.search(raw_bytes):
                raise
            self._unrelated_error = self._unrelated_error or error
        return None

    def _read_project(self) -> LabelsByPath:
        """Return the first tool's ground truth, or if no tool has any, its model-labelled data."""
        model_labelled: LabelsByPath = {}
        for read in (
            self._read_deeplabcut,
            self._read_yolo,
            self._read_sleap,
            self._read_cvat,
            self._read_labelme,
        ):
            if _is_ground_truth(labels_by_path := _select_labels(read())):
                return labels_by_path
            model_labelled = model_labelled or labels_by_path
        return model_labelled

    def _read_mpii_ground_truth(self) -> LabelsByPath:
        paths = mpii.find_ground_truth_files(self.source) if self.source.is_dir() else None
        for path in self._find_files(".mat") if paths is None else paths:
            if labels := mpii.read_ground_truth_labels(path):
                return {path: labels}
        return {}

    def _read_deeplabcut(self) -> LabelsByPath:
        source = self.source
        if source.suffix.lower() == ".csv" and source.is_file():
            return deeplabcut.read_tables({source: [source]}, self._get_resolver(source))
        if source.is_dir() or source.name == deeplabcut.CONFIG_FILE:
            return deeplabcut.read_project(self.directory, self._get_resolver(self.directory))
        return {}

    def _read_yolo(self) -> LabelsByPath:
        configs = list(filter(yolo.is_yolo_config, self._find_files(*YAML_SUFFIXES)))
        configs = [path for path in configs if path.parent == self.directory] or configs
        if len(configs) > 1:
            raise DataError(
                f"{configs[0]} and {configs[1]} are both YOLO data sets; pass one as `data`"
            )
        return yolo.read_yolo(configs[0], self._get_resolver(configs[0])) if configs else {}

    def _read_sleap(self) -> LabelsByPath:
        return {
            path: labels
            for path in self._find_files(".slp")
            if (labels := read_sleap(path, self._get_resolver(path)))
        }

    def _read_cvat(self) -> LabelsByPath:
        return {
            split_path: labels
            for path in self._find_cvat_files()
            for split_path, labels in read_cvat(path, self._get_resolver(path)).items()
        }

    def _read_labelme(self) -> LabelsByPath:
        """Merge the files by split if each is under a split's directory, or else all together."""
        if self._labelme_files:  # the others may be at any depth
            all_paths = {*self._find_files(".json", max_depth=math.inf)}
            for path in sorted(all_paths - {*self._find_files(".json")}):
                with suppress(DeepPoseError):  # a corrupt LabelMe file sets `_labelme_error`
                    self._load_json(path)
        if self._labelme_error:
            raise self._labelme_error
        split_directories = {
            directory: self._find_split_directory(directory)
            for directory in {path.parent for path in self._labelme_files}
        }
        has_splits = all(split_directories.values())
        files_by_split = defaultdict(list)
        for path, file in self._labelme_files.items():
            files_by_split[(has_splits and split_directories[path.parent]) or self.source].append(
                file
            )
        self._labelme_directories = {*files_by_split}
        return labelme.merge_files(files_by_split, self._get_resolver)

    def _find_split_directory(self, directory: Path) -> Path | None:
        """Return the outermost ancestor of `directory` in the source that names a split."""
        relative = directory.relative_to(self.directory)
        ancestors = (self.directory / path for path in (*reversed(relative.parents), relative))
        return next(filter(self.find_path_splits, ancestors), None)


def _select_json_reader(content: Any) -> JsonReader | None:
    if isinstance(content, list) and content and isinstance(first := content[0], dict):
        return next((read for keys, read in _LIST_READERS.items() if first.keys() >= {*keys}), None)
    is_coco = isinstance(content, dict) and isinstance(content.get("annotations"), list)
    return read_coco if is_coco else None


def _select_labels(candidates: LabelsByPath) -> LabelsByPath:
    """Return the files with labelled joints, without the model-labelled ones if others remain."""
    labelled = {path: labels for path, labels in candidates.items() if labels.instances.mask.any()}
    return {
        path: labels for path, labels in labelled.items() if not labels.is_model_labelled
    } or labelled


def _is_ground_truth(labels_by_path: LabelsByPath) -> bool:
    return any(not labels.is_model_labelled for labels in labels_by_path.values())


def _count_images(labels_by_path: LabelsByPath) -> tuple[int, int]:
    """Return the number of labelled images that exist on this machine, and the total number."""
    paths = {path for labels in labels_by_path.values() for path in labels.instances.files}
    return sum(path.is_file() for path in paths), len(paths)


def _has_keypoints(content: JsonObject) -> bool:
    categories = content.get("categories")
    entries = chain(categories if isinstance(categories, list) else (), content["annotations"])
    return any(isinstance(entry, dict) and entry.get("keypoints") for entry in entries)
