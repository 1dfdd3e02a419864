"""The optimisers and their learning-rate schedules."""

from collections import defaultdict
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float, Int

from deeppose.config import OptimiserConfig, StageConfig

SECOND_MOMENT_DECAY = 0.99
MUON_MOMENTUM = 0.9
MUON_UPDATE_RMS = 0.2  # about that of Adam's updates, so that both use one learning rate
NEWTON_SCHULZ_ITERATIONS = 5


def compute_learning_rates(
    config: StageConfig, completed_steps: Int[np.ndarray, "*steps"]
) -> Float[np.ndarray, "*steps"]:
    """Return the learning rate of the update that follows each count of `completed_steps`.

    This runs on the host, so that no compiled function depends on the schedule's numbers.
    """
    optimiser, warm_up_steps = config.optimiser, config.warm_up_steps
    if optimiser.has_constant_rate:
        return np.full(completed_steps.shape, optimiser.learning_rate, np.float32)
    if optimiser.schedule == "step":
        milestone_counts = np.searchsorted(sorted(config.milestone_steps), completed_steps, "right")
        decay = optimiser.decay_factor**milestone_counts
    else:
        decay_steps = max(config.step_count - warm_up_steps, 1)
        progress = np.maximum(completed_steps - warm_up_steps, 0) / decay_steps
        is_linear = optimiser.schedule == "linear"
        decay = 1 - progress if is_linear else (1 + np.cos(np.pi * progress)) / 2
    warm_up = np.minimum((completed_steps + 1) / max(warm_up_steps, 1), 1)
    return np.asarray(optimiser.learning_rate * warm_up * decay, np.float32)


def make_optimiser(config: OptimiserConfig, learning_rate: Any) -> optax.GradientTransformation:
    """Return the optimiser for one step's `learning_rate`, which may be traced.

    Weight decay is left to the training step.
    """
    # Optax stores a step count only for a schedule, so this choice affects the checkpoint's keys.
    rate = learning_rate if config.has_constant_rate else lambda _: learning_rate
    if config.name == "adagrad":
        return optax.adagrad(rate, initial_accumulator_value=0, eps=1e-12)
    make_transform = make_muon if config.name == "muon" else optax.adam
    return optax.chain(optax.clip_by_global_norm(1), make_transform(rate, b2=SECOND_MOMENT_DECAY))


def make_muon(learning_rate: Any, b2: float) -> optax.GradientTransformation:
    """Return Muon for matrices and Adam, with second-moment decay `b2`, for other parameters.

    Its state and updates are those of `optax.contrib.muon`, which compiles and launches a separate
    Newton-Schulz loop for each matrix. Here all matrices of one shape share a loop.
    """
    muon = optax.chain(
        optax.GradientTransformation(optax.contrib.scale_by_muon().init, _compute_muon_updates),
        optax.scale(MUON_UPDATE_RMS),
        optax.identity(),  # Optax's weight decay; a transform's index is in the checkpoint's keys
        optax.scale_by_learning_rate(learning_rate),
    )
    adam = optax.adamw(learning_rate, b2=b2, weight_decay=0, nesterov=True)
    label_params = partial(jax.tree.map, lambda param: "muon" if param.ndim == 2 else "adam")
    return optax.partition({"muon": muon, "adam": adam}, label_params)


def _compute_muon_updates(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
    """Return each matrix's orthogonalised Nesterov momentum at unit RMS, and the new state."""
    beta, count = MUON_MOMENTUM, optax.safe_increment(state.count)
    momentum = optax.tree.update_moment(gradients, state.mu, beta, 1)
    (updates, structure), moments = jax.tree.flatten(gradients), jax.tree.leaves(momentum)
    indices_by_shape = defaultdict(list)
    for index, gradient in enumerate(updates):
        indices_by_shape[gradient.shape].append(index)
    for shape, indices in indices_by_shape.items():
        moment, gradient = (
            jnp.stack([leaves[i] for i in indices]) for leaves in (moments, updates)
        )
        nesterov = beta * moment / (1 - beta ** (count + 1)) + (1 - beta) * gradient / (
            1 - beta**count
        )
        matrices = max(shape) ** 0.5 * _orthogonalise_matrices(nesterov, state.ns_coeffs)
        for index, matrix in zip(indices, jnp.unstack(matrices), strict=True):
            updates[index] = matrix
    return jax.tree.unflatten(structure, updates), state._replace(count=count, mu=momentum)


def _orthogonalise_matrices(
    matrices: Float[jax.Array, "count rows columns"], coefficients: Float[jax.Array, " 3"]
) -> Float[jax.Array, "count rows columns"]:
    """Move each matrix's singular values towards 1 with a quintic Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:  # so that the Gram matrix is the smaller one
        return _orthogonalise_matrices(matrices.mT, coefficients).mT

    def apply_iteration(_: jax.Array, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return coefficients[0] * x + (coefficients[1] * gram + coefficients[2] * gram @ gram) @ x

    matrices /= jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True) + 1e-8
    return jax.lax.fori_loop(0, NEWTON_SCHULZ_ITERATIONS, apply_iteration, matrices)
