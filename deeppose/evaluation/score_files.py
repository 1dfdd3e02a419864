"""Scoring predictions against a data set's test labels. This needs no images and no JAX."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from deeppose.data import DatasetSource, resolve_dataset
from deeppose.data.annotations import CocoAnnotations, CocoPredictions
from deeppose.data.dataset import Dataset
from deeppose.errors import DataError
from deeppose.evaluation.matching import MatchedPredictions, clip_coordinates
from deeppose.evaluation.oks import score_oks
from deeppose.evaluation.prediction_files import parse_prediction_array, read_predictions
from deeppose.evaluation.scores import PoseScores, ScoreDict, score_poses


@dataclass(frozen=True)
class DatasetScores:
    """All scores of one set of predictions on the test split of `dataset`."""

    dataset: Dataset
    poses: PoseScores
    dataset_metrics: dict[str, Any]  # the result of `dataset.own_scores`, such as PCKh
    oks: dict[str, float]  # AP and AR; empty unless the data is in COCO's format

    def to_dict(self) -> ScoreDict:
        """Return the scores under the keys that docs/scoring.md documents."""
        skeleton = self.dataset.skeleton
        sigmas = dict(zip(skeleton.joints, skeleton.oks_sigmas.tolist(), strict=True))
        return {
            "dataset": self.dataset.name,
            "protocol": self.dataset.protocol,
            **self.poses.to_dict(),
            **self.dataset_metrics,
            **({"oks": self.oks, "oks_sigmas": sigmas} if self.oks else {}),
        }


def score(
    predictions: str | Path | np.ndarray, data: DatasetSource, protocol: str | None = None
) -> ScoreDict:
    """Score any method's predictions against a data set's test labels. No image is read.

    Args:
        predictions: A .mat, .npy or .json file, or an array of test instances, joints and
            (x, y) or (x, y, confidence). docs/scoring.md describes the files.
        data: A `Dataset`, or a path that `load_dataset` accepts.
        protocol: The label convention or split policy; None for the data set's default.

    Returns:
        PCP, PDJ, pixel errors and the data set's own metrics, under the keys that
        docs/scoring.md lists.

    Example:
        ```python
        scores = deeppose.score("predictions.mat", "lsp")
        print(scores["pcp"]["mean4"], scores["pdj"]["0.2"]["wrist"])
        ```
    """
    dataset = resolve_dataset(data, protocol)
    if isinstance(predictions, np.ndarray):
        name, matched = "the array", parse_prediction_array(predictions, dataset, "the array")
    else:
        name, matched = str(predictions), read_predictions(Path(predictions), dataset)
    if not np.isfinite(matched.coco.poses if matched.coco else matched.poses).any():
        raise DataError(f"{name} holds no finite position; check the program that wrote it")
    return score_test_split(
        replace(matched, poses=clip_coordinates(matched.poses)), dataset
    ).to_dict()


def score_test_split(predictions: MatchedPredictions, dataset: Dataset) -> DatasetScores:
    """Compute every metric that applies to `dataset`."""
    return DatasetScores(
        dataset=dataset,
        poses=score_poses(predictions.poses, dataset.get_test_instances(), dataset.skeleton),
        dataset_metrics=dataset.own_scores(predictions.poses, predictions.confidence)
        if dataset.own_scores
        else {},
        oks=compute_average_precision(predictions, dataset),
    )


def compute_average_precision(
    predictions: MatchedPredictions, dataset: Dataset
) -> dict[str, float]:
    """Return OKS AP and AR on the predicted joints; empty unless `dataset` is in COCO's format."""
    if not (annotations := dataset.test_annotations):
        return {}
    coco = predictions.coco or make_coco_predictions(
        predictions.poses, np.nan_to_num(predictions.confidence).mean(axis=1), annotations
    )
    # A caller may have reordered the skeleton's joints, and a skeleton file may have renamed them.
    is_renamed = not {*dataset.skeleton.joints} <= {*annotations.joints}
    joints = annotations.joints if is_renamed else dataset.skeleton.joints
    mask = predictions.joint_mask
    columns = np.arange(len(joints)) if mask is None else np.flatnonzero(mask)
    return score_oks(
        coco.replace(poses=coco.poses[:, columns]),
        annotations,
        [joints[index] for index in columns],
        dataset.skeleton.oks_sigmas[columns],
    )


def make_coco_predictions(
    poses: Float[np.ndarray, "instances joints 2"],
    scores: Float[np.ndarray, "instances"],
    annotations: CocoAnnotations,
) -> CocoPredictions:
    """Give one pose for each test instance that instance's ids. All-NaN poses are dropped."""
    mask = annotations.has_keypoints_mask
    predictions = CocoPredictions(
        annotations.image_ids[mask], annotations.category_ids[mask], poses, scores
    )
    return predictions[np.isfinite(poses).any(axis=(1, 2))]
