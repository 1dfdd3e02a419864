"""Uncertainty of a metric: bootstrap intervals over images, and standard deviation over seeds."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

RESAMPLE_COUNT = 2000
INTERVAL_QUANTILES = (0.025, 0.975)


class MetricSample(NamedTuple):
    """The values of a metric for one training seed."""

    image_ids: Shaped[np.ndarray, "instances"]
    values: Float[np.ndarray, "instances columns"]  # for each joint or limb; NaN where unlabelled


class Interval(NamedTuple):
    mean: float
    low: float
    high: float
    seed_std: float | None  # the standard deviation of the seeds' means; None for a single seed


def compute_bootstrap_interval(samples: Sequence[MetricSample]) -> Interval:
    """Return the mean of all values in `samples`, one for each seed, and its 95% interval.

    Images are the unit of resampling, since the errors of an image's joints, instances and seeds
    are correlated.
    """
    values = np.concatenate([sample.values for sample in samples])
    _, image_indices = np.unique(
        np.concatenate([sample.image_ids for sample in samples]), return_inverse=True
    )
    sums = np.bincount(image_indices, np.nansum(values, axis=1))
    counts = np.bincount(image_indices, np.isfinite(values).sum(axis=1))
    sums, counts = sums[counts > 0], counts[counts > 0]
    weights = _sample_bootstrap_weights(len(sums))
    low, high = np.quantile((weights @ sums) / (weights @ counts), INTERVAL_QUANTILES).tolist()
    means = [np.nanmean(sample.values) for sample in samples if np.isfinite(sample.values).any()]
    seed_std = float(np.std(means, ddof=1)) if len(means) > 1 else None
    return Interval(float(sums.sum() / counts.sum()), low, high, seed_std)


def compute_paired_interval(
    samples: Sequence[MetricSample], baseline_samples: Sequence[MetricSample]
) -> Interval | None:
    """Return the interval of `samples` minus `baseline_samples`; None if they cannot be paired."""
    if len(samples) != len(baseline_samples):  # average over seeds, and pair only the instances
        image_ids = samples[0].image_ids
        if not all(np.array_equal(s.image_ids, image_ids) for s in (*samples, *baseline_samples)):
            return None
        samples, baseline_samples = (
            [MetricSample(image_ids, np.mean([sample.values for sample in group], axis=0))]
            for group in (samples, baseline_samples)
        )
    pairs = list(zip(samples, baseline_samples, strict=True))
    if not all(np.array_equal(a.image_ids, b.image_ids) for a, b in pairs):
        return None
    differences = [MetricSample(a.image_ids, a.values - b.values) for a, b in pairs]
    return (
        compute_bootstrap_interval(differences)
        if any(np.isfinite(sample.values).any() for sample in differences)
        else None
    )


@functools.lru_cache(maxsize=4)
def _sample_bootstrap_weights(image_count: int) -> Float[np.ndarray, "resamples images"]:
    """Return the number of times that each resample contains each image, from a fixed seed."""
    probabilities = np.full(image_count, 1 / image_count)
    return (
        np.random.default_rng(0)
        .multinomial(image_count, probabilities, RESAMPLE_COUNT)
        .astype(float)
    )
