"""The records that `predict` returns. `record_writers` serialises them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from deeppose.geometry import MIN_PRESENCE_PROBABILITY, TIGHT_BOX_MARGIN, pad_boxes
from deeppose.joint_names import reorder_joints
from deeppose.skeleton import BUILT_IN_SKELETONS, Skeleton


class Record(dict[str, Any]):
    """One predicted instance: a dictionary in the style of COCO results, with array views.

    docs/photos.md lists the keys. Positions are in pixels of the upright image.

    Attributes:
        xy: (k, 2) joint positions, with NaN for a joint that is absent or was dropped.
        confidence: (k,) joint confidences, from 0 to 1.
        joints: The rows of `xy`, by joint name.

    Example:
        ```python
        for record in deeppose.predict("photo.jpg"):
            x, y = record.joints["left_wrist"]
            print(record["score"], record.xy, record.confidence)
        ```
    """

    @property
    def confidence(self) -> Float[np.ndarray, "joints"]:
        return np.array(self["keypoints"][2::3])

    @property
    def visible_mask(self) -> Bool[np.ndarray, "joints"]:
        """True for joints that are in the image and were not dropped by `min_confidence`."""
        return (self.confidence > 0) & (np.array(self["present"]) >= MIN_PRESENCE_PROBABILITY)

    @property
    def xy(self) -> Float[np.ndarray, "joints 2"]:
        positions = np.reshape(self["keypoints"], (-1, 3))[:, :2]
        return np.where(self.visible_mask[:, None], positions, np.nan)

    @property
    def joints(self) -> dict[str, np.ndarray]:
        return dict(zip(get_joint_names(self) or (), self.xy, strict=True))

    @property
    def tight_box(self) -> Float[np.ndarray, "4"]:
        """The "bbox" without the margin that is added to a detector's box."""
        return pad_boxes(np.array(self["bbox"]), -TIGHT_BOX_MARGIN / (1 + 2 * TIGHT_BOX_MARGIN))

    def convert_keypoints(self, skeleton: Skeleton) -> Float[np.ndarray, "joints 3"]:
        """Return x, y and confidence for each joint of `skeleton`; NaN if the record lacks it."""
        keypoints = np.array(self["keypoints"], float).reshape(-1, 3)
        return reorder_joints(keypoints, get_joint_names(self) or (), skeleton.joints, axis=0)

    def split_stages(self) -> list["Record"]:
        """Return a record for each entry of "stages", numbered from 1, or else `[self]`."""
        return [
            Record(self | stage, stage=stage_number)
            for stage_number, stage in enumerate(self.get("stages", ()), 1)
        ] or [self]


class Poses(NamedTuple):
    """The predictions for one image, or for one frame of a video.

    Attributes:
        file_name: The name of the image or video.
        records: One `Record` for each instance.
        frame: The frame index, from 0; None for an image.
        time: The time in seconds from the first frame; None for an image.
        image: The frame's pixels, from `stream` with `include_images=True`; otherwise None.

    Example:
        ```python
        for poses in deeppose.stream("clip.mp4"):
            print(poses.frame, poses.time, [record["track"] for record in poses.records])
        ```
    """

    file_name: str
    records: list[Record]
    frame: int | None = None
    time: float | None = None
    image: Image.Image | None = None


def round_to_list(values: np.ndarray) -> list[float]:
    """Return `values` as a flat list with three decimal places, as records store numbers."""
    return values.astype(float).round(3).ravel().tolist()


def get_joint_names(entry: Mapping[str, Any]) -> tuple[str, ...] | None:
    """Return a record's "joint_names", or else those of its built-in "skeleton", or None."""
    skeleton = BUILT_IN_SKELETONS.get(entry.get("skeleton", ""))
    if skeleton and not entry.get("joint_names") and len(entry["keypoints"]) == 3 * len(skeleton):
        return skeleton.joints
    return tuple(map(str, entry.get("joint_names") or ())) or None
