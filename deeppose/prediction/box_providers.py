"""Sources of initial boxes: the caller, a file of detections, or a detector network."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Float
from PIL import Image

from deeppose.data.dataset import WHOLE_IMAGE
from deeppose.data.images.pyramids import ImageSource, ImageWindow, InMemoryImage
from deeppose.data.readers.detections import MIN_BOX_SCORE, Detections, read_detections
from deeppose.detection.localiser import Localiser, load_localiser
from deeppose.errors import ArgumentError
from deeppose.estimate import Estimate, compute_pose_score
from deeppose.geometry import (
    MIN_PRESENCE_PROBABILITY,
    TIGHT_BOX_MARGIN,
    compute_distance,
    compute_enclosing_box,
)
from deeppose.models.model import Model
from deeppose.prediction.estimator import get_estimator
from deeppose.prediction.presets import PRESETS, Preset

# Minimum stage-1 pose scores, as fractions of that stage's validation PDJ. A single-instance
# detector trained only on people and backgrounds can mistake an animal or a machine for a person.
MIN_RELATIVE_SCORE = 0.4
MIN_FALLBACK_RELATIVE_SCORE = 0.2  # for an image that is expected to contain an instance
# Pose NMS: joints match by a Gaussian of this radius, as a fraction of the smaller box's side.
MATCH_RADIUS = 0.08
MIN_SIMILARITY = 0.5  # of a duplicate: the weighted fraction of joints that match a better pose
MAX_WARM_UP_IMAGES = 4  # the instances in so few images probably run at the warm-up's batch size, 1

BoxOption = Literal["auto", "image"] | Sequence[float] | str | Path


@dataclass(frozen=True, eq=False)
class Detection:
    """An initial box in an image."""

    image: ImageWindow
    box: Float[np.ndarray, "4"]  # x, y, w, h
    score: float = 1
    classes: Mapping[str, float] = field(default_factory=dict)  # probability by class name
    first_stage: Estimate | None = None  # stage 1's estimate from `box`, if already computed


class BoxProvider:
    """Finds any number of scored initial boxes in each image."""

    detections: Detections | None = None  # if the boxes come from a file
    detector: Localiser | None = None  # if they come from a network

    def find_boxes(self, images: Sequence[ImageWindow]) -> list[Detection]:
        """Return the boxes of all `images`. Each image's main instance precedes its others."""
        raise NotImplementedError

    def get_precomputed_boxes(self, image: ImageSource) -> Sequence[np.ndarray]:
        """Return the boxes that are known before `image` is decoded."""
        return ()

    def find_box_errors(self, image: ImageWindow) -> list[str]:
        """Return an error message for each precomputed box that lies outside `image`."""
        return [
            f"the box {','.join(f'{value:.0f}' for value in box)} lies outside {Path(image)} "
            f"({image.image_size[0]}x{image.image_size[1]}); correct `box`"
            for box in self.get_precomputed_boxes(image)
            if is_outside(box, image)
        ]


@dataclass(frozen=True, eq=False)
class FixedBoxProvider(BoxProvider):
    """Gives the boxes in `detections`, or else the same `box` for every image."""

    box: Float[np.ndarray, "4"] = field(default_factory=WHOLE_IMAGE.copy)
    detections: Detections | None = None

    def find_boxes(self, images: Sequence[ImageWindow]) -> list[Detection]:
        return [
            Detection(
                image, box, self.detections.scores[Path(image)][index] if self.detections else 1
            )
            for image in images
            for index, box in enumerate(self.get_precomputed_boxes(image))
            if not is_outside(box, image)
        ]

    def get_precomputed_boxes(self, image: ImageSource) -> Sequence[np.ndarray]:
        return self.detections.boxes.get(Path(image), ()) if self.detections else [self.box]


@dataclass(frozen=True, eq=False)
class SingleInstanceBoxProvider(BoxProvider):
    """Starts from the detector's box or else the full image, and fits it to stage 1's pose."""

    model: Model
    detector: Localiser | None

    def find_boxes(self, images: Sequence[ImageWindow]) -> list[Detection]:
        if not self.detector:
            return _fit_full_image_boxes(self.model, images)
        output, class_names = self.detector.locate(images), self.detector.about.classes
        boxes = compute_enclosing_box(output.corners, self.model.about.box_margins)
        detections = [
            Detection(image, box, score, dict(zip(class_names, probabilities, strict=False)))
            for image, box, score, probabilities in zip(
                images, boxes, output.presence.tolist(), output.classes.tolist(), strict=True
            )
            if score >= MIN_PRESENCE_PROBABILITY
        ]
        return _fit_boxes(self.model, detections, MIN_RELATIVE_SCORE)


