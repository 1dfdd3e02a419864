"""Build a `Dataset` from label files, by assigning their images to the splits."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from deeppose.data.dataset import Dataset, SplitPolicy
from deeppose.data.images.path_resolver import find_mismatched_names
from deeppose.data.readers.discovery import LabelDiscovery
from deeppose.data.readers.parsing import Labels, pause_garbage_collection
from deeppose.data.split_hashing import (
    compute_split_hashes,
    hash_to_fraction,
    make_holdout_mask,
    normalise_stem,
)
from deeppose.errors import ArgumentError, DataError

logger = logging.getLogger(__name__)

TEST_FRACTION = 0.2


@pause_garbage_collection()
def read_label_files(source: Path, protocol: str | None) -> Dataset:
    """Read a label file, or a directory that has one, or that has one for each split."""
    discovery = LabelDiscovery(source)
    labels_by_path = discovery.read_labels()
    paths = (
        [*labels_by_path]
        if len(labels_by_path) == 1
        else _select_split_files([*labels_by_path], discovery)
    )
    _validate_image_matches(paths, discovery)
    splits = [labels_by_path[path] for path in paths]
    if len({split.skeleton.joints for split in splits}) > 1:
        raise DataError(f"the label files in {source} have different joints; use the same in all")
    policies = [SplitPolicy.HELD_OUT, SplitPolicy.TEST_ONLY, SplitPolicy.BY_RANK]
    if splits[0].is_benchmark_test_split:
        policies = [SplitPolicy.TEST_ONLY, SplitPolicy.HELD_OUT, SplitPolicy.BY_RANK]
    if len(splits) > 1 or splits[0].is_model_labelled:
        policies = [SplitPolicy.OWN_TEST if len(splits) > 1 else SplitPolicy.MODEL_LABELLED]
    policy = SplitPolicy(select_protocol(protocol, policies, source))

    omissions = tuple(dict.fromkeys(omission for split in splits for omission in split.omissions))
    for category, count in Counter(omission.category for omission in omissions).items():
        logger.warning(f"{source}: not used: {category} ({count}); 'deeppose inspect' lists them")
    train, test, *validation = splits * 2 if len(splits) == 1 else splits
    test_paths = _select_test_images(test, policy)
    train_indices = np.flatnonzero([path not in test_paths for path in train.instances.files])
    test_indices = np.flatnonzero([path in test_paths for path in test.instances.files])
    return Dataset(
        name=source.resolve().name,
        convention="",
        skeleton=train.skeleton,
        train=train.instances.take(train_indices),
        test=test.instances.take(test_indices),
        own_scores=test.scorer and test.scorer[test_indices],
        stated_sizes={path: size for split in splits for path, size in split.image_sizes.items()},
        unused_label_files=discovery.find_unused_files(paths) + train.unused_files,
        omissions=omissions,
        validation=validation[0].instances if validation else None,
        lone_file=source.absolute()
        if policy in (SplitPolicy.HELD_OUT, SplitPolicy.BY_RANK)
        else None,
        boxes_from_labels=test.boxes_from_labels,
        split_policy=policy,
        has_explicit_policy=protocol is not None,
        train_annotations=train.annotations
        and train.annotations.select_images({*train.annotations.images.values()} - test_paths),
        test_annotations=test.annotations and test.annotations.select_images(test_paths),
        validation_annotations=validation[0].annotations if validation else None,
    )


def select_protocol(
    protocol: str | None, valid_protocols: Sequence[str], source: str | Path
) -> str:
    """Return `protocol`, by default the first of `valid_protocols`. Raise if it is not listed."""
    if protocol not in (None, *valid_protocols):
        raise ArgumentError(
            f"{source} has no protocol '{protocol}'; use {' or '.join(valid_protocols)}"
        )
    return protocol or valid_protocols[0]


def _select_split_files(paths: list[Path], discovery: LabelDiscovery) -> list[Path]:
    """Return the training path, the test path and any validation path, chosen by their names."""
    train, test, validation = (
        [path for path in paths if split in discovery.find_path_splits(path)]
        for split in ("train", "test", "val")
    )
    if not test:
        test, validation = validation, []
    if len(train) != 1 or len(test) != 1 or train == test:
        names = ", ".join(str(path.relative_to(discovery.directory)) for path in paths)
        raise DataError(
            f"{discovery.directory} has several label files ({names}); pass one as `data`, or keep "
            "exactly one with 'train' in its path and one with 'test' or 'val'"
        )
    validation = [path for path in validation if path not in train + test]
    return train + test + (validation if len(validation) == 1 else [])


def _validate_image_matches(paths: list[Path], discovery: LabelDiscovery) -> None:
    """Raise if the name of a missing image was matched with another entry's image file."""
    sources = {*paths, *(path.parent for path in paths)}  # a project's splits are under its path
    resolvers = [resolver for path, resolver in discovery.resolvers.items() if path in sources]
    for name, path in find_mismatched_names(*resolvers).items():
        raise DataError(
            f"{discovery.source}: the image '{name}' is missing, and {path} belongs to another "
            "entry; add the missing image"
        )


def _select_test_images(labels: Labels, policy: SplitPolicy) -> set[Path]:
    """Return the test images. File names are hashed, not contents, since `score` needs no image."""
    labelled_paths = list(dict.fromkeys(labels.instances.files))
    listed_paths = labels.annotations.images.values() if labels.annotations else ()
    paths = list(dict.fromkeys([*labelled_paths, *listed_paths]))  # negative images come last
    if policy == SplitPolicy.HELD_OUT:
        hashes = compute_split_hashes(labelled_paths, normalise_stem)
        test_mask = make_holdout_mask(hashes, TEST_FRACTION).tolist()
        if len(paths) > len(labelled_paths):
            hashes = compute_split_hashes(paths, normalise_stem)[len(labelled_paths) :]
            test_mask += (hashes < TEST_FRACTION).tolist()
        return set(compress(paths, test_mask))
    if policy == SplitPolicy.BY_RANK:
        hashes = np.array([hash_to_fraction(normalise_stem(path)) for path in labelled_paths])
        test_hashes = np.unique(hashes)[: max(1, len({*hashes}) // 5)]
        return set(compress(labelled_paths, np.isin(hashes, test_hashes)))
    return set() if policy == SplitPolicy.MODEL_LABELLED else set(paths)
