"""Training a cascade: each stage in turn is fitted to the errors of the stages before it."""

import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from deeppose.cascade import Cascade
from deeppose.config import Recipe, load_recipe
from deeppose.data import DatasetSource, Protocols, leakage, splits
from deeppose.data.dataset import Dataset
from deeppose.errors import ConfigError
from deeppose.estimate import Estimate
from deeppose.evaluation import mean_pose_baseline, metrics, prediction_cache
from deeppose.evaluation.stage_predictions import StagePredictions
from deeppose.geometry import CONFIDENCE_RADIUS, compute_box_margins
from deeppose.models.loading import get_initial_model_path, load_model, load_teacher
from deeppose.models.metadata import ModelMetadata, TrainingSource
from deeppose.models.model import Model
from deeppose.networks.build_context import BuildContext
from deeppose.networks.network import PoseNetwork
from deeppose.networks.pretrained import get_variables
from deeppose.prediction.estimator import PoseEstimator
from deeppose.runtime.devices import Devices
from deeppose.runtime.distributed import translate_collective_errors
from deeppose.training import input_validation, loop, transfer
from deeppose.training.compression import distillation, pruning, token_probes
from deeppose.training.displacements import DisplacementModel
from deeppose.training.pose_sampling import PoseSampler, compute_pose_losses
from deeppose.training.run import LogCallback, Run, open_run
from deeppose.utils.files import write_atomically

logger = logging.getLogger(__name__)


def train(
    recipe: Recipe | str | Path,
    data: DatasetSource | Sequence[DatasetSource],
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    protocol: Protocols = None,
    on_log: LogCallback | None = None,
) -> Model:
    """Train a cascade on one or more data sets.

    Args:
        recipe: A built-in recipe's name, the path of a TOML file, or a `Recipe`.
        data: A data set's path or a `Dataset`, or a list of them.
        out: The run directory. It must be new or empty, unless the run is resumed.
        overrides: Recipe settings to replace, such as `{"stage2.sigma": 0.9}`.
        resume: Continue the run in `out`, or start it if there is none.
        protocol: The protocol of all data sets, or a list with one for each.
        on_log: Called as `on_log(step, metrics)` with each logged loss and validation result,
            such as `{"stage1/loss": -2.1}`.

    Returns:
        The trained model, which is also saved in `out`.

    Example:
        ```python
        model = deeppose.train("quick", ["lsp", "lspet"], "runs/mine", {"stage2.sigma": 0.9})
        ```
    """
    recipe, run_directory = load_recipe(recipe, overrides), Path(out)
    if recipe.predicts_boxes:
        raise ConfigError("this recipe trains a localiser; call train_localiser")
    recipe, datasets = input_validation.load_training_inputs(
        recipe, data, protocol, run_directory, resume
    )
    input_validation.validate_training_inputs([recipe], datasets)
    fit_cascade(recipe, datasets, run_directory, resume, on_log=on_log)
    return load_model(run_directory)


def fit_cascade(
    recipe: Recipe,
    datasets: Sequence[Dataset],
    run_directory: Path,
    resume: bool,
    parent_directory: Path | None = None,
    cache_directory: Path | None = None,
    on_log: LogCallback | None = None,
) -> None:
    """Train the stages that the run in `run_directory` lacks, from validated inputs.

    `parent_directory` is a finished run of this recipe's first stages, which are copied.
    `cache_directory` caches the finished stages' predictions for the training set.
    """
    devices, skeleton = Devices.from_all_processes(), splits.merge_dataset_skeletons(datasets)
    with (
        translate_collective_errors(devices),
        open_run(run_directory, recipe, datasets, skeleton, resume, devices, on_log) as run,
    ):
        split = splits.build_split(
            datasets, run.split_indices, recipe.balance, recipe.dataset_weights
        )
        logger.info(
            f"{len(split.train)} poses to train on and {len(split.validation)} to validate on"
        )
        if len({dataset.skeleton.joints for dataset in datasets}) > 1:
            logger.info(f"the model has the joints of all data sets: {', '.join(skeleton.joints)}")
        recipe = recipe.resolve_epochs(split.repeats.sum())
        if parent_directory:
            run.copy_finished_stages(parent_directory)
        cascade = _CascadeTrainer(run, recipe, split, cache_directory)
        training_images = loop.build_image_manifest(
            split.train.files,
            split.validation.files,
            recipe,
            cascade.initial_model,
            cascade.teacher,
        )
        while len(cascade.networks) < len(recipe.stages):
            cascade.train_next_stage()
            cascade.save_model(datasets, training_images)
        mean_pose_baseline.compare_with_mean_pose(cascade.validation, cascade.split)


