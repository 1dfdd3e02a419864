"""COCO keypoint JSON, and its WholeBody and CrowdPose variants."""

import logging
from collections.abc import Container, Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from deeppose.data.annotations import CocoAnnotations
from deeppose.data.dataset import MODEL_LABELLED, People
from deeppose.data.images.path_resolver import ImagePathResolver
from deeppose.data.readers.parsing import (
    JsonObject,
    Labels,
    locate_errors,
    parse_batch,
    parse_points,
)
from deeppose.data.readers.wholebody import WHOLEBODY, has_wholebody_points, merge_keypoints
from deeppose.errors import DataError
from deeppose.geometry import compute_bounds, convert_xywh_to_corners, pad_boxes
from deeppose.joint_names import JointPair, match_joints
from deeppose.sigmas import is_crowdpose
from deeppose.skeleton import COCO, Skeleton, check_joint_count, resolve_skeleton

logger = logging.getLogger(__name__)

PERSON_CATEGORY_ID = 1
CROWDPOSE_AREA_RATIO = 0.53  # CrowdPose has no `area`; its evaluator uses this fraction of the box
BOUNDS_TOLERANCE = 1.01  # pixels: exporters round boxes, or add 1 to the width and height
# A drawn box rarely equals its pose's bounds; above this fraction, an exporter computed them.
MAX_BOUNDS_FRACTION = 0.2

EntriesById = dict[str, JsonObject]  # ids are converted to text, since tools use both types


def read_coco(path: Path, content: JsonObject, resolver: ImagePathResolver) -> Labels:
    """Return the labels in `content`, which is the parsed file `path`."""
    skeleton, categories = _parse_categories(path, content)
    with locate_errors(path, "an entry of 'images'"):
        images = index_entries(path, content, "images", "file_name")
        paths = {key: resolver.resolve_path(image["file_name"]) for key, image in images.items()}
        image_sizes = {
            paths[key]: size
            for key, image in images.items()
            if min(
                size := (
                    round(float(image.get("width") or 0)),
                    round(float(image.get("height") or 0)),
                )
            )
            > 0
        }
    stated = parse_batch(
        path,
        "annotation",
        content["annotations"],
        lambda entries: _parse_annotations(entries, skeleton, categories, paths),
    )
    annotations, mask = _complete_annotations(stated), stated.has_keypoints_mask
    poses, boxes = stated.poses[mask], stated.boxes[mask]
    image_paths = tuple(paths[image_id] for image_id in stated.image_ids[mask])
    labelled_mask, info = np.isfinite(poses[..., 0]), content.get("info")
    return Labels(
        skeleton,
        People(image_paths, pad_boxes(boxes), poses, labelled_mask, annotations.areas[mask]),
        is_model_labelled=isinstance(info, dict) and info.get("source") == MODEL_LABELLED,
        image_sizes=image_sizes,
        annotations=annotations,
        boxes_from_labels=_has_label_bounds(boxes, poses),
    )


def parse_boxes(entries: list[JsonObject]) -> Float[np.ndarray, "entries 4"]:
    """Return each `bbox`, or NaN if it is absent, which some tools write as a box of zero size."""
    boxes = np.array(
        [entry.get("bbox") or (0, 0, 0, 0) for entry in entries] or np.zeros((0, 4)), float
    )
    if boxes.shape[1:] == (4,):
        boxes[np.isnan(boxes).all(axis=1)] = 0
    if boxes.shape[1:] != (4,) or not np.isfinite(boxes).all() or (boxes[:, 2:] < 0).any():
        raise ValueError(f"the box {entries[0].get('bbox')} is not x, y, width, height")
    return np.where(boxes[:, 2:].any(axis=1, keepdims=True), boxes, np.nan)


def index_entries(
    path: Path, content: JsonObject, list_key: str, name_key: str = "name"
) -> EntriesById:
    """Return `content[list_key]` by id. Entries may share an id only if their `name_key` agrees."""
    entries: EntriesById = {}
    for entry in content.get(list_key, ()):
        first = entries.setdefault(str(entry["id"]), entry)
        if first.get(name_key) != entry.get(name_key):
            raise DataError(
                f"{path}: the {list_key} '{first.get(name_key)}' and '{entry.get(name_key)}' both "
                f"have the id {entry['id']}; make the ids unique, and update the annotations"
            )
    return entries


