import sys

import pytest

from deeppose import PluginError
from deeppose.networks.losses import LOSSES
from deeppose.networks.plugins import load_plugins

REGISTER = "import deeppose\ndeeppose.register_loss({!r}, constant_loss)\n"
MODULE_IMPORT = "import sibling\ndef constant_loss(output, targets):\n    return sibling.WEIGHT\n"
LOCAL_IMPORT = (
    "def constant_loss(output, targets):\n    from sibling import WEIGHT\n    return WEIGHT\n"
)


@pytest.fixture
def write_plugin(tmp_path, monkeypatch):
    monkeypatch.setattr(LOSSES, "plugins", {})
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_files(directory_name, loss_name, weight, source=MODULE_IMPORT):
        sys.modules.pop("sibling", None)  # as in a new process
        (directory := tmp_path / directory_name).mkdir(exist_ok=True)
        (directory / "sibling.py").write_text(f"WEIGHT = {weight}")
        (path := directory / f"{loss_name}.py").write_text(source + REGISTER.format(loss_name))
        return path

    yield write_files
    sys.modules.pop("sibling", None)


def test_each_plugin_imports_its_own_sibling(write_plugin):
    load_plugins([write_plugin("a", "first", 1), write_plugin("b", "second", 2)])
    assert [LOSSES[name](None, None) for name in ("first", "second")] == [1, 2]


def test_ambiguous_import_inside_a_function_fails(write_plugin):
    load_plugins([write_plugin("a", "first", 1), write_plugin("b", "second", 2, LOCAL_IMPORT)])
    with pytest.raises(ImportError, match="sibling"):
        LOSSES["second"](None, None)


@pytest.mark.parametrize("source", [MODULE_IMPORT, LOCAL_IMPORT])
def test_digest_covers_an_imported_sibling(write_plugin, source):
    digests = []
    for weight in (1, 1, 2):
        load_plugins([write_plugin("a", "first", weight, source)])
        digests.append(LOSSES.compute_digest("first"))
        assert LOSSES["first"](None, None) == weight
    assert digests[0] == digests[1] != digests[2]


def test_conflicting_registrations_are_rejected(write_plugin):
    first = write_plugin("a", "first", 1)
    second = write_plugin("b", "first", 2)
    with pytest.raises(PluginError, match="loss 'first'"):
        load_plugins([first, second])


def test_cli_runs_every_plugin_and_reports_errors_in_one_line(
    write_plugin, run_failing_cli, tmp_path
):
    first, broken = write_plugin("a", "first", 1), write_plugin("a", "broken", 1, "def (\n")
    command = "evaluate", "--data", tmp_path, "--plugin", first, "--plugin"
    assert "broken.py: SyntaxError" in run_failing_cli(*command, broken)
    assert "first" in LOSSES.plugins
    assert "missing.py" in run_failing_cli(*command, tmp_path / "missing.py")


def test_cli_rejects_two_values_for_a_single_valued_option(run_failing_cli):
    assert "--data" in run_failing_cli("evaluate", "--data", "a", "--data", "b")
