"""From decoded images to one record for each instance: boxes, then poses, then records."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Bool

from deeppose.data.dataset import MODEL_LABELLED
from deeppose.data.images.pyramids import ImageWindow
from deeppose.data.readers.detections import MIN_BOX_SCORE
from deeppose.data.records import Poses, Record, round_to_list
from deeppose.detection.localiser import Localiser
from deeppose.errors import ArgumentError
from deeppose.estimate import Estimate, compute_pose_score
from deeppose.models.loading import resolve_model
from deeppose.models.model import Effort, Model
from deeppose.prediction.box_providers import (
    BoxOption,
    BoxProvider,
    Detection,
    choose_box_provider,
    is_auto_box,
)
from deeppose.prediction.estimator import convert_skeleton, get_estimator
from deeppose.prediction.presets import PRESETS, Preset
from deeppose.skeleton import BUILT_IN_SKELETONS, COCO, Skeleton
from deeppose.utils.code_digest import SOURCES_DIGEST
from deeppose.utils.hashing import make_cache_key

MIN_RECORD_CONFIDENCE = 0.001  # 0 is reserved for a joint that `min_confidence` has dropped
FACE_JOINTS = COCO.joints[:5]  # overlays draw them, even if the records' skeleton omits them


@dataclass(frozen=True, eq=False)
class InstancePrediction:
    """One instance's initial box and estimated pose."""

    detection: Detection  # its box is in pixels, never NaN
    estimate: Estimate  # leading axes (stages, joints), in the model's skeleton

    @property
    def last_stage(self) -> Estimate:
        return self.estimate[-1]


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A model, a box provider and the options that together determine an image's records."""

    model: Model
    box_provider: BoxProvider
    skeleton: Skeleton  # of the records
    max_instances: int | None = None  # in one image
    include_stages: bool = False  # whether a record holds every stage's pose
    include_box_score: bool = False  # whether it has "box_score", which `top_down` needs
    preset: Preset = PRESETS["full"]

    @classmethod
    def from_options(
        cls,
        model: Model | str | Path | None,
        box: BoxOption,
        files: Sequence[Path] = (),
        *,
        max_instances: int | None = None,
        joints: str | None = None,
        effort: Effort | None = None,
        localiser: Localiser | str | Path | None = None,
        include_stages: bool = False,
        coco_format: bool = False,
        include_box_score: bool = False,
        paths_by_id: Mapping[str, Path] | None = None,
    ) -> Self:
        """Create a pipeline for the image `files` from the options of `predict`.

        `coco_format` follows COCO's protocol: its 17 joints by default, and a pose for every
        box in a file, since AP ranks by score and a threshold would only reduce recall.
        `paths_by_id` resolves the image ids in that file. `include_box_score` is for a submission,
        which likewise keeps the low-scoring instances that the detector finds.
        """
        if max_instances is not None and max_instances < 1:
            raise ArgumentError(f"`people={max_instances}` must be at least 1; omit it for all")
        effort = effort or ("full" if model or include_stages else "balanced")
        model = resolve_model(model, effort)
        preset = PRESETS[effort].keep_all_instances() if include_box_score else PRESETS[effort]
        skeleton = model.select_output_skeleton(joints, "coco" if coco_format else "lsp")
        if is_auto_box(box):  # a detector costs far more time than dropping tokens saves
            model = model.with_all_tokens
        min_box_score = -np.inf if coco_format else MIN_BOX_SCORE
        box_provider = choose_box_provider(
            box, files, model, localiser, min_box_score, paths_by_id, preset
        )
        return cls(
            model, box_provider, skeleton, max_instances, include_stages, include_box_score, preset
        )

    @property
    def cache_key(self) -> str:
        """A key of all that determines an image's records, except its pixels and fixed boxes."""
        return make_cache_key(
            SOURCES_DIGEST,
            self.model.weights.digest,
            self.model.options,
            self.box_provider.detections and self.box_provider.detections.scores,
            self.box_provider.detector and self.box_provider.detector.weights.digest,
            self.skeleton,
            self.max_instances,
            self.include_stages,
            self.include_box_score,
            self.preset,
        )

    def predict_records(self, images: Sequence[ImageWindow]) -> list[Poses]:
        """Return the records of each of `images`, the main instance first."""
        poses = {image: Poses(Path(image).as_posix(), []) for image in images}
        for instance in self.predict_instances(images):
            poses[instance.detection.image].records.append(self.make_record(instance))
        return list(poses.values())

    def predict_instances(self, images: Sequence[ImageWindow]) -> list[InstancePrediction]:
        """Find at most `max_instances` boxes in each of `images`, and estimate their poses."""
        detections, counts = [], Counter[ImageWindow]()
        for detection in self.box_provider.find_boxes(images) if images else ():
            counts[detection.image] += 1
            if counts[detection.image] <= (self.max_instances or np.inf):
                detections.append(detection)
        return self.estimate_instances(detections, self.select_refinements(detections))

    def select_refinements(
        self, detections: Sequence[Detection]
    ) -> Bool[np.ndarray, "detections"] | None:
        """Return a mask of the `detections` to refine, or None to leave that to the model."""
        # A student's confident poses are too coarse for OKS, so detected ones do not exit early.
        is_detected = self.box_provider.detector or self.box_provider.detections
        can_exit = not (is_detected and self.model.stage_configs[0].backbone.is_pruned)
        if not (first_stage := _stack_first_stages(detections)):
            return None if can_exit else np.ones(len(detections), bool)
        pose_scores = compute_pose_score(first_stage[:, 0])
        scores = pose_scores * [detection.score for detection in detections]
        exit_mask = can_exit & (pose_scores > self.model.early_exit_confidence)
        return ~exit_mask & (scores >= self.preset.min_refinement_score)

    def estimate_instances(
        self,
        detections: Sequence[Detection],
        refine_mask: Bool[np.ndarray, "detections"] | None = None,
    ) -> list[InstancePrediction]:
        """Apply the cascade to each box. Stage 1 is skipped if every detection has its estimate.

        `refine_mask` selects the detections for the later stages, in place of the model's rule.
        """
        if not detections:
            return []
        output = get_estimator(self.model).estimate_poses(
            [detection.image for detection in detections],
            np.array([detection.box for detection in detections]),
            _stack_first_stages(detections),
            refine_mask=refine_mask,
        )
        return [
            InstancePrediction(replace(detection, box=output.boxes[row]), output.estimate[row])
            for row, detection in enumerate(detections)
        ]

    def make_record(self, instance: InstancePrediction) -> Record:
        """Convert `instance` to the output skeleton and the documented keys of a record."""
        detection, skeleton = instance.detection, self.skeleton
        # The pose's confidence predicts OKS better than the box's score, so it has more weight.
        box_factor = math.copysign(abs(min(detection.score, 1)) ** 0.5, detection.score)
        stages = [
            {
                "score": round(box_factor * float(compute_pose_score(stage)), 6),
                "keypoints": _list_keypoints(stage),
                "present": round_to_list(stage.present),
            }
            for stage in convert_skeleton(
                instance.estimate, self.model.skeleton, skeleton
            ).unstack()
        ]
        record = Record(
            file_name=Path(detection.image).as_posix(),
            bbox=round_to_list(detection.box),
            **stages[-1],
            image_size=list(detection.image.image_size),
            skeleton=skeleton.name,
            source=MODEL_LABELLED,
        )
        if BUILT_IN_SKELETONS.get(skeleton.name) != skeleton:
            record["joint_names"] = list(skeleton.joints)
        if {*FACE_JOINTS} <= {*self.model.skeleton.joints} - {*skeleton.joints}:
            face_indices = self.model.skeleton.get_joint_indices(FACE_JOINTS)
            record["face"] = _list_keypoints(instance.last_stage[face_indices])
        if detection.classes:
            record["classes"] = dict(detection.classes)
        if self.include_box_score:
            record["box_score"] = detection.score
        if self.include_stages:
            record["stages"] = stages
        return record


def _stack_first_stages(detections: Sequence[Detection]) -> Estimate | None:
    """Return stage 1's estimates (detections, 1, ...), or None unless all `detections` have one."""
    estimates = [detection.first_stage for detection in detections if detection.first_stage]
    return Estimate.stack(estimates)[:, None] if 0 < len(estimates) == len(detections) else None


def _list_keypoints(estimate: Estimate) -> list[float]:
    """Return the x, y and confidence of each joint of one pose, as a flat list."""
    return round_to_list(np.c_[estimate.pose, estimate.confidence.clip(MIN_RECORD_CONFIDENCE)])
