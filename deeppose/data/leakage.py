"""Test-set leakage: which images a model was trained on, and which test split is then valid."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from deeppose.data import load_dataset
from deeppose.data.dataset import Dataset, People, SplitPolicy
from deeppose.data.split_hashing import hash_image, hash_images


class TrainingImageManifest(BaseModel, frozen=True):
    """The digests of the images used to train a model, or any model that it was derived from."""

    trained: list[str] = []
    validated: list[str] = []  # their errors calibrate confidences and train later stages
    complete: bool = False  # False if part of the training was not recorded

    @classmethod
    def from_paths(
        cls,
        train_paths: Iterable[Path],
        validation_paths: Iterable[Path],
        *ancestors: "TrainingImageManifest",
    ) -> Self:
        """Return the manifest of a run, merged with those of its initial model and teacher."""
        trained = hash_images(train_paths).union(*(manifest.trained for manifest in ancestors))
        validated = hash_images(validation_paths).union(
            *(manifest.validated for manifest in ancestors)
        )
        return cls(
            trained=sorted(trained),
            validated=sorted(validated - trained),
            complete=all(manifest.complete for manifest in ancestors),
        )

    def count_leaked_images(self, image_paths: Iterable[Path]) -> int | None:
        """Count the listed `image_paths`. Return None for 0 if the manifest is incomplete."""
        digests = {*self.trained, *self.validated}
        count = sum(hash_image(path) in digests for path in set(image_paths))
        return count if count or self.complete else None


def select_test_split(
    dataset: Dataset, manifests: Sequence[TrainingImageManifest], allow_resplit: bool = True
) -> Dataset:
    """Return `dataset` with the test split on which to score the models that have `manifests`.

    With `allow_resplit` and no explicit policy, a single label file is all test data if the models
    were trained on none of it. If the default test split may have leaked, `fifth-by-rank` is used
    unless that is known to have leaked. A split that may have leaked is never named `held-out`.
    """

    def count_leaks(instances: People) -> set[int | None]:
        """Return the models' leaked image counts other than 0, with None for unknown."""
        return {manifest.count_leaked_images(instances.files) for manifest in manifests} - {0}

    may_have_leaked = bool(count_leaks(dataset.test))
    if allow_resplit and manifests and not dataset.has_explicit_policy:
        if may_have_leaked:
            ranked_dataset = resplit_dataset(dataset, SplitPolicy.BY_RANK)
            dataset = dataset if any(count_leaks(ranked_dataset.test)) else ranked_dataset
        elif not count_leaks(dataset.train):
            return resplit_dataset(dataset, SplitPolicy.TEST_ONLY)
    is_misnamed = may_have_leaked and dataset.split_policy == SplitPolicy.HELD_OUT
    return replace(dataset, split_policy=SplitPolicy.BY_NAME) if is_misnamed else dataset


def resplit_dataset(dataset: Dataset, policy: SplitPolicy) -> Dataset:
    """Reload a single label file with `policy`. Any other data set is returned unchanged."""
    if not dataset.lone_file:
        return dataset
    reloaded = load_dataset(dataset.lone_file, policy, dataset.skeleton)
    # Reloading would undo any instances that the caller has added or removed.
    is_unmodified = len(reloaded.train) + len(reloaded.test) == len(dataset.train) + len(
        dataset.test
    )
    return replace(reloaded, name=dataset.name) if is_unmodified else dataset


def describe_leakage(leaked_count: int | None, image_count: int) -> str:
    """Return the predicate of a sentence whose subject is the model."""
    if leaked_count is None:
        return "has no record of its training images, and may have seen these"
    return f"has seen {leaked_count or 'none'} of the {image_count} test images in training"
