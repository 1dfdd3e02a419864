"""The setting `sigma`: one number, a list in the skeleton's order, or a table by joint name."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from deeppose.errors import ConfigError, format_suggestion
from deeppose.joint_names import canonicalise_names, match_joints, split_side_prefix

DEFAULT_KEY = "default"  # of a table: the value for the joints that it does not name

# A table is stored as sorted pairs, so that it is hashable.
Sigma = float | tuple[float, ...] | tuple[tuple[str, float], ...]
_POSITIVE_NUMBER: TypeAdapter[float] = TypeAdapter(
    Annotated[float, Field(gt=0, allow_inf_nan=False)]
)


def parse_sigma(value: Any) -> Sigma:
    """Convert a recipe's value, or a `Sigma`, to a `Sigma`. Raise `ValueError` if it is invalid."""

    def parse_number(number: Any) -> float:
        try:
            return _POSITIVE_NUMBER.validate_python(number)
        except ValidationError:
            raise ValueError(
                f"sigma={value}: expected a number above 0, or a list or table of such numbers"
            ) from None

    if isinstance(value := format_sigma(value), Mapping) and value:
        return tuple(sorted((str(name), parse_number(number)) for name, number in value.items()))
    if isinstance(value, list | tuple) and value:
        return tuple(map(parse_number, value))
    return parse_number(value)


def format_sigma(sigma: Any) -> Any:
    """Return `sigma` as recipes write it, which differs only for a table: that is a dictionary."""
    is_table = isinstance(sigma, tuple) and sigma and all(type(x) is tuple for x in sigma)
    return dict(sigma) if is_table else sigma


@functools.lru_cache  # training calls this for every batch
def resolve_joint_sigmas(sigma: Sigma, joint_names: tuple[str, ...]) -> float | np.ndarray:
    """Return `sigma` if it is one number, and otherwise a float32 array with each joint's value.

    A table's key is a joint ("left_wrist"), a part on both sides ("wrist") or "default". The most
    specific key applies.
    """
    if not isinstance(sigma, tuple):
        return sigma
    if not isinstance(table := format_sigma(sigma), dict):
        if len(sigma) != len(joint_names):
            raise ConfigError(
                f"sigma has {len(sigma)} numbers for {len(joint_names)} joints; give one for each "
                f"of {', '.join(joint_names)}"
            )
        return np.array(sigma, np.float32)
    values = np.full(len(joint_names), table.pop(DEFAULT_KEY, np.nan), np.float32)
    part_names = [split_side_prefix(name)[1] for name in canonicalise_names(joint_names)]
    values_by_index = {}
    for key, value in table.items():
        if matches := match_joints([key], joint_names):
            values_by_index[matches[0]] = value
        elif key in part_names:
            values[np.equal(part_names, key)] = value
        else:
            hint = format_suggestion(key, [*joint_names, DEFAULT_KEY])
            raise ConfigError(f"sigma has the unknown joint '{key}'; {hint}")
    values[list(values_by_index)] = list(values_by_index.values())
    if missing_names := ", ".join(np.array(joint_names)[np.isnan(values)]):
        raise ConfigError(f"sigma has no value for {missing_names}; add them, or '{DEFAULT_KEY}'")
    return values
