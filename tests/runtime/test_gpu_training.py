import json
from unittest import mock

import numpy as np
import pytest

import deeppose
from benchmarks import gpu_training


@pytest.mark.parametrize("case", gpu_training.CASES)
def test_case_is_a_valid_recipe(case):
    recipe = deeppose.load_recipe(*gpu_training.CASES[case])
    assert recipe.stages[0].backbone.pretrained == (case == "quick")


@pytest.mark.parametrize(
    ("seconds", "expected"), [(0, [40, 40]), (257.5, [5000, 2500]), (10**6, [10_000, 5000])]
)
def test_stages_are_shortened_in_proportion_to_fit_the_time(seconds, expected):
    trial = gpu_training.RunTiming(80, np.array([640, 640]), np.array([1 / 64, 1 / 64]))
    # The trial took 80 s, of which 60 s were overhead; 7,500 steps take 117 s.
    actual = gpu_training.fit_step_counts(trial, np.array([10_000, 5000]), seconds)
    assert actual.tolist() == expected


def test_small_run_reports_scores_curves_and_projection(synthetic_directory, tmp_path, capsys):
    paths = "--data", str(synthetic_directory), "--runs", str(tmp_path)
    with mock.patch.object(deeppose, "report", autospec=True) as report:  # its plots are slow
        gpu_training.main(["paper", "--small", "--minutes", "0", *paths])
    results = json.loads(capsys.readouterr().out)
    assert results["steps"] == [40] and results["minutes at full length"] > results["minutes"] > 0
    assert 0 <= results["PCP mean4"][0] <= 1 and results["validation"][0]["step"] == 40
    assert str(report.call_args.args[2]) == results["report"]
