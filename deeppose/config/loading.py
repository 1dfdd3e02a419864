"""Loading a recipe from TOML files, overrides and `KEY=VALUE` arguments."""

import json
import logging
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from deeppose.config.recipe import MAX_STAGES, RECIPE_KEYS, Recipe, flatten_tables
from deeppose.config.stage import STAGE_KEYS, StageConfig, format_validation_error
from deeppose.errors import ConfigError, format_suggestion
from deeppose.utils.files import read_toml

RECIPE_DIRECTORY = Path(__file__).parents[1] / "recipes"
DEFAULT_STAGE_COUNT = 3
OPTION_PREFIX = "options."

logger = logging.getLogger(__name__)


def load_recipe(
    source: Recipe | str | Path = "quick", overrides: Mapping[str, Any] | None = None
) -> Recipe:
    """Load a recipe, and apply overrides to it.

    Args:
        source: The name of a built-in recipe, the path of a TOML file, or a `Recipe`.
        overrides: New values by [key](training.md). A key such as "sigma" sets every stage, and
            "stage2.sigma" sets stage 2 and each later stage that has no value of its own.

    Returns:
        The validated `Recipe`.

    Raises:
        ConfigError: If the recipe cannot be read, or a setting is unknown or invalid.

    Example:
        ```python
        recipe = deeppose.load_recipe("paper", {"steps": 100, "stage2.sigma": 1.5})
        ```
    """
    settings = source.to_settings() if isinstance(source, Recipe) else _read_settings(source)
    _apply_overrides(settings, overrides := flatten_tables(overrides or {}))
    stage_count = settings.pop("stages", DEFAULT_STAGE_COUNT)
    if type(stage_count) is not int or not 1 <= stage_count <= MAX_STAGES:
        raise ConfigError(f"stages={stage_count!r}: expected an integer from 1 to {MAX_STAGES}")
    for key in overrides:
        table, _ = _split_key(key)
        if int(table.removeprefix("stage") or 0) > stage_count:
            raise ConfigError(f"'{key}': the recipe has {stage_count} stages; increase 'stages'")
    run_settings = {key: settings[key] for key in RECIPE_KEYS if key in settings}
    stages = tuple(_build_stages(list(_resolve_stage_settings(settings, stage_count))))
    try:
        recipe = Recipe(**run_settings, stages=stages)
    except ValueError as error:
        raise ConfigError(format_validation_error(error)) from None
    _check_trainable(recipe)
    return recipe


def _build_stages(stage_settings: Sequence[Mapping[str, Any]]) -> Iterator[StageConfig]:
    """Yield each stage's config. An unknown component is reported in preference to a conflict."""
    for index, settings in enumerate(stage_settings):
        try:
            yield StageConfig.from_settings(settings)
        except ConfigError as error:
            # Imported here because it imports JAX, which loading a valid recipe does not need.
            from deeppose.networks.plugins import validate_component_names

            for other_settings in stage_settings:
                validate_component_names(other_settings)
            raise ConfigError(f"stage {index + 1}: {error}") from None


def _resolve_stage_settings(
    settings: Mapping[str, Any], stage_count: int
) -> Iterator[dict[str, Any]]:
    """Yield each stage's settings. A stage inherits every setting that its own table lacks."""
    values = {key: value for key, value in settings.items() if key.split(".")[0] in STAGE_KEYS}
    for index in range(stage_count):
        values |= _select_table(settings, f"stage{index + 1}.")
        stage_settings = {key: value for key, value in values.items() if key in STAGE_KEYS}
        stage_settings["options"] = _select_table(values, OPTION_PREFIX)
        yield stage_settings


