"""Creating an untrained model, for a training loop outside this package."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import nnx

from deeppose.cascade import Cascade
from deeppose.config import Recipe, load_recipe
from deeppose.errors import ArgumentError, ConfigError, format_suggestion
from deeppose.geometry import TIGHT_BOX_MARGIN
from deeppose.models.metadata import InferenceOptions, ModelMetadata
from deeppose.models.model import Model
from deeppose.networks.build_context import BuildContext
from deeppose.networks.network import PoseNetwork, initialise_backbone
from deeppose.networks.plugins import validate_plugins
from deeppose.networks.pretrained import pin_backbone_revisions
from deeppose.runtime.devices import get_matmul_dtype
from deeppose.skeleton import BUILT_IN_SKELETONS, Skeleton

UNMEASURED_CONFIDENCE = 0.5  # in place of the validation PDJ, for a head that predicts none


def create_model(
    recipe: Recipe | str | Path,
    skeleton: Skeleton | str = "lsp",
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    """Create an untrained model, to train in [your own loop](jax.md#your-own-training-loop).

    The recipe's `seed` determines the initial weights, and a `pretrained` backbone is downloaded.
    Its settings for training, such as the optimiser and the augmentation, are not used.

    Args:
        recipe: A built-in recipe's name, the path of a TOML file, or a `Recipe`.
        skeleton: The joints to predict: a `Skeleton`, or "lsp", "flic", "mpii" or "coco".
        overrides: Recipe settings to replace.

    Returns:
        The `Model`. A head that predicts no confidence gives 0.5.

    Example:
        ```python
        model = deeppose.create_model("demo", "lsp", {"stages": 2})
        ```
    """
    recipe = load_recipe(recipe, overrides)
    if recipe.predicts_boxes:
        raise ConfigError("the recipe is for a localiser; give `recipe` of a cascade")
    if recipe.start_from:
        raise ConfigError(
            f"the recipe has start_from={recipe.start_from}; continue from that model with "
            "`load_model`, or set start_from to an empty string"
        )
    if not isinstance(skeleton, Skeleton):
        if skeleton not in BUILT_IN_SKELETONS:
            hint = format_suggestion(str(skeleton), BUILT_IN_SKELETONS)
            raise ArgumentError(f'`skeleton="{skeleton}"` is unknown; {hint}')
        skeleton = BUILT_IN_SKELETONS[skeleton]

    recipe = pin_backbone_revisions(recipe)
    context, networks = BuildContext(get_matmul_dtype(recipe.precision), nnx.Rngs(recipe.seed)), []
    for index, config in enumerate(recipe.stages):
        validate_plugins(config)
        networks.append(PoseNetwork(config, skeleton, index > 0, context))
        initialise_backbone(networks[-1])
    metadata = ModelMetadata(
        recipe=recipe,
        skeleton=skeleton,
        trained_on=(),
        stage_count=len(networks),
        validation_pdj=((UNMEASURED_CONFIDENCE,) * len(skeleton),) * len(networks),
        learned_scales=tuple(network.learns_scales for network in networks),
        box_margins=(TIGHT_BOX_MARGIN,) * 4,
        # Only `train` fits the probes that choose the tokens to drop.
        inference=InferenceOptions(
            stage_count=len(networks), flip_average=recipe.flip_average, drop_tokens=False
        ),
    )
    cascade = Cascade(skeleton, networks, recipe.flip_average)
    return Model.from_module(cascade, metadata, Path("untrained model"))
