"""The benchmarks with Leeds Sports Pose's joints: LSP, LSPET, HR-LSPET and Image Parse."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from deeppose.data.dataset import OBSERVER_CENTRIC, Dataset, People
from deeppose.data.readers.matlab import format_shape, read_poses, read_variable
from deeppose.data.readers.parsing import make_instances
from deeppose.errors import DataError
from deeppose.geometry import compute_enclosing_box
from deeppose.skeleton import LSP

LABEL_FILES = {"person-centric": "joints.mat", OBSERVER_CENTRIC: "joints-OC.mat"}
SYNTHETIC_MARKER_FILE, SYNTHETIC_NAME = "SYNTHETIC.txt", "synthetic figures"
LSP_MARGINS = (0.18,) * 4  # typical margins of a pose in LSP's training images, in pose extents
PARSE_LABEL_FILE = "labels.mat"
PARSE_TRAIN_COUNT = 100  # the remaining images are the test split


def read_lsp(directory: Path, convention: str) -> Dataset:
    """Read LSP or LSPET, whose label files have the same name and differ in the order of axes."""
    path = directory / LABEL_FILES[convention]
    values = read_variable(path, "joints")
    if (
        values.ndim != 3
        or values.shape[:2] not in ((3, 14), (14, 3))
        or values.dtype.kind not in "fiu"
    ):
        raise DataError(
            f"{path}: 'joints' is {format_shape(values)} of {values.dtype}; it must be 3x14xN "
            "(LSP) or 14x3xN (LSPET) numbers"
        )

    image_count = values.shape[2]
    if values.shape[0] == 3:
        # The third value marks occluded joints, whose positions are valid. Images are tight crops.
        benchmark_id, train_count = "lsp", image_count // 2
        poses = values.transpose(2, 1, 0)[..., :2].astype(float)
        instances = make_instances(
            _make_image_paths(directory / "images", image_count, digit_count=4), poses
        )
    else:
        # The third value marks labelled joints; other positions are invalid. Images are uncropped.
        benchmark_id, train_count = "lspet", image_count
        image_paths = _make_image_paths(directory / "images", image_count, digit_count=5)
        poses, mask = values.transpose(2, 0, 1)[..., :2].astype(float), values[:, 2].T == 1
        if not image_paths[0].exists() and (png_paths := _find_png_images(directory, image_count)):
            # HR-LSPET was relabelled, and an unmarked joint may have a valid position.
            benchmark_id, image_paths = "hr-lspet", png_paths
            mask |= (poses > 0).all(axis=-1)
        instances = People(
            image_paths, compute_enclosing_box(poses, np.array(LSP_MARGINS), mask), poses, mask
        )

    train, test = _split_at_index(instances, train_count)
    dataset = Dataset(benchmark_id.upper(), convention, LSP, train, test, benchmark_id=benchmark_id)
    if (directory / SYNTHETIC_MARKER_FILE).exists():
        return replace(dataset, name=SYNTHETIC_NAME, benchmark_id=None, is_synthetic=True)
    return dataset


def read_image_parse(directory: Path, convention: str) -> Dataset:
    """Read Image Parse: 305 full bodies with observer-centric labels."""
    poses = read_poses(directory / PARSE_LABEL_FILE, "ptsAll", len(LSP))
    image_paths = _make_image_paths(directory, len(poses), digit_count=4)
    train, test = _split_at_index(make_instances(image_paths, poses), PARSE_TRAIN_COUNT)
    return Dataset("Image Parse", convention, LSP, train, test, benchmark_id="parse")


def _make_image_paths(directory: Path, image_count: int, digit_count: int) -> tuple[Path, ...]:
    return tuple(directory / f"im{index + 1:0{digit_count}d}.jpg" for index in range(image_count))


def _find_png_images(directory: Path, expected_count: int) -> tuple[Path, ...]:
    """Return HR-LSPET's images. Their numbering has gaps, so they are matched by order."""
    paths = tuple(sorted(directory.glob(f"im{'[0-9]' * 5}.png")))
    if paths and len(paths) != expected_count:
        raise DataError(
            f"{directory} has labels for {expected_count} images and {len(paths)} PNGs, which are "
            "matched by order; extract the complete archive again, into an empty directory"
        )
    return paths


def _split_at_index(instances: People, index: int) -> list[People]:
    """Return the instances before `index`, and the rest."""
    return [instances.take(indices) for indices in np.split(np.arange(len(instances)), [index])]
