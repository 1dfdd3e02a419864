"""Grid search over recipes. A stage is trained once, however many trials start with it.

Each stage has a run directory whose name is a hash of everything that determines it: the data, the
code, and the settings up to that stage. A trial is retrained only if one of those changes.
"""

import functools
import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import sleep
from typing import Any

import filelock
import jax

from deeppose.config import MAX_STAGES, Recipe, format_settings, load_recipe
from deeppose.data import DatasetSource, Protocols, splits
from deeppose.data.dataset import Dataset
from deeppose.errors import ArgumentError, ConfigError, DeepPoseError, ModelError, TrainingError
from deeppose.models import loading, metadata, serialisation
from deeppose.networks.plugins import compute_plugin_digest
from deeppose.training import input_validation, run, train_cascade
from deeppose.utils import files, hashing
from deeppose.utils.code_digest import hash_module_code

logger = logging.getLogger(__name__)

SWEEP_FORMAT = 1
SWEEP_FILE, CACHE_DIRECTORY = "sweep.json", ".cache"
MAX_TRIALS = 10_000
POLL_INTERVAL_SECONDS = 0.5  # while other processes hold every stage that is ready

Grid = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class SweepTrial:
    """One point of a sweep's grid: its settings, and the run directory with all its stages."""

    settings: dict[str, Any]
    run: Path

    @property
    def name(self) -> str:
        """The settings except the seed. A report averages the trials that have the same name."""
        return format_settings(
            {key: value for key, value in self.settings.items() if key != "seed"}
        )

    @property
    def finished(self) -> bool:
        """Whether all the trial's stages are trained."""
        return _is_finished(self.run)


@dataclass(frozen=True)
class _StageJob:
    """The training of the last stage of `recipe`. The earlier ones are in `parent_directory`."""

    title: str
    recipe: Recipe
    run_directory: Path
    parent_directory: Path | None


def sweep(
    recipe: Recipe | str | Path,
    data: DatasetSource | Sequence[DatasetSource],
    out: str | Path,
    grid: Grid | Sequence[Grid],
    overrides: Mapping[str, Any] | None = None,
    protocol: Protocols = None,
    store: str | Path | None = None,
    dry_run: bool = False,
) -> list[SweepTrial]:
    """Train a cascade for every combination of settings in a grid.

    Repeating the call resumes the sweep, and trains only the stages that are missing or changed.

    Args:
        recipe: A built-in recipe's name, the path of a TOML file, or a `Recipe`.
        data: A data set's path or a `Dataset`, or a list of them.
        out: The sweep's directory.
        grid: The values of each recipe key to vary. A list of grids gives the union of their
            combinations, which ties settings together.
        overrides: Recipe settings to replace in every trial.
        protocol: The protocol of all data sets, or a list with one for each.
        store: The directory of the stages' runs; by default, `runs` in `out`. Sweeps with the same
            store share their common stages.
        dry_run: Only log the stages that remain to be trained.

    Returns:
        One trial for each combination, with its `settings`, `name`, `run` directory and whether it
        is `finished`.

    Example:
        ```python
        trials = deeppose.sweep("quick", "lsp", "runs/sigma", {"sigma": [1, 2], "seed": [0, 1]})
        ```
    """
    if jax.process_count() > 1:
        raise ArgumentError(
            "a sweep does not use `coordinator`; start it on each machine separately"
        )
    sweep_directory, grid_points = Path(out), _expand_grid(grid)
    datasets = input_validation.load_training_datasets(data, protocol)
    if (sweep_directory / SWEEP_FILE).exists():
        read_sweep(sweep_directory)  # so that a damaged or newer file is not overwritten
    else:
        files.check_directory_empty(sweep_directory, "sweep")
    recipes = [
        input_validation.complete_recipe(load_recipe(recipe, settings), datasets)
        for settings in _omit_unused_stages(
            [{**(overrides or {}), **point} for point in grid_points]
        )
    ]
    if any(trial_recipe.predicts_boxes for trial_recipe in recipes):
        raise ConfigError("a sweep trains only cascades; train each localiser in a separate run")
    input_validation.validate_training_inputs(recipes, datasets)

    trials, jobs = _plan_jobs(
        grid_points, recipes, datasets, Path(store or sweep_directory / "runs")
    )
    pending_jobs = [job for job in jobs if _is_pending(job.run_directory)]
    logger.info(
        f"{len(trials)} trials need {len(jobs)} different stages, "
        f"and {len(pending_jobs)} are left to train"
    )
    for job in pending_jobs:
        config = job.recipe.stages[-1]
        length = (
            f"{config.epoch_count:g} epochs" if config.epoch_count else f"{config.step_count} steps"
        )
        logger.info(f"  {job.title}: {length}")
    if not dry_run:
        entries = [
            {"settings": trial.settings, "run": os.path.relpath(trial.run, sweep_directory)}
            for trial in trials
        ]
        content = json.dumps({"format": SWEEP_FORMAT, "cells": entries}, indent=2)
        files.write_atomically(sweep_directory / SWEEP_FILE, content.encode())
        _run_jobs(pending_jobs, datasets)
    return trials


def read_sweep(directory: Path) -> list[SweepTrial]:
    """Return the trials that the sweep in `directory` lists."""
    with run.translate_parse_errors(path := directory / SWEEP_FILE):
        content = json.loads(path.read_bytes())
        if content["format"] != SWEEP_FORMAT:
            raise ModelError(f"{path} has sweep format {content['format']}; upgrade deeppose")
        return [
            SweepTrial(dict(entry["settings"]), directory / entry["run"])
            for entry in content["cells"]
        ]


