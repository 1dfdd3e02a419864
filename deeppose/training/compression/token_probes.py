"""Fitting the linear probes that select which tokens a trained network keeps at inference."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from deeppose import cascade, geometry
from deeppose.data.dataset import People
from deeppose.data.images.pyramids import ImagePyramids
from deeppose.networks.mixture import compute_log_presence
from deeppose.networks.network import PoseNetwork
from deeppose.networks.token_dropping import DROP_INTERVAL, compute_probe_inputs
from deeppose.runtime import batching, compilation
from deeppose.runtime.devices import Devices

MAX_PROBE_INSTANCES = 1200
RIDGE_PENALTY = 5e-4
MAX_TOKEN_WEIGHT = 0.6  # a token's mixture weight, summed over joints, is clipped to this


def fit_token_probes(network: PoseNetwork, instances: People, devices: Devices) -> None:
    """Fit the network's probes, if it has any, to predict its mixture weights on `instances`."""
    if not network.token_dropping:
        return
    sample = instances.take(
        np.random.default_rng(0).permutation(len(instances))[:MAX_PROBE_INSTANCES]
    )
    compiled = compilation.CompiledModule(_ProbeDataExtractor(network))
    inputs, weights = batching.run_batched(
        compiled, sample.files, sample.boxes, devices=devices
    ).outputs
    targets = np.sqrt(np.minimum(weights, MAX_TOKEN_WEIGHT)).ravel()
    probes = [
        _solve_ridge_regression(layer_inputs.reshape(len(targets), -1), targets)
        for layer_inputs in inputs.swapaxes(0, 1)
    ]
    network.token_dropping.probes.set_value(jnp.array(probes, jnp.float32))


def _solve_ridge_regression(
    inputs: Float[np.ndarray, "tokens width"], targets: Float[np.ndarray, " tokens"]
) -> Float[np.ndarray, " width"]:
    centred = inputs - inputs.mean(axis=0, dtype=np.float32)
    gram = (centred.T @ centred).astype(float) + RIDGE_PENALTY * len(centred) * np.eye(
        centred.shape[1]
    )
    return np.linalg.solve(gram, centred.T @ targets)


class _ProbeDataExtractor(nnx.Module):
    """Applies a network with all its tokens, to get the probes' inputs and each token's weight."""

    def __init__(self, network: PoseNetwork) -> None:
        self.network = network

    def __call__(
        self, images: ImagePyramids, initial_box: Float[jax.Array, "batch 4"]
    ) -> tuple[Float[jax.Array, "batch probes tokens width"], Float[jax.Array, "batch tokens"]]:
        network: Any = self.network
        centre, size = geometry.compute_initial_crop(initial_box, network.config.crop)
        crop_transforms = geometry.make_crop_transform(centre, size)
        features = cascade.extract_frozen_features(network, images, crop_transforms)
        outputs = network.backbone.compute_layer_outputs(features[:, 0], jnp.zeros((1, 1, 2)))
        mixture = network.apply_head(
            network.backbone.concatenate_layer_outputs(outputs),
            crop_transforms,
            jnp.arange(network.head.joint_count),
            tight_box_size=geometry.compute_relative_tight_box_size(
                initial_box, network.config.crop
            ),
        )
        weights = jax.nn.softmax(mixture.logits)
        if mixture.presence is not None:
            weights *= jnp.exp(compute_log_presence(mixture))[..., None]
        probed_outputs = outputs[::DROP_INTERVAL][: len(network.token_dropping.keep_counts)]
        inputs = [compute_probe_inputs(tokens).astype(jnp.float16) for tokens in probed_outputs]
        return jnp.stack(inputs, axis=1), weights.sum(axis=1)
