"""Scoring a model on a data set's test images, stage by stage."""

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from deeppose.data import DatasetSource, resolve_dataset
from deeppose.data.checks import read_validated_sizes
from deeppose.data.dataset import Dataset, People
from deeppose.data.images.files import map_catching_errors, read_image_size
from deeppose.data.leakage import select_test_split
from deeppose.data.readers.mpii import PckhScorer
from deeppose.data.records import Record
from deeppose.detection.localiser import Localiser
from deeppose.errors import ArgumentError, DataError, DeepPoseError, MediaError, format_suggestion
from deeppose.estimate import Estimate, compute_pose_score
from deeppose.evaluation.matching import MatchedPredictions, match_records
from deeppose.evaluation.metrics import compute_normalised_errors
from deeppose.evaluation.observer_centric import (
    compute_observer_order,
    convert_sides,
    is_side_conversion_needed,
)
from deeppose.evaluation.prediction_cache import get_estimate, predict_stages
from deeppose.evaluation.score_files import make_coco_predictions, score_test_split
from deeppose.evaluation.scores import ScoreDict, rank_images_by_error, score_confidence
from deeppose.models.loading import LSP_MODEL, resolve_model
from deeppose.models.model import Effort, Model
from deeppose.prediction.box_providers import is_box_file
from deeppose.prediction.estimator import (
    EstimatorOutput,
    PoseEstimator,
    assign_rows,
    convert_skeleton,
    get_estimator,
    split_stages,
)
from deeppose.prediction.images import predict_files
from deeppose.prediction.pipeline import Pipeline
from deeppose.prediction.skipped import report_skipped
from deeppose.prediction.top_down import apply_top_down_protocol
from deeppose.skeleton import LSP, Skeleton

logger = logging.getLogger(__name__)

BoxSource = Literal["given", "auto", "labels"]
# For each stage: its predictions, and the groups of metrics that need more than its poses.
_StageResults = Iterator[tuple[MatchedPredictions, dict[str, dict[str, float]]]]


