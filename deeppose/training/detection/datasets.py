"""Box annotations for training, converted from keypoint data sets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from deeppose.data.annotations import CocoAnnotations
from deeppose.data.dataset import (
    WHOLE_IMAGE,
    Dataset,
    People,
    SplitCandidates,
    compute_fingerprint,
    group_indices_by_file,
    number_files,
    serialise_labels,
)
from deeppose.geometry import compute_bounds, compute_enclosing_box, convert_xywh_to_corners
from deeppose.utils.array_struct import ArrayStruct

TIGHT_BOX_MARGINS = np.full(4, 0.1)  # from the joints to the whole instance, if it has no box


@dataclass(frozen=True, eq=False)
class BoxAnnotations(ArrayStruct):
    """Annotated boxes, one in each row. A negative image has one row, whose box has no area."""

    image_paths: Shaped[np.ndarray, "rows"]  # of `Path` objects
    corners: Float[np.ndarray, "rows 2 2"]  # minimum and maximum (x, y); not finite if unlabelled
    class_indices: Int[np.ndarray, "rows"]
    initial_boxes: Float[np.ndarray, "rows 4"]  # of the source poses; only the fingerprint uses it

    def __len__(self) -> int:
        return len(self.corners)

    @cached_property
    def files(self) -> tuple[Path, ...]:
        return tuple(self.image_paths)

    @cached_property
    def indices_by_file(self) -> dict[Path, list[int]]:
        return group_indices_by_file(self.files)

    @cached_property
    def image_indices(self) -> Int[np.ndarray, "rows"]:
        return number_files(self.files)

    @cached_property
    def image_bounds(self) -> Float[np.ndarray, "rows 2 2"]:
        """The corners that enclose all the boxes in each row's image."""
        low, high = np.full((len(self), 2), np.inf), np.full((len(self), 2), -np.inf)
        np.minimum.at(low, self.image_indices, self.corners[:, 0])
        np.maximum.at(high, self.image_indices, self.corners[:, 1])
        return np.stack([low, high], axis=1)[self.image_indices]

    def select_labelled(self) -> "BoxAnnotations":
        return self[np.isfinite(self.corners).all(axis=(1, 2))]

    def select_instances(self, image_path: Path) -> "BoxAnnotations":
        """Return the boxes in one image: none, if it is a negative image."""
        boxes = self[self.indices_by_file[image_path]]
        return boxes[compute_box_areas(boxes.corners) > 0]

    def serialise_labels(self) -> bytes:
        """Return the bytes that identify these labels. Stored runs depend on their layout."""
        labelled_mask = np.isfinite(self.corners).all(axis=-1)
        return serialise_labels(self.files, self.initial_boxes, self.corners, labelled_mask)

    def compute_fingerprint(self) -> str:
        return compute_fingerprint(self.serialise_labels(), self.files)


@dataclass(frozen=True, eq=False)
class BoxDataset:
    """A data set's boxes, with the members that splitting and `open_run` read."""

    name: str
    protocol: str  # "outlines" for a detector, "bounds" for a localiser; run.json stores it
    train: BoxAnnotations  # labelled rows only
    validation: BoxAnnotations
    test: BoxAnnotations
    has_generated_test_split: bool

    @cached_property
    def pool(self) -> BoxAnnotations:
        """The labelled rows that a run may use: those of `train`, then those of `validation`."""
        return BoxAnnotations.concatenate([self.train, self.validation.select_labelled()])

    @cached_property
    def split_candidates(self) -> SplitCandidates:
        return SplitCandidates(
            name=self.name,
            pool_paths=self.pool.files,
            train_count=len(self.train),
            validation_paths=self.validation.files,
            test_paths=self.test.files,
            has_generated_test_split=self.has_generated_test_split,
            is_model_labelled=False,
            train_labels=self.train.serialise_labels(),
        )


def make_localiser_dataset(dataset: Dataset, class_index: int = 0) -> BoxDataset:
    """Convert each pose of `dataset` to the bounds of its labelled joints."""

    def convert_split(instances: People) -> BoxAnnotations:
        corners = np.stack(compute_bounds(instances.poses, instances.mask), axis=1)
        return _make_annotations(instances.files, corners, class_index, instances.boxes)

    return BoxDataset(
        dataset.name,
        "bounds",
        convert_split(dataset.train).select_labelled(),
        convert_split(dataset.own_validation),
        convert_split(dataset.test),
        bool(dataset.lone_file),
    )


def make_detector_dataset(dataset: Dataset, class_index: int = 0) -> BoxDataset:
    """Convert `dataset` to the box of every instance, and a row for each negative image."""

    def convert_split(instances: People, coco: CocoAnnotations | None) -> BoxAnnotations:
        instances = instances.select_labelled()
        paths = list(instances.files)
        boxes = compute_enclosing_box(instances.poses, TIGHT_BOX_MARGINS, instances.mask)
        if coco:  # it also has instances without keypoints, and negative images
            # An image with a crowd is omitted: the crowd has no boxes, but is not background.
            keep_mask = ~np.isin(coco.image_ids, coco.image_ids[coco.crowds])
            positive_ids = set(coco.image_ids)
            negatives = [path for key, path in coco.images.items() if key not in positive_ids]
            paths = [coco.images[image_id] for image_id in coco.image_ids[keep_mask]] + negatives
            boxes = np.vstack([coco.boxes[keep_mask], np.zeros((len(negatives), 4))])
        return _make_annotations(paths, convert_xywh_to_corners(boxes), class_index, WHOLE_IMAGE)

    return BoxDataset(
        dataset.name,
        "outlines",
        convert_split(dataset.train, dataset.train_annotations).select_labelled(),
        convert_split(dataset.own_validation, dataset.validation_annotations),
        convert_split(dataset.test, dataset.test_annotations),
        bool(dataset.lone_file),
    )


def select_pool_rows(datasets: Sequence[BoxDataset], indices: list[list[int]]) -> BoxAnnotations:
    """Concatenate the rows of each data set's `pool` at the corresponding list of `indices`."""
    return BoxAnnotations.concatenate(
        dataset.pool[rows] for dataset, rows in zip(datasets, indices, strict=True)
    )


def compute_box_areas(corners: Float[Any, "*boxes 2 2"]) -> Float[Any, "*boxes"]:
    sizes = corners[..., 1, :] - corners[..., 0, :]
    return sizes[..., 0] * sizes[..., 1]


def _make_annotations(
    paths: Sequence[Path], corners: np.ndarray, class_index: int, initial_boxes: np.ndarray
) -> BoxAnnotations:
    return BoxAnnotations(
        image_paths=np.array(paths, object),
        corners=corners,
        class_indices=np.full(len(paths), class_index),
        initial_boxes=np.broadcast_to(initial_boxes, (len(paths), 4)),
    )
