"""Applying an estimator to labelled instances, with a disk cache of each stage's predictions."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from deeppose.data.dataset import People
from deeppose.errors import DataError
from deeppose.estimate import Estimate
from deeppose.evaluation.stage_predictions import StagePredictions
from deeppose.models.serialisation import compute_weights_digest
from deeppose.networks.plugins import compute_plugin_digest
from deeppose.prediction.estimator import PoseEstimator
from deeppose.utils.code_digest import hash_module_code
from deeppose.utils.hashing import make_cache_key

logger = logging.getLogger(__name__)


def predict_stages(
    estimator: PoseEstimator,
    instances: People,
    previous: StagePredictions | None = None,
    cache_directory: Path | None = None,
) -> StagePredictions:
    """Return every stage's predictions for `instances`, whose boxes in the result are in pixels.

    The stages in `previous` are not applied again. Nor is one that is in `cache_directory`, which
    all cascades that begin with the same weights can share.
    """
    paths: Mapping[int, Path | None] = {estimator.stage_count: None}  # all stages in one pass
    if cache_directory:
        paths = dict(enumerate(_make_cache_paths(estimator, instances, cache_directory), 1))
    for stage_count, path in paths.items():
        previous = (path and restore_predictions(path, stage_count)) or previous
        if not previous or previous.poses.shape[1] < stage_count:
            output = estimator.estimate_poses(
                instances.files,
                instances.boxes,
                get_estimate(previous) if previous else None,
                stage_count,
            )
            boxes = previous.instances.boxes if previous else output.boxes
            previous = StagePredictions.from_estimate(
                replace(instances, boxes=boxes), output.estimate
            )
            if path:
                previous.save(path)
    assert previous
    # Saved predictions may be from instances with other labels.
    return replace(previous, instances=replace(instances, boxes=previous.instances.boxes))


def restore_predictions(path: Path, stage_count: int) -> StagePredictions | None:
    """Load the first `stage_count` stages, or return None if `path` is missing or corrupt."""
    if not path.exists():
        return None
    try:
        saved = StagePredictions.load(path)
    except DataError:
        logger.warning("%s is damaged; its poses will be estimated again", path)
        return None
    return StagePredictions.from_estimate(saved.instances, get_estimate(saved)[:, :stage_count])


def get_estimate(predictions: StagePredictions) -> Estimate:
    """Return the arrays of `predictions`, with leading axes (instances, stages)."""
    return Estimate(predictions.poses, predictions.confidence, predictions.present)


def _make_cache_paths(
    estimator: PoseEstimator, instances: People, directory: Path
) -> Iterator[Path]:
    """Yield a path for each stage, named by all that determines it and the stages before it."""
    cascade = estimator.get_cascade()
    key = make_cache_key(
        hash_module_code(__name__),
        instances.compute_fingerprint(include_labels=False),
        cascade.skeleton,
        cascade.flip_average,
    )
    for stage_index, network in enumerate(cascade.stages):
        key = make_cache_key(
            key,
            compute_weights_digest(network),
            compute_plugin_digest(network.config),
            network.config.to_settings(exclude_defaults=True),
            str(network.dtype),
            estimator.early_exit_confidence if stage_index else None,
            # A model fills in missing confidences from these.
            estimator.model and estimator.model.validation_pdj[stage_index].tolist(),
        )
        yield directory / f"{key}.npz"
