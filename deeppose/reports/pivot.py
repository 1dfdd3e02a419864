"""Pivot tables: one swept setting by another, with the mean and standard deviation over seeds."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from deeppose.errors import ArgumentError, format_suggestion
from deeppose.evaluation.metrics import select_headline_metrics
from deeppose.reports.results import (
    SEED_STD_KEY,
    ReportEntry,
    ReportResults,
    StageResult,
    select_benchmark_metrics,
)
from deeppose.reports.rows import (
    find_swept_keys,
    format_setting_values,
    join_settings,
    select_common_settings,
    split_trials,
)
from deeppose.reports.score_tables import format_pckh_title
from deeppose.reports.table_rendering import SeedMean, Table

STAGES_KEY = "stages"  # need not be swept, since every stage of a cascade is scored


class _RowLabel(NamedTuple):
    source_name: str  # empty for the only sweep of a report
    settings: tuple[tuple[str, str], ...]  # the row key first


def validate_pivot(pivot: Sequence[str], swept_keys: Collection[str]) -> None:
    """Raise `ArgumentError` unless `pivot` is two different keys, each swept or STAGES_KEY."""
    if isinstance(pivot, str) or len(pivot) != 2 or pivot[0] == pivot[1]:
        raise ArgumentError("`pivot` takes two different settings, such as stages and sigma")
    if "seed" in pivot:
        raise ArgumentError("`pivot`: each cell is the mean over 'seed'; name another setting")
    valid_keys = list(dict.fromkeys([STAGES_KEY, *swept_keys]))
    for key in pivot:
        if key not in valid_keys:
            hint = format_suggestion(key, valid_keys)
            raise ArgumentError(f"`pivot`: no sweep in the report varies '{key}'; {hint}")


def choose_default_pivot(entries: Collection[ReportEntry]) -> Sequence[str] | None:
    """Return the first two swept keys, or STAGES_KEY and the only one; None if there is no pair."""
    keys = find_swept_keys(split_trials(entries))
    if len(keys) == 1 and any(len(entry.test.stages) > 1 for entry in entries):
        keys = list(dict.fromkeys([STAGES_KEY, *keys]))
    return keys[:2] if len(keys) > 1 else None


def make_pivot_tables(results: ReportResults) -> dict[str, Table]:
    """Return a table in percent for each main test metric, by file stem."""
    if not results.pivot:
        return {}
    row_key, column_key = results.pivot
    rows_by_metric: dict[str, dict[str, dict[str, SeedMean]]] = defaultdict(dict)
    for name, stages in _make_rows(results.entries, row_key, column_key).items():
        for column, stage in stages.items():
            for metric, cell in _select_percentages(stage).items():
                rows_by_metric[metric].setdefault(name, {})[column] = cell
    titles = {"PCP": "Strict PCP", "PCKh": format_pckh_title(results.is_pckh_estimate)}
    return {
        "pivot-" + metric.lower().replace("@", "-").replace(" ", "-"): Table(
            f"{titles.get(metric, metric)} in percent, by {row_key} and {column_key}",
            rows,
            select_best=max,
            decimal_places=1,
            has_one_metric=True,
        )
        for metric, rows in rows_by_metric.items()
    }


def _make_rows(
    entries: Mapping[str, ReportEntry], row_key: str, column_key: str
) -> dict[str, dict[str, StageResult]]:
    """Return the stage in each cell, by row name and column name.

    Other swept settings split a row. Rows with equal results, which differ only in settings that
    their stages ignore, are merged and named by their common settings.
    """
    cells: dict[_RowLabel, dict[str, StageResult]] = defaultdict(dict)
    for label, column, stage in _iterate_cells(entries, row_key, column_key):
        cells[label].setdefault(column, stage)
    row_values = [dict(label.settings).get(row_key) for label in cells]
    groups: dict[tuple[str, str], list[_RowLabel]] = defaultdict(list)
    for label in sorted(cells, key=lambda key: row_values.index(dict(key.settings).get(row_key))):
        intervals = {column: stage.intervals for column, stage in cells[label].items()}
        groups[label.source_name, json.dumps(intervals, sort_keys=True)].append(label)
    rows = {}
    for group in groups.values():
        first = group[0]
        others = [label for label in cells if label.source_name == first.source_name]
        settings = select_common_settings(
            [dict(label.settings) for label in group],
            [dict(label.settings) for label in others if label not in group],
        )
        name = ": ".join(filter(None, [first.source_name, join_settings(settings)]))
        rows[name or "all"] = cells[first]
    return rows


def _iterate_cells(
    entries: Mapping[str, ReportEntry], row_key: str, column_key: str
) -> Iterator[tuple[_RowLabel, str, StageResult]]:
    """Yield the row, the column and the stage of each result that has a value of `column_key`."""
    label_keys = dict.fromkeys([row_key, *find_swept_keys(split_trials(entries.values()))])
    label_keys.pop(column_key, None)
    has_several_sweeps = len({entry.sweep_name for entry in entries.values()} - {None}) > 1
    for name, entry in entries.items():
        source_name = entry.sweep_name or name
        if entry.sweep_name and not has_several_sweeps:
            source_name = ""
        stages = [({STAGES_KEY: str(n)}, stage) for n, stage in enumerate(entry.test.stages, 1)]
        if STAGES_KEY not in (row_key, column_key):
            stages = [({}, entry.test.stages[-1])]
        for trial in split_trials([entry]):
            for stage_setting, stage in stages:
                values = format_setting_values(trial) | stage_setting
                if column_key in values:
                    settings = tuple((key, values[key]) for key in label_keys if key in values)
                    column = join_settings({column_key: values[column_key]})
                    yield _RowLabel(source_name, settings), column, stage


def _select_percentages(stage: StageResult) -> dict[str, SeedMean]:
    """Return each main metric of `stage` in percent, by its display name."""
    fractions = {
        metric: (interval.mean, interval.seed_std)
        for metric, interval in select_headline_metrics(stage.intervals).items()
    }
    for metric, mean in select_benchmark_metrics(stage.point_metrics).items():
        fractions[metric] = mean, stage.point_metrics.get(SEED_STD_KEY, {}).get(metric)
    return {
        metric: SeedMean(100 * mean, None if seed_std is None else 100 * seed_std)
        for metric, (mean, seed_std) in fractions.items()
    }
