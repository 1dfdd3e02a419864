"""The metrics of a report, and their conversion to the JSON of `results.json`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from deeppose.evaluation.bootstrap import Interval
from deeppose.evaluation.metrics import select_headline_metrics

RESULTS_FORMAT = 1
PREVIOUS_ENTRY = "previous"  # as the baseline, compares each entry with the one before it
SEED_STD_KEY = "seed_sd"  # the point metric with the deviations of `select_benchmark_metrics`

Intervals = dict[str, Interval]  # by body part, or by the name of a headline metric
LearningCurves = dict[str, list[tuple[int, float]]]  # (step, value) points, by the logged quantity


@dataclass(frozen=True)
class StageResult:
    """The metrics of one cascade stage on one split, over all seeds of an entry."""

    intervals: dict[str, Intervals]  # by metric, such as "pcp" or "pixels"
    gain: Intervals | None = None  # this stage minus the previous one; None for stage 1
    # The other two fields are filled only for the test split.
    pdj_curves: dict[str, list[float]] = field(default_factory=dict)  # by body part
    # Metrics that have no bootstrap interval: "oks", "pixels" and those of the data set.
    point_metrics: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class SplitResult:
    """The metrics of every stage on the test or validation split."""

    stages: list[StageResult]
    baseline_difference: Intervals | None = None  # the last stage minus the baseline's last stage

    def to_dict(self) -> dict[str, Any]:
        point_metrics = {
            name: [stage.point_metrics[name] for stage in self.stages]
            for name in self.stages[0].point_metrics
        }
        return _omit_none_values(
            stages=[stage.intervals for stage in self.stages],
            gains=[stage.gain for stage in self.stages[1:]],
            versus=self.baseline_difference,
        ) | {name: by_stage for name, by_stage in point_metrics.items() if any(by_stage)}


@dataclass(frozen=True)
class ReportEntry:
    """One compared method: a model, a prediction file, or runs that differ only in their seed."""

    test: SplitResult
    validation: SplitResult | None = None
    seed_count: int = 1
    joint_names: list[str] | None = None  # the predicted joints, if the data set has others too
    is_model: bool = False  # False for prediction files, whose training images are unknown
    leaked_image_count: int | None = None  # test images used in training; None if not recorded
    learning_curves: list[LearningCurves] | None = None  # of the first seed, for each stage
    sweep_name: str | None = None
    settings: dict[str, Any] | None = None  # the sweep's settings, except the seed
    # Each combination of settings that gives these runs, if several do; `settings` is then common.
    trial_settings: list[dict[str, Any]] | None = None

    def to_dict(self) -> dict[str, Any]:
        return _omit_none_values(
            seeds=self.seed_count,
            test=self.test.to_dict(),
            curves=[stage.pdj_curves for stage in self.test.stages],
            validation=self.validation and self.validation.to_dict(),
            joints=self.joint_names,
            learning=self.learning_curves,
            sweep=self.sweep_name,
            settings=self.settings,
            trial_settings=self.trial_settings,
        ) | ({"seen": self.leaked_image_count} if self.is_model else {})

    @property
    def validation_pdj(self) -> Interval | None:
        """The last stage's mean PDJ@0.2 on validation, if there is one."""
        return (
            self.validation.stages[-1].intervals["pdj@0.2"].get("mean") if self.validation else None
        )


@dataclass(frozen=True)
class ReportResults:
    """All the metrics from which a report's tables and curves are made."""

    dataset_name: str
    protocol: str
    instance_count: int
    image_count: int
    baseline: str  # the name of an entry, or PREVIOUS_ENTRY
    entries: dict[str, ReportEntry]
    is_pckh_estimate: bool | None = None  # None if the data set has no metrics of its own
    image_errors: list[str] = field(default_factory=list)  # one for each unreadable test image
    pivot: Sequence[str] | None = None  # the settings of the pivot tables' rows and columns

    def to_json(self) -> str:
        """Return the content of `results.json`, where an `Interval` is a list of its fields."""
        return json.dumps(
            _omit_none_values(
                format=RESULTS_FORMAT,
                dataset=self.dataset_name,
                protocol=self.protocol,
                people=self.instance_count,
                images=self.image_count,
                pckh_estimated=self.is_pckh_estimate,
                baseline=self.baseline,
                entries={name: entry.to_dict() for name, entry in self.entries.items()},
                unreadable=self.image_errors,
                pivot=self.pivot,
            )
        )

    def rank_entries(self, names: Iterable[str]) -> list[str]:
        """Sort `names` by descending validation PDJ@0.2, which is the paper's selection rule."""
        return sorted(
            names,
            key=lambda name: pdj.mean if (pdj := self.entries[name].validation_pdj) else 0,
            reverse=True,
        )


def select_summary_metrics(by_metric: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the headline metrics, and the mean error in pixels if `by_metric` has it."""
    pixels = by_metric.get("pixels")
    return select_headline_metrics(by_metric) | ({"pixel error": pixels["mean"]} if pixels else {})


def select_benchmark_metrics(point_metrics: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Return those of COCO's AP and MPII's mean PCKh that `point_metrics` has."""
    metrics = {
        "AP": point_metrics.get("oks", {}).get("AP"),
        "PCKh": point_metrics.get("pckh", {}).get("mean"),
    }
    return _omit_none_values(**metrics)


def _omit_none_values(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
