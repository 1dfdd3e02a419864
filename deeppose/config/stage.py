"""The configuration of one stage, and its mapping to and from flat keys."""

import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from deeppose.config import components
from deeppose.config.joint_sigmas import format_sigma
from deeppose.errors import ConfigError, format_suggestion

# The key of each setting in recipe files, overrides and stored models, and the path of its field.
STAGE_KEYS = {
    "sigma": "refinement.sigma",
    "sigma_unit": "refinement.sigma_unit",
    "size": "crop.input_size",
    "region": "crop.region",
    "context": "refinement.context",
    "uncropped": "refinement.uncropped_joints",
    "stretch": "crop.max_aspect_distortion",
    "mark_box": "head.encode_box_position",
    "skip_above": "refinement.early_exit_confidence",
    "backbone": "backbone.name",
    "pretrained": "backbone.pretrained",
    "blocks": "backbone.block_counts",
    "depth": "backbone.depth",
    "frozen": "backbone.frozen_block_count",
    "rank": "backbone.lora_rank",
    "taps": "backbone.output_layer_count",
    "attention_heads": "backbone.attention_head_count",
    "hidden": "backbone.mlp_width",
    "keep_tokens": "backbone.token_keep_fractions",
    "head": "head.name",
    "head_layers": "head.layer_count",
    "scale_features": "head.scale_features",
    "presence": "head.predicts_presence",
    "dropout": "backbone.dropout_rate",
    "warm_start": "refinement.warm_start",
    "inherit": "inherit_weights",
    "loss": "loss.name",
    "imitation": "loss.distillation_weight",
    "optimiser": "optimiser.name",
    "learning_rate": "optimiser.learning_rate",
    "backbone_rate": "optimiser.backbone_lr_multiplier",
    "weight_decay": "optimiser.weight_decay",
    "average": "optimiser.ema_decay",
    "schedule": "optimiser.schedule",
    "warm_up": "optimiser.warm_up",
    "milestones": "optimiser.milestones",
    "decay_factor": "optimiser.decay_factor",
    "steps": "step_count",
    "epochs": "epoch_count",
    "batch": "batch_size",
    "check_every": "validation_interval",
    "cache": "cached_batch_count",
    "displacements": "displacement.source",
    "errors": "displacement.fit_split",
    "trim": "displacement.outlier_threshold",
    "draws": "displacement.sample_count",
    "crops": "refinement.joints_per_instance",
    "flip": "augmentation.flip",
    "shift": "augmentation.shift",
    "scale": "augmentation.scale",
    "rotation": "augmentation.rotation",
    "colour": "augmentation.colour_jitter",
    "half_body": "augmentation.half_body_probability",
    "truncation": "augmentation.truncation_probability",
    "occlusion": "augmentation.occlusion_probability",
    "augment": "augmentation.plugin_names",
    "options": "plugin_options",
}

# The settings whose value may be `AUTO`. `training.auto_settings` chooses them from the data.
AUTO = "auto"
AUTO_KEYS = "region", "size", "sigma_unit", "sigma", "shift", "rotation", "batch", "steps"

OptionValue = bool | int | float | str
PluginOptions = Annotated[  # a table, stored as sorted pairs so that it is hashable
    tuple[tuple[str, OptionValue | tuple[OptionValue, ...]], ...],
    BeforeValidator(lambda table: sorted(table.items()) if isinstance(table, dict) else table),
]


