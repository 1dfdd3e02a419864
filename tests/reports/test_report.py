import csv
import json
import re

import numpy as np
import pytest

import deeppose
from deeppose.prediction.estimator import PoseEstimator
from deeppose.reports.score_tables import select_pckh_columns
from deeppose.reports.tables import make_report_tables
from experiments.report_parsing import parse_report

SPECIAL_FILE_NAME = "_<b>$x^$ & é.npy"


@pytest.fixture
def prediction_file(synthetic_directory, tmp_path, rng):
    labels = deeppose.load_dataset(synthetic_directory).test.poses
    np.save(tmp_path / SPECIAL_FILE_NAME, labels + rng.normal(0, 2, labels.shape))
    return tmp_path / SPECIAL_FILE_NAME


@pytest.fixture
def figures_disabled(monkeypatch):
    """Skips the plots, which take most of a report's time."""
    monkeypatch.setattr("deeppose.reports.report.make_report_figures", lambda *_: {})


def test_report_compares_sweep_with_prediction_file(
    run_cli, finished_sweep, synthetic_directory, prediction_file, tmp_path, monkeypatch
):
    (sweep_directory, trials), output_directory = finished_sweep, tmp_path / "report"
    options = "--data", synthetic_directory, "--out", output_directory
    calls, estimate_poses = [], PoseEstimator.estimate_poses

    def record_call(*args, **kwargs):
        calls.append(args)
        return estimate_poses(*args, **kwargs)

    monkeypatch.setattr(PoseEstimator, "estimate_poses", record_call)
    stdout = run_cli("report", sweep_directory, prediction_file, *options)
    assert len(calls) == 3  # the shared stage 1, and two different stages 2
    assert "Strict PCP by limb" in stdout and "PCP in percent, by stages and sigma" in stdout
    lines = (output_directory / "tables/means.csv").read_text(encoding="utf-8").splitlines()
    row_names = [row[0] for row in csv.reader(lines) if row[1] == "AUC"]
    stage_names = "all, stage 1", "sigma=1.0, stage 2", "sigma=1.5, stage 2"
    sweep_rows = [f"{sweep_directory.name}: {name}" for name in stage_names]
    assert row_names == [*sweep_rows, SPECIAL_FILE_NAME]
    means_only = (output_directory / "tables/pdj.tex").read_text("utf-8")
    assert r"\textbf" in means_only and "(0." not in means_only
    assert "(0." in (output_directory / "tables/pdj-intervals.tex").read_text("utf-8")

    results = json.loads((output_directory / "results.json").read_text())
    first_trial, second_trial, external = results["entries"].values()
    expected_stages = deeppose.evaluate(trials[1].run, synthetic_directory)
    for actual, expected in zip(second_trial["test"]["stages"], expected_stages, strict=True):
        mean, low, high, _ = actual["auc"]["mean"]
        assert low < mean < high
        assert mean == pytest.approx(expected["auc"]["mean"], abs=1e-4)
        assert actual["pixels"]["mean"][0] == pytest.approx(expected["pixels"]["mean"], abs=1e-2)
    assert second_trial["sweep"] == sweep_directory.name
    assert second_trial["settings"] == {"sigma": 1.5}
    external_pcp, baseline_pcp = (
        entry["test"]["stages"][-1]["pcp"]["mean4"][0] for entry in (external, first_trial)
    )
    assert external["test"]["versus"]["PCP"][0] == pytest.approx(external_pcp - baseline_pcp)
    assert first_trial["seen"] == 0 and "seen" not in external
    assert "none of the 31 test images" in stdout
    assert "validation" in first_trial and "validation" not in external

    page = (output_directory / "index.html").read_text(encoding="utf-8")
    assert "<b>" not in page and "_&lt;b&gt;$x^$ &amp; é.npy" in page
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    for stem in ("stages", "pdj", "learning", "1-sweep-sigma", "1-displacements", "1-worst"):
        assert (output_directory / f"figures/{stem}.pdf").read_bytes().startswith(b"%PDF")

    # A second report deletes the first one's files, and keeps the user's.
    (output_directory / "figures/mine.png").touch()
    run_cli("report", prediction_file, *options)
    stems = {path.stem for path in output_directory.glob("figures/[!.]*")}
    assert stems == {"stages", "pdj", "mine"}
    assert not (output_directory / "tables/versus.csv").exists()


