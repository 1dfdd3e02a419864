"""Data sets, images and prediction files. Nothing in this package imports JAX."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from deeppose.data.dataset import MAX_COORDINATE, OBSERVER_CENTRIC, Dataset
from deeppose.data.readers import buffy, flic, lsp
from deeppose.data.readers.discovery import LABEL_SUFFIXES
from deeppose.data.readers.label_files import read_label_files, select_protocol
from deeppose.data.readers.skeleton_file import SKELETON_FILE, load_skeleton, reorder_skeleton
from deeppose.errors import ArgumentError, DataError
from deeppose.skeleton import Skeleton

DatasetSource = str | Path | Dataset
Protocols = str | Sequence[str | None] | None  # one for all data sets, or one for each

# Each benchmark's label convention, the file that identifies its directory, and its reader. The
# first convention whose file exists is the default.
_BENCHMARK_FORMATS = [
    *((convention, name, lsp.read_lsp) for convention, name in lsp.LABEL_FILES.items()),
    *((convention, flic.LABEL_FILE, flic.read_flic) for convention in flic.SWAPPED_BODY_PARTS),
    (OBSERVER_CENTRIC, lsp.PARSE_LABEL_FILE, lsp.read_image_parse),
    (OBSERVER_CENTRIC, buffy.LABEL_FILE, buffy.read_buffy),
]


def load_dataset(
    source: str | Path, protocol: str | None = None, skeleton: Skeleton | str | Path | None = None
) -> Dataset:
    """Read a data set's labels, in any of [the supported formats](data.md).

    Args:
        source: A directory, a label file, or `"tfds:NAME"`. The format is detected from the files.
        protocol: A benchmark's label convention, such as `"observer-centric"`, or how your own
            labels are [split](data.md#splits), such as `"test-only"`. By default, the format's own.
        skeleton: A `Skeleton` or a skeleton file that replaces the format's own; its joints are
            matched with the labels' by name. By default, any `skeleton.toml` beside the labels.

    Returns:
        A `Dataset` with a training and a test split.

    Example:
        ```python
        dataset = deeppose.load_dataset("labels.json", protocol="test-only")
        print(len(dataset.test), dataset.skeleton.joints)
        ```
    """
    if str(source).startswith("tfds:"):
        from deeppose.data.readers.tfds import read_tfds

        dataset = read_tfds(str(source).removeprefix("tfds:"), protocol)
    else:
        with np.errstate(all="ignore"):  # `_validate_coordinates` rejects values that overflow
            dataset = _read_dataset(source := Path(source), protocol)
        _validate_coordinates(dataset, source)
        skeleton_path = (source if source.is_dir() else source.parent) / SKELETON_FILE
        skeleton = skeleton or (skeleton_path if skeleton_path.exists() else None)
    if isinstance(skeleton, str | Path):
        skeleton = load_skeleton(skeleton)
    if skeleton:
        return replace(dataset, skeleton=reorder_skeleton(dataset.skeleton, skeleton, source))
    return dataset


def resolve_dataset(data: DatasetSource, protocol: str | None = None) -> Dataset:
    """Load `data` if it is a path. A `Dataset` is returned as it is, if it has this `protocol`."""
    if not isinstance(data, Dataset):
        return load_dataset(data, protocol)
    if protocol not in (None, data.protocol):
        raise ArgumentError(
            f'{data.name} was loaded as {data.protocol}; load it with `protocol="{protocol}"`'
        )
    return data


def resolve_datasets(
    data: DatasetSource | Sequence[DatasetSource], protocol: Protocols = None
) -> list[Dataset]:
    sources = [data] if isinstance(data, DatasetSource) else data
    return list(map(resolve_dataset, sources, broadcast_option(protocol, len(sources), "protocol")))


def broadcast_option(
    values: str | Sequence[str | None] | None, dataset_count: int, parameter_name: str
) -> list[Any]:
    """Return one value for each data set. A single value is repeated; "default" becomes None."""
    options = [values] if isinstance(values, str) or not values else list(values)
    if len(options) not in (1, dataset_count):
        raise ArgumentError(
            f"`{parameter_name}` is given {len(options)} times for {dataset_count} data sets; give "
            "it once for all, or once for each in their order, with 'default' for the default"
        )
    repeat_count = dataset_count // len(options)
    return [None if option == "default" else option or None for option in options] * repeat_count


def _read_dataset(source: Path, protocol: str | None) -> Dataset:
    if not source.is_dir() and not (source.is_file() and source.suffix.lower() in LABEL_SUFFIXES):
        raise DataError(f"{source} is not a directory; pass an extracted data set or a label file")
    readers = {
        convention: read
        for convention, name, read in _BENCHMARK_FORMATS
        if (source / name).is_file()
    }
    if not readers:
        return read_label_files(source, protocol)
    convention = select_protocol(protocol or None, list(readers), source)
    return readers[convention](source, convention)


def _validate_coordinates(dataset: Dataset, source: Path) -> None:
    for instances in (split.select_labelled() for split in dataset.splits):
        values = np.hstack(
            [instances.poses.reshape(-1, 2 * len(dataset.skeleton)), instances.boxes]
        )
        if (invalid_mask := (np.abs(values) > MAX_COORDINATE).any(axis=1)).any():
            raise DataError(
                f"{source}: a joint or box of {instances.files[invalid_mask.argmax()].name} has a "
                f"coordinate over {MAX_COORDINATE:,} pixels; correct it, or mark it as unlabelled"
            )
