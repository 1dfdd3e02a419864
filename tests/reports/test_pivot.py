import json

import numpy as np
import pytest

import deeppose
from deeppose.reports.latex import render_latex
from deeppose.reports.pivot import choose_default_pivot, make_pivot_tables, validate_pivot
from deeppose.reports.results import ReportResults


def get_stage_scores(loss, sigma):
    first_score = {"l2": 0.5, "rle": 0.6}[loss]
    return [first_score, first_score + sigma / 100]


@pytest.fixture
def entries(make_sweep_entries):
    return make_sweep_entries({"loss": ["l2", "rle"], "sigma": [1, 2]}, get_stage_scores)


def make_pcp_table(entries, *pivot):
    return make_pivot_tables(ReportResults("lsp", "", 1, 1, "", entries, pivot=pivot))["pivot-pcp"]


def get_means(table):
    return {name: [round(cell.mean) for cell in row.values()] for name, row in table.rows.items()}


def test_two_swept_settings_give_last_stages_in_percent_with_seed_deviation(entries):
    table = make_pcp_table(entries, *choose_default_pivot(entries.values()))
    assert table.columns == ["sigma=1", "sigma=2"]
    assert get_means(table) == {"loss=l2": [51, 52], "loss=rle": [61, 62]}
    assert "51.0 ± 1.0" in table.render_markdown()
    assert "loss=l2,sigma=1,51.0,,,1.0" in table.render_csv()
    latex = render_latex(table, "pivot")
    assert r"\textbf{62.0}{\scriptsize$\pm$1.0}" in latex and latex.count(r"\textbf") == 1
    assert "standard deviation over seeds" in latex


def test_setting_that_a_stage_ignores_makes_no_duplicate_row(entries):
    assert list(get_means(make_pcp_table(entries, "stages", "loss")).items()) == [
        ("stages=1", [50, 60]),
        ("stages=2 sigma=1", [51, 61]),
        ("stages=2 sigma=2", [52, 62]),
    ]


@pytest.mark.parametrize(
    "pivot", ["ab", ["sigma"], ["sigma", "sigma"], ["seed", "sigma"], ["stages", "sgima"]]
)
def test_invalid_pivot_raises(pivot):
    with pytest.raises(deeppose.ArgumentError, match="pivot"):
        validate_pivot(pivot, ["sigma", "a", "b"])


def test_trials_with_the_same_runs_are_one_entry(
    run_cli, finished_sweep, synthetic_directory, tiny_overrides, tmp_path, monkeypatch
):
    monkeypatch.setattr("deeppose.reports.report.make_report_figures", lambda *_: {})
    grid, store = {"stages": [1, 2], "stage2.sigma": [1.0, 1.5]}, finished_sweep[0] / "runs"
    deeppose.sweep(
        "demo", synthetic_directory, tmp_path / "sweep", grid, tiny_overrides, store=store
    )
    options = "--data", synthetic_directory, "--out", tmp_path / "report"
    stdout = run_cli("report", tmp_path / "sweep", *options, "--pivot", "stage2.sigma,stages")
    entries = json.loads((tmp_path / "report/results.json").read_text())["entries"]
    assert list(entries) == ["stages=1", "stages=2 stage2.sigma=1.0", "stages=2 stage2.sigma=1.5"]
    assert "AUC in percent, by stage2.sigma and stages" in stdout
    stages = entries["stages=2 stage2.sigma=1.5"]["test"]["stages"]
    (row,) = (
        line
        for line in (tmp_path / "report/tables/pivot-auc.tex").read_text().splitlines()
        if line.startswith("stage2.sigma=1.5")
    )
    assert all(f"{100 * stage['auc']['mean'][0]:.1f}" in row for stage in stages)


def test_average_precision_has_deviation_over_seeds(real_data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("deeppose.reports.report.make_report_figures", lambda *_: {})
    dataset = deeppose.load_dataset(real_data_directory / "coco-sample", "test-only")
    paths = [tmp_path / f"{error}.npy" for error in (1, 3)]
    for path in paths:
        np.save(path, dataset.test.poses + int(path.stem))
    results = deeppose.report({"method": paths}, dataset, tmp_path / "report")
    expected = np.std([deeppose.score(path, dataset)["oks"]["AP"] for path in paths], ddof=1)
    assert results["entries"]["method"]["test"]["seed_sd"] == [{"AP": pytest.approx(expected)}]
    assert expected > 0
