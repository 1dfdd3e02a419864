"""The full contents of a COCO keypoint file, and the predictions that are scored against it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Shaped

from deeppose.utils.array_struct import ArrayStruct


@dataclass(frozen=True, eq=False)
class CocoAnnotations:
    """Every annotation and image of a COCO file, including those that `People` omits.

    These are crowds, instances without keypoints and images without annotations. All ids are those
    of the file, as strings.
    """

    joints: tuple[str, ...]
    images: Mapping[str, Path]  # paths by id
    categories: Mapping[str, str]  # names by id
    image_ids: Shaped[np.ndarray, "annotations"]
    category_ids: Shaped[np.ndarray, "annotations"]
    poses: Float[np.ndarray, "annotations joints 2"]  # NaN where unlabelled
    boxes: Float[np.ndarray, "annotations 4"]  # unpadded; the pose's bounds if the file has none
    areas: Float[np.ndarray, "annotations"]
    crowds: Bool[np.ndarray, "annotations"]
    ignored: Bool[np.ndarray, "annotations"]  # `num_keypoints` is 0, so OKS skips it

    @property
    def has_keypoints_mask(self) -> Bool[np.ndarray, "annotations"]:
        """True for the annotations that are instances in the data set's `People`, in that order."""
        return np.isfinite(self.poses[..., 0]).any(axis=1) & ~self.crowds

    def select_images(self, image_paths: Iterable[Path]) -> Self:
        """Return the images and annotations that belong to `image_paths`."""
        selected_paths = set(image_paths)
        images = {key: path for key, path in self.images.items() if path in selected_paths}
        mask = np.array([image_id in images for image_id in self.image_ids.tolist()], bool)
        arrays: dict[str, Any] = {
            name: value[mask] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, images=images, **arrays)


@dataclass(frozen=True, eq=False)
class CocoPredictions(ArrayStruct):
    """Predicted poses, any number for each image, with the ids of a `CocoAnnotations`."""

    image_ids: Shaped[np.ndarray, "predictions"]
    category_ids: Shaped[np.ndarray, "predictions"]
    poses: Float[np.ndarray, "predictions joints 2"]  # NaN where not predicted
    scores: Float[np.ndarray, "predictions"]
