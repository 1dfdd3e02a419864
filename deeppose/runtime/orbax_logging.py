"""Isolation of Orbax's logging from the host program's."""

import functools
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def silence_orbax() -> Iterator[None]:
    """Disable Orbax's logger within the block, since the caller reports any failure."""
    orbax_logger = logging.getLogger("absl")
    was_disabled, orbax_logger.disabled = orbax_logger.disabled, True
    # Orbax logs through absl, which calls `logging.basicConfig` if the root logger has no handler.
    # The temporary handler is the one that Python uses in that case, so no message is lost.
    root_handler = logging.lastResort or logging.NullHandler()
    if adds_handler := not logging.root.handlers:
        logging.root.addHandler(root_handler)
    try:
        yield
    finally:
        if adds_handler:
            logging.root.removeHandler(root_handler)
        orbax_logger.disabled = was_disabled


@functools.cache
def ignore_closed_loop_errors() -> None:
    """Suppress the traceback that each pending read or write prints after another one fails."""
    original_hook = sys.unraisablehook
    sys.unraisablehook = lambda report: (
        None if str(report.exc_value) == "Event loop is closed" else original_hook(report)
    )
