"""Computing a report's entries from the predictions of their seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, pairwise
from typing import Any

import numpy as np

from deeppose.data.dataset import Dataset
from deeppose.evaluation import bootstrap, metrics
from deeppose.evaluation.scores import score_pixels
from deeppose.evaluation.stage_predictions import StagePredictions
from deeppose.reports.results import (
    PREVIOUS_ENTRY,
    SEED_STD_KEY,
    Intervals,
    LearningCurves,
    ReportEntry,
    SplitResult,
    StageResult,
    select_benchmark_metrics,
    select_summary_metrics,
)
from deeppose.reports.sources import EntrySpec, ModelPredictions, SeedPredictions
from deeppose.skeleton import Skeleton
from deeppose.utils.hashing import hash_bytes


@dataclass(frozen=True, eq=False)
class ScoredStage:
    """One stage of an entry's predictions, whose metrics are computed on first use."""

    seeds: Sequence[StagePredictions]
    stage_index: int
    # For each seed, the image of each instance. Integers sort much faster than paths.
    image_ids: Sequence[np.ndarray]
    skeleton: Skeleton

    def compute_digest(self) -> str:
        """Hash every array that the metrics depend on."""
        return hash_bytes(
            *(
                array.tobytes()
                for seed, image_ids in zip(self.seeds, self.image_ids, strict=True)
                for array in (
                    seed.poses[:, self.stage_index],
                    image_ids,
                    seed.instances.poses,
                    seed.instances.mask,
                    seed.instances.boxes,
                )
            )
        )

    @cached_property
    def samples(self) -> dict[str, dict[str, list[bootstrap.MetricSample]]]:
        """The values for each instance, by metric, body part and seed."""
        samples: dict[str, Any] = defaultdict(lambda: defaultdict(list))
        for seed, image_ids in zip(self.seeds, self.image_ids, strict=True):
            poses = seed.poses[:, self.stage_index]
            errors = metrics.compute_pixel_errors(poses, seed.instances)
            by_metric = metrics.compute_instance_metrics(poses, seed.instances, self.skeleton) | {
                "pixels": self.skeleton.group_by_body_part(
                    np.where(np.isinf(errors), np.nan, errors)
                )
            }
            for metric, by_part in by_metric.items():
                for body_part, values in by_part.items():
                    samples[metric][body_part].append(bootstrap.MetricSample(image_ids, values))
        return samples

    @cached_property
    def intervals(self) -> dict[str, Intervals]:
        return {
            metric: {
                body_part: bootstrap.compute_bootstrap_interval(samples)
                for body_part, samples in by_part.items()
            }
            for metric, by_part in self.samples.items()
        }

    @cached_property
    def pdj_curves(self) -> dict[str, list[float]]:
        return _average_over_seeds(
            [
                metrics.compute_pdj_curves(
                    seed.poses[:, self.stage_index], seed.instances, self.skeleton
                )
                for seed in self.seeds
            ]
        )

    def compute_difference(self, baseline: "ScoredStage") -> Intervals:
        """Return the paired interval of this stage minus `baseline` for each summary metric."""
        baseline_samples = select_summary_metrics(baseline.samples)
        differences = {
            metric: bootstrap.compute_paired_interval(samples, baseline_samples[metric])
            for metric, samples in select_summary_metrics(self.samples).items()
            if metric in baseline_samples
        }
        return {metric: interval for metric, interval in differences.items() if interval}


def summarise_entries(
    specs: Mapping[str, EntrySpec],
    predictions: Mapping[str, Sequence[SeedPredictions]],
    dataset: Dataset,
    baseline: str,
) -> dict[str, ReportEntry]:
    """Score the `predictions` of each entry's seeds, and compare the entry with `baseline`."""
    baseline_names = (
        {name: previous_name for previous_name, name in pairwise(specs)}
        if baseline == PREVIOUS_ENTRY
        else {name: baseline for name in specs if name != baseline}
    )
    test_stages = _score_stages(
        {name: [seed.test for seed in seeds] for name, seeds in predictions.items()},
        dataset.skeleton,
    )
    validation_stages = _score_stages(
        {
            name: [seed.validation for seed in seeds if seed.validation]
            for name, seeds in predictions.items()
            if all(seed.validation for seed in seeds)
        },
        dataset.skeleton,
    )
    entries = {}
    for name, seeds in predictions.items():
        test = _summarise_split(test_stages, name, baseline_names)
        stages = [
            replace(
                stage,
                pdj_curves=test_stages[name][stage_index].pdj_curves,
                point_metrics=_average_point_metrics(seeds, stage_index, dataset),
            )
            for stage_index, stage in enumerate(test.stages)
        ]
        joint_mask = np.isfinite(seeds[0].test.poses).any(axis=(0, 1, 3))
        models = [seed.model for seed in seeds if seed.model]
        entries[name] = ReportEntry(
            test=replace(test, stages=stages),
            validation=_summarise_split(validation_stages, name, baseline_names)
            if name in validation_stages
            else None,
            seed_count=len(seeds),
            joint_names=None
            if joint_mask.all()
            else list(compress(dataset.skeleton.joints, joint_mask)),
            is_model=bool(models),
            # The worst count among the seeds: the largest, else None (not recorded), else 0.
            leaked_image_count=max(
                (
                    model.metadata.training_images.count_leaked_images(dataset.test.files)
                    for model in models
                ),
                key=lambda count: (count != 0, count or 0),
                default=None,
            ),
            learning_curves=_extract_learning_curves(models[0])
            if all(seed.model and seed.model.log for seed in seeds)
            else None,
            sweep_name=None if specs[name].settings is None else specs[name].source_name,
            settings=specs[name].settings,
            trial_settings=specs[name].trial_settings,
        )
    return entries


