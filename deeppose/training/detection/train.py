"""Training a detector or a localiser."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Float

from deeppose.config import Recipe, load_recipe
from deeppose.data import DatasetSource, Protocols
from deeppose.data.checks import validate_training_data
from deeppose.data.images.files import validate_images
from deeppose.data.splits import compute_repeats, validate_split_candidates
from deeppose.detection.localiser import (
    Localiser,
    LocaliserMetadata,
    load_initial_model,
    load_localiser,
)
from deeppose.detection.losses import DETECTION_LOSSES
from deeppose.detection.network import DetectionNetwork
from deeppose.errors import ConfigError
from deeppose.models.metadata import TrainingSource
from deeppose.networks.build_context import make_abstract_context
from deeppose.networks.losses import apply_loss, feature_distillation_loss
from deeppose.runtime.devices import Devices
from deeppose.runtime.distributed import translate_collective_errors
from deeppose.training.batch import TrainingBatch, check_loss_shape
from deeppose.training.compression import distillation, pruning
from deeppose.training.detection.datasets import (
    make_detector_dataset,
    make_localiser_dataset,
    select_pool_rows,
)
from deeppose.training.detection.sampling import DetectorSampler, LocaliserSampler
from deeppose.training.detection.targets import compute_cell_targets
from deeppose.training.detection.validation import score_detector, score_localiser
from deeppose.training.input_validation import load_training_inputs, validate_box_training
from deeppose.training.loop import build_image_manifest, create_stage_trainer, fit_stage
from deeppose.training.run import LogCallback, open_run
from deeppose.training.transfer import copy_learned_weights


def train_localiser(
    recipe: Recipe | str | Path,
    data: DatasetSource | Sequence[DatasetSource],
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    protocol: Protocols = None,
    on_log: LogCallback | None = None,
) -> Localiser:
    """Train a detector or a localiser on keypoint data sets, whose skeletons may differ.

    Args:
        recipe: `"detector"`, `"localiser"`, or a `Recipe` or TOML file based on one of them.
        data: One or more data sets, as `Dataset` objects or paths. With `classes = true` in the
            recipe, each data set is a class.
        out: The run directory.
        overrides: Recipe settings by key, such as `{"steps": 1000}`.
        resume: Continue the run in `out` from its last checkpoint.
        protocol: The protocol of the data sets, or a list with one for each.
        on_log: Called as `on_log(step, metrics)` with each logged loss and validation metric.

    Returns:
        The trained `Localiser`.

    Example:
        ```python
        detector = deeppose.train_localiser("detector", "fish", "runs/fish-detector")
        ```
    """
    recipe, out = load_recipe(recipe, overrides), Path(out)
    if not recipe.predicts_boxes:
        raise ConfigError('`recipe` trains a cascade; base it on "detector" or "localiser"')
    recipe, sources = load_training_inputs(recipe, data, protocol, out, resume)
    config, has_classes = recipe.stages[0], recipe.classes
    make_dataset = make_detector_dataset if config.head.is_detector else make_localiser_dataset
    datasets = [make_dataset(source, i if has_classes else 0) for i, source in enumerate(sources)]
    validate_split_candidates(datasets)
    class_count = len(datasets) if has_classes else 1
    make_network = partial(DetectionNetwork, config, class_count)
    initial_model = load_initial_model(recipe)
    devices = validate_box_training(recipe, len(datasets), make_network, initial_model)
    teacher = load_localiser(recipe.teacher) if recipe.teacher else None
    if teacher:
        student = nnx.eval_shape(lambda: make_network(make_abstract_context(jnp.float32)))
        distillation.check_feature_widths(teacher.networks[0], student, recipe.teacher)
    for source, dataset in zip(sources, datasets, strict=True):
        validate_training_data(source, devices.process_index, devices.process_count)
        if config.head.is_detector:  # it also reads images without poses
            validate_images(dataset.pool.files)

    with (
        translate_collective_errors(devices),
        open_run(out, recipe, datasets, None, resume, devices, on_log) as run,
    ):
        train = select_pool_rows(datasets, [split.train for split in run.split_indices])
        validation = select_pool_rows(datasets, [split.validation for split in run.split_indices])
        repeats = compute_repeats(run.split_indices, recipe.balance, recipe.dataset_weights)
        recipe = recipe.resolve_epochs(repeats.sum())
        config = recipe.stages[0]
        make_network = partial(DetectionNetwork, config, class_count)
        metadata = LocaliserMetadata(
            recipe=recipe,
            trained_on=tuple(map(TrainingSource.from_dataset, sources)),
            classes=tuple(source.name for source in sources if has_classes),
            training_images=build_image_manifest(
                train.files, validation.files, recipe, initial_model, teacher
            ),
        )
        sampler_class = DetectorSampler if config.head.is_detector else LocaliserSampler
        make_sampler = partial(sampler_class, train, repeats)

        def initialise_weights(network: DetectionNetwork) -> None:
            if initial_model:
                copy_learned_weights(source := initial_model.networks[0], network)
                sample_locally = partial(make_sampler, seed=(recipe.seed, 0), devices=Devices(1))
                pruning.prune_if_possible(source, network, sample_locally)

        trainer, start_step = create_stage_trainer(
            run, recipe, 1, make_network, compute_detection_losses, initialise_weights
        )
        sampler, add_teacher_features = make_sampler(config, (recipe.seed, 1), devices), None
        if teacher and config.loss.distillation_weight:
            add_teacher_features = distillation.TeacherFeatureExtractor(
                teacher.networks[0], student.backbone.grid, devices
            )
        score = score_detector if config.head.is_detector else score_localiser
        validate = partial(score, annotations=validation, has_classes=has_classes, devices=devices)
        fit_stage(trainer, sampler, validate, run, start_step, add_teacher_features)
        run.save_model(trainer.build_network(), metadata)
    return load_localiser(out)


def compute_detection_losses(
    network: DetectionNetwork, features: jax.Array, batch: TrainingBatch, key: jax.Array | None
) -> Float[jax.Array, "batch terms"]:
    """Return the loss terms of each crop, with 0 where `batch.targets.mask` is False."""
    config = network.config
    tokens = network.extract_tokens(features, batch.crop_transforms, key)
    output = network.apply_head(tokens)
    loss_function: Any = DETECTION_LOSSES.get(config.loss.name) or partial(apply_loss, config)
    is_detector = config.head.is_detector
    targets = compute_cell_targets(batch, network.backbone.grid) if is_detector else batch.targets
    losses = loss_function(output, targets)
    check_loss_shape(losses, batch.targets.mask, config.loss.name)
    if batch.teacher_features is not None:
        distillation_losses = feature_distillation_loss(tokens, batch.teacher_features)
        losses += config.loss.distillation_weight * distillation_losses[:, None]
    return jnp.where(batch.targets.mask, losses, 0)
