"""The `inspect` call: a data set's statistics, its problems, and samples of its augmented crops."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from deeppose.config import Recipe, StageConfig, load_recipe
from deeppose.data import DatasetSource, resolve_dataset
from deeppose.data.checks import DatasetIssue, find_dataset_issues
from deeppose.data.dataset import Dataset, People
from deeppose.data.images.files import ImageSize, map_catching_errors, read_image_size
from deeppose.data.near_duplicates import find_near_duplicates
from deeppose.data.split_hashing import hash_image
from deeppose.data.splits import Split
from deeppose.errors import DeepPoseError
from deeppose.skeleton import Skeleton
from deeppose.training.auto_settings import resolve_auto_settings
from deeppose.training.batch import crop_training_images
from deeppose.training.pose_sampling import PoseSampler
from deeppose.visualisation.drawing import draw_pose
from deeppose.visualisation.grids import TILE_SIZE, make_image_grid, render_poses

GRID_ROW_COUNT, CROPS_PER_INSTANCE = 6, 5
MAX_PRINTED_LOCATIONS = 3  # for each category of problem


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`. Printing it shows the summary and examples of each problem.

    Attributes:
        summary: A description of each statistic, such as the split sizes, by name.
        faults: For each category of problem that was found, every location that has it.
        sheet: An image grid with one row for each of a few instances: its labels, then augmented
            crops with their targets. None if no labelled image is readable.

    Example:
        ```python
        inspection = deeppose.inspect("my-keypoints")
        for category, locations in inspection.faults.items():
            print(category, len(locations))
        ```
    """

    summary: dict[str, Any]
    faults: dict[str, list[str]]
    sheet: Image.Image | None

    def __str__(self) -> str:
        lines = [f"{name}: {value}" for name, value in self.summary.items()]
        lines.append("\nfaults:" if self.faults else "\nno faults found")
        for category, locations in self.faults.items():
            lines.append(f"  {category}: {len(locations)}")
            lines += [f"    {location}" for location in locations[:MAX_PRINTED_LOCATIONS]]
        return "\n".join(lines)


def inspect(
    data: DatasetSource,
    recipe: Recipe | str | Path = "quick",
    overrides: Mapping[str, Any] | None = None,
    protocol: str | None = None,
) -> Inspection:
    """Summarise a data set, list its problems, and draw the crops that stage 1 would train on.

    Args:
        data: The data set, or its path.
        recipe: The recipe whose stage-1 crops and augmentation are drawn, or its name or path.
        overrides: Recipe settings to replace, by key, as in `load_recipe`.
        protocol: The data set's evaluation protocol, as in `load_dataset`.

    Returns:
        An `Inspection`, with `summary`, `faults` and `sheet`.

    Example:
        ```python
        inspection = deeppose.inspect("my-keypoints", "finetune", {"rotation": 180})
        print(inspection)
        inspection.sheet.save("inspection.png")
        ```
    """
    dataset, recipe = resolve_dataset(data, protocol), load_recipe(recipe, overrides)
    instances = People.join(dataset.splits)
    paths = instances.indices_by_file
    sizes, locations_by_category = {}, defaultdict(list)
    for path, result in zip(paths, map_catching_errors(read_image_size, paths), strict=True):
        if isinstance(result, DeepPoseError):
            locations_by_category["images that cannot be read"].append(str(result))
        else:
            sizes[path] = result
    for issue in (*find_dataset_issues(dataset, sizes), *_find_duplicates(dataset, sizes)):
        locations_by_category[issue.category].append(issue.location)
    sheet = None
    if drawable := _select_instances(instances, sizes).select_labelled():
        train = _select_instances(dataset.train, sizes).select_labelled() or drawable
        config = resolve_auto_settings(recipe, train, dataset.skeleton).stages[0]
        sheet = _render_samples(drawable, dataset.skeleton, config)
    return Inspection(
        summary=_summarise_dataset(dataset, instances, sizes.values()),
        faults=dict(locations_by_category),
        sheet=sheet,
    )


