"""Non-maximum suppression of boxes."""

import numpy as np

from deeppose.detection.outputs import DetectorOutput
from deeppose.geometry import compute_iou

MIN_DETECTION_SCORE = 0.2
SUPPRESSION_IOU, VOTING_IOU = 0.55, 0.6
MAX_DETECTIONS = 100


def apply_box_nms(
    candidates: DetectorOutput, min_score: float = MIN_DETECTION_SCORE
) -> DetectorOutput:
    """Apply non-maximum suppression with box voting to one image's `candidates`.

    Returns at most MAX_DETECTIONS boxes that score at least `min_score`, in descending order of
    score. Each is the mean of the candidates that score at least half of `min_score` and whose IoU
    with it is at least VOTING_IOU, weighted by score**2 * IoU.
    """
    order = np.argsort(-candidates.presence)[: np.sum(candidates.presence >= min_score / 2)]
    candidates = candidates[order]
    scores, corners = candidates.presence, candidates.corners
    remaining_mask = (scores >= min_score) & (compute_iou(corners, corners) > 0)
    keep_indices: list[int] = []
    voted_corners = []
    while remaining_mask.any() and len(keep_indices) < MAX_DETECTIONS:
        keep_indices.append(index := remaining_mask.argmax())
        ious = compute_iou(corners[index], corners)
        remaining_mask &= ious < SUPPRESSION_IOU
        remaining_mask[index] = False
        # A near-empty box has an IoU below 1 with itself, and must still get its own vote.
        weights = scores**2 * ious * (ious >= min(VOTING_IOU, ious[index]))
        voted_corners.append(np.tensordot(weights / weights.sum(), corners, 1))
    return candidates[keep_indices].replace(corners=np.reshape(voted_corners, (-1, 2, 2)))
