"""Synthetic stick figures in LSP's format, for the demo and the tests."""

import io
from pathlib import Path

import numpy as np
import scipy.io
from jaxtyping import Float
from PIL import Image, ImageDraw

from deeppose.data.images.files import ImageSize, encode_image
from deeppose.data.readers.lsp import LABEL_FILES, SYNTHETIC_MARKER_FILE
from deeppose.errors import OutputError
from deeppose.geometry import compute_enclosing_box
from deeppose.skeleton import LSP
from deeppose.utils.files import lock_output
from deeppose.utils.outputs import OutputManifest

# For each bone of one side: its start, its end, its length in pixels, and the mean and standard
# deviation in degrees of its outward rotation from its parent bone. The torso points down.
BONES = (
    ("neck", "shoulder", 13, 75, 5),
    ("shoulder", "elbow", 26, -20, 40),
    ("elbow", "wrist", 24, 15, 45),
    ("pelvis", "hip", 8, 85, 5),
    ("hip", "knee", 33, -65, 18),
    ("knee", "ankle", 32, -10, 25),
)
TORSO_LENGTH, HEAD_LENGTH = 42, 22  # pixels
LIMB_COLOURS = {  # by end joint
    "elbow": (225, 60, 50),
    "wrist": (250, 200, 60),
    "knee": (50, 90, 220),
    "ankle": (60, 205, 190),
}
TORSO_COLOUR, HEAD_COLOUR = (235, 235, 235), (235, 160, 200)


def write_figures(
    folder: str | Path, count: int = 1200, seed: int = 0, force: bool = False
) -> Path:
    """Write a data set of synthetic stick figures in LSP's format.

    Args:
        folder: The output directory. It must be new, empty or written by this function.
        count: The number of images. As in LSP, the first half is the training split.
        seed: The random seed.
        force: Whether to overwrite files that have changed since this function wrote them.

    Returns:
        The output directory.

    Example:
        ```python
        dataset = deeppose.load_dataset(deeppose.write_figures("figures", count=200))
        ```
    """
    directory = Path(folder)
    marker_path = directory / SYNTHETIC_MARKER_FILE
    label_path = directory / LABEL_FILES["person-centric"]
    image_paths = [directory / "images" / f"im{index + 1:04d}.jpg" for index in range(count)]
    # The marker file would declare any existing data in the directory to be synthetic.
    if any(directory.glob("[!.]*")) and not marker_path.exists():
        raise OutputError(f"{directory} is not empty; choose a new directory for the figures")
    manifest = OutputManifest("write_figures", directory, force)
    manifest.check_outputs([marker_path, label_path, *image_paths])
    with lock_output(label_path):
        manifest.write_output(marker_path, b"Synthetic figures, drawn by deeppose.\n", sync=False)
        rng = np.random.default_rng(seed)
        joints = np.zeros((3, len(LSP), count))
        for index, path in enumerate(image_paths):
            pose = _sample_pose(rng)
            box = compute_enclosing_box(pose, rng.uniform(0.08, 0.25, 4))
            pose -= box[:2]
            image = _draw_figure(pose, (int(box[2]), int(box[3])), rng)
            manifest.write_output(path, encode_image(image, "JPEG", quality=92), sync=False)
            joints[:2, :, index] = pose.T
        scipy.io.savemat(buffer := io.BytesIO(), {"joints": joints})
        manifest.write_output(label_path, buffer.getvalue(), sync=False)
    return directory


def _sample_pose(rng: np.random.Generator) -> Float[np.ndarray, "14 2"]:
    """Return an LSP pose that faces the camera, so its left side is on the right of the image."""

    def sample_bone(length: float, degrees: float) -> np.ndarray:
        angle = np.radians(degrees)
        return length * rng.uniform(0.9, 1.1) * np.array([np.sin(angle), np.cos(angle)])

    tilt = rng.normal(0, 15)
    torso = {"neck": (np.zeros(2), tilt), "pelvis": (sample_bone(TORSO_LENGTH, tilt), tilt)}
    points = {"neck": np.zeros(2), "head_top": -sample_bone(HEAD_LENGTH, tilt + rng.normal(0, 15))}
    for side, sign in (("left", 1), ("right", -1)):
        chain = dict(torso)  # each joint's position, and the angle of the bone that ends there
        for start, end, length, mean_angle, angle_std in BONES:
            position, angle = chain[start]
            angle += sign * rng.normal(mean_angle, angle_std)
            points[f"{side}_{end}"] = position = position + sample_bone(length, angle)
            chain[end] = position, angle
    return np.array([points[joint] for joint in LSP.joints])


def _draw_figure(
    pose: Float[np.ndarray, "14 2"], size: ImageSize, rng: np.random.Generator
) -> Image.Image:
    background = Image.fromarray(rng.integers(0, 130, (5, 5, 3), np.uint8))
    image = background.resize(size, Image.Resampling.BICUBIC)
    draw, points = ImageDraw.Draw(image), dict(zip(LSP.joints, map(tuple, pose), strict=True))
    torso_joints = ("left_shoulder", "neck", "right_shoulder", "right_hip", "left_hip")
    draw.polygon([points[joint] for joint in torso_joints], TORSO_COLOUR)
    draw.circle(tuple(np.add(points["neck"], points["head_top"]) / 2), HEAD_LENGTH / 2, HEAD_COLOUR)
    for start, end, *_ in BONES:
        for side in ("left", "right") if end in LIMB_COLOURS else ():
            colour = tuple(map(int, np.clip(rng.normal(LIMB_COLOURS[end], 15), 0, 255)))
            draw.line([points[f"{side}_{start}"], points[f"{side}_{end}"]], colour, width=7)
            draw.circle(points[f"{side}_{end}"], 4, colour)
    return image
