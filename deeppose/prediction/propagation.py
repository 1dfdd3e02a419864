"""Estimating each track's pose in the next frame, with the help of its previous poses.

Stage 1 runs on every frame. If the model may skip its later stages, as at `effort="balanced"`, they
run only on a track's key frames. In between, each joint is measured twice: by optical flow from the
previous frame, which is precise but drifts, and by stage 1 plus the key frame's correction to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Float

from deeppose.config import CropConfig
from deeppose.data.images.pyramids import (
    LEVEL_COUNT,
    MAX_PYRAMID_PIXELS,
    ImageWindow,
    count_pyramid_pixels,
)
from deeppose.estimate import Estimate, compute_pose_score
from deeppose.geometry import compute_distance, compute_initial_crop
from deeppose.prediction.box_providers import Detection, estimate_first_stage
from deeppose.prediction.patch_matching import match_patches, sample_patches
from deeppose.prediction.pipeline import InstancePrediction, Pipeline
from deeppose.prediction.sides import match_sides
from deeppose.skeleton import Skeleton

KEY_FRAME_INTERVAL_SECONDS = 0.19  # every sixth frame at 30 frames a second
MIN_POSE_SCORE = 0.5  # after a pose with a lower score, the next frame is a key frame
NETWORK_WEIGHT = 0.4  # against optical flow, where the two agree
# As fractions of the box's longer side.
OUTLIER_DISTANCE = 0.05  # from the optical flow's position, at which that weight is halved
PATCH_SPACING = 1 / 150  # between the samples of a joint's patch
MAX_AGREEMENT_DISTANCE = 0.03  # the median joint distance at which two frames' poses agree
WINDOW_MARGIN = 2  # pixels around stage 1's crop, which its resampling filter may read

Joints = Float[np.ndarray, "joints 4"]  # x, y, confidence and presence


@dataclass
class PoseHistory:
    """A track's previous estimates, as lists. A pose has x, y, confidence and presence per row."""

    last_pose: list[list[float]] = field(default_factory=list)  # while the track was visible
    key_time: float | None = None  # in seconds; None makes the next frame a key frame
    correction: list[list[float]] = field(default_factory=list)  # from stage 1 to the last stage
    # Of the previous frame.
    first_stage: list[list[float]] = field(default_factory=list)  # with the key frame's sides
    patches: list[list[list[float]]] = field(default_factory=list)
    patch_centres: list[list[float]] = field(default_factory=list)
    patch_spacing: float = 1

    def record_pose(self, estimate: Estimate) -> None:
        self.last_pose = _pack_joints(estimate).tolist()

    def record_patches(self, estimate: Estimate, detection: Detection) -> None:
        self.patch_spacing = PATCH_SPACING * float(detection.box[2:].max())
        patches = sample_patches(detection.image, estimate.pose, self.patch_spacing)
        self.patches, self.patch_centres = patches.round().tolist(), estimate.pose.tolist()

    def is_key_frame(self, time: float) -> bool:
        if self.key_time is None or time - self.key_time >= KEY_FRAME_INTERVAL_SECONDS:
            return True
        joints = np.array(self.last_pose)
        score = compute_pose_score(Estimate(joints[:, :2], joints[:, 2], joints[:, 3]))
        return bool(score < MIN_POSE_SCORE)

    def record_key_frame(
        self, first_stage: Estimate, last_stage: Estimate, time: float, skeleton: Skeleton
    ) -> None:
        refined = _pack_joints(last_stage)
        joints = match_sides(_pack_joints(first_stage), refined, skeleton)
        self.key_time = time
        self.first_stage, self.correction = joints.tolist(), (refined - joints).tolist()

    def correct_estimate(
        self, first_stage: Estimate, detection: Detection, skeleton: Skeleton
    ) -> Estimate:
        """Combine this frame's `first_stage`, the key frame's correction and the optical flow."""
        previous = np.array(self.first_stage)
        joints = match_sides(_pack_joints(first_stage), previous, skeleton)
        corrected, self.first_stage = joints + self.correction, joints.tolist()
        expected = self.patch_centres + np.median(joints[:, :2] - previous[:, :2], axis=0)
        matched, is_match = match_patches(
            np.array(self.patches, np.float32), detection.image, expected, self.patch_spacing
        )
        expected[is_match] = matched[is_match]
        # If stage 1 had misplaced a joint and now finds it, the correction would misplace it.
        candidates = np.stack([corrected[:, :2], joints[:, :2]])
        distances = compute_distance(candidates, expected) / detection.box[2:].max()
        measured = candidates[distances.argmin(axis=0), np.arange(len(joints))]
        weights = NETWORK_WEIGHT / (1 + (distances.min(axis=0) / OUTLIER_DISTANCE) ** 2)
        pose = expected + np.where(is_match, weights, 1)[:, None] * (measured - expected)
        present = corrected[:, 3].clip(0, 1)
        return Estimate(pose, corrected[:, 2].clip(0, present), present)


