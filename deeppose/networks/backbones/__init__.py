"""Backbones, which map each crop to a grid of feature vectors, called tokens."""

from deeppose.networks.backbones.base import ModuleFactory, PluginBackbone
from deeppose.networks.backbones.catalogue import BUILT_IN_BACKBONES, resolve_hub_name
from deeppose.networks.registry import Component, Registry


class BackboneRegistry(Registry):
    """A registry that also resolves the names of repositories on huggingface.co."""

    def is_hub_name(self, name: str) -> bool:
        return "/" in name and name not in self.plugins

    def __getitem__(self, name: str) -> Component:
        return resolve_hub_name(name) if self.is_hub_name(name) else super().__getitem__(name)


BACKBONES = BackboneRegistry("backbone", BUILT_IN_BACKBONES, plugin_wrapper=PluginBackbone)


def register_backbone(name: str, make: ModuleFactory) -> None:
    """Register a Flax NNX module that recipes can select with `backbone = name`.

    The module is called as `module(images, key)`, with images (N, H, W, 3) that are standardised
    with ImageNet's statistics. `key` is a random key in training, and otherwise None. It returns
    feature maps (N, h, w, C) or feature vectors (N, C).

    Args:
        name: The name that recipes use. It must not be that of a built-in backbone.
        make: The module's class, or a function that builds it. It is called as `make(rngs)`. Its
            parameters with defaults become the recipe settings `options.NAME`.

    Example:
        ```python
        from flax import nnx


        class PatchBackbone(nnx.Module):
            def __init__(self, rngs):
                self.conv = nnx.Conv(3, 32, (8, 8), 8, rngs=rngs)

            def __call__(self, images, key):
                return nnx.relu(self.conv(images))


        deeppose.register_backbone("patches", PatchBackbone)
        ```
    """
    BACKBONES.register_plugin(name, make)