def _parse_annotations(
    entries: list[JsonObject], skeleton: Skeleton, categories: EntriesById, paths: dict[str, Path]
) -> CocoAnnotations:
    """Parse the `entries` that belong to one of `categories`. `paths` are the images by id.

    The values are as the file states them: an absent box is NaN, and an absent area is 0.
    """
    default_id = min(categories)
    entries = [
        entry for entry in entries if str(entry.get("category_id", default_id)) in categories
    ]
    if skeleton is WHOLEBODY:  # `num_keypoints` counts only the body's points
        entries = [
            entry | {"keypoints": merge_keypoints(entry), "num_keypoints": None}
            for entry in entries
        ]
    image_ids = [str(entry["image_id"]) for entry in entries]
    if unknown_ids := set(image_ids) - paths.keys():
        raise ValueError(f"no image has the id {min(unknown_ids)}")
    return CocoAnnotations(
        joints=skeleton.joints,
        images=paths,
        categories={key: str(category.get("name") or "") for key, category in categories.items()},
        image_ids=np.array(image_ids, object),
        category_ids=np.array(
            [str(entry.get("category_id", default_id)) for entry in entries], object
        ),
        poses=_parse_poses(entries, len(skeleton)),
        boxes=parse_boxes(entries),
        areas=np.array([float(entry.get("area") or 0) for entry in entries]),
        crowds=np.array([int(entry.get("iscrowd") or 0) for entry in entries], bool),
        ignored=np.array([entry.get("num_keypoints") == 0 for entry in entries], bool),
    )


def _parse_poses(
    entries: list[JsonObject], joint_count: int
) -> Float[np.ndarray, "entries joints 2"]:
    zeros = [0] * (3 * joint_count)
    keypoint_lists = [entry.get("keypoints") or zeros for entry in entries]
    if all(
        len(values) == len(zeros) and not isinstance(values[0], list) for values in keypoint_lists
    ):
        # Fast path: flat (x, y, visibility) triples are converted in one call.
        flat = np.fromiter(chain.from_iterable(keypoint_lists), float, len(entries) * len(zeros))
        points = flat.reshape(-1, joint_count, 3)
        poses = np.where(points[..., 2:] > 0, points[..., :2], np.nan)
    else:
        poses = np.array([parse_points(values, joint_count) for values in keypoint_lists])
    poses[~np.isfinite(poses[..., 0] + poses[..., 1])] = np.nan
    return poses


def _complete_annotations(stated: CocoAnnotations) -> CocoAnnotations:
    """Supply what OKS needs: an absent box is the pose's bounds, and an absent area the box's."""
    labelled_mask, boxes = np.isfinite(stated.poses[..., 0]), stated.boxes.copy()
    absent_mask = np.isnan(boxes[:, 0])
    bounds = compute_bounds(stated.poses[absent_mask], labelled_mask[absent_mask])
    low, high = np.nan_to_num(bounds, posinf=0, neginf=0)
    boxes[absent_mask] = np.hstack([low, high - low])
    area_ratio = CROWDPOSE_AREA_RATIO if is_crowdpose(stated.joints) else 1
    return replace(
        stated,
        boxes=boxes,
        areas=np.where(stated.areas > 0, stated.areas, area_ratio * boxes[:, 2] * boxes[:, 3]),
        # Some tools leave `num_keypoints` at 0 in every annotation, and then it has no meaning.
        ignored=~labelled_mask.any(axis=1) | (stated.ignored & ~stated.ignored.all()),
    )


def _has_label_bounds(
    boxes: Float[np.ndarray, "instances 4"], poses: Float[np.ndarray, "instances joints 2"]
) -> bool:
    """Return True if the `boxes` that are not NaN were computed as the bounds of `poses`."""
    poses = np.asfortranarray(poses)  # so that NumPy's inner loops run over the instances
    pose_corners = np.stack(compute_bounds(poses, np.isfinite(poses[..., 0])), axis=1)
    differences = np.abs(convert_xywh_to_corners(boxes) - pose_corners)
    equal_count = (differences <= BOUNDS_TOLERANCE).all(axis=(1, 2)).sum()
    return bool(equal_count > MAX_BOUNDS_FRACTION * np.isfinite(boxes[:, 0]).sum())


