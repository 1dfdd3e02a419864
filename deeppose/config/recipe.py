"""`Recipe`: the configuration of a whole training run."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
)

from deeppose.config.components import Config, DisplacementConfig, Probability, RefinementConfig
from deeppose.config.stage import StageConfig, nest_settings

MAX_STAGES = 32

Precision = Literal["auto", "mixed", "float32", "bfloat16"]
FlatStageConfig = Annotated[  # read from and serialised to flat keys
    StageConfig,
    BeforeValidator(lambda stage: nest_settings(stage) if isinstance(stage, dict) else stage),
    PlainSerializer(lambda stage: stage.to_settings()),
]


class Recipe(Config):
    """Every setting of a training run, apart from its data. `load_recipe` creates one.

    A recipe is immutable and hashable. [Training](training.md) describes each setting.

    Attributes:
        seed: The seed of the split, the initial weights and the batches.
        stages: The configuration of each stage, with the fields `crop`, `backbone`, `head`,
            `loss`, `optimiser`, `augmentation`, `refinement` and `displacement`.

    Example:
        ```python
        recipe = deeppose.load_recipe("paper")
        print(len(recipe.stages), recipe.stages[0].optimiser.learning_rate)
        ```
    """

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    max_validation_images: Annotated[PositiveInt, Field(alias="validation")] = 200
    max_training_instances: Annotated[NonNegativeInt, Field(alias="images")] = 0  # 0 is no limit
    balance: Probability = 0.0
    dataset_weights: Annotated[tuple[PositiveFloat, ...], Field(alias="weights")] = ()
    precision: Precision = "auto"
    flip_average: bool = False
    start_from: str = ""
    teacher: str = ""
    classes: bool = False
    stages: Annotated[tuple[FlatStageConfig, ...], Field(min_length=1, max_length=MAX_STAGES)]

    @property
    def predicts_boxes(self) -> bool:
        """Whether the recipe trains a localiser or a detector, and not a cascade."""
        return any(stage.head.predicts_boxes for stage in self.stages)

    def truncate_stages(self, stage_count: int) -> Self:
        """Return the recipe of the first `stage_count` stages.

        Stage 1's refinement settings, which have no effect, are reset, so that recipes that train
        the same stages are equal.
        """
        first_stage = self.stages[0].replace(
            refinement=RefinementConfig(), displacement=DisplacementConfig()
        )
        return self.replace(stages=(first_stage, *self.stages[1:stage_count]))

    def resolve_epochs(self, epoch_length: float) -> Self:
        """Return the recipe with each stage's `epochs` converted to `steps`."""
        stages = tuple(stage.resolve_epochs(epoch_length) for stage in self.stages)
        return self.replace(stages=stages)

    def to_tables(self, exclude_defaults: bool = False) -> dict[str, Any]:
        """Return the settings in the layout of a recipe file, with a table for each stage."""
        tables = self.model_dump(exclude={"stages"}, exclude_defaults=exclude_defaults)
        tables["stages"] = len(self.stages)
        for index, stage in enumerate(self.stages):
            tables[f"stage{index + 1}"] = stage.to_settings(exclude_defaults)
        return tables

    def to_settings(self, exclude_defaults: bool = False) -> dict[str, Any]:
        """Return the settings by flat key, such as "seed" and "stage2.sigma"."""
        return flatten_tables(self.to_tables(exclude_defaults))

    def get_setting(self, key: str) -> Any:
        """Read one setting by its key in recipe files. `load_recipe` replaces settings.

        Args:
            key: A setting of the whole run, such as "seed", or of a stage, such as "stage2.sigma".

        Returns:
            The setting's value.

        Example:
            ```python
            deeppose.load_recipe("paper").get_setting("stage2.sigma")  # 2.0
            ```
        """
        return self.to_settings()[key]


RECIPE_KEYS = tuple(field.alias or name for name, field in Recipe.model_fields.items())


def flatten_tables(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Replace nested dictionaries with dotted keys: `{"a": {"b": 1}}` becomes `{"a.b": 1}`.

    A table of sigmas by joint is one value, and is kept.
    """
    settings: dict[str, Any] = {}
    for name, value in tables.items():
        key = f"{prefix}{name}"
        is_nested = isinstance(value, dict) and key.rpartition(".")[2] != "sigma"
        settings |= flatten_tables(value, f"{key}.") if is_nested else {key: value}
    return settings
