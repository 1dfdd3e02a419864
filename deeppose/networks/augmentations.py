"""Plug-in augmentations, which change the pixels of training crops."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Float, Integer

from deeppose.config import StageConfig
from deeppose.networks.registry import Registry, bind_options

AUGMENTATIONS = Registry("augmentation", {})


def register_augmentation(name: str, change: Callable[..., jax.Array]) -> None:
    """Register a function that recipes can apply to training crops with `augment = [name]`.

    Args:
        name: The name that recipes use.
        change: Called as `change(crop, key)` in compiled code, with one crop (H, W, 3) of values
            from 0 to 1 and a random key. It returns a crop of the same shape. The labels are not
            moved. Its parameters with defaults become the recipe settings `options.NAME`.

    Example:
        ```python
        deeppose.register_augmentation("invert", lambda crop, key: 1 - crop)
        ```
    """
    AUGMENTATIONS.register_plugin(name, change)


def apply_plugin_augmentations(
    crops: Float[jax.Array, "batch crops height width 3"],
    seeds: Integer[Any, "batch"] | None,
    config: StageConfig,
) -> Float[jax.Array, "batch crops height width 3"]:
    """Apply the plug-in augmentations of `config` in order, with a separate key for each crop."""
    names = config.augmentation.plugin_names

    def augment_instance(crops: jax.Array, seed: Any) -> jax.Array:
        keys = jax.random.split(jax.random.key(seed), (len(names), len(crops)))
        for name, crop_keys in zip(names, keys, strict=True):
            crops = jax.vmap(bind_options(AUGMENTATIONS[name], config))(crops, crop_keys)
        return crops

    return jax.vmap(augment_instance)(crops, seeds) if names else crops
