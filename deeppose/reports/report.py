"""The `report` call: score sweeps, runs, models and prediction files, and write the results."""

import json
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from deeppose.data import DatasetSource, resolve_dataset
from deeppose.data.leakage import select_test_split
from deeppose.errors import ArgumentError, format_suggestion
from deeppose.evaluation.score_models import find_unreadable_images
from deeppose.models.loading import resolve_model
from deeppose.reports.figures import make_report_figures
from deeppose.reports.page import render_report_files
from deeppose.reports.pivot import choose_default_pivot, validate_pivot
from deeppose.reports.results import PREVIOUS_ENTRY, ReportResults
from deeppose.reports.sources import (
    Sources,
    is_prediction_file,
    load_seed_predictions,
    resolve_entries,
)
from deeppose.reports.summary import summarise_entries
from deeppose.training.sweeps import CACHE_DIRECTORY
from deeppose.utils.files import check_directory_empty, lock_output, write_atomically
from deeppose.utils.outputs import OutputManifest

logger = logging.getLogger(__name__)

RESULTS_FILE = "results.json"
FILE_LIST = ".written"  # names the files of the current report, which the next one replaces


def report(
    sources: Sources,
    data: DatasetSource,
    out: str | Path,
    baseline: str | None = None,
    protocol: str | None = None,
    cache: str | Path | None = None,
    force: bool = False,
    pivot: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Score `sources` on a test split, and write tables, plots and an HTML page to `out`.

    Args:
        sources: One or more paths of sweeps, runs, models or prediction files. A mapping gives
            each a row name, and its values may also be loaded models, or lists of runs that differ
            only in their seed.
        data: The data set, or its path.
        out: The output directory: new, empty, or holding an earlier report, which is replaced.
        baseline: The row that the others are compared with, by default the first. "previous"
            compares each row with the one before it.
        protocol: The data set's evaluation protocol, as in `load_dataset`.
        cache: The directory that caches each stage's poses, by default `.cache` in `out`.
        force: Also replace files in `out` that an earlier report did not write, or that have been
            edited since.
        pivot: The two settings that index the rows and the columns of the
            [pivot tables](scoring.md#pivot-tables), such as `("stages", "sigma")`. The default is
            the first two that are swept, or "stages" and the only one.

    Returns:
        The content of `results.json`. Under "entries", each row's metrics are lists of the mean,
        the bounds of its 95% interval, and the standard deviation over seeds.

    Example:
        ```python
        sources = {"mine": "runs/mine", "reference": "shipped:lsp"}
        results = deeppose.report(sources, "lsp", "runs/report", baseline="reference")
        mean, low, high, _ = results["entries"]["mine"]["test"]["versus"]["PCP"]
        ```
    """
    dataset, output_directory = resolve_dataset(data, protocol), Path(out)
    dataset.get_test_instances()  # raises if there are none
    if not (force or (output_directory / FILE_LIST).exists()):
        check_directory_empty(output_directory, "report")
    specs = resolve_entries(sources)
    baseline = next(iter(specs)) if baseline is None else baseline
    if baseline not in (*specs, PREVIOUS_ENTRY):
        raise ArgumentError(
            f"`baseline`: no row is named '{baseline}'; {format_suggestion(baseline, specs)}"
        )
    if pivot is not None:
        all_settings = (
            settings
            for spec in specs.values()
            for settings in spec.trial_settings or [spec.settings or {}]
        )
        validate_pivot(pivot, [key for settings in all_settings for key in settings])
    seeds = [seed for spec in specs.values() for seed in spec.seeds]
    manifest = OutputManifest(
        "report",
        output_directory,
        force,
        inputs=[data, dataset.lone_file, *seeds, *dataset.test.files],
    )
    _check_outputs(manifest, [RESULTS_FILE, *_list_existing_files(output_directory)])

    training_images = [
        resolve_model(seed).about.training_images for seed in seeds if not is_prediction_file(seed)
    ]
    # A prediction file was made for the default test split, so it rules out another split.
    dataset = select_test_split(
        dataset, training_images, allow_resplit=len(training_images) == len(seeds)
    )
    unreadable = find_unreadable_images(dataset, dataset.test.files) if training_images else {}
    cache_directory, predictions = Path(cache or output_directory / CACHE_DIRECTORY), {}
    for name, spec in specs.items():
        logger.info("scoring %s", name)
        predictions[name] = [
            load_seed_predictions(seed, dataset, unreadable, cache_directory) for seed in spec.seeds
        ]
    # Whether PCKh is an estimate depends only on the labels, so scoring any poses reveals it.
    label_scores = dataset.own_scores and dataset.own_scores(dataset.test.poses, dataset.test.mask)
    entries = summarise_entries(specs, predictions, dataset, baseline)
    results = ReportResults(
        dataset_name=dataset.name,
        protocol=dataset.protocol,
        instance_count=len(dataset.test),
        image_count=len(set(dataset.test.files)),
        baseline=baseline,
        entries=entries,
        is_pckh_estimate=None
        if label_scores is None
        else label_scores.get("pckh_estimated", False),
        image_errors=list(unreadable.values()),
        pivot=pivot or choose_default_pivot(entries.values()),
    )

    figures = make_report_figures(results, specs, predictions)
    files = {RESULTS_FILE: results.to_json().encode()} | dict(render_report_files(results, figures))
    with lock_output(output_directory / RESULTS_FILE):
        # A copy reads the manifest again, which another job may have extended before the lock.
        _replace_report(replace(manifest), files)
    return json.loads(files[RESULTS_FILE])


def _list_existing_files(directory: Path) -> list[str]:
    """Return the relative paths of the files that remain of an earlier report in `directory`."""
    if not (directory / FILE_LIST).exists():
        return []
    listed_names = (directory / FILE_LIST).read_text(errors="replace").split()
    # Only paths found inside `directory` are returned, whatever the list says.
    paths = (*directory.glob("*"), *directory.glob("*/*"))
    return sorted({path.relative_to(directory).as_posix() for path in paths} & set(listed_names))


def _has_checksums(manifest: OutputManifest) -> bool:
    """Return False for a report without a manifest, whose files only FILE_LIST identifies."""
    return manifest.has_record(manifest.directory / RESULTS_FILE)


def _check_outputs(manifest: OutputManifest, names: Collection[str]) -> None:
    """Raise `OutputError` if one of `names` is an input, or is a file that must be kept."""
    directory = manifest.directory
    trusted_names = [] if _has_checksums(manifest) else _list_existing_files(directory)
    replace(manifest, force=True).check_outputs(
        [directory / name for name in names if name in trusted_names]
    )
    manifest.check_outputs([directory / name for name in names if name not in trusted_names])


def _replace_report(manifest: OutputManifest, files: Mapping[str, bytes]) -> None:
    """Write `files`, and delete the unedited files of an earlier report that this one lacks."""
    _check_outputs(manifest, files)
    directory, removal_manifest = (
        manifest.directory,
        replace(manifest, force=not _has_checksums(manifest)),
    )
    for name in set(_list_existing_files(directory)) - set(files):
        removal_manifest.remove_output(directory / name)
    write_atomically(directory / FILE_LIST, "\n".join(files).encode())
    # RESULTS_FILE is written last, so its checksum implies that every other file has one.
    for name in reversed(list(files)):
        manifest.write_output(directory / name, files[name])
