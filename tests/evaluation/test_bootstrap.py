import numpy as np
import pytest

from deeppose.evaluation.bootstrap import (
    MetricSample,
    compute_bootstrap_interval,
    compute_paired_interval,
)

IMAGE_IDS = np.arange(900).astype(str)


def compute_width(interval):
    return interval.high - interval.low


def assert_same_interval(actual, expected):
    for name in ("mean", "low", "high"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name))


def test_interval_matches_binomial_interval(rng):
    values = (rng.random((900, 1)) < 0.8).astype(float)
    interval = compute_bootstrap_interval([MetricSample(IMAGE_IDS, values)])
    assert interval.mean == pytest.approx(values.mean())
    assert compute_width(interval) == pytest.approx(2 * 1.96 * values.std() / 30, rel=0.1)
    assert interval.seed_std is None


def test_repeating_values_within_images_does_not_narrow_interval(rng):
    values = (rng.random((900, 1)) < 0.5).astype(float)
    expected = compute_bootstrap_interval([MetricSample(IMAGE_IDS, values)])
    repeated = MetricSample(np.tile(IMAGE_IDS, 2), np.tile(values, (2, 14)))
    assert_same_interval(compute_bootstrap_interval([repeated] * 3), expected)


def test_unlabelled_joints_are_excluded():
    values = np.array([[1, np.nan], [np.nan, np.nan], [1, 0]])
    assert compute_bootstrap_interval([MetricSample(IMAGE_IDS[:3], values)]).mean == pytest.approx(
        2 / 3
    )


def test_paired_interval_detects_gain_when_unpaired_intervals_overlap(rng):
    baseline_values = (rng.random((900, 1)) < 0.5).astype(float)
    improved_values = np.maximum(baseline_values, rng.random((900, 1)) < 0.04)
    improved, baseline = (
        [MetricSample(IMAGE_IDS, improved_values)],
        [MetricSample(IMAGE_IDS, baseline_values)],
    )
    assert compute_bootstrap_interval(improved).low < compute_bootstrap_interval(baseline).high
    assert compute_paired_interval(improved, baseline).low > 0
    assert_same_interval(
        compute_paired_interval(improved * 3, baseline), compute_paired_interval(improved, baseline)
    )
    assert (
        compute_paired_interval(improved, [MetricSample(IMAGE_IDS[::-1], baseline_values)]) is None
    )


def test_seed_std_is_computed_over_seed_means():
    samples = [MetricSample(IMAGE_IDS, np.full((900, 1), mean)) for mean in (0.5, 0.6, 0.7)]
    assert compute_bootstrap_interval(samples).seed_std == pytest.approx(0.1)
