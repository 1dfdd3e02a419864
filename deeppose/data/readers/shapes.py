"""Group the shapes that CVAT, LabelMe and Label Studio store into instances.

docs/data.md#shapes states the rules.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from deeppose.data.readers.instances import XY, InstanceAnnotation, compute_tight_box
from deeppose.data.readers.parsing import BACKGROUND_POINTS, Omission, locate_errors

BOX_TOLERANCE = 0.05  # how far outside a box its points may lie, as a fraction of its longer side
MIN_POSE_FRACTION = 0.4  # of a box's longer side, for a pose to be matched with an unlinked box
_UNUSED_LINES = "lines that are not keypoints"


class Role(Enum):
    """What a shape contributes to an instance."""

    POINT = auto()  # one keypoint, named by its label
    SEQUENCE = auto()  # keypoints that only their order identifies
    SKELETON = auto()  # one instance's keypoints, named by `Shape.joints`
    LINE = auto()  # a SEQUENCE if the project has no other keypoints
    BOX = auto()
    REGION = auto()  # a polygon, ellipse, cuboid or mask: bounds an instance that has no BOX


KEYPOINT_ROLES = Role.POINT, Role.SEQUENCE, Role.SKELETON


class Shape(NamedTuple):
    role: Role
    label: str
    vertices: Sequence[XY]  # in pixels
    group: Hashable = None  # equal for the shapes that the tool links
    joints: Sequence[str] = ()  # the name of each vertex of a SKELETON


class ImageShapes(NamedTuple):
    """One image's shapes, and the `path` and `location` that an error message names."""

    path: Path
    location: str
    image_name: str
    shapes: Sequence[Shape]
    size: XY = ()  # the stated width and height

    def select_shapes(self, *roles: Role) -> list[Shape]:
        return [shape for shape in self.shapes if shape.role in roles]


class _Box(NamedTuple):
    shape: Shape
    bounds: list[float]  # x, y, width, height


class _ShapeGroup(NamedTuple):
    """The shapes of one instance."""

    image: ImageShapes
    keypoint_shapes: list[Shape]
    box: _Box | None


_BoxesByGroup = dict[Hashable, _Box]


def rotate_box(left: float, top: float, right: float, bottom: float, degrees: float) -> list[XY]:
    """Return the corners of a box after a clockwise rotation about its centre."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x * (right - left), y * (bottom - top)) for x in (-0.5, 0.5) for y in (-0.5, 0.5)]
    centre_x, centre_y = (left + right) / 2, (top + bottom) / 2
    return [(centre_x + x * cos - y * sin, centre_y + x * sin + y * cos) for x, y in offsets]


def compute_ellipse_corners(centre: XY, radii: XY, degrees: float = 0) -> list[XY]:
    """Return the corners of the axis-aligned box that encloses a rotated ellipse."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    dx, dy = math.hypot(radii[0] * cos, radii[1] * sin), math.hypot(radii[0] * sin, radii[1] * cos)
    return [(centre[0] + x, centre[1] + y) for x in (-dx, dx) for y in (-dy, dy)]


def assemble_instances(
    images: Sequence[ImageShapes],
) -> tuple[list[InstanceAnnotation], list[Omission]]:
    """Return a complete project's instances, and the shapes that belong to none."""
    if not any(image.select_shapes(*KEYPOINT_ROLES) for image in images):
        images = [
            image._replace(
                shapes=[
                    shape._replace(role=Role.SEQUENCE) if shape.role == Role.LINE else shape
                    for shape in image.shapes
                ]
            )
            for image in images
        ]
    has_body_parts = len({*_count_sequence_points(images).values()}) > 1
    background_labels = _find_background_labels(images)

    groups, omissions = [], []
    for image in images:
        shapes = []
        for shape in image.shapes:
            if shape.role == Role.LINE:
                omissions.append(Omission(_UNUSED_LINES, f"{image.image_name}: {shape.label}"))
            elif shape.role == Role.POINT and shape.label in background_labels:
                omissions.append(Omission(BACKGROUND_POINTS, f"{image.image_name}: {shape.label}"))
            else:
                shapes.append(shape)
        with locate_errors(image.path, image.location):
            groups += _group_shapes(image._replace(shapes=shapes), has_body_parts)
    is_ordered = _has_ordered_points([group.keypoint_shapes for group in groups])
    return [_make_instance(group, is_ordered, has_body_parts) for group in groups], omissions


