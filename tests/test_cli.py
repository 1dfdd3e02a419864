import json
import logging
import re
import subprocess
import sys

import numpy as np
import pytest
import yaml
from PIL import Image

import deeppose
from deeppose.cli import main
from deeppose.cli.parser import SUBCOMMANDS


def test_predict_then_score_agrees_with_evaluate(
    run_cli, run_directory, synthetic_directory, tmp_path
):
    out = tmp_path / "new directory" / "poses.json"
    options = "--model", run_directory, "--box", "image", "--out", out
    run_cli("predict", synthetic_directory / "images", *options)
    records = json.loads(out.read_text())
    with Image.open(records[0]["file_name"]) as image:
        assert records[0]["bbox"] == [0, 0, *image.size]
    assert (len(records), len(records[0]["keypoints"])) == (62, 42)
    assert all(0 <= confidence <= 1 for confidence in records[0]["keypoints"][2::3])

    scored = json.loads(run_cli("score", out, "--data", synthetic_directory, "--json"))
    _, last_stage = json.loads(
        run_cli("evaluate", run_directory, "--data", synthetic_directory, "--json")
    )["stages"]
    assert scored["pcp"] == last_stage["pcp"]
    assert scored["auc"] == pytest.approx(last_stage["auc"], abs=1e-4)


def test_predict_uses_explicit_box(run_cli, run_directory, synthetic_directory, tmp_path):
    image, out = synthetic_directory / "images/im0001.jpg", tmp_path / "poses.json"
    model_path = run_directory / "model.safetensors"
    run_cli("predict", image, "--model", model_path, "--box", "5,6,70,80.5", "--out", out)
    assert json.loads(out.read_text())[0]["bbox"] == [5, 6, 70, 80.5]


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        ("predict {image} --model {run} --box 1,2,3 --out {out}/p.json", "--box.*1,2,3"),
        ("predict {image} --model {run} --box 900,0,9,9 --out {out}/p.json", "outside"),
        ("predict missing.jpg --model {run} --out {out}/p.json", r"missing\.jpg"),
        ("predict {out} --model {run} --out {out}/p.json", "no images"),
        ("predict {image} --model {run} --out {image}", r"--out.*\.json"),
        ("predict {image} --model {run} --out {image}/a.json", r"write .*a\.json"),
        ("evaluate {out} --data {data}", "no model"),
        ("evaluate {image} --data {data}", r"im0001\.jpg"),
        ("evaluate {run} --data {data} --protocol raw", r"protocol.*\braw\b"),
        ("evaluate {run}", "--data"),
        ("evaluate {run} --data {data} --limit 0", "--limit 0"),
        ("evaluate {run} --data {data} --box missing.json", r"missing\.json.*--box"),
        ("report {run} --data {data} --out {out} --pivot stages,sigma", "--pivot.*'sigma'"),
        ("train --data {data} --out {out} --set sgima=1", "'sigma'"),
    ],
)
def test_cli_prints_one_line_on_invalid_input(
    run_failing_cli, run_directory, synthetic_directory, tmp_path, command, pattern
):
    image = synthetic_directory / "images/im0001.jpg"
    paths = {"image": image, "run": run_directory, "data": synthetic_directory, "out": tmp_path}
    argv = (argument.format_map(paths) for argument in command.split())
    assert re.search(pattern, run_failing_cli(*argv))
    assert not any(tmp_path.iterdir())


def test_score_does_not_import_jax(synthetic_directory, tmp_path):
    np.save(path := tmp_path / "poses.npy", deeppose.load_dataset(synthetic_directory).test.poses)
    code = "import sys; from deeppose.cli import main; sys.exit(main() or 'jax' in sys.modules)"
    subprocess.check_call(
        [sys.executable, "-c", code, "score", path, "--data", synthetic_directory]
    )


def test_parser_imports_no_array_library():
    code = "import sys, deeppose.cli; sys.exit(bool({'jax', 'numpy'} & {*sys.modules}))"
    subprocess.check_call([sys.executable, "-c", code])


