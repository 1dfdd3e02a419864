import sys
from contextlib import nullcontext

import pytest

from deeppose.cli.messages import log_to_console
from deeppose.utils.progress import make_progress_bar


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("is_cli", [False, True])
def test_progress_bar_shows_only_on_terminal_or_in_cli(capsys, monkeypatch, is_terminal, is_cli):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with log_to_console() if is_cli else nullcontext():
        make_progress_bar("title", 3, delay=0).close()
    assert ("title" in capsys.readouterr().err) == (is_terminal or is_cli)