def _make_instance(
    group: _ShapeGroup, is_ordered: bool, has_body_parts: bool
) -> InstanceAnnotation:
    """The category is the label of a shape that is a complete pose, or else the box's label."""
    shapes, box = group.keypoint_shapes, group.box
    with locate_errors(group.image.path, group.image.location):
        points = _name_points(shapes, is_ordered, has_body_parts)
    pose_roles = (
        [Role.SKELETON] if has_body_parts or len(shapes) > 1 else [Role.SKELETON, Role.SEQUENCE]
    )
    pose_labels = [shape.label for shape in shapes if shape.role in pose_roles]
    category = pose_labels[0] if pose_labels else box.shape.label if box else ""
    return InstanceAnnotation(group.image.image_name, points, box.bounds if box else None, category)


def _count_sequence_points(images: Sequence[ImageShapes]) -> dict[str, int]:
    """Return the point count of each SEQUENCE label. Raise if a label's count varies."""
    labels = {shape.label for image in images for shape in image.select_shapes(Role.SEQUENCE)}
    counts: dict[str, int] = {}
    for image in images if labels else ():
        with locate_errors(image.path, image.location):
            for shape in image.select_shapes(Role.POINT, Role.SEQUENCE):
                count = len(shape.vertices)
                if shape.label in labels and counts.setdefault(shape.label, count) != count:
                    raise ValueError(
                        f"'{shape.label}' has {count} points here and {counts[shape.label]} "
                        "elsewhere, so their order cannot identify them"
                    )
    return counts


def _find_background_labels(images: Sequence[ImageShapes]) -> set[str]:
    """Return the labels of the points that belong to the scene, such as a feeder.

    Such a label is never in a group. Either it is outside every box of an image that has grouped
    points or complete poses, or it is usually outside every box, at least once in an image with
    several boxes.
    """
    grouped, unlinked, unassigned = set[str](), set[str](), set[str]()
    net_outside_counts = Counter[str]()  # occurrences outside every box, minus those inside one
    for image in images:
        boxes = [compute_tight_box(shape.vertices) for shape in image.select_shapes(Role.BOX)]
        has_poses = any(
            shape.group is not None or shape.role != Role.POINT
            for shape in image.select_shapes(*KEYPOINT_ROLES)
        )
        for point in image.select_shapes(Role.POINT):
            if point.group is not None:
                grouped.add(point.label)
            elif any(_measure_overshoot(point.vertices, box) <= BOX_TOLERANCE for box in boxes):
                net_outside_counts[point.label] -= 1
            else:
                net_outside_counts[point.label] += bool(boxes)
                if has_poses:
                    unlinked.add(point.label)
                elif len(boxes) > 1:
                    unassigned.add(point.label)
    return (unlinked | {label for label in unassigned if net_outside_counts[label] > 0}) - grouped


def _group_shapes(image: ImageShapes, has_body_parts: bool) -> list[_ShapeGroup]:
    """Assign each keypoint shape to its group, or else to the box that contains it.

    With `has_body_parts`, a SEQUENCE is one body part, such as an eye, and not a complete pose.
    """
    members: dict[Hashable, list[Shape]] = defaultdict(list)
    ungrouped = []
    for index, shape in enumerate(image.select_shapes(*KEYPOINT_ROLES)):
        if shape.group is not None:
            members[shape.group].append(shape)
        elif shape.role == Role.SKELETON or (shape.role == Role.SEQUENCE and not has_body_parts):
            members["pose", index].append(shape)
        else:
            ungrouped.append(shape)
    boxes = _index_boxes(image.select_shapes(Role.BOX))
    regions = _index_boxes(image.select_shapes(Role.REGION))
    boxes = (boxes or _select_regions(regions, ungrouped)) | {
        key: region for key, region in regions.items() if key in members and key not in boxes
    }

    for key, shapes in list(members.items()):
        if key not in boxes and (box_key := _match_box(shapes, boxes, members)) is not None:
            members[box_key] = members.pop(key)
    for shape in ungrouped:
        box_keys = _find_containing_boxes(shape, boxes) if len(boxes) > 1 else [*boxes] or [None]
        if len(box_keys) != 1:
            raise ValueError(
                f"'{shape.label}' lies in {len(box_keys)} boxes; group it with one box"
            )
        members[box_keys[0]].append(shape)
    return [
        _ShapeGroup(image, shapes, boxes.get(key))
        for key in dict.fromkeys([*boxes, *members])
        for shapes in _split_poses(members[key])
    ]


