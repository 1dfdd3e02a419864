"""Initial boxes from a detector's COCO results, or from a COCO label file."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from deeppose.data.readers.coco import PERSON_CATEGORY_ID, parse_boxes
from deeppose.data.readers.coco_results import CocoResults, match_images, parse_results
from deeppose.data.readers.parsing import JsonObject, locate_errors, read_json
from deeppose.errors import DataError
from deeppose.geometry import pad_boxes
from deeppose.skeleton import Skeleton

logger = logging.getLogger(__name__)

MIN_BOX_SCORE = 0.5  # the default threshold on a detection's score
YOLO_PERSON_CATEGORY_ID = 0
_PERSON_NAME = re.compile(
    r"(person|people|human|pedestrian|rider|player|athlete|worker|adult|child|man|woman)s?"
)


@dataclass(frozen=True, eq=False)
class Detections:
    """The boxes of a file by image path. `category_ids` and `scores` have one item for each box."""

    # Padded; NaN, which means the full image, for an annotation that has keypoints and no box.
    boxes: Mapping[Path, Sequence[np.ndarray]] = field(default_factory=dict)
    category_ids: Mapping[Path, Sequence[Any]] = field(default_factory=dict)  # None if absent
    image_ids: Mapping[Path, Any] = field(default_factory=dict)  # where the file has them
    category_names: Mapping[str, str] = field(default_factory=dict)  # by id, as text
    scores: Mapping[Path, Sequence[float]] = field(default_factory=dict)


def read_detections(
    path: Path,
    image_paths: Sequence[Path],
    skeleton: Skeleton,
    min_score: float = MIN_BOX_SCORE,
    paths_by_id: Mapping[str, Path] | None = None,
) -> Detections:
    """Return the boxes in `image_paths` that score at least `min_score` and suit `skeleton`.

    `paths_by_id` resolves the `image_id` of a box that has no file name. Without it, the id is
    taken as the image's name.
    """
    if not path.is_file():
        raise DataError(f"{path}: no such file; pass a COCO JSON file of boxes as `box`")
    results = parse_results(path, read_json(path))
    with locate_errors(path, "the file"):
        selected_ids = _select_categories(path, results, skeleton)
    names, accepted, low_score_names, empty_box_names = [], [], [], []
    for position, entry in enumerate(results.entries, 1):
        with locate_errors(path, f"box {position}"):
            if not (name := results.get_image_name(entry)):
                name = str(entry["image_id"])
                if paths_by_id and name in paths_by_id:
                    name = str(paths_by_id[name].absolute())
                elif paths_by_id and name.isdecimal():
                    continue  # the id of another image, even if it resembles the name of a file
            names.append(name)
            if entry.get("iscrowd") or str(entry.get("category_id")) not in selected_ids:
                continue
            if not np.isfinite(score := float(entry.get("score", 1))):
                raise ValueError(f"its score is {score}")
            if "keypoints" not in entry and "bbox" not in entry:
                raise KeyError("bbox")
            if score < min_score:
                low_score_names.append(name)
            elif np.isfinite(box := parse_boxes([entry])[0]).all() or any(
                entry.get("keypoints") or ()
            ):
                accepted.append((name, box, entry))
            else:
                empty_box_names.append(name)
    side_lengths = [box[2:].max() for _, box, _ in accepted if np.isfinite(box).all()]
    if side_lengths and max(side_lengths) <= 1:
        raise DataError(
            f"{path} has no box larger than a pixel, as if its coordinates ran from 0 to 1; "
            "write x, y, width and height in pixels"
        )

    id_by_name = {str(image.get("file_name")): image["id"] for image in results.images.values()}
    matches = match_images([*id_by_name, *names], image_paths, path)
    image_ids = {matches[name]: value for name, value in id_by_name.items() if name in matches}
    boxes, category_ids, scores = defaultdict(list), defaultdict(list), defaultdict(list)
    for name, box, entry in accepted:
        if image_path := matches.get(name):
            boxes[image_path].append(pad_boxes(box))
            category_ids[image_path].append(entry.get("category_id"))
            scores[image_path].append(float(entry.get("score", 1)))
            if "image_id" in entry:
                image_ids.setdefault(image_path, entry["image_id"])
    if not boxes:
        condition = f" with a score of {min_score} or more" if low_score_names else ""
        raise DataError(
            f"{path} has no person{condition} in these images; "
            "check its 'file_name' or 'image_id' entries"
        )
    for reason, image_names in (
        (f'score under {min_score}; `format="coco"` keeps them', low_score_names),
        ("have no width and height", empty_box_names),
    ):
        if box_count := sum(name in matches for name in image_names):
            logger.warning(f"{path}: left out {box_count} box(es) that {reason}")
    category_names = {
        key: str(category["name"])
        for key, category in results.categories.items()
        if "name" in category
    }
    return Detections(dict(boxes), dict(category_ids), image_ids, category_names, dict(scores))


def _select_categories(path: Path, results: CocoResults, skeleton: Skeleton) -> set[str]:
    """Return the ids, as text, of the categories that a model of `skeleton` applies to."""
    used_ids = {str(entry.get("category_id")) for entry in results.entries}
    if used_ids <= {str(None)}:
        return used_ids
    categories = results.categories or {key: {"name": key} for key in sorted(used_ids)}
    if matching_ids := {
        key for key in categories if _is_skeleton_category(categories[key], skeleton)
    }:
        return matching_ids
    if not skeleton.is_human and len(used_ids) == 1:
        return used_ids
    if skeleton.is_human and not results.categories:
        # COCO's numbering has no 0, so a file that uses it has YOLO's.
        for person_id in map(str, (YOLO_PERSON_CATEGORY_ID, PERSON_CATEGORY_ID)):
            if person_id in used_ids:
                return {person_id}
    expected_name = "person" if skeleton.is_human else skeleton.name
    names = ", ".join(str(category.get("name")) for category in categories.values())
    raise DataError(
        f"{path} has the categories [{names}], and none is known to be '{expected_name}'; use that "
        "name under 'categories', or keep only one category's boxes and remove 'category_id'"
    )


def _is_skeleton_category(category: JsonObject, skeleton: Skeleton) -> bool:
    name = str(category.get("name")).strip().lower()
    if name == skeleton.name.lower() or tuple(category.get("keypoints") or ()) == skeleton.joints:
        return True
    return skeleton.is_human and bool(_PERSON_NAME.fullmatch(name))
