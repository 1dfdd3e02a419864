"""The immutable description that a model file stores beside its weights."""

import json
from pathlib import Path
from typing import Annotated, ClassVar, Self

import numpy as np
import safetensors
from flax import nnx
from jax.typing import DTypeLike
from pydantic import BaseModel, Field, PositiveInt, model_validator

from deeppose.cascade import Cascade
from deeppose.config import Probability, Recipe
from deeppose.data.dataset import MAX_COORDINATE, Dataset
from deeppose.data.leakage import TrainingImageManifest
from deeppose.errors import ModelError
from deeppose.models.migrations.model_files import (
    BASE_FORMAT_VERSION,
    FORMAT_VERSION,
    migrate_metadata,
)
from deeppose.models.packed_digests import PACKED_DIGESTS_KEY, unpack_digests
from deeppose.networks.build_context import make_abstract_context
from deeppose.networks.network import PoseNetwork
from deeppose.skeleton import Skeleton

METADATA_KEY = "deeppose"  # in the safetensors header; its value is JSON

Margin = Annotated[float, Field(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]


class Metadata(BaseModel, frozen=True):
    """The base class of the metadata of models, localisers and classifiers."""

    kind: ClassVar[str]
    min_format: ClassVar[int] = BASE_FORMAT_VERSION  # the oldest format that has all its fields
    format: int = Field(default=FORMAT_VERSION, exclude=True)  # of the file it was read from

    def build_module(self, dtype: DTypeLike) -> nnx.Module:
        """Build the module that the file's weights belong to. It runs under `nnx.eval_shape`."""
        raise NotImplementedError

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read, migrate and validate the metadata at `path`, without reading the weights."""
        if not path.is_file():
            raise ModelError(
                f"no {cls.kind} at {path}; give its file or a run with a finished stage"
            )
        try:
            with safetensors.safe_open(path, "numpy") as file:
                stored = json.loads((file.metadata() or {})[METADATA_KEY])
                if stored["format"] not in range(1, FORMAT_VERSION + 1):
                    raise ModelError(
                        f"{path} has model format {stored['format']} and this version reads up to "
                        f"{FORMAT_VERSION}; upgrade deeppose"
                    )
                if PACKED_DIGESTS_KEY in file.keys():  # noqa: SIM118 (it is not a mapping)
                    digests = unpack_digests(file.get_tensor(PACKED_DIGESTS_KEY))
                    stored["training_images"]["trained"] += digests
            fields = migrate_metadata(stored, path)
            if fields["kind"] != cls.kind:
                raise ModelError(f"{path} is a {fields['kind']}; expected a {cls.kind}")
            return cls.model_validate(fields)
        except (safetensors.SafetensorError, KeyError, RecursionError, TypeError, ValueError):
            raise ModelError(
                f"{path} is corrupt or is not a deeppose {cls.kind}; "
                "give a run directory or a .safetensors file that deeppose wrote"
            ) from None


class TrainingSource(BaseModel, frozen=True):
    """A data set that a network was trained on."""

    name: str
    protocol: str
    is_synthetic: bool

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        return cls(name=dataset.name, protocol=dataset.protocol, is_synthetic=dataset.is_synthetic)


class InferenceOptions(BaseModel, frozen=True):
    """How a cascade's weights are applied. These trade accuracy for speed."""

    stage_count: PositiveInt
    flip_average: bool
    drop_tokens: bool = True  # has an effect only if stage 1 was trained with keep_tokens
    early_exit: bool = False  # skip refinement where stage 1's score exceeds skip_above


class ModelMetadata(Metadata, frozen=True):
    """The metadata of a trained cascade."""

    kind = "model"

    recipe: Recipe
    skeleton: Skeleton
    trained_on: tuple[TrainingSource, ...]
    stage_count: PositiveInt  # the stages in the file, which may be fewer than the recipe's
    validation_pdj: tuple[tuple[Probability, ...], ...]  # PDJ@0.2 for each stage and joint
    learned_scales: tuple[bool, ...]  # each stage's `Network.learns_scales`
    # The median margins (left, top, right, bottom) from a validation pose to its initial box.
    box_margins: tuple[Margin, Margin, Margin, Margin]
    trained_on_full_images: bool = False  # every initial box in training was the full image
    trained_on_tight_boxes: bool = False  # some initial boxes were padded from annotated boxes
    training_images: TrainingImageManifest = Field(default=TrainingImageManifest(), repr=False)
    inference: InferenceOptions | None = None  # if saved with other options than the recipe's

    def __hash__(self) -> int:
        # A model's metadata is static under JAX's transformations. `training_images` is too long
        # to hash at every call.
        return hash((self.recipe, self.skeleton, self.validation_pdj))

    @model_validator(mode="after")
    def _validate_stage_count(self) -> Self:
        if not (
            np.shape(self.validation_pdj) == (self.stage_count, len(self.skeleton))
            and len(self.learned_scales) == self.stage_count <= len(self.recipe.stages)
            and self.default_options.stage_count == self.stage_count
        ):
            raise ValueError(f"stage_count={self.stage_count} contradicts the per-stage fields")
        return self

    @property
    def default_options(self) -> InferenceOptions:
        """The options of a freshly loaded model."""
        return self.inference or InferenceOptions(
            stage_count=self.stage_count, flip_average=self.recipe.flip_average
        )

    def build_module(self, dtype: DTypeLike) -> Cascade:
        context = make_abstract_context(dtype)
        stages = [
            PoseNetwork(self.recipe.stages[index], self.skeleton, index > 0, context, learns_scales)
            for index, learns_scales in enumerate(self.learned_scales)
        ]
        return Cascade(self.skeleton, stages, self.recipe.flip_average)
