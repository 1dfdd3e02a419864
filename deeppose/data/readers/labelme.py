"""LabelMe: one JSON file for each image, with named points and the shapes that bound them."""

import base64
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from deeppose.data.images.path_resolver import ImagePathResolver
from deeppose.data.readers.frame_cache import cache_image
from deeppose.data.readers.instances import (
    XY,
    InstanceAnnotation,
    build_labels,
    collect_joint_names,
)
from deeppose.data.readers.parsing import JsonObject, LabelsByPath, locate_errors
from deeppose.data.readers.shapes import (
    ImageShapes,
    Role,
    Shape,
    assemble_instances,
    compute_ellipse_corners,
)

_ROLES = {
    **dict.fromkeys(("point", "points"), Role.SEQUENCE),
    **dict.fromkeys(("line", "linestrip"), Role.LINE),
    **dict.fromkeys(("rectangle", "oriented_rectangle", "rotation"), Role.BOX),
}


def parse_file(path: Path, content: JsonObject) -> ImageShapes:
    with locate_errors(path, location := "the file"):
        shapes = [_parse_shape(shape) for shape in content["shapes"] if shape["points"]]
        size = [float(content.get(key) or 0) for key in ("imageWidth", "imageHeight")]
        return ImageShapes(path, location, str(_resolve_image_path(path, content)), shapes, size)


def merge_files(
    files_by_split: Mapping[Path, Sequence[ImageShapes]],
    get_resolver: Callable[[Path], ImagePathResolver],
) -> LabelsByPath:
    """Return each split's labels. `files_by_split` is keyed by the split's directory."""
    instances, omissions = assemble_instances(
        [file for files in files_by_split.values() for file in files]
    )
    instances = _unify_spelling(instances)
    if not (joints := collect_joint_names(instances)):
        return {}
    labels = {}
    for directory, files in files_by_split.items():
        sizes = {file.image_name: file.size for file in files}
        members = [instance for instance in instances if instance.image_name in sizes]
        labels[directory] = build_labels(
            directory,
            members,
            get_resolver(directory),
            joints,
            image_sizes=sizes,
            omissions=omissions,
        )
    return labels


def _parse_shape(shape: JsonObject) -> Shape:
    vertices: list[XY] = [(float(x), float(y)) for x, y in shape["points"]]
    shape_type = shape.get("shape_type") or ("point" if len(vertices) == 1 else "polygon")
    role = _ROLES.get(shape_type, Role.REGION)
    if role == Role.SEQUENCE and len(vertices) == 1:
        role = Role.POINT
    elif shape_type == "circle":  # the vertices are its centre and a point on its circumference
        vertices = compute_ellipse_corners(vertices[0], [math.dist(*vertices)] * 2)
    return Shape(role, str(shape["label"]).strip(), vertices, shape.get("group_id"))


def _resolve_image_path(path: Path, content: JsonObject) -> Path:
    """Try `imagePath`, then an image moved or renamed along with `path`, then `imageData`."""
    path = path.absolute()
    stated = path.parent / content["imagePath"].replace("\\", "/")
    for candidate in stated, path.with_name(stated.name), path.with_suffix(stated.suffix):
        if candidate.is_file():
            return candidate
    if content.get("imageData"):
        return cache_image(path.stem + stated.suffix, base64.b64decode(content["imageData"]))
    return stated


def _unify_spelling(instances: list[InstanceAnnotation]) -> list[InstanceAnnotation]:
    """Replace variants of a typed name, such as `Nose` and `nose.`, with the most frequent one.

    Nothing is replaced if an instance has two variants, since they then name different joints.
    """
    counts = Counter(name for instance in instances for name in instance.points)
    normalised = {
        name: " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        for name in counts
    }
    if any(
        len({*map(normalised.get, instance.points)}) < len(instance.points)
        for instance in instances
    ):
        return instances
    by_frequency = sorted(counts, key=lambda name: (counts[name], name))
    spellings = {normalised[name]: name for name in by_frequency}
    return [
        instance._replace(
            points={spellings[normalised[name]]: xy for name, xy in instance.points.items()}
        )
        for instance in instances
    ]
