"""The output formats of `predict`."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, Literal, get_args

import numpy as np

from deeppose.data.record_writers import serialise_coco, serialise_pose_map, serialise_records
from deeppose.data.records import Poses, Record
from deeppose.errors import ArgumentError, format_suggestion
from deeppose.prediction.pipeline import Pipeline
from deeppose.prediction.sources import Sources
from deeppose.skeleton import Skeleton
from deeppose.utils.text import format_csv_cell

Format = Literal["records", "coco", "coco-results", "map", "deeplabcut"]
FORMATS_BY_SUFFIX = {
    ".json": ("records", "coco", "coco-results", "map"),
    ".csv": ("records", "deeplabcut"),
}
SCORER = "deeppose"  # in DeepLabCut's header


def validate_format(format: str, out: Path | None, sources: Sources, include_stages: bool) -> None:
    """Raise `ArgumentError` unless `format` can hold the results, in a file named `out`."""
    option = f'`format="{format}"`'
    if format not in get_args(Format):
        raise ArgumentError(f"{option} is unknown; {format_suggestion(format, get_args(Format))}")
    suffixes = [suffix for suffix, formats in FORMATS_BY_SUFFIX.items() if format in formats]
    if out and out.suffix.lower() not in suffixes:  # `force` does not override this
        raise ArgumentError(f"`out` must end in {' or '.join(suffixes)}, got {out}")
    if format != "records" and include_stages:
        raise ArgumentError(f"{option} cannot hold `stages`; remove one of the two")
    if format in ("coco", "coco-results", "map") and sources.videos:
        raise ArgumentError(f"{option} is for still images; for video, use records or deeplabcut")
    if format == "coco-results" and not sources.image_files:
        raise ArgumentError(f"{option} needs image ids, which arrays lack; pass image files")
    if format == "deeplabcut" and bool(sources.image_files) + len(sources.videos) > 1:
        raise ArgumentError(f"{option} holds one video; give each in its own command")


def serialise_results(
    results: Iterable[Poses], pipeline: Pipeline, suffix: str, format: Format
) -> Iterable[str]:
    """Return the output file's text in pieces. `results` may be iterated several times."""
    if suffix.lower() == ".csv":
        return (serialise_csv if format == "records" else serialise_deeplabcut)(
            results, pipeline.skeleton
        )
    records = (record for poses in results for record in poses.records)
    if format == "records":
        return serialise_records(records)
    serialise_json = serialise_coco if format == "coco" else serialise_pose_map
    return serialise_json(list(records), pipeline.skeleton, pipeline.box_provider.detections), "\n"


def serialise_csv(results: Iterable[Poses], skeleton: Skeleton) -> Iterator[str]:
    """Yield a header, then a row for each stage of each record. Absent joints have no x or y."""
    first_record = next((record for poses in results for record in poses.records), Record())
    keys = ["frame", "time", "track"] if any(poses.frame is not None for poses in results) else []
    keys += ["stage", "score"] if "stages" in first_record else ["score"]
    columns = [f"{joint}_{name}" for joint in skeleton.joints for name in ("x", "y", "confidence")]
    yield _format_row(
        ["file_name", *keys, *columns, "bbox_x", "bbox_y", "bbox_w", "bbox_h", "source"]
    )
    for poses in results:
        for stage in (stage for record in poses.records for stage in record.split_stages()):
            values = np.c_[stage.xy, stage.confidence].ravel().tolist()
            keypoints = [None if np.isnan(value) else value for value in values]
            yield _format_row(
                [
                    PurePath(stage["file_name"]),
                    *map(stage.get, keys),
                    *keypoints,
                    *stage["bbox"],
                    stage["source"],
                ]
            )


def serialise_deeplabcut(results: Iterable[Poses], skeleton: Skeleton) -> Iterator[str]:
    """Yield DeepLabCut's header rows, then a row for each image or frame.

    If any has several instances, this is the multi-animal layout. An individual is then a track
    id, or in still images the instance's index.
    """
    is_multi_animal = any(len(poses.records) > 1 for poses in results)

    def index_by_individual(poses: Poses) -> dict[int, Record]:
        return {
            record.get("track", index) if is_multi_animal else 0: record
            for index, record in enumerate(poses.records)
        }

    individuals = sorted({key for poses in results for key in index_by_individual(poses)}) or [0]
    columns = [
        (SCORER, f"individual{individual}", joint, coordinate)
        for individual in individuals
        for joint in skeleton.joints
        for coordinate in ("x", "y", "likelihood")
    ]
    levels = "scorer", "individuals", "bodyparts", "coords"
    for level, cells in zip(levels, zip(*columns, strict=True), strict=True):
        if is_multi_animal or level != "individuals":
            yield _format_row([level, *cells])
    missing_record = Record(keypoints=[None] * 3 * len(skeleton))
    for poses in results:
        records = index_by_individual(poses)
        values = (x for key in individuals for x in records.get(key, missing_record)["keypoints"])
        yield _format_row(
            [PurePath(poses.file_name) if poses.frame is None else poses.frame, *values]
        )


def _format_row(cells: Sequence[Any]) -> str:
    # The writer quotes a cell for CR or LF only if its own terminator, CRLF by default, has them.
    csv.writer(buffer := io.StringIO()).writerow(map(format_csv_cell, cells))
    return buffer.getvalue().removesuffix("\r\n") + "\n"
