"""Binding a recipe to the exact weights that its `start_from` and `teacher` name."""

import logging

from deeppose.config import Recipe, StageConfig
from deeppose.detection.localiser import LocaliserMetadata
from deeppose.models.loading import (
    DETECTOR,
    EVERYDAY_MODEL,
    list_versions,
    resolve_model_path,
)
from deeppose.models.metadata import ModelMetadata
from deeppose.models.migrations.model_files import migrate_recipe
from deeppose.networks.pretrained import pin_backbone_revisions

logger = logging.getLogger(__name__)


def bind_recipe(recipe: Recipe, run_recipe: Recipe | None = None) -> Recipe:
    """Return `recipe` as a run records it: with versioned weights, and stages that can hold them.

    A `shipped:` name without a version gets the latest one. If a run is being resumed, it gets the
    version in that run's `run_recipe`.
    """
    recipe = migrate_recipe(recipe)
    for key in ("start_from", "teacher"):
        if versions := list_versions(getattr(recipe, key)):
            recorded = getattr(run_recipe, key, None)
            recipe = recipe.replace(**{key: recorded if recorded in versions else versions[-1]})
    recipe = pin_backbone_revisions(recipe)
    return _match_initial_model(recipe) if recipe.start_from else recipe


def _match_initial_model(recipe: Recipe) -> Recipe:
    """Give the stages the adapter sizes and head depth of `start_from`, where they cannot load it.

    Only stages that can load version 1 of the default model or detector are changed, since the
    built-in recipes have its sizes. Other sizes are the user's choice, so a mismatch is an error.
    """
    sources = _read_stage_configs(recipe.start_from, recipe.predicts_boxes)
    default_name = DETECTOR if recipe.predicts_boxes else EVERYDAY_MODEL
    defaults = _read_stage_configs(list_versions(default_name)[0], recipe.predicts_boxes)
    stages, source = list(recipe.stages), None
    for index, stage in enumerate(recipe.stages):
        # Any other stage starts from the stage before it, and so keeps that stage's `source`.
        if stage.inherit_weights and index < len(sources):
            source = None if _can_load_adapters(sources[index], stage) else sources[index]
        if (
            source
            and source.backbone.lora_rank
            and source.backbone.name == stage.backbone.name
            and _can_load_adapters(defaults[min(index, len(defaults) - 1)], stage)
        ):
            settings = {
                "rank": source.backbone.lora_rank,
                "frozen": min(item.backbone.frozen_block_count for item in (source, stage)),
                "head_layers": max(item.head.layer_count for item in (source, stage)),
            }
            stages[index] = stage.replace_settings(settings)
            assignments = " ".join(f"{key}={value}" for key, value in settings.items())
            logger.info(f"stage {index + 1} has {assignments}, to load {recipe.start_from}")
    return recipe.replace(stages=tuple(stages))


def _can_load_adapters(source: StageConfig, target: StageConfig) -> bool:
    return (
        target.backbone.lora_rank == source.backbone.lora_rank
        and target.backbone.frozen_block_count <= source.backbone.frozen_block_count
    )


def _read_stage_configs(name: str, predicts_boxes: bool) -> tuple[StageConfig, ...]:
    path = resolve_model_path(name)
    if predicts_boxes:
        return LocaliserMetadata.from_file(path).recipe.stages
    metadata = ModelMetadata.from_file(path)
    return metadata.recipe.stages[: metadata.stage_count]