@pytest.mark.usefixtures("figures_disabled")
def test_pckh_and_pixel_errors_equal_those_of_score(synthetic_directory, tmp_path, rng):
    labels = rng.uniform(0, 60, (8, 16, 2))
    image_paths = deeppose.load_dataset(synthetic_directory).test.files
    records = [
        {"image": str(path), "joints": pose.tolist(), "center": [30, 30], "scale": 0.3}
        for path, pose in zip(image_paths, labels, strict=False)
    ]
    (tmp_path / "mpii.json").write_text(json.dumps(records))
    mpii = deeppose.load_dataset(tmp_path / "mpii.json", "test-only")
    near, far = (mpii.test.poses + rng.normal(0, std, labels.shape) for std in (4, 20))
    far[0, 0] = np.nan
    paths = [tmp_path / "near.npy", tmp_path / "far.npy"]
    for path, poses in zip(paths, (near, far), strict=True):
        np.save(path, poses)
    results = deeppose.report(paths, mpii, tmp_path / "report")
    assert results == json.loads((tmp_path / "report/results.json").read_text())
    tables = make_report_tables(parse_report(results))
    for path in paths:
        scores, pixels = deeppose.score(path, mpii), tables["pixels"].rows[path.name]
        assert tables["pckh"].rows[path.name] == pytest.approx(select_pckh_columns(scores["pckh"]))
        expected = [scores["pixels"][key] for key in ("mean", "median", "rmse")]
        assert [pixels["mean"].mean, pixels["median"], pixels["RMSE"]] == pytest.approx(expected)
    _, near_row, far_row = tables["pixels"].format_cells()
    assert (near_row[1].is_best, far_row[1].is_best, far_row[-1]) == (True, False, "1")


@pytest.mark.usefixtures("figures_disabled")
def test_report_replaces_only_its_own_unedited_files(
    synthetic_directory, prediction_file, tmp_path, monkeypatch
):
    files, output_directory = {"index.html": b"page"}, tmp_path / "report"
    monkeypatch.setattr("deeppose.reports.report.render_report_files", lambda *_: files.items())
    output_directory.mkdir()
    for name in ("results.json", "index.html"):  # a report with a file list, but no checksums
        (output_directory / name).write_text("old")
    (output_directory / ".written").write_text("results.json\nindex.html")
    deeppose.report(prediction_file, synthetic_directory, output_directory)
    assert (output_directory / "index.html").read_text() == "page"

    for name in ("index.html", "tables.md"):  # the user edits the first, and creates the second
        files[name] = b"page"
        (output_directory / name).write_text("mine")
        with pytest.raises(deeppose.OutputError, match=f"{name} .*force"):
            deeppose.report(prediction_file, synthetic_directory, output_directory)
        assert (output_directory / name).read_text() == "mine"
        deeppose.report(prediction_file, synthetic_directory, output_directory, force=True)
        assert (output_directory / name).read_text() == "page"


def test_invalid_arguments_print_one_line_and_write_nothing(
    run_failing_cli, run_directory, synthetic_directory, prediction_file, tmp_path
):
    argv, output_directory = ("report", "--data", synthetic_directory, "--out"), tmp_path / "out"
    assert str(run_directory) in run_failing_cli(*argv, run_directory, prediction_file)
    assert "nowhere" in run_failing_cli(*argv, output_directory, "nowhere")
    assert "--baseline" in run_failing_cli(
        *argv, output_directory, run_directory, "--baseline", "x"
    )
    assert not output_directory.exists()
