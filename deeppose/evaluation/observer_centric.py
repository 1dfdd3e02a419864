"""Converting a model's left and right to the observer-centric convention, from the pose alone."""

import numpy as np
from jaxtyping import Float, Int

from deeppose.data.dataset import OBSERVER_CENTRIC, Dataset
from deeppose.estimate import Estimate
from deeppose.joint_names import reorder_joints, split_side_prefix
from deeppose.models.model import Model
from deeppose.skeleton import Skeleton

_TORSO_JOINTS = "left_shoulder", "right_shoulder", "left_hip", "right_hip"
_LEG_JOINTS = "hip", "knee", "ankle"


def compute_observer_order(
    poses: Float[np.ndarray, "*batch joints 2"], skeleton: Skeleton
) -> Int[np.ndarray, "*batch joints"]:
    """Return the joint permutation that relabels each pose as if it faced the viewer.

    With the torso rotated upright, the arms swap if the left shoulder is on the viewer's left, and
    the legs swap if the left hip is. A pose without hips is assumed to be upright.
    """
    torso = reorder_joints(poses, skeleton.joints, _TORSO_JOINTS, axis=-2)
    left, right = torso[..., ::2, :], torso[..., 1::2, :]  # (..., shoulder and hip, 2)
    spine = np.diff(left + right, axis=-2)  # from the shoulders to the hips
    spine, lateral = np.where(np.isnan(spine), (0, 1), spine), left - right
    faces_away = lateral[..., 0] * spine[..., 1] < lateral[..., 1] * spine[..., 0]
    is_leg = [split_side_prefix(joint)[1] in _LEG_JOINTS for joint in skeleton.canonical_joints]
    swap_mask = np.where(is_leg, faces_away[..., 1:], faces_away[..., :1])
    return np.where(swap_mask, skeleton.flip_indices, np.arange(len(skeleton)))


def is_side_conversion_needed(model: Model, dataset: Dataset) -> bool:
    """Return True if `dataset` is observer-centric and `model` was trained on no such data."""
    training_protocols = {source.protocol for source in model.about.trained_on}
    return dataset.convention == OBSERVER_CENTRIC and OBSERVER_CENTRIC not in training_protocols


def convert_sides(estimate: Estimate, model: Model, dataset: Dataset) -> Estimate:
    """Return `estimate`, in the model's skeleton, with left and right named as in `dataset`."""
    if not is_side_conversion_needed(model, dataset):
        return estimate
    order = compute_observer_order(estimate.pose, model.skeleton)
    return Estimate(
        pose=np.take_along_axis(estimate.pose, order[..., None], axis=-2),
        confidence=np.take_along_axis(estimate.confidence, order, axis=-1),
        present=np.take_along_axis(estimate.present, order, axis=-1),
    )
