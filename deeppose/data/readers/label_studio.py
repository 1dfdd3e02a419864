"""Label Studio's JSON and JSON-MIN exports: tasks, whose regions are in per cent of the image."""

import re
from collections import defaultdict
from collections.abc import Hashable
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from deeppose.data.images.files import IMAGE_SUFFIXES
from deeppose.data.images.path_resolver import ImagePathResolver
from deeppose.data.readers.instances import XY, build_labels
from deeppose.data.readers.parsing import JsonObject, Labels, Omission, locate_errors
from deeppose.data.readers.shapes import (
    ImageShapes,
    Role,
    Shape,
    assemble_instances,
    compute_ellipse_corners,
)
from deeppose.geometry import denormalise_points, make_crop_transform

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds this to an uploaded file's name
_GEOMETRY_KEYS = "x", "y", "width", "height", "radiusX", "points", "vertices"
_VECTOR_KEYS = {"x", "points", "vertices"}  # one of these is in every region that is a `Shape`
_MASK_KEYS = {"rle", "imageDataURL"}  # of the <Brush> and <Bitmask> tags
_BRUSH_MASKS = "brush masks; draw a rectangle or a polygon instead"

RegionsById = dict[str, JsonObject]


def read_label_studio(path: Path, tasks: list[Any], resolver: ImagePathResolver) -> Labels | None:
    """Return the labels in `tasks`, which is the parsed file `path`, or None if it has no point."""
    images, sizes, omissions = [], {}, []
    for position, task in _select_tasks(path, tasks):
        with locate_errors(path, location := f"task {position}"):
            regions, links = _parse_regions(task)
            for mask_id in [key for key in regions if not _VECTOR_KEYS & regions[key].keys()]:
                label = _get_label(regions.pop(mask_id))
                omissions.append(Omission(_BRUSH_MASKS, f"{path}: {location}: {label}"))
            for name, members in _group_by_image(regions, task.get("data", task)).items():
                if (image_name := _resolve_image_name(name, resolver)) in sizes:
                    raise ValueError(f"an earlier task also labels {image_name}")
                first = next(iter(members.values()))
                size = sizes[image_name] = [
                    float(first[f"original_{key}"]) for key in ("width", "height")
                ]
                shapes = {key: _parse_shape(region, size) for key, region in members.items()}
                images.append(
                    ImageShapes(path, location, image_name, _assign_groups(shapes, links))
                )
    instances, shape_omissions = assemble_instances(images)
    if not any(instance.points for instance in instances):
        return None
    return build_labels(
        path, instances, resolver, image_sizes=sizes, omissions=omissions + shape_omissions
    )


def _select_tasks(path: Path, tasks: list[Any]) -> list[tuple[int, JsonObject]]:
    """Return tasks with their positions from 1. Of those that JSON-MIN repeats, keep the best."""
    selected: dict[Hashable, tuple[int, JsonObject]] = {}
    for position, task in enumerate(tasks, 1):
        with locate_errors(path, f"task {position}"):
            key = str(task["id"]) if {"id", "annotation_id"} <= task.keys() else position
            if key not in selected or _rank_annotation(task) >= _rank_annotation(selected[key][1]):
                selected[key] = position, task
    return list(selected.values())


def _rank_annotation(annotation: JsonObject) -> tuple[bool, str]:
    """Return a sort key that is highest for the ground truth, and then for the latest update."""
    return bool(annotation.get("ground_truth")), annotation.get("updated_at") or ""


def _parse_regions(task: JsonObject) -> tuple[RegionsById, list[tuple[str, str]]]:
    """Return the regions of the task's best annotation, and the pairs of ids that are linked.

    A region has one result for each control tag, such as <KeyPoint> and <Labels>; they are merged.
    """
    if "annotation_id" in task or "data" not in task:
        lists = (value for value in task.values() if isinstance(value, list))
        results = [
            result
            for values in lists
            for result in values
            if isinstance(result, dict) and "original_width" in result
        ]
    else:
        annotations = task.get("annotations") or task.get("completions") or []
        submitted = [
            annotation for annotation in annotations if not annotation.get("was_cancelled")
        ]
        results = sorted(submitted, key=_rank_annotation)[-1]["result"] if submitted else []
    regions: RegionsById = {}
    links = []
    for index, result in enumerate(results):
        region = result | result.get("value", {})
        if region.get("type") == "relation":
            links.append((region["from_id"], region["to_id"]))
        elif (_VECTOR_KEYS | _MASK_KEYS) & region.keys():
            key = region.get("id") or str([region.get(name) for name in _GEOMETRY_KEYS])
            if _get_label(region) and _get_label(regions.get(key, {})):
                key = str(index)  # another region at the same position
            regions[key] = region | regions.get(key, {})
            links += [(key, region["parentID"])] if region.get("parentID") else []
    return regions, links


