"""The tables of a report."""

from collections.abc import Mapping
from functools import partial

from deeppose.data.leakage import describe_leakage
from deeppose.evaluation.metrics import select_headline_metrics
from deeppose.reports.pivot import make_pivot_tables
from deeppose.reports.results import PREVIOUS_ENTRY, ReportResults, StageResult
from deeppose.reports.rows import make_stage_rows
from deeppose.reports.score_tables import (
    format_pckh_title,
    omit_duplicate_mean,
    select_pckh_columns,
)
from deeppose.reports.table_rendering import Cell, Table


def make_report_tables(results: ReportResults) -> dict[str, Table]:
    """Return the non-empty tables of `results`, by file stem."""
    entries, stages = results.entries, make_stage_rows(results.entries).items()
    validation = {name: entry.validation for name, entry in entries.items() if entry.validation}
    baseline = "the row before" if results.baseline == PREVIOUS_ENTRY else results.baseline
    best_note = (
        f"; the best by PDJ@0.2 is {results.rank_entries(validation)[0]}" if validation else ""
    )
    make_score_table = partial(Table, select_best=max)
    make_error_table = partial(Table, select_best=min, decimal_places=2)
    make_difference_table = partial(Table, show_sign=True)

    def make_text_table(title: str, column: str, texts: Mapping[str, str]) -> Table:
        if len(texts) == len(entries) > 1 and len(set(texts.values())) == 1:
            texts = {"all": next(iter(texts.values()))}
        return Table(title, {name: {column: text} for name, text in texts.items()})

    tables = {
        "joints": make_text_table(
            "Joints scored, where a row lacks some of the data set's",
            "joints",
            {
                name: ", ".join(entry.joint_names)
                for name, entry in entries.items()
                if entry.joint_names is not None
            },
        ),
        "seen": make_text_table(
            "Test images seen in training",
            "the model",
            {
                name: describe_leakage(entry.leaked_image_count, results.image_count)
                for name, entry in entries.items()
                if entry.is_model
            },
        ),
        **make_pivot_tables(results),
        "means": make_score_table(
            "Means on the test set",
            {name: select_headline_metrics(stage.intervals) for name, stage in stages},
        ),
        "oks": make_score_table(
            "OKS average precision",
            {name: stage.point_metrics.get("oks") for name, stage in stages},
        ),
        "pckh": make_score_table(
            f"{format_pckh_title(results.is_pckh_estimate)} by joint",
            {
                name: select_pckh_columns(stage.point_metrics.get("pckh", {}))
                for name, stage in stages
            },
        ),
        "pcp": make_score_table(
            "Strict PCP by limb",
            {name: omit_duplicate_mean(stage.intervals["pcp"]) for name, stage in stages},
        ),
        "pdj": make_score_table(
            "PDJ@0.2 by joint", {name: stage.intervals["pdj@0.2"] for name, stage in stages}
        ),
        "pixels": make_error_table(
            "Error in pixels",
            {
                name: _make_pixel_row(stage)
                for name, stage in stages
                if "pixels" in stage.point_metrics
            },
        ),
        "pixels-by-joint": make_error_table(
            "Mean error in pixels by joint",
            {name: stage.intervals.get("pixels") for name, stage in stages},
        ),
        "gains": make_difference_table(
            "Each stage minus the one before",
            {name: stage.gain for name, stage in stages if stage.gain},
        ),
        "versus": make_difference_table(
            f"Last stages minus that of {baseline}",
            {name: entry.test.baseline_difference for name, entry in entries.items()},
        ),
        "validation": make_score_table(
            f"Last stages on validation{best_note}",
            {
                name: select_headline_metrics(split.stages[-1].intervals)
                for name, split in validation.items()
            },
        ),
        "validation-versus": make_difference_table(
            f"Last stages minus that of {baseline}, on validation",
            {name: split.baseline_difference for name, split in validation.items()},
        ),
    }
    return {stem: table for stem, table in tables.items() if table.columns}


def _make_pixel_row(stage: StageResult) -> dict[str, Cell]:
    """Return the pixel errors of `stage`, and the count of unpredicted joints if it is not 0."""
    errors = stage.point_metrics["pixels"]
    return {
        "mean": stage.intervals["pixels"].get("mean"),
        "median": errors.get("median"),
        "RMSE": errors.get("rmse"),
        **({"unpredicted": f"{errors['unpredicted']:g}"} if errors["unpredicted"] else {}),
    }
