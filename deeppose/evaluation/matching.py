"""Matching prediction records with the test images, and with the instances in those images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from deeppose.data.annotations import CocoAnnotations, CocoPredictions
from deeppose.data.dataset import MAX_COORDINATE, Dataset, People
from deeppose.data.readers.coco import parse_boxes
from deeppose.data.readers.coco_results import CocoResults, match_images, parse_results
from deeppose.data.readers.parsing import JsonObject, locate_errors, parse_points
from deeppose.data.readers.wholebody import WHOLEBODY, has_wholebody_points, merge_keypoints
from deeppose.data.records import get_joint_names
from deeppose.errors import DataError
from deeppose.geometry import TIGHT_BOX_MARGIN, compute_bounds, compute_distance, pad_boxes
from deeppose.joint_names import match_joints
from deeppose.skeleton import COCO, Skeleton

MATCH_RADIUS = 0.2  # the largest median joint error of a near pose, in diagonals of the true pose


class PredictedInstance(NamedTuple):
    image_name: str | None
    image_id: str | None
    category_id: str | None  # in the numbering of the data set
    pose: Float[np.ndarray, "joints 2"]
    box: Float[np.ndarray, "4"]  # padded as an initial box; NaN if the record has none
    score: float


@dataclass(frozen=True, eq=False)
class MatchedPredictions:
    """One predicted pose for each test instance, in the data set's skeleton."""

    poses: Float[np.ndarray, "instances joints 2"]  # NaN where not predicted
    confidence: Float[np.ndarray, "instances joints"]
    coco: CocoPredictions | None = None  # for COCO data: every prediction, matched or not
    joint_mask: Bool[np.ndarray, "joints"] | None = None  # the method's joints; None for all


def match_records(path: Path, content: Any, dataset: Dataset) -> MatchedPredictions:
    """Match COCO results or `predict`'s records, the JSON `content` of `path`, with `dataset`."""
    test, annotations = dataset.get_test_instances(), dataset.test_annotations
    predictions, joint_mask = _parse_records(path, content, dataset)
    if not dataset.boxes_identify_instances:
        test = replace(test, boxes=np.full_like(test.boxes, np.nan))
    predictions_by_file = defaultdict(list)
    for prediction, file in zip(
        predictions, _find_test_images(path, predictions, dataset), strict=True
    ):
        if file and (not annotations or prediction.category_id in (None, *annotations.categories)):
            predictions_by_file[file].append(prediction)
    if not predictions_by_file:
        raise DataError(
            f"{path} has no record of a test image of {dataset.name}, such as {test.files[0]}; "
            "check its 'file_name', 'image_id' and 'category_id' entries"
        )
    poses, matches = np.full(test.poses.shape, np.nan), []
    for file, candidates in predictions_by_file.items():
        test_indices = test.indices_by_file.get(file, [])
        assignment = _assign_predictions(candidates, test.take(test_indices))
        for index, prediction in enumerate(candidates):
            test_index = test_indices[assignment[index]] if index in assignment else None
            matches.append((file, prediction, test_index))
            if test_index is not None:
                poses[test_index] = prediction.pose
    coco = _convert_matches_to_coco(matches, annotations) if annotations else None
    return MatchedPredictions(poses, np.ones(poses.shape[:2]), coco, joint_mask)


def clip_coordinates(points: np.ndarray) -> np.ndarray:
    """Limit predicted coordinates, so that their squared errors are finite. NaN is preserved."""
    return points.clip(-2 * MAX_COORDINATE, 2 * MAX_COORDINATE)


