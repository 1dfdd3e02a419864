"""Distillation from a `teacher`: pseudo-labels from its cascade, and its first stage's features."""

import logging
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Float

from deeppose.data.images.pyramids import ImagePyramids
from deeppose.data.splits import Split
from deeppose.errors import ConfigError
from deeppose.microbatching import choose_microbatch_size, map_microbatches
from deeppose.models.model import Model
from deeppose.networks.network import Network
from deeppose.prediction.estimator import convert_skeleton, get_estimator
from deeppose.runtime.compilation import CompiledModule
from deeppose.runtime.devices import Devices
from deeppose.training.batch import TrainingBatch, crop_training_images

logger = logging.getLogger(__name__)

MIN_PSEUDO_LABEL_CONFIDENCE = 0.5


def add_pseudo_labels(split: Split, teacher: Model) -> Split:
    """Return `split` with the teacher's confident predictions for unlabelled training joints."""
    train, unlabelled_mask = split.train, ~split.train.mask
    if split.absent is not None:
        unlabelled_mask &= ~split.absent
    if not len(rows := np.flatnonzero(unlabelled_mask.any(axis=1))):
        return split
    output = get_estimator(teacher).estimate_poses(train.take(rows).files, train.boxes[rows])
    estimate = convert_skeleton(output.estimate[:, -1], teacher.skeleton, split.skeleton)
    poses, added_mask = train.poses.copy(), np.zeros_like(unlabelled_mask)
    added_mask[rows] = unlabelled_mask[rows] & (estimate.confidence >= MIN_PSEUDO_LABEL_CONFIDENCE)
    poses[added_mask] = estimate.pose[added_mask[rows]]
    logger.info(
        f"the teacher labelled {added_mask.sum()} of the {unlabelled_mask.sum()} unlabelled joints"
    )
    return replace(split, train=replace(train, poses=poses, mask=train.mask | added_mask))


def check_feature_widths(teacher: Network, student: Network, teacher_name: str) -> None:
    """Raise `ConfigError` unless the two backbones' tokens have the same width."""
    if teacher.backbone.width != student.backbone.width:
        raise ConfigError(
            f"teacher={teacher_name} has {teacher.backbone.width} features per token, but this "
            f"recipe has {student.backbone.width}; use its backbone and taps, or set imitation=0"
        )


class TeacherFeatureExtractor:
    """Adds to a batch the teacher's tokens for the same augmented crops."""

    def __init__(self, teacher: Network, student_grid: tuple[int, int], devices: Devices) -> None:
        module = _ResampledBackbone(teacher, student_grid)
        self._compiled = CompiledModule(module, Devices(devices.local_count))

    def __call__(self, images: ImagePyramids, batch: TrainingBatch[Any]) -> TrainingBatch[Any]:
        return batch.replace(teacher_features=self._compiled.call_on_device(images, batch))


class _ResampledBackbone(nnx.Module):
    """Computes a network's tokens, and resamples them to another `grid` (columns, rows)."""

    def __init__(self, network: Network, grid: tuple[int, int]) -> None:
        self.network, self.grid = network, grid

    def __call__(self, images: ImagePyramids, batch: TrainingBatch[Any]) -> jax.Array:
        microbatch_size = choose_microbatch_size(len(batch.crop_transforms), 1)
        return map_microbatches(self._compute_tokens, microbatch_size, images, batch)

    def _compute_tokens(
        self, images: ImagePyramids, batch: TrainingBatch[Any]
    ) -> Float[jax.Array, "batch tokens width"]:
        network, count = self.network, len(batch.crop_transforms)
        crops = crop_training_images(images, batch, network.config.crop.input_size)
        features = network.apply_frozen_layers(crops, batch.crop_transforms)
        tokens = network.extract_tokens(features, batch.crop_transforms)
        feature_map = tokens.reshape(count, *network.backbone.grid[::-1], -1)
        shape = count, *self.grid[::-1], tokens.shape[-1]
        resized = jax.image.resize(feature_map, shape, "linear", antialias=False, precision=None)
        return resized.reshape(count, -1, tokens.shape[-1])