def propagate_poses(
    pipeline: Pipeline,
    detections: Sequence[Detection],
    histories: Sequence[PoseHistory],
    offsets: Sequence[Float[np.ndarray, "2"]],
    time: float,
) -> list[InstancePrediction]:
    """Estimate each track's pose at `time`, and update the key frames in `histories`.

    `detections` are the tracks' predicted boxes, and `offsets` their predicted displacements.
    """
    if not detections:
        return []
    model, skeleton = pipeline.model, pipeline.model.skeleton
    crop_config = model.stage_configs[0].crop
    cropped = [replace(item, image=_crop_window(item, crop_config)) for item in detections]
    first_stages = estimate_first_stage(model, cropped).unstack()
    if model.stage_count == 1:
        return list(map(InstancePrediction, detections, (item[None] for item in first_stages)))
    key_detections = {
        row: replace(
            detection,
            first_stage=_merge_previous_pose(
                first_stages[row], histories[row], offsets[row], detection.box, skeleton
            ),
        )
        for row, detection in enumerate(detections)
        if not model.options.early_exit or histories[row].is_key_frame(time)
    }
    refine_mask = np.ones(len(key_detections), bool)
    refined = pipeline.estimate_instances([*key_detections.values()], refine_mask)
    instances = dict(zip(key_detections, refined, strict=True))
    for row, (estimate, history) in enumerate(zip(first_stages, histories, strict=True)):
        if row in instances:
            history.record_key_frame(estimate, instances[row].last_stage, time, skeleton)
        else:
            corrected = history.correct_estimate(estimate, cropped[row], skeleton)
            estimates = Estimate.stack([estimate, *[corrected] * (model.stage_count - 1)])
            instances[row] = InstancePrediction(detections[row], estimates)
        if model.options.early_exit:
            history.record_patches(instances[row].last_stage, cropped[row])
    return [instances[row] for row in range(len(detections))]


def _merge_previous_pose(
    estimate: Estimate,
    history: PoseHistory,
    offset: Float[np.ndarray, "2"],
    box: Float[np.ndarray, "4"],
    skeleton: Skeleton,
) -> Estimate:
    """Take each joint from stage 1's `estimate` or the previous pose, by higher confidence.

    Starting stage 2 there reduces jitter. It applies only if the two poses agree up to a swap of
    sides; otherwise a pose that has drifted off its instance would persist. The sides are those of
    `estimate`, so that each frame is evidence for `correct_sides`.
    """
    previous = np.add(history.last_pose, [*offset, 0, 0])
    previous = match_sides(previous, _pack_joints(estimate), skeleton)
    distances = compute_distance(estimate.pose, previous[:, :2])
    is_consistent = np.median(distances) < MAX_AGREEMENT_DISTANCE * box[2:].max()
    previous_mask = is_consistent & (estimate.confidence < previous[:, 2])
    return estimate.replace(pose=np.where(previous_mask[:, None], previous[:, :2], estimate.pose))


def _crop_window(detection: Detection, crop_config: CropConfig) -> ImageWindow:
    """Return only the pixels that stage 1 reads, at the pyramid level that it reads.

    `detection.image` is a full frame at scale 1. The default window, which serves every stage, can
    take as long to prepare as a small network takes to run.
    """
    image = detection.image
    centre, size = (x[0, 0] for x in compute_initial_crop(detection.box[None], crop_config))
    scale = 2 ** int(np.log2((size / crop_config.input_size).max()).clip(0, LEVEL_COUNT - 1))
    limit = -(-np.array(image.image_size) // scale)
    low = np.clip((centre - size / 2) // scale - WINDOW_MARGIN, 0, limit - 1).astype(int)
    high = np.clip((centre + size / 2) // scale + WINDOW_MARGIN + 1, low + 1, limit).astype(int)
    if count_pyramid_pixels(*(high - low)) > MAX_PYRAMID_PIXELS:
        return image
    edges = np.r_[low * scale, np.minimum(high * scale, image.image_size)]
    return replace(
        image,
        box_key=detection.box.astype(float).tobytes(),
        pixels=image.pixels.reduce(scale, tuple(edges.tolist())),
        origin=low * scale,
        scale=scale,
    )


def _pack_joints(estimate: Estimate) -> Joints:
    return np.c_[estimate.pose, estimate.confidence, estimate.present].astype(float)
