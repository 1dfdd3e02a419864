import json

from benchmarks import accelerator


def test_small_accelerator_check_passes_on_default_device(tmp_path, capsys):
    assert accelerator.main(["--small", "--out", str(tmp_path / "check.json")]) == 0
    results = json.loads((tmp_path / "check.json").read_text())
    assert results["agreement"]["demo, float32"]["features"] < 1e-4
    assert min(results["whole run"]["demo"].values()) > 0
    assert "hours for every stage" in capsys.readouterr().out
