"""Galleries of a model's best, typical and worst poses, with the input crops of each stage."""

import jax
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageOps

from deeppose import geometry
from deeppose.crops import crop_images
from deeppose.data.images.pyramids import load_pyramids
from deeppose.evaluation.metrics import compute_normalised_errors
from deeppose.reports.plots import apply_report_style
from deeppose.reports.sources import ModelPredictions
from deeppose.utils.text import replace_unprintable
from deeppose.visualisation.drawing import draw_pose

GALLERY_SIZE = 3  # instances
TILE_SIZE, TILE_SPACING = 224, 4  # pixels
LABEL_COLOUR, PREDICTION_COLOUR = "#00e5ff", "#ff2d55"
CAPTION = (
    "For each instance: the labels, then each stage's pose beside its input crops. "
    "In a crop, the ring is the label and the dot is the stage's prediction. "
    "Errors are means over the joints, in torso diameters, each capped at 1."
)

_crop_images = jax.jit(crop_images, static_argnames="size")


def make_galleries(model: ModelPredictions) -> dict[str, Figure]:
    """Return the "best", "typical" and "worst" galleries, by the last stage's mean test error."""
    instances = model.test.instances
    errors = compute_normalised_errors(model.test.poses[:, -1], instances, model.metadata.skeleton)
    mean_errors = {
        row: np.nanmean(joint_errors)
        for row, joint_errors in enumerate(np.minimum(errors, 1))
        if np.isfinite(joint_errors).any()
    }
    ranking = sorted(mean_errors, key=mean_errors.__getitem__)
    rows_by_category = {
        "best": ranking[:GALLERY_SIZE],
        "typical": ranking[max(0, (len(ranking) - GALLERY_SIZE) // 2) :][:GALLERY_SIZE],
        "worst": ranking[-GALLERY_SIZE:],
    }
    return {
        category: _plot_images(
            [f"{instances.files[row].name}: error {mean_errors[row]:.3f}" for row in rows],
            [_render_instance(model, row) for row in rows],
        )
        for category, rows in rows_by_category.items()
        if rows
    }


@apply_report_style
def _plot_images(titles: list[str], images: list[Image.Image]) -> Figure:
    """Return a figure with equally sized `images` in one column."""
    width = min(11, images[0].width / 130)
    row_height = width * images[0].height / images[0].width + 0.3
    figure = Figure((width, row_height * len(images)), layout="constrained")
    for position, (title, image) in enumerate(zip(titles, images, strict=True), 1):
        axes = figure.add_subplot(len(images), 1, position)
        axes.imshow(image)
        axes.set_title(replace_unprintable(title), loc="left")
        axes.set_axis_off()
    return figure


def _render_instance(model: ModelPredictions, row: int) -> Image.Image:
    """Return a row of tiles for one test instance: its labels, then each stage's pose and crops."""
    instance, skeleton = model.test.instances.take(np.array([row])), model.metadata.skeleton
    poses = model.test.poses[row]
    present_mask = model.test.present[row] >= geometry.MIN_PRESENCE_PROBABILITY
    labels = np.where(instance.mask[0, :, None], instance.poses[0], np.nan)
    pyramids, initial_box = load_pyramids(instance.files, instance.boxes)

    def render_crops(transforms: np.ndarray, size: tuple[int, int]) -> list[Image.Image]:
        crops = np.asarray(_crop_images(pyramids, transforms.astype(np.float32), size))[0]
        return [Image.fromarray(np.rint(255 * crop).astype(np.uint8)) for crop in crops]

    centre, size = geometry.compute_centre_and_size(initial_box[:, None])
    tile_transform = geometry.make_crop_transform(centre, np.full_like(size, 1.1 * size.max()))
    background = render_crops(tile_transform, (TILE_SIZE, TILE_SIZE))[0].point(lambda x: x * 0.7)

    def render_pose_tile(pose: np.ndarray, title: str) -> Image.Image:
        points = (geometry.normalise_points(pose, tile_transform[0]) + 0.5) * TILE_SIZE
        tile = draw_pose(background.copy(), points, skeleton)
        ImageDraw.Draw(tile).text(
            (5, 3), title, "white", font_size=15, stroke_fill=0, stroke_width=1
        )
        return tile

    tiles = [render_pose_tile(labels, "labels")]
    for index, (config, pose) in enumerate(zip(model.metadata.recipe.stages, poses, strict=False)):
        previous_pose = poses[None, index - 1] if index else None
        transforms = geometry.make_crop_transform(
            *geometry.compute_stage_crops(
                previous_pose, initial_box, skeleton, config, present_mask[None, index - 1]
            )
        )
        visible_pose = np.where(present_mask[index, :, None], pose, np.nan)
        tiles += [
            render_pose_tile(visible_pose, f"stage {index + 1}"),
            _render_crop_tile(
                render_crops(transforms, config.crop.input_size),
                geometry.normalise_points(labels, transforms[0]) + 0.5,
                geometry.normalise_points(pose, transforms[0]) + 0.5,
            ),
        ]
    spaced_tiles = [ImageOps.expand(tile, (0, 0, TILE_SPACING, 0), "white") for tile in tiles]
    return Image.fromarray(np.hstack([np.asarray(tile) for tile in spaced_tiles]))


def _render_crop_tile(
    crops: list[Image.Image], labels: np.ndarray, predictions: np.ndarray
) -> Image.Image:
    """Fit `crops` (one in all, or one for each joint) in a tile, and mark the joints in them.

    `labels` and `predictions` have shape (joints, 2), and run from 0 to 1 within a joint's crop.
    """
    column_count = int(np.ceil(len(crops) ** 0.5))
    cell_size, tile = TILE_SIZE // column_count, Image.new("RGB", (TILE_SIZE, TILE_SIZE), "white")
    for index, crop in enumerate(crops):
        size = np.array(crop.size) * (cell_size - 1) // max(crop.size)
        thumbnail = crop.resize(tuple(size))
        joints, canvas = slice(None) if len(crops) == 1 else [index], ImageDraw.Draw(thumbnail)
        for label, point in zip(labels[joints] * size, predictions[joints] * size, strict=True):
            if np.isfinite(label).all():
                canvas.circle(tuple(label), 4, outline=LABEL_COLOUR)
            canvas.circle(tuple(point), 2, PREDICTION_COLOUR)
        tile.paste(thumbnail, (index % column_count * cell_size, index // column_count * cell_size))
    return tile
