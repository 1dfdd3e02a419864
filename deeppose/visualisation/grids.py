"""Grids of small images with poses drawn on them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw

from deeppose.data.images.pyramids import ImageSource
from deeppose.skeleton import Skeleton
from deeppose.visualisation.drawing import draw_pose, read_resized_image

TILE_SIZE, TILE_GAP, TITLE_HEIGHT = 214, 6, 28  # in pixels


def render_pose_grid(
    files: Sequence[Path],
    columns: Mapping[str, Float[np.ndarray, "images joints 2"]],
    skeleton: Skeleton,
) -> Image.Image:
    """Return a grid with a row for each of `files`, and a titled column for each set of poses."""
    rows = [
        [render_poses(file, poses[None, row], skeleton, TILE_SIZE) for poses in columns.values()]
        for row, file in enumerate(files)
    ]
    return make_image_grid(list(columns), rows)


def render_poses(
    source: ImageSource,
    poses: Float[np.ndarray, "instances joints 2"],
    skeleton: Skeleton,
    side_length: int,
) -> Image.Image:
    """Return the image with `poses` drawn on it, and its longer side resized to `side_length`."""
    image, scale = read_resized_image(source, side_length, side_length)
    for pose in poses:
        draw_pose(image, pose * scale, skeleton)
    return image


def make_image_grid(titles: Sequence[str], rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    """Arrange images of at most TILE_SIZE pixels a side in columns, under `titles`."""
    stride = TILE_SIZE + TILE_GAP
    grid = Image.new("RGB", (stride * len(titles), TITLE_HEIGHT + stride * len(rows)), "white")
    for column, title in enumerate(titles):
        position = (column + 0.5) * stride, TITLE_HEIGHT / 2
        ImageDraw.Draw(grid).text(position, title, "black", anchor="mm", font_size=18)
        for row, tiles in enumerate(rows):
            left, top = ((stride - length) // 2 for length in tiles[column].size)
            grid.paste(tiles[column], (column * stride + left, TITLE_HEIGHT + row * stride + top))
    return grid
