"""Migration of runs of formats 1 and 2 to the current format.

Migration happens in memory whenever a run is opened, and converts no file, so an interruption
cannot lose anything. A resumed run keeps its run.json, and gains checkpoints and a model file of
the current format; each checkpoint's format is recognised from its own keys.

- Format 1 stored neither its split nor its skeleton, fingerprinted its data differently, and
  numbered the arrays of a checkpoint.
- Formats 1 and 2 have other weight keys and other names for the fields of `TrainState`.
- Runs from before `shipped:` names had versions name none, whatever their format.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from deeppose.config import Recipe
from deeppose.data.dataset import Dataset, SplitPolicy
from deeppose.data.leakage import resplit_dataset
from deeppose.data.splits import SplitIndices, Splittable
from deeppose.errors import DeepPoseError
from deeppose.models.loading import list_versions
from deeppose.models.metadata import ModelMetadata
from deeppose.models.migrations import model_files, weight_keys
from deeppose.models.serialisation import MODEL_FILE
from deeppose.skeleton import Skeleton
from deeppose.utils.hashing import hash_stream

# The prefixes of format 2's checkpoint keys, and the fields of `TrainState` that they now name.
STATE_PREFIXES = {
    "params.": "weights.params.",
    "statistics.": "weights.batch_stats.",
    "optimiser.": "optimiser_state.",
    "average.0.": "ema_weights.params.",
    "average.1.": "ema_weights.batch_stats.",
}
WEIGHT_KEY = re.compile(r"\.(backbone|head)\..*")  # the part of a checkpoint key within a network


class TrainingDataset(Splittable, Protocol):
    """What a run of any format reads of a data set, whether it is labelled with poses or boxes.

    `pool` and `train` have `files`, `serialise_labels()` and `compute_fingerprint()`.
    """

    @property
    def name(self) -> str: ...
    @property
    def protocol(self) -> str: ...
    @property
    def pool(self) -> Any: ...
    @property
    def train(self) -> Any: ...


def migrate_datasets(
    content: Mapping[str, Any], run_directory: Path, datasets: Sequence[Dataset]
) -> list[Dataset]:
    """Return `datasets` as the run read them, given the `content` of its run.json, if any."""
    return [
        reload_format1_dataset(dataset, run_directory) if content.get("format") == 1 else dataset
        for dataset in datasets
    ]


def migrate_run_recipe(recipe: Recipe) -> Recipe:
    """Return the content of a run's recipe.toml, in which a `shipped:` name defaults to `@1`."""
    recipe = model_files.migrate_recipe(recipe)
    versions = {key: list_versions(getattr(recipe, key)) for key in ("start_from", "teacher")}
    return recipe.replace(**{key: names[0] for key, names in versions.items() if names})


def migrate_run_metadata(
    content: Mapping[str, Any],
    run_directory: Path,
    recipe: Recipe,
    datasets: Sequence[TrainingDataset],
) -> dict[str, Any]:
    """Return the `content` of a run.json of any format as fields of `training.run.RunMetadata`."""
    metadata = dict(content)
    if content.get("plugins") is None:  # such a run chose its heads' layout by the loss's name
        metadata["learned_scales"] = [
            model_files.infer_legacy_learns_scales(stage) for stage in recipe.stages
        ]
    if content["format"] == 1:
        # A fingerprint that matches no data set is kept, and so fails the caller's comparison.
        fingerprints = {
            _compute_format1_fingerprint(dataset): dataset.pool.compute_fingerprint()
            for dataset in datasets
        }
        metadata["data"] = [
            entry | {"fingerprint": fingerprints.get(entry["fingerprint"], entry["fingerprint"])}
            for entry in content["data"]
        ]
        metadata["skeleton"] = _read_format1_skeleton(run_directory)
        metadata["split_indices"] = choose_format1_split(
            datasets, recipe.max_validation_images, recipe.seed, recipe.max_training_instances
        )
    return metadata


def migrate_checkpoint(
    arrays: Mapping[str, np.ndarray], expected_keys: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return the `arrays` of a checkpoint of any format under their current keys.

    `expected_keys` are the keys of the `TrainState` being restored, in its own order.
    """
    if not all(key.isdecimal() for key in arrays):
        return {_migrate_checkpoint_key(key): array for key, array in arrays.items()}
    # Format 1 numbered the arrays: by collection (parameters, first moments and so on) as today,
    # and within each collection in the order of the old attribute names.
    collections = itertools.groupby(expected_keys, lambda key: WEIGHT_KEY.sub("", key))
    ordered_keys = [
        key for _, keys in collections for key in weight_keys.sort_in_legacy_order(keys)
    ]
    keys_by_number = {f"{index:05d}": key for index, key in enumerate(ordered_keys)}
    return {keys_by_number.get(number, number): array for number, array in arrays.items()}


def reload_format1_dataset(dataset: Dataset, run_directory: Path) -> Dataset:
    """Return `dataset` with format 1's test split, and the joint pairs that the run inferred."""
    skeleton, run_skeleton = dataset.skeleton, _read_format1_skeleton(run_directory)
    inferred = Skeleton.from_joint_names(skeleton.name, skeleton.joints)
    has_inferred_pairs = (
        skeleton.flip_indices == inferred.flip_indices
        and skeleton.torso_diagonals == inferred.torso_diagonals
    )
    if run_skeleton and has_inferred_pairs and run_skeleton.joints == skeleton.joints:
        skeleton = run_skeleton
    reloaded = resplit_dataset(dataset, SplitPolicy.BY_RANK)
    return replace(reloaded, split_policy=dataset.split_policy, skeleton=skeleton, validation=None)


def choose_format1_split(
    datasets: Sequence[Splittable],
    max_validation_images: int,
    seed: int,
    max_training_instances: int = 0,
) -> list[SplitIndices]:
    """Hold out a tenth of each data set's images by shuffling their paths, as format 1 did."""
    all_candidates = [dataset.split_candidates for dataset in datasets]
    has_ground_truth = not all(candidates.is_model_labelled for candidates in all_candidates)
    split_indices = []
    for candidates in all_candidates:
        paths, image_indices = np.unique([*map(str, candidates.pool_paths)], return_inverse=True)
        rank = np.random.default_rng(seed).permutation(len(paths))[image_indices]
        order = np.argsort(rank, kind="stable")
        validation_mask = rank[order] < min(max_validation_images, max(1, len(paths) // 10))
        validation_mask &= not (has_ground_truth and candidates.is_model_labelled)
        train_indices = order[~validation_mask][: max_training_instances or None]
        split_indices.append(SplitIndices(train_indices.tolist(), order[validation_mask].tolist()))
    return split_indices


def _migrate_checkpoint_key(key: str) -> str:
    """Return the current form of a key of format 2. A current key is returned unchanged."""
    for old_prefix, prefix in STATE_PREFIXES.items():
        if key.startswith(old_prefix):
            return prefix + weight_keys.migrate_weight_key(key.removeprefix(old_prefix))
    return key


def _compute_format1_fingerprint(dataset: TrainingDataset) -> str:
    images = (path.read_bytes() for path in dict.fromkeys(dataset.train.files))
    return hash_stream(itertools.chain([dataset.train.serialise_labels()], images))


def _read_format1_skeleton(run_directory: Path) -> Skeleton | None:
    """Return the skeleton in the run's model file, or None if it has no finished pose stage."""
    try:
        return ModelMetadata.from_file(run_directory / MODEL_FILE).skeleton
    except DeepPoseError:
        return None
