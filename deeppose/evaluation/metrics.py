"""PCP, PDJ and errors for each instance, in NumPy. docs/scoring.md defines the metrics.

A metric is NaN where the labels do not define it. A joint that is NaN in every prediction is
excluded; a joint that is NaN in only some is a miss there.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
from jaxtyping import Bool, Float, Real

from deeppose.data.dataset import People
from deeppose.evaluation.oks import compute_oks
from deeppose.geometry import compute_bounds, compute_distance
from deeppose.skeleton import Skeleton

PoseArray = Real[np.ndarray, "instances joints 2"]
JointValues = Float[np.ndarray, "instances joints"]
MetricValues = dict[str, np.ndarray]  # by body part: (instances, its joints or limbs), in [0, 1]
Value = TypeVar("Value")

PAPER_LIMBS = ("upper_arm", "lower_arm", "upper_leg", "lower_leg")
LIMB_MEANS = {"mean4": PAPER_LIMBS, "mean10": (*PAPER_LIMBS, "head", "torso")}
REPORTED_THRESHOLDS = (0.1, 0.2)
PDJ_THRESHOLDS = np.arange(51) / 100  # the points of a PDJ curve
MAX_AUC_THRESHOLD = 0.2


def compute_pcp(
    predicted: PoseArray, truth: People, skeleton: Skeleton, loose: bool = False
) -> Float[np.ndarray, "instances limbs"]:
    """Return the percentage-of-correct-parts indicator of each limb.

    A limb is correct if the errors of both ends are at most half its true length.

    Args:
        predicted: (instances, joints, 2) positions in pixels.
        truth: The labelled instances, such as `dataset.test`.
        skeleton: The joints of both.
        loose: Compare the mean of the two errors instead.

    Returns:
        (instances, limbs) values of 1 or 0, or NaN where a limb is unlabelled.

    Example:
        ```python
        pcp = np.nanmean(deeppose.compute_pcp(poses, dataset.test, dataset.skeleton))
        ```
    """
    pcp = np.empty((len(skeleton.limbs), len(truth)))
    for index, limb in enumerate(skeleton.limbs):
        start, end = skeleton.get_joint_indices(limb.start), skeleton.get_joint_indices(limb.end)
        predicted_ends, true_ends = (
            np.array([poses[:, start].mean(axis=1), poses[:, end].mean(axis=1)])
            for poses in (predicted, truth.poses)
        )
        errors, length = compute_distance(predicted_ends, true_ends), compute_distance(*true_ends)
        error = errors.mean(axis=0) if loose else errors.max(axis=0)
        is_correct = (error <= length / 2) & (length > 0)
        pcp[index] = np.where(truth.mask[:, start + end].all(axis=1), is_correct, np.nan)
    return pcp.T


def compute_normalised_errors(
    predicted: PoseArray, truth: People, skeleton: Skeleton
) -> JointValues:
    """Return joint errors in units of the true torso diameter.

    Without a `diam_pair`, the unit is the diagonal of the pose's bounds, or for a single joint that
    of the initial box.

    Args:
        predicted: (instances, joints, 2) positions in pixels.
        truth: The labelled instances, such as `dataset.test`.
        skeleton: The joints of both.

    Returns:
        (instances, joints) errors: infinite where a joint is not predicted, and NaN where the joint
        or the unit is not labelled.

    Example:
        ```python
        errors = deeppose.compute_normalised_errors(poses, dataset.test, dataset.skeleton)
        ```
    """
    if skeleton.diam_pair:
        start, end = skeleton.get_joint_indices(skeleton.diam_pair)
        unit = compute_distance(truth.poses[:, start], truth.poses[:, end])
        has_unit = truth.mask[:, start] & truth.mask[:, end]
    elif len(skeleton) == 1:
        unit = np.hypot(*truth.boxes[:, 2:].T)
        has_unit = unit > 0
    else:
        unit = compute_distance(*compute_bounds(truth.poses, truth.mask))
        has_unit = truth.mask.sum(axis=1) > 1
    errors = compute_distance(predicted, truth.poses) / np.maximum(unit, 1e-9)[:, None]
    return np.where(truth.mask & has_unit[:, None], np.nan_to_num(errors, nan=np.inf), np.nan)


def compute_pixel_errors(predicted: PoseArray, truth: People) -> JointValues:
    """Return joint errors in pixels: NaN where unlabelled, and infinite where not predicted."""
    errors = np.nan_to_num(compute_distance(predicted, truth.poses), nan=np.inf, posinf=np.inf)
    return np.where(truth.mask & make_predicted_joint_mask(predicted), errors, np.nan)


def compute_pdj(
    errors: Float[np.ndarray, "*shape"], threshold: float
) -> Float[np.ndarray, "*shape"]:
    """Return the percentage-of-detected-joints indicator of each joint.

    Args:
        errors: The result of `compute_normalised_errors`.
        threshold: The largest error of a detected joint, such as 0.2.

    Returns:
        Values of 1 or 0 with the shape of `errors`, or NaN where that is NaN.

    Example:
        ```python
        errors = deeppose.compute_normalised_errors(poses, dataset.test, dataset.skeleton)
        pdj = np.nanmean(deeppose.compute_pdj(errors, 0.2))
        ```
    """
    return np.where(np.isnan(errors), np.nan, errors <= threshold)


def compute_pdj_curves(
    predicted: PoseArray, truth: People, skeleton: Skeleton
) -> dict[str, list[float]]:
    """Return each body part's PDJ at PDJ_THRESHOLDS."""
    curves, all_errors = {}, _compute_scored_errors(predicted, truth, skeleton)
    for body_part, errors in skeleton.group_by_body_part(all_errors).items():
        errors = np.sort(errors[~np.isnan(errors)])
        curves[body_part] = (
            np.searchsorted(errors, PDJ_THRESHOLDS, "right") / len(errors)
        ).tolist()
    return curves


