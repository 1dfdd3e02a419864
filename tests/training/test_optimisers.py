from functools import partial

import jax
import numpy as np
import optax
import pytest

from deeppose.config import StageConfig
from deeppose.training.optimisers import compute_learning_rates, make_muon


def get_learning_rates(**settings):
    config = StageConfig.from_settings({"steps": 100, "learning_rate": 2.0} | settings)
    return compute_learning_rates(config, np.arange(config.step_count))


@pytest.mark.parametrize("schedule", ["linear", "cosine", "step"])
def test_warm_up_is_linear_and_may_be_absent_or_exceed_the_stage(schedule):
    get_rates = partial(get_learning_rates, schedule=schedule, milestones=[])
    np.testing.assert_allclose(get_rates()[:6], [0.4, 0.8, 1.2, 1.6, 2, 2])
    np.testing.assert_allclose(get_rates(warm_up=200), np.arange(1, 101) / 100, rtol=1e-6)
    assert get_rates(warm_up=0)[0] == get_rates(steps=1)[0] == 2


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        ("constant", lambda steps: np.full(len(steps), 2)),
        ("linear", optax.linear_schedule(2, 0, 90)),
        ("cosine", optax.cosine_decay_schedule(2, 90)),
        ("step", optax.piecewise_constant_schedule(2, {40: 0.5, 60: 0.5})),
    ],
)
def test_decay_after_warm_up_matches_optax(schedule, reference):
    settings = {"warm_up": 10, "milestones": [0.5, 70], "decay_factor": 0.5}
    actual = get_learning_rates(schedule=schedule, **settings)[10:]
    np.testing.assert_allclose(actual, reference(np.arange(90)), atol=1e-6)


def test_muon_has_the_state_and_updates_of_optax_with_one_loop_per_shape(rng):
    shapes = {"a": (3, 5), "b": (6, 2), "c": (3, 5), "bias": (4,)}
    gradients = {
        name: rng.standard_normal((3, *shape), np.float32) for name, shape in shapes.items()
    }
    params, schedule = {name: np.ones(shape) for name, shape in shapes.items()}, lambda _: 0.1
    results, loop_counts = [], []
    for optimiser in (
        make_muon(schedule, b2=0.99),
        optax.contrib.muon(schedule, beta=0.9, adam_b2=0.99, consistent_rms=0.2),
    ):

        def apply_updates(gradients, optimiser=optimiser):
            return jax.lax.scan(
                lambda state, gradient: optimiser.update(gradient, state, params)[::-1],
                optimiser.init(params),
                gradients,
            )

        traced = jax.jit(apply_updates).trace(gradients)
        loop_counts.append(str(traced.jaxpr).count("scan[") - 1)
        results.append(dict(jax.tree.leaves_with_path(traced.lower().compile()(gradients))))
    actual, expected = results
    assert list(actual) == list(expected) and loop_counts == [2, 3]
    for path, values in expected.items():
        np.testing.assert_allclose(actual[path], values, atol=1e-5)