def evaluate(
    model: Model | str | Path | None,
    data: DatasetSource,
    protocol: str | None = None,
    effort: Effort = "full",
    *,
    box: BoxSource | str | Path = "given",
    joints: str | None = None,
    localiser: Localiser | str | Path | None = None,
    by_image: bool = False,
    limit: int | None = None,
) -> list[ScoreDict]:
    """Score each stage of a model on a data set's test split, on the joints that both have.

    The poses in an unreadable image are scored as misses. Against observer-centric labels, left and
    right are converted, unless the model was trained on such labels.

    Args:
        model: A model, a run directory, a model file, or a `shipped:` or `hf://` name. None is
            `shipped:lsp` for data with LSP's skeleton, and otherwise `shipped:everyday`.
        data: A data set or its path.
        protocol: The data set's protocol. The default is the first that fits.
        effort: "fast", "balanced" or "full".
        box: The source of the initial boxes: "given" for the data set's, "labels" to accept those
            even if they were computed from the labels, "auto" to detect the instances, or a
            detector's COCO JSON file for [COCO's protocol](scoring.md#cocos-top-down-protocol).
        joints: Score only the joints of this skeleton, as in `predict`.
        localiser: A detector or localiser to use for `box="auto"`, in place of the bundled one.
        by_image: Add each test image's error under "by_image", the largest first.
        limit: Score only the first `limit` test images, for a quick check.

    Returns:
        A dictionary of [scores](scoring.md#metrics) for each stage. It also has "unreadable" (a
        message for each skipped image) and "boxes_from_labels", and for MPII "pckh_estimated".

    Example:
        ```python
        for scores in deeppose.evaluate("runs/mine", "lsp"):
            print(scores["pcp"]["mean4"], scores["pdj"]["0.2"]["wrist"])
        ```
    """
    box, has_box_file = str(box), is_box_file(box)
    if not has_box_file and box not in get_args(BoxSource):
        hint = format_suggestion(box, [*get_args(BoxSource), "FILE.json"])
        raise ArgumentError(f'`box="{box}"` is unknown; {hint}')
    if limit is not None and limit < 1:
        raise ArgumentError(f"`limit={limit}` must be at least 1; omit it for all test images")
    if localiser and box != "auto":
        raise ArgumentError('`localiser` requires `box="auto"`')
    dataset = resolve_dataset(data, protocol)
    dataset.get_test_instances()  # raises if there are none, before the model is loaded
    if box == "given":
        dataset.validate_test_boxes()
    model = resolve_model(
        model or (LSP_MODEL if effort != "fast" and dataset.skeleton == LSP else None), effort
    )
    model.match_dataset_joints(dataset)  # raises if no joint matches
    dataset = select_test_split(dataset, [model.about.training_images])
    skeleton = model.select_output_skeleton(joints or "all")
    files = list(dict.fromkeys(dataset.test.files))
    uses_detections, annotations = has_box_file or box == "auto", dataset.test_annotations
    if uses_detections and annotations:  # these include the images with no instance
        files = list(dict.fromkeys(annotations.images.values()))
    total_image_count = len(files)
    if limit:
        dataset = select_test_images(dataset, files := files[:limit])
    unreadable = find_unreadable_images(dataset, files)
    readable_files = [file for file in files if file not in unreadable]
    if uses_detections:
        pipeline = Pipeline.from_options(
            model,
            box,
            readable_files,
            joints=joints or "all",
            effort=effort,
            localiser=localiser,
            include_stages=True,
            coco_format=has_box_file,
            include_box_score=has_box_file,
            paths_by_id=annotations.images if annotations else None,
        )
        results = _evaluate_pipeline(pipeline, dataset, readable_files)
    else:
        results = _evaluate_given_boxes(model, skeleton, dataset, unreadable)
    conditions = {
        "box": box,
        "images": len(files),
        "total_images": total_image_count,
        "seen": model.about.training_images.count_leaked_images(readable_files),
        "unreadable": list(unreadable.values()),
        "boxes_from_labels": not uses_detections and dataset.boxes_from_labels,
        "sides_converted": is_side_conversion_needed(model, dataset),
    }
    stage_scores = []
    for predictions, metric_groups in results:
        stage_scores.append(
            score_test_split(predictions, dataset).to_dict() | metric_groups | conditions
        )
        if by_image:
            ranking = rank_images_by_error(predictions.poses, dataset.test, dataset.skeleton)
            stage_scores[-1]["by_image"] = list(map(asdict, ranking))
    return stage_scores


def select_test_images(dataset: Dataset, files: Collection[Path]) -> Dataset:
    """Return `dataset` with only `files` in its test split.

    A caller's `own_scores` function is dropped, since it expects every test instance.
    """
    selected_files, scorer = set(files), dataset.own_scores
    rows = np.flatnonzero([file in selected_files for file in dataset.test.files])
    if not len(rows):
        raise DataError(f"the first {len(files)} test image(s) have no poses; increase `limit`")
    return replace(
        dataset,
        test=dataset.test.take(rows),
        own_scores=scorer[rows] if isinstance(scorer, PckhScorer) else None,
        test_annotations=dataset.test_annotations and dataset.test_annotations.select_images(files),
    )


def find_unreadable_images(dataset: Dataset, files: Iterable[Path]) -> dict[Path, str]:
    """Return the error message of each unreadable file. Raise if no test pose has an image."""
    files = list(dict.fromkeys(files))
    results = zip(files, map_catching_errors(read_image_size, files), strict=True)
    errors = {file: str(result) for file, result in results if isinstance(result, DeepPoseError)}
    if errors.keys() >= set(dataset.test.files):
        raise MediaError(errors[dataset.test.files[0]])
    read_validated_sizes(dataset, [file for file in files if file not in errors])
    for message in errors.values():
        logger.warning("scored as a miss: %s", message)
    return errors


def select_readable_rows(instances: People, unreadable: Collection[Path]) -> np.ndarray:
    """Return the indices of the `instances` whose images are not among `unreadable`."""
    return np.flatnonzero([file not in unreadable for file in instances.files])


