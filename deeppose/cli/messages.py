"""Showing the library's log records and errors on the command line, in terms of its flags."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from deeppose.utils.progress import ConsoleHandler

_PARAMETER_PATTERN = re.compile(r"`(?P<name>\w+)(?:=(?P<value>[^`]*))?`")


class FlagFormatter(logging.Formatter):
    """Rewrites API parameters in backticks as flags: `box="auto"` becomes `--box auto`."""

    flags: Mapping[str, str] = {}  # by parameter name; any other name is left as it is

    def format(self, record: logging.LogRecord) -> str:
        return _PARAMETER_PATTERN.sub(self._format_flag, super().format(record))

    def _format_flag(self, match: re.Match[str]) -> str:
        flag, value = self.flags.get(match["name"]), match["value"]
        if flag is None:
            return match[0]
        if value in (None, "True"):
            return flag
        if re.fullmatch(r"[(\[].*[)\]]", value):  # a sequence, such as a box
            value = value[1:-1].replace(", ", ",")
        return f"{flag} " + re.sub(r"""^(["'])(.+)\1$""", r"\2", value)


@contextmanager
def log_to_console() -> Iterator[FlagFormatter]:
    """Write the package's records of level INFO and above to standard error during the block."""
    logger, handler = logging.getLogger("deeppose"), ConsoleHandler()
    handler.setFormatter(formatter := FlagFormatter())
    original_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield formatter
    finally:
        logger.removeHandler(handler)
        logger.setLevel(original_level)
