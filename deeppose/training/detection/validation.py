"""The validation metrics of detectors and localisers. Their names are keys of the run's log."""

from functools import partial

import numpy as np

from deeppose.data.dataset import WHOLE_IMAGE
from deeppose.detection.network import DetectionNetwork
from deeppose.detection.nms import apply_box_nms
from deeppose.geometry import MIN_PRESENCE_PROBABILITY, compute_iou
from deeppose.runtime.batching import run_batched
from deeppose.runtime.compilation import CompiledModule
from deeppose.runtime.devices import Devices
from deeppose.training.detection.datasets import BoxAnnotations
from deeppose.training.detection.sampling import sample_background_boxes

MIN_MATCH_IOU = 0.5


def score_localiser(
    network: DetectionNetwork,
    annotations: BoxAnnotations,
    has_classes: bool = False,
    devices: Devices | None = None,
) -> dict[str, float]:
    """Score a localiser on full images, and on background crops of them as negatives.

    Returns the mean "IoU" with each image's closest box, the recall ("found"), the true negative
    rate ("refused") and, if `has_classes`, the class accuracy ("class").
    """
    apply_network = partial(run_batched, CompiledModule(network), devices=devices)
    result = apply_network(annotations.files, np.tile(WHOLE_IMAGE, (len(annotations), 1)))
    ious = compute_iou(result.outputs.corners, annotations.corners)
    metrics = {
        "IoU": np.mean([ious[rows].max() for rows in annotations.indices_by_file.values()]),
        "found": np.mean(result.outputs.presence >= MIN_PRESENCE_PROBABILITY),
    }
    rows, rng = np.arange(len(annotations)), np.random.default_rng(0)
    boxes, has_background = sample_background_boxes(annotations, rows, result.boxes, rng)
    if has_background.any():
        negatives = apply_network(annotations[has_background].files, boxes[has_background])
        metrics["refused"] = np.mean(negatives.outputs.presence < MIN_PRESENCE_PROBABILITY)
    if has_classes:
        predicted_classes = result.outputs.classes.argmax(axis=1)
        metrics["class"] = np.mean(predicted_classes == annotations.class_indices)
    return {name: float(value) for name, value in metrics.items()}


def score_detector(
    network: DetectionNetwork,
    annotations: BoxAnnotations,
    has_classes: bool = False,
    devices: Devices | None = None,
) -> dict[str, float]:
    """Score a detector, matching its boxes greedily at an IoU of MIN_MATCH_IOU.

    Returns the average precision ("AP50"), the recall ("found"), and over the matches the mean
    "IoU" and, if `has_classes`, the class accuracy ("class").
    """
    paths = list(annotations.indices_by_file)
    boxes = np.tile(WHOLE_IMAGE, (len(paths), 1))
    outputs = run_batched(CompiledModule(network), paths, boxes, devices=devices).outputs
    matches, truth_count = [], 0  # (score, IoU, whether the class is correct) of each detection
    for path, candidates in zip(paths, outputs.unstack(), strict=True):
        unmatched = annotations.select_instances(path)
        truth_count += len(unmatched)
        for detection in apply_box_nms(candidates).unstack():
            ious = np.append(compute_iou(detection.corners, unmatched.corners), 0)
            is_match = (np.arange(len(unmatched)) == ious.argmax()) & (ious.max() >= MIN_MATCH_IOU)
            is_correct_class = detection.classes.argmax() in unmatched.class_indices[is_match]
            matches.append((detection.presence, ious.max(), is_correct_class))
            unmatched = unmatched[~is_match]
    _, ious, correct_classes = np.reshape(sorted(matches, reverse=True), (-1, 3)).T
    match_mask = ious >= MIN_MATCH_IOU
    precision = match_mask.cumsum() / np.arange(1, len(match_mask) + 1)
    interpolated_precision = np.maximum.accumulate(precision[::-1])[::-1]
    metrics = {
        "AP50": interpolated_precision[match_mask].sum() / max(1, truth_count),
        "found": match_mask.sum() / max(1, truth_count),
        "IoU": ious[match_mask].sum() / max(1, match_mask.sum()),
    }
    if has_classes:
        metrics["class"] = correct_classes.sum() / max(1, match_mask.sum())
    return {name: float(value) for name, value in metrics.items()}
