"""MPII Human Pose: its JSON labels, its validation ground truth in MATLAB's format, and PCKh."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from deeppose.data.dataset import WHOLE_IMAGE
from deeppose.data.images.path_resolver import ImagePathResolver
from deeppose.data.readers.matlab import read_variables
from deeppose.data.readers.parsing import (
    JsonObject,
    Labels,
    locate_errors,
    make_instances,
    parse_points,
)
from deeppose.geometry import compute_distance
from deeppose.skeleton import MPII
from deeppose.utils.array_struct import ArrayStruct

logger = logging.getLogger(__name__)

# The usual initial box: its side length and its downward offset, in units of `scale`.
BOX_SIZE, BOX_OFFSET = 250, 15
# The benchmark's head size as a multiple of: the head box's diagonal (its definition), the
# distance from neck to head top, and `scale`.
HEAD_PER_DIAGONAL, HEAD_PER_SEGMENT, HEAD_PER_SCALE = 0.6, 0.75, 25
# One file under three names: MMPose's mpii_gt_val.mat, HRNet's gt_valid.mat, and pytorch-pose's.
GROUND_TRUTH_PATTERNS = "*gt_*.mat", "detections_our_format.mat"
# The published file has 0 for a coordinate in ten of its 2,958 poses, so not all joints can agree.
MIN_AGREEING_FRACTION = 0.99
LABEL_TOLERANCE = 1.5  # pixels: allows for rounding, and for labels converted to start at 0


@dataclass(frozen=True, eq=False)
class PckhScorer(ArrayStruct):
    """The ground truth of PCKh, callable as `Dataset.own_scores`. Indexing selects instances."""

    poses: Float[np.ndarray, "instances joints 2"]  # NaN where unlabelled
    head_sizes: Float[np.ndarray, " instances"]
    estimated_mask: Bool[np.ndarray, " instances"]  # true where no head box is known

    def __call__(self, predicted: np.ndarray, confidence: np.ndarray) -> dict[str, Any]:
        """Return PCKh@0.5 by body part and its means, and whether any head size is an estimate.

        A body part averages its left and right rates. "mean" and "mean@0.1" pool the labelled
        joints; "mean_of_joints" averages the joints' rates. All exclude the pelvis and the thorax.
        """
        labelled_mask = np.isfinite(self.poses[..., 0])
        mask = labelled_mask & ~np.isnan(predicted).all(axis=(0, 2))
        mask[:, MPII.get_joint_indices(("pelvis", "thorax"))] = False
        errors = compute_distance(predicted, self.poses) / self.head_sizes[:, None]
        hits = np.where(mask, errors <= 0.5, np.nan)
        rates = {
            body_part: float(np.ma.masked_invalid(values).mean(axis=0).mean())
            for body_part, values in MPII.group_by_body_part(hits).items()
        }
        if rates:
            rates |= {
                "mean": float(np.nanmean(hits)),
                "mean@0.1": float((errors[mask] <= 0.1).mean()),
                "mean_of_joints": rates["mean"],
            }
        return {"pckh": rates, "pckh_estimated": bool(labelled_mask[self.estimated_mask].any())}


def read_mpii(path: Path, records: list[JsonObject], resolver: ImagePathResolver) -> Labels:
    """Read the JSON form of HRNet and MMPose, and any matching ground-truth file beside `path`."""
    image_paths, poses, boxes, head_boxes, head_estimates = [], [], [], [], []
    for position, record in enumerate(records, 1):
        with locate_errors(path, f"record {position}"):
            poses.append(
                pose := parse_points(record.get("joints") or [None] * len(MPII), len(MPII))
            )
            visible_mask = np.array(record.get("joints_vis") or [1] * len(MPII), float) > 0
            pose[~visible_mask | (pose == -1).all(axis=1)] = np.nan
            (x, y), scale = map(float, record["center"]), float(record["scale"])
            unit_box = np.array([-0.5, BOX_OFFSET / BOX_SIZE - 0.5, 1, 1])
            box = np.array([x, y, 0, 0]) + scale * unit_box * BOX_SIZE
            boxes.append(box if x >= 0 and scale > 0 else WHOLE_IMAGE)
            image_paths.append(resolver.resolve_path(record["image"]))
            head_boxes.append(np.array(record.get("headbox") or [np.nan] * 4, float).reshape(2, 2))
            segment = compute_distance(*pose[MPII.get_joint_indices(("neck", "head_top"))])
            head_estimates.append(
                HEAD_PER_SEGMENT * segment if segment > 0 else HEAD_PER_SCALE * scale
            )
    ground_truth = _read_matching_ground_truth(path, np.array(poses))
    scorer = ground_truth or PckhScorer(
        np.array(poses), np.array(head_estimates), np.ones(len(poses), bool)
    )
    stated_sizes = _compute_head_sizes(np.array(head_boxes))
    scorer = scorer.replace(
        head_sizes=np.where(stated_sizes > 0, stated_sizes, scorer.head_sizes),
        estimated_mask=scorer.estimated_mask & ~(stated_sizes > 0),
    )
    instances = make_instances(image_paths, poses, boxes)
    return Labels(MPII, instances, scorer, is_benchmark_test_split=bool(ground_truth))


def read_ground_truth_labels(path: Path) -> Labels | None:
    """Read a ground-truth file without its JSON labels. It names no images, so it only scores."""
    if not (scorer := _read_ground_truth(path)):
        return None
    image_paths = [path / f"unnamed-image-{row}" for row in range(1, len(scorer.poses) + 1)]
    instances = make_instances(image_paths, scorer.poses)
    return Labels(MPII, instances, scorer, is_benchmark_test_split=True)


def find_ground_truth_files(directory: Path) -> list[Path]:
    return sorted(path for pattern in GROUND_TRUTH_PATTERNS for path in directory.glob(pattern))


def _compute_head_sizes(corners: Float[np.ndarray, "instances 2 2"]) -> np.ndarray:
    return HEAD_PER_DIAGONAL * compute_distance(corners[:, 0], corners[:, 1])


def _read_ground_truth(path: Path) -> PckhScorer | None:
    """Return the poses and head sizes in `path`, or None if it lacks those variables."""
    variables = read_variables(path)
    if not variables.keys() >= {"pos_gt_src", "headboxes_src"}:
        return None
    with locate_errors(path, "the ground truth"):
        poses, corners = (
            np.atleast_3d(variables[name]).transpose(2, 0, 1).astype(float)
            for name in ("pos_gt_src", "headboxes_src")
        )
        if (poses.shape[1:], corners.shape) != ((len(MPII), 2), (len(poses), 2, 2)):
            raise ValueError("'pos_gt_src' must be 16x2xN, and 'headboxes_src' 2x2xN")
        if "jnt_missing" in variables:
            poses[variables["jnt_missing"].T > 0] = np.nan
    return PckhScorer(poses, _compute_head_sizes(corners), np.zeros(len(poses), bool))


def _read_matching_ground_truth(
    label_path: Path, poses: Float[np.ndarray, "instances joints 2"]
) -> PckhScorer | None:
    """Return the ground truth beside `label_path` that has `poses`, in their coordinates."""
    labelled_mask = np.isfinite(poses[..., 0])
    for path in find_ground_truth_files(label_path.parent) if labelled_mask.any() else ():
        if (scorer := _read_ground_truth(path)) and scorer.poses.shape == poses.shape:
            offsets = (scorer.poses - poses)[labelled_mask]
            agreeing_mask = (np.abs(offsets) <= LABEL_TOLERANCE).all(axis=1)
            if agreeing_mask.mean() >= MIN_AGREEING_FRACTION:
                shifted = scorer.poses - np.median(offsets[agreeing_mask]).round()
                return scorer.replace(poses=np.where(labelled_mask[..., None], shifted, np.nan))
            logger.warning(f"not used: {path} has other poses than {label_path}, or another order")
    return None
