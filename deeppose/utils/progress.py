"""Progress bars on standard error, and a log handler that does not corrupt them."""

import logging
import sys
from typing import Any

from tqdm import tqdm

TERMINAL_REFRESH_SECONDS = 0.2
FILE_REFRESH_SECONDS = 15


class ConsoleHandler(logging.Handler):
    """Writes log records to standard error, above any progress bar. The CLI installs it."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


class _ProgressBar(tqdm):
    def display(self, *args: Any, **options: Any) -> Any:
        # A log record draws the bar before `delay` has passed, and tqdm ends the bar's line on
        # closing only if it has.
        self.delay = 0
        return super().display(*args, **options)


def make_progress_bar(title: str, total: int, **options: Any) -> tqdm:
    """Return a tqdm bar. If standard error is not a terminal, only the CLI displays it."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    handlers = logging.getLogger("deeppose").handlers
    is_visible = is_terminal or any(isinstance(handler, ConsoleHandler) for handler in handlers)
    interval = TERMINAL_REFRESH_SECONDS if is_terminal else FILE_REFRESH_SECONDS
    options = {"mininterval": interval, "maxinterval": interval, "delay": 1} | options
    return _ProgressBar(desc=title, total=total, disable=not is_visible, **options)
