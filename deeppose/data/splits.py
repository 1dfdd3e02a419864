"""A run's training and validation splits, which share no image. docs/data.md has the rules."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from deeppose.data.dataset import MODEL_LABELLED, OBSERVER_CENTRIC, Dataset, People, SplitCandidates
from deeppose.data.split_hashing import (
    compute_split_hashes,
    hash_each_image,
    hash_image,
    hash_to_fraction,
    make_duplicate_mask,
    make_holdout_mask,
    make_same_shot_mask,
)
from deeppose.errors import ArgumentError, DataError
from deeppose.joint_names import reorder_joints
from deeppose.skeleton import Skeleton, merge_skeletons

logger = logging.getLogger(__name__)

VALIDATION_FRACTION = 0.1


class Splittable(Protocol):
    """A data set of poses or of boxes."""

    @property
    def split_candidates(self) -> SplitCandidates: ...


class SplitIndices(NamedTuple):
    """One data set's training and validation rows, as indices into its pool."""

    train: list[int]
    validation: list[int]


@dataclass(frozen=True, eq=False)
class Split:
    """The training and validation instances of several data sets, in one skeleton."""

    skeleton: Skeleton
    train: People
    validation: People
    repeats: Float[np.ndarray, "train"]  # the expected number of samples of each in an epoch
    absent: Bool[np.ndarray, "train joints"] | None = None  # joints known to be outside the image


def split_datasets(
    datasets: Sequence[Dataset],
    max_validation_images: int,
    seed: int,
    balance: float = 0,
    max_training_instances: int = 0,
) -> Split:
    """Apply `choose_split_indices`, then `build_split`."""
    indices = choose_split_indices(datasets, max_validation_images, seed, max_training_instances)
    return build_split(datasets, indices, balance)


def choose_split_indices(
    datasets: Sequence[Splittable],
    max_validation_images: int,
    seed: int,
    max_training_instances: int = 0,
) -> list[SplitIndices]:
    """Choose each data set's training and validation rows.

    Both limits apply to each data set, and `max_training_instances=0` means no limit. An image of
    any data set's test or validation split is excluded from the training rows of all of them.
    """
    sources = [dataset.split_candidates for dataset in datasets]
    test_paths = [path for source in sources for path in source.test_paths]
    # A predefined split is used as it is. A generated one also excludes frames of the same shot.
    generated_test_paths = [
        path for source in sources if source.has_generated_test_split for path in source.test_paths
    ]
    has_true_labels = not all(source.is_model_labelled for source in sources)
    predefined_paths = [path for source in sources for path in source.validation_paths]
    pool_digests = [hash_each_image(source.pool_paths) for source in sources]
    test_leak_masks = [
        make_duplicate_mask(test_paths, digests)
        | make_same_shot_mask(generated_test_paths, source.pool_paths)
        for source, digests in zip(sources, pool_digests, strict=True)
    ]
    # A model's labels are used for validation only if there are no others.
    validation_indices = [
        []
        if has_true_labels and source.is_model_labelled
        else _choose_validation_indices(source, np.flatnonzero(~mask), max_validation_images, seed)
        for source, mask in zip(sources, test_leak_masks, strict=True)
    ]
    generated_paths = [
        source.pool_paths[index]
        for source, indices in zip(sources, validation_indices, strict=True)
        if not source.validation_paths
        for index in indices
    ]
    splits = []
    for source, digests, leak_mask, indices in zip(
        sources, pool_digests, test_leak_masks, validation_indices, strict=True
    ):
        leak_mask |= make_duplicate_mask(predefined_paths + generated_paths, digests)
        leak_mask |= make_same_shot_mask(generated_paths, source.pool_paths)
        train = _choose_training_indices(source, digests, indices, leak_mask, seed)
        splits.append(SplitIndices(train[: max_training_instances or None], indices))
    if not (any(split.train for split in splits) and any(split.validation for split in splits)):
        raise DataError(
            "too few images are left for training and validation after excluding test images and "
            "their duplicates; add distinct images"
        )
    return splits


def build_split(
    datasets: Sequence[Dataset],
    indices: Sequence[SplitIndices],
    balance: float = 0,
    weights: Sequence[float] = (),
) -> Split:
    """Concatenate the rows that `indices` select, in the union of the data sets' skeletons."""
    skeleton = merge_dataset_skeletons(datasets)
    pools = [dataset.pool.convert_skeleton(dataset.skeleton, skeleton) for dataset in datasets]
    train = People.join(
        [pool.take(split.train) for pool, split in zip(pools, indices, strict=True)]
    )
    # COCO labels every joint that is in the image, so there an unlabelled joint is absent.
    exhaustive_masks = [
        reorder_joints(
            np.full(
                len(dataset.skeleton),
                dataset.train_annotations is not None and dataset.split_policy != MODEL_LABELLED,
            ),
            dataset.skeleton.joints,
            skeleton.joints,
            fill_value=0,
            axis=0,
        )
        for dataset in datasets
    ]
    return Split(
        skeleton=skeleton,
        train=train,
        validation=People.join(
            [pool.take(split.validation) for pool, split in zip(pools, indices, strict=True)]
        ),
        repeats=compute_repeats(indices, balance, weights),
        absent=~train.mask
        & np.repeat(exhaustive_masks, [len(split.train) for split in indices], axis=0),
    )


