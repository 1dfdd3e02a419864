"""The mean-pose baseline, which ignores the image. A model that has learned anything beats it."""

import logging

import numpy as np
from jaxtyping import Float

from deeppose import geometry
from deeppose.data.dataset import People
from deeppose.data.images.files import read_image_size
from deeppose.data.splits import Split
from deeppose.evaluation.metrics import compute_normalised_errors, compute_pdj
from deeppose.evaluation.stage_predictions import StagePredictions

logger = logging.getLogger(__name__)

MAX_SAMPLE_COUNT = 200  # training instances in the mean


def compare_with_mean_pose(validation: StagePredictions, split: Split) -> None:
    """Log a warning unless the last stage's validation PDJ@0.2 exceeds the mean pose's."""
    truth = validation.instances
    baseline_poses = geometry.denormalise_points(
        compute_mean_pose(split.train), _make_box_transforms(truth.boxes)
    )
    model_hits, baseline_hits = (
        compute_pdj(compute_normalised_errors(poses, truth, split.skeleton), 0.2)
        for poses in (validation.poses[:, -1], baseline_poses)
    )
    if np.isnan(model_hits).all():
        return
    if (model_pdj := np.nanmean(model_hits)) <= (baseline_pdj := np.nanmean(baseline_hits)):
        logger.warning(
            f"this model is no better than the mean pose, which ignores the image: PDJ@0.2 on "
            f"the {len(truth)} validation poses is {model_pdj:.3f}, against {baseline_pdj:.3f}. "
            "Check the labels with `deeppose inspect`, then train for more steps or on more images"
        )


def compute_mean_pose(instances: People) -> Float[np.ndarray, "joints 2"]:
    """Return each joint's mean position, normalised by the initial box."""
    sample = instances.take(np.arange(0, len(instances), -(-len(instances) // MAX_SAMPLE_COUNT)))
    boxes = [
        [0, 0, *read_image_size(path)] if np.isnan(box).any() else box
        for path, box in zip(sample.files, sample.boxes, strict=True)
    ]
    points = geometry.normalise_points(sample.poses, _make_box_transforms(np.array(boxes, float)))
    return (points * sample.mask[..., None]).sum(axis=0) / sample.mask.sum(axis=0).clip(1)[:, None]


def _make_box_transforms(
    boxes: Float[np.ndarray, "instances 4"],
) -> Float[np.ndarray, "instances 1 2 3"]:
    return geometry.make_crop_transform(*geometry.compute_centre_and_size(boxes[:, None]))