def predict_test_split(
    model: Model,
    dataset: Dataset,
    unreadable: Collection[Path],
    cache_directory: Path | None = None,
) -> EstimatorOutput:
    """Estimate each test instance's pose from its given box, with sides named as in the labels.

    The result is in the model's skeleton. It is NaN for the instances in `unreadable` images.
    """
    rows = select_readable_rows(dataset.test, unreadable)
    # A report compares many models, so with a disk cache none stays compiled in memory.
    estimator = PoseEstimator.from_model(model) if cache_directory else get_estimator(model)
    predictions = predict_stages(estimator, dataset.test.take(rows), None, cache_directory)
    estimate = convert_sides(get_estimate(predictions), model, dataset)
    all_rows = estimate.map(lambda x: np.full((len(dataset.test), *x.shape[1:]), np.nan, x.dtype))
    assign_rows(all_rows, rows, estimate)
    boxes = dataset.test.boxes.copy()
    boxes[rows] = predictions.instances.boxes
    return EstimatorOutput(all_rows, boxes)


def convert_to_predictions(
    estimate: Estimate, skeleton: Skeleton, dataset: Dataset
) -> list[MatchedPredictions]:
    """Convert the test instances' `estimate` from `skeleton` to the data set's, for each stage."""
    estimate, annotations = (
        convert_skeleton(estimate, skeleton, dataset.skeleton),
        dataset.test_annotations,
    )
    return [
        MatchedPredictions(
            stage.pose,
            stage.confidence,
            make_coco_predictions(stage.pose, compute_pose_score(stage), annotations)
            if annotations
            else None,
            joint_mask=~np.isnan(estimate.present).all(axis=(0, 1)),
        )
        for stage in split_stages(estimate)
    ]


def _evaluate_given_boxes(
    model: Model, skeleton: Skeleton, dataset: Dataset, unreadable: Collection[Path]
) -> _StageResults:
    """Predict the joints of `skeleton` from the data set's boxes, and score the confidences."""
    estimate = convert_skeleton(
        predict_test_split(model, dataset, unreadable).estimate, model.skeleton, skeleton
    )
    instances = dataset.test.take(rows := select_readable_rows(dataset.test, unreadable))
    for stage in convert_to_predictions(estimate, skeleton, dataset):
        errors = compute_normalised_errors(stage.poses[rows], instances, dataset.skeleton)
        confidence = stage.confidence[rows][:, stage.joint_mask]
        yield stage, {"confidence": score_confidence(confidence, errors[:, stage.joint_mask])}


def _evaluate_pipeline(pipeline: Pipeline, dataset: Dataset, files: list[Path]) -> _StageResults:
    """Match the records that `predict` would write to the labels, and score the detections."""
    detections = pipeline.box_provider.detections
    output = predict_files([f for f in files if not detections or f in detections.boxes], pipeline)
    report_skipped(output.errors, has_results=bool(results := output.poses))
    if not any(poses.records for poses in results):
        raise DataError(f'`box="auto"` finds nothing in {dataset.name}; give a `localiser` for it')
    detected_files = {Path(poses.file_name) for poses in results if poses.records}
    metrics = {
        "missed": float(
            np.mean([file not in detected_files for file in dataset.test.indices_by_file])
        )
    }
    if annotations := dataset.test_annotations:
        labelled_files = {annotations.images[image_id] for image_id in annotations.image_ids}
        if negative_files := set(files) - labelled_files:
            metrics["invented"] = len(negative_files & detected_files) / len(negative_files)
    for stage_index in range(pipeline.model.stage_count):
        stage_records = []
        for image_poses in results:
            records = [record.split_stages()[stage_index] for record in image_poses.records]
            if detections:  # as in COCO results, poses are matched without their boxes
                records = apply_top_down_protocol(records, dataset.skeleton)
                records = [Record(record, bbox=None) for record in records]
            stage_records += records
        predictions = match_records(Path("predictions"), stage_records, dataset)
        if is_side_conversion_needed(pipeline.model, dataset):
            order = compute_observer_order(predictions.poses, dataset.skeleton)
            poses = np.take_along_axis(predictions.poses, order[..., None], axis=1)
            predictions = replace(predictions, poses=poses)
        yield predictions, {"detection": dict(metrics)}
