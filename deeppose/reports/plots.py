"""The plots of a report, and the Matplotlib style and layout that they share."""

import io
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from deeppose.evaluation.bootstrap import Interval
from deeppose.evaluation.metrics import PDJ_THRESHOLDS, select_headline_metrics
from deeppose.reports.results import ReportEntry, select_summary_metrics
from deeppose.reports.rows import (
    find_swept_keys,
    format_setting_values,
    format_stage_name,
    join_settings,
)
from deeppose.utils.text import replace_unprintable

COLOURS = matplotlib.color_sequences["tab10"]
DASH_PATTERNS = ("-", "--", ":", "-.")
MAX_PLOTTED_DISPLACEMENT = 0.9  # in torso diameters
MIN_LOG_AXIS_RATIO = 20  # of the largest value to the smallest
MAX_TICK_COUNT, MAX_TICK_LENGTH = 8, 24
MEAN_LINE_NAME = "the mean over the other settings"
SWEEP_CAPTION = (
    "After the last stage. Thin bars are 95% intervals over the images; thick ones reach one "
    "standard deviation over seeds either way. Choose by validation, not by the test set."
)

Points = list[tuple[float, Interval]]  # each point's x coordinate and score

apply_report_style = matplotlib.rc_context(
    {
        "text.parse_math": False,  # row names may contain "$"
        "pdf.fonttype": 42,  # TrueType, which journals require
        "font.size": 9,
        "axes.grid": True,
        "grid.alpha": 0.25,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
)


@apply_report_style
def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as a "png" or "pdf" file without a creation date, so it is reproducible."""
    content, metadata = io.BytesIO(), {"CreationDate": None} if file_format == "pdf" else {}
    for axes in figure.axes:
        # The default labels of a logarithmic axis need `text.parse_math`, which is off.
        if isinstance(axes.xaxis.get_major_formatter(), LogFormatter):
            axes.xaxis.set_major_formatter("{x:g}")
            axes.tick_params("x", which="minor", labelbottom=False)
    figure.savefig(content, format=file_format, dpi=150, metadata=metadata)
    return content.getvalue()


@apply_report_style
def plot_scores_by_stage(entries: Mapping[str, ReportEntry]) -> Figure:
    """Plot each headline test metric and its interval against the stage number."""
    metrics = {
        name: [select_headline_metrics(stage.intervals) for stage in entry.test.stages]
        for name, entry in entries.items()
    }
    figure, panels = _create_panels(list(next(iter(metrics.values()))[0]))
    styles = _assign_line_styles(entries)
    for metric, axes in panels.items():
        for index, (name, stages) in enumerate(metrics.items()):
            # Offset the entries horizontally, so that their intervals do not overlap.
            x = np.arange(1, len(stages) + 1) + 0.3 * ((index + 0.5) / len(entries) - 0.5)
            means = [stage[metric].mean for stage in stages]
            axes.plot(x, means, marker="o", markersize=3.5, **styles[name])
            axes.vlines(
                x,
                [stage[metric].low for stage in stages],
                [stage[metric].high for stage in stages],
                color=styles[name]["color"],
                linewidth=1,
            )
        axes.set(xlabel="stage", xticks=range(1, max(map(len, metrics.values())) + 1))
    return _add_legend(figure, styles)


@apply_report_style
def plot_pdj_curves(
    entries: Mapping[str, ReportEntry], body_parts: Sequence[str] = (), all_stages: bool = False
) -> Figure:
    """Plot PDJ against its threshold for `body_parts` (by default all), for each last stage."""
    lines = {
        format_stage_name(name, stage_number, len(entry.test.stages) if all_stages else 1): (
            stage.pdj_curves
        )
        for name, entry in entries.items()
        for stage_number, stage in enumerate(entry.test.stages, 1)
        if all_stages or stage_number == len(entry.test.stages)
    }
    styles = _assign_line_styles(lines)
    figure, panels = _create_panels(
        body_parts or list(dict.fromkeys(title for curves in lines.values() for title in curves))
    )
    for body_part, axes in panels.items():
        for name, curves in lines.items():
            if body_part in curves:
                axes.plot(PDJ_THRESHOLDS, curves[body_part], **styles[name])
        axes.set(xlim=(0, 0.3), ylim=(0, 1.005), xlabel="error in torso diameters", ylabel="PDJ")
    return _add_legend(figure, styles)


@apply_report_style
def plot_learning_curves(entries: Mapping[str, ReportEntry]) -> Figure:
    """Plot each stage's loss and validation PDJ against the step, for each entry's first seed."""
    styles = _assign_line_styles(entries)
    lines = [
        (name, (quantity, stage_number), np.array(points))
        for name, entry in entries.items()
        for stage_number, curves in enumerate(entry.learning_curves or (), 1)
        for quantity, points in curves.items()
    ]
    titles = {
        (quantity, stage_number): f"stage {stage_number}: {quantity}"
        for quantity, stage_number in sorted(key for _, key, _ in lines)
    }
    stage_count = max(stage_number for _, stage_number in titles)
    figure, panels = _create_panels(list(titles.values()), column_count=stage_count)
    for name, key, points in lines:
        marker = "o" if len(points) < 6 else ""
        panels[titles[key]].plot(*points.T, marker=marker, markersize=3.5, **styles[name])
    for axes in panels.values():
        axes.set(xlabel="step", xlim=(0, 1.05 * axes.dataLim.x1))
    return _add_legend(figure, {name: styles[name] for name, _, _ in lines})


@apply_report_style
def plot_error_scatter(
    errors: np.ndarray, means: np.ndarray, covariances: np.ndarray, joint_names: Sequence[str]
) -> Figure:
    """Plot each joint's `errors` (stages, instances, joints, 2) and each stage's normal.

    A normal is drawn as its ellipse of one standard deviation, from `means` (stages, joints, 2)
    and `covariances` (stages, joints, 2, 2).
    """
    figure, panels = _create_panels(joint_names, min(len(joint_names), 7), panel_size=(1.65, 1.95))
    styles = _assign_line_styles([f"stage {index + 1}" for index in range(len(errors))])
    angles, limit = np.linspace(0, 2 * np.pi, 80), MAX_PLOTTED_DISPLACEMENT
    unit_circle = np.array([np.cos(angles), np.sin(angles)])
    for joint_index, axes in enumerate(panels.values()):
        for stage_index, style in enumerate(styles.values()):
            x, y = errors[stage_index, :, joint_index].T
            axes.scatter(x, y, 3, [style["color"]], alpha=0.4, linewidths=0)
            ellipse = np.linalg.cholesky(covariances[stage_index, joint_index]) @ unit_circle
            axes.plot(*(means[stage_index, joint_index, :, None] + ellipse), **style)
        axes.set(xlim=(-limit, limit), ylim=(limit, -limit), aspect=1)
        axes.label_outer()
    return _add_legend(figure, styles)


@apply_report_style
def plot_scores_by_setting(entries: Sequence[ReportEntry], key: str) -> Figure:
    """Plot the scores of a sweep's `entries` against `key`, a line for each set of other settings.

    If there would be more lines than colours, plot a dot for each entry and a line for their mean.
    """
    values = {
        format_setting_values(entry)[key]: entry.settings[key]
        for entry in entries
        if entry.settings and key in entry.settings
    }
    is_numeric = all(type(value) in (int, float) and abs(value) < 1e30 for value in values.values())
    x_by_label = values if is_numeric else {label: index for index, label in enumerate(values)}
    other_keys = set(find_swept_keys(entries)) - {key}
    lines: dict[str, dict[str, Points]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        if key in (labels := format_setting_values(entry)):
            line_name = join_settings({name: labels[name] for name in labels if name in other_keys})
            for title, score in _select_scores(entry).items():
                lines[line_name][title].append((x_by_label[labels[key]], score))

    figure, panels = _create_panels(
        list(dict.fromkeys(title for line in lines.values() for title in line))
    )
    has_too_many_lines = len(lines) > len(COLOURS)
    styles = _assign_line_styles([MEAN_LINE_NAME] if has_too_many_lines else lines)
    for title, axes in panels.items():
        if has_too_many_lines:
            points = [point for line in lines.values() for point in line[title]]
            _draw_mean_line(axes, points, styles[MEAN_LINE_NAME], connect_points=is_numeric)
        else:
            for index, (name, line) in enumerate(lines.items()):
                offset = 0 if is_numeric else 0.5 * ((index + 0.5) / len(lines) - 0.5)
                points = [(x + offset, score) for x, score in line[title]]
                _draw_line(axes, points, styles[name], connect_points=is_numeric)
        _label_x_axis(axes, key, x_by_label, is_numeric)
    if len(lines) == 1:
        return figure
    return _add_legend(figure, {name or "the recipe": style for name, style in styles.items()})


def _create_panels(
    titles: Sequence[str], column_count: int = 0, panel_size: tuple[float, float] = (2.7, 2.3)
) -> tuple[Figure, dict[str, Axes]]:
    """Return a figure with a grid of axes, and the axes by title. `panel_size` is in inches."""
    column_count = column_count or (3 if len(titles) in (5, 6, 9) else min(len(titles), 4)) or 1
    row_count = math.ceil(len(titles) / column_count) or 1
    size = max(column_count, 2) * panel_size[0], row_count * panel_size[1]
    figure = Figure(size, layout="constrained")
    return figure, {
        title: figure.add_subplot(
            row_count, column_count, position, title=replace_unprintable(title).replace("_", " ")
        )
        for position, title in enumerate(titles, 1)
    }


def _assign_line_styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return a line style for each of `names`, cycling through COLOURS and then DASH_PATTERNS."""
    return {
        name: {"color": colour, "linestyle": dash_pattern, "linewidth": 1.3}
        for name, (dash_pattern, colour) in zip(
            names, itertools.cycle(itertools.product(DASH_PATTERNS, COLOURS))
        )
    }


def _add_legend(figure: Figure, styles: Mapping[str, dict[str, Any]]) -> Figure:
    """Add a legend of `styles` below the panels, enlarge `figure` to fit it, and return that."""
    names = [replace_unprintable(name) for name in styles]
    width, height = figure.get_size_inches()
    column_count = min(len(names), max(1, int(width / (0.7 + 0.07 * max(map(len, names))))))
    figure.set_size_inches(width, height + 0.1 + 0.2 * math.ceil(len(names) / column_count))
    handles = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(handles, names, loc="outside lower center", ncols=column_count, frameon=False)
    return figure


def _select_scores(entry: ReportEntry) -> dict[str, Interval]:
    """Return the last stage's validation PDJ@0.2 and its test summary metrics, by panel title."""
    test = select_summary_metrics(entry.test.stages[-1].intervals)
    return ({"validation PDJ@0.2": entry.validation_pdj} if entry.validation_pdj else {}) | {
        f"test {metric}": score for metric, score in test.items()
    }


def _draw_line(axes: Axes, points: Points, style: dict[str, Any], connect_points: bool) -> None:
    """Draw each point's mean, with thin bars for its interval and thick ones for its seed std."""
    rows = [
        (x, score.mean, score.low, score.high, score.seed_std)
        for x, score in sorted(points, key=lambda point: point[0])
    ]
    # The std of a single seed is None, which becomes NaN and is not drawn.
    x, mean, low, high, std = np.array(rows, float).reshape(-1, 5).T
    line_style = style if connect_points else style | {"linewidth": 0}
    axes.plot(x, mean, marker="o", markersize=4, **line_style)
    axes.vlines(x, low, high, color=style["color"], linewidth=0.8)
    axes.vlines(x, mean - std, mean + std, color=style["color"], linewidth=5, alpha=0.35)


def _draw_mean_line(
    axes: Axes, points: Points, style: dict[str, Any], connect_points: bool
) -> None:
    """Draw `points` as grey dots, and their mean at each x coordinate."""
    x, y = np.array([(x, score.mean) for x, score in points], float).T
    axes.scatter(x, y, 8, "grey", alpha=0.5, linewidths=0)
    means = [
        (value, Interval(y[x == value].mean(), np.nan, np.nan, None)) for value in np.unique(x)
    ]
    _draw_line(axes, means, style, connect_points)


def _label_x_axis(axes: Axes, key: str, x_by_label: Mapping[str, float], is_numeric: bool) -> None:
    axes.set_xlabel(replace_unprintable(key))
    min_x, max_x = min(x_by_label.values()), max(x_by_label.values())
    if not is_numeric:
        axes.set_xlim(min_x - 0.5, max_x + 0.5)
    elif min_x > 0 and max_x >= MIN_LOG_AXIS_RATIO * min_x:
        axes.set_xscale("log")
    if is_numeric and len(x_by_label) > MAX_TICK_COUNT:
        return
    # Truncate the start of a long label: values such as paths tend to differ at the end.
    labels = [
        label if len(label) <= MAX_TICK_LENGTH else f"…{label[1 - MAX_TICK_LENGTH :]}"
        for label in map(replace_unprintable, x_by_label)
    ]
    text_options: dict[str, Any] = (
        {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
        if len(labels) * max(map(len, labels)) > MAX_TICK_LENGTH
        else {}
    )
    axes.set_xticks(list(x_by_label.values()), labels, **text_options)
    axes.minorticks_off()
