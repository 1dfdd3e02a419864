"""CVAT's XML, for images or for video, exported from a job, a task or a project."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from deeppose.data.images.path_resolver import ImagePathResolver
from deeppose.data.images.video import VideoFile
from deeppose.data.readers.frame_cache import cache_frames, format_frame_name
from deeppose.data.readers.instances import (
    XY,
    build_labels,
    collect_joint_names,
    scale_coordinates,
    scale_instance,
)
from deeppose.data.readers.parsing import LabelsByPath, Omission, find_split_names, locate_errors
from deeppose.data.readers.shapes import (
    KEYPOINT_ROLES,
    ImageShapes,
    Role,
    Shape,
    assemble_instances,
    compute_ellipse_corners,
    rotate_box,
)
from deeppose.errors import DataError
from deeppose.joint_names import JointPair

_FRAME_NAME = re.compile(r"frame_(\d{6,})")
_JOINT_ATTRIBUTE = re.compile(r"((key)?point|joint|landmark|(body)?_?part)(_?name)?|name", re.I)
_REPEATED_FRAMES = "frames after a track's last key frame"
_MISSING_FRAMES = (
    "frames with no image; export from CVAT with 'Save images', or put the <source> video beside "
    "the XML file"
)


class _ImageKey(NamedTuple):
    subset: str  # of a project; empty for a job or a task
    name: str


def is_cvat_file(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<annotations" in file.read(4096).replace(b"\0", b"")  # UTF-16 has zero bytes


def read_cvat(path: Path, resolver: ImagePathResolver) -> LabelsByPath:
    """Return the labels under the key `path`, or `path / subset` if the subsets are splits."""
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise DataError(f"{path} is not valid XML ({error}); export it again") from None
    shapes, sizes, omissions = _parse_shapes(path, root)
    with locate_errors(path, "the list of labels"):
        labels = root.iterfind("meta//label")
        declared_joints = [
            label.findtext("name", "") for label in labels if label.findtext("parent")
        ]
        edges = [edge for svg in root.iterfind("meta//label/svg") for edge in _parse_edges(svg)]
    keys = {_resolve_image_name(path, key): key for key in shapes}
    instances, shape_omissions = assemble_instances(
        [
            ImageShapes(path, f"the image {key.name}", name, shapes[key])
            for name, key in keys.items()
        ]
    )
    if not (
        subsets := {keys[instance.image_name].subset for instance in instances if instance.points}
    ):
        return {}

    frame_indices = {
        name: int(match[1])
        for name in dict.fromkeys(instance.image_name for instance in instances)
        if (match := _FRAME_NAME.fullmatch(keys[name].name))
        and not resolver.find_literal_path(name)
    }
    frame_paths, scale = _extract_frames(path, root, frame_indices)
    omissions += shape_omissions + [
        Omission(_MISSING_FRAMES, name)
        for name in frame_indices
        if name not in frame_paths and not resolver.find_path(name)
    ]
    image_sizes = {
        frame_paths.get(name, name): scale_coordinates(sizes[key], scale)
        for name, key in keys.items()
        if key in sizes
    }
    joints = list(dict.fromkeys(declared_joints + collect_joint_names(instances)))
    split_names = sorted(" ".join(find_split_names(subset)) for subset in subsets)
    has_splits = split_names in (["test", "train"], ["train", "val"], ["test", "train", "val"])
    instances_by_split = defaultdict(list)
    for instance in instances:
        if (subset := keys[instance.image_name].subset) in subsets:
            if frame_path := frame_paths.get(instance.image_name):
                instance = scale_instance(instance, scale)._replace(image_name=frame_path)
            instances_by_split[path / subset if has_splits else path].append(instance)
    return {
        split: build_labels(
            path, members, resolver, joints, edges, image_sizes, omissions=omissions
        )
        for split, members in instances_by_split.items()
    }


def _parse_shapes(
    path: Path, root: Element
) -> tuple[dict[_ImageKey, list[Shape]], dict[_ImageKey, XY], list[Omission]]:
    """Return each image's shapes and stated size, and the omitted frames of tracks."""
    shapes = defaultdict[_ImageKey, list[Shape]](list)
    sizes: dict[_ImageKey, XY] = {}
    for image in root.iterfind("image"):
        with locate_errors(path, f"the image {image.get('name', '')}"):
            key = _ImageKey(image.get("subset", ""), image.attrib["name"])
            if key in shapes:
                raise ValueError("two images have this name; export each task separately")
            shapes[key] = [shape for element in image if (shape := _parse_shape(element))]
            sizes[key] = [float(image.get(dimension, 0)) for dimension in ("width", "height")]

    repeated_shapes: list[tuple[_ImageKey, Shape]] = []
    for track in root.iterfind("track"):
        with locate_errors(path, f"track {track.get('id', '')}"):
            for key, shape, is_repeated in _parse_track(track):
                if is_repeated:
                    repeated_shapes.append((key, shape))
                else:
                    shapes[key].append(shape)
    omissions = []
    for key, shape in repeated_shapes:
        if shape.role in KEYPOINT_ROLES:
            omissions.append(Omission(_REPEATED_FRAMES, f"{key.name}: {shape.label}"))
        elif key in shapes:  # a stationary box still bounds the points of a labelled frame
            shapes[key].append(shape)
    return shapes, sizes, omissions


