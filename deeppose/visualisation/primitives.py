"""Anti-aliased line segments and text labels, drawn in place on RGB images."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
BLACK: Colour = (0, 0, 0)
WHITE: Colour = (255, 255, 255)
OUTLINE_OPACITY = 0.55


class Segment(NamedTuple):
    """A line segment with round ends, in pixels. If `start` equals `end`, it is a disc."""

    start: Sequence[float]
    end: Sequence[float]
    width: float
    colour: Colour


def draw_segments(image: Image.Image, segments: Sequence[Segment], outline_width: float) -> None:
    """Draw `segments` in order, over dark outlines that separate them from any background.

    Pillow's lines are aliased, so each pixel's coverage is computed from its distance to the line.
    """
    layers = []
    for segment in segments:
        radius = segment.width / 2 + outline_width + 0.5
        if field := _compute_distances(segment, radius, image.size):
            corner, distances = field
            image.paste(BLACK, corner, _make_mask(radius - distances, OUTLINE_OPACITY))
            layers.append((segment.colour, corner, _make_mask(radius - outline_width - distances)))
    for colour, corner, mask in layers:
        image.paste(colour, corner, mask)


def _compute_distances(
    segment: Segment, radius: float, image_size: tuple[int, int]
) -> tuple[tuple[int, int], np.ndarray] | None:
    """Return the top-left corner of the pixels around `segment`, and their distances from it.

    Return None if `segment` is more than `radius` outside the image.
    """
    (x0, y0), (x1, y1), (width, height) = segment.start, segment.end, image_size
    left, right = max(int(min(x0, x1) - radius), 0), min(math.ceil(max(x0, x1) + radius), width)
    top, bottom = max(int(min(y0, y1) - radius), 0), min(math.ceil(max(y0, y1) + radius), height)
    if left >= right or top >= bottom:
        return None
    x = np.arange(left, right, dtype=np.float32) + (0.5 - x0)
    y = np.arange(top, bottom, dtype=np.float32)[:, None] + (0.5 - y0)
    if not (length := math.hypot(x1 - x0, y1 - y0)):
        return (left, top), np.sqrt(x * x + y * y)
    cosine, sine = (x1 - x0) / length, (y1 - y0) / length
    axial = np.maximum(np.abs((x * cosine - length / 2) + y * sine) - length / 2, 0)
    return (left, top), np.sqrt(axial**2 + (x * sine - y * cosine) ** 2)


def _make_mask(coverage: np.ndarray, opacity: float = 1) -> Image.Image:
    pixels = (np.minimum(np.maximum(coverage, 0), 1) * (255 * opacity)).astype(np.uint8)
    return Image.frombuffer("L", pixels.shape[::-1], pixels, "raw", "L", 0, 1)


@functools.lru_cache(256)  # a video repeats its labels in every frame
def render_label(text: str, colour: Colour, font_size: int) -> Image.Image:
    """Return black `text` on an opaque rectangle of `colour`, which must be light."""
    font = ImageFont.load_default(font_size)
    width, height = round(font.getlength(text) + 0.6 * font_size), round(1.25 * font_size)
    label = Image.new("RGB", (width, height), colour)
    ImageDraw.Draw(label).text(
        (width / 2, height / 2), text, BLACK, font, anchor="mm", stroke_width=font_size / 50
    )
    return label


def paste_labels(image: Image.Image, labels: Sequence[tuple[Image.Image, Sequence[float]]]) -> None:
    """Paste each (label, top-left corner), moved vertically off earlier labels and into `image`."""
    occupied: list[tuple[int, int, int, int]] = []  # left, top, right, bottom
    for label, (x, y) in labels:
        max_top = max(image.height - label.height, 0)
        left = max(min(round(x), image.width - label.width), 0)
        top = min(max(round(y), 0), max_top)
        blocked = [  # open intervals of `top`
            (box[1] - label.height, box[3])
            for box in occupied
            if box[0] - label.width < left < box[2]
        ]
        free_tops = [
            (abs(candidate - top), candidate)
            for candidate in (top, *(bound for interval in blocked for bound in interval))
            if 0 <= candidate <= max_top
            and not any(low < candidate < high for low, high in blocked)
        ]
        _, top = min(free_tops, default=(0, top))
        image.paste(label, (left, top))
        occupied.append((left, top, left + label.width, top + label.height))
