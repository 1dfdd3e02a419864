"""Frames Labeled In Cinema: FLIC and FLIC-full."""

from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int

from deeppose.data.dataset import Dataset
from deeppose.data.readers.matlab import read_variable
from deeppose.data.readers.parsing import locate_errors, make_instances
from deeppose.data.split_hashing import SAME_SHOT_FRAME_COUNT
from deeppose.geometry import compute_centre_and_size
from deeppose.skeleton import FLIC

LABEL_FILE = "examples.mat"
JOINT_COLUMNS = [0, 1, 2, 3, 4, 5, 6, 9, 12, 13, 16]  # of the 29 in `coords`, in FLIC.joints' order
BOX_SCALE = 2.6  # the initial box's side length, in heights of the detected torso

# For each convention, the body parts whose left and right are swapped if a person faces away.
SWAPPED_BODY_PARTS = {
    "modec": ("shoulder", "elbow", "wrist"),
    "modec-hips": ("shoulder", "elbow", "wrist", "hip"),
    "raw": (),
}


def read_flic(directory: Path, convention: str) -> Dataset:
    path = directory / LABEL_FILE
    examples = read_variable(path, "examples").ravel()

    def stack_field(name: str, *shape: int) -> np.ndarray:
        with locate_errors(path, f"the field '{name}' of 'examples'"):
            return np.stack(list(examples[name])).reshape(len(examples), *shape)

    poses = stack_field("coords", 2, 29).transpose(0, 2, 1)[:, JOINT_COLUMNS].astype(float)
    instances = make_instances(
        [directory / "images" / str(name) for name in stack_field("filepath")],
        _swap_sides(poses, SWAPPED_BODY_PARTS[convention]),
        _compute_initial_boxes(stack_field("torsobox", 4).astype(float)),
    )
    name, train_mask, test_mask = "FLIC", stack_field("istrain") == 1, stack_field("istest") == 1
    if is_full := "isbad" in (examples.dtype.names or ()):
        frame_indices = stack_field("currframe").astype(int)
        leaked_mask = _make_same_shot_mask(stack_field("moviename"), frame_indices, test_mask)
        name, train_mask = "FLIC-full", (stack_field("isbad") == 0) & ~leaked_mask
    train, test = (
        instances.take(np.flatnonzero(mask)) for mask in (train_mask & ~test_mask, test_mask)
    )
    return Dataset(
        name, convention, FLIC, train, test, benchmark_id="flic-full" if is_full else "flic"
    )


def _compute_initial_boxes(
    torsos: Float[np.ndarray, "instances 4"],
) -> Float[np.ndarray, "instances 4"]:
    """Enlarge detected `torsos` (x1, y1, x2, y2) to square boxes (x, y, width, height)."""
    centre, size = compute_centre_and_size(
        np.hstack([torsos[:, :2], torsos[:, 2:] - torsos[:, :2]])
    )
    box_size = BOX_SCALE * size[:, [1, 1]]
    return np.hstack([centre - box_size / 2, box_size])


def _swap_sides(
    poses: Float[np.ndarray, "instances joints 2"], body_parts: tuple[str, ...]
) -> Float[np.ndarray, "instances joints 2"]:
    """Swap left and right of `body_parts` if every left arm joint has smaller x than the right."""
    arm = FLIC.get_joint_indices(("left_shoulder", "left_elbow", "left_wrist"))
    swapped_poses = poses[:, FLIC.flip_indices]
    facing_away_mask = np.all(poses[:, arm, 0] < swapped_poses[:, arm, 0], axis=1, keepdims=True)
    joint_mask = np.array([joint.endswith(body_parts) for joint in FLIC.joints])
    return np.where((facing_away_mask & joint_mask)[..., None], swapped_poses, poses)


def _make_same_shot_mask(
    movies: np.ndarray,
    frame_indices: Int[np.ndarray, " instances"],
    test_mask: Bool[np.ndarray, " instances"],
) -> Bool[np.ndarray, " instances"]:
    """Return True for frames within SAME_SHOT_FRAME_COUNT of a test frame of the same movie."""
    mask = np.zeros(len(frame_indices), bool)
    for movie, frame_index in zip(movies[test_mask], frame_indices[test_mask], strict=True):
        mask |= (movies == movie) & (np.abs(frame_indices - frame_index) <= SAME_SHOT_FRAME_COUNT)
    return mask
