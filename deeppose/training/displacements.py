"""Simulated estimates, which a later stage learns to refine (section 3.2 of the paper)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

from deeppose.data.dataset import People
from deeppose.geometry import compute_torso_diameter
from deeppose.skeleton import Skeleton
from deeppose.training.augmentation import LabelledPoses
from deeppose.utils.array_struct import ArrayStruct

# In torso diameters. The prior counts as one observation, and regularises rarely labelled joints.
PRIOR_STD = 0.2


def compute_displacements(
    poses: Float[np.ndarray, "instances joints 2"],
    truth: People,
    boxes: Float[np.ndarray, "instances 4"],
    skeleton: Skeleton,
) -> Float[np.ndarray, "instances joints 2"]:
    """Return the offset of `poses` from the labels in `truth`, in torso diameters."""
    diameter = compute_torso_diameter(truth.poses, boxes, skeleton, truth.mask)
    return (poses - truth.poses) / diameter[:, None, None]


@dataclass(frozen=True, eq=False)
class DisplacementModel(ArrayStruct):
    """A 2-D normal distribution of the previous stage's error at each joint, in torso diameters."""

    mean: Float[np.ndarray, "joints 2"]
    covariance: Float[np.ndarray, "joints 2 2"]

    @classmethod
    def fit(
        cls,
        poses: Float[np.ndarray, "instances joints 2"],
        truth: People,
        boxes: Float[np.ndarray, "instances 4"],
        skeleton: Skeleton,
        outlier_threshold: float = 0,
    ) -> Self:
        """Fit the errors of `poses`, excluding those above a non-zero `outlier_threshold`.

        A few gross errors, which no refinement can correct, would otherwise inflate the covariance.
        """
        errors = compute_displacements(poses, truth, boxes, skeleton)
        is_inlier = np.linalg.norm(errors, axis=-1) <= (outlier_threshold or np.inf)
        valid_mask = (truth.mask & is_inlier)[..., None]
        count = np.maximum(valid_mask.sum(axis=0), 1)
        mean = (errors * valid_mask).sum(axis=0) / count
        deviations = (errors - mean) * valid_mask
        scatter = np.einsum("nki,nkj->kij", deviations, deviations) + PRIOR_STD**2 * np.eye(2)
        return cls(mean, scatter / count[..., None])

    def simulate_estimates(
        self,
        truth: People | LabelledPoses,
        diameters: Float[np.ndarray, " instances"],
        noise: Float[np.ndarray, "instances joints 2"],
    ) -> Float[np.ndarray, "instances joints 2"]:
        """Return the labels plus a displacement (eq. 8), given their torso `diameters`.

        `noise` is standard normal, and sets the precision. An unlabelled joint, which is never a
        target, starts from the centroid of the others.
        """
        poses, mask, dtype = truth.poses, truth.mask[..., None], noise.dtype
        centroid = poses.sum(axis=1, keepdims=True) / mask.sum(axis=1, keepdims=True, dtype=dtype)
        # One matrix product for each joint, with the instances on the last axis.
        factors = np.linalg.cholesky(self.covariance).astype(dtype)
        delta = factors @ np.ascontiguousarray(noise.transpose(1, 2, 0))
        delta = np.asfortranarray((delta + self.mean[..., None].astype(dtype)).transpose(2, 0, 1))
        return poses + ~mask * centroid + diameters[:, None, None] * delta  # unlabelled poses are 0
