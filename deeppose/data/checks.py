"""Data set validation: `inspect` lists every issue, and training raises on the fatal ones."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from deeppose.data.dataset import Dataset, People
from deeppose.data.images.files import ImageSize, read_image_sizes
from deeppose.errors import DataError, DeepPoseError, MediaError
from deeppose.geometry import compute_bounds, compute_distance
from deeppose.skeleton import Skeleton

# Every large data set has a few bad labels. An issue in a larger fraction of the instances is
# systematic, such as coordinates in the wrong unit.
MAX_INVALID_FRACTION = 0.2

# Issue categories are keys of `inspect`'s JSON output, so their wording is fixed.
COLLAPSED = "poses under 2 pixels across; are they fractions of the image?"
OUTSIDE_IMAGE = "poses mostly outside the image"
OUTSIDE_BOX = "poses mostly outside the first box"
_FATAL_ISSUE_MESSAGES = {
    COLLAPSED: "are under 2 pixels across, as if labelled from 0 to 1; give the labels in pixels",
    OUTSIDE_IMAGE: "lie mostly outside their images; give (x, y) in pixels of the upright images",
    OUTSIDE_BOX: "lie mostly outside their boxes; give each box as x, y, width, height in pixels",
}


class DatasetIssue(NamedTuple):
    category: str
    location: str  # a file or a joint


def validate_training_data(
    dataset: Dataset, process_index: int = 0, process_count: int = 1
) -> None:
    """Raise if an image is unreadable, or the training labels have a systematic error.

    In distributed training, each process decodes only its own share of the images.
    """
    all_instances = People.join([dataset.train, dataset.own_validation])
    sizes = read_validated_sizes(dataset, all_instances.files[process_index::process_count])
    instances = all_instances.select_labelled()
    issue_masks = _make_issue_masks(instances, dataset.skeleton, sizes)
    for category, message in _FATAL_ISSUE_MESSAGES.items():
        indices = np.flatnonzero(issue_masks[category])
        if len(indices) > max(1, MAX_INVALID_FRACTION * len(instances)):
            raise DataError(
                f"{dataset.name} (for example, {instances.files[indices[0]].name}): "
                f"{len(indices)} of {len(instances)} training poses {message}"
            )


def read_validated_sizes(dataset: Dataset, image_paths: Iterable[Path]) -> dict[Path, ImageSize]:
    """Return each image's size. Raise if one is unreadable or differs from its stated size."""
    results = read_image_sizes(image_paths)
    sizes = {path: size for path, size in results.items() if not isinstance(size, DeepPoseError)}
    if errors := [result for result in results.values() if isinstance(result, DeepPoseError)]:
        hint = f" ({len(errors) - 1} more images are unreadable; 'deeppose inspect' lists them all)"
        raise MediaError(f"{errors[0]}{hint if len(errors) > 1 else ''}")
    if mismatch := next(_find_size_mismatches(dataset, sizes), None):
        raise DataError(f"{mismatch}; use the images that were labelled, or rescale the labels")
    return sizes


def find_dataset_issues(dataset: Dataset, sizes: Mapping[Path, ImageSize]) -> list[DatasetIssue]:
    """Return every issue in the labels of `dataset`. `sizes` has the readable images' sizes."""
    instances = People.join(dataset.splits)
    pose_counts = Counter(
        zip(instances.files, map(np.ndarray.tobytes, instances.poses), strict=True)
    )
    locations: dict[str, Iterable[object]] = {
        "images that are not of the stated size": _find_size_mismatches(dataset, sizes),
        "joints that are never labelled": compress(
            dataset.skeleton.joints, instances.mask.sum(axis=0) == 0
        ),
        **{
            category: compress(instances.files, mask)
            for category, mask in _make_issue_masks(instances, dataset.skeleton, sizes).items()
        },
        "poses labelled twice": (
            path for (path, _), count in pose_counts.items() for _ in range(count - 1)
        ),
    }
    return [
        *(
            DatasetIssue("label files that are unused", str(path))
            for path in dataset.unused_label_files
        ),
        *(DatasetIssue(category, location) for category, location in dataset.omissions),
        *(DatasetIssue(name, str(item)) for name, items in locations.items() for item in items),
    ]


def _find_size_mismatches(dataset: Dataset, sizes: Mapping[Path, ImageSize]) -> Iterator[str]:
    for path, (width, height) in sizes.items():
        stated_width, stated_height = dataset.stated_sizes.get(path, (width, height))
        # Labelling tools round differently, so one pixel is tolerated.
        if max(abs(width - stated_width), abs(height - stated_height)) > 1:
            yield (
                f"{path} is {width}x{height} upright, but its labels are for "
                f"{stated_width:g}x{stated_height:g}"
            )


def _make_issue_masks(
    instances: People, skeleton: Skeleton, sizes: Mapping[Path, ImageSize]
) -> dict[str, Bool[np.ndarray, "instances"]]:
    """Return, for each issue category, a mask of the instances that have it."""
    # In Fortran order, NumPy's inner loops run over the instances, which is several times faster.
    poses, mask, boxes = map(np.asfortranarray, (instances.poses, instances.mask, instances.boxes))
    joint_counts = mask.sum(axis=1)

    def count_joints_outside(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Count each instance's labelled joints outside its bounds: 0 if those are NaN."""
        return (((poses < low[:, None]) | (poses > high[:, None])).any(axis=2) & mask).sum(axis=1)

    image_sizes = np.reshape([sizes.get(path, (np.nan,) * 2) for path in instances.files], (-1, 2))
    image_sizes = np.asfortranarray(image_sizes)
    outside_image_counts = count_joints_outside(0 * image_sizes - 1, image_sizes + 1)
    outside_box_counts = count_joints_outside(boxes[:, :2], boxes[:, :2] + boxes[:, 2:])
    low, high = compute_bounds(poses, mask)
    # A single joint has no extent, so it counts as collapsed if it lies in the first pixel.
    extents = np.where(joint_counts > 1, (high - low).max(axis=1), 2 * np.abs(high).max(axis=1))
    issue_masks = {
        "poses with no labelled joint": joint_counts == 0,
        COLLAPSED: extents < 2,
        OUTSIDE_IMAGE: outside_image_counts > joint_counts / 2,
        OUTSIDE_BOX: outside_box_counts > joint_counts / 2,
        "poses with a joint outside the image": outside_image_counts > 0,
        "poses with a joint outside the first box": outside_box_counts > 0,
    }
    if skeleton.diam_pair:
        start, end = skeleton.get_joint_indices(skeleton.diam_pair)
        is_short = compute_distance(poses[:, start], poses[:, end]) < 3
        issue_masks["poses with a torso under 3 pixels"] = is_short & mask[:, start] & mask[:, end]
    return issue_masks
