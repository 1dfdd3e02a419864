"""Buffy Stickmen 3.0, with the ten joints that are distributed with Yang and Ramanan's code."""

from pathlib import Path

import numpy as np

from deeppose.data.dataset import WHOLE_IMAGE, Dataset, People
from deeppose.data.readers.lsp import LSP_MARGINS
from deeppose.data.readers.matlab import read_poses, read_variable
from deeppose.data.readers.parsing import locate_errors, make_instances
from deeppose.errors import DataError
from deeppose.geometry import compute_enclosing_box
from deeppose.skeleton import BUFFY
from deeppose.utils.text import read_text

TRAIN_EPISODES, TEST_EPISODES = (3, 4), (2, 5, 6)
STICKS_FILE, JOINTS_FILE = "data/buffy_s5e{}_sticks.txt", "labels/buffy_s5e{}_labels.mat"
LABEL_FILE, DETECTIONS_FILE = STICKS_FILE.format(2), "techrep2010_buffy_results.mat"
VALUES_PER_FRAME = 25  # in STICKS_FILE: the frame index, then both end points of six sticks
# The initial box's side length and downward offset, in widths of the detected window. They give
# the shoulders that the detections' authors estimated the same position as in FLIC's boxes.
BOX_SCALE, BOX_OFFSET = 1.7, 0.47

BoxesByFrame = dict[tuple[int, int], np.ndarray]  # by episode and frame index


def read_buffy(directory: Path, convention: str) -> Dataset:
    detected_boxes = _read_detected_boxes(_require_file(directory / DETECTIONS_FILE))
    train, test = (
        People.join([_read_episode(directory, episode, detected_boxes) for episode in episodes])
        for episodes in (TRAIN_EPISODES, TEST_EPISODES)
    )
    return Dataset(
        "Buffy",
        convention,
        BUFFY,
        train,
        test,
        boxes_identify_instances=False,
        benchmark_id="buffy",
    )


def _read_episode(directory: Path, episode: int, detected_boxes: BoxesByFrame) -> People:
    sticks_path, joints_path = (
        _require_file(directory / name.format(episode)) for name in (STICKS_FILE, JOINTS_FILE)
    )
    poses, tokens = read_poses(joints_path, "labels", len(BUFFY)), read_text(sticks_path).split()
    index_tokens = tokens[::VALUES_PER_FRAME]
    are_indices_valid = all(token.isdecimal() and len(token) <= 6 for token in index_tokens)
    if len(tokens) != VALUES_PER_FRAME * len(poses) or not are_indices_valid:
        raise DataError(
            f"{sticks_path} does not list the {len(poses)} frames of {joints_path.name}, each with "
            "six sticks; use the data set's original files"
        )
    frame_indices = list(map(int, index_tokens))
    image_directory = directory / "images" / f"buffy_s5e{episode}_original"
    image_paths = [image_directory / f"{index:06d}.jpg" for index in frame_indices]
    if episode in TRAIN_EPISODES:  # these have no detections
        return make_instances(
            image_paths, poses, compute_enclosing_box(poses, np.array(LSP_MARGINS))
        )
    boxes = [detected_boxes.get((episode, index), WHOLE_IMAGE) for index in frame_indices]
    return make_instances(image_paths, poses, boxes)


def _read_detected_boxes(path: Path) -> BoxesByFrame:
    """Return an initial box from the top-scoring upper-body window of each frame that has one."""
    boxes = {}
    with locate_errors(path, "an entry of 'techrep2010_buffy'"):
        for frame in read_variable(path, "techrep2010_buffy").ravel():
            if frame["stickmen"].size:
                best = max(frame["stickmen"].ravel(), key=lambda window: window["detscore"].item())
                low, high = best["det"].reshape(2, 2).astype(float)
                width = high[0] - low[0]
                centre, size = (low + high) / 2 + (0, BOX_OFFSET * width), BOX_SCALE * width
                key = frame["episode"].item(), frame["frame"].item()
                boxes[key] = np.r_[centre - size / 2, size, size]
    return boxes


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise DataError(
            f"{path} is missing; use the complete BUFFY directory of Yang and Ramanan's "
            "pose-release 1.3"
        )
    return path
