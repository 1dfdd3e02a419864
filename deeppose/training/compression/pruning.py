"""Structured pruning: initialising a narrow DINOv2 from the heads and MLP units of a wider one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from deeppose.config import StageConfig
from deeppose.networks.backbones.dinov2 import DinoV2
from deeppose.networks.layers import ATTENTION_HEAD_WIDTH, Dense, prepare_for_inference
from deeppose.networks.network import Network, standardise_pixels
from deeppose.networks.pretrained import get_variables
from deeppose.training.batch import crop_training_images
from deeppose.training.sampling import BatchSampler

PRUNING_SAMPLE_COUNT = 128  # the training crops on which a pruned backbone is fitted
RIDGE_PENALTY = 1e-2  # as a fraction of the kept units' mean variance
KERNEL_RMS = 0.03  # of a refitted kernel; the layer scale absorbs the rest of its magnitude


class _Branch(NamedTuple):
    """A residual branch of a transformer block: its attention or its MLP."""

    input_layer: Dense
    output_layer: Dense
    scale: nnx.Variable


def can_prune(source: Network, target: Network) -> bool:
    """Return True if the backbone of `target` is a pruned version of that of `source`."""
    backbones = source.backbone, target.backbone
    return (
        isinstance(backbones[0], DinoV2)
        and isinstance(backbones[1], DinoV2)
        and target.config.backbone.is_pruned
        and not source.config.backbone.is_pruned
        and backbones[0].size == backbones[1].size
        and len(backbones[0].blocks) >= len(backbones[1].blocks)
    )


def prune_if_possible(
    source: Network, target: Network, make_sampler: Callable[[StageConfig], BatchSampler[Any]]
) -> None:
    """If `can_prune`, fit the backbone of `target` on a batch from `make_sampler(config)`."""
    if can_prune(source, target):
        sampler = make_sampler(target.config.replace(batch_size=PRUNING_SAMPLE_COUNT))
        crop_images = jax.jit(crop_training_images, static_argnums=2)
        crops = crop_images(*sampler.load_batch(0), target.config.crop.input_size)
        prune_backbone(source, target, crops)


def prune_backbone(
    source: Network, target: Network, crops: Float[Any, "batch 1 height width 3"]
) -> None:
    """Set the backbone weights of `target` to approximate those of `source` on `crops`.

    In each block, it keeps the units that contribute most variance to the tokens, and refits the
    following layer by least squares to compensate for all units dropped so far.
    """
    source_backbone: Any = prepare_for_inference(source.backbone)
    target_backbone: Any = target.backbone
    source_variables = get_variables(source_backbone)
    for path, variable in get_variables(target_backbone).items():
        if source_variables[path].shape == variable.shape:
            _assign_variable(variable, source_variables[path][...])

    count = len(crops)
    tokens = source_backbone.embedding(standardise_pixels(crops), jnp.zeros((count, 1, 2)))
    expected = actual = tokens.reshape(-1, tokens.shape[-1])  # the two backbones' residual streams
    for block, pruned in zip(source_backbone.blocks, target_backbone.blocks, strict=False):
        expected += block.layer_scale1[...] * block.out_proj(
            block.compute_attention(expected, count)
        )
        actual += _prune_branch(
            _Branch(block.qkv, block.out_proj, block.layer_scale1),
            _Branch(pruned.qkv, pruned.out_proj, pruned.layer_scale1),
            np.asarray(block.compute_attention(actual, count), np.float32),
            np.asarray(expected - actual),
            ATTENTION_HEAD_WIDTH,
        )
        expected += block.layer_scale2[...] * block.fc2(block.compute_hidden_units(expected))
        actual += _prune_branch(
            _Branch(block.fc1, block.fc2, block.layer_scale2),
            _Branch(pruned.fc1, pruned.fc2, pruned.layer_scale2),
            np.asarray(block.compute_hidden_units(actual), np.float32),
            np.asarray(expected - actual),
        )


def _prune_branch(
    source: _Branch,
    target: _Branch,
    units: Float[np.ndarray, "tokens units"],
    residual: Float[np.ndarray, "tokens width"],
    group_size: int = 1,
) -> Float[np.ndarray, "tokens width"]:
    """Fit `target` to produce `residual` from a subset of `units`, and return its output.

    `units` are the inputs of `source.output_layer`. They are kept in groups of `group_size`.
    """
    weights = np.asarray(source.output_layer.kernel[...], np.float32) * np.asarray(
        source.scale[...]
    )
    variances = (units.var(axis=0) * (weights**2).sum(axis=1)).reshape(-1, group_size).sum(axis=1)
    groups = np.sort(np.argsort(-variances)[: len(target.output_layer.kernel) // group_size])
    indices = (groups[:, None] * group_size + np.arange(group_size)).ravel()
    # The input layer has three columns for each unit in attention, and two in SwiGLU.
    columns = (
        np.arange(len(source.input_layer.bias)).reshape(-1, units.shape[1])[:, indices].ravel()
    )
    _assign_variable(
        target.input_layer.kernel, np.asarray(source.input_layer.kernel[...])[:, columns]
    )
    _assign_variable(target.input_layer.bias, np.asarray(source.input_layer.bias[...])[columns])

    inputs = units[:, indices]
    centred = inputs - inputs.mean(axis=0)
    gram = (centred.T @ centred).astype(float)
    ridge = (RIDGE_PENALTY * gram.diagonal().mean() + 1e-9) * np.eye(len(gram))
    kernel = np.linalg.solve(gram + ridge, centred.T @ residual).astype(np.float32)
    bias = residual.mean(axis=0) - inputs.mean(axis=0) @ kernel
    scale = np.sqrt((kernel**2).mean(axis=0) + bias**2 / len(kernel)) / KERNEL_RMS + 1e-6
    _assign_variable(target.output_layer.kernel, kernel / scale)
    _assign_variable(target.output_layer.bias, bias / scale)
    _assign_variable(target.scale, scale)
    return inputs @ kernel + bias


def _assign_variable(variable: nnx.Variable, value: Any) -> None:
    variable.set_value(jnp.asarray(np.asarray(value, np.float32)))
