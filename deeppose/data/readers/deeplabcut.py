"""DeepLabCut's tables: one in each directory of `labeled-data`, with `config.yaml` beside that.

Lightning Pose keeps tables of the same form, with any names, at the top level of its project.
"""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from deeppose.data.images.path_resolver import ImagePathResolver
from deeppose.data.readers.instances import XY, InstanceAnnotation, build_labels
from deeppose.data.readers.parsing import (
    BACKGROUND_POINTS,
    LabelsByPath,
    Omission,
    find_split_names,
    locate_errors,
)
from deeppose.errors import DataError
from deeppose.joint_names import JointPair
from deeppose.utils.directories import walk_file_names
from deeppose.utils.text import read_text, read_yaml

CONFIG_FILE, FRAME_DIRECTORY, TABLE_PREFIX = "config.yaml", "labeled-data", "CollectedData"
BACKGROUND_INDIVIDUAL = "single"  # holds the unique body parts, which belong to no animal
_HEADER = re.compile(r'^"?scorer"? *([,;\t])', re.MULTILINE | re.IGNORECASE)


# By individual and body part: the column index of "x", "y", and any "likelihood" or "visible".
_Columns = dict[tuple[str, str], dict[str, int]]


def read_project(directory: Path, resolver: ImagePathResolver) -> LabelsByPath:
    """Return the labels under the key `directory`, or `directory / split` if tables name splits."""
    frame_directory, config_path = directory / FRAME_DIRECTORY, directory / CONFIG_FILE
    names = (
        walk_file_names(frame_directory)
        if frame_directory.is_dir()
        else walk_file_names(directory, 2)
    )
    tables_by_video = defaultdict(list)
    for name in names:
        if name.lower().endswith((".csv", ".h5")) and (path := Path(name)).name.startswith(
            TABLE_PREFIX
        ):
            tables_by_video[path.parent].append(path)
    top_tables = list(filter(_is_label_table, map(Path, walk_file_names(directory, 1, ".csv"))))
    if not tables_by_video and not top_tables:
        return {}
    config = read_yaml(config_path) if config_path.is_file() else {}
    is_lightning_pose = directory / f"{TABLE_PREFIX}.csv" in top_tables and "scorer" not in config
    if top_tables and (is_lightning_pose or not tables_by_video):
        splits = _split_top_tables(directory, top_tables)
    else:
        splits = {
            directory: [
                _select_table(paths, config.get("scorer")) for paths in tables_by_video.values()
            ]
        }
    with locate_errors(config_path, "'skeleton'"):
        edges = [(str(start), str(end)) for start, end in config.get("skeleton") or ()]
    used_tables = {table for tables in splits.values() for table in tables}
    tables = dict.fromkeys(
        path for paths in (top_tables, *tables_by_video.values()) for path in paths
    )
    unused_files = tuple(path for path in tables if path.with_suffix(".csv") not in used_tables)
    labels_by_path = read_tables(splits, resolver, edges, str(config.get("Task") or ""))
    return {
        path: replace(labels, unused_files=unused_files) for path, labels in labels_by_path.items()
    }


def read_tables(
    tables_by_split: Mapping[Path, Sequence[Path]],
    resolver: ImagePathResolver,
    edges: Sequence[JointPair] = (),
    category: str = "",
) -> LabelsByPath:
    """Return the labels of each split's tables, all with the same joints."""
    instances = defaultdict[Path, list[InstanceAnnotation]](list)
    joints, omissions, is_model_labelled = dict[str, None](), [], False
    for split, tables in tables_by_split.items():
        table_by_image: dict[str, Path] = {}
        for table in tables:
            columns, rows, image_names = _parse_table(table)
            is_model_labelled |= any("likelihood" in indices for indices in columns.values())
            for individual, body_part in columns:
                if individual == BACKGROUND_INDIVIDUAL:
                    omissions.append(Omission(BACKGROUND_POINTS, f"{table}: {body_part}"))
                else:
                    joints[body_part] = None
            for (line_number, cells), name in zip(rows.items(), image_names, strict=True):
                if (other := table_by_image.setdefault(name, table)) != table:
                    raise DataError(f"{other} and {table} both label {name}; pass one as `data`")
                with locate_errors(table, f"line {line_number}"):
                    instances[split] += [
                        InstanceAnnotation(name, points, category=category)
                        for points in _parse_row(columns, cells)
                    ]
    return {
        split: replace(
            build_labels(split, instances[split], resolver, [*joints], edges, omissions=omissions),
            is_model_labelled=is_model_labelled,
        )
        for split in tables_by_split
    }


def _is_label_table(path: Path) -> bool:
    """Return False for other CSV files, and for predictions, which have `likelihood` columns."""
    if path.name.startswith(TABLE_PREFIX):
        return True
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = file.read(2**16)
    return bool(_HEADER.search(header)) and "bodyparts" in header and "likelihood" not in header


