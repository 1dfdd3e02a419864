"""The figures of a report."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from deeppose.reports import gallery, plots
from deeppose.reports.page import ReportFigure
from deeppose.reports.results import ReportEntry, ReportResults
from deeppose.reports.rows import find_swept_keys, split_trials
from deeppose.reports.sources import EntrySpec, ModelPredictions, SeedPredictions
from deeppose.training.displacements import DisplacementModel, compute_displacements

MAX_LINE_COUNT = 20  # in one plot; more lines cannot be distinguished


def make_report_figures(
    results: ReportResults,
    specs: Mapping[str, EntrySpec],
    predictions: Mapping[str, Sequence[SeedPredictions]],
) -> dict[str, ReportFigure]:
    """Return the figures that compare all entries, then those of each source, by file stem.

    A source's figures show its swept settings, and the first seed of its best entry.
    """
    figures = _make_overview_figures(results)
    source_names = dict.fromkeys(spec.source_name for spec in specs.values())
    for source_number, source_name in enumerate(source_names, 1):
        names = [name for name, spec in specs.items() if spec.source_name == source_name]
        entries = split_trials(results.entries[name] for name in names)
        source_figures = {
            "sweep-" + re.sub(r"\W", "-", key): ReportFigure(
                f"{source_name}: scores by {key}",
                plots.SWEEP_CAPTION,
                plots.plot_scores_by_setting(entries, key),
            )
            for key in find_swept_keys(entries)
        }
        best_name = results.rank_entries(names)[0]
        if model := predictions[best_name][0].model:
            source_figures |= _make_model_figures(best_name, results.entries[best_name], model)
        prefix = f"{source_number}-" if len(source_names) > 1 else ""
        figures |= {prefix + stem: figure for stem, figure in source_figures.items()}
    return figures


def _make_overview_figures(results: ReportResults) -> dict[str, ReportFigure]:
    entries, note = results.entries, ""
    if len(entries) > MAX_LINE_COUNT:
        # Entries that are not from a sweep come first, so that they are never omitted.
        names = sorted(
            results.rank_entries(entries), key=lambda name: bool(entries[name].sweep_name)
        )
        entries = {name: entries[name] for name in entries if name in names[:MAX_LINE_COUNT]}
        note = f" Only {MAX_LINE_COUNT} rows are drawn: of sweeps, the best on validation."
    figures = {
        "stages": ReportFigure(
            "Scores by stage",
            f"Test means, with their intervals.{note}",
            plots.plot_scores_by_stage(entries),
        ),
        "pdj": ReportFigure(
            "PDJ curves",
            f"On the test set, after the last stage.{note}",
            plots.plot_pdj_curves(entries),
        ),
    }
    if any(entry.learning_curves for entry in entries.values()):
        figures["learning"] = ReportFigure(
            "Learning curves",
            f"Of each row's first seed.{note}",
            plots.plot_learning_curves(entries),
        )
    return figures


def _make_model_figures(
    name: str, entry: ReportEntry, model: ModelPredictions
) -> dict[str, ReportFigure]:
    return {
        "pdj-by-stage": ReportFigure(
            f"{name}: PDJ curves by stage",
            "On the test set.",
            plots.plot_pdj_curves({name: entry}, all_stages=True),
        ),
        "displacements": _make_displacement_figure(name, model),
        **{
            category: ReportFigure(f"{name}: {category} poses", gallery.CAPTION, figure)
            for category, figure in gallery.make_galleries(model).items()
        },
    }


def _make_displacement_figure(name: str, model: ModelPredictions) -> ReportFigure:
    """Plot each stage's errors, with the normal that trained the next stage or else a new fit."""
    predictions, skeleton = model.validation or model.test, model.metadata.skeleton
    truth = predictions.instances
    # Stage n + 1 logs the normal that was fitted to the errors of stage n.
    logged_normals = {
        record["stage"] - 1: DisplacementModel(
            np.array(normal["mean"]), np.array(normal["covariance"])
        )
        for record in model.log
        if (normal := record.get("normal"))
    }
    stage_poses = predictions.poses.swapaxes(0, 1)
    errors = [compute_displacements(poses, truth, truth.boxes, skeleton) for poses in stage_poses]
    normals = [
        logged_normals.get(stage_number)
        or DisplacementModel.fit(poses, truth, truth.boxes, skeleton)
        for stage_number, poses in enumerate(stage_poses, 1)
    ]
    figure = plots.plot_error_scatter(
        np.where(truth.mask[..., None], errors, np.nan),
        np.array([fit.mean for fit in normals]),
        np.array([fit.covariance for fit in normals]),
        skeleton.joints,
    )
    caption = (
        f"Estimate minus label on {'validation' if model.validation else 'the test set'}, in torso "
        "diameters, y downwards. Ellipses are one standard deviation of the fitted normal: "
        "the one that trained the next stage, where that was trained on simulated estimates."
    )
    return ReportFigure(f"{name}: displacements", caption, figure)
