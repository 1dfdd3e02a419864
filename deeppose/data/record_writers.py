"""Serialising prediction records in the JSON formats of `predict`."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deeppose.data.dataset import MODEL_LABELLED
from deeppose.data.readers.coco import PERSON_CATEGORY_ID
from deeppose.data.readers.detections import Detections
from deeppose.data.records import Record
from deeppose.skeleton import Skeleton


def serialise_records(records: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """Yield the text of a JSON list of `records`, one record at a time."""
    yield "["
    for index, record in enumerate(records):
        yield f"{',' if index else ''}\n{json.dumps(record)}"
    yield "\n]\n"


def serialise_pose_map(
    records: Sequence[Record], skeleton: Skeleton, detections: Detections | None = None
) -> str:
    """Return a JSON object from each file name to one pose, with null for absent joints.

    The pose is that of the image's first record, or of its highest-scored one if the boxes came
    from `detections`. `skeleton` is unused; it gives this the signature of `serialise_coco`.
    """
    poses: dict[str, list[list[float] | None]] = {}
    for record in sorted(records, key=lambda r: (r["file_name"], -r["score"] if detections else 0)):
        points = [[x, y] if is_visible else None for x, y, _, is_visible in _list_points(record)]
        poses.setdefault(record["file_name"], points)
    return json.dumps(poses)


def serialise_coco(
    records: Sequence[Record], skeleton: Skeleton, detections: Detections | None = None
) -> str:
    """Return a COCO keypoint file. It keeps the ids of `detections`, so tools can join them."""
    detections = detections or Detections()
    sizes = {record["file_name"]: record["image_size"] for record in records}
    used_ids = set(map(str, detections.image_ids.values()))
    free_ids = (image_id for image_id in itertools.count(1) if str(image_id) not in used_ids)
    input_ids = {name: detections.image_ids.get(Path(name)) for name in sizes}
    image_ids = {name: next(free_ids) if key is None else key for name, key in input_ids.items()}
    annotations = [
        {
            "id": annotation_id,
            "image_id": image_ids[record["file_name"]],
            "category_id": _find_category_id(record, detections),
            **_make_annotation_fields(record),
        }
        for annotation_id, record in enumerate(records, 1)
    ]
    default_name = "person" if skeleton.is_human else skeleton.name
    limb_joints = [skeleton.get_joint_indices(limb.start + limb.end) for limb in skeleton.limbs]
    categories = [
        {
            "id": category_id,
            "name": detections.category_names.get(str(category_id), default_name),
            "keypoints": skeleton.joints,
            "skeleton": [[index + 1 for index in pair] for pair in limb_joints if len(pair) == 2],
        }
        for category_id in dict.fromkeys(entry["category_id"] for entry in annotations)
        or [PERSON_CATEGORY_ID]
    ]
    return json.dumps(
        {
            "info": {"description": "poses predicted by deeppose", "source": MODEL_LABELLED},
            "categories": categories,
            "images": [
                {"id": image_ids[name], "file_name": name, "width": width, "height": height}
                for name, (width, height) in sizes.items()
            ],
            "annotations": annotations,
        }
    )


def serialise_coco_results(
    records: Iterable[Record],
    skeleton: Skeleton,
    image_ids: Mapping[Path, Any],
    detections: Detections | None = None,
) -> Iterator[str]:
    """Yield the text of a COCO results list. A joint of `skeleton` that a record lacks is zero.

    The entries have no "bbox", since pycocotools would then take their areas from it.
    """
    # People are category 1 whatever the detector calls them. Other subjects keep their box's id.
    detections = detections if detections and not skeleton.is_human else Detections()
    return serialise_records(
        {
            "image_id": image_ids[Path(record["file_name"])],
            "category_id": _find_category_id(record, detections),
            "keypoints": np.nan_to_num(record.convert_keypoints(skeleton)).ravel().tolist(),
            "score": record["score"],
        }
        for record in records
    )


def _make_annotation_fields(record: Record) -> dict[str, Any]:
    """Return the fields of a COCO annotation other than its ids."""
    points = [
        [x, y, 2 * is_visible] if confidence else [0, 0, 0]
        for x, y, confidence, is_visible in _list_points(record)
    ]
    tight_box = record.tight_box.round(3)
    return {
        "keypoints": [value for point in points for value in point],
        "num_keypoints": sum(visibility > 0 for _, _, visibility in points),
        "bbox": tight_box.tolist(),
        "area": round(float(tight_box[2:].prod()), 3),
        "iscrowd": 0,
        "score": record["score"],
    }


def _find_category_id(record: Record, detections: Detections) -> Any:
    """Return the category id of the box in `detections` that `record` was predicted from."""
    if (path := Path(record["file_name"])) not in detections.boxes:
        return PERSON_CATEGORY_ID
    distances = np.abs(np.subtract(detections.boxes[path], record["bbox"])).sum(axis=1)
    # A NaN box is the full image.
    category_id = detections.category_ids[path][np.nan_to_num(distances, nan=1).argmin()]
    return PERSON_CATEGORY_ID if category_id is None else category_id


def _list_points(record: Record) -> list[list[Any]]:
    """Return [x, y, confidence, is_visible] for each joint."""
    points, visibility = (
        np.reshape(record["keypoints"], (-1, 3)).tolist(),
        record.visible_mask.tolist(),
    )
    return [[*point, is_visible] for point, is_visible in zip(points, visibility, strict=True)]
