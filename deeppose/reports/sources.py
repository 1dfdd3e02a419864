"""Resolving a report's sources into entries, and obtaining the predictions of each seed."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from deeppose.config import format_settings
from deeppose.data.dataset import MAX_COORDINATE, Dataset
from deeppose.errors import ArgumentError, DataError, ModelError
from deeppose.evaluation.prediction_files import PREDICTION_SUFFIXES, read_predictions
from deeppose.evaluation.score_files import compute_average_precision
from deeppose.evaluation.score_models import (
    convert_to_predictions,
    predict_test_split,
    select_readable_rows,
)
from deeppose.evaluation.stage_predictions import StagePredictions
from deeppose.models.hub import is_hub_name
from deeppose.models.loading import BUNDLED_PATHS, resolve_model, resolve_model_path
from deeppose.models.model import Model, ModelMetadata
from deeppose.prediction.estimator import convert_skeleton
from deeppose.reports.rows import select_common_settings
from deeppose.training.run import VALIDATION_FILE, read_log
from deeppose.training.sweeps import SWEEP_FILE, read_sweep

logger = logging.getLogger(__name__)

Source = Model | str | Path | Sequence[Model | str | Path]  # a list holds one entry's seeds
Sources = str | Path | Sequence[str | Path] | Mapping[str, Source]


@dataclass(frozen=True)
class EntrySpec:
    """The models, runs or prediction files that are the seeds of one entry."""

    source_name: str
    seeds: list[Model | Path]
    settings: dict[str, Any] | None = None  # only for a sweep: its settings, except the seed
    trial_settings: list[dict[str, Any]] | None = None  # as in `ReportEntry`


@dataclass(frozen=True, eq=False)
class ModelPredictions:
    """A model's predictions in its own skeleton, with its metadata and training log."""

    metadata: ModelMetadata
    test: StagePredictions  # only the instances in readable images
    validation: StagePredictions | None
    log: Sequence[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class SeedPredictions:
    """The predictions of one model or prediction file, in the data set's skeleton."""

    test: StagePredictions
    oks: Sequence[dict[str, float]]  # each stage's AP and AR; empty without COCO annotations
    validation: StagePredictions | None = None
    model: ModelPredictions | None = None  # None for a prediction file


def resolve_entries(sources: Sources) -> dict[str, EntrySpec]:
    """Return the entries of `sources` by name.

    An unnamed source is named by the last component of its path. If two would share a name, all
    are named by their full paths.
    """
    if not isinstance(sources, Mapping):
        paths = list(map(Path, [sources] if isinstance(sources, str | Path) else sources))
        by_name = {path.resolve().name: path for path in paths}
        sources = by_name if len(by_name) == len(paths) else {str(path): path for path in paths}
    if not sources:
        raise ArgumentError("`sources` is empty; give a sweep, a run, a model or a prediction file")
    return {
        entry_name: entry
        for name, source in sources.items()
        for entry_name, entry in _expand_source(name, source, len(sources) > 1).items()
    }


def _expand_source(name: str, source: Source, add_prefix: bool) -> dict[str, EntrySpec]:
    """Return one entry, or for a sweep one for each combination of settings other than the seed.

    With `add_prefix`, the names of a sweep's entries start with `name`.
    """
    if isinstance(source, Model):
        return {name: EntrySpec(name, [source])}
    if not isinstance(source, str | Path):
        if not source:
            raise ArgumentError(f"the row '{name}' of `sources` is empty; give it at least one run")
        specs = (spec for item in source for spec in _expand_source(name, item, False).values())
        return {name: EntrySpec(name, [seed for spec in specs for seed in spec.seeds])}
    is_model_name = str(source) in BUNDLED_PATHS or is_hub_name(source)
    path = resolve_model_path(source) if is_model_name else Path(source)
    if not path.exists():
        raise DataError(f"{path} does not exist; give a sweep, a run, a model or a prediction file")
    if not (path / SWEEP_FILE).exists():
        return {name: EntrySpec(name, [path])}
    prefix = f"{name}: " if add_prefix else ""
    return {prefix + key: entry for key, entry in _read_sweep_entries(name, path).items()}


def _read_sweep_entries(source_name: str, directory: Path) -> dict[str, EntrySpec]:
    """Return an entry for each distinct list of runs, named by the settings that determine it."""
    trials_by_name = defaultdict(list)
    for trial in sorted(read_sweep(directory), key=lambda trial: trial.settings.get("seed", 0)):
        if trial.finished:
            trials_by_name[trial.name].append(trial)
        else:
            logger.warning("skipping the unfinished trial %s of %s", trial.settings, directory)
    if not trials_by_name:
        raise ModelError(f"{directory} has no finished trial; run the sweep again to resume it")
    # Trials have the same run if they differ only in settings that their stages ignore.
    groups = defaultdict(list)
    for trials in trials_by_name.values():
        settings = {key: value for key, value in trials[0].settings.items() if key != "seed"}
        groups[tuple(trial.run for trial in trials)].append(settings)
    entries = {}
    for runs, group in groups.items():
        others = (other for key, members in groups.items() if key != runs for other in members)
        settings = select_common_settings(group, others)
        spec = EntrySpec(source_name, list(runs), settings, group if len(group) > 1 else None)
        entries[format_settings(settings)] = spec
    return entries


def is_prediction_file(source: Model | Path) -> bool:
    return (
        isinstance(source, Path)
        and source.is_file()
        and source.suffix.lower() in PREDICTION_SUFFIXES
    )


def load_seed_predictions(
    source: Model | Path, dataset: Dataset, unreadable: Collection[Path], cache_directory: Path
) -> SeedPredictions:
    """Read a prediction file, or apply a model to the test split of `dataset`.

    A model's poses in `unreadable` images are NaN. A run also gives its validation predictions.
    """
    if isinstance(source, Path) and is_prediction_file(source):
        matched = read_predictions(source, dataset)
        poses = matched.poses.clip(-2 * MAX_COORDINATE, 2 * MAX_COORDINATE)[:, None]
        confidence = matched.confidence[:, None]
        return SeedPredictions(
            test=StagePredictions(dataset.test, poses, confidence, present=confidence),
            oks=[compute_average_precision(matched, dataset)],
        )
    model = resolve_model(source)
    model.match_dataset_joints(dataset)  # raises if they have no joint in common
    dataset.validate_test_boxes()
    output = predict_test_split(model, dataset, unreadable, cache_directory)
    instances = replace(dataset.test, boxes=output.boxes)
    readable_rows = select_readable_rows(instances, unreadable)
    validation, log = None, []
    if isinstance(source, Path) and (source / VALIDATION_FILE).exists():
        validation, log = StagePredictions.load(source / VALIDATION_FILE), read_log(source)
    return SeedPredictions(
        test=StagePredictions.from_estimate(
            instances, convert_skeleton(output.estimate, model.skeleton, dataset.skeleton)
        ),
        oks=[
            compute_average_precision(stage, dataset)
            for stage in convert_to_predictions(output.estimate, model.skeleton, dataset)
        ],
        validation=validation and validation.convert_skeleton(model.skeleton, dataset.skeleton),
        model=ModelPredictions(
            metadata=model.about,
            test=StagePredictions.from_estimate(
                instances.take(readable_rows).convert_skeleton(dataset.skeleton, model.skeleton),
                output.estimate[readable_rows],
            ),
            validation=validation,
            log=log,
        ),
    )
