"""Each baseline loss, against a loop over joints that transcribes its authors' formula.

The transcriptions use the authors' conventions: coordinates from 0 to 1 or in cell indices.
"""

import jax
import numpy as np
import pytest
from flax import nnx

from deeppose.networks import losses
from deeppose.networks.grids import AxisLogits, Heatmaps
from deeppose.networks.mixture import Mixture

TARGETS = np.array([[[0.1, -0.3], [-0.45, 0.2], [1.4, 0.0]]], np.float32)  # the last is outside
MEANS = np.array([[[0.15, -0.2], [-0.4, 0.45], [-0.1, 0.0]]], np.float32)
SCALES = np.array([[[0.05, 0.2], [0.3, 0.1], [0.9, 0.5]]], np.float32)
OUTPUT = Mixture(np.zeros((1, 3, 1), np.float32), MEANS[:, :, None], SCALES[:, :, None])


@pytest.mark.parametrize("beta", [1.0, 0.08])
def test_smooth_l1_matches_fast_rcnn(beta):
    expected = [
        sum(0.5 * x**2 / beta if abs(x) < beta else abs(x) - 0.5 * beta for x in error)
        for error in (MEANS - TARGETS)[0]
    ]
    actual = jax.jit(losses.smooth_l1_loss, static_argnums=2)(OUTPUT, TARGETS, beta)
    np.testing.assert_allclose(actual[0], expected, rtol=1e-5)


def test_heatmap_loss_matches_simple_baselines(rng):
    heatmaps, expected = rng.random((1, 3, 16, 12), np.float32), []
    for heatmap, target in zip(heatmaps[0], TARGETS[0], strict=True):
        (mu_x, mu_y), (y, x) = (target + 0.5) * (12, 16) - 0.5, np.mgrid[:16, :12]
        gaussian = np.exp(-((x - mu_x) ** 2 + (y - mu_y) ** 2) / (2 * 2**2))
        expected.append(0.5 * np.mean((heatmap - gaussian) ** 2))
    actual = jax.jit(losses.heatmap_loss)(Heatmaps(heatmaps), TARGETS)
    np.testing.assert_allclose(actual[0], expected, rtol=1e-5)


def test_simcc_loss_matches_the_authors_kl_divergence(rng):
    logits = [rng.standard_normal((1, 3, count), np.float32) for count in (96, 128)]
    expected = np.zeros(3)
    for joint, axis in np.ndindex(3, 2):
        scores = logits[axis][0, joint].astype(float)
        mu = (float(TARGETS[0, joint, axis]) + 0.5) * len(scores) - 0.5
        label = np.exp(-((np.arange(len(scores)) - mu) ** 2) / (2 * 4**2)) / (
            4 * (2 * np.pi) ** 0.5
        )
        log_softmax = scores - np.log(np.exp(scores).sum())
        expected[joint] += np.mean(label * (np.log(label + 1e-300) - log_softmax))
    compute_losses = jax.value_and_grad(lambda x: losses.simcc_loss(x, TARGETS).sum())
    total, gradients = jax.jit(compute_losses)(AxisLogits(*logits))
    np.testing.assert_allclose(total, expected.sum(), rtol=1e-5)
    assert np.isfinite(gradients.x_logits).all()


def compute_reference_log_phi(flow, error):
    """RealNVP with the masks [0, 1] and [1, 0] three times, inverted from the last layer."""
    kernels, biases = ([np.asarray(p[...]) for p in x] for x in (flow.kernels, flow.biases))

    def apply_mlp(coupling, network, x):
        for index in range(3):
            x = x @ kernels[index][coupling, network] + biases[index][coupling, network, 0]
            x = np.where(x > 0, x, 0.01 * x) if index < 2 else x
        return x

    z, log_determinant = error.astype(float), 0
    for coupling, mask in enumerate(np.array([[0, 1], [1, 0]] * 3)[::-1]):
        s = np.tanh(apply_mlp(coupling, 0, z[mask == 1])) * (1 - mask)
        t = apply_mlp(coupling, 1, z[mask == 1]) * (1 - mask)
        z = (1 - mask) * (z - t) * np.exp(-s) + mask * z
        log_determinant -= s.sum()
    return -(z @ z) / 2 - np.log(2 * np.pi) + log_determinant


@pytest.mark.parametrize("constants", ["authors", "mmpose"])
def test_rle_loss_matches_the_published_code(constants, rng):
    graph, state = nnx.split(nnx.eval_shape(lambda: losses.RLELoss(nnx.Rngs(0), constants)))
    state = jax.tree.map(lambda leaf: 0.15 * rng.standard_normal(leaf.shape, np.float32), state)
    loss, expected = nnx.merge(graph, state), []
    for mu, sigma, truth in zip(MEANS[0], SCALES[0], TARGETS[0], strict=True):
        nf_loss = np.log(sigma) - compute_reference_log_phi(loss.flow, (mu - truth) / sigma)
        log_q = {
            "authors": np.log(sigma * (2 * np.pi) ** 0.5) + abs(truth - mu) / (2**0.5 * sigma),
            "mmpose": np.log(sigma * 2) + abs((mu - truth) / sigma),
        }
        expected.append((nf_loss + log_q[constants]).sum())
    actual = jax.jit(lambda loss: loss(OUTPUT, TARGETS))(loss)
    np.testing.assert_allclose(actual[0], expected, rtol=1e-4, atol=1e-4)
