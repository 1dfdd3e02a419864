import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import deeppose
from deeppose.models.metadata import ModelMetadata
from deeppose.models.migrations.model_files import migrate_metadata
from deeppose.networks.build_context import make_abstract_context
from deeppose.networks.heads import HEADS
from deeppose.networks.losses import LOSSES, apply_loss, l2_loss, laplace_loss
from deeppose.networks.network import PoseNetwork
from deeppose.skeleton import LSP


class MixtureHead(nnx.Module):
    def __init__(self, shape, joints, rngs, fixed_scales=False):
        self.out, self.fixed_scales = nnx.Linear(shape[-1], 4 * joints, rngs=rngs), fixed_scales

    def __call__(self, features, key):
        output = self.out(features.mean(axis=(1, 2))).reshape(len(features), -1, 1, 4)
        scales = jnp.ones(2) if self.fixed_scales else jnp.exp(output[..., 2:3])
        return deeppose.Mixture(
            jnp.zeros(output.shape[:-1]), output[..., :2], scales, output[..., 3]
        )


def blended_loss(output, targets, likelihood_weight=1.0):
    return l2_loss(output, targets) + likelihood_weight * laplace_loss(output, targets)


def detached_loss(output, targets):
    return laplace_loss(output._replace(scales=jax.lax.stop_gradient(output.scales)), targets)


@pytest.fixture(autouse=True)
def plugins(monkeypatch):
    for registry in (HEADS, LOSSES):
        monkeypatch.setattr(registry, "plugins", {})
    deeppose.register_head("mixture", MixtureHead)
    deeppose.register_loss("renamed", laplace_loss)
    deeppose.register_loss("blended", blended_loss)
    deeppose.register_loss("detached", detached_loss)


def make_recipe(settings):
    return deeppose.load_recipe("demo", {"stages": 1, "size": 16, "depth": 1} | settings)


def make_abstract_network(settings):
    (config,) = make_recipe(settings).stages
    return nnx.eval_shape(
        lambda: PoseNetwork(config, LSP, False, make_abstract_context(np.float32))
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"loss": "l2"}, False),
        ({"loss": "laplace"}, True),
        ({"loss": "renamed"}, True),
        ({"loss": "detached"}, False),
        ({"loss": "blended"}, True),
        ({"loss": "blended", "options.likelihood_weight": 0}, False),
        ({"loss": "renamed", "head": "cells", "presence": True, "mark_box": True}, True),
        ({"loss": "renamed", "head": "mixture", "presence": True}, True),
        ({"loss": "laplace", "head": "mixture", "options.fixed_scales": True}, False),
    ],
)
def test_learns_scales_follows_the_gradient(settings, expected):
    network = make_abstract_network(settings)
    assert network.learns_scales is expected
    if "head" not in settings:
        assert network.head.output_projection.bias.shape == (14 * (3 if expected else 2),)


def test_renamed_loss_decodes_to_the_strongest_mode():
    means = np.tile(np.array([[0.0, 0.0], [100.0, 0.0]]), (1, 14, 1, 1))
    means += 5 * np.arange(14)[:, None, None]
    logits = np.tile(np.log([0.7, 0.3]), (1, 14, 1))
    head = make_abstract_network({"loss": "renamed"}).head
    mixture = deeppose.Mixture(logits, means, np.full_like(means, 0.1))
    estimate = jax.jit(lambda *arrays: head.decode(*arrays, LSP))(
        mixture, np.array([[0.0, 0, 200, 200]])
    )
    np.testing.assert_allclose(estimate.pose, means[:, :, 0], atol=1e-3)
    np.testing.assert_allclose(estimate.confidence, 0.7, atol=1e-3)


@pytest.mark.parametrize("settings", [{"head": "mixture", "loss": "l2"}, {"loss": "renamed"}])
def test_presence_requires_logits_and_learned_scales(settings):
    with pytest.raises(deeppose.ConfigError, match="presence=false"):
        make_abstract_network(settings | {"presence": True})


@pytest.mark.parametrize(
    ("loss", "recorded", "expected"),
    [("unregistered", [True], True), ("renamed", None, False), ("laplace", None, True)],
)
def test_stored_model_keeps_its_decoding_without_the_loss(loss, recorded, expected, tmp_path):
    format2_metadata = {
        "format": 2,
        "recipe": make_recipe({"loss": loss}).model_dump(mode="json"),
        "skeleton": LSP,
        "trained_on": [],
        "margins": (0, 0, 0, 0),
        "hit_rates": [[0.5] * 14],
        "learned_scales": recorded,
    }
    metadata = ModelMetadata.model_validate(migrate_metadata(format2_metadata, tmp_path))
    (network,) = nnx.eval_shape(lambda: metadata.build_module(np.float32)).stages
    assert network.learns_scales is expected


def test_localiser_rejects_a_plugin_loss_for_joints():
    deeppose.register_loss("l1", lambda output, targets: abs(output.position - targets))
    (config,) = deeppose.load_recipe("localiser", {"loss": "l1"}).stages
    with pytest.raises(deeppose.PluginError, match="loss=box"):
        apply_loss(config, (None, None), np.zeros((1, 1, 2)))
