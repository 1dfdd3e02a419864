"""Scores: the metrics of `metrics.py` summarised over a set of instances.

The `to_dict` methods produce the keys that docs/scoring.md documents.
"""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from deeppose.data.dataset import People
from deeppose.evaluation.metrics import (
    PDJ_THRESHOLDS,
    REPORTED_THRESHOLDS,
    JointValues,
    PoseArray,
    compute_instance_metrics,
    compute_pdj_curves,
    compute_pixel_errors,
    make_predicted_joint_mask,
)
from deeppose.geometry import CONFIDENCE_RADIUS
from deeppose.skeleton import Skeleton

ScoreDict = dict[str, Any]  # the JSON form of scores, which `score` and `evaluate` return


@dataclass(frozen=True)
class PixelScores:
    """The "mean", "median" and "rmse" of pixel errors, over the joints that were predicted."""

    overall: dict[str, float]  # empty if no labelled joint was predicted
    unpredicted_count: int  # labelled joints that these statistics exclude
    by_joint: dict[str, dict[str, float]]

    def to_dict(self) -> ScoreDict:
        return {**self.overall, "unpredicted": self.unpredicted_count, "joints": self.by_joint}


@dataclass(frozen=True)
class PoseScores:
    """The scores of one predicted pose for each labelled instance."""

    instance_count: int
    joint_names: list[str]  # the joints that were scored
    labelled_joint_count: int
    means: dict[str, dict[str, float]]  # by metric, as in `compute_instance_metrics`, and body part
    pixels: PixelScores
    pdj_curves: dict[str, list[float]]  # by body part, at PDJ_THRESHOLDS

    def to_dict(self) -> ScoreDict:
        return {
            "people": self.instance_count,
            "joints": len(self.joint_names),
            "labelled_joints": self.labelled_joint_count,
            "joint_names": self.joint_names,
            "pdj": {str(t): self.means[f"pdj@{t}"] for t in REPORTED_THRESHOLDS},
            **{name: means for name, means in self.means.items() if not name.startswith("pdj@")},
            "pixels": self.pixels.to_dict(),
            "pdj_curve": {"thresholds": PDJ_THRESHOLDS.tolist(), **self.pdj_curves},
        }


@dataclass(frozen=True)
class ImageScore:
    """The pixel errors in one image. The field names are the keys of "by_image" in the output."""

    file_name: str
    mean: float | None  # None if no labelled joint was predicted
    max: float | None
    worst_joint: str
    unpredicted: int


def score_poses(predicted: PoseArray, truth: People, skeleton: Skeleton) -> PoseScores:
    """Score `predicted` against `truth`. Joints that are NaN in every prediction are excluded."""
    return PoseScores(
        instance_count=len(truth),
        joint_names=list(compress(skeleton.joints, make_predicted_joint_mask(predicted))),
        labelled_joint_count=len(skeleton),
        means={
            name: {body_part: float(np.nanmean(values)) for body_part, values in groups.items()}
            for name, groups in compute_instance_metrics(predicted, truth, skeleton).items()
        },
        pixels=score_pixels(compute_pixel_errors(predicted, truth), skeleton),
        pdj_curves=compute_pdj_curves(predicted, truth, skeleton),
    )


def score_pixels(errors: JointValues, skeleton: Skeleton) -> PixelScores:
    """Summarise the result of `compute_pixel_errors`."""
    return PixelScores(
        overall=_summarise_errors(errors),
        unpredicted_count=int(np.isinf(errors).sum()),
        by_joint={
            joint: summary
            for joint, column in zip(skeleton.joints, errors.T, strict=True)
            if (summary := _summarise_errors(column))
        },
    )


def score_confidence(confidence: JointValues, errors: JointValues) -> dict[str, float]:
    """Measure how well `confidence` predicts that normalised `errors` are within CONFIDENCE_RADIUS.

    The result is empty if all joints are hits or all are misses.
    """
    labelled_mask = ~np.isnan(errors)
    confidence, is_hit = confidence[labelled_mask], errors[labelled_mask] <= CONFIDENCE_RADIUS
    if is_hit.all() or not is_hit.any():
        return {}
    miss_confidence = np.sort(confidence[~is_hit])
    # Averaging the left and right ranks counts a tie as one half.
    ranks = [np.searchsorted(miss_confidence, confidence[is_hit], s) for s in ("left", "right")]
    sorted_hits = is_hit[np.argsort(-confidence, kind="stable")]
    return {
        "auroc": float(np.mean(ranks) / len(miss_confidence)),
        "pdj_of_surer_half": float(sorted_hits[: len(is_hit) // 2].mean()),
        "mean": float(confidence.mean()),
    }


def rank_images_by_error(
    predicted: PoseArray, truth: People, skeleton: Skeleton
) -> list[ImageScore]:
    """Return the images in descending order of unpredicted joints, and then of mean pixel error."""
    all_errors, scores = compute_pixel_errors(predicted, truth), []
    for path, indices in truth.indices_by_file.items():
        if not np.isnan(errors := all_errors[indices]).all():
            finite_errors = errors[np.isfinite(errors)]
            scores.append(
                ImageScore(
                    file_name=path.as_posix(),
                    mean=float(finite_errors.mean()) if len(finite_errors) else None,
                    max=float(finite_errors.max()) if len(finite_errors) else None,
                    worst_joint=skeleton.joints[np.nanargmax(errors) % len(skeleton)],
                    unpredicted=int(np.isinf(errors).sum()),
                )
            )
    return sorted(scores, key=lambda score: (score.unpredicted, score.mean or 0), reverse=True)


def _summarise_errors(errors: np.ndarray) -> dict[str, float]:
    if not len(errors := errors[np.isfinite(errors)]):
        return {}
    return {
        "mean": float(errors.mean()),
        "median": float(np.median(errors)),
        "rmse": float(np.sqrt((errors**2).mean())),
    }
