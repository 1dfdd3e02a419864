"""Detecting scene cuts, by comparing thumbnails of consecutive frames."""

from dataclasses import dataclass, field

import numpy as np
from PIL import Image

THUMBNAIL_SIZE = 16
SAMPLE_COUNT = 8  # image pixels averaged along each side of a thumbnail pixel
MIN_DIFFERENCE = 12  # mean absolute difference at a cut, in 8-bit levels
MIN_DIFFERENCE_RATIO = 2  # to the previous frame's difference, which a fast pan keeps high
MAX_CORRELATION = 0.75  # a change of exposure or lighting keeps the correlation above this


@dataclass
class SceneCutDetector:
    """Its fields are part of the tracker's state, so that a resumed job detects the same cuts."""

    thumbnail: list[int] = field(default_factory=list)  # of the previous frame, flat RGB
    difference: float = 0  # between the previous two frames

    def detect_cut(self, image: Image.Image) -> bool:
        """Return True if `image`, the next frame, starts a new scene."""
        samples = image.resize((THUMBNAIL_SIZE * SAMPLE_COUNT,) * 2, Image.Resampling.NEAREST)
        thumbnail = list(samples.reduce(SAMPLE_COUNT).tobytes())
        pair = np.array([self.thumbnail or thumbnail, thumbnail], float).reshape(2, -1, 3)
        threshold = max(MIN_DIFFERENCE, MIN_DIFFERENCE_RATIO * self.difference)
        self.thumbnail, self.difference = thumbnail, float(np.abs(pair[0] - pair[1]).mean())
        previous, current = (pair - pair.mean(axis=1, keepdims=True)).reshape(2, -1)
        norm = np.linalg.norm(previous) * np.linalg.norm(current)
        return bool(self.difference > threshold and previous @ current <= MAX_CORRELATION * norm)
