"""Reading users' text files, and escaping their text in outputs."""

import re
from pathlib import Path, PurePath
from typing import Any

import yaml

from deeppose.errors import DataError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{path} is not in UTF-8; save it in that encoding") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(read_text(path))
    except (RecursionError, ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise DataError(f"{path} is not valid YAML ({cause}); correct the file") from None
    if not isinstance(content, dict):
        raise DataError(f"{path} has no 'key: value' lines; expected the project's YAML file")
    return content


def replace_unprintable(text: str) -> str:
    """Replace each unprintable character, such as a line break or a non-UTF-8 byte, by a space."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_csv_cell(value: Any) -> Any:
    """Return a CSV cell: a rounded number, or text that no spreadsheet evaluates as a formula.

    A path is kept exact; where it would start a formula it gets the equivalent prefix "./".
    Other text gets an apostrophe there, and spaces for control characters and undecodable bytes.
    """
    if isinstance(value, PurePath):
        text, prefix = value.as_posix(), "./"
    elif isinstance(value, str):
        text, prefix = _CONTROL_CHARACTERS.sub(" ", value), "'"
    else:
        return value and round(value, 6)
    is_formula = replace_unprintable(text).lstrip().startswith(("=", "+", "-", "@"))
    return prefix + text if is_formula else text