def compute_instance_metrics(
    predicted: PoseArray, truth: People, skeleton: Skeleton
) -> dict[str, MetricValues]:
    """Return the values of each metric for each instance. A reported score is their `nanmean`."""
    predicted = np.asarray(predicted, float)
    errors = _compute_scored_errors(predicted, truth, skeleton)
    truth = replace(truth, mask=truth.mask & make_predicted_joint_mask(predicted))
    oks = compute_oks(predicted, truth, skeleton)[:, None]
    return {
        "pcp": _group_limbs(compute_pcp(predicted, truth, skeleton), skeleton),
        "pcp_loose": _group_limbs(compute_pcp(predicted, truth, skeleton, loose=True), skeleton),
        **{
            f"pdj@{threshold}": skeleton.group_by_body_part(compute_pdj(errors, threshold))
            for threshold in REPORTED_THRESHOLDS
        },
        # The exact mean height of the PDJ curve: a joint counts at all thresholds above its error.
        "auc": skeleton.group_by_body_part(np.clip(1 - errors / MAX_AUC_THRESHOLD, 0, 1)),
        **({"mean_oks": {"mean": oks}} if np.isfinite(oks).any() else {}),
    }


def select_headline_metrics(by_metric: Mapping[str, Mapping[str, Value]]) -> dict[str, Value]:
    """Return the mean of each main metric, by its display name. PCP is "mean4" if that exists."""
    headlines = {
        "PCP": ("pcp", "mean4" if "mean4" in by_metric["pcp"] else "mean"),
        "PDJ@0.1": ("pdj@0.1", "mean"),
        "PDJ@0.2": ("pdj@0.2", "mean"),
        "AUC": ("auc", "mean"),
        "mean OKS": ("mean_oks", "mean"),
    }
    return {
        title: by_metric[metric][key]
        for title, (metric, key) in headlines.items()
        if key in by_metric.get(metric, ())
    }


def make_predicted_joint_mask(predicted: PoseArray) -> Bool[np.ndarray, "joints"]:
    """Return True for each joint that is predicted for at least one instance."""
    return ~np.isnan(predicted).all(axis=(0, 2))


def _compute_scored_errors(predicted: PoseArray, truth: People, skeleton: Skeleton) -> JointValues:
    """Return normalised errors, with NaN for the joints that are never predicted."""
    errors = compute_normalised_errors(predicted, truth, skeleton)
    return np.where(make_predicted_joint_mask(predicted), errors, np.nan)


def _group_limbs(pcp: Float[np.ndarray, "instances limbs"], skeleton: Skeleton) -> MetricValues:
    """Group `pcp` by body part, and add those of LIMB_MEANS whose limbs are all scored."""
    groups = skeleton.group_by_body_part(pcp, per_limb=True)
    for name, limbs in LIMB_MEANS.items():
        if all(limb in groups for limb in limbs):
            groups[name] = np.hstack([groups[limb] for limb in limbs])
    return groups
