"""The interface of a backbone, its adapter for plug-ins, and the positions of its tokens."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Float

from deeppose.config import BackboneConfig, StageConfig
from deeppose.errors import ConfigError, PluginError
from deeppose.geometry import cell_centres
from deeppose.networks.build_context import BuildContext
from deeppose.networks.registry import bind_options

ModuleFactory = Callable[..., nnx.Module]
# The settings that only some backbones implement, and the value that disables each.
OPTIONAL_SETTINGS = {
    "blocks": [],
    "rank": 0,
    "taps": 1,
    "attention_heads": 0,
    "hidden": 0,
    "dropout": 0,
}
# The shapes in `Backbone`'s interface.
CropGroups = Float[Any, "groups crops height width 3"]
CropCentres = Float[Any, "#groups crops 2"]  # in the normalised coordinates of a group's first crop
Features = Float[Any, "groups ..."]  # the output of the frozen layers
Tokens = Float[jax.Array, "groups tokens channels"]


class HubFile(NamedTuple):
    """A safetensors file of pretrained weights on huggingface.co."""

    repository: str
    revision: str  # a commit, once `pin_backbone_revisions` has resolved it


class Backbone(nnx.Module):
    """Maps groups of crops to one token for each cell of each crop's grid.

    It runs in two steps, so that the output of the frozen layers can be cached during training.

    Attributes:
        hub_file: The source of the pretrained weights, if there are any.
        unused_hub_prefixes: The prefixes of the keys in `hub_file` that the backbone ignores.
        grid: The number of (columns, rows) of tokens per crop.
        width: The number of features per token.
    """

    hub_file: HubFile | None = None
    unused_hub_prefixes: ClassVar[tuple[str, ...]] = ()
    grid: tuple[int, int]
    width: int

    def apply_frozen_layers(self, crops: CropGroups, crop_centres: CropCentres) -> Features:
        """Run the layers that are never trained. By default there are none."""
        return crops

    def __call__(
        self, features: Features, crop_centres: CropCentres, key: jax.Array | None
    ) -> Tokens:
        """Run the remaining layers. `key` is a random key in training, and otherwise None."""
        raise NotImplementedError

    def infer_output_shape(
        self, compute_feature_maps: Callable[[Any, Any], Any], input_size: tuple[int, int]
    ) -> None:
        """Set `grid` and `width` by tracing `compute_feature_maps(self, images)`, which is NHWC."""
        images = np.zeros((1, *input_size[::-1], 3), np.float32)
        _, rows, columns, self.width = nnx.eval_shape(compute_feature_maps, self, images).shape
        if not rows * columns:
            raise ConfigError(f"size={list(input_size)} is too small for the backbone; increase it")
        self.grid = columns, rows

    @classmethod
    def convert_weights(cls, hub_weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the arrays of `hub_file` in this module's layout, by dotted variable path.

        Each converted array is removed from `hub_weights`, so that unknown ones can be detected.
        """
        raise NotImplementedError


def reject_unsupported_settings(config: StageConfig, *supported_keys: str) -> None:
    """Raise `ConfigError` if `config` enables any of `OPTIONAL_SETTINGS` but `supported_keys`."""
    assignments = [
        f"{key}={disabled_value}"
        for key, disabled_value in OPTIONAL_SETTINGS.items()
        if key not in supported_keys and config.get_setting(key) not in (disabled_value, ())
    ]
    if assignments:
        raise ConfigError(
            f"backbone={config.backbone.name} does not implement a setting of this recipe; "
            f"set {' and '.join(assignments)}"
        )


def resolve_depth(config: BackboneConfig, block_count: int) -> int:
    """Return how many of a backbone's `block_count` blocks to build."""
    depth = config.depth or block_count
    if not config.frozen_block_count <= depth <= block_count:
        raise ConfigError(
            f"backbone={config.name} needs frozen <= depth <= {block_count}, "
            f"got frozen={config.frozen_block_count} and depth={depth}"
        )
    return depth


def compute_token_positions(
    grid: tuple[int, int], crop_centres: Float[Any, "groups crops 2"]
) -> Float[Any, "groups crops rows columns 2"]:
    """Return each token's centre, in the normalised coordinates of its group's first crop."""
    return crop_centres[:, :, None, None] + cell_centres(*grid)


def normalise_positions(
    positions: Float[Any, "groups crops rows columns 2"], crop_centres: Float[Any, "groups crops 2"]
) -> Float[Any, "groups crops rows columns 2"]:
    """Rescale token `positions` so that the crops of a group together span -0.5 to 0.5."""
    low, high = (x[:, None, None, None] for x in (crop_centres.min(1), crop_centres.max(1)))
    return (positions - (low + high) / 2) / (high - low + 1)


def build_plugin_module(
    make_module: ModuleFactory, config: StageConfig, context: BuildContext, *arguments: Any
) -> Any:
    """Call `make_module(*arguments, rngs)`, and synchronise its BatchNorm layers across devices."""
    module = bind_options(make_module, config)(*arguments, context.rngs)
    for _, submodule in nnx.iter_modules(module):
        if isinstance(submodule, nnx.BatchNorm):
            submodule.axis_name = context.axis_name
    return module


class PluginBackbone(Backbone):
    """Calls a module from `register_backbone` on each crop separately."""

    def __init__(
        self, make_module: ModuleFactory, config: StageConfig, context: BuildContext
    ) -> None:
        reject_unsupported_settings(config)
        self.module = build_plugin_module(make_module, config, context)
        self.infer_output_shape(PluginBackbone._compute_feature_maps, config.crop.input_size)

    def __call__(
        self, features: CropGroups, crop_centres: CropCentres, key: jax.Array | None
    ) -> Tokens:
        feature_maps = self._compute_feature_maps(features.reshape(-1, *features.shape[2:]), key)
        return feature_maps.reshape(len(features), -1, self.width)

    def _compute_feature_maps(
        self, images: Float[Any, "batch height width 3"], key: jax.Array | None = None
    ) -> Float[Any, "batch rows columns channels"]:
        output = self.module(images, key)
        if output.ndim not in (2, 4):
            raise PluginError(f"a backbone must return (N, h, w, C) or (N, C), got {output.shape}")
        return output if output.ndim == 4 else output[:, None, None]
