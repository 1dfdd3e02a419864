"""A cascade whose stage 1 is replaced by a distilled student from another model file."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from flax import nnx

from deeppose.cascade import Cascade
from deeppose.data.leakage import TrainingImageManifest
from deeppose.models.metadata import ModelMetadata
from deeppose.models.model import Model, ModelSnapshot
from deeppose.models.serialisation import Weights
from deeppose.utils.hashing import make_cache_key

# The student's pose score above which it is not refined. experiments/photo_pipeline.py tunes it.
STUDENT_EXIT_CONFIDENCE = 0.9


class _JoinedWeights(Weights[Cascade]):
    """Stage 1 of `student` and the later stages of `teacher`. Each module is built on demand."""

    def __init__(
        self, student: Weights[Cascade], teacher: Weights[Cascade], metadata: ModelMetadata
    ) -> None:
        self.path, self.metadata = teacher.path, metadata
        self._student, self._teacher = student, teacher

    @cached_property
    def digest(self) -> str:
        return make_cache_key(self._student.digest, self._teacher.digest, self.metadata.recipe)

    @cached_property
    def module(self) -> Cascade:
        teacher = self._teacher.module
        stages = [self._student.module.stages[0], *list(teacher.stages)[1:]]
        return Cascade(teacher.skeleton, stages, teacher.flip_average)

    def compile_module(
        self, make_module: Callable[[], nnx.Module], cache_key_parts: object
    ) -> Callable[..., Any]:
        return self._teacher.compile_module(make_module, [self._student.digest, cache_key_parts])


def replace_first_stage(
    teacher: Model, student: Model, early_exit_confidence: float = STUDENT_EXIT_CONFIDENCE
) -> Model:
    """Return `teacher`, which has at least two stages, with stage 1 of `student` as its first.

    The two have the same skeleton. `early_exit_confidence` replaces stage 2's `skip_above`.
    """
    first, rest = student.about, teacher.about
    assert first.skeleton.joints == rest.skeleton.joints
    second_config = rest.recipe.stages[1].replace_settings({"skip_above": early_exit_confidence})
    configs = first.recipe.stages[0], second_config, *rest.recipe.stages[2:]
    metadata = first.model_copy(  # what describes the initial boxes is the student's
        update={
            "recipe": rest.recipe.replace(stages=configs),
            "trained_on": tuple(dict.fromkeys(first.trained_on + rest.trained_on)),
            "stage_count": rest.stage_count,
            "validation_pdj": first.validation_pdj[:1] + rest.validation_pdj[1:],
            "learned_scales": first.learned_scales[:1] + rest.learned_scales[1:],
            "training_images": TrainingImageManifest.from_paths(
                (), (), first.training_images, rest.training_images
            ),
            "inference": rest.inference,
        }
    )
    weights = _JoinedWeights(student.weights, teacher.weights, metadata)
    return ModelSnapshot(weights, teacher.option_overrides)