def _parse_track(track: Element) -> Iterator[tuple[_ImageKey, Shape, bool]]:
    """Yield each visible shape, and whether it only repeats the track's last key frame."""
    elements = sorted(track.iterfind("*[@frame]"), key=lambda element: int(element.attrib["frame"]))
    for element in elements:
        element.attrib = track.attrib | element.attrib
    entries = [(element, _parse_shape(element)) for element in elements]
    for _, group in groupby(entries, lambda entry: entry[1] is None):
        segment = [(element, shape) for element, shape in group if shape]
        labelled_count = len(segment)
        # Frames before an `outside` key frame are interpolated towards it, and so may still move.
        is_last = bool(segment) and segment[-1][0] is elements[-1]
        while labelled_count > 1 and not _is_key_frame(segment[labelled_count - 1][0]):
            (_, previous), (_, current) = segment[labelled_count - 2 : labelled_count]
            if not is_last and not {*current.vertices} <= {*previous.vertices}:
                break
            labelled_count -= 1
        for index, (element, shape) in enumerate(segment):
            name = format_frame_name(int(element.attrib["frame"]))
            yield _ImageKey(element.get("subset", ""), name), shape, index >= labelled_count


def _is_key_frame(element: Element) -> bool:
    """Return True if `element` or one of its visible points, which have their own flags, is one."""
    flags = [child.get("keyframe") for child in element.iter() if child.get("outside") != "1"]
    return "1" in flags or "0" not in flags


def _parse_shape(element: Element) -> Shape | None:
    """Return None for a shape that is `outside`, or an element with no position (a tag)."""

    def parse_numbers(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    if element.get("outside") == "1":
        return None
    label, group = element.get("label", ""), element.get("group_id", "0")
    role, degrees = Role.REGION, float(element.get("rotation", 0))
    joints: list[str] = []
    match element.tag:
        case "skeleton":
            points = [point for point in element.iterfind("points") if point.get("outside") != "1"]
            role, joints = Role.SKELETON, [point.attrib["label"] for point in points]
            vertices = [_parse_vertices(point)[0] for point in points]
        case "points":
            role, vertices = Role.SEQUENCE, _parse_vertices(element)
            if len(vertices) == 1:
                role, label = Role.POINT, _find_joint_attribute(element) or label
        case "polyline" | "polygon":
            role = Role.LINE if element.tag == "polyline" else Role.REGION
            vertices = _parse_vertices(element)
        case "box":
            left, top, right, bottom = parse_numbers("xtl", "ytl", "xbr", "ybr")
            role, corners = Role.BOX, [(left, top), (right, bottom)]
            vertices = rotate_box(left, top, right, bottom, degrees) if degrees else [*corners]
        case "ellipse":
            vertices = compute_ellipse_corners(
                parse_numbers("cx", "cy"), parse_numbers("rx", "ry"), degrees
            )
        case "mask":
            left, top, width, height = parse_numbers("left", "top", "width", "height")
            vertices = [(left, top), (left + width, top + height)]
        case "cuboid":
            names = [corner + face for corner in ("tl", "tr", "bl", "br") for face in "12"]
            vertices = [tuple(parse_numbers(f"x{name}", f"y{name}")) for name in names]
        case _:
            return None
    return (
        Shape(role, label, vertices, None if group == "0" else group, joints) if vertices else None
    )


def _find_joint_attribute(element: Element) -> str:
    """Return the joint's name, which projects with one label for all points put in an attribute."""
    values = (
        attribute.text or ""
        for attribute in element.iterfind("attribute")
        if _JOINT_ATTRIBUTE.fullmatch(attribute.get("name", "").replace(" ", "_"))
    )
    return next(values, "").strip()


def _resolve_image_name(path: Path, key: _ImageKey) -> str:
    """Return the name for `ImagePathResolver`. An export keeps its images in `images/SUBSET`."""
    name = "/".join(filter(None, (key.subset, key.name)))
    candidates = [f"images/{name}{suffix}" for suffix in ("", ".PNG", ".png", ".jpg")]
    return next(
        (candidate for candidate in candidates if (path.parent / candidate).is_file()), name
    )


def _extract_frames(
    path: Path, root: Element, frame_indices: dict[str, int]
) -> tuple[dict[str, str], XY]:
    """Return image paths by name, and the label scale, if the <source> video is beside `path`."""
    sources = [source.text for source in root.iterfind("meta//source") if source.text]
    if not frame_indices or len(sources) != 1 or len(root.findall("meta//task")) > 1:
        return {}, (1, 1)
    resolver = ImagePathResolver.from_directory(
        path.parent, path.parent, suffixes=(Path(sources[0]).suffix.lower(),)
    )
    if not (video_path := resolver.find_path(sources[0])):
        return {}, (1, 1)
    video = VideoFile(video_path)
    paths = cache_frames(video_path, frame_indices.values(), video.read_frames)
    return {name: paths[index] for name, index in frame_indices.items()}, video.get_label_scale()


def _parse_vertices(element: Element) -> list[XY]:
    pairs = (pair.split(",") for pair in element.attrib["points"].split(";"))
    return [(float(x), float(y)) for x, y in pairs]


def _parse_edges(svg: Element) -> Iterator[JointPair]:
    """Yield a skeleton's limbs, which CVAT stores as the lines of an escaped SVG drawing."""
    drawing = ElementTree.fromstring(f"<svg>{svg.text or ''}</svg>")
    names = {
        circle.get("data-node-id"): circle.get("data-label-name", "")
        for circle in drawing.iter("circle")
    }
    for line in drawing.iter("line"):
        yield names.get(line.get("data-node-from"), ""), names.get(line.get("data-node-to"), "")
