"""The one path from images and initial boxes to poses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from deeppose.cascade import Cascade, apply_stages
from deeppose.data.images.pyramids import ImageSource
from deeppose.estimate import Estimate, compute_pose_score
from deeppose.joint_names import reorder_joints
from deeppose.models.model import Model
from deeppose.networks.network import PoseNetwork
from deeppose.runtime.batching import CPU_BATCH_SIZE, SMALL_NETWORK_BATCH_SIZE, run_batched
from deeppose.runtime.compilation import CompiledModule
from deeppose.runtime.devices import Devices
from deeppose.skeleton import Skeleton
from deeppose.utils.array_struct import ArrayStruct


@dataclass(frozen=True, eq=False)
class EstimatorOutput(ArrayStruct):
    """Every stage's estimate of each instance, and the boxes that stage 1 started from."""

    estimate: Estimate  # leading axes (instances, stages, joints)
    boxes: Float[np.ndarray, "instances 4"]  # x, y, w, h in pixels


@dataclass(frozen=True, eq=False)
class PoseEstimator:
    """Applies a cascade to images, in batches. Create one with `from_model` or `from_networks`."""

    stage_count: int
    get_cascade: Callable[[], Cascade]  # slow for a model file, whose compiled stages may be cached
    compile_stage: Callable[[int], Callable[..., Estimate]]  # by 0-based stage index; memoised
    model: Model | None = None  # None for networks in training
    early_exit_confidence: float = 1  # a stage-1 pose score above this skips the later stages
    devices: Devices | None = None

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Create an estimator that follows `model.options`."""

        # All stages are compiled together: once one has built the module, the others could no
        # longer use the disk cache.
        @cache
        def compile_stages() -> list[Callable[..., Estimate]]:
            return [
                model.compile_submodule(
                    partial(lambda index: model.cascade.make_stages()[index], stage_index),
                    stage_index,
                    model.options.flip_average,
                    model.options.drop_tokens,
                )
                for stage_index in range(model.stage_count)
            ]

        return cls(
            model.stage_count,
            lambda: model.cascade,
            lambda stage_index: compile_stages()[stage_index],
            model,
            model.early_exit_confidence,
        )

    @classmethod
    def from_networks(
        cls,
        skeleton: Skeleton,
        networks: Sequence[PoseNetwork],
        flip_average: bool = False,
        devices: Devices | None = None,
    ) -> Self:
        """Create an estimator with one stage for each of `networks`.

        If `devices` span several processes, each must make the same calls, and gets all results.
        """
        cascade = Cascade(skeleton, networks, flip_average)
        compile_stage = cache(lambda index: CompiledModule(cascade.make_stages()[index]))
        return cls(len(networks), lambda: cascade, compile_stage, devices=devices)

    def estimate_poses(
        self,
        images: Sequence[ImageSource],
        boxes: Float[np.ndarray, "instances 4"],
        previous: Estimate | None = None,
        stage_count: int | None = None,
        refine_mask: Bool[np.ndarray, "instances"] | None = None,
    ) -> EstimatorOutput:
        """Estimate one pose for each pair of an image and an initial box.

        Args:
            images: One image for each instance.
            boxes: The initial boxes as x, y, w, h. NaN stands for the full image.
            previous: The estimates (instances, stages, ...) of leading stages that have already
                been applied to `boxes`. They are not applied again, and are part of the result.
            stage_count: Stop after this many stages. By default, all are applied.
            refine_mask: The instances to apply the later stages to; the others repeat their last
                estimate. By default, those whose stage-1 score is at most `early_exit_confidence`.

        Returns:
            The estimates. Where a stage predicts no confidence, a model gives each joint's
            validation PDJ, and networks in training give NaN.
        """
        stage_count = stage_count or self.stage_count
        if stage_count > 1 and (self.early_exit_confidence < 1 or refine_mask is not None):
            output = self._run_with_early_exit(images, boxes, previous, stage_count, refine_mask)
        else:
            output = self._run_stages(images, boxes, previous, stage_count)
        if self.model:
            return output.replace(estimate=self.model.fill_missing_confidence(output.estimate))
        return output

    def _run_stages(
        self,
        images: Sequence[ImageSource],
        boxes: Float[np.ndarray, "instances 4"],
        previous: Estimate | None,
        stage_count: int,
    ) -> EstimatorOutput:
        completed = split_stages(previous) if previous else []
        # `apply_stages` never calls a completed stage, so a placeholder saves compiling it.
        stages = [
            self.compile_stage(index) if index >= len(completed) else lambda *_: completed[-1]
            for index in range(stage_count)
        ]
        if len(completed) == stage_count and not np.isnan(boxes).any():  # no pixels are needed
            return EstimatorOutput(Estimate.stack(completed, axis=1), boxes.astype(np.float32))
        configs = self.model.stage_configs[len(completed) : stage_count] if self.model else ()
        is_pruned = configs and all(config.backbone.is_pruned for config in configs)
        result = run_batched(
            partial(apply_stages, stages),
            images,
            boxes,
            *completed,
            devices=self.devices,
            cpu_batch_size=SMALL_NETWORK_BATCH_SIZE if is_pruned else CPU_BATCH_SIZE,
        )
        return EstimatorOutput(result.outputs, result.boxes)

    def _run_with_early_exit(
        self,
        images: Sequence[ImageSource],
        boxes: Float[np.ndarray, "instances 4"],
        previous: Estimate | None,
        stage_count: int,
        refine_mask: Bool[np.ndarray, "instances"] | None,
    ) -> EstimatorOutput:
        """Refine only the instances in `refine_mask`, or else those with a low stage-1 score."""
        if previous is None:
            first_output = self._run_stages(images, boxes, None, 1)
            previous, boxes = first_output.estimate, first_output.boxes
        estimate = previous[:, np.arange(stage_count).clip(max=previous.pose.shape[1] - 1)]
        if refine_mask is None:
            refine_mask = compute_pose_score(previous[:, 0]) <= self.early_exit_confidence
        if rows := np.flatnonzero(refine_mask).tolist():
            refined = self._run_stages(
                [images[row] for row in rows], boxes[rows], previous[rows], stage_count
            )
            assign_rows(estimate, rows, refined.estimate)
        return EstimatorOutput(estimate, boxes.astype(np.float32))


def get_estimator(model: Model) -> PoseEstimator:
    """Return the estimator of `model`, which keeps its compiled stages between calls."""
    return model.get_snapshot().memoise(PoseEstimator.from_model)


def convert_skeleton(estimate: Estimate, source: Skeleton, target: Skeleton) -> Estimate:
    """Reorder joints by name from `source` to `target`, with NaN for those that `source` lacks."""
    if source.joints == target.joints:
        return estimate
    axis = estimate.present.ndim - 1
    return estimate.map(lambda x: reorder_joints(x, source.joints, target.joints, axis=axis))


def split_stages(estimate: Estimate) -> list[Estimate]:
    """Split an estimate (instances, stages, ...) into one (instances, ...) for each stage."""
    return [estimate[:, stage_index] for stage_index in range(estimate.pose.shape[1])]


def assign_rows(target: Estimate, rows: Sequence[int] | np.ndarray, values: Estimate) -> None:
    """Set `target[rows] = values` in place, for every field."""
    for name, array in target.get_fields().items():
        array[rows] = getattr(values, name)