def _parse_records(
    path: Path, content: Any, dataset: Dataset
) -> tuple[list[PredictedInstance], Bool[np.ndarray, "joints"]]:
    """Return the predictions in the data set's skeleton, and a mask of the joints that any has."""
    joints = dataset.skeleton.joints
    if isinstance(content, dict) and "annotations" not in content:  # a map from paths to poses
        content = [{"file_name": name, "keypoints": pose} for name, pose in content.items()]
    results = parse_results(path, content)
    with locate_errors(path, "the list of categories"):
        category_ids = _map_category_ids(results, dataset.test_annotations)
        default_names = next(
            (tuple(c["keypoints"]) for c in results.categories.values() if c.get("keypoints")),
            joints,
        )

    get_columns = cache(partial(_map_joint_columns, dataset))
    predictions, joint_mask = [], np.zeros(len(joints), bool)
    for record_number, entry in enumerate(results.entries, 1):
        with locate_errors(path, f"record {record_number}"):
            if "keypoints" not in entry or not entry.keys() & {"file_name", "image_id"}:
                raise DataError(
                    f"{path}: record {record_number} needs 'file_name' or 'image_id', "
                    "and 'keypoints'"
                )
            names = get_joint_names(entry) or default_names
            if joints == WHOLEBODY.joints and has_wholebody_points(entry):
                names = get_joint_names(entry) or joints
                entry = entry | {"keypoints": merge_keypoints(entry)}
            elif names == WHOLEBODY.joints and len(entry["keypoints"]) == 3 * len(COCO):
                names = COCO.joints  # body-only results
            columns = get_columns(names)
            joint_mask |= columns >= 0
            pose, mean_confidence = _parse_pose(entry, len(names))
            if not np.isfinite(score := float(entry.get("score", mean_confidence))):
                raise ValueError(f"its score is {score}")
            image_id = str(entry["image_id"]) if "image_id" in entry else None
            category_id = str(entry["category_id"]) if "category_id" in entry else None
            # COCO results have tight boxes, and `predict`'s records have padded ones.
            margin = 0.0 if image_id is None else TIGHT_BOX_MARGIN
            predictions.append(
                PredictedInstance(
                    image_name=results.get_image_name(entry),
                    image_id=image_id,
                    category_id=category_ids.get(category_id, category_id),
                    pose=np.where(columns[:, None] < 0, np.nan, pose[columns]),
                    box=pad_boxes(parse_boxes([entry])[0], margin),
                    score=score,
                )
            )
    return predictions, joint_mask


def _map_joint_columns(dataset: Dataset, names: tuple[str, ...]) -> Int[np.ndarray, "joints"]:
    """Return the index in `names` of each joint of `dataset`, or -1.

    Joints that are only numbered, or that share no name, are matched by position.
    """
    joint_count = len(dataset.skeleton)
    columns = match_joints(dataset.skeleton.joints, names)
    if not columns or Skeleton("", names).is_numbered or dataset.skeleton.is_numbered:
        if len(names) != joint_count:
            raise ValueError(f"no name among its {len(names)} joints is one of {dataset.name}")
        if len(columns) != joint_count:
            return np.arange(joint_count)
    return np.array([columns.get(index, -1) for index in range(joint_count)])


def _parse_pose(entry: JsonObject, joint_count: int) -> tuple[Float[np.ndarray, "joints 2"], float]:
    """Return a record's pose and its mean confidence."""
    values = entry["keypoints"]
    if len(values) == joint_count and all(isinstance(p, list) and len(p) == 3 for p in values):
        values = [value for point in values for value in point]
    if len(values) != 3 * joint_count:
        return clip_coordinates(parse_points(values, joint_count)), 1
    points = clip_coordinates(np.array(values, float).reshape(joint_count, 3))
    # In `predict`'s records, confidence 0 means a dropped joint. COCO results ignore the value.
    if "image_id" not in entry and points[:, 2].any():
        points[points[:, 2] == 0, :2] = np.nan
    return points[:, :2], float(np.nan_to_num(points[:, 2]).mean())


def _map_category_ids(
    results: CocoResults, annotations: CocoAnnotations | None
) -> dict[str | None, str | None]:
    """Map each category id of `results` that differs in `annotations` to the id there, by name."""
    true_names = annotations.categories if annotations else {}
    true_ids: dict[Any, str] = {name: category_id for category_id, name in true_names.items()}
    names = {key: category.get("name") for key, category in results.categories.items()}
    return {
        category_id: true_ids.get(name, None if len(names) == 1 else category_id)
        for category_id, name in names.items()
        if true_names.get(category_id) != name
    }


