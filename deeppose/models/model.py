"""A cascade as a Flax NNX module, with its metadata and inference options."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Literal, Self, TypeVar
from weakref import WeakKeyDictionary

import jax
import numpy as np
from flax import nnx
from jaxtyping import Bool, Float, Num, Real

from deeppose.cascade import Cascade
from deeppose.config import MAX_STAGES, StageConfig
from deeppose.data.dataset import Dataset
from deeppose.device_pyramids import prepare_inputs
from deeppose.errors import ArgumentError, DataError, format_suggestion
from deeppose.estimate import Estimate
from deeppose.joint_names import match_joints
from deeppose.models import forward
from deeppose.models.metadata import InferenceOptions, ModelMetadata
from deeppose.models.serialisation import StoredModule, Weights
from deeppose.networks.network import PoseNetwork
from deeppose.skeleton import BUILT_IN_SKELETONS, COCO, LSP, Skeleton

Effort = Literal["fast", "balanced", "full"]
MAX_STAGES_BY_EFFORT: dict[Effort, int] = {"fast": 1, "balanced": 2, "full": MAX_STAGES}

Result = TypeVar("Result")


class Model(StoredModule[ModelMetadata, Cascade], nnx.Module):
    """A cascade, as `load_model`, `train` and `create_model` return it.

    It is a [Flax NNX module](jax.md), whose weights can be differentiated and updated. `predict`,
    `evaluate` and `save` use its current weights. `at`, `first`, `averaging_flips` and
    `with_all_tokens` return a model that shares its weights and metadata and has other `options`;
    `save` stores those options.

    Attributes:
        about: The [metadata](training.md#the-model-file) of its file, such as `about.recipe`.
        options: How it is applied: `stage_count`, `flip_average`, `drop_tokens` and `early_exit`.
        skeleton: The joints that it predicts.
        stage_count: The number of stages that it applies.
        stages: Each stage's network, with its `backbone` and its `head`.

    Example:
        ```python
        model = deeppose.load_model("runs/mine")
        records = deeppose.predict("photo.jpg", model.first(2).averaging_flips(False))
        ```
    """

    metadata_type = ModelMetadata

    def __init__(
        self, weights: Weights[Cascade], option_overrides: InferenceOptions | None = None
    ) -> None:
        self.about, self._path = weights.metadata, weights.path
        self.option_overrides = option_overrides  # None selects `about.default_options`
        self.stages = nnx.List(list(weights.module.stages)[: self.stage_count])

    def __call__(
        self,
        images: Num[Any, "batch height width 3"],
        boxes: Real[Any, "batch 4"],
        key: jax.Array | None = None,
    ) -> forward.ModelOutput:
        """Estimate one pose in each image, as `predict` does with a `box`.

        The call can be transformed by `jit`, `vmap` and `grad`. Gradients reach the weights, the
        pixels and the boxes through every stage.

        Args:
            images: RGB images (B, H, W, 3): floats from 0 to 1, or uint8.
            boxes: The boxes that stage 1 crops, (B, 4) as x, y, w, h in pixels. A row of NaN is the
                full image.
            key: A random key, which selects training mode: dropout applies, no tokens are dropped,
                and BatchNorm uses the batch's statistics and updates its own.

        Returns:
            A `ModelOutput`, whose `pose` is the last stage's (B, k, 2) in the model's own joints.

        Example:
            ```python
            pose = model(images, boxes).pose
            pixel_gradients = jax.grad(lambda images: model(images, boxes).pose.sum())(images)
            ```
        """
        images, boxes = prepare_inputs(images, boxes)
        # `jax.jit` would discard training mode's updates to the BatchNorm statistics.
        apply = forward.apply_compiled_cascade if key is None else forward.apply_cascade
        stages = self.cascade.make_stages()
        estimate, outputs = apply(stages, images, boxes, self.early_exit_confidence, key)
        estimate = self.fill_missing_confidence(estimate)
        return forward.ModelOutput(
            **estimate[:, -1].get_fields(),
            stage_poses=estimate.pose,
            stage_confidences=estimate.confidence,
            head_outputs=tuple(output.head_output for output in outputs),
            crop_transforms=tuple(output.crop_transforms for output in outputs),
        )

    def get_snapshot(self) -> "ModelSnapshot":
        """Return an immutable copy. It is the same object until this model changes."""
        leaves, structure = jax.tree.flatten(self)
        old_leaves, old_structure, snapshot = _SNAPSHOTS.get(self, ([], None, None))
        # A JAX array is immutable, so an update replaces it.
        if not (
            snapshot
            and structure == old_structure
            and all(
                a is b and isinstance(a, jax.Array) for a, b in zip(leaves, old_leaves, strict=True)
            )
        ):
            weights = Weights(self._path, self.about, nnx.clone(self.module))
            snapshot = ModelSnapshot(weights, self.option_overrides)
            _SNAPSHOTS[self] = leaves, structure, snapshot
        return snapshot

    @property
    def weights(self) -> Weights[Cascade]:
        return self.get_snapshot().weights

    @property
    def options(self) -> InferenceOptions:
        return self.option_overrides or self.about.default_options

    @property
    def early_exit_confidence(self) -> float:
        """The score of stage 1's pose above which it is not refined. At 1, every pose is."""
        can_exit = self.options.early_exit and self.stage_count > 1
        return self.stage_configs[1].refinement.early_exit_confidence if can_exit else 1

    @property
    def skeleton(self) -> Skeleton:
        return self.about.skeleton

    @property
    def stage_count(self) -> int:
        return self.options.stage_count

    @property
    def stage_configs(self) -> tuple[StageConfig, ...]:
        return self.about.recipe.stages[: self.stage_count]

    @property
    def validation_pdj(self) -> Float[np.ndarray, "stages joints"]:
        return np.array(self.about.validation_pdj[: self.stage_count])

    @property
    def is_pruned(self) -> bool:
        return all(config.backbone.is_pruned for config in self.stage_configs)

    @property
    def networks(self) -> list[PoseNetwork]:
        return list(self.cascade.stages)

    @property
    def module(self) -> Cascade:
        """The stages that `save` writes. Unlike `cascade`, they always keep their token probes."""
        return Cascade(self.skeleton, list(self.stages), self.options.flip_average)

    @property
    def cascade(self) -> Cascade:
        """The networks, configured by `options`."""
        cascade = self.module
        if cascade.stages[0].token_dropping and not self.options.drop_tokens:
            cascade.stages[0] = nnx.clone(cascade.stages[0])
            cascade.stages[0].token_dropping = None
        return cascade

    def at(self, effort: Effort) -> Self:
        """Return the model with an inference preset.

        Args:
            effort: `"fast"` applies one stage, and `"balanced"` at most two. Both disable flip
                averaging, and do not refine a pose whose score exceeds the recipe's `skip_above`.
                `"full"` changes nothing.

        Returns:
            A model that shares this one's weights.

        Example:
            ```python
            model = deeppose.load_model().at("balanced")
            ```
        """
        if effort not in MAX_STAGES_BY_EFFORT:
            hint = format_suggestion(effort, MAX_STAGES_BY_EFFORT)
            raise ArgumentError(f'`effort="{effort}"` is unknown; {hint}')
        if effort == "full":
            return self
        stage_count = min(self.stage_count, MAX_STAGES_BY_EFFORT[effort])
        return self._replace_options(stage_count=stage_count, flip_average=False, early_exit=True)

    def first(self, stages: int) -> Self:
        """Return the model truncated to its first stages, which is faster and less accurate.

        Args:
            stages: The number of stages to keep, from 1 to `stage_count`.

        Returns:
            A model that shares this one's weights.

        Example:
            ```python
            model = deeppose.load_model().first(1)
            ```
        """
        if not 1 <= stages <= self.stage_count:
            raise ArgumentError(f"stages must be from 1 to {self.stage_count}, got {stages}")
        return self._replace_options(stage_count=stages)

    def averaging_flips(self, on: bool) -> Self:
        """Return the model with flip averaging enabled or disabled.

        Args:
            on: Average each stage's predictions for the image and for its mirror image, which
                doubles the computation.

        Returns:
            A model that shares this one's weights.

        Example:
            ```python
            model = deeppose.load_model().averaging_flips(False)
            ```
        """
        return self._replace_options(flip_average=on)

    @property
    def with_all_tokens(self) -> Self:
        """The model without [token dropping](method.md#dropping-tokens): slower, more accurate.

        Returns:
            A model that shares this one's weights.

        Example:
            ```python
            model = deeppose.load_model("shipped:fast").with_all_tokens
            ```
        """
        drops_tokens = self.options.drop_tokens and self.stage_configs[0].backbone.drops_tokens
        return self._replace_options(drop_tokens=False) if drops_tokens else self

    def _replace_options(self, **changes: int | bool) -> Self:
        return self._copy_with_options(self.options.model_copy(update=changes))

    def _copy_with_options(self, options: InferenceOptions) -> Self:
        return type(self)(Weights(self._path, self.about, self.module), options)

    def _get_metadata_to_save(self) -> ModelMetadata:
        return self.about.model_copy(
            update={
                "stage_count": self.stage_count,
                "validation_pdj": self.about.validation_pdj[: self.stage_count],
                "learned_scales": self.about.learned_scales[: self.stage_count],
                "inference": self.option_overrides or self.about.inference,
            }
        )

    def match_dataset_joints(self, dataset: Dataset) -> Bool[np.ndarray, "dataset_joints"]:
        """Return a mask of the joints of `dataset` that the model has. Raise if there are none."""
        source, target = self.skeleton, dataset.skeleton
        matches = match_joints(target.joints, source.joints)
        is_numbered = source.is_numbered or target.is_numbered
        if not matches or (is_numbered and not len(matches) == len(source) == len(target)):
            raise DataError(
                f"the model has the {len(source)} joints of '{source.name}', which do not match "
                f"the {len(target)} of {dataset.name} by name; use a model trained on that "
                "skeleton, or give the `skeleton` that this one was trained with"
            )
        return np.isin(range(len(target)), list(matches))

    def select_output_skeleton(self, joints: str | None = None, default: str = "lsp") -> Skeleton:
        """Return the built-in skeleton named `joints`, or the model's own for "all".

        If `joints` is None, return the model's own skeleton, unless that is the union of LSP's and
        COCO's joints: then return the one named `default`.
        """
        model_joints = {*self.skeleton.canonical_joints}
        if joints == "all" or (joints is None and model_joints != {*LSP.joints, *COCO.joints}):
            return self.skeleton
        if not (skeleton := BUILT_IN_SKELETONS.get(joints or default)):
            hint = format_suggestion(str(joints), [*BUILT_IN_SKELETONS, "all"])
            raise ArgumentError(f'`joints="{joints}"` is unknown; {hint}')
        if missing_joints := [joint for joint in skeleton.joints if joint not in model_joints]:
            raise ArgumentError(
                f'`joints="{joints}"`: the model has no {", ".join(missing_joints)}; omit `joints`'
            )
        return skeleton

    def fill_missing_confidence(self, estimate: Estimate) -> Estimate:
        """Replace NaN confidences (instances, stages, joints) with the joints' validation PDJ."""
        confidence: Any = estimate.confidence
        xp = confidence.__array_namespace__()
        pdj = self.validation_pdj[: confidence.shape[1]].astype(np.float32)
        return estimate.replace(confidence=xp.where(xp.isnan(confidence), pdj, confidence))


class ModelSnapshot(Model):
    """A model whose weights never change, which is what prediction and evaluation work with.

    It can therefore keep its compiled stages, and need not build the module of a file whose stages
    are in the disk cache. It does not pass through JAX's transformations.
    """

    def __init__(
        self, weights: Weights[Cascade], option_overrides: InferenceOptions | None = None
    ) -> None:
        StoredModule.__init__(self, weights)
        self.option_overrides = option_overrides
        self._results: dict[Hashable, Any] = {}

    def get_snapshot(self) -> Self:
        return self

    def memoise(self, function: Callable[..., Result], *arguments: Hashable) -> Result:
        """Return `function(self, *arguments)`, which is computed once and freed with `self`."""
        if (key := (function, arguments)) not in self._results:
            self._results.setdefault(key, function(self, *arguments))
        return self._results[key]

    @property
    def weights(self) -> Weights[Cascade]:
        return self._weights

    @cached_property
    def stages(self) -> nnx.List[PoseNetwork]:  # type: ignore[override]
        return nnx.List(list(self._weights.module.stages)[: self.stage_count])

    def _copy_with_options(self, options: InferenceOptions) -> Self:
        return self.memoise(type(self)._from_snapshot, options)

    @classmethod
    def _from_snapshot(cls, snapshot: Self, options: InferenceOptions) -> Self:
        return cls(snapshot.weights, options)


# Each model's latest snapshot, after the leaves and the structure that it was taken from.
_SNAPSHOTS: WeakKeyDictionary[Model, tuple[list[Any], Any, ModelSnapshot]] = WeakKeyDictionary()
