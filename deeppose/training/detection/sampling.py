"""Training batches for detectors and localisers."""

import numpy as np
from jaxtyping import Bool, Float, Int

from deeppose.config import StageConfig
from deeppose.data.dataset import WHOLE_IMAGE
from deeppose.detection.losses import MainBoxTargets
from deeppose.geometry import (
    compute_centre_and_size,
    compute_enclosing_box,
    compute_initial_crop,
    normalise_points,
)
from deeppose.runtime.devices import Devices
from deeppose.training.augmentation import sample_crop_transforms
from deeppose.training.batch import Targets, TrainingBatch
from deeppose.training.detection.datasets import BoxAnnotations, compute_box_areas
from deeppose.training.detection.targets import ImageBoxes
from deeppose.training.sampling import BatchSampler, take_rows

# Detector
NEGATIVE_IMAGE_REPEATS = 0.3  # samples of a negative image for each sample of a positive one
# Localiser
BODY_MARGINS = np.full(4, 0.15)  # how far a body may extend beyond its joints
BACKGROUND_PROBABILITY = 0.4  # for an image that has a large enough background region
MIN_BACKGROUND_PIXELS, MAX_BACKGROUND_ASPECT_RATIO = 56, 1.8  # the first is a side length


class BoxSampler(BatchSampler[Targets]):
    """The base class of samplers whose crops may lie anywhere in the image."""

    def __init__(
        self,
        annotations: BoxAnnotations,
        repeats: Float[np.ndarray, "rows"],
        config: StageConfig,
        seed: tuple[int, int],
        devices: Devices,
    ) -> None:
        window_boxes = np.tile(WHOLE_IMAGE, (len(annotations), 1))
        super().__init__(annotations.files, window_boxes, repeats, config, seed, devices)
        self.annotations = annotations

    def _augment_crops(
        self, centre: np.ndarray, size: np.ndarray, rng: np.random.Generator
    ) -> Float[np.ndarray, "batch 1 2 3"]:
        """Return randomly mirrored, scaled and shifted transforms for crops of shape (batch, 1)."""
        mirrored = self.config.augmentation.flip & (rng.random((len(centre), 1)) < 0.5)
        return sample_crop_transforms(centre, size, mirrored, self.config.augmentation, rng)


class DetectorSampler(BoxSampler[ImageBoxes]):
    """Samples each image equally often, whatever its number of instances."""

    def __init__(
        self,
        annotations: BoxAnnotations,
        repeats: Float[np.ndarray, "rows"],
        config: StageConfig,
        seed: tuple[int, int],
        devices: Devices,
    ) -> None:
        images, has_area = annotations.image_indices, compute_box_areas(annotations.corners) > 0
        box_counts = np.bincount(images, has_area).astype(int)
        image_weights = np.where(box_counts, 1, NEGATIVE_IMAGE_REPEATS) / np.bincount(images)
        super().__init__(annotations, repeats * image_weights[images], config, seed, devices)
        # The boxes in order of their images, followed by the box without area that pads them.
        order = np.flatnonzero(has_area)[np.argsort(images[has_area], kind="stable")]
        self._boxes = ImageBoxes(
            np.concatenate([annotations.corners[order], np.zeros((1, 2, 2))], dtype=np.float32),
            np.append(annotations.class_indices[order], 0),
        )
        self._box_counts = box_counts[images]
        self._box_offsets = (box_counts.cumsum() - box_counts)[images]
        self._box_positions = np.arange(max(box_counts.max(), 1))

    def sample_examples(
        self, rows: Int[np.ndarray, " examples"], group_index: int
    ) -> TrainingBatch[ImageBoxes]:
        rng, box_counts = self.make_rng(group_index), self._box_counts[rows]
        indices = self._box_offsets[rows, None] + self._box_positions
        indices = np.where(self._box_positions < box_counts[:, None], indices, -1)
        targets = self._boxes.map(lambda array: array.take(indices, axis=0))
        regions = _sample_regions(targets.corners, box_counts, self.image_sizes[rows], rng)
        boxes = _convert_edges_to_xywh(regions)
        transforms = self._augment_crops(*compute_initial_crop(boxes, self.config.crop), rng)
        return self.build_batch(transforms, targets, rng, visible_region=regions)


