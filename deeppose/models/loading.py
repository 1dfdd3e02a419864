"""Loading pose models from files, run directories, the hub and the package's own weights."""

import itertools
import logging
from functools import cache
from pathlib import Path

from deeppose.config import Precision, Recipe
from deeppose.errors import ModelError, format_suggestion
from deeppose.models.model import Effort, Model, ModelSnapshot
from deeppose.models.serialisation import get_model_file
from deeppose.models.student_stage import replace_first_stage

logger = logging.getLogger(__name__)

WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
EVERYDAY_MODEL, FAST_MODEL, LSP_MODEL = "shipped:everyday", "shipped:fast", "shipped:lsp"
DETECTOR = "shipped:detector"
FAST_DETECTOR = "shipped:detector-fast"
LOCALISER = "shipped:localiser"
_FILE_STEMS = {
    EVERYDAY_MODEL: "everyday",
    FAST_MODEL: "fast",
    LSP_MODEL: "lsp-best",
    DETECTOR: "detector",
    FAST_DETECTOR: "detector-fast",
    LOCALISER: "localiser",
}


def find_bundled_paths(directory: Path) -> dict[str, Path]:
    """Return the file in `directory` of each `shipped:` name, with and without a version.

    `NAME@1` is STEM.safetensors, `NAME@2` is STEM.v2.safetensors and so on. `NAME` is the latest.
    """
    paths = {}
    for name, stem in _FILE_STEMS.items():
        paths[name] = paths[f"{name}@1"] = directory / f"{stem}.safetensors"
        for version in itertools.count(2):
            if not (path := directory / f"{stem}.v{version}.safetensors").exists():
                break
            paths[name] = paths[f"{name}@{version}"] = path
    return paths


BUNDLED_PATHS = find_bundled_paths(WEIGHTS_DIRECTORY)


def list_versions(name: str) -> list[str]:
    """Return the versioned forms of a `shipped:` name, oldest first. Any other name has none."""
    return [key for key in BUNDLED_PATHS if key.startswith(f"{name}@")]


def get_versioned_name(path: Path) -> str:
    """Return the versioned `shipped:` name of the file at `path`, or "" if it is not bundled."""
    return next((key for key, value in BUNDLED_PATHS.items() if "@" in key and value == path), "")


def load_model(source: str | Path | None = None, precision: Precision | None = None) -> Model:
    """Load a pose model. Keep the result to reuse its weights and compiled code.

    Args:
        source: A model file, a run directory, a [`shipped:` name](model-card.md), or
            [`hf://owner/name`](model-card.md#sharing-a-model) with an optional `@revision`. The
            default is `"shipped:everyday"`.
        precision: The input type of matrix products: `"float32"`, `"bfloat16"`, `"auto"` for
            bfloat16 where the hardware has it, or `"mixed"` for bfloat16 only on an accelerator.
            The default is that of the model's recipe.

    Returns:
        The `Model`.

    Example:
        ```python
        model = deeppose.load_model("shipped:lsp", precision="float32")
        ```
    """
    return Model(_read_model(source or EVERYDAY_MODEL, precision).weights)


def resolve_model(model: Model | str | Path | None, effort: Effort = "full") -> Model:
    """Convert a `model` argument of the public API to a snapshot, without building its module."""
    if effort == "fast" and model in (None, EVERYDAY_MODEL):  # use its distilled student
        model = FAST_MODEL
    if effort == "balanced" and model in (None, EVERYDAY_MODEL):  # start from that student
        return _get_balanced_model(BUNDLED_PATHS[EVERYDAY_MODEL], BUNDLED_PATHS[FAST_MODEL])
    if model is None or (isinstance(model, str) and model in BUNDLED_PATHS):
        return _get_bundled_model(BUNDLED_PATHS[model or EVERYDAY_MODEL], effort)
    return (model.get_snapshot() if isinstance(model, Model) else _read_model(model)).at(effort)


def load_teacher(recipe: Recipe) -> Model | None:
    """Return the model that `recipe` distils, if any."""
    return load_model(recipe.teacher) if recipe.teacher else None


def get_initial_model_path(recipe: Recipe) -> Path | None:
    """Return the file that initialises training: start_from, or else a pruned student's teacher."""
    name = recipe.start_from or (recipe.stages[0].backbone.is_pruned and recipe.teacher)
    return resolve_model_path(name) if name else None


def resolve_model_path(source: str | Path) -> Path:
    """Return the file of a `shipped:` or hub name, or of a directory. A file is unchanged."""
    name = str(source)
    if name.startswith("shipped:") and name not in BUNDLED_PATHS:
        raise ModelError(f"there is no model {name}; {format_suggestion(name, BUNDLED_PATHS)}")
    return BUNDLED_PATHS.get(name) or get_model_file(source)


@cache
def _get_bundled_model(path: Path, effort: Effort) -> Model:
    return _read_model(path).at(effort)


@cache
def _get_balanced_model(teacher_path: Path, student_path: Path) -> Model:
    return replace_first_stage(_read_model(teacher_path), _read_model(student_path)).at("balanced")


def _read_model(source: str | Path, precision: Precision | None = None) -> Model:
    model = ModelSnapshot.from_file(path := resolve_model_path(source), precision)
    planned_count = len(model.about.recipe.stages)
    if model.stage_count < planned_count and not model.about.inference:  # an unfinished run
        logger.warning(f"{path} has only {model.stage_count} of its {planned_count} stages so far")
    return model
