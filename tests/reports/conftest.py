import itertools
from pathlib import Path

import pytest

from deeppose.evaluation.bootstrap import Interval
from deeppose.reports.results import ReportEntry, SplitResult, StageResult
from deeppose.training.sweeps import SweepTrial


def make_stage_result(score):
    by_part = {"mean": Interval(score, score - 0.05, score + 0.05, 0.01)}
    return StageResult(dict.fromkeys(("pcp", "pdj@0.1", "pdj@0.2", "auc"), by_part))


@pytest.fixture
def make_sweep_entries():
    """A function of a grid and `get_stage_scores(*values)` that returns the entries by name."""

    def make_entries(grid, get_stage_scores):
        entries = {}
        for values in itertools.product(*grid.values()):
            settings = dict(zip(grid, values, strict=True))
            split = SplitResult([make_stage_result(score) for score in get_stage_scores(*values)])
            entries[SweepTrial(settings, Path()).name] = ReportEntry(
                test=split, validation=split, sweep_name="mine", settings=settings
            )
        return entries

    return make_entries
