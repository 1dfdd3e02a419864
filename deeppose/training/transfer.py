"""Initialising a stage from learned weights: those of the previous stage, or of another model."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx

from deeppose.errors import ConfigError
from deeppose.joint_names import match_joints
from deeppose.networks.layers import Frozen
from deeppose.networks.network import Network
from deeppose.networks.pretrained import get_variables

LEARNED_VARIABLES = nnx.Any(nnx.Param, nnx.BatchStat)
JOINT_EMBEDDING = "head.joint_embedding"
POSITION_EMBEDDING = "backbone.embedding.position_embedding"
# The weights that consist of one slice per joint, and the axis along which the slices lie.
JOINT_AXES = {
    "head.output_projection.kernel": 1,
    "head.output_projection.bias": 0,
    "head.presence_projection.kernel": 1,
    "head.presence_projection.bias": 0,
    "head.distance_penalty": 1,
    JOINT_EMBEDDING: 1,
}
# The recipe keys that determine which variables a backbone learns, and their shapes.
BACKBONE_KEYS = "backbone", "blocks", "depth", "frozen", "rank", "attention_heads", "hidden"


def copy_learned_weights(
    source: Network,
    target: Network,
    source_joints: Sequence[str] = (),
    target_joints: Sequence[str] = (),
) -> None:
    """Copy into `target` the weights of `source` that have the same path and shape.

    If joint names are given, each joint's slice of the head is copied to the joint of that name.
    """
    source_variables = get_variables(source, LEARNED_VARIABLES)
    target_variables = get_variables(target, LEARNED_VARIABLES)
    for path in (shared_paths := source_variables.keys() & target_variables.keys()):
        value, variable = source_variables[path][...], target_variables[path]
        if path in JOINT_AXES and target_joints:
            source_names, target_names = source_joints, target_joints
            if path == JOINT_EMBEDDING:  # it has a slice only for each joint with a crop
                source_names = [source_joints[index] for index in source.cropped_joints]
                target_names = [target_joints[index] for index in target.cropped_joints]
            source_slices = np.split(np.asarray(value), len(source_names), JOINT_AXES[path])
            slices = np.split(np.asarray(variable[...]), len(target_names), JOINT_AXES[path])
            for target_index, source_index in match_joints(target_names, source_names).items():
                if source_slices[source_index].shape == slices[target_index].shape:
                    slices[target_index] = source_slices[source_index]
            value = np.concatenate(slices, JOINT_AXES[path])
        if value.shape == variable.shape:
            variable.set_value(jnp.asarray(value))

    is_resized = target.backbone.grid != source.backbone.grid and not source.cropped_joints
    if is_resized and POSITION_EMBEDDING in shared_paths:
        target.backbone.embedding.resample_position_embedding(source.backbone.grid)


def check_transfer(source: Network, target: Network, source_name: str) -> None:
    """Raise `ConfigError` unless `target` can receive every learned backbone weight of `source`."""
    source_shapes, target_shapes = (
        {
            (path, variable.shape)
            for path, variable in get_variables(network.backbone, LEARNED_VARIABLES).items()
        }
        for network in (source, target)
    )
    # Learned weights suit only the frozen weights that they were trained with.
    has_other_frozen_weights = (
        get_variables(source.backbone, Frozen)
        and source.backbone.hub_file != target.backbone.hub_file
    )
    if has_other_frozen_weights or not source_shapes <= target_shapes:
        settings = " ".join(f"{key}={source.config.get_setting(key)}" for key in BACKBONE_KEYS)
        raise ConfigError(
            f"start_from={source_name} has a stage with {settings}, whose weights do not fit this "
            "recipe; use the recipe that it was trained with"
        )
