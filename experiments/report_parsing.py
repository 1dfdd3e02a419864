"""Reading the content of a report's `results.json` into the dataclasses that produced it."""

from collections.abc import Mapping
from typing import Any

from deeppose.evaluation.bootstrap import Interval
from deeppose.reports.results import Intervals, ReportEntry, ReportResults, SplitResult, StageResult


def parse_report(content: Mapping[str, Any]) -> ReportResults:
    """The inverse of `ReportResults.to_json`, for JSON that is already decoded."""
    return ReportResults(
        dataset_name=content["dataset"],
        protocol=content["protocol"],
        instance_count=content["people"],
        image_count=content.get("images", content["people"]),
        baseline=content["baseline"],
        entries={name: _parse_entry(entry) for name, entry in content["entries"].items()},
        is_pckh_estimate=content.get("pckh_estimated"),
        image_errors=content.get("unreadable", []),
        pivot=content.get("pivot"),
    )


def _parse_entry(content: Mapping[str, Any]) -> ReportEntry:
    return ReportEntry(
        test=_parse_split(content["test"], content["curves"]),
        validation=_parse_split(content["validation"]) if "validation" in content else None,
        seed_count=content["seeds"],
        joint_names=content.get("joints"),
        is_model="seen" in content,
        leaked_image_count=content.get("seen"),
        learning_curves=content.get("learning"),
        sweep_name=content.get("sweep"),
        settings=content.get("settings"),
        trial_settings=content.get("trial_settings"),
    )


def _parse_split(content: Mapping[str, Any], pdj_curves: list[Any] | None = None) -> SplitResult:
    point_metric_names = [name for name in content if name not in ("stages", "gains", "versus")]
    stages = [
        StageResult(
            intervals={metric: _parse_intervals(by_part) for metric, by_part in stage.items()},
            gain=_parse_intervals(content["gains"][index - 1]) if index else None,
            pdj_curves=pdj_curves[index] if pdj_curves else {},
            point_metrics={name: content[name][index] for name in point_metric_names},
        )
        for index, stage in enumerate(content["stages"])
    ]
    return SplitResult(stages, _parse_intervals(content["versus"]) if "versus" in content else None)


def _parse_intervals(content: Mapping[str, list[Any]]) -> Intervals:
    return {name: Interval._make(values) for name, values in content.items()}
