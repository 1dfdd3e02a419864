"""The types that every reader returns: labelled instances, and a data set's splits of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from deeppose.data.annotations import CocoAnnotations
from deeppose.data.split_hashing import hash_each_image
from deeppose.errors import DataError
from deeppose.joint_names import reorder_joints
from deeppose.skeleton import Skeleton
from deeppose.utils.hashing import hash_bytes

WHOLE_IMAGE = np.full(4, np.nan)  # the box that stands for an image's bounds
MAX_COORDINATE = 10**7  # the largest absolute value of a label, in pixels
OBSERVER_CENTRIC = "observer-centric"  # left and right are named as if everyone faced the viewer


class SplitPolicy(StrEnum):
    """How labels that have no benchmark split are divided into training and test images."""

    HELD_OUT = "held-out"
    OWN_TEST = "own-test"
    TEST_ONLY = "test-only"
    MODEL_LABELLED = "model-labelled"  # never used for testing
    BY_RANK = "fifth-by-rank"  # tests on the fifth of the images with the lowest name hashes
    BY_NAME = "fifth-by-name"  # the test images of HELD_OUT, when a model may have trained on them


MODEL_LABELLED = SplitPolicy.MODEL_LABELLED.value  # also the `source` of every predicted record


@dataclass(frozen=True, eq=False)
class People:
    """N labelled instances, human or not, each with an image and an initial box.

    Attributes:
        files: The path of each instance's image. Several instances may share an image.
        boxes: (N, 4) initial boxes as x, y, width, height in pixels, or NaN for the full image.
        poses: (N, k, 2) joint positions as x, y in pixels. Unlabelled joints are set to zero.
        mask: (N, k), true where a joint is labelled. It is set to false where `poses` is NaN.
        areas: (N,) instance areas in square pixels, which OKS needs; NaN if unknown.

    Example:
        ```python
        poses = np.array([[[40.0, 25.0], [90.0, 60.0]]])
        people = deeppose.People(["fish.jpg"], np.full((1, 4), np.nan), poses, np.ones((1, 2)))
        ```
    """

    files: tuple[Path, ...]
    boxes: Float[np.ndarray, "instances 4"]
    poses: Float[np.ndarray, "instances joints 2"]
    mask: Bool[np.ndarray, "instances joints"]
    areas: Any = np.nan

    def __post_init__(self) -> None:
        count, joint_shape = len(self.files), np.shape(self.mask)[1:]
        shapes = np.shape(self.boxes), np.shape(self.poses), np.shape(self.mask)
        expected_shapes = (count, 4), (count, *joint_shape, 2), (count, *joint_shape)
        if len(joint_shape) != 1 or shapes != expected_shapes:
            raise DataError(
                f"{count} files need boxes (N, 4), poses (N, k, 2) and a mask (N, k), got {shapes}"
            )
        poses = np.asarray(self.poses, float)  # NumPy is slow to reduce or broadcast its last axis
        mask = np.asarray(self.mask, bool) & np.isfinite(poses[..., 0]) & np.isfinite(poses[..., 1])
        # `dataclasses.replace` with another number of instances passes on stale areas.
        areas = np.nan if np.shape(self.areas) != (count,) else self.areas
        vars(self).update(
            files=tuple(file if isinstance(file, Path) else Path(file) for file in self.files),
            boxes=np.asarray(self.boxes, float),
            poses=np.where(mask.repeat(2, axis=1).reshape(poses.shape), poses, 0),
            mask=mask,
            areas=np.broadcast_to(np.asarray(areas, float), count),
        )

    def __len__(self) -> int:
        return len(self.files)

    def take(self, rows: Sequence[int] | np.ndarray) -> Self:
        """Select instances by index.

        Args:
            rows: The indices of the instances, in the order required. It may be empty.

        Returns:
            The selected instances.

        Example:
            ```python
            first_ten = dataset.train.take(range(10))
            ```
        """
        indices = np.asarray(rows, None if len(rows) else int)  # NumPy makes `[]` a float array
        return type(self)(
            files=tuple(self.files[index] for index in indices.tolist()),
            boxes=self.boxes[indices],
            poses=self.poses[indices],
            mask=self.mask[indices],
            areas=self.areas[indices],
        )

    @classmethod
    def join(cls, groups: Sequence["People"]) -> Self:
        """Concatenate groups of instances that have the same skeleton.

        Args:
            groups: At least one `People`.

        Returns:
            All their instances, in order.

        Example:
            ```python
            combined = deeppose.People.join([dataset.train, dataset.test])
            ```
        """
        return cls(
            files=tuple(file for group in groups for file in group.files),
            boxes=np.concatenate([group.boxes for group in groups]),
            poses=np.concatenate([group.poses for group in groups]),
            mask=np.concatenate([group.mask for group in groups]),
            areas=np.concatenate([group.areas for group in groups]),
        )

    @cached_property
    def indices_by_file(self) -> dict[Path, list[int]]:
        """The indices of the instances in each image."""
        return group_indices_by_file(self.files)

    def select_labelled(self) -> Self:
        """Return the instances that have at least one labelled joint."""
        indices = np.flatnonzero(self.mask.any(axis=1))
        return self if len(indices) == len(self) else self.take(indices)

    def convert_skeleton(self, source: Skeleton, target: Skeleton) -> Self:
        """Reorder the joints from `source` to `target`. Any missing joint is unlabelled."""
        return replace(
            self,
            poses=reorder_joints(self.poses, source.joints, target.joints, 0),
            mask=reorder_joints(self.mask, source.joints, target.joints, 0),
        )

    def compute_fingerprint(self, include_labels: bool = True) -> str:
        """Return a digest of the image contents and boxes, and with `include_labels` the poses."""
        label_bytes = self.serialise_labels() if include_labels else self.boxes.tobytes()
        return compute_fingerprint(label_bytes, self.files)

    def serialise_labels(self) -> bytes:
        return serialise_labels(self.files, self.boxes, self.poses, self.mask)


@dataclass(frozen=True, eq=False)
class SplitCandidates:
    """What choosing a validation split needs to know of a data set, whether of poses or boxes.

    Attributes:
        name: The data set's name, for messages.
        pool_paths: The image of each usable row: the training rows, then any validation rows.
        train_count: The number of training rows in `pool_paths`.
        validation_paths: The images of the predefined validation split; empty if there is none.
        test_paths: The images of the test split.
        has_generated_test_split: True if the test split was made by hashing, not by the authors.
        is_model_labelled: True if the labels are a model's predictions.
        train_labels: The serialised training labels, to detect a data set that is given twice.
    """

    name: str
    pool_paths: Sequence[Path]
    train_count: int
    validation_paths: Sequence[Path]
    test_paths: Sequence[Path]
    has_generated_test_split: bool
    is_model_labelled: bool
    train_labels: bytes


@dataclass(frozen=True, eq=False)
class Dataset:
    """A skeleton with its training and test instances.

    `load_dataset` returns one. To train on labels from your own code, construct one from the first
    five attributes.

    Attributes:
        name: The name shown in messages and scores.
        convention: The labelling convention, such as "person-centric"; empty if there is only one.
        skeleton: The joints of every pose.
        train: The training instances.
        test: The test instances, which may be empty.
        own_scores: A function from the test poses and their confidences to the metrics that are
            specific to the format, such as PCKh.
        stated_sizes: Each image's width and height, where the label file states them.
        unused_label_files: Label files in the directory that were not read.
        omissions: The category and location of each label that could not be read.
        validation: The predefined validation instances, if there are any besides the test split.
        lone_file: The label file, if the data set is a single file that was split by hashing.
        split_policy: How the test split was made; None if the data set's authors defined it.
        has_explicit_policy: False if `split_policy` is only the default.
        boxes_from_labels: True if the test boxes were computed from the poses, and so leak them.
        boxes_identify_instances: False if a test instance's box may enclose another instance.
        train_annotations: For COCO data, every annotation of the training images.
        test_annotations: The same for the test images, for OKS and for matching results by id.
        validation_annotations: The same for the predefined validation images.
        is_synthetic: True for the stick figures that `write_figures` draws.
        benchmark_id: Which public data set this is, such as "lsp"; None for any other.

    Example:
        ```python
        people = deeppose.People(files, boxes, poses, mask)
        test = people.take([])  # or instances in other images, to score on
        skeleton = deeppose.load_skeleton("fish.toml")
        dataset = deeppose.Dataset("my fish", "raw", skeleton, people, test)
        deeppose.train("quick", dataset, "runs/fish")
        ```
    """

    name: str
    convention: str
    skeleton: Skeleton
    train: People
    test: People
    own_scores: Callable[[np.ndarray, np.ndarray], dict[str, Any]] | None = None
    stated_sizes: Mapping[Path, tuple[int, int]] = field(default_factory=dict)
    unused_label_files: tuple[Path, ...] = ()
    omissions: tuple[tuple[str, str], ...] = ()
    validation: People | None = None
    lone_file: Path | None = None
    split_policy: SplitPolicy | None = None
    has_explicit_policy: bool = True
    boxes_from_labels: bool = False
    boxes_identify_instances: bool = True
    train_annotations: CocoAnnotations | None = None
    test_annotations: CocoAnnotations | None = None
    validation_annotations: CocoAnnotations | None = None
    is_synthetic: bool = False
    benchmark_id: str | None = None

    def __post_init__(self) -> None:
        for instances in self.splits:
            if instances.mask.shape[1] != len(self.skeleton):
                raise DataError(
                    f"{self.name} has poses of {instances.mask.shape[1]} joints and a skeleton of "
                    f"{len(self.skeleton)}; list every joint in the skeleton"
                )

    @property
    def protocol(self) -> str:
        """The split policy, or else the convention: the value that `protocol` selects."""
        return str(self.split_policy or self.convention)

    @property
    def own_validation(self) -> People:
        """The predefined validation instances; empty if there are none."""
        return self.validation or self.train.take([])

    @property
    def splits(self) -> list[People]:
        """The training instances, the validation instances if there are any, and the test ones."""
        return [self.train, *([self.validation] if self.validation else []), self.test]

    @cached_property
    def pool(self) -> People:
        """The labelled instances that a run may use: training, then predefined validation."""
        return People.join([self.train, self.own_validation]).select_labelled()

    @cached_property
    def split_candidates(self) -> SplitCandidates:
        return SplitCandidates(
            name=self.name,
            pool_paths=self.pool.files,
            train_count=len(self.train.select_labelled()),
            validation_paths=self.own_validation.files,
            test_paths=self.test.files,
            has_generated_test_split=bool(self.lone_file),
            is_model_labelled=self.split_policy == SplitPolicy.MODEL_LABELLED,
            train_labels=self.train.serialise_labels(),
        )

    def validate_test_boxes(self) -> None:
        """Raise DataError if scoring from the test boxes would leak the labels to the model."""
        if self.boxes_from_labels:
            raise DataError(
                f"{self.name} has only boxes computed from its labels, which leak the test poses; "
                'run evaluate with `box="auto"` and, as `localiser`, a run of the detector recipe '
                'trained on this data, or with `box="labels"` for an optimistic score'
            )

    def get_test_instances(self) -> People:
        """Return `test`, or raise DataError if it is empty."""
        if not len(self.test):
            raise DataError(f"{self.name} has no test split; use a data set that has one")
        return self.test


def group_indices_by_file(image_paths: Iterable[Path]) -> dict[Path, list[int]]:
    """Return the indices at which each path occurs in `image_paths`."""
    indices: dict[Path, list[int]] = {}
    for index, path in enumerate(image_paths):
        indices.setdefault(path, []).append(index)
    return indices


def number_files(image_paths: Iterable[Path]) -> Int[np.ndarray, "paths"]:
    """Return an index for each of `image_paths`: equal paths share one, counted from 0."""
    indices: dict[Path, int] = {}
    return np.array([indices.setdefault(path, len(indices)) for path in image_paths], int)


def serialise_labels(image_paths: Iterable[Path], *arrays: np.ndarray) -> bytes:
    """Return the file names and `arrays` as bytes, which do not depend on the images' directory."""
    names = "\n".join(path.name for path in image_paths).encode(errors="surrogateescape")
    return b"".join([names, *(array.tobytes() for array in arrays)])


def compute_fingerprint(label_bytes: bytes, image_paths: Sequence[Path]) -> str:
    """Return a digest of `label_bytes` and the images' contents. Runs store it, so it is fixed."""
    return hash_bytes(
        label_bytes, " ".join(hash_each_image(image_paths)).encode(errors="surrogateescape")
    )