def _summarise_split(
    stages_by_entry: Mapping[str, Sequence[ScoredStage]],
    name: str,
    baseline_names: Mapping[str, str],
) -> SplitResult:
    """Return the intervals and gains of the entry `name`, and its difference from its baseline."""
    stages = stages_by_entry[name]
    baseline_stages = stages_by_entry.get(baseline_names[name]) if name in baseline_names else None
    return SplitResult(
        [
            StageResult(stage.intervals, stage.compute_difference(previous) if previous else None)
            for previous, stage in zip([None, *stages], stages, strict=False)
        ],
        stages[-1].compute_difference(baseline_stages[-1]) if baseline_stages else None,
    )


def _average_point_metrics(
    seeds: Sequence[SeedPredictions], stage_index: int, dataset: Dataset
) -> dict[str, dict[str, float]]:
    """Return a stage's test metrics that are not means over instances, averaged over `seeds`."""
    by_seed = []
    for seed in seeds:
        poses, confidence = seed.test.poses[:, stage_index], seed.test.confidence[:, stage_index]
        values = dataset.own_scores(poses, confidence) if dataset.own_scores else {}
        values.pop("pckh_estimated", None)  # a flag of the whole report, not a metric
        pixel_scores = score_pixels(
            metrics.compute_pixel_errors(poses, dataset.test), dataset.skeleton
        )
        pixels = pixel_scores.overall | {"unpredicted": pixel_scores.unpredicted_count}
        by_seed.append(values | {"oks": seed.oks[stage_index], "pixels": pixels})
    means = {name: _average_over_seeds([values[name] for values in by_seed]) for name in by_seed[0]}
    samples = list(map(select_benchmark_metrics, by_seed))
    seed_stds = {
        name: float(np.std([sample[name] for sample in samples], ddof=1))
        for name in select_benchmark_metrics(means)
        if len(seeds) > 1
    }
    return means | {SEED_STD_KEY: seed_stds}


def _extract_learning_curves(model: ModelPredictions) -> list[LearningCurves]:
    """Return each stage's training loss and validation PDJ from the log of `model`."""
    stage_configs = model.metadata.recipe.stages
    curves: list[LearningCurves] = [{} for _ in stage_configs]
    for record in model.log:
        stage_index = record["stage"] - 1
        values = {
            f"{stage_configs[stage_index].loss.name} loss": record.get("loss"),
            "validation PDJ@0.2": record.get("validation", {}).get("PDJ@0.2"),
        }
        for name, value in values.items():
            if value is not None:
                curves[stage_index].setdefault(name, []).append((record["step"], value))
    return curves


def _score_stages(
    seeds_by_entry: Mapping[str, Sequence[StagePredictions]], skeleton: Skeleton
) -> dict[str, list[ScoredStage]]:
    """Return, for each entry, the stages that all its seeds have.

    Stages with equal poses and labels are one object, so that their metrics are computed once.
    """
    all_seeds = [seed for seeds in seeds_by_entry.values() for seed in seeds]
    image_names = sorted({str(path) for seed in all_seeds for path in seed.instances.files})
    id_by_name = {name: image_id for image_id, name in enumerate(image_names)}
    stage_by_digest: dict[str, ScoredStage] = {}
    stages_by_entry = {}
    for entry_name, seeds in seeds_by_entry.items():
        image_ids = [
            np.array([id_by_name[str(path)] for path in seed.instances.files]) for seed in seeds
        ]
        stage_count = min(seed.poses.shape[1] for seed in seeds)
        stages = (ScoredStage(seeds, index, image_ids, skeleton) for index in range(stage_count))
        stages_by_entry[entry_name] = [
            stage_by_digest.setdefault(stage.compute_digest(), stage) for stage in stages
        ]
    return stages_by_entry


def _average_over_seeds(seeds: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Average the number, or list of numbers, under each key that all `seeds` have."""
    keys = [key for key in seeds[0] if all(key in seed for seed in seeds)]
    return {key: np.mean([seed[key] for seed in seeds], axis=0).tolist() for key in keys}
