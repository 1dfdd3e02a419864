"""COCO's top-down protocol: rescoring and OKS-NMS, as MMPose's `CocoMetric` defines them."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from deeppose.data.records import Record
from deeppose.geometry import compute_distance
from deeppose.skeleton import Skeleton

KEYPOINT_THRESHOLD = 0.2  # a pose's score averages the confidences above this
NMS_THRESHOLD = 0.9  # a pose is suppressed if its OKS with a retained pose is above this
# The area in that OKS is that of MMPose's crop: the box, enlarged and extended to 192x256's shape.
CROP_SCALE, CROP_ASPECT_RATIO = 1.25, 192 / 256


def apply_top_down_protocol(records: Sequence[Record], skeleton: Skeleton) -> list[Record]:
    """Rescore one image's `records`, and return those that OKS-NMS retains, the best first.

    Each record needs a "box_score". Only the joints that it shares with `skeleton` are used.
    """
    if not records:
        return []
    keypoints = np.array([record.convert_keypoints(skeleton) for record in records])
    box_scores = np.array([record["box_score"] for record in records])
    scores = rescore_poses(keypoints[..., 2], box_scores)
    areas = compute_crop_areas(np.array([record.tight_box for record in records]))
    joint_mask = np.isfinite(keypoints[..., 0]).any(axis=0)
    poses, sigmas = keypoints[:, joint_mask, :2], skeleton.oks_sigmas[joint_mask]
    return [
        Record(records[index], score=float(scores[index]))
        for index in apply_oks_nms(poses, scores, areas, sigmas)
    ]


def rescore_poses(
    confidence: Float[np.ndarray, "instances joints"], box_scores: Float[np.ndarray, " instances"]
) -> Float[np.ndarray, " instances"]:
    """Return each box score times the mean of the confidences above KEYPOINT_THRESHOLD, or 0."""
    mask = confidence > KEYPOINT_THRESHOLD
    return box_scores * confidence.sum(axis=1, where=mask) / mask.sum(axis=1).clip(1)


def compute_crop_areas(boxes: Float[np.ndarray, "instances 4"]) -> Float[np.ndarray, " instances"]:
    """Return the area of the crop that MMPose takes for each unpadded x, y, w, h box."""
    heights = CROP_SCALE * np.maximum(boxes[:, 2] / CROP_ASPECT_RATIO, boxes[:, 3])
    return CROP_ASPECT_RATIO * heights**2


def compute_keypoint_similarity(
    distances: Float[np.ndarray, "instances joints"],
    areas: Float[np.ndarray, " instances"],
    sigmas: Float[np.ndarray, " joints"],
) -> Float[np.ndarray, "instances joints"]:
    """Return COCO's similarity of each joint. OKS is its mean over an instance's joints."""
    variances = (2 * sigmas) ** 2 * np.maximum(areas, 1e-9)[:, None]
    return np.exp(-(distances**2) / (2 * variances))


def apply_oks_nms(
    poses: Float[np.ndarray, "instances joints 2"],
    scores: Float[np.ndarray, " instances"],
    areas: Float[np.ndarray, " instances"],
    sigmas: Float[np.ndarray, " joints"],
) -> list[int]:
    """Return the indices that greedy non-maximum suppression retains, by descending score."""
    keep_indices: list[int] = []
    for index in np.argsort(-scores, kind="stable").tolist():
        mean_areas = (areas[keep_indices] + areas[index]) / 2
        distances = compute_distance(poses[keep_indices], poses[index])
        similarities = compute_keypoint_similarity(distances, mean_areas, sigmas)
        if not (similarities.mean(axis=1) > NMS_THRESHOLD).any():
            keep_indices.append(index)
    return keep_indices
