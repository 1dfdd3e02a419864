"""The configuration of each component of a stage. docs/training.md describes every setting.

Each class validates its own fields. Messages name the flat keys of `stage.STAGE_KEYS`, because
those are what users write.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from deeppose.config.joint_sigmas import Sigma, parse_sigma

BOX_HEADS = "box", "detector"  # each is trained by the built-in loss of the same name
FULL_REGION = 0.0, 0.0, 1.0, 1.0

Probability = Annotated[float, Field(ge=0, le=1)]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]
SideLength = Annotated[int, Field(ge=8, le=1024)]
ImageSize = Annotated[  # (width, height); one integer gives a square
    tuple[SideLength, SideLength],
    BeforeValidator(lambda size: (size, size) if isinstance(size, int) else size),
]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
Region = tuple[FractionBelowOne, FractionBelowOne, PositiveFraction, PositiveFraction]
SigmaUnit = Literal["torso", "box"]
BlockCounts = Annotated[tuple[Annotated[int, Field(ge=0, le=64)], ...], Field(max_length=6)]
Conflict = tuple[object, str]  # a value that is true if a rule is violated, and the error message


class Config(BaseModel):
    """An immutable, hashable configuration, which can be a static argument of a JAX function."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def replace(self, **fields: Any) -> Self:
        """Return a validated copy with new values for `fields`."""
        return self.model_validate(dict(self) | fields)

    def _list_conflicts(self) -> list[Conflict]:
        """Return the rules that the fields' types cannot express, in order of priority."""
        return []

    @model_validator(mode="after")
    def _reject_conflicts(self) -> Self:
        for is_violated, message in self._list_conflicts():
            if is_violated:
                raise ValueError(message)
        return self


class CropConfig(Config):
    """The crops that a stage's network receives."""

    input_size: ImageSize = (112, 112)
    max_aspect_distortion: NonNegativeFloat = 0.0  # of stage 1's crop; 0 is no limit
    region: Region = FULL_REGION  # that stage 1 crops: x, y, w, h as fractions of the initial box

    @property
    def has_region(self) -> bool:
        """Whether stage 1 crops only part of the initial box."""
        return self.region != FULL_REGION

    def _list_conflicts(self) -> list[Conflict]:
        ratio, (x, y, width, height) = self.max_aspect_distortion, self.region
        return [
            (0 < ratio < 1, f"stretch must be at least 1, or 0 for no limit, got {ratio}"),
            (
                round(max(x + width, y + height), 6) > 1,
                f"region={list(self.region)} extends beyond the initial box; "
                "give [x, y, width, height] with x + width and y + height at most 1",
            ),
        ]


class BackboneConfig(Config):
    """The feature extractor, and which of its weights are trained."""

    name: str = "dinov2-small"
    pretrained: bool = True
    depth: NonNegativeInt = 0  # 0 keeps every block
    frozen_block_count: NonNegativeInt = 0
    block_counts: BlockCounts = ()  # for each resolution of resnet-mini or vgg-mini
    dropout_rate: FractionBelowOne = 0.0  # AlexNet only
    # The remaining fields apply to the transformer only. A size of 0 is the unpruned size.
    lora_rank: NonNegativeInt = 0
    output_layer_count: PositiveInt = 1
    attention_head_count: NonNegativeInt = 0
    mlp_width: NonNegativeInt = 0
    token_keep_fractions: tuple[PositiveFraction, ...] = ()

    @property
    def is_pruned(self) -> bool:
        return bool(self.attention_head_count or self.mlp_width)

    @property
    def drops_tokens(self) -> bool:
        return bool(self.token_keep_fractions)

    def _list_conflicts(self) -> list[Conflict]:
        # A backbone's constructor checks the rules that depend on its architecture.
        fractions = list(self.token_keep_fractions)
        return [
            (self.block_counts and not any(self.block_counts), "blocks needs a count above 0"),
            (
                not self.pretrained and (self.frozen_block_count or self.lora_rank),
                "only pretrained weights can be frozen; set frozen=0 and rank=0",
            ),
            (
                self.is_pruned and self.pretrained,
                "attention_heads and hidden need pretrained=false",
            ),
            (
                fractions != sorted(fractions, reverse=True),
                f"keep_tokens must be non-increasing, got {fractions}",
            ),
        ]


