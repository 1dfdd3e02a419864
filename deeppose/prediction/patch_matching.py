"""Sparse optical flow: finding the patch around each joint again in the next frame."""

import numpy as np
from jaxtyping import Bool, Float

from deeppose.data.images.pyramids import ImageWindow

# In samples, whose spacing the caller chooses.
PATCH_RADIUS, SEARCH_RADIUS = 5, 6
# In squared 8-bit levels.
DISPLACEMENT_COST = 0.3  # per squared sample; a patch without texture stays where it is expected
NOISE_VARIANCE = 25
MAX_RELATIVE_ERROR = 0.5  # of a match: its squared error, divided by the patch's variance

_WINDOW = np.exp(-(np.linspace(-1, 1, 2 * PATCH_RADIUS + 1, dtype=np.float32) ** 2) / 0.72)
WEIGHTS = np.outer(_WINDOW, _WINDOW) / _WINDOW.sum() ** 2  # Gaussian, to favour the joint itself

Points = Float[np.ndarray, "points 2"]
Patches = Float[np.ndarray, "points size size"]


def sample_patches(
    window: ImageWindow, centres: Points, spacing: float, radius: int = PATCH_RADIUS
) -> Patches:
    """Sample grey squares bilinearly. `centres` and `spacing` are in pixels of the full image."""
    pixels = np.asarray(window.pixels.convert("L"), np.float32)
    positions = (centres - window.origin)[..., None] + spacing * np.arange(-radius, radius + 1)
    limits = np.array(window.pixels.size)[:, None] - 1
    positions = np.clip(positions / window.scale - 0.5, 0, limits)  # (points, 2, size)
    low, fractions = positions.astype(int), (positions % 1).astype(np.float32)
    taps = (low, 1 - fractions), (np.minimum(low + 1, limits), fractions)
    return np.sum(
        [
            pixels[y[:, 1, :, None], x[:, 0, None]]
            * y_weights[:, 1, :, None]
            * x_weights[:, 0, None]
            for y, y_weights in taps
            for x, x_weights in taps
        ],
        axis=0,
    )


def match_patches(
    patches: Patches, window: ImageWindow, expected_centres: Points, spacing: float
) -> tuple[Points, Bool[np.ndarray, " points"]]:
    """Return where each of `patches` fits `window` best, and a mask of the good matches."""
    regions = sample_patches(window, expected_centres, spacing, PATCH_RADIUS + SEARCH_RADIUS)
    candidates = np.lib.stride_tricks.sliding_window_view(regions, WEIGHTS.shape, (1, 2))
    errors = np.tensordot(np.square(candidates - patches[:, None, None]), WEIGHTS)
    offsets = np.arange(-SEARCH_RADIUS, SEARCH_RADIUS + 1)
    costs = errors + DISPLACEMENT_COST * (offsets[:, None] ** 2 + offsets**2)
    rows, interior_costs = np.arange(len(costs)), costs[:, 1:-1, 1:-1].reshape(len(costs), -1)
    y, x = np.add(np.divmod(interior_costs.argmin(axis=1), len(offsets) - 2), 1)
    # A parabola through the minimum and its neighbours gives the fraction of a sample.
    before = np.c_[costs[rows, y, x - 1], costs[rows, y - 1, x]]
    after = np.c_[costs[rows, y, x + 1], costs[rows, y + 1, x]]
    minimum = costs[rows, y, x]
    curvature = np.maximum(before + after - 2 * minimum[:, None], 1e-6)
    displacements = offsets[np.c_[x, y]] + np.clip((before - after) / (2 * curvature), -1, 1)
    variances = np.tensordot(patches**2, WEIGHTS) - np.tensordot(patches, WEIGHTS) ** 2
    is_match = minimum < MAX_RELATIVE_ERROR * (variances + NOISE_VARIANCE)
    return expected_centres + spacing * displacements, is_match
