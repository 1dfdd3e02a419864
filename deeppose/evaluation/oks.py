"""COCO's object keypoint similarity (OKS), and its AP and AR as computed by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from deeppose.data.annotations import CocoAnnotations, CocoPredictions
from deeppose.data.dataset import People
from deeppose.geometry import compute_bounds, compute_distance
from deeppose.prediction.top_down import compute_keypoint_similarity
from deeppose.skeleton import Skeleton

MISSING_COORDINATE = -1e9  # replaces NaN, which pycocotools would count as a perfect match
MAX_AREA = 1e10  # pycocotools ignores a false positive whose area is larger
SUMMARY_INDICES = {
    "AP": 0,
    "AP50": 1,
    "AP75": 2,
    "APM": 3,
    "APL": 4,
    "AR": 5,
}  # in `COCOeval.stats`


def compute_oks(
    predicted: Float[np.ndarray, "instances joints 2"], truth: People, skeleton: Skeleton
) -> Float[np.ndarray, "instances"]:
    """Return COCO's object keypoint similarity of each pose with its instance in `truth`.

    Args:
        predicted: (instances, joints, 2) positions in pixels.
        truth: The labelled instances, such as `dataset.test`.
        skeleton: The joints of both.

    Returns:
        (instances,) values from 0 to 1, or NaN where an instance has no area or no labelled joint.

    Example:
        ```python
        mean_oks = np.nanmean(deeppose.compute_oks(poses, dataset.test, dataset.skeleton))
        ```
    """
    distances = compute_distance(predicted, truth.poses)
    similarities = compute_keypoint_similarity(distances, truth.areas, skeleton.oks_sigmas)
    counts = np.where(truth.mask.any(axis=1) & (truth.areas > 0), truth.mask.sum(axis=1), np.nan)
    return (np.nan_to_num(similarities) * truth.mask).sum(axis=1) / counts


def score_oks(
    predictions: CocoPredictions,
    annotations: CocoAnnotations,
    joints: Sequence[str],
    sigmas: Float[np.ndarray, "joints"],
) -> dict[str, float]:
    """Return the metrics of SUMMARY_INDICES over all images; empty if nothing can be scored.

    APM and APL are omitted if no instance is of medium or of large area.
    `joints` names the columns of `predictions.poses`, and `sigmas` has a value for each.
    """
    from pycocotools.cocoeval import COCOeval

    true_poses = annotations.poses[:, [annotations.joints.index(joint) for joint in joints]]
    ignored_mask = annotations.ignored | np.isnan(true_poses).all(axis=(1, 2))
    if not annotations.areas[~ignored_mask & ~annotations.crowds].any():
        return {}
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        truth_index = _build_coco_index(
            annotations,
            annotations,
            true_poses,
            bbox=annotations.boxes,
            area=annotations.areas,
            iscrowd=annotations.crowds.astype(int),
            num_keypoints=(~ignored_mask).astype(int),
        )
        # As in `COCO.loadRes`, a prediction's area is that of its bounds.
        low, high = compute_bounds(predictions.poses, np.isfinite(predictions.poses).all(axis=2))
        prediction_index = _build_coco_index(
            annotations,
            predictions,
            predictions.poses,
            score=predictions.scores,
            area=(high - low).clip(0).prod(axis=1).clip(max=MAX_AREA),
        )
        evaluator = COCOeval(truth_index, prediction_index, "keypoints")
        evaluator.params.kpt_oks_sigmas = sigmas
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    scores = {name: float(evaluator.stats[index]) for name, index in SUMMARY_INDICES.items()}
    return {name: value for name, value in scores.items() if value >= 0}


def _build_coco_index(
    annotations: CocoAnnotations,
    entries: CocoAnnotations | CocoPredictions,
    poses: Float[np.ndarray, "entries joints 2"],
    **extra_columns: np.ndarray,
) -> Any:
    """Return a pycocotools `COCO` of `entries`, with the images and categories of `annotations`."""
    from pycocotools.coco import COCO

    # pycocotools breaks ties in score by image id, so the integer ids must preserve that order.
    has_integer_ids = all(key.removeprefix("-").isdecimal() for key in annotations.images)
    sorted_ids = sorted(annotations.images, key=int if has_integer_ids else str)
    image_indices = {key: index for index, key in enumerate(sorted_ids)}
    category_indices = {key: index for index, key in enumerate(annotations.categories)}
    valid_mask = np.isfinite(poses).all(axis=2, keepdims=True)
    points = np.dstack([np.where(valid_mask, poses, MISSING_COORDINATE), valid_mask])
    columns: dict[str, Any] = {
        "id": range(1, len(poses) + 1),  # pycocotools treats a match with id 0 as no match
        "image_id": [image_indices[key] for key in entries.image_ids],
        "category_id": [category_indices[key] for key in entries.category_ids],
        "keypoints": points.reshape(len(poses), 3 * poses.shape[1]),
        **extra_columns,
    }
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in image_indices.values()],
        "categories": [{"id": index} for index in category_indices.values()],
        "annotations": [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ],
    }
    coco.createIndex()
    return coco