def _get_label(region: JsonObject) -> str:
    labels = (value for key, value in region.items() if key.endswith("labels") and value)
    return str(next(labels, [""])[0])


def _parse_shape(region: JsonObject, image_size: XY) -> Shape:
    def convert_to_pixels(percentages: Any) -> Any:
        return np.array(percentages, float) * image_size / 100

    degrees, role = region.get("rotation") or 0, Role.REGION
    if "points" in region:
        vertices = convert_to_pixels(region["points"])
    elif "vertices" in region:
        role = Role.REGION if region.get("closed") else Role.LINE
        vertices = convert_to_pixels([(vertex["x"], vertex["y"]) for vertex in region["vertices"]])
    else:
        position = convert_to_pixels([float(region["x"]), float(region["y"])])
        if "radiusX" in region:
            radii = convert_to_pixels([region["radiusX"], region["radiusY"]])
            vertices = np.array(compute_ellipse_corners(position, radii, degrees))
        elif "height" in region and "keypointlabels" not in region:
            # A rectangle rotates about `position`, its top left corner.
            size = convert_to_pixels([region["width"], region["height"]])
            transform = make_crop_transform(position, size, np.radians(degrees))
            role, vertices = Role.BOX, denormalise_points(np.array([*np.ndindex(2, 2)]), transform)
        else:
            role, vertices = Role.POINT, position[None]
    return Shape(role, _get_label(region), vertices.tolist())


def _assign_groups(shapes: dict[str, Shape], links: list[tuple[str, str]]) -> list[Shape]:
    """Group the `shapes` that `links` connect, or if that gives no group, by their order."""
    components = {key: [key] for key in shapes}
    for start, end in links:
        if start not in shapes or end not in shapes or components[start] is components[end]:
            continue
        if not shapes[start].role == shapes[end].role == Role.BOX:  # those relate two instances
            merged = components[start] + components[end]
            components.update(dict.fromkeys(merged, merged))
    labels = [shape.label for shape in shapes.values() if shape.role == Role.POINT]
    # Links between points may cover only some limbs, so they define groups only if the image has
    # nothing but points, and repeats a label.
    needs_point_links = len({*labels}) < len(labels) == len(shapes)
    groups = {
        key: members[0]
        for key, members in components.items()
        if len(members) > 1
        and (needs_point_links or any(shapes[member].role != Role.POINT for member in members))
    }
    if not groups:
        return _group_by_order(list(shapes.values()))
    return [shape._replace(group=groups.get(key)) for key, shape in shapes.items()]


def _group_by_order(shapes: list[Shape]) -> list[Shape]:
    """Apply MMPose's convention: an instance's points, with one label, then its box or polygon."""
    runs = [list(run) for _, run in groupby(shapes, lambda shape: shape.role == Role.POINT)]
    if len(runs) % 2 or shapes[0].role != Role.POINT:
        return shapes
    instances = list(zip(runs[::2], runs[1::2], strict=True))
    if not all(
        len({point.label for point in points}) == 1 < len(points)
        and len({box.role for box in boxes}) == len(boxes)
        for points, boxes in instances
    ):
        return shapes
    return [
        shape._replace(group=index)
        for index, (points, boxes) in enumerate(instances)
        for shape in points + boxes
    ]


def _group_by_image(regions: RegionsById, task_data: JsonObject) -> dict[str, RegionsById]:
    """Return the regions by image name. A task may show several images, or a list of them."""
    names = {
        key: [_parse_url(url) for url in urls]
        for key, value in task_data.items()
        if (urls := value if isinstance(value, list) else [value])
        and all(
            isinstance(url, str) and _parse_url(url).lower().endswith(IMAGE_SUFFIXES)
            for url in urls
        )
    }
    has_one_target = len({region.get("to_name") for region in regions.values()}) == 1
    default_keys = list(names) if len(names) == 1 else ["image", "img"] if has_one_target else []
    regions_by_name: dict[str, RegionsById] = defaultdict(dict)
    for region_id, region in regions.items():
        if not (
            keys := [key for key in (region.get("to_name", ""), *default_keys) if key in names]
        ):
            raise ValueError(
                f"its data has {len(names)} images ({', '.join(names)}), and none is named "
                f"'{region.get('to_name', 'image')}'"
            )
        regions_by_name[names[keys[0]][region.get("item_index") or 0]][region_id] = region
    return regions_by_name


def _parse_url(url: str) -> str:
    """Return the image's path, which local storage puts in the query parameter `d`."""
    components = urlsplit(url)
    return parse_qs(components.query).get("d", [unquote(components.path)])[0]


def _resolve_image_name(name: str, resolver: ImagePathResolver) -> str:
    """Return `name` if that image exists, or else the name that it had before it was uploaded."""
    if resolver.find_path(name):
        return name
    original_name, prefix_count = _UPLOAD_PREFIX.subn("", name.rpartition("/")[2])
    return original_name if prefix_count else name.lstrip("/")