def compute_repeats(
    indices: Sequence[SplitIndices], balance: float = 0, weights: Sequence[float] = ()
) -> Float[np.ndarray, "train"]:
    """Return the expected number of samples of each training row in an epoch.

    `weights` are the data sets' relative shares of the samples. Without them, a `balance` above 0
    oversamples the smaller data sets, and at 1 all are sampled equally often.
    """
    sizes = np.array([len(split.train) for split in indices])
    repeats = np.rint((sizes.max() / sizes.clip(1)) ** balance)
    if weights:  # an epoch has as many samples as there are rows
        repeats = np.divide(weights, sum(weights)) * sizes.sum() / sizes.clip(1)
    return np.repeat(repeats, sizes)


def merge_dataset_skeletons(datasets: Sequence[Dataset]) -> Skeleton:
    return merge_skeletons([dataset.skeleton for dataset in datasets])


def validate_split_candidates(datasets: Sequence[Splittable]) -> None:
    """Raise if `datasets` is empty, repeats a data set, or has one too small to split."""
    if not (sources := [dataset.split_candidates for dataset in datasets]):
        raise ArgumentError("no data to train on; pass at least one data set as `data`")
    for source in sources:
        if len(set(source.pool_paths[: source.train_count])) < 2:
            raise DataError(f"{source.name} has under 2 labelled training images; add more")
    if len({source.train_labels for source in sources}) < len(sources):
        raise DataError("the same data set is given twice; pass each once")


def validate_compatible(datasets: Sequence[Dataset]) -> None:
    """Raise if `datasets` cannot be trained on together."""
    for first, second in itertools.combinations(datasets, 2):
        conventions = {first.convention, second.convention} - {""}
        has_same_joints = first.skeleton.joints == second.skeleton.joints
        if len(conventions) > 1 and (has_same_joints or OBSERVER_CENTRIC in conventions):
            raise DataError(
                f"{first.name} ({first.protocol}) and {second.name} ({second.protocol}) "
                "label their joints differently; train on one convention at a time"
            )
        if not has_same_joints and (first.skeleton.is_numbered or second.skeleton.is_numbered):
            raise DataError(
                f"{first.name} and {second.name} have different joints, and numbered joints cannot "
                "be matched; name the joints in a skeleton.toml beside the labels"
            )
    validate_split_candidates(datasets)


def _choose_validation_indices(
    source: SplitCandidates, indices: Int[np.ndarray, "rows"], max_image_count: int, seed: int
) -> list[int]:
    """Of `indices`, return the predefined validation rows, or else about VALIDATION_FRACTION."""
    if source.validation_paths:
        indices = indices[indices >= source.train_count]
    if not len(indices):
        return []
    paths = [source.pool_paths[index] for index in indices]
    hashes = compute_split_hashes(paths, hash_image, salt=f"validation {seed}")
    order = np.argsort(hashes, kind="stable")
    if not source.validation_paths:
        order = order[make_holdout_mask(hashes, VALIDATION_FRACTION)[order]]
    selected_paths = set(list(dict.fromkeys(paths[i] for i in order))[:max_image_count])
    return [int(indices[i]) for i in order if paths[i] in selected_paths]


def _choose_training_indices(
    source: SplitCandidates,
    pool_digests: Sequence[str],
    validation_indices: Sequence[int],
    leak_mask: Bool[np.ndarray, "pool"],
    seed: int,
) -> list[int]:
    """Return the training rows outside `leak_mask`, shuffled by a hash of each row's image."""
    paths, indices = (
        source.pool_paths,
        np.setdiff1d(np.arange(source.train_count), validation_indices),
    )
    if excluded_paths := {paths[index] for index in indices[leak_mask[indices]]}:
        logger.warning(
            f"{source.name}: {len(excluded_paths)} image(s) are left out of training, because a "
            "test or validation split has the same image or the same shot"
        )
    indices = indices[~leak_mask[indices]]
    digests = [pool_digests[index] for index in indices.tolist()]
    keys = {digest: hash_to_fraction(f"order {seed}{digest}") for digest in set(digests)}
    return indices[np.argsort([keys[digest] for digest in digests], kind="stable")].tolist()
