"""Near-duplicate images: a resized, recompressed, cropped or mirrored copy, or the next shot.

Thumbnails of each full image and of each instance's region propose a few candidate pairs. The
candidates are then aligned and compared at a higher resolution.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from PIL import Image, ImageOps

from deeppose.data.dataset import People
from deeppose.data.images.files import ImageSize, read_downscaled_image
from deeppose.geometry import compute_enclosing_box, convert_xywh_to_corners
from deeppose.utils.array_struct import ArrayStruct
from deeppose.utils.prefetch import prefetch_map

THUMBNAIL_SIZE = 8  # side length in pixels
CANDIDATE_COUNT, MIN_THUMBNAIL_CORRELATION = 2, 0.7  # for each thumbnail
# Correlations after alignment. In LSP, pairs between the two are consecutive shots of one person.
MIN_SIMILARITY, SAME_IMAGE_SIMILARITY = 0.6, 0.9
DECODE_SIZE = 256  # pixels: a larger image is downscaled towards this while it is decoded
MIN_REGION_FRACTION = 0.1  # of the image's width and height, so that a single joint has context
CHUNK_SIZE = 256  # thumbnails that are compared with all reference thumbnails at once
FULL_REGION, INSTANCE_REGION = 0, 1  # indices of the "regions" axis

Corners = Float[np.ndarray, "2 2"]  # top-left and bottom-right, as fractions of the image size

PATCH_SIZE = 48  # side length in pixels of the square that is compared
PATCH_MARGIN = 8  # pixels around that square, within which it can be moved
BLUR_SIGMAS = (3, 1.5, 0.7)  # in pixels, from coarse to fine
STEPS_PER_SIGMA = 3  # Gauss-Newton iterations
BAND_PASS_RATIO = 3  # between the two sigmas of the difference of Gaussians
MIN_OVERLAP = 0.6  # fraction of the square that must be valid in both patches
EARLY_EXIT_SIMILARITY = 0.4  # below this, the finer sigmas are skipped

Patch = Float[np.ndarray, "height width"]


class NearDuplicate(NamedTuple):
    path: Path
    original_path: Path
    similarity: float  # from MIN_SIMILARITY to 1
    is_mirrored: bool


@dataclass(frozen=True, eq=False)
class _Regions(ArrayStruct):
    """Two regions for each instance: its full image, and the box around its joints."""

    paths: Shaped[np.ndarray, "instances"]
    corners: Float[np.ndarray, "instances regions 2 2"]
    thumbnails: Float[np.ndarray, "instances regions size size 3"]  # zero mean and unit norm


def find_near_duplicates(instances: People, reference_instances: People) -> list[NearDuplicate]:
    """Return the images of `instances` that duplicate a reference image, most similar first."""
    if not (instances.mask.any() and reference_instances.mask.any()):
        return []
    queries, references = _extract_regions(instances), _extract_regions(reference_instances)
    read_cached = lru_cache(maxsize=64)(lambda path: _read_small_image(path)[0])
    duplicates: dict[Path, NearDuplicate] = {}
    for index, reference_index, region, is_mirrored in sorted(_propose_pairs(queries, references)):
        query = queries[index]
        path, original_path = queries.paths[index], references.paths[reference_index]
        # Map the query instance's corners through the matching region into the reference image.
        low, high = query.corners[region]
        relative_corners = (query.corners[INSTANCE_REGION] - low) / (high - low)
        if is_mirrored:
            relative_corners[:, 0] = 1 - relative_corners[::-1, 0]
        low, high = references.corners[reference_index, region]
        similarity = _compute_aligned_similarity(
            _crop_patch(read_cached(path), query.corners[INSTANCE_REGION]),
            _crop_patch(
                read_cached(original_path), low + relative_corners * (high - low), is_mirrored
            ),
        )
        if similarity >= (duplicates[path].similarity if path in duplicates else MIN_SIMILARITY):
            duplicates[path] = NearDuplicate(path, original_path, similarity, is_mirrored)
    return sorted(duplicates.values(), key=lambda duplicate: -duplicate.similarity)


def _read_small_image(path: Path) -> tuple[Image.Image, ImageSize]:
    return read_downscaled_image(
        path, lambda size: 1 << max((max(size) // DECODE_SIZE).bit_length() - 1, 0)
    )


def _extract_regions(instances: People) -> _Regions:
    """Return the regions of the labelled `instances`, grouped by image."""
    instances = instances.select_labelled()
    box_corners = convert_xywh_to_corners(
        compute_enclosing_box(instances.poses, np.full(4, 0.1), instances.mask)
    )

    def extract_image_regions(path: Path) -> _Regions:
        image, size = _read_small_image(path)
        low, high = box_corners[instances.indices_by_file[path]].swapaxes(0, 1) / size
        centre = ((low + high) / 2).clip(0, 1)
        radius = np.maximum(high - low, MIN_REGION_FRACTION) / 2
        instance_corners = np.stack([centre - radius, centre + radius], axis=1).clip(0, 1)
        corners = np.array([[[(0, 0), (1, 1)], region] for region in instance_corners])
        thumbnails = [[_make_thumbnail(image, region) for region in pair] for pair in corners]
        return _Regions(np.array([path] * len(corners)), corners, np.array(thumbnails))

    return _Regions.concatenate(prefetch_map(extract_image_regions, instances.indices_by_file))


def _make_thumbnail(image: Image.Image, corners: Corners) -> Float[np.ndarray, "size size 3"]:
    box = tuple((corners * image.size).ravel().tolist())
    thumbnail = image.resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR, box, reducing_gap=3)
    pixels = np.asarray(thumbnail, np.float32)
    pixels -= pixels.mean(axis=(0, 1))
    return pixels / max(float(np.linalg.norm(pixels)), 1)


def _propose_pairs(queries: _Regions, references: _Regions) -> Iterator[tuple[int, int, int, bool]]:
    """Yield (query index, reference index, region index, is mirrored) for similar thumbnails."""
    reference_count = len(references.paths)
    for region in (FULL_REGION, INSTANCE_REGION):
        reference_vectors = references.thumbnails[:, region].reshape(reference_count, -1)
        for start in range(0, len(queries.paths), CHUNK_SIZE):
            chunk = queries.thumbnails[start : start + CHUNK_SIZE, region]
            correlations = np.hstack(  # (chunk, 2 * references): unchanged, then mirrored
                [
                    x.reshape(len(chunk), -1) @ reference_vectors.T
                    for x in (chunk, chunk[:, :, ::-1])
                ]
            )
            best = np.argpartition(-correlations, CANDIDATE_COUNT - 1, axis=1)[:, :CANDIDATE_COUNT]
            for row, columns in enumerate(best):
                for column in columns[
                    correlations[row, columns] >= MIN_THUMBNAIL_CORRELATION
                ].tolist():
                    yield start + row, column % reference_count, region, column >= reference_count


def _crop_patch(image: Image.Image, corners: Corners, is_mirrored: bool = False) -> Patch:
    """Crop a region and its margin in greyscale, with NaN outside the image."""
    low, high = corners * image.size
    margin = np.maximum((high - low) * PATCH_MARGIN / PATCH_SIZE, 1)
    left, top, right, bottom = np.rint([*(low - margin), *(high + margin)]).tolist()
    patch = (
        image.convert("LA")
        .crop((left, top, right, bottom))
        .resize((PATCH_SIZE + 2 * PATCH_MARGIN,) * 2)
    )
    grey, alpha = np.asarray(ImageOps.mirror(patch) if is_mirrored else patch).transpose(2, 0, 1)
    return np.where(alpha > 127, grey, np.nan)


def _compute_aligned_similarity(fixed_patch: Patch, moving_patch: Patch) -> float:
    """Return the correlation of two band-passed patches, after aligning `moving_patch`.

    The alignment is a translation and a scale for each axis. Both patches are greyscale squares of
    side PATCH_SIZE + 2 * PATCH_MARGIN, with NaN where they lie outside their images.
    """
    from scipy.ndimage import map_coordinates  # slow to import

    interior = (slice(PATCH_MARGIN, -PATCH_MARGIN),) * 2
    coordinates = np.mgrid[:PATCH_SIZE, :PATCH_SIZE] + float(PATCH_MARGIN)  # rows, then columns
    centre_offsets, similarity = (coordinates - coordinates.mean()) / PATCH_SIZE, 0.0
    for sigma in BLUR_SIGMAS:
        fixed = _apply_band_pass(fixed_patch, sigma)[interior]
        moving = _apply_band_pass(moving_patch, sigma)
        gradients = np.array(np.gradient(fixed))
        jacobian = np.concatenate([gradients, gradients * centre_offsets])  # 2 shifts, 2 scales
        for _ in range(STEPS_PER_SIGMA):
            warped = map_coordinates(moving, coordinates, order=1, cval=np.nan)
            valid_mask = np.isfinite(warped + fixed + gradients.sum(axis=0))
            if valid_mask.mean() < MIN_OVERLAP:
                return 0
            target, source = fixed[valid_mask], warped[valid_mask]
            target_norm, source_norm = np.linalg.norm([target, source], axis=1).clip(1)
            similarity = float(target @ source / (target_norm * source_norm))
            residual = target - source * target_norm / source_norm
            shift, scale = np.linalg.lstsq(jacobian[:, valid_mask].T, residual)[0].reshape(
                2, 2, 1, 1
            )
            coordinates += shift + scale * centre_offsets
        if similarity < EARLY_EXIT_SIMILARITY:
            break
    return similarity


def _apply_band_pass(patch: Patch, sigma: float) -> Patch:
    """Apply a difference of Gaussians, normalised so that the border of a NaN area adds no edge."""
    from scipy.ndimage import gaussian_filter

    valid_mask = np.isfinite(patch)
    layers = np.array([np.where(valid_mask, patch, 0), valid_mask])
    blurred = (gaussian_filter(layers, (0, s, s)) for s in (sigma, BAND_PASS_RATIO * sigma))
    fine, coarse = (total / np.maximum(weight, 1e-9) for total, weight in blurred)
    return np.where(valid_mask, fine - coarse, np.nan)