@dataclass(frozen=True, eq=False)
class MultiInstanceBoxProvider(BoxProvider):
    """Gives the detector's boxes in which stage 1 finds a pose, without duplicates."""

    model: Model
    detector: Localiser
    preset: Preset = PRESETS["full"]

    def find_boxes(self, images: Sequence[ImageWindow]) -> list[Detection]:
        candidates = [item for group in self.find_candidates(images) for item in group]
        if not candidates:
            return []
        estimate, detections = estimate_first_stage(self.model, candidates), []
        for _, group in groupby(range(len(candidates)), lambda row: candidates[row].image):
            rows = list(group)
            indices = select_instances([candidates[i] for i in rows], estimate[rows], self.preset)
            detections += [
                self._attach_pose(candidates[rows[i]], estimate[rows[i]]) for i in indices
            ]
        return detections

    def find_candidates(self, images: Sequence[ImageWindow]) -> list[list[Detection]]:
        """Return the detector's boxes in each of `images`, with the margin of an initial box."""
        outputs = self.detector.locate_all(images, self.preset.min_box_score)
        names = self.detector.about.classes
        return [
            [
                Detection(image, box, score, dict(zip(names, probabilities, strict=False)))
                for box, score, probabilities in zip(
                    compute_enclosing_box(output.corners, (TIGHT_BOX_MARGIN,) * 4),
                    output.presence.tolist(),
                    output.classes.tolist(),
                    strict=True,
                )
            ]
            for image, output in zip(images, outputs, strict=True)
        ]

    def _attach_pose(self, candidate: Detection, estimate: Estimate) -> Detection:
        if self.model.about.trained_on_tight_boxes:
            return replace(candidate, first_stage=estimate)
        box = compute_pose_boxes(estimate, self.model)  # like the boxes that it was trained on
        return replace(candidate, box=box)


@dataclass(frozen=True, eq=False)
class FallbackBoxProvider(BoxProvider):
    """Gives the boxes of `primary`, and tries the full image where that has none."""

    model: Model
    primary: BoxProvider

    def find_boxes(self, images: Sequence[ImageWindow]) -> list[Detection]:
        detections = self.primary.find_boxes(images)
        images = [image for image in images if all(item.image is not image for item in detections)]
        return detections + _fit_full_image_boxes(self.model, images, MIN_FALLBACK_RELATIVE_SCORE)


def choose_box_provider(
    box: BoxOption,
    files: Sequence[Path],
    model: Model,
    localiser: Localiser | str | Path | None,
    min_box_score: float = MIN_BOX_SCORE,
    paths_by_id: Mapping[str, Path] | None = None,
    preset: Preset = PRESETS["full"],
) -> BoxProvider:
    """Return the provider that the options `box` and `localiser` select for the image `files`."""
    if not is_auto_box(box):
        if localiser:
            raise ArgumentError('`localiser` requires `box="auto"`; remove one of the two')
        if not is_box_file(box):
            return FixedBoxProvider(_parse_box(box))
        if not files:
            raise ArgumentError(f"the boxes in {box} are for image files; change `box`")
        path = Path(str(box))
        return FixedBoxProvider(
            detections=read_detections(path, files, model.skeleton, min_box_score, paths_by_id)
        )
    if not localiser and not is_person_model(model):
        uses_full_images = model.about.trained_on_full_images
        return FixedBoxProvider() if uses_full_images else SingleInstanceBoxProvider(model, None)
    if not isinstance(localiser, Localiser):
        localiser = load_localiser(localiser or preset.detector)
    if len(files) <= MAX_WARM_UP_IMAGES:
        _warm_up_networks(model, localiser)
    if localiser.is_multi_instance:
        return MultiInstanceBoxProvider(model, localiser, preset)
    return SingleInstanceBoxProvider(model, localiser)


def is_auto_box(box: BoxOption) -> bool:
    return isinstance(box, str) and box == "auto"


def is_box_file(box: BoxOption) -> bool:
    return isinstance(box, str | Path) and str(box).lower().endswith(".json")


def is_person_model(model: Model) -> bool:
    """Return True if the bundled detectors can find the instances that `model` was trained on."""
    is_synthetic = all(source.is_synthetic for source in model.about.trained_on)
    return model.skeleton.is_human and not is_synthetic