def _select_table(settings: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the settings whose keys start with `prefix`, without that prefix."""
    return {key.removeprefix(prefix): settings[key] for key in settings if key.startswith(prefix)}


def _check_trainable(recipe: Recipe) -> None:
    """Check the constraints on training, which the recipe of a stored model need not meet."""
    if recipe.predicts_boxes and len(recipe.stages) > 1:
        raise ConfigError("a localiser has one stage; set stages=1")
    if recipe.predicts_boxes and (auto_keys := recipe.stages[0].auto_keys):
        raise ConfigError(f"{min(auto_keys)}=auto is only for cascades; give a localiser a value")
    if recipe.predicts_boxes and recipe.stages[0].crop.has_region:
        raise ConfigError("a localiser searches the full image; set region=[0,0,1,1]")
    if recipe.stages[0].loss.distillation_weight and not recipe.teacher:
        raise ConfigError("imitation needs a teacher model; set teacher=RUN, or imitation=0")
    if recipe.classes and not recipe.predicts_boxes:
        raise ConfigError("only a localiser has classes; set classes=false")


def _read_settings(source: str | Path, derived_paths: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Return a recipe file's settings by flat key, applied over those of its `base`.

    `derived_paths` is the chain of files whose `base` led to `source`.
    """
    built_in_paths = {path.stem: path for path in sorted(RECIPE_DIRECTORY.glob("*.toml"))}
    directory = derived_paths[-1].parent if derived_paths else Path()
    path = built_in_paths.get(str(source)) or directory / source
    if not path.is_file():
        hint = format_suggestion(str(source), built_in_paths)
        raise ConfigError(f"recipe '{source}' is neither built in nor a file; {hint}")
    if path.resolve() in derived_paths:
        raise ConfigError(f"{path} is its own base; remove the cycle")
    if not (tables := read_toml(path)):
        raise ConfigError(f'{path} has no settings; start it with a line such as base = "quick"')
    base = tables.pop("base", None)
    settings = {} if base is None else _read_settings(str(base), (*derived_paths, path.resolve()))
    _apply_overrides(settings, flatten_tables(tables))
    return settings


def _split_key(key: str) -> tuple[str, str]:
    """Split `key` into its stage table, which is "" if it has none, and the setting's name."""
    table, separator, name = key.partition(".")
    return (table, name) if separator and not key.startswith(OPTION_PREFIX) else ("", key)


def _apply_overrides(settings: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Modify `settings`. Keys for all stages apply first, and replace any stage's own value."""
    # `epochs` takes precedence over `steps`, so `steps` alone must cancel an inherited `epochs`.
    step_keys = [key for key in overrides if _split_key(key)[1] == "steps"]
    epoch_keys = [key.removesuffix("steps") + "epochs" for key in step_keys]
    overrides = {**overrides, **{key: 0 for key in epoch_keys if key not in overrides}}
    for key in sorted(overrides, key=lambda key: _split_key(key) != ("", key)):
        table, name = _split_key(key)
        valid_names = [*STAGE_KEYS, *(() if table else RECIPE_KEYS)]
        if "sigma" in (table, name.partition(".")[0]) and name != "sigma":
            raise ConfigError(
                f"'{key}': give sigma as one table, as in sigma={{default=1, wrist=2}}"
            )
        if name != key and not re.fullmatch(r"stage[1-9]\d*", table):
            raise ConfigError(f"unknown setting '{key}'; name a stage as in 'stage2.{name}'")
        if table and name in RECIPE_KEYS:
            raise ConfigError(f"'{key}' is one setting for all stages; write '{name}'")
        if name == "options":
            raise ConfigError(f"'{key}' is a table; write {key}.NAME=VALUE")
        if name not in valid_names and not name.startswith(OPTION_PREFIX):
            raise ConfigError(f"unknown setting '{key}'; {format_suggestion(name, valid_names)}")
        for replaced_key in [other for other in settings if _split_key(other)[1] == key]:
            del settings[replaced_key]
        settings[key] = overrides[key]


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings into overrides. A value that is not valid TOML is a string."""
    overrides: dict[str, Any] = {}
    for key, text in map(_split_assignment, assignments):
        value = _parse_value(text)
        if key in overrides and overrides[key] != value:
            logger.warning("%s=%s replaces the earlier %s=%s", key, text, key, overrides[key])
        overrides[key] = value
    return overrides


def parse_grid(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Parse `KEY=VALUE,VALUE,...` strings into the axes of a grid."""
    grid = {}
    for key, text in map(_split_assignment, assignments):
        if key in grid:
            raise ConfigError(f"`grid` names '{key}' twice; list all its values in one argument")
        values = _parse_value(f"[{text}]")
        grid[key] = values if isinstance(values, list) else list(map(_parse_value, text.split(",")))
    return grid


def format_settings(settings: Mapping[str, Any]) -> str:
    """Return `settings` as KEY=VALUE words, which name a trial or are logged."""
    assignments = (
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in settings.items()
    )
    return " ".join(assignments) or "the recipe"


def _split_assignment(assignment: str) -> tuple[str, str]:
    key, separator, text = assignment.partition("=")
    if not separator:
        raise ConfigError(f"expected KEY=VALUE, such as sigma=1.5, got '{assignment}'")
    return key.strip(), text


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()
