"""The pose task: the targets, the sampler and the loss function of a cascade's stages."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from deeppose import geometry
from deeppose.config import StageConfig
from deeppose.data.splits import Split
from deeppose.estimate import Estimate
from deeppose.networks.losses import feature_distillation_loss, presence_loss
from deeppose.networks.network import PoseNetwork
from deeppose.runtime.devices import Devices
from deeppose.training import augmentation
from deeppose.training.batch import TrainingBatch, check_loss_shape
from deeppose.training.displacements import DisplacementModel
from deeppose.training.sampling import (
    ERASING_STREAM,
    NOISE_STREAM,
    SINGLE_DEVICE,
    BatchSampler,
    take_rows,
)
from deeppose.utils.array_struct import ArrayStruct
from deeppose.utils.pytrees import register_pytree

NOISE_TABLE_SIZE = 2**16  # fixed displacements; instances share them if they need more in total


@register_pytree
@dataclass(frozen=True, eq=False)
class PoseTargets(ArrayStruct):
    """The joints that a step regresses for each instance, and their labels."""

    joint_indices: Int[Any, "batch joints"]
    positions: Float[Any, "batch joints 2"]  # normalised by each joint's crop transform
    mask: Bool[Any, "batch joints"]  # labelled and visible
    absent_mask: Bool[Any, "batch joints"]  # known to be outside the image
    tight_box_size: Float[Any, "batch 2"] | None = None  # relative to the crop; only in stage 1


class PoseSampler(BatchSampler[PoseTargets]):
    """Samples crops of `split.train` with their normalised labels.

    Stage 1 has `previous=None`. A later stage crops around the previous stage's estimates: either
    simulated by a `DisplacementModel`, or an `Estimate` with a row for each training instance.
    """

    def __init__(
        self,
        split: Split,
        config: StageConfig,
        seed: tuple[int, int],
        previous: DisplacementModel | Estimate | None = None,
        devices: Devices = SINGLE_DEVICE,
    ) -> None:
        super().__init__(split.train.files, split.train.boxes, split.repeats, config, seed, devices)
        self.split, self.previous = split, previous

    def sample_examples(
        self, rows: Int[np.ndarray, " examples"], group_index: int
    ) -> TrainingBatch[PoseTargets]:
        """Sample the training set of eq. 3 or eq. 8: crops N(x), and labels N(y) in those crops."""
        skeleton, refinement = self.split.skeleton, self.config.refinement
        config = self.config.augmentation
        rng, erasing_rng = self.make_rng(group_index), self.make_rng(group_index, ERASING_STREAM)
        train = self.split.train
        instances = augmentation.LabelledPoses(
            take_rows(self._poses, rows), take_rows(train.mask, rows)
        )
        boxes = take_rows(self.initial_boxes, rows)

        removed_mask, visible_region, occluders = np.zeros_like(instances.mask), None, None
        if config.crops_body:
            body_crops = augmentation.sample_half_body_crops(instances, boxes, config, erasing_rng)
            boxes, visible_region = body_crops.boxes, body_crops.visible_region
            removed_mask = body_crops.removed_mask
        if probability := config.occlusion_probability:
            occluders = augmentation.sample_occluders(boxes, probability, erasing_rng)
        labelled_mask = instances.mask & ~removed_mask

        # In a mirrored sample, each joint takes the label and the crop of its flip partner.
        # Without flip pairs, mirroring could assign a label to the wrong joint.
        mirrored = (config.flip and bool(skeleton.flip_pairs)) & (rng.random((len(rows), 1)) < 0.5)
        joint_indices = np.broadcast_to(np.arange(len(skeleton)), labelled_mask.shape)
        flip_table = np.c_[np.arange(len(skeleton)), skeleton.flip_indices] * len(rows)
        label_indices = flip_table.take(mirrored[:, 0], axis=1) + np.arange(len(rows))  # flat
        tight_box_size = None
        if self.previous is None:
            centre, size = geometry.compute_initial_crop(boxes, self.config.crop)
            tight_box_size = geometry.compute_relative_tight_box_size(boxes, self.config.crop)
        else:
            if refinement.has_independent_crops:  # train on a few joints, labelled ones first
                priority = rng.random(joint_indices.shape)
                priority += _take_joints(labelled_mask, label_indices)
                joint_indices = np.argsort(-priority, axis=1)[:, : refinement.joints_per_instance]
                label_indices = np.take_along_axis(label_indices, joint_indices.T, axis=0)
            poses, present_mask = self._sample_previous_poses(rows, instances, rng)
            centre, size = geometry.compute_stage_crops(
                poses, boxes, skeleton, self.config, present_mask & ~removed_mask
            )
            centre, size = _take_joints(centre, label_indices), _take_joints(size, label_indices)

        crop_transforms = augmentation.sample_crop_transforms(centre, size, mirrored, config, rng)
        absent = self.split.absent
        absent_mask = removed_mask if absent is None else removed_mask | take_rows(absent, rows)
        targets = PoseTargets(
            joint_indices=joint_indices,
            positions=geometry.normalise_points(
                _take_joints(instances.poses, label_indices), crop_transforms
            ),
            mask=_take_joints(labelled_mask, label_indices),
            absent_mask=_take_joints(absent_mask, label_indices),
            tight_box_size=tight_box_size,
        )
        return self.build_batch(crop_transforms, targets, rng, visible_region, occluders)

    @functools.cached_property
    def _poses(self) -> Float[np.ndarray, "rows joints 2"]:
        return np.ascontiguousarray(self.split.train.poses, np.float32)

    @functools.cached_property
    def _diameters(self) -> Float[np.ndarray, " rows"]:
        poses, mask = np.asfortranarray(self._poses), np.asfortranarray(self.split.train.mask)
        return geometry.compute_torso_diameter(poses, self.initial_boxes, self.split.skeleton, mask)

    @functools.cached_property
    def _noise_table(self) -> Float[np.ndarray, "samples joints 2"]:
        shape = NOISE_TABLE_SIZE, len(self.split.skeleton), 2
        return np.random.default_rng([*self.seed, NOISE_STREAM]).standard_normal(shape, np.float32)

    def _sample_previous_poses(
        self,
        rows: Int[np.ndarray, " batch"],
        instances: augmentation.LabelledPoses,
        rng: np.random.Generator,
    ) -> tuple[Float[np.ndarray, "batch joints 2"], Bool[np.ndarray, "batch joints"]]:
        """Return the poses to refine, and the mask of the joints that count as present."""
        if isinstance(self.previous, Estimate):
            estimate = self.previous[rows]
            present_mask = estimate.present >= geometry.MIN_PRESENCE_PROBABILITY
            return np.asfortranarray(estimate.pose), np.asfortranarray(present_mask)
        assert self.previous
        if sample_count := self.config.displacement.sample_count:  # a fixed set for each instance
            noise_indices = rows * sample_count + rng.integers(sample_count, size=len(rows))
            noise = self._noise_table.take(noise_indices % NOISE_TABLE_SIZE, axis=0)
        else:
            noise = rng.standard_normal(instances.poses.shape, np.float32)
        present_mask = np.ones_like(instances.mask)
        if self.config.head.predicts_presence and self.split.absent is not None:
            present_mask = ~take_rows(self.split.absent, rows)
        poses = self.previous.simulate_estimates(instances, self._diameters[rows], noise)
        return poses, present_mask


def _take_joints(array: np.ndarray, indices: Int[np.ndarray, "selected examples"]) -> np.ndarray:
    """Return (examples, selected, ...) from `array` (examples, joints, ...), in Fortran order.

    Each of `indices` is `joint_index * example_count + example_index`.
    """
    return array.T.reshape(*array.shape[2:], -1).take(indices, axis=-1, mode="wrap").T


def compute_pose_losses(
    network: PoseNetwork,
    features: jax.Array,
    batch: TrainingBatch[PoseTargets],
    key: jax.Array | None,
) -> Float[jax.Array, "batch joints"]:
    """Return each joint's loss, which is 0 if the joint is neither labelled nor known absent."""
    config, targets = network.config, batch.targets
    tokens = network.extract_tokens(features, batch.crop_transforms, key)
    output = network.apply_head(
        tokens, batch.crop_transforms, targets.joint_indices, key, targets.tight_box_size
    )
    losses = network.compute_loss(output, targets.positions, targets.joint_indices)
    check_loss_shape(losses, targets.mask, config.loss.name)
    if batch.teacher_features is not None:
        distillation_losses = feature_distillation_loss(tokens, batch.teacher_features)
        losses += config.loss.distillation_weight * distillation_losses[:, None]
    losses = jax.numpy.where(targets.mask, losses, 0)
    if config.head.predicts_presence:
        losses += presence_loss(output, targets.mask, targets.absent_mask)
    return losses
