"""Loading of plug-in files, and validation and digests of the plug-ins that a config names."""

import runpy
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from deeppose.config import StageConfig
from deeppose.config.components import BOX_HEADS
from deeppose.errors import ConfigError, PluginError, format_suggestion
from deeppose.networks.augmentations import AUGMENTATIONS
from deeppose.networks.backbones import BACKBONES
from deeppose.networks.heads import HEADS
from deeppose.networks.losses import LOSSES
from deeppose.networks.plugin_digest import compute_code_digest
from deeppose.networks.registry import Component, Registry, get_option_names

REGISTRIES = BACKBONES, HEADS, LOSSES, AUGMENTATIONS


def validate_plugins(config: StageConfig) -> None:
    """Raise an error if a component or an option that `config` names is not registered."""
    validate_component_names(config.to_settings())
    for name in config.augmentation.plugin_names:
        AUGMENTATIONS[name]  # raises PluginError if the name is unknown
    plugins = _get_registered_components().values()
    components = *plugins, *HEADS.built_in.values(), *LOSSES.built_in.values()
    valid_names = set().union(*map(get_option_names, components))
    for name in dict(config.plugin_options).keys() - valid_names:
        hint = format_suggestion(name, valid_names)
        raise ConfigError(f"no component takes options.{name}; give its `plugin`, or {hint}")


def validate_component_names(settings: Mapping[str, Any]) -> None:
    """Raise `PluginError` if a stage's `settings` name an unknown backbone, head or loss."""
    for registry in (BACKBONES, HEADS, LOSSES):
        name = settings.get(registry.category)
        # `deeppose.detection` implements the heads and the losses in BOX_HEADS.
        if isinstance(name, str) and (registry is BACKBONES or name not in BOX_HEADS):
            registry[name]


def compute_plugin_digests(*configs: StageConfig) -> dict[str, str]:
    """Return a digest of each plug-in that `configs` use, under a key such as "loss 'wing'"."""
    return {
        f"{registry.category} '{name}'": digest
        for registry, name in dict.fromkeys(
            item for config in configs for item in _list_components(config)
        )
        if (digest := registry.compute_digest(name))
    }


def compute_plugin_digest(config: StageConfig) -> str:
    """Return one digest of all the plug-ins that `config` uses, or "" if it uses none."""
    return "".join(compute_plugin_digests(config).values())


def _list_components(config: StageConfig) -> list[tuple[Registry, str]]:
    return [
        *((AUGMENTATIONS, name) for name in config.augmentation.plugin_names),
        (BACKBONES, config.backbone.name),
        (HEADS, config.head.name),
        (LOSSES, config.loss.name),
    ]


def load_plugins(paths: Sequence[Path]) -> None:
    """Execute each file once, in order. Each can import the modules in its own directory."""
    paths = list(dict.fromkeys(path.resolve() for path in paths))
    for path in paths:
        if not path.is_file():
            raise PluginError(f"`plugin` {path} is not a file; give the path of a Python file")
    directories = list(dict.fromkeys(path.parent for path in paths))
    ambiguous_names = _find_ambiguous_module_names(directories) if directories[1:] else set()
    origins: dict[str, Path] = {}
    for path in paths:
        previous = _get_registered_components()
        _execute_plugin(path, ambiguous_names)
        for label, component in _get_registered_components().items():
            if component is previous.get(label):
                continue
            if label in origins and (
                compute_code_digest(component) != compute_code_digest(previous[label])
            ):
                raise PluginError(
                    f"`plugin` {origins[label]} and {path} both register the {label}; rename one"
                )
            origins[label] = path
    # Imports inside functions run later, so the directories stay on `sys.path`, at its end, where
    # they shadow no library. An ambiguous name must fail to import, rather than resolve to another
    # plug-in's module.
    blocked_names = [
        name for name in ambiguous_names if name not in sys.modules and not find_spec(name)
    ]
    sys.modules.update(dict.fromkeys(blocked_names))  # type: ignore[arg-type]
    sys.path += [str(directory) for directory in directories if str(directory) not in sys.path]


def _execute_plugin(path: Path, ambiguous_names: set[str]) -> None:
    loaded_names, original_path = set(sys.modules), sys.path.copy()
    sys.path.insert(0, str(path.parent))
    # Cached bytecode would hide an edit that keeps a module's size and its mtime in seconds.
    original_flag, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        runpy.run_path(str(path))
    except (ImportError, SyntaxError) as error:
        raise PluginError(
            f"`plugin` {path}: {type(error).__name__}: {error}; correct it, or install the module"
        ) from error
    finally:
        sys.dont_write_bytecode = original_flag
        if sys.path.count(str(path.parent)) > original_path.count(str(path.parent)):
            sys.path.remove(str(path.parent))
    for name in sys.modules.keys() - loaded_names:
        if name.partition(".")[0] in ambiguous_names:  # another directory has its own version
            del sys.modules[name]


def _find_ambiguous_module_names(directories: Sequence[Path]) -> set[str]:
    """Return the names of the modules and packages that are in several of the `directories`."""
    counts = Counter(
        entry.stem
        for directory in directories
        for entry in directory.iterdir()
        if entry.stem.isidentifier() and (entry.suffix == ".py" or any(entry.glob("*.py")))
    )
    return {name for name, count in counts.items() if count > 1}


def _get_registered_components() -> dict[str, Component]:
    return {
        f"{registry.category} '{name}'": component
        for registry in REGISTRIES
        for name, component in registry.plugins.items()
    }
