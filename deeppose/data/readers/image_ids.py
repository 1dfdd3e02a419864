"""The COCO ids of image files: from a file that lists the images, or from the files' names."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from deeppose.data.readers.coco import index_entries
from deeppose.data.readers.coco_results import COCO_NAME_PREFIX, match_images
from deeppose.data.readers.parsing import locate_errors, read_json
from deeppose.errors import DataError

logger = logging.getLogger(__name__)


def read_image_info(path: Path, image_paths: Sequence[Path]) -> dict[Path, Any]:
    """Return the id of each of `image_paths` that the COCO file `path` lists under "images"."""
    if not path.is_file():
        raise DataError(f"{path}: no such file; pass a COCO JSON file of images as `image_info`")
    if not isinstance(content := read_json(path), dict) or not content.get("images"):
        raise DataError(f"{path} has no 'images'; pass COCO's image_info file, or a label file")
    with locate_errors(path, "an entry of 'images'"):
        images = index_entries(path, content, "images", "file_name").values()
        ids_by_name = {str(image["file_name"]): image["id"] for image in images}
    matches = match_images(ids_by_name, image_paths, path)
    if not matches:
        raise DataError(f"{path} lists none of these images; check its 'file_name' entries")
    if missing_count := len(ids_by_name) - len(matches):
        logger.warning(f"{missing_count} image(s) that {path} lists are not among the inputs")
    if unlisted_count := len(image_paths) - len(matches):
        logger.info(f"skipping {unlisted_count} image(s) that {path} does not list")
    return {image_path: ids_by_name[name] for name, image_path in matches.items()}


def complete_image_ids(
    image_paths: Sequence[Path], known_ids: Mapping[Path, Any]
) -> dict[Path, Any]:
    """Return the id of each of `image_paths`: that in `known_ids`, or the number in its name."""
    image_ids: dict[Path, Any] = {}
    paths_by_id: dict[str, Path] = {}
    for path in image_paths:
        match = re.fullmatch(rf"(?:{COCO_NAME_PREFIX})?(\d+)", path.stem)
        if (image_id := known_ids.get(path, match and int(match[1]))) is None:
            raise DataError(
                f"{path} has no COCO image id in its name; "
                "pass a COCO file that lists the images as `image_info`"
            )
        if (first_path := paths_by_id.setdefault(str(image_id), path)) != path:
            raise DataError(f"{first_path} and {path} both have the id {image_id}; remove one")
        image_ids[path] = image_id
    return image_ids