def list_input_paths(dataset: Dataset) -> list[Path]:
    """Return the images of `dataset` and their directories, which may hold unlabelled images."""
    paths = {*People.join(dataset.splits).files, *dataset.stated_sizes}
    return [*paths, *{path.parent for path in paths}]


def _summarise_dataset(
    dataset: Dataset, all_instances: People, image_sizes: Collection[ImageSize]
) -> dict[str, str]:
    skeleton = dataset.skeleton
    widths, heights = zip(*(image_sizes or [(0, 0)]), strict=True)
    labelled_fractions = all_instances.mask.sum(axis=0) / max(len(all_instances), 1)
    splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
    return {
        "data set": f"{dataset.name}, {dataset.protocol} protocol",
        **{
            name: f"{len(instances)} poses in {len(instances.indices_by_file)} images"
            for name, instances in splits.items()
            if instances is not None
        },
        "image sizes": f"{min(widths)}-{max(widths)} wide, {min(heights)}-{max(heights)} high",
        "joints": ", ".join(map("{} {:.0%}".format, skeleton.joints, labelled_fractions)),
        "flip partners": ", ".join(map("/".join, skeleton.flip_pairs)) or "none, so no mirroring",
        "size of a pose": " to ".join(skeleton.diam_pair or ()) or "its extent",
    }


def _select_instances(instances: People, image_paths: Container[Path]) -> People:
    return instances.take(np.flatnonzero([path in image_paths for path in instances.files]))


def _find_duplicates(dataset: Dataset, readable_paths: Container[Path]) -> Iterator[DatasetIssue]:
    """Yield the test images that are exact copies of training images, then the near duplicates."""
    train, test = (
        _select_instances(split, readable_paths) for split in (dataset.train, dataset.test)
    )
    train_path_by_digest, distinct_paths = {hash_image(path): path for path in train.files}, set()
    for path in test.indices_by_file:
        if original := train_path_by_digest.get(hash_image(path)):
            yield DatasetIssue("test images that are also training images", f"{path} = {original}")
        else:
            distinct_paths.add(path)
    for duplicate in find_near_duplicates(_select_instances(test, distinct_paths), train):
        yield DatasetIssue(
            "test images that nearly copy training images",
            f"{duplicate.path} ~ {duplicate.original_path} (similarity {duplicate.similarity:.2f}"
            f"{', mirrored' if duplicate.is_mirrored else ''})",
        )


def _render_samples(instances: People, skeleton: Skeleton, config: StageConfig) -> Image.Image:
    """Return a grid of evenly spaced `instances`: the labels, then augmented crops with targets."""
    input_size = config.crop.input_size
    tile_size = tuple(length * TILE_SIZE // max(input_size) for length in input_size)
    config, grid_rows = config.replace(batch_size=CROPS_PER_INSTANCE), []
    for row in np.unique(np.linspace(0, len(instances) - 1, GRID_ROW_COUNT).astype(int)):
        instance = instances.take(np.array([row]))
        split = Split(skeleton, train=instance, validation=instance, repeats=np.ones(1, int))
        pyramids, batch = PoseSampler(split, config, seed=(row, 1)).load_batch(0)
        crops = jax.jit(crop_training_images, static_argnums=2)(pyramids, batch, tile_size)
        target_pixels = (batch.targets.positions + 0.5) * tile_size
        targets = np.where(batch.targets.mask[..., None], target_pixels, np.nan)
        labels = np.where(instance.mask[..., None], instance.poses, np.nan)
        tiles = [
            draw_pose(Image.fromarray(np.rint(255 * crop).astype(np.uint8)), pose, skeleton)
            for crop, pose in zip(np.asarray(crops)[:, 0], targets, strict=True)
        ]
        grid_rows.append([render_poses(instance.files[0], labels, skeleton, TILE_SIZE), *tiles])
    titles = ["labels", *(f"view {index + 1}" for index in range(CROPS_PER_INSTANCE))]
    return make_image_grid(titles, grid_rows)
