import numpy as np
import pytest

from deeppose.reports.plots import encode_figure, plot_scores_by_setting
from deeppose.reports.rows import find_swept_keys

GRID = {"stage2.options.rate": [0.1, 0.001, 0.01], "size": [[84, 112], "$x^$"], "flip": [True]}


@pytest.fixture
def grid_entries(make_sweep_entries):
    def get_stage_scores(rate, size, flip):
        return [0.1, 0.5 + rate + (0.2 if size == "$x^$" else 0)]

    return list(make_sweep_entries(GRID, get_stage_scores).values())


def test_numeric_setting_has_one_sorted_line_for_each_other_setting(grid_entries):
    assert find_swept_keys(grid_entries) == ["stage2.options.rate", "size"]
    figure = plot_scores_by_setting(grid_entries, "stage2.options.rate")
    axes = figure.axes[0]
    assert (axes.get_title(), axes.get_xscale()) == ("validation PDJ@0.2", "log")
    np.testing.assert_allclose(axes.lines[1].get_data(), [[0.001, 0.01, 0.1], [0.701, 0.71, 0.8]])
    interval_bar, std_bar = (bars.get_segments()[-1][:, 1] for bars in axes.collections[:2])
    np.testing.assert_allclose([interval_bar, std_bar], [[0.55, 0.65], [0.59, 0.61]])
    assert [text.get_text() for text in figure.legends[0].texts] == ["size=[84, 112]", "size=$x^$"]


def test_non_numeric_setting_is_categorical_with_literal_labels(grid_entries):
    figure = plot_scores_by_setting(grid_entries, "size")
    assert [tick.get_text() for tick in figure.axes[0].get_xticklabels()] == ["[84, 112]", "$x^$"]
    assert [line.get_linewidth() for line in figure.axes[0].lines] == [0, 0, 0]
    assert encode_figure(figure, "png")  # "$x^$" would raise if it were parsed as a formula


def test_more_lines_than_colours_are_replaced_by_their_mean(make_sweep_entries):
    entries = make_sweep_entries({"a": [1, 2], "b": range(11)}, lambda a, b: [a / 10 + b / 100])
    (line,) = plot_scores_by_setting(list(entries.values()), "a").axes[0].lines
    np.testing.assert_allclose(line.get_ydata(), [0.15, 0.25])


def test_log_axis_with_many_values_has_decimal_labels(make_sweep_entries):
    entries = make_sweep_entries({"rate": [10.0**n for n in range(-4, 5)]}, lambda rate: [0.5])
    figure = plot_scores_by_setting(list(entries.values()), "rate")
    encode_figure(figure, "png")
    assert "0.01" in [tick.get_text() for tick in figure.axes[0].get_xticklabels()]
