"""JSON lists with one record for each instance: plain points, or `predict`'s output."""

from pathlib import Path

import numpy as np

from deeppose.data.dataset import MODEL_LABELLED
from deeppose.data.images.files import IMAGE_SUFFIXES
from deeppose.data.images.path_resolver import ImagePathResolver
from deeppose.data.readers.coco import parse_boxes
from deeppose.data.readers.parsing import (
    JsonObject,
    Labels,
    locate_errors,
    make_instances,
    parse_points,
)
from deeppose.data.records import get_joint_names
from deeppose.geometry import MIN_PRESENCE_PROBABILITY
from deeppose.skeleton import Skeleton, resolve_skeleton


def read_point_list(path: Path, records: list[JsonObject], resolver: ImagePathResolver) -> Labels:
    """Read records that have an image's `id` and its points as `kps`."""
    with locate_errors(path, "record 1"):
        if not any(isinstance(point, list) for point in records[0]["kps"]):
            raise ValueError("'kps' must be a list of [x, y]")
    joint_count, image_paths, poses = len(records[0]["kps"]), [], []
    for position, record in enumerate(records, 1):
        with locate_errors(path, f"record {position}"):
            name = str(record["id"])
            image_paths.append(resolver.find_path(name) or path.parent / f"images/{name}.png")
            poses.append(parse_points(record["kps"], joint_count))
    return Labels(Skeleton.from_joint_count(joint_count), make_instances(image_paths, poses))


def read_prediction_records(
    path: Path, records: list[JsonObject], resolver: ImagePathResolver
) -> Labels:
    """Return the `records` of image files. A joint that is predicted absent is unlabelled."""
    with locate_errors(path, "record 1"):
        joint_count, joints = len(records[0]["keypoints"]) // 3, get_joint_names(records[0])
        name = str(records[0].get("skeleton"))
        skeleton = (
            resolve_skeleton(name, joints) if joints else Skeleton.from_joint_count(joint_count)
        )
    image_paths, poses, boxes, image_sizes = [], [], [], {}
    for position, record in enumerate(records, 1):
        with locate_errors(path, f"record {position}"):
            image_path = Path(record["file_name"])  # as it was passed to `predict`
            if "track" in record and image_path.suffix.lower() not in IMAGE_SUFFIXES:
                continue  # a video frame has no image file
            if not image_path.is_file():
                image_path = resolver.resolve_path(record["file_name"])
            image_paths.append(image_path)
            boxes.append(np.maximum(parse_boxes([record])[0], [-np.inf, -np.inf, 1, 1]))
            poses.append(pose := parse_points(record["keypoints"], joint_count))
            presence = np.array(record.get("present", [1] * joint_count), float)
            pose[presence < MIN_PRESENCE_PROBABILITY] = np.nan
            if record.get("image_size"):
                width, height = map(int, record["image_size"])
                image_sizes[image_path] = width, height
    return Labels(
        skeleton,
        make_instances(image_paths, np.reshape(poses, (-1, joint_count, 2)), boxes),
        is_model_labelled=any(record.get("source") == MODEL_LABELLED for record in records),
        image_sizes=image_sizes,
    )
