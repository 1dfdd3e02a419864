import csv
import io
from pathlib import Path

import pandas as pd
import pytest

from deeppose import Poses, Record, Skeleton
from deeppose.prediction.writers import serialise_csv, serialise_deeplabcut

FISH = Skeleton("fish", ("nose", "=tail"))


def make_record(nose_x, **extra_keys):
    pose = {"keypoints": [nose_x, -2, 0.9, 3, 4, 0.1], "present": [1, 0.2], "bbox": [0, 0, 9, 9]}
    return Record(file_name="@a,b.jpg", score=0.5, source="model-labelled", **pose, **extra_keys)


def parse_table(lines, **options):
    return pd.read_csv(io.StringIO("".join(lines)), **options)


def test_csv_escapes_formulas_and_omits_position_of_absent_joint():
    (row,) = parse_table(serialise_csv([Poses("", [make_record(1)])], FISH)).to_dict("records")
    assert (row["file_name"], row["nose_x"], row["nose_y"]) == ("./@a,b.jpg", 1, -2)
    assert pd.isna(row["'=tail_x"]) and row["'=tail_confidence"] == 0.1


@pytest.mark.parametrize("serialise_table", [serialise_csv, serialise_deeplabcut])
@pytest.mark.parametrize(
    "name",
    [
        "9\u202fAM",
        "写真\u30001",
        "a\u200db",
        "a\nb",
        "a\rb",
        "a\tb",
        '"a"',
        "'a",
        "-a",
        "\t=a",
        "\udce9",
    ],
)
def test_file_names_round_trip_and_are_never_formulas(serialise_table, name):
    name += ".png"
    text = "".join(serialise_table([Poses(name, [Record(make_record(1), file_name=name)])], FISH))
    *_, (cell, *_) = csv.reader(io.StringIO(text, newline=""))
    assert Path(cell) == Path(name)
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))


def test_deeplabcut_table_has_row_per_frame_in_single_and_multi_animal_layouts():
    records = [[make_record(1, track=0)], [], [make_record(5, track=4)]]
    frames = [Poses("", frame_records, index, 0) for index, frame_records in enumerate(records)]
    table = parse_table(serialise_deeplabcut(frames, FISH), header=[0, 1, 2], index_col=0)
    assert table.columns.names == ["scorer", "bodyparts", "coords"]
    assert table["deeppose", "nose", "x"].fillna(0).to_dict() == {0: 1, 1: 0, 2: 5}

    records[2].append(make_record(7, track=0))
    table = parse_table(serialise_deeplabcut(frames, FISH), header=[0, 1, 2, 3], index_col=0)
    assert table["deeppose", "individual0", "nose", "x"].fillna(0).tolist() == [1, 0, 7]
    assert table["deeppose", "individual4", "nose", "likelihood"].fillna(0).tolist() == [0, 0, 0.9]
