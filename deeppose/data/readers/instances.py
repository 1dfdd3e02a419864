"""Instances with named points, as labelling tools store them, and their conversion to `Labels`."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from deeppose.data.images.path_resolver import ImagePathResolver
from deeppose.data.readers.coco import read_coco
from deeppose.data.readers.parsing import Labels, Omission
from deeppose.errors import DataError
from deeppose.joint_names import JointPair
from deeppose.skeleton import check_joint_count

XY = Sequence[float]


class InstanceAnnotation(NamedTuple):
    """One instance's labels, in pixels."""

    image_name: str  # for `ImagePathResolver`
    points: Mapping[str, XY]  # the labelled joints, by name
    tight_box: Sequence[float] | None = None  # x, y, width, height
    category: str = ""


def compute_tight_box(vertices: Iterable[XY]) -> list[float]:
    """Return the x, y, width and height of the smallest box that contains `vertices`."""
    xs, ys = zip(*vertices, strict=True)
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def scale_coordinates(values: Sequence[float], scale: XY) -> list[float]:
    """Multiply alternating x and y `values` by the two factors of `scale`."""
    return [value * scale[index % 2] for index, value in enumerate(values)]


def scale_instance(instance: InstanceAnnotation, scale: XY) -> InstanceAnnotation:
    return instance._replace(
        points={name: scale_coordinates(xy, scale) for name, xy in instance.points.items()},
        tight_box=instance.tight_box and scale_coordinates(instance.tight_box, scale),
    )


def collect_joint_names(instances: Iterable[InstanceAnnotation]) -> list[str]:
    """Return the points' names in natural order, which does not depend on the labelling order."""

    def make_sort_key(name: str) -> list[str]:
        return [text.zfill(20) if text.isdecimal() else text for text in re.split(r"(\d+)", name)]

    return sorted({name for instance in instances for name in instance.points}, key=make_sort_key)


def build_labels(
    path: Path,
    instances: Sequence[InstanceAnnotation],
    resolver: ImagePathResolver,
    joints: Sequence[str] = (),
    edges: Iterable[JointPair] = (),
    image_sizes: Mapping[str, XY] | None = None,
    negative_images: Iterable[str] = (),
    omissions: Iterable[Omission] = (),
) -> Labels:
    """Convert `instances` to COCO's structure and read that, so that all formats share its rules.

    `joints` defaults to the names in `instances`. `negative_images` are kept even if they have no
    instance. A missing box is the full image if no instance has a box and no image has several
    instances; otherwise it is computed from the instance's points.
    """
    joints, image_sizes = list(joints or collect_joint_names(instances)), image_sizes or {}
    check_joint_count(len(joints), path)
    categories = dict.fromkeys(instance.category for instance in instances if instance.points)
    if not categories:
        raise DataError(f"{path} has no labelled points; label some, and save it again")
    instances = [
        instance
        for instance in instances
        if instance.points or (instance.tight_box and instance.category in categories)
    ]
    instance_counts = Counter(instance.image_name for instance in instances)
    boxes = [instance.tight_box for instance in instances]
    needs_label_boxes = not all(boxes) and (any(boxes) or max(instance_counts.values()) > 1)
    limbs = [[joints.index(end) + 1 for end in edge] for edge in edges if {*edge} <= {*joints}]
    annotations = [
        {
            "image_id": instance.image_name,
            "category_id": instance.category,
            "keypoints": [
                value
                for joint in joints
                for value in (
                    (*instance.points[joint], 2) if joint in instance.points else (0,) * 3
                )
            ],
            "bbox": instance.tight_box
            or (compute_tight_box(instance.points.values()) if needs_label_boxes else None),
        }
        for instance in instances
    ]
    content = {
        "images": [
            {"id": name, "file_name": name}
            | dict(zip(("width", "height"), image_sizes.get(name, ()), strict=False))
            for name in dict.fromkeys([*instance_counts, *negative_images])
        ],
        "categories": [
            {"id": category, "name": category or path.stem, "keypoints": joints, "skeleton": limbs}
            for category in categories
        ],
        "annotations": annotations,
    }
    labels = read_coco(path, content, resolver)
    boxes_from_labels = labels.boxes_from_labels or needs_label_boxes
    return replace(labels, boxes_from_labels=boxes_from_labels, omissions=tuple(omissions))
