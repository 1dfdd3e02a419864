"""How `evaluate` and `report` treat unreadable images and boxes computed from the labels."""

import json
from dataclasses import replace

import numpy as np
import pytest

import deeppose
from deeppose.reports.score_tables import format_score_tables


def replace_test_files(dataset, files):
    test = replace(dataset.test, files=(*files, *dataset.test.files[len(files) :]))
    return replace(dataset, test=test)


def test_unreadable_images_are_reported_and_scored_as_misses(
    run_directory, synthetic_directory, tmp_path, monkeypatch
):
    dataset = deeppose.load_dataset(synthetic_directory)
    (corrupt_path := tmp_path / "corrupt.jpg").write_bytes(b"not an image")
    damaged_dataset = replace_test_files(dataset, [corrupt_path, tmp_path / "missing.jpg"])
    scores = deeppose.evaluate(run_directory, damaged_dataset)[-1]
    assert scores["people"] == len(dataset.test)
    assert scores["pixels"]["unpredicted"] == dataset.test.mask[:2].sum()
    assert "corrupt.jpg" in scores["unreadable"][0] and "missing.jpg" in scores["unreadable"][1]
    assert "2 unreadable" in format_score_tables({"stage": scores})

    monkeypatch.setattr("deeppose.reports.report.make_report_figures", lambda *_: {})
    results = deeppose.report(run_directory, damaged_dataset, tmp_path / "report")
    (entry,) = results["entries"].values()
    pdj = entry["test"]["stages"][-1]["pdj@0.2"]["mean"][0]
    assert pdj == pytest.approx(scores["pdj"]["0.2"]["mean"], abs=0.01)
    assert "2 unreadable" in (tmp_path / "report/tables.md").read_text()

    with pytest.raises(deeppose.MediaError, match=r"corrupt\.jpg"):
        all_corrupt = replace_test_files(dataset, [corrupt_path] * len(dataset.test))
        deeppose.evaluate(run_directory, all_corrupt)


def test_limit_equals_a_data_set_of_the_first_images(run_directory, synthetic_directory, tmp_path):
    instances = deeppose.load_dataset(synthetic_directory).test.take(range(5))
    poses = np.insert(instances.poses, [6, 6], 1, axis=1)[:, [*range(8), 14, 15, *range(8, 14)]]
    records = [
        {"image": str(path), "joints": pose.tolist(), "center": [50, 60], "scale": 0.6}
        for path, pose in zip(instances.files, poses, strict=True)
    ]
    for name, content in {"all.json": records, "first.json": records[:3]}.items():
        (tmp_path / name).write_text(json.dumps(content))
    actual, *_ = deeppose.evaluate(run_directory, tmp_path / "all.json", "test-only", limit=3)
    expected, *_ = deeppose.evaluate(run_directory, tmp_path / "first.json", "test-only")
    assert actual == expected | {"dataset": "all.json", "total_images": 5}
    assert actual["people"] == 3 and actual["pckh"]["mean"] > 0


def test_boxes_from_labels_require_explicit_option(run_directory, synthetic_directory):
    dataset = replace(deeppose.load_dataset(synthetic_directory), boxes_from_labels=True)
    with pytest.raises(deeppose.DataError, match='box="labels"'):
        deeppose.evaluate(run_directory, dataset)
    scores = deeppose.evaluate(run_directory, dataset, box="labels")[0]
    assert "optimistic" in format_score_tables({"stage": scores})