def _parse_categories(path: Path, content: JsonObject) -> tuple[Skeleton, EntriesById]:
    """Return the file's skeleton, and the categories whose annotations use it."""
    with locate_errors(path, "the list of categories"):
        categories = index_entries(path, content, "categories")
        named_ids = [key for key, category in categories.items() if category.get("keypoints")]
    if named_ids:
        skeleton = _parse_named_skeleton(
            path, [categories[key] for key in named_ids], content["annotations"]
        )
        category_ids = named_ids + _find_other_categories(
            path, content["annotations"], named_ids, len(skeleton)
        )
    else:
        skeleton, category_ids = _infer_numbered_skeleton(path, categories, content["annotations"])
    return skeleton, {key: categories.get(key, {}) for key in category_ids}


def _parse_named_skeleton(
    path: Path, categories: list[JsonObject], entries: list[JsonObject]
) -> Skeleton:
    with locate_errors(path, "the list of categories"):
        if len({tuple(category["keypoints"]) for category in categories}) != 1:
            raise DataError(f"{path}: the categories must have the same list of 'keypoints'")
        joints = tuple(map(str, categories[0]["keypoints"]))
        check_joint_count(len(joints), path)
        name, edges = categories[0].get("name") or "unnamed", categories[0].get("skeleton") or []
        skeleton = resolve_skeleton(str(name), joints, _parse_limbs(path, joints, edges))
    with locate_errors(path, "the annotation list"):
        is_extended = skeleton.canonical_joints == COCO.joints and any(
            map(has_wholebody_points, entries)
        )
    return WHOLEBODY if is_extended or skeleton.joints == WHOLEBODY.joints else skeleton


def _find_other_categories(
    path: Path, entries: list[JsonObject], named_ids: Container[str], joint_count: int
) -> list[str]:
    """Return the ids of categories that name no points, but whose annotations fit the skeleton."""
    with locate_errors(path, "the annotation list"):
        lengths = {
            str(entry["category_id"]): len(entry["keypoints"])
            for entry in entries
            if "category_id" in entry
            and str(entry["category_id"]) not in named_ids
            and any(entry.get("keypoints") or ())
        }
    if mismatched_ids := [key for key, length in lengths.items() if length != 3 * joint_count]:
        logger.warning(
            f"{path}: categories [{', '.join(mismatched_ids)}] are left out, because they do not "
            f"have {joint_count} points; put them in a separate file"
        )
    return [key for key in lengths if key not in mismatched_ids]


def _infer_numbered_skeleton(
    path: Path, categories: Iterable[str], entries: list[JsonObject]
) -> tuple[Skeleton, list[str]]:
    """Return a numbered skeleton, and the ids of the categories whose annotations have points."""
    with locate_errors(path, "the annotation list"):
        if not (entries := [entry for entry in entries if entry.get("keypoints")]):
            raise DataError(f"{path} has no 'keypoints'; pass a COCO keypoint file")
        values = entries[0]["keypoints"]
        is_nested = any(isinstance(value, list) for value in values)
        if not is_nested and (len(values) % 3 or max(flag or 0 for flag in values[2::3]) > 3):
            raise DataError(
                f"{path}: the points are unnamed and are not (x, y, visibility) triples, so their "
                "count is ambiguous; list their names as the category's 'keypoints'"
            )
        default_id = min(categories, default=PERSON_CATEGORY_ID)
        category_ids = dict.fromkeys(str(entry.get("category_id", default_id)) for entry in entries)
    check_joint_count(joint_count := len(values) if is_nested else len(values) // 3, path)
    return Skeleton.from_joint_count(joint_count), list(category_ids)


def _parse_limbs(path: Path, joints: tuple[str, ...], edge_list: list[Any]) -> list[JointPair]:
    edges = np.array(edge_list, int).reshape(-1, 2)
    edges -= 0 if (edges == 0).any() else 1  # COCO's indices start at 1, and some tools' at 0
    valid_mask = ((edges >= 0) & (edges < len(joints))).all(axis=1)
    limbs = [(joints[start], joints[end]) for start, end in edges[valid_mask]]
    if valid_mask.all():
        return limbs
    problem = f"{path}: {(~valid_mask).sum()} limb(s) have an index beyond the {len(joints)} joints"
    if not is_crowdpose(joints):
        logger.warning(f"{problem}, and are left out")
        return limbs
    # CrowdPose copies COCO's limb list, so even its in-range indices connect unrelated joints.
    logger.warning(f"{problem}; the limbs of the arms and legs are used instead")
    names = {
        COCO.joints[coco_index]: joints[index]
        for coco_index, index in match_joints(COCO.joints, joints).items()
    }
    ends = [limb.start + limb.end for limb in COCO.limbs]
    return [(names[pair[0]], names[pair[1]]) for pair in ends if len(pair) == 2]