def _split_top_tables(directory: Path, tables: list[Path]) -> dict[Path, list[Path]]:
    """Lightning Pose tests on `NAME_new.csv`. Without `CollectedData.csv`, each table is a view."""
    splits = defaultdict(list)
    for table in tables:
        names = (
            ["test"] if table.stem.endswith("_new") else find_split_names(table.stem) or ["train"]
        )
        splits[directory / names[0]].append(table)
    if (main_table := directory / f"{TABLE_PREFIX}.csv") in tables:
        splits[directory / "train"] = [main_table]
    return splits if len(splits) > 1 else {directory: next(iter(splits.values()))}


def _select_table(paths: list[Path], scorer: object) -> Path:
    """Of one video's CSV and HDF5 tables, return the CSV file of `scorer`, or the only one."""
    candidates = [path for path in paths if path.stem == f"{TABLE_PREFIX}_{scorer}"] or paths
    if not (tables := [path for path in candidates if path.suffix.lower() == ".csv"]):
        raise DataError(f"{candidates[0]} has no CSV file beside it; save its labels in DeepLabCut")
    if len(tables) > 1:
        raise DataError(f"{paths[0].parent} has several scorers' labels; name one in {CONFIG_FILE}")
    return tables[0]


def _parse_table(table: Path) -> tuple[_Columns, dict[int, list[str]], Iterator[str]]:
    """Return the columns, the rows below the header by line number, and each row's image name."""
    text = read_text(table)
    if not (match := _HEADER.search(text)):
        raise DataError(f"{table} has no row that starts with 'scorer'; pass DeepLabCut's CSV file")
    offset, delimiter = match.start(), match[1]
    with locate_errors(table, "the header"):
        reader = csv.reader(text[offset:].splitlines(), delimiter=delimiter)
        rows = {
            line_number: cells
            for line_number, row in enumerate(reader, 1 + text.count("\n", 0, offset))
            if any(cells := [cell.strip() for cell in row])
        }
        header: dict[str, list[str]] = {}
        while rows and "coords" not in header:
            cells = rows.pop(next(iter(rows)))
            header[cells[0].lower()] = cells
        quantities, body_parts = header["coords"], header["bodyparts"]
        individuals = header.get("individuals", [""] * len(quantities))
        indices = [
            index
            for index, name in enumerate(quantities)
            if name.lower() in ("x", "y", "likelihood", "visible")
        ]
        columns: _Columns = defaultdict(dict)
        for index in indices:
            columns[individuals[index], body_parts[index]][quantities[index].lower()] = index
        if not indices or sum(map(len, columns.values())) < len(indices):
            raise ValueError("its columns are missing or repeated")
    for line_number, cells in rows.items():
        if any(cells[len(quantities) :]):
            raise DataError(
                f"{table}: line {line_number} has more cells than the header; correct it"
            )
    path_cells = [cells[: indices[0]] for cells in rows.values()]
    if delimiter != ",":  # a spreadsheet with another delimiter may write decimal commas
        rows = {key: [cell.replace(",", ".") for cell in cells] for key, cells in rows.items()}
    return columns, rows, _resolve_image_names(table, path_cells)


def _resolve_image_names(table: Path, path_cells: list[list[str]]) -> Iterator[str]:
    """Yield each row's image: relative to the project root, or else beside `table` if it moved.

    A row has its path in one cell or in three.
    """
    names = ["/".join(filter(None, cells)).replace("\\", "/") for cells in path_cells]
    directory = table.absolute().parent
    root = directory.parent.parent if directory.parent.name == FRAME_DIRECTORY else directory
    is_one_video = len({name.rpartition("/")[0] for name in names}) == 1
    for name in names:
        candidates = [root / name]
        if table.name.startswith(TABLE_PREFIX) and (is_one_video or root != directory):
            candidates.append(directory / name.rpartition("/")[2])
        yield next((str(path) for path in candidates if path.is_file()), name)


def _parse_row(columns: _Columns, cells: list[str]) -> list[dict[str, XY]]:
    """Return the labelled points by name, for each individual that has any."""
    points = defaultdict[str, dict[str, XY]](dict)
    for (individual, body_part), indices in columns.items():
        values = {
            name: float(cells[index] or "nan")
            for name, index in indices.items()
            if index < len(cells)
        }
        if "x" in values and individual != BACKGROUND_INDIVIDUAL:
            is_visible = values.get("likelihood", 1) > 0 and values.get("visible", 1) != 0
            if math.isfinite(values["x"] + values["y"]) and is_visible:
                points[individual][body_part] = values["x"], values["y"]
    return list(points.values())
