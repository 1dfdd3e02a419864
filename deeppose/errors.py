"""The exceptions for invalid input, and a helper for their messages.

A message is one line: the cause, then the fix. It writes an API parameter in backticks, such as
`force=True`, which the command line rewrites to its flag.
"""

import difflib
from collections.abc import Iterable


class DeepPoseError(Exception):
    """The base class of every error that the caller can fix by changing the input or settings.

    Example:
        ```python
        try:
            deeppose.predict("missing.jpg")
        except deeppose.DeepPoseError as error:
            print(error)
        ```
    """


class ArgumentError(DeepPoseError):
    """A parameter has an invalid value, or conflicts with another parameter."""


class ConfigError(DeepPoseError):
    """A recipe or a setting is invalid."""


class DataError(DeepPoseError):
    """A data set, a label file, a skeleton or a prediction file is invalid."""


class MediaError(DeepPoseError):
    """An image or a video cannot be read."""


class ModelError(DeepPoseError):
    """A model file, a run, a checkpoint or pretrained weights cannot be loaded or used."""


class PluginError(DeepPoseError):
    """A plug-in is not registered, cannot be loaded or violates its interface."""


class OutputError(DeepPoseError):
    """An output cannot be written, or writing it would lose data."""


class TrainingError(DeepPoseError):
    """Training diverged, or lacks the memory or the devices that it needs."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint that gives the closest of `valid_names`, or all of them if none is close."""
    valid_names = list(valid_names)
    matches = difflib.get_close_matches(name, valid_names, n=1)
    return f"did you mean '{matches[0]}'?" if matches else f"choose from {', '.join(valid_names)}"
