"""Loading of pretrained backbone weights from huggingface.co, with every key and shape checked."""

import functools
import json
import re
import threading
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import jax
import jax.numpy as jnp
import safetensors.numpy
from flax import nnx

from deeppose.config import Recipe, StageConfig
from deeppose.errors import ConfigError, ModelError
from deeppose.networks.backbones import BACKBONES
from deeppose.networks.backbones.base import Backbone, HubFile
from deeppose.networks.backbones.catalogue import parse_hub_name

WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "config.json"
# The fields of a repository's config that change the computation but not the weights' shapes, and
# the only value of each that the backbones implement.
REQUIRED_HUB_CONFIG = {
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "model_args": {},
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
_LOAD_LOCK = threading.Lock()


def get_variables(module: nnx.Module, variable_filter: Any = ...) -> dict[str, nnx.Variable]:
    """Return the variables that match an NNX filter, by dotted path such as `blocks.3.qkv.bias`."""
    is_selected = nnx.filterlib.to_predicate(variable_filter)
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable) and is_selected(path, node)
    }


def pin_backbone_revisions(recipe: Recipe) -> Recipe:
    """Return `recipe` with each pretrained backbone's hub name in the form `OWNER/NAME@COMMIT`.

    Frozen weights are not stored, so a run and its model must identify their source exactly.
    """
    pin_hub_name = functools.cache(_pin_hub_name)

    def pin_stage(stage: StageConfig) -> StageConfig:
        backbone = stage.backbone
        if not (backbone.pretrained and BACKBONES.is_hub_name(backbone.name)):
            return stage
        return stage.replace(backbone=backbone.replace(name=pin_hub_name(backbone.name)))

    return recipe.replace(stages=tuple(map(pin_stage, recipe.stages)))


def _pin_hub_name(name: str) -> str:
    """Check the config of the repository `name`, and return `name` with its current commit."""
    _, hub_file = parse_hub_name(name)
    path = _download_hub_file(hub_file, CONFIG_FILE)
    try:
        config = json.loads(path.read_bytes())
        config |= config.get("pretrained_cfg", {})  # where timm records its normalisation
    except (AttributeError, TypeError, ValueError):
        raise ModelError(f"{path.resolve()} is corrupt; delete it and try again") from None
    for key, required_value in REQUIRED_HUB_CONFIG.items():
        if config.get(key, required_value) != required_value:
            raise ConfigError(
                f"backbone={name} has {key}={config[key]}, and only {required_value} is "
                "implemented; choose other weights"
            )
    return f"{hub_file.repository}@{path.parent.name}"  # the cache has a directory for each commit


def load_pretrained_weights(backbone: Backbone, variable_filter: Any = ...) -> None:
    """Set the variables of `backbone` that match an NNX filter, except its adapters, in place."""
    for path, variable in get_variables(backbone, variable_filter).items():
        if not path.endswith((".down", ".up")):
            assert backbone.hub_file
            with _LOAD_LOCK:
                weight = _read_hub_weights(type(backbone), backbone.hub_file).get(path)
            if weight is None or weight.shape != variable.shape:
                raise ModelError(
                    f"{backbone.hub_file.repository} has no weight {path} of shape "
                    f"{variable.shape}, so its architecture is not implemented; choose another"
                )
            variable.set_value(weight)


@functools.cache  # so that all stages share one copy
def _read_hub_weights(backbone_type: type[Backbone], hub_file: HubFile) -> dict[str, jax.Array]:
    path = _download_hub_file(hub_file, WEIGHTS_FILE).resolve()  # the cache holds a symbolic link
    try:
        hub_weights = safetensors.numpy.load_file(path)
        weights = backbone_type.convert_weights(hub_weights)
    except (safetensors.SafetensorError, KeyError) as error:
        raise ModelError(f"{path} is corrupt ({error}); delete it and try again") from None
    if unknown := [
        key for key in hub_weights if not key.startswith(backbone_type.unused_hub_prefixes)
    ]:
        raise ModelError(f"{path} has the unknown weight {unknown[0]}; delete it and try again")
    return {name: jnp.asarray(array, jnp.float32) for name, array in weights.items()}


def _download_hub_file(hub_file: HubFile, file_name: str) -> Path:
    """Return the path of a repository's file in the hub's cache, downloading it if necessary."""
    repository, revision = hub_file
    path = Path(
        huggingface_hub.constants.HF_HUB_CACHE,
        f"models/{repository}".replace("/", "--"),
        "snapshots",
        revision,
        file_name,
    )
    if path.is_file():
        return path
    try:
        path.unlink(missing_ok=True)  # a dangling symbolic link
        return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=revision))
    except Exception as error:  # the hub's client and its HTTP library have no common base class
        url = f"https://huggingface.co/{repository}/resolve/{revision}/{file_name}"
        hint = (
            f"download {url} and save it as {path}"
            if re.fullmatch("[0-9a-f]{40}", revision)
            else f"check that {url} exists and can be reached"
        )
        raise ModelError(
            f"cannot download the pretrained backbone ({type(error).__name__}); {hint}"
        ) from None