def _sample_regions(
    corners: Float[np.ndarray, "rows boxes 2 2"],
    box_counts: Int[np.ndarray, "rows"],
    image_sizes: Int[np.ndarray, "rows 2"],
    rng: np.random.Generator,
) -> Float[np.ndarray, "rows 4"]:
    """Return the (left, top, right, bottom) of a region between an inner box and the full image.

    With probability 0.5 the inner box surrounds one of the first `box_counts` of `corners`, and
    otherwise it is random. With probability 0.4 the region is the full image.
    """
    count = len(corners)
    inner_sizes = image_sizes * rng.uniform(0.4, 0.7, (count, 2))
    inner_low = (image_sizes - inner_sizes) * rng.random((count, 2))
    centring_sample, instance_sample, full_image_sample, expansion = rng.random((4, count))
    instance = corners[np.arange(count), (instance_sample * box_counts).astype(int)]
    centres, sizes = (instance[:, 0] + instance[:, 1]) / 2, instance[:, 1] - instance[:, 0]
    half_sizes = np.maximum(0.6 * sizes, 0.2 * image_sizes)
    is_centred = ((box_counts > 0) & (centring_sample < 0.5))[:, None]
    low = np.where(is_centred, centres - half_sizes, inner_low).clip(0, image_sizes)
    high = np.where(is_centred, centres + half_sizes, inner_low + inner_sizes).clip(0, image_sizes)
    expansion = np.where(full_image_sample < 0.4, 1, expansion)[:, None]
    low_expansion, high_expansion = expansion ** rng.uniform(0.5, 2, (2, count, 2))
    low, high = low - low_expansion * low, high + high_expansion * (image_sizes - high)
    return np.hstack([low, np.maximum(high, low + 1)])  # at least one pixel wide and high


class LocaliserSampler(BoxSampler[MainBoxTargets]):
    """Samples crops that contain either a whole instance or only background."""

    def sample_examples(
        self, rows: Int[np.ndarray, " examples"], group_index: int
    ) -> TrainingBatch[MainBoxTargets]:
        rng = self.make_rng(group_index)
        corners = take_rows(self.annotations.corners, rows)
        image_boxes = take_rows(self.initial_boxes, rows)

        # Half the positive crops are the full image. In the others, each edge lies at a random
        # point between the body and the image's edge.
        body_edges = _compute_body_edges(corners, image_boxes[:, 2:])
        expansion = np.asfortranarray(rng.random((len(rows), 4)))
        expansion = np.maximum(expansion, rng.random((len(rows), 1)) < 0.5)
        positive_boxes = _convert_edges_to_xywh(body_edges + expansion * (image_boxes - body_edges))
        background_boxes, has_background = sample_background_boxes(
            self.annotations, rows, image_boxes, rng
        )
        is_present = ~(has_background & (rng.random(len(rows)) < BACKGROUND_PROBABILITY))
        boxes = np.where(is_present[:, None], positive_boxes, background_boxes)
        transforms = self._augment_crops(*compute_centre_and_size(boxes[:, None]), rng)

        corners = normalise_points(corners, transforms)
        log_sizes = np.log(np.abs(corners[:, 1] - corners[:, 0]).clip(0.01))
        targets = MainBoxTargets(
            corners.mean(axis=1), log_sizes, is_present, self.annotations.class_indices[rows]
        )
        return self.build_batch(transforms, targets, rng)


def sample_background_boxes(
    annotations: BoxAnnotations,
    rows: np.ndarray,
    image_boxes: Float[np.ndarray, "rows 4"],
    rng: np.random.Generator,
) -> tuple[Float[np.ndarray, "rows 4"], Bool[np.ndarray, "rows"]]:
    """Sample a box (x, y, w, h) outside all the annotated instances in the image of each of `rows`.

    Also returns a mask of the boxes that are large enough to use.
    """
    body_edges = _compute_body_edges(take_rows(annotations.image_bounds, rows), image_boxes[:, 2:])
    # The strips to the left of, above, to the right of and below the bodies: each is the full image
    # with one edge moved to the bodies' opposite edge.
    strips = np.asfortranarray(np.repeat(image_boxes[:, None], 4, axis=1))
    strips[:, [0, 1, 2, 3], [2, 3, 0, 1]] = body_edges
    strips = _convert_edges_to_xywh(strips)
    shorter_sides = np.minimum(strips[..., 2], strips[..., 3])
    widest = np.arange(len(rows)), shorter_sides.argmax(axis=1)
    strip, max_side = strips[widest], MAX_BACKGROUND_ASPECT_RATIO * shorter_sides[widest]
    strip, samples = map(np.asfortranarray, (strip, rng.random((len(rows), 2, 2))))
    size_samples, position_samples = samples.swapaxes(0, 1)
    sizes = np.minimum(strip[:, 2:], max_side[:, None]) * (0.8 + 0.2 * size_samples)
    corners = strip[:, :2] + (strip[:, 2:] - sizes) * position_samples
    return np.hstack([corners, np.maximum(sizes, 1)]), sizes.min(axis=1) >= MIN_BACKGROUND_PIXELS


def _compute_body_edges(
    points: Float[np.ndarray, "rows points 2"], image_sizes: Float[np.ndarray, "rows 2"]
) -> Float[np.ndarray, "rows 4"]:
    """Return the (left, top, right, bottom) of `points` plus BODY_MARGINS, clipped to the image."""
    low, size = np.hsplit(np.asfortranarray(compute_enclosing_box(points, BODY_MARGINS)), 2)
    return np.hstack([low.clip(0, image_sizes), (low + size).clip(0, image_sizes)])


def _convert_edges_to_xywh(edges: Float[np.ndarray, "*rows 4"]) -> Float[np.ndarray, "*rows 4"]:
    low, high = edges[..., :2], edges[..., 2:]
    return np.concatenate([low, np.maximum(high - low, 1)], axis=-1)
