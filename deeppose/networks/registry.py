"""Registries that map the names in a recipe to backbones, heads, losses and augmentations."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from deeppose.config import StageConfig
from deeppose.config.components import BOX_HEADS
from deeppose.errors import ConfigError, PluginError, format_suggestion
from deeppose.networks.plugin_digest import compute_code_digest

Component = Callable[..., Any]

# The built-in names that a plug-in cannot take. A plug-in replaces a built-in component of any
# other name, so adding one breaks no user's plug-in. `deeppose.detection` implements BOX_HEADS.
RESERVED_NAMES = {
    "backbone": (
        *("alexnet", "dinov2-small", "resnet18", "resnet50"),
        *("resnet-mini", "vgg16", "vgg-mini"),
    ),
    "head": ("pooled", "moments", "dense", "cells", *BOX_HEADS),
    "loss": ("l2", "laplace", *BOX_HEADS),
}


class Registry:
    """The built-in components and plug-ins of one category, by name.

    A name is only ever looked up, never imported, so that a model file cannot execute code.

    Args:
        category: What the components are, such as "loss".
        built_in: The built-in components.
        plugin_wrapper: Gives plug-ins the interface of the built-in components. It is called with
            the plug-in, followed by the arguments that a built-in component takes.
    """

    def __init__(
        self,
        category: str,
        built_in: Mapping[str, Component],
        plugin_wrapper: Component | None = None,
    ) -> None:
        self.category, self.built_in, self._plugin_wrapper = category, built_in, plugin_wrapper
        self.plugins: dict[str, Component] = {}

    def register_plugin(self, name: str, plugin: Component) -> None:
        """Add `plugin` under `name`, replacing any earlier plug-in of that name."""
        if name in RESERVED_NAMES.get(self.category, ()):
            raise PluginError(f"the {self.category} '{name}' is built in; choose another `name`")
        self.plugins[name] = plugin

    def __getitem__(self, name: str) -> Component:
        if name not in (components := {**self.built_in, **self.plugins}):
            raise PluginError(
                f"the {self.category} '{name}' is not built in, and no `plugin` has registered it; "
                + format_suggestion(name, components)
            )
        wrapper = self._plugin_wrapper if name in self.plugins else None
        return partial(wrapper, components[name]) if wrapper else components[name]

    def compute_digest(self, name: str) -> str:
        """Return a digest of the code of the plug-in `name`, or "" if it is not a plug-in."""
        return compute_code_digest(self.plugins[name]) if name in self.plugins else ""


def bind_options(component: Component, config: StageConfig) -> Component:
    """Bind those of `config.plugin_options` that `component` accepts, as keyword arguments."""
    names = get_option_names(component)
    return partial(component, **{k: v for k, v in config.plugin_options if k in names})


def check_positive_options(**options: Any) -> None:
    """Raise `ConfigError` unless each of a built-in component's `options` is a positive number."""
    for name, value in options.items():
        if not (isinstance(value, int | float) and value > 0):
            raise ConfigError(f"options.{name}={value}: expected a number above 0")


def get_option_names(component: Component) -> set[str]:
    """Return the parameters of `component` that have a default or are keyword-only."""
    function = component.__init__ if isinstance(component, type) else component  # type: ignore[misc]
    return {
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is not parameter.empty or parameter.kind is parameter.KEYWORD_ONLY
    }
