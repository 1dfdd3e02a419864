"""Checks that run before training starts, so that no input error appears hours into a run."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from deeppose.config import Recipe, StageConfig, resolve_joint_sigmas
from deeppose.data import DatasetSource, Protocols, checks, resolve_datasets, splits
from deeppose.data.dataset import Dataset, People
from deeppose.errors import ConfigError, format_suggestion
from deeppose.joint_names import match_joints
from deeppose.models.loading import get_initial_model_path, load_model
from deeppose.models.migrations import runs
from deeppose.networks.build_context import BuildContext, make_abstract_context
from deeppose.networks.heads.base import TokenLayout
from deeppose.networks.network import Network, PoseNetwork, initialise_backbone
from deeppose.networks.plugins import validate_plugins
from deeppose.runtime.devices import Devices, tune_process
from deeppose.runtime.distributed import check_equal_device_counts
from deeppose.training import memory, run, transfer
from deeppose.training.auto_settings import resolve_auto_settings
from deeppose.training.batch import check_loss_shape
from deeppose.training.compression import distillation, pruning
from deeppose.training.initial_weights import bind_recipe

logger = logging.getLogger(__name__)


def load_training_inputs(
    recipe: Recipe,
    data: DatasetSource | Sequence[DatasetSource],
    protocol: Protocols,
    run_directory: Path,
    resume: bool,
) -> tuple[Recipe, list[Dataset]]:
    """Check `run_directory`, and return the recipe and data sets as a run there must read them."""
    run.check_run_directory(run_directory, resume)
    datasets = load_training_datasets(data, protocol)
    datasets = runs.migrate_datasets(run.read_run_file(run_directory), run_directory, datasets)
    return complete_recipe(recipe, datasets, run.read_run_recipe(run_directory)), datasets


def complete_recipe(
    recipe: Recipe, datasets: Sequence[Dataset], run_recipe: Recipe | None = None
) -> Recipe:
    """Return `recipe` as a run records it. `run_recipe` is that of a run that is being resumed."""
    if any(stage.auto_keys for stage in recipe.stages):
        splits.validate_compatible(datasets)
        skeleton = splits.merge_dataset_skeletons(datasets)
        groups = [data.train.convert_skeleton(data.skeleton, skeleton) for data in datasets]
        instances = People.join(groups).select_labelled()
        recipe = resolve_auto_settings(recipe, instances, skeleton, run_recipe)
    return bind_recipe(recipe, run_recipe)


def load_training_datasets(
    data: DatasetSource | Sequence[DatasetSource], protocol: Protocols
) -> list[Dataset]:
    """Load the data sets, and warn of any label files in them that are not used."""
    for dataset in (datasets := resolve_datasets(data, protocol)):
        if names := ", ".join(map(str, dataset.unused_label_files)):
            logger.warning(f"not used: {names}; to train on a file, give it as additional `data`")
    return datasets


def validate_training_inputs(recipes: Sequence[Recipe], datasets: Sequence[Dataset]) -> None:
    """Validate the `recipes` of cascades, and the images and labels of `datasets`."""
    for config in {config: None for recipe in recipes for config in recipe.stages}:
        validate_plugins(config)  # first, since an unknown name explains any other error
    splits.validate_compatible(datasets)
    skeleton, devices = splits.merge_dataset_skeletons(datasets), _prepare_devices()
    load_cached_model = functools.cache(load_model)  # the recipes of a sweep have much in common

    @functools.cache
    def validate_pose_stage(config: StageConfig, is_refinement: bool) -> Network:
        for joint in (uncropped_joints := config.refinement.uncropped_joints):
            if not match_joints([joint], skeleton.joints):
                raise ConfigError(
                    f"uncropped has the unknown joint '{joint}'; "
                    + format_suggestion(joint, skeleton.joints)
                )
        if is_refinement and len(uncropped_joints) > max(len(skeleton) - 2, 0):
            raise ConfigError("uncropped leaves fewer than two joints with crops; name fewer")
        if is_refinement:
            resolve_joint_sigmas(config.refinement.sigma, skeleton.joints)

        def make_network(context: BuildContext) -> Network:
            network = PoseNetwork(config, skeleton, is_refinement, context)
            network.build_loss(context)
            check_head_and_loss(network)
            return network

        return _validate_stage(config, make_network, devices)

    for recipe in recipes:
        initial_path = get_initial_model_path(recipe)
        initial_model = load_cached_model(initial_path) if initial_path else None
        teacher = load_cached_model(recipe.teacher) if recipe.teacher else None
        networks = [
            validate_pose_stage(config, index > 0) for index, config in enumerate(recipe.stages)
        ]
        _validate_recipe(recipe, len(datasets), networks, initial_model)
        if teacher and recipe.stages[0].loss.distillation_weight:
            distillation.check_feature_widths(teacher.networks[0], networks[0], recipe.teacher)
        elif teacher:  # it only provides pseudo-labels, which requires shared joints
            teacher.match_dataset_joints(datasets[0])
    for dataset in datasets:
        checks.validate_training_data(dataset, devices.process_index, devices.process_count)


def validate_box_training(
    recipe: Recipe,
    dataset_count: int,
    make_network: Callable[[BuildContext], Network],
    initial_model: Any,
) -> Devices:
    """Validate a detection `recipe` and its `initial_model`, and return the devices to train on."""
    validate_plugins(recipe.stages[0])
    network = _validate_stage(recipe.stages[0], make_network, devices := _prepare_devices())
    _validate_recipe(recipe, dataset_count, [network], initial_model)
    return devices


def check_head_and_loss(network: PoseNetwork) -> None:
    """Trace the head, its decoding and the loss, which raise an error if they do not fit."""
    head, backbone = network.head, network.backbone
    batch_size = network.config.batch_size
    tokens = jnp.zeros((batch_size, head.crop_count * math.prod(backbone.grid), backbone.width))
    crop_centres = jnp.zeros((batch_size, head.crop_count, 2))
    output = head(tokens, TokenLayout(crop_centres, crop_centres[:, :1], key=jax.random.key(0)))
    shape = jax.tree.leaves(output)[0].shape[:2]
    losses = network.compute_loss(output, jnp.zeros((*shape, 2)), jnp.arange(head.joint_count))
    check_loss_shape(losses, np.ones(shape, bool), network.config.loss.name)
    if head.has_own_decoding:
        head.decode_keypoints(output)


def _prepare_devices() -> Devices:
    tune_process()
    check_equal_device_counts()
    memory.get_image_budget(devices := Devices.from_all_processes())  # validates DEEPPOSE_IMAGE_GB
    return devices


def _validate_stage(
    config: StageConfig, make_network: Callable[[BuildContext], Network], devices: Devices
) -> Network:
    """Check that a stage can be built and trained on `devices`, and return its abstract network."""
    if shortfall := -config.batch_size % devices.total_count:
        raise ConfigError(
            f"batch={config.batch_size} cannot be divided among {devices.total_count} devices; "
            f"set batch={config.batch_size + shortfall}"
        )
    if config.cached_batch_count:
        memory.get_feature_budget()  # validates DEEPPOSE_FEATURE_GB
    network = nnx.eval_shape(lambda: make_network(make_abstract_context(np.float32)))
    memory.check_memory(network, devices)
    initialise_backbone(network)  # downloads any pretrained weights
    return network


def _validate_recipe(
    recipe: Recipe, dataset_count: int, networks: Sequence[Network], initial_model: Any
) -> None:
    """Check the data set weights, and that `networks` can start from `initial_model`, if any."""
    if len(recipe.dataset_weights) not in (0, dataset_count):
        raise ConfigError(
            f"weights has {len(recipe.dataset_weights)} numbers for {dataset_count} data sets; "
            "give one for each data set, or set weights=[]"
        )
    source_networks = initial_model.networks if initial_model else []
    for source, target in zip(source_networks, networks, strict=False):
        if target.config.inherit_weights and not pruning.can_prune(source, target):
            transfer.check_transfer(source, target, recipe.start_from or recipe.teacher)