@pytest.mark.parametrize("command", SUBCOMMANDS)
def test_subcommand_prints_help(run_cli, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        run_cli(command, "--help")
    assert f"usage: deeppose {command}" in capsys.readouterr().out


def test_version_matches_package_and_citation(run_cli, capsys, pytestconfig):
    with pytest.raises(SystemExit, match="0"):
        run_cli("--version")
    citation = yaml.safe_load((pytestconfig.rootpath / "CITATION.cff").read_bytes())
    assert capsys.readouterr().out.split() == ["deeppose", deeppose.__version__]
    assert citation["version"] == deeppose.__version__


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("set `force=True` or change `out`", "set --force or change --out"),
        ('`box="auto"`, `box=(1, 2, 3)`', "--box auto, --box 1,2,3"),
        ("`min_confidence=2` `overrides`", "--min-confidence 2 --set"),
        ("`each` and `model` are 100% batch=16", "`each` and `model` are 100% batch=16"),
    ],
)
def test_parameters_are_rewritten_as_flags(monkeypatch, capsys, message, expected):
    def log_and_raise(*args, **kwargs):
        logging.getLogger("deeppose.example").info(message)
        raise deeppose.ArgumentError(message)

    monkeypatch.setattr(deeppose, "export", log_and_raise)
    assert main(["export", "--out", "model.jax"]) == 2
    assert capsys.readouterr().err.splitlines() == [expected, f"deeppose: {expected}"]
    assert not logging.getLogger("deeppose").handlers


def test_demo_stage_2_improves_on_stage_1(run_cli, tmp_path):
    overrides = "stages=2", "stage1.steps=50", "stage2.steps=120"
    lines = run_cli("demo", "--out", tmp_path, "--set", *overrides).splitlines()
    assert lines[0].startswith("synthetic figures")
    header_index = next(index for index, line in enumerate(lines) if "PDJ@0.1" in line)
    header, _, *rows = (re.split(r"\s*\|\s*", line) for line in lines[header_index:][:4])
    first_pdj, second_pdj = (float(row[header.index("PDJ@0.1")]) for row in rows)
    assert second_pdj > first_pdj + 0.1
    with Image.open(tmp_path / "stages.png") as grid:
        assert grid.width == 3 * 220


@pytest.mark.slow
def test_default_recipe_trains_evaluates_and_predicts_on_flic(
    run_cli, run_failing_cli, real_data_directory, tmp_path
):
    flic, run_directory, out = (
        real_data_directory / "flic-sample",
        tmp_path / "run",
        tmp_path / "poses.json",
    )
    overrides = "steps=2", "batch=2", "depth=2", "frozen=1", "taps=1", "size=28", "validation=4"
    run_cli(
        "train", "--data", flic, "--out", run_directory, "--set", *overrides
    )  # the default recipe
    stages = json.loads(run_cli("evaluate", run_directory, "--data", flic, "--json"))["stages"]
    assert [(scores["people"], scores["protocol"]) for scores in stages] == [(24, "modec")] * 2
    assert all(0 < scores["confidence"]["mean"] < 1 for scores in stages)
    run_cli(
        "predict",
        min((flic / "images").iterdir()),
        "--model",
        run_directory,
        "--box",
        "image",
        "--out",
        out,
    )
    assert len(json.loads(out.read_text())[0]["keypoints"]) == 33
    assert "test split" in run_failing_cli(
        "evaluate", run_directory, "--data", real_data_directory / "lspet"
    )


def test_effort_selects_stage_count(
    run_cli, run_failing_cli, run_directory, synthetic_directory, tmp_path
):
    options = "--data", synthetic_directory, "--json", "--effort"
    fast, full = (
        json.loads(run_cli("evaluate", run_directory, *options, effort))["stages"]
        for effort in ("fast", "full")
    )
    assert fast == full[:1]
    out = tmp_path / "poses.json"
    run_cli(
        "predict",
        synthetic_directory,
        "--model",
        run_directory,
        "--box",
        "image",
        "--effort",
        "fast",
        "--out",
        out,
    )
    assert (
        json.loads(run_cli("score", out, "--data", synthetic_directory, "--json"))["pcp"]
        == fast[0]["pcp"]
    )
    assert "'fast'" in run_failing_cli("evaluate", run_directory, *options, "fats")