def _split_poses(shapes: list[Shape]) -> list[list[Shape]]:
    """Separate a group of complete poses with one label, which are several instances."""
    is_uniform = len({(shape.role, shape.label) for shape in shapes}) == 1
    return (
        [[shape] for shape in shapes] if is_uniform and shapes[0].role != Role.POINT else [shapes]
    )


def _index_boxes(shapes: Sequence[Shape]) -> _BoxesByGroup:
    """Return the boxes by group. Several in one group, such as a split mask, are merged."""
    boxes: _BoxesByGroup = {}
    for index, shape in enumerate(shapes):
        key = (shape.role, index) if shape.group is None else shape.group
        if key in boxes:
            shape = boxes[key].shape._replace(
                vertices=[*boxes[key].shape.vertices, *shape.vertices]
            )
        boxes[key] = _Box(shape, compute_tight_box(shape.vertices))
    return boxes


def _select_regions(regions: _BoxesByGroup, points: list[Shape]) -> _BoxesByGroup:
    """Return the regions that bound instances: none if they outline body parts or the scene."""
    if not points:
        return regions
    containing_keys = [_find_containing_boxes(point, regions) for point in points]
    if any(len(keys) != 1 for keys in containing_keys):
        return {}
    selected_keys = {keys[0] for keys in containing_keys}
    if len(selected_keys) > 1 and len({point.label for point in points}) == len(points):
        return {}
    return {key: region for key, region in regions.items() if key in selected_keys}


def _match_box(
    shapes: list[Shape], boxes: _BoxesByGroup, assigned_keys: Container[Hashable]
) -> Hashable:
    """Return the key of the unassigned box that fits `shapes` most closely, or None."""
    vertices = [vertex for shape in shapes for vertex in shape.vertices]
    if not vertices or not boxes:
        return None
    bounds = compute_tight_box(vertices)
    distances = {
        key: math.dist(bounds, box.bounds)
        for key, box in boxes.items()
        if key not in assigned_keys
        and _measure_overshoot(vertices, box.bounds) <= BOX_TOLERANCE
        and max(bounds[2:]) >= MIN_POSE_FRACTION * max(box.bounds[2:])
    }
    return min(distances, key=distances.__getitem__, default=None)


def _find_containing_boxes(shape: Shape, boxes: _BoxesByGroup) -> list[Hashable]:
    """Return the keys of the boxes that contain `shape`; if none does, allow BOX_TOLERANCE."""
    overshoots = {key: _measure_overshoot(shape.vertices, box.bounds) for key, box in boxes.items()}
    limit = 0 if min(overshoots.values(), default=0) <= 0 else BOX_TOLERANCE
    return [key for key, overshoot in overshoots.items() if overshoot <= limit]


def _measure_overshoot(vertices: Sequence[XY], bounds: Sequence[float]) -> float:
    """Return how far `vertices` extend outside `bounds`, as a fraction of its longer side."""
    left, top, width, height = bounds
    pixels = max(max(left - x, x - left - width, top - y, y - top - height) for x, y in vertices)
    return pixels / max(width, height, 1)


def _has_ordered_points(shape_groups: Sequence[list[Shape]]) -> bool:
    """Return True if every instance has the same number of points, all with one label."""
    labels = [[shape.label for shape in shapes] for shapes in shape_groups if shapes]
    return (
        all(shape.role == Role.POINT for shapes in shape_groups for shape in shapes)
        and all(len({*names}) == 1 < len(names) for names in labels)
        and len({*map(len, labels)}) == 1
    )


def _name_points(shapes: list[Shape], is_ordered: bool, has_body_parts: bool) -> dict[str, XY]:
    """Return one instance's points by joint name. Numbered joints start at 1."""

    def generate_names(position: int, shape: Shape) -> Iterator[str]:
        if shape.role == Role.SKELETON:
            yield from shape.joints
        elif shape.role == Role.POINT:
            yield str(position) if is_ordered else shape.label
        else:
            prefix = f"{shape.label}_" if has_body_parts or len(shapes) > 1 else ""
            yield from (f"{prefix}{index + 1}" for index in range(len(shape.vertices)))

    points: dict[str, XY] = {}
    for position, shape in enumerate(shapes, 1):
        for name, vertex in zip(generate_names(position, shape), shape.vertices, strict=True):
            if name in points:
                raise ValueError(
                    f"one instance has '{name}' twice; group each instance's points, and use "
                    "distinct labels or the same number of points in every instance"
                )
            points[name] = vertex
    return points