class _CascadeTrainer:
    """The finished stages of a run, their predictions on the validation set, and the next step."""

    validation: StagePredictions  # set once a stage is finished

    def __init__(
        self, run: Run, recipe: Recipe, split: splits.Split, cache_directory: Path | None
    ) -> None:
        self.run, self.recipe, self.split = run, recipe, split
        self.cache_directory = cache_directory
        self.networks = load_model(run.model_path).networks if run.model_path.exists() else []
        initial_path, self.teacher = get_initial_model_path(recipe), load_teacher(recipe)
        self.initial_model = load_model(initial_path) if initial_path else None
        if self.teacher and len(self.networks) < len(recipe.stages):
            self.split = distillation.add_pseudo_labels(split, self.teacher)
        if self.networks:
            saved = prediction_cache.restore_predictions(run.validation_path, len(self.networks))
            self.validation = self._predict_validation(self.networks, saved)
            if saved is None or saved.poses.shape[1] < len(self.networks):
                run.save_validation(self.validation)

    def train_next_stage(self) -> None:
        """Train the first unfinished stage, and add it to `networks` and `validation`."""
        run, split, finished_networks = self.run, self.split, self.networks
        stage_number, is_refinement = len(finished_networks) + 1, bool(finished_networks)
        config = self.recipe.stages[stage_number - 1]

        def make_network(context: BuildContext) -> PoseNetwork:
            learns_scales = run.get_learns_scales(stage_number)
            network = PoseNetwork(config, split.skeleton, is_refinement, context, learns_scales)
            network.build_loss(context)
            return network

        trainer, start_step = loop.create_stage_trainer(
            run,
            self.recipe,
            stage_number,
            make_network,
            compute_pose_losses,
            self._inherit_weights,
        )
        sampler = PoseSampler(split, config, (self.recipe.seed, stage_number), devices=run.devices)
        teacher, previous_validation = None, self.validation if is_refinement else None
        if is_refinement:
            sampler.previous = self._compute_previous_estimates(sampler)
        elif self.teacher and config.loss.distillation_weight:
            teacher = distillation.TeacherFeatureExtractor(
                self.teacher.networks[0], trainer.build_network().backbone.grid, run.devices
            )
        if isinstance(sampler.previous, DisplacementModel) and not start_step:
            run.append_log(
                stage_number, 0, normal=sampler.previous.map(np.ndarray.tolist).get_fields()
            )

        def validate_network(network: PoseNetwork) -> dict[str, float]:
            """Make `network` the last stage so far, and return its validation metrics."""
            self._detach_loss(network, stage_number)
            token_probes.fit_token_probes(network, split.train, run.devices)
            self.networks = [*finished_networks, network]
            self.validation = self._predict_validation(self.networks, previous_validation)
            values = metrics.compute_instance_metrics(
                self.validation.poses[:, -1], split.validation, split.skeleton
            )
            headline_metrics = metrics.select_headline_metrics(values)
            return {name: float(np.nanmean(value)) for name, value in headline_metrics.items()}

        loop.fit_stage(trainer, sampler, validate_network, run, start_step, teacher)

    def save_model(
        self, datasets: Sequence[Dataset], training_images: leakage.TrainingImageManifest
    ) -> None:
        """Write the finished stages and their validation predictions to the run directory."""
        split, stage_count = self.split, len(self.networks)
        boxes, truth = self.validation.instances.boxes, split.validation
        margins = compute_box_margins(boxes, truth.poses, truth.mask)
        metadata = ModelMetadata(
            recipe=self.recipe,
            skeleton=split.skeleton,
            trained_on=tuple(TrainingSource.from_dataset(dataset) for dataset in datasets),
            stage_count=stage_count,
            validation_pdj=tuple(self._compute_joint_pdj(index) for index in range(stage_count)),
            learned_scales=tuple(network.learns_scales for network in self.networks),
            box_margins=np.median(margins, axis=0).tolist(),
            trained_on_full_images=bool(np.isnan(split.train.boxes).all()),
            trained_on_tight_boxes=bool(np.isfinite(split.train.areas).any()),
            training_images=training_images,
        )
        self.run.save_validation(self.validation)
        self.run.save_model(
            Cascade(split.skeleton, self.networks, self.recipe.flip_average), metadata
        )

    def _detach_loss(self, network: PoseNetwork, stage_number: int) -> None:
        """Move any learned parameters of the loss from `network` to a file of their own.

        The model file then loads without the code of the loss.
        """
        if network.loss is not None and self.run.is_writer:
            variables = get_variables(network.loss, transfer.LEARNED_VARIABLES)
            arrays = {path: np.array(value[...], order="C") for path, value in variables.items()}
            path = self.run.directory / f"stage{stage_number}-loss.safetensors"
            write_atomically(path, safetensors.numpy.save(arrays))
        network.loss = None

    def _inherit_weights(self, network: PoseNetwork) -> None:
        """Initialise `network` from the same stage of the initial model, or the previous stage."""
        model, config, joints = self.initial_model, network.config, self.split.skeleton.joints
        if model and config.inherit_weights and len(self.networks) < model.stage_count:
            source = model.networks[len(self.networks)]
            transfer.copy_learned_weights(source, network, model.skeleton.joints, joints)
            make_sampler = functools.partial(PoseSampler, self.split, seed=(self.recipe.seed, 0))
            pruning.prune_if_possible(source, network, make_sampler)
        elif config.refinement.warm_start and self.networks:
            transfer.copy_learned_weights(self.networks[-1], network, joints, joints)

    def _compute_previous_estimates(self, sampler: PoseSampler) -> DisplacementModel | Estimate:
        """Return what the next stage refines: predicted poses, or a model of their errors."""
        config, train, skeleton = sampler.config.displacement, self.split.train, self.split.skeleton
        estimator = PoseEstimator.from_networks(skeleton, self.networks, devices=self.run.devices)
        predict = functools.partial(
            prediction_cache.predict_stages, estimator, cache_directory=self.cache_directory
        )
        if config.uses_predictions:
            # Predict only the sampled rows. The others get placeholders that nothing reads.
            rows = np.flatnonzero(sampler.count_samples_per_row())
            indices = np.searchsorted(rows, np.arange(len(train))).clip(max=len(rows) - 1)
            return prediction_cache.get_estimate(predict(train.take(rows)))[indices, -1]
        predictions = self.validation if config.fits_on_validation else predict(train)
        poses, truth = predictions.poses[:, -1], predictions.instances
        return DisplacementModel.fit(poses, truth, truth.boxes, skeleton, config.outlier_threshold)

    def _predict_validation(
        self, networks: Sequence[PoseNetwork], previous: StagePredictions | None
    ) -> StagePredictions:
        estimator = PoseEstimator.from_networks(
            self.split.skeleton, networks, self.recipe.flip_average, self.run.devices
        )
        return prediction_cache.predict_stages(estimator, self.split.validation, previous)

    def _compute_joint_pdj(self, stage_index: int) -> tuple[float, ...]:
        """Return one stage's validation PDJ for each joint, or 0 if the joint is never labelled."""
        errors = metrics.compute_normalised_errors(
            self.validation.poses[:, stage_index], self.split.validation, self.split.skeleton
        )
        pdj = metrics.compute_pdj(errors, CONFIDENCE_RADIUS)
        return tuple(np.nansum(pdj, axis=0) / np.maximum(np.isfinite(pdj).sum(axis=0), 1))
