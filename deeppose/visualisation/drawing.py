"""Drawing poses and the records of `predict` on images."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image

from deeppose.data.images.arrays import convert_to_image
from deeppose.data.images.pyramids import ImageSource, read_source
from deeppose.data.records import Poses, Record, get_joint_names
from deeppose.errors import ArgumentError
from deeppose.geometry import convert_xywh_to_corners
from deeppose.skeleton import Skeleton, resolve_skeleton
from deeppose.visualisation.connections import FACE_JOINTS, Layout, connect_head, get_layout
from deeppose.visualisation.primitives import (
    WHITE,
    Colour,
    Segment,
    draw_segments,
    paste_labels,
    render_label,
)

MAX_OVERLAY_SIDE = 2048
MIN_RELATIVE_CONFIDENCE = 0.3
POSE_MARGIN = 0.08  # of a pose's longer side, from its joints to its box or label
SIDE_COLOURS: dict[str, Colour] = {"left": (61, 255, 110), "right": (255, 138, 31)}
# Light enough for black text, and distinct from SIDE_COLOURS.
TRACK_COLOURS: list[Colour] = [
    (0, 200, 255),
    (255, 90, 220),
    (255, 235, 40),
    (160, 130, 255),
    (255, 85, 95),
    (150, 255, 235),
    (70, 140, 255),
    (255, 190, 205),
]
_RECORD_KEYS = {"keypoints", "present", "bbox", "score", "image_size"}

Points = dict[str, list[float]]  # x and y of each visible joint, by canonical name


def draw_poses(
    image: Any,
    records: Iterable[Mapping[str, Any]] | Poses,
    skeleton: Skeleton | None = None,
    *,
    boxes: bool = False,
    scores: bool = False,
    min_relative_confidence: float = MIN_RELATIVE_CONFIDENCE,
) -> Any:
    """Return a copy of an image with poses [drawn on it](drawing.md), as `predict`'s `draw` does.

    Args:
        image: An **RGB** array or a Pillow image, in any layout that `predict` accepts. It may be a
            resized copy of the image that was predicted on.
        records: The records of that image or frame, from `predict`, `stream` or their JSON file;
            or its `Poses`.
        skeleton: For a model of your own subjects, `model.skeleton`, which has the limbs. Without
            it, people are drawn in full and other subjects as numbered points.
        boxes: Also draw each instance's box.
        scores: Also write each instance's score in its label.
        min_relative_confidence: Omit joints whose confidence is below this fraction of the highest
            in their pose, and their limbs. With 0, only absent joints are omitted.

    Returns:
        A Pillow image if `image` is one, and otherwise a uint8 array (height, width, 3).

    Example:
        ```python
        image = PIL.Image.open("photo.jpg")
        deeppose.draw_poses(image, deeppose.predict(image), boxes=True).save("poses.jpg")
        ```
    """
    if not 0 <= min_relative_confidence <= 1:
        raise ArgumentError(
            f"`min_relative_confidence={min_relative_confidence}` must be from 0 to 1"
        )
    if not isinstance(skeleton, Skeleton | None):
        raise ArgumentError("`skeleton` must be a Skeleton, such as model.skeleton, or None")
    canvas, labels = convert_to_image(image), []
    for record in _parse_records(records):
        layout = get_layout(_resolve_record_skeleton(record, skeleton))
        scale = np.divide(canvas.size, record["image_size"])
        if not (points := _select_points(record, layout, scale, min_relative_confidence)):
            continue
        track_id = record.get("track")
        colour = None if track_id is None else TRACK_COLOURS[track_id % len(TRACK_COLOURS)]
        words = [] if track_id is None else [f"ID {track_id}"]
        words += [f"{record['score']:.2f}"] if scores else []
        xy = np.array([*points.values()])
        margin = POSE_MARGIN * np.ptp(xy, axis=0).max()
        if boxes:
            # A track's "bbox" is a search region, extrapolated from the previous frame.
            corners = (
                np.r_[xy, convert_xywh_to_corners(record.tight_box) * scale]
                if track_id is None
                else np.r_[xy - margin, xy + margin]
            )
            left, top = _draw_box(canvas, corners, colour or WHITE)
        _draw_points(canvas, points, layout, colour)
        if words:
            label = render_label("  ".join(words), colour or WHITE, _get_font_size(canvas))
            if not boxes:  # centre the label above the head
                left = np.median(xy[:, 0]) - label.width / 2
                top = xy[:, 1].min() - max(margin, label.height / 3)
            labels.append((label, (left, top - label.height)))
    paste_labels(canvas, labels)  # last, so that no pose covers a label
    return canvas if isinstance(image, Image.Image) else np.array(canvas)


def draw_pose(
    image: Image.Image, pose: Float[np.ndarray, "joints 2"], skeleton: Skeleton
) -> Image.Image:
    """Draw `pose` on `image` in place, without the joints that are NaN, and return `image`."""
    layout = get_layout(skeleton)
    if points := _name_finite_points(layout.joints, pose):
        _draw_points(image, points, layout)
    return image


def render_overlay(
    source: ImageSource,
    poses: Poses,
    skeleton: Skeleton,
    panel_count: int,
    boxes: bool = False,
    scores: bool = False,
) -> Image.Image:
    """Draw `poses` on the image. If `panel_count` > 1, each stage has a panel, side by side."""
    background, _ = read_resized_image(source, MAX_OVERLAY_SIDE // min(panel_count, 2))
    if panel_count == 1:
        return draw_poses(background, poses, skeleton, boxes=boxes, scores=scores)
    overlay = Image.new("RGB", (panel_count * background.width, background.height))
    for index in range(panel_count):
        # "face" is the last stage's, so it would misrepresent the others.
        stages = [Record(record.split_stages()[index], face=[]) for record in poses.records]
        panel = draw_poses(background, stages, skeleton, boxes=boxes, scores=scores)
        panel.paste(render_label(f"stage {index + 1}", WHITE, _get_font_size(panel)))
        overlay.paste(panel, (index * background.width, 0))
    return overlay


def read_resized_image(
    source: ImageSource, max_side: int, min_side: int = 0
) -> tuple[Image.Image, float]:
    """Return the image with its longer side within the bounds, and the scale applied."""
    image, size = read_source(source, lambda size: 2 ** max(0, int(np.log2(max(size) / max_side))))
    scale = min(max(*size, min_side), max_side) / max(size)
    width, height = (max(round(length * scale), 1) for length in size)
    return image.resize((width, height)), scale


def _parse_records(records: Any) -> list[Record]:
    records = records.records if isinstance(records, Poses) else records
    items = [*records] if isinstance(records, Iterable) else [records]
    if not all(isinstance(item, Mapping) and item.keys() >= _RECORD_KEYS for item in items):
        raise ArgumentError(
            "`records` must be a list of one image's records from predict() or stream(), each "
            f"with the keys {', '.join(sorted(_RECORD_KEYS))}"
        )
    return [*map(Record, items)]


def _resolve_record_skeleton(record: Record, skeleton: Skeleton | None) -> Skeleton:
    """Return `skeleton` if it has the joints of `record`, or else one inferred from their names."""
    joints = get_joint_names(record) or Skeleton.from_joint_count(len(record["present"])).joints
    if skeleton and skeleton.joints == joints:
        return skeleton
    if skeleton and not {*joints} <= {*skeleton.canonical_joints}:  # `joints=` selects a subset
        raise ArgumentError(
            f"`skeleton` '{skeleton.name}' lacks the records' joints; pass the model's skeleton"
        )
    return _infer_skeleton("records", joints)


_infer_skeleton = functools.lru_cache(resolve_skeleton)  # a video repeats the call for every pose


def _select_points(
    record: Record, layout: Layout, scale: Float[np.ndarray, "2"], min_relative_confidence: float
) -> Points:
    """Return the scaled joints of `record`, and of its "face", that are confident enough.

    The threshold is relative since, for a model that predicts no confidence, each joint has its
    validation PDJ, and an absolute one would hide every pose of an inaccurate model.
    """
    face = np.reshape(record.get("face", ()), (-1, 3))
    confidence = np.r_[record.confidence, face[:, 2]]
    is_confident = (confidence > 0) & (confidence >= min_relative_confidence * confidence.max())
    xy = np.where(is_confident[:, None], np.r_[record.xy, face[:, :2]] * scale, np.nan)
    return _name_finite_points(layout.joints + FACE_JOINTS[: len(face)], xy)


def _name_finite_points(names: Iterable[str], xy: Float[np.ndarray, "joints 2"]) -> Points:
    points = zip(names, xy.tolist(), strict=True)
    return {name: point for name, point in points if math.isfinite(sum(point))}


def _draw_points(
    image: Image.Image, points: Points, layout: Layout, track_colour: Colour | None = None
) -> None:
    """Draw the lines in `track_colour`, or else in their side's colour, and then the joints."""

    def get_side_colour(*names: str) -> Colour:
        sides = {layout.sides[name] for name in names if name in layout.sides}
        return SIDE_COLOURS[sides.pop()] if len(sides) == 1 else WHITE

    def get_width(*names: str) -> float:
        return 0.8 * width if layout.is_human and {*names} <= {*FACE_JOINTS} else width

    def compute_midpoint(names: tuple[str, ...]) -> list[float]:
        return [
            sum(axis) / len(names) for axis in zip(*map(points.__getitem__, names), strict=True)
        ]

    if layout.is_human and points.keys() & FACE_JOINTS:  # lines through these would cross the face
        points = {name: xy for name, xy in points.items() if name not in ("neck", "head_top")}
    # The geometric mean keeps small instances visible in a large image, without covering them.
    extent = min(float(np.ptp([*points.values()], axis=0).max()), max(image.size))
    width = 1.2 + math.sqrt(extent * max(image.size)) / 160
    lines = [
        Segment(
            compute_midpoint(start),
            compute_midpoint(end),
            get_width(*start, *end),
            track_colour or get_side_colour(*start, *end),
        )
        for start, end in layout.connections + (connect_head(points) if layout.is_human else [])
        if points.keys() >= {*start, *end}
    ]
    discs = [
        Segment(point, point, 2.2 * get_width(name), get_side_colour(name))
        for name, point in points.items()
    ]
    for segments in (lines, discs):
        draw_segments(image, segments, outline_width=0.3 + 0.15 * width)
    if not layout.connections:  # the points would otherwise be indistinguishable
        font_size = round(0.75 * _get_font_size(image))
        numbers = [
            (
                render_label(str(number), WHITE, font_size),
                np.add(points[name], 1.5 * width).tolist(),
            )
            for number, name in enumerate(layout.joints, 1)
            if name in points
        ]
        paste_labels(image, numbers)


def _draw_box(
    image: Image.Image, points: Float[np.ndarray, "points 2"], colour: Colour
) -> tuple[float, float]:
    """Draw the box that encloses `points`, clipped to `image`, and return its top-left corner."""
    width = max(2, round(max(image.size) / 500))
    # The lines are aligned to pixels, so that they are sharp.
    points = points.round().clip(0, np.subtract(image.size, width)) + width / 2
    (left, top), (right, bottom) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
    corners = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
    edges = [Segment(*ends, width, colour) for ends in itertools.pairwise(corners)]
    draw_segments(image, edges, outline_width=0.5)
    return left - width / 2, top


def _get_font_size(image: Image.Image) -> int:
    return max(12, round(math.hypot(*image.size) / 60))
