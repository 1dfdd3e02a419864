"""Memory in training: whether a stage's step fits, and the budgets of the caches."""

import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from deeppose.errors import ConfigError, TrainingError
from deeppose.networks.network import Network, PoseNetwork
from deeppose.runtime.devices import Devices, get_physical_memory
from deeppose.training.step import choose_training_microbatch_size

PROCESS_BYTES = 1e9  # the libraries, compiled code and decoded images
PARAMETER_COPIES = 7  # a parameter and its two moments, before and after a step, and its gradient
# Upper bounds on the activations of the built-in networks.
BYTES_PER_CROP_PIXEL, BYTES_PER_TOKEN_PAIR = 8000, 1000
MAX_NETWORK_BYTES = 1e8  # the size of the weights up to which those bounds hold
STEP_RESERVE_BYTES = 32e9  # on a larger accelerator, images may use all the memory beyond this
MAX_PYRAMID_BYTES = 1e9


def check_memory(network: Network, devices: Devices) -> None:
    """Raise `TrainingError` if a step cannot fit in memory. `network` may be abstract."""
    config, limit = network.config, get_memory_limit(devices)
    crop_count = network.head.joint_count if network.cropped_joints else 1
    if network.has_independent_crops:
        crop_count = min(config.refinement.joints_per_instance, network.head.joint_count)
    microbatch_size = choose_training_microbatch_size(
        network, config.batch_size // devices.total_count, crop_count
    )
    param_bytes, other_bytes = (
        sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
        for state in nnx.state(network, nnx.Param, ...)
    )
    fixed_bytes = PROCESS_BYTES / devices.local_count + PARAMETER_COPIES * param_bytes + other_bytes
    tokens_per_crop = math.prod(network.backbone.grid)
    sequence_length = tokens_per_crop * (1 if network.has_independent_crops else crop_count)
    crop_bytes: float = BYTES_PER_CROP_PIXEL * math.prod(config.crop.input_size)
    crop_bytes += BYTES_PER_TOKEN_PAIR * tokens_per_crop * sequence_length
    if tokens_per_crop > 1:  # AlexNet has one token, and its dense weights cost no activations
        crop_bytes *= max(1, (param_bytes + other_bytes) / MAX_NETWORK_BYTES)
    if fixed_bytes + microbatch_size * crop_count * crop_bytes < limit:
        return  # the upper bound fits, and querying the compiler takes many seconds
    # On a CPU, a step's freed workspace is soon fragmented, so the next step allocates another.
    workspace_count = 2 if jax.default_backend() == "cpu" else 1
    workspace_bytes = workspace_count * _measure_workspace(network, microbatch_size, crop_count)
    if (required_bytes := fixed_bytes + workspace_bytes) > limit:
        raise TrainingError(
            f"a stage with batch={config.batch_size}, size={list(config.crop.input_size)} and "
            f"{crop_count} crop(s) per instance needs about {required_bytes / 1e9:.1f} GB, but "
            f"{limit / 1e9:.1f} GB is available; "
            + ("reduce size" if microbatch_size == 1 else "reduce batch or size")
            + (", or set context=crop" if network.cropped_joints else "")
        )


def get_feature_budget() -> int:
    """Return how many bytes of cached features may stay in memory."""
    return _read_budget("DEEPPOSE_FEATURE_GB", 2e9)


def get_image_budget(devices: Devices) -> int:
    """Return how many bytes of decoded images may stay on each device."""
    limit = get_memory_limit(devices)
    spare_bytes = 0 if jax.default_backend() == "cpu" else limit - STEP_RESERVE_BYTES
    return _read_budget("DEEPPOSE_IMAGE_GB", max(limit / 4, spare_bytes))


def get_pyramid_budget(devices: Devices) -> int:
    """Return how many bytes the pyramids of a block of steps should take on each device."""
    return int(min(get_memory_limit(devices) / 16, MAX_PYRAMID_BYTES))


def get_memory_limit(devices: Devices) -> float:
    """Return the bytes that each device may use. CPU devices share the machine's or the job's."""
    if device_limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return device_limit
    return min([get_physical_memory(), *_read_cgroup_limits()]) / devices.local_count


def _read_budget(variable: str, default_bytes: float) -> int:
    """Return in bytes the number of gigabytes in the environment `variable`."""
    text = os.environ.get(variable)
    try:
        return max(1, int(float(text) * 1e9 if text else default_bytes))
    except (OverflowError, ValueError):
        raise ConfigError(f"{variable}={text} must be a number of gigabytes, such as 0.5") from None


def _read_cgroup_limits(
    membership_file: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> list[int]:
    """Return the memory limits of this process's Linux control groups and their ancestors."""
    lines = membership_file.read_text().splitlines() if membership_file.exists() else []
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    paths = [
        root / template.format(directory)
        for group in groups
        for directory in (group, *group.parents)
        for template in ("{}/memory.max", "memory/{}/memory.limit_in_bytes")  # cgroup v2 and v1
    ]
    limits = (path.read_text().strip() for path in paths if os.access(path, os.R_OK))
    return [int(limit) for limit in limits if limit.isdecimal()]


def _measure_workspace(network: Network, microbatch_size: int, crop_count: int) -> int:
    """Return the bytes that XLA allocates for one microbatch's gradient.

    For a detection network this omits the head, which is small beside the backbone.
    """
    graph, *states = nnx.split(network, nnx.Param, ...)

    def sum_outputs(params: Any, others: Any, crops: jax.Array, crop_transforms: jax.Array) -> Any:
        merged, key = nnx.merge(graph, params, others, copy=True), jax.random.key(0)
        features = merged.apply_frozen_layers(crops, merged.select_crop_transforms(crop_transforms))
        output = (
            merged(features, crop_transforms, jax.numpy.arange(crop_count), key)
            if isinstance(merged, PoseNetwork)
            else merged.extract_tokens(features, crop_transforms, key)
        )
        return sum((leaf**2).sum() for leaf in jax.tree.leaves(output))

    image_shape = (
        len(network.cropped_joints) or crop_count,
        *network.config.crop.input_size[::-1],
        3,
    )
    inputs = [
        jax.ShapeDtypeStruct((microbatch_size, *shape), np.float32)
        for shape in (image_shape, (crop_count, 2, 3))
    ]
    usage: Any = jax.jit(jax.grad(sum_outputs)).lower(*states, *inputs).compile().memory_analysis()
    return usage.temp_size_in_bytes + sum(4 * math.prod(array.shape) for array in inputs)
