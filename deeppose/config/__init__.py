"""Typed training configuration, and the flat keys by which users write it."""

from deeppose.config.components import (
    AugmentationConfig,
    BackboneConfig,
    CropConfig,
    DisplacementConfig,
    HeadConfig,
    LossConfig,
    OptimiserConfig,
    Probability,
    RefinementConfig,
    SigmaUnit,
)
from deeppose.config.joint_sigmas import Sigma, resolve_joint_sigmas
from deeppose.config.loading import (
    RECIPE_DIRECTORY,
    format_settings,
    load_recipe,
    parse_grid,
    parse_overrides,
)
from deeppose.config.recipe import MAX_STAGES, Precision, Recipe
from deeppose.config.stage import StageConfig

__all__ = [
    "MAX_STAGES",
    "RECIPE_DIRECTORY",
    "AugmentationConfig",
    "BackboneConfig",
    "CropConfig",
    "DisplacementConfig",
    "HeadConfig",
    "LossConfig",
    "OptimiserConfig",
    "Precision",
    "Probability",
    "Recipe",
    "RefinementConfig",
    "Sigma",
    "SigmaUnit",
    "StageConfig",
    "format_settings",
    "load_recipe",
    "parse_grid",
    "parse_overrides",
    "resolve_joint_sigmas",
]