def is_outside(box: Float[np.ndarray, "4"], image: ImageWindow) -> bool:
    return bool((box[:2] >= image.image_size).any() or (box[:2] + box[2:] <= 0).any())


def estimate_first_stage(model: Model, detections: Sequence[Detection]) -> Estimate:
    """Return stage 1's estimate (detections, joints, ...) for one or more `detections`."""
    images = [detection.image for detection in detections]
    boxes = np.array([detection.box for detection in detections])
    return get_estimator(model).estimate_poses(images, boxes, stage_count=1).estimate[:, 0]


def compute_pose_boxes(estimate: Estimate, model: Model) -> Float[np.ndarray, "*batch 4"]:
    """Return initial boxes that enclose the present joints, or else the most probable joint."""
    threshold = np.minimum(MIN_PRESENCE_PROBABILITY, estimate.present.max(axis=-1, keepdims=True))
    return compute_enclosing_box(
        estimate.pose, model.about.box_margins, estimate.present >= threshold
    )


def select_instances(
    candidates: Sequence[Detection], estimate: Estimate, preset: Preset
) -> list[int]:
    """Return the indices of one image's `candidates` to keep, sorted by score times size.

    Those whose stage-1 `estimate` gives a low score, or duplicates another's, are dropped.
    """
    boxes = np.array([candidate.box for candidate in candidates])
    scores = compute_pose_score(estimate) * [candidate.score for candidate in candidates]
    if scores.max() < preset.min_top_score:
        return []
    rows = apply_pose_nms(estimate, boxes, scores)
    rows = [row for row in rows if scores[row] >= preset.min_instance_score]
    return sorted(rows, key=lambda row: -scores[row] * np.sqrt(boxes[row, 2:].prod()))


def apply_pose_nms(
    estimate: Estimate,
    boxes: Float[np.ndarray, "instances 4"],
    scores: Float[np.ndarray, "instances"],
) -> list[int]:
    """Return the indices of one image's poses that duplicate none with a higher score."""
    side_lengths = np.sqrt(boxes[:, 2:].prod(axis=1))
    keep_indices: list[int] = []
    for index in np.argsort(-scores, kind="stable").tolist():
        radii = MATCH_RADIUS * np.minimum(side_lengths[keep_indices], side_lengths[index])[:, None]
        distances = compute_distance(estimate.pose[keep_indices], estimate.pose[index]) / radii
        # Weighting by confidence makes a box on half a body a duplicate of the full body.
        weights = estimate.confidence[index] + 1e-6
        if not (np.exp(-(distances**2) / 2) @ weights > MIN_SIMILARITY * weights.sum()).any():
            keep_indices.append(index)
    return keep_indices


def _fit_boxes(
    model: Model, detections: Sequence[Detection], min_relative_score: float = 0
) -> list[Detection]:
    """Replace each box by one that encloses stage 1's pose. Drop it if that pose scores too low."""
    if not detections:
        return []
    estimate = estimate_first_stage(model, detections)
    boxes, scores = compute_pose_boxes(estimate, model), compute_pose_score(estimate)
    return [
        replace(detection, box=box)
        for detection, box, score in zip(detections, boxes, scores, strict=True)
        if score >= min_relative_score * np.mean(model.validation_pdj[0])
    ]


def _fit_full_image_boxes(
    model: Model, images: Sequence[ImageWindow], min_relative_score: float = 0
) -> list[Detection]:
    """Start from each full image and fit twice, since the first pose is coarse."""
    detections = _fit_boxes(model, FixedBoxProvider().find_boxes(images))
    return _fit_boxes(model, detections, min_relative_score)


@lru_cache(maxsize=1)
def _warm_up_networks(model: Model, detector: Localiser) -> None:
    """Load both compiled networks concurrently. For a few images, loading is most of the time."""
    images = [InMemoryImage("", Image.new("RGB", (1, 1)))]
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(detector.locate, images)
        get_estimator(model).estimate_poses(images, WHOLE_IMAGE[None])
        future.result()


def _parse_box(box: BoxOption) -> Float[np.ndarray, "4"]:
    if isinstance(box, str) and box == "image":
        return WHOLE_IMAGE
    try:
        values = np.array(box.split(",") if isinstance(box, str) else box, float).reshape(4)
        if np.isfinite(values).all() and values[2:].min() >= 1:
            return values
    except (TypeError, ValueError):
        pass
    raise ArgumentError(
        "`box` must be auto, image, a COCO .json file, or X,Y,W,H in pixels with W and H >= 1, "
        f"got {box}"
    )
