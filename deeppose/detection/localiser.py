"""A trained detector or localiser, and loading it."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike
from pydantic import model_validator

from deeppose.config import Recipe
from deeppose.data.dataset import WHOLE_IMAGE
from deeppose.data.images.pyramids import ImageSource
from deeppose.data.leakage import TrainingImageManifest
from deeppose.detection.network import DetectionNetwork
from deeppose.detection.nms import MIN_DETECTION_SCORE, apply_box_nms
from deeppose.detection.outputs import DetectorOutput
from deeppose.models.loading import (
    BUNDLED_PATHS,
    LOCALISER,
    get_initial_model_path,
    load_model,
    resolve_model_path,
)
from deeppose.models.metadata import Metadata, TrainingSource
from deeppose.models.model import Model
from deeppose.models.serialisation import StoredModule
from deeppose.networks.build_context import make_abstract_context
from deeppose.runtime.batching import CPU_BATCH_SIZE, run_batched


class LocaliserMetadata(Metadata, frozen=True):
    """The metadata of a trained detector or localiser."""

    kind = "localiser"

    recipe: Recipe
    trained_on: tuple[TrainingSource, ...]
    classes: tuple[str, ...]  # empty if it does not classify
    training_images: TrainingImageManifest = TrainingImageManifest()

    @model_validator(mode="after")
    def _validate_head(self) -> "LocaliserMetadata":
        if not (head := self.recipe.stages[0].head).predicts_boxes:
            raise ValueError(f"head={head.name} does not predict boxes")
        return self

    def build_module(self, dtype: DTypeLike) -> DetectionNetwork:
        context = make_abstract_context(dtype)
        return DetectionNetwork(self.recipe.stages[0], max(len(self.classes), 1), context)


class Localiser(StoredModule[LocaliserMetadata, DetectionNetwork]):
    """A network that finds boxes: a detector of every instance, or a localiser of the main one.

    `load_localiser` and `train_localiser` return one, and `predict` takes one as `localiser`.

    Attributes:
        about: The metadata of its file, such as `about.recipe` and `about.classes`.
        is_multi_instance: True for a detector.

    Example:
        ```python
        records = deeppose.predict("fish.jpg", "runs/fish", localiser="runs/fish-detector")
        ```
    """

    metadata_type = LocaliserMetadata

    @property
    def is_multi_instance(self) -> bool:
        return self.about.recipe.stages[0].head.is_detector

    @property
    def networks(self) -> list[DetectionNetwork]:
        return [self.module]

    def locate(self, files: Sequence[ImageSource]) -> DetectorOutput:
        """Find the main instance in each image. For a detector, that is the highest-scoring box.

        Args:
            files: The paths of N images.

        Returns:
            A record with `presence` (N,), the probability that there is an instance; `corners`
            (N, 2, 2), the box's minimum and maximum (x, y) in pixels; and `classes` (N, classes),
            the probability of each of `about.classes`.

        Example:
            ```python
            corners = deeppose.load_localiser().locate([Path("photo.jpg")]).corners[0]
            ```
        """
        outputs = self._apply_network(files)
        if self.is_multi_instance:
            return outputs[np.arange(len(files)), outputs.presence.argmax(axis=1)]
        return outputs

    def locate_all(
        self, files: Sequence[ImageSource], min_score: float = MIN_DETECTION_SCORE
    ) -> list[DetectorOutput]:
        """Find every instance in each image. Only a detector supports this.

        Args:
            files: The paths of the images.
            min_score: The lowest `presence` of a box that is returned.

        Returns:
            For each image, a record like that of `locate` with one row for each instance, in
            descending order of `presence`.

        Example:
            ```python
            (boxes,) = deeppose.load_localiser("shipped:detector").locate_all([Path("photo.jpg")])
            ```
        """
        outputs = self._apply_network(files).unstack()
        return [apply_box_nms(candidates, min_score) for candidates in outputs]

    def _apply_network(self, images: Sequence[ImageSource]) -> DetectorOutput:
        boxes = np.tile(WHOLE_IMAGE, (len(images), 1))
        # An unpruned detector is large enough to saturate a CPU at batch size 1.
        is_large = self.is_multi_instance and not self.about.recipe.stages[0].backbone.is_pruned
        batch_size = 1 if is_large else CPU_BATCH_SIZE
        return run_batched(self._compiled_network, images, boxes, cpu_batch_size=batch_size).outputs

    @cached_property
    def _compiled_network(self) -> Callable[..., DetectorOutput]:
        return self.compile_submodule(lambda: self.module)


def load_localiser(source: str | Path | None = None) -> Localiser:
    """Load a detector or a localiser.

    Args:
        source: Its file, its run directory or a [`shipped:` name](model-card.md). The default is
            `"shipped:localiser"`, which finds the main person.

    Returns:
        The `Localiser`.

    Example:
        ```python
        detector = deeppose.load_localiser("shipped:detector")
        ```
    """
    if source is None or source in BUNDLED_PATHS:
        return _get_bundled_localiser(str(source or LOCALISER))
    return Localiser.from_file(resolve_model_path(source))


def load_initial_model(recipe: Recipe) -> Model | Localiser | None:
    """Return the model or localiser whose weights initialise training with `recipe`, if any."""
    load = load_localiser if recipe.predicts_boxes else load_model
    return load(path) if (path := get_initial_model_path(recipe)) else None


@cache
def _get_bundled_localiser(name: str) -> Localiser:
    return Localiser.from_file(BUNDLED_PATHS[name])