def _expand_grid(grid: Grid | Sequence[Grid]) -> list[dict[str, Any]]:
    """Return the distinct combinations of settings in one or more grids."""
    points: list[dict[str, Any]] = []
    for axes in [grid] if isinstance(grid, Mapping) else grid:
        for key, values in axes.items():
            if isinstance(values, str) or not isinstance(values, Sequence) or not values:
                raise ArgumentError(f"`grid` needs a list of values for '{key}', got {values!r}")
        for values in itertools.islice(itertools.product(*axes.values()), MAX_TRIALS + 1):
            points.append(dict(zip(axes, values, strict=True)))
    if not 1 <= len(points) <= MAX_TRIALS:
        raise ArgumentError(f"`grid` must have from 1 to {MAX_TRIALS} combinations")
    return list({format_settings(point): point for point in points}.values())


def _omit_unused_stages(trial_settings: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield each trial's settings without those of stages that only longer trials have."""
    counts = [settings.get("stages") for settings in trial_settings]
    max_count = min(MAX_STAGES, max((count for count in counts if type(count) is int), default=0))
    for settings, count in zip(trial_settings, counts, strict=True):
        numbers = range(max(count, 0) + 1, max_count + 1) if type(count) is int else ()
        tables = {f"stage{number}" for number in numbers}
        yield {key: value for key, value in settings.items() if key.split(".")[0] not in tables}


def _plan_jobs(
    grid_points: Sequence[dict[str, Any]],
    recipes: Sequence[Recipe],
    datasets: Sequence[Dataset],
    store_directory: Path,
) -> tuple[list[SweepTrial], list[_StageJob]]:
    """Return a trial for each grid point and its recipe, and a job for each distinct stage."""
    sweep_key = hashing.make_cache_key(
        hash_module_code(train_cascade.__name__),
        [
            (data.protocol, data.pool.compute_fingerprint(), data.skeleton.joints)
            for data in datasets
        ],
        replace(splits.merge_dataset_skeletons(datasets), name=""),
    )
    hash_split = functools.cache(
        lambda *settings: hashing.make_cache_key(splits.choose_split_indices(datasets, *settings))
    )
    jobs: dict[Path, _StageJob] = {}
    trials = []
    for settings, recipe in zip(grid_points, recipes, strict=True):
        teacher_path = loading.resolve_model_path(recipe.teacher) if recipe.teacher else None
        trial_key = hashing.make_cache_key(
            sweep_key,
            hash_split(recipe.max_validation_images, recipe.seed, recipe.max_training_instances),
            [
                hashing.hash_file(path)
                for path in (loading.get_initial_model_path(recipe), teacher_path)
                if path
            ],
        )
        parent_directory = None
        for stage_count in range(1, len(recipe.stages) + 1):
            prefix = recipe.truncate_stages(stage_count)
            run_directory = store_directory / hashing.make_cache_key(
                trial_key,
                [compute_plugin_digest(config) for config in prefix.stages],
                sorted(prefix.to_settings(exclude_defaults=True).items()),
            )
            title = f"stage {stage_count} of {format_settings(settings)}"
            jobs.setdefault(
                run_directory, _StageJob(title, prefix, run_directory, parent_directory)
            )
            parent_directory = run_directory
        trials.append(SweepTrial(settings, run_directory))
    return trials, list(jobs.values())


def _run_jobs(jobs: Sequence[_StageJob], datasets: Sequence[Dataset]) -> None:
    """Run `jobs`, always taking the first that is ready and not locked by another process."""
    queue, failures = {job.run_directory: job for job in jobs}, []
    while queue:
        for job in [job for job in queue.values() if job.parent_directory not in queue]:
            try:
                _run_job(job, datasets)
            except filelock.Timeout:
                continue
            except (DeepPoseError, OSError) as error:  # one failed stage must not stop the others
                failures.append(f"{job.title}: {error}")
                logger.warning(failures[-1])
            del queue[job.run_directory]
            break
        else:
            sleep(POLL_INTERVAL_SECONDS)
    if failures:
        raise TrainingError(f"{len(failures)} stage(s) failed and the rest are done; {failures[0]}")


def _run_job(job: _StageJob, datasets: Sequence[Dataset]) -> None:
    """Train one stage unless its parent failed. Raise `filelock.Timeout` if it is locked."""
    if job.parent_directory and _is_pending(job.parent_directory):
        return
    (store_directory := job.run_directory.parent).mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(store_directory / f".{job.run_directory.name}.lock", timeout=0):
        if not _is_finished(job.run_directory):
            logger.info(job.title)
            train_cascade.fit_cascade(
                job.recipe,
                datasets,
                job.run_directory,
                resume=True,
                parent_directory=job.parent_directory,
                cache_directory=store_directory / CACHE_DIRECTORY,
            )


def _is_pending(run_directory: Path) -> bool:
    """Return True if the run is unfinished, or unreadable, which its own job then reports."""
    try:
        return not _is_finished(run_directory)
    except (DeepPoseError, OSError):
        return True


def _is_finished(run_directory: Path) -> bool:
    if not (model_path := run_directory / serialisation.MODEL_FILE).exists():
        return False
    # A run that has only copied its first stages still holds its parent's model and recipe.
    stage_count = metadata.ModelMetadata.from_file(model_path).stage_count
    return stage_count == len(load_recipe(run_directory / run.RECIPE_FILE).stages)
