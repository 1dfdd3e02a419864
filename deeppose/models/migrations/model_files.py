"""Migration of the metadata and weights in model files of earlier formats."""

import json
import re
from pathlib import Path
from typing import Any

from deeppose.config import Recipe, StageConfig
from deeppose.data.readers.lsp import SYNTHETIC_NAME
from deeppose.models.migrations.weight_keys import migrate_weight_key

# Format 4 adds int8 arrays, packed digests and the names of a classifier's weights. A file that has
# none of those is written as format 3, which earlier releases can read.
FORMAT_VERSION, BASE_FORMAT_VERSION = 4, 3
_RENAMED_KEYS = {
    "hit_rates": "validation_pdj",
    "margins": "box_margins",
    "whole_images": "trained_on_full_images",
    "outlines": "trained_on_tight_boxes",
    "seen": "training_images",
}
# The bundled LSP model has format 1, which records no training images. They are in a second file.
_LSP_MODEL_PATH = Path(__file__).parents[2] / "weights" / "lsp-best.safetensors"
# Before format 4, a classifier had only a digest of its pose model, which may be one of these.
_LEGACY_CLASSIFIER_MODELS = "shipped:everyday@1", "shipped:lsp@1", "shipped:fast@1"


def migrate_metadata(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the `stored` metadata of the file at `path` with the current keys.

    `format` keeps its stored value, which `migrate_weights` needs.
    """
    if stored.get("kind") == "classifier" and stored["format"] < FORMAT_VERSION:
        localiser = "shipped:detector@1" if stored.get("detects") else "shipped:localiser@1"
        return stored | {"model_names": _LEGACY_CLASSIFIER_MODELS, "localiser": localiser}
    if stored["format"] >= BASE_FORMAT_VERSION:
        return stored
    metadata = {"kind": "model"} | {_RENAMED_KEYS.get(k, k): value for k, value in stored.items()}
    if metadata["kind"] == "localiser":  # it stored only the names
        metadata["trained_on"] = [_make_training_source(name, "") for name in stored["trained_on"]]
    if metadata["kind"] == "model":
        metadata |= _migrate_cascade_fields(stored)
    if path.samefile(_LSP_MODEL_PATH):
        metadata["training_images"] = json.loads(path.with_suffix(".seen.json").read_bytes())
    return metadata


def migrate_weights(arrays: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return the `arrays` of a file of `format_version` under the current keys."""
    if format_version >= BASE_FORMAT_VERSION:
        return arrays
    # A localiser's keys had the prefix "network.".
    return {migrate_weight_key(key.removeprefix("network.")): x for key, x in arrays.items()}


def migrate_recipe(recipe: Recipe) -> Recipe:
    """Replace start_from="shipped", which is format 1's name for the LSP model."""
    return recipe.replace(start_from="shipped:lsp") if recipe.start_from == "shipped" else recipe


def infer_legacy_learns_scales(config: StageConfig) -> bool:
    """Return `learns_scales` for a stage of a model or run that does not record it."""
    return config.loss.name == "laplace"


def _migrate_cascade_fields(stored: dict[str, Any]) -> dict[str, Any]:
    recipe, stage_count = Recipe.model_validate(stored["recipe"]), len(stored["hit_rates"])
    # A model stored each data set as "name (protocol)".
    labels = [re.sub(r"\)$", "", label).rpartition(" (") for label in stored["trained_on"]]
    learned_scales = stored.get("learned_scales") or map(infer_legacy_learns_scales, recipe.stages)
    inference = {"stage_count": stage_count, "flip_average": recipe.flip_average}
    return {
        "recipe": migrate_recipe(recipe),
        "stage_count": stage_count,
        "trained_on": [_make_training_source(name, protocol) for name, _, protocol in labels],
        "learned_scales": list(learned_scales)[:stage_count],
        "inference": inference | {"early_exit": True} if stored.get("skips") else None,
    }


def _make_training_source(name: str, protocol: str) -> dict[str, Any]:
    return {"name": name, "protocol": protocol, "is_synthetic": name.startswith(SYNTHETIC_NAME)}