def _find_test_images(
    path: Path, predictions: Sequence[PredictedInstance], dataset: Dataset
) -> list[Path | None]:
    """Return the test image of each prediction, or None if it belongs to another image."""
    annotations = dataset.test_annotations
    test_images = annotations.images if annotations else {}
    train_images = dataset.train_annotations.images if dataset.train_annotations else {}
    # For data that is not in COCO's format, "image_id" is the image's name.
    names = [p.image_name or (None if annotations else p.image_id) for p in predictions]
    paths_by_name = match_images(
        filter(None, names),
        dict.fromkeys([*dataset.test.files, *test_images.values()]),
        path,
        dict.fromkeys([*dataset.train.files, *train_images.values()]),
    )
    for name, prediction in zip(names, predictions, strict=True):
        if not (name or prediction.image_id in test_images or prediction.image_id in train_images):
            raise DataError(
                f"{path}: no image of {dataset.name} has the id {prediction.image_id}; "
                "score against the label file that the results were made for"
            )
    return [
        paths_by_name.get(name) if name else test_images.get(str(prediction.image_id))
        for name, prediction in zip(names, predictions, strict=True)
    ]


def _assign_predictions(predictions: Sequence[PredictedInstance], truth: People) -> dict[int, int]:
    """Greedily pair one image's predictions and instances, and return a map between their indices.

    If all have boxes, the closest boxes pair first. Otherwise, as in COCO, an instance takes the
    highest-scored pose near it, so that submitting many poses gains nothing; then the closest.
    """
    boxes = np.array([prediction.box for prediction in predictions])
    ranks = np.zeros((len(predictions), len(truth)))
    if np.isfinite(boxes).all() and np.isfinite(truth.boxes).all():
        offsets = boxes[:, None] - truth.boxes
        corner_offsets = offsets[..., :2], offsets[..., :2] + offsets[..., 2:]
        costs = np.linalg.norm(corner_offsets, axis=-1).sum(axis=0)
    else:
        errors = compute_distance(
            np.array([[prediction.pose] for prediction in predictions]), truth.poses
        )
        errors = np.ma.masked_where(np.isnan(errors) | ~truth.mask, errors)
        costs = np.ma.median(errors, axis=2).filled(np.inf) if len(truth) else ranks
        is_near = costs <= MATCH_RADIUS * compute_distance(*compute_bounds(truth.poses, truth.mask))
        ranks = np.where(is_near, [[-prediction.score] for prediction in predictions], np.inf)
    assignment: dict[int, int] = {}
    for flat_index in np.lexsort([costs.ravel(), ranks.ravel()]).tolist():
        prediction_index, instance_index = divmod(flat_index, len(truth))
        if prediction_index not in assignment and instance_index not in assignment.values():
            assignment[prediction_index] = instance_index
    return assignment


def _convert_matches_to_coco(
    matches: Sequence[tuple[Path, PredictedInstance, int | None]], annotations: CocoAnnotations
) -> CocoPredictions:
    """Give each (image, prediction, test index) the ids of `annotations`.

    A prediction with no category takes that of its matched instance, or else one in its image.
    """
    ids_by_path = {path: image_id for image_id, path in annotations.images.items()}
    categories_by_image = dict(zip(annotations.image_ids, annotations.category_ids, strict=True))
    annotation_indices = np.flatnonzero(annotations.has_keypoints_mask)
    image_ids, category_ids = [], []
    for path, prediction, test_index in matches:
        index = None if test_index is None else annotation_indices[test_index]
        image_id = ids_by_path[path] if index is None else annotations.image_ids[index]
        if annotations.images.get(str(prediction.image_id)) == path:  # a file may have two ids
            image_id = prediction.image_id
        image_ids.append(image_id)
        category_ids.append(
            prediction.category_id
            or (
                categories_by_image.get(image_id, min(annotations.categories))
                if index is None
                else annotations.category_ids[index]
            )
        )
    return CocoPredictions(
        image_ids=np.array(image_ids),
        category_ids=np.array(category_ids),
        poses=np.array([prediction.pose for _, prediction, _ in matches]),
        scores=np.array([prediction.score for _, prediction, _ in matches]),
    )