class StageConfig(components.Config):
    """The network of one stage, its inputs and its training."""

    crop: components.CropConfig = components.CropConfig()
    backbone: components.BackboneConfig = components.BackboneConfig()
    head: components.HeadConfig = components.HeadConfig()
    loss: components.LossConfig = components.LossConfig()
    optimiser: components.OptimiserConfig = components.OptimiserConfig()
    augmentation: components.AugmentationConfig = components.AugmentationConfig()
    refinement: components.RefinementConfig = components.RefinementConfig()
    displacement: components.DisplacementConfig = components.DisplacementConfig()
    step_count: PositiveInt = 1000
    epoch_count: NonNegativeFloat = 0.0  # if above 0, `resolve_epochs` replaces `step_count`
    batch_size: PositiveInt = 16
    validation_interval: PositiveInt = 500  # in steps
    cached_batch_count: NonNegativeInt = 0  # batches whose frozen features are reused
    inherit_weights: bool = True  # from the same stage of the recipe's `start_from` model
    plugin_options: PluginOptions = ()
    auto_keys: tuple[str, ...] = ()  # the settings that are `AUTO`, whose fields hold defaults

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Create a config from values by flat key. Raise `ConfigError` if they are invalid."""
        try:
            return cls.model_validate(nest_settings(settings))
        except ValueError as error:
            raise ConfigError(format_validation_error(error)) from None

    def to_settings(self, exclude_defaults: bool = False) -> dict[str, Any]:
        """Return the values by flat key, which is the form in which they are stored."""
        defaults = StageConfig().to_settings() if exclude_defaults else {}
        settings = {key: self.get_setting(key) for key in STAGE_KEYS}
        settings["options"] = dict(self.plugin_options)
        return {key: value for key, value in settings.items() if value != defaults.get(key)}

    def get_setting(self, key: str) -> Any:
        """Return the value of the flat `key`, such as "batch"."""
        if key in self.auto_keys:
            return AUTO
        value = attrgetter(STAGE_KEYS[key])(self)
        return format_sigma(value) if key == "sigma" else value

    def replace_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return a validated copy with new values for the flat keys in `settings`."""
        return self.from_settings({**self.to_settings(), **settings})

    def resolve_epochs(self, epoch_length: float) -> Self:
        """Return a copy whose `step_count` covers `epoch_count` epochs of `epoch_length` rows."""
        step_count = math.ceil(self.epoch_count * round(epoch_length) / self.batch_size)
        return self.replace(step_count=step_count or self.step_count)

    @property
    def warm_up_steps(self) -> float:
        """The length of the warm-up. A `warm_up` below 1 is a fraction of `step_count`."""
        warm_up = self.optimiser.warm_up
        return warm_up * self.step_count if warm_up < 1 else warm_up

    @property
    def milestone_steps(self) -> tuple[int, ...]:
        """The numbers of completed steps at which a step schedule multiplies the learning rate.

        A milestone below 1 is a fraction of `step_count`. Any other is in the unit of the stage's
        length: epochs if `epoch_count` is set, and otherwise steps.
        """
        steps_per_unit = self.step_count / (self.epoch_count or self.step_count)
        return tuple(
            round(milestone * (self.step_count if milestone < 1 else steps_per_unit))
            for milestone in self.optimiser.milestones
        )

    def _list_conflicts(self) -> list[components.Conflict]:
        backbone, head, loss, refinement = self.backbone, self.head, self.loss, self.refinement
        box_head_name = head.name if head.predicts_boxes else loss.name
        return [
            (
                not loss.can_train(head) or (head.predicts_boxes and self.augmentation.rotation),
                f"a localiser has head={box_head_name}, loss={box_head_name} and rotation=0; "
                "set all three",
            ),
            (
                backbone.drops_tokens and not (backbone.is_pruned and head.is_token_mixture),
                "keep_tokens needs head=cells, and attention_heads or hidden",
            ),
            (
                self.cached_batch_count and not backbone.frozen_block_count,
                "cache stores the output of frozen blocks; set frozen, or cache=0",
            ),
            (
                refinement.uncropped_joints
                and not (refinement.has_independent_crops or head.is_token_mixture),
                "uncropped needs head=cells; set that, or uncropped=[]",
            ),
        ]


def nest_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Rearrange values by flat key into the nested fields of `StageConfig`."""
    fields: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in STAGE_KEYS:
            raise ValueError(f"unknown setting '{key}'; {format_suggestion(key, STAGE_KEYS)}")
        if key in AUTO_KEYS and isinstance(value, str) and value == AUTO:
            fields["auto_keys"] = sorted([*fields.get("auto_keys", ()), key])
            continue
        component, _, name = STAGE_KEYS[key].rpartition(".")
        (fields.setdefault(component, {}) if component else fields)[name] = value
    return fields


def format_validation_error(error: ValueError) -> str:
    """Return the first failure in `error`, with the flat key and value of the invalid field."""
    if not isinstance(error, ValidationError):
        return str(error)
    failure = error.errors()[0]
    message, location = failure["msg"], ".".join(map(str, failure["loc"]))
    if failure["type"] == "value_error":  # from a validator of ours, which names its keys
        return message.removeprefix("Value error, ")
    keys = (key for key, path in STAGE_KEYS.items() if f"{location}.".startswith(f"{path}."))
    return f"{next(keys, failure['loc'][0])}={failure['input']}: {message}"
