import jax
import numpy as np
import pytest

from deeppose.networks.mixture import (
    Mixture,
    compute_log_density,
    compute_mass_near,
    compute_mean,
    find_mode,
)


def test_mode_selects_the_heavier_cluster_while_the_mean_lies_between_clusters():
    means = np.array([[[[0.0, 0], [2, 0], [100, 0]]]])
    mixture = Mixture(np.log([[[0.3, 0.3, 0.4]]]), means, np.full_like(means, 0.1))
    radius = np.array([20.0])
    mode = np.asarray(jax.jit(find_mode)(mixture, radius))
    assert jax.jit(compute_mean)(mixture).item(0) == pytest.approx(40.6)
    assert mode[0, 0, 0] == pytest.approx(1, abs=0.01)
    assert jax.jit(compute_mass_near)(mixture, mode, radius).item() == pytest.approx(0.6)


def test_density_integrates_to_one(rng):
    mixture = Mixture(
        logits=rng.normal(size=(1, 1, 3)),
        means=rng.normal(size=(1, 1, 3, 2)),
        scales=rng.uniform(0.5, 1, (1, 1, 3, 2)),
    )
    points = np.mgrid[-12:12:0.1, -12:12:0.1].reshape(2, -1).T[None]
    density = np.exp(jax.jit(compute_log_density)(mixture, points))
    assert density.sum() * 0.1**2 == pytest.approx(1, abs=0.01)