class HeadConfig(Config):
    """The module that maps features to joint positions, or to boxes."""

    name: str = "dense"
    layer_count: Annotated[int, Field(ge=0, le=24)] = 1
    scale_features: bool = True
    predicts_presence: bool = False
    encode_box_position: bool = False

    @property
    def predicts_boxes(self) -> bool:
        """Whether this is the head of a localiser or a detector, which has no joints."""
        return self.name in BOX_HEADS

    @property
    def is_detector(self) -> bool:
        """Whether the head predicts a box for every instance, and not only for the main one."""
        return self.name == "detector"

    @property
    def is_token_mixture(self) -> bool:
        """Whether each token of the feature map predicts a mixture component for each joint."""
        return self.name == "cells"

    def _list_conflicts(self) -> list[Conflict]:
        return [
            (
                self.encode_box_position and not self.is_token_mixture,
                "mark_box needs head=cells; set that, or mark_box=false",
            ),
            (
                self.predicts_presence and self.predicts_boxes,
                f"head={self.name} predicts no joints; set presence=false",
            ),
        ]


class LossConfig(Config):
    """The training objective."""

    name: str = "l2"
    distillation_weight: NonNegativeFloat = 0.0  # of the loss against the teacher's features

    def can_train(self, head: HeadConfig) -> bool:
        """Return False if this is a built-in loss that cannot read the output of `head`."""
        if self.name in BOX_HEADS:
            return self.name == head.name
        return not (head.predicts_boxes and self.name in ("l2", "laplace"))


class OptimiserConfig(Config):
    """The update rule and its learning-rate schedule."""

    name: Literal["adagrad", "adam", "muon"] = "adam"
    learning_rate: PositiveFloat = 0.001
    schedule: Literal["constant", "linear", "cosine", "step"] = "linear"
    # `StageConfig.warm_up_steps` and `StageConfig.milestone_steps` convert these two to steps.
    warm_up: NonNegativeFloat = 0.05
    milestones: tuple[PositiveFloat, ...] = (0.8, 0.95)
    decay_factor: PositiveFraction = 0.1  # applied at each milestone
    backbone_lr_multiplier: NonNegativeFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0
    ema_decay: FractionBelowOne = 0.0  # 0 keeps no moving average of the weights

    @property
    def has_constant_rate(self) -> bool:
        return self.schedule == "constant"


class AugmentationConfig(Config):
    """The random changes to training crops."""

    flip: bool = True
    shift: NonNegativeFloat = 0.0
    scale: NonNegativeFloat = 0.0
    rotation: NonNegativeFloat = 0.0  # in degrees
    colour_jitter: NonNegativeFloat = 0.0
    half_body_probability: Probability = 0.0
    truncation_probability: Probability = 0.0
    occlusion_probability: Probability = 0.0
    plugin_names: tuple[str, ...] = ()

    @property
    def crops_body(self) -> bool:
        """Whether a training sample may show only part of its instance."""
        return bool(self.half_body_probability or self.truncation_probability)


class RefinementConfig(Config):
    """How a stage after the first crops and refines the previous stage's pose."""

    sigma: Annotated[Sigma, BeforeValidator(parse_sigma)] = 2.0  # the side of a joint's crop
    sigma_unit: SigmaUnit = "torso"  # the torso diameter (eq. 7), or the initial box's longer side
    context: Literal["crop", "pose"] = "crop"
    uncropped_joints: tuple[str, ...] = ()
    joints_per_instance: PositiveInt = 4  # sampled in training, if the crops are independent
    warm_start: bool = False
    early_exit_confidence: Probability = 1.0

    @property
    def has_independent_crops(self) -> bool:
        """Whether the network reads each joint's crop alone, as in the paper."""
        return self.context == "crop"

    @property
    def has_joint_sigmas(self) -> bool:
        """Whether the joints' crops may differ in size."""
        return isinstance(self.sigma, tuple)


class DisplacementConfig(Config):
    """The errors of the previous stage that a refinement stage is trained to correct."""

    source: Literal["normal", "real"] = "normal"
    fit_split: Literal["validation", "training"] = "validation"
    outlier_threshold: NonNegativeFloat = 0.0
    sample_count: NonNegativeInt = 0  # for each instance; 0 samples anew at every step

    @property
    def uses_predictions(self) -> bool:
        """Whether the errors are real ones, and not samples from a normal fitted to them."""
        return self.source == "real"

    @property
    def fits_on_validation(self) -> bool:
        return self.fit_split == "validation"
