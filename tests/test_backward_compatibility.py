"""Files of every released format still load, and their runs still resume.

The release of each format wrote its directory in `stored` with `make.py`; never rewrite one. Each
holds synthetic `figures`, a `run` on them that was interrupted in its last stage, the model of the
same run when uninterrupted, and that model's `poses.json`. `classifier-format-N` holds a classifier
of the features of format N's model, and one of its predictions. `int8-format-4` holds format 3's
model, saved with `half` and `int8`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import deeppose
from deeppose.data.images import planes
from deeppose.data.splits import choose_split_indices
from deeppose.models.serialisation import compute_weights_digest
from deeppose.training.detection.datasets import make_detector_dataset, make_localiser_dataset

STORED_DIRECTORY = Path(__file__).parent / "stored"
FORMAT_2_DIRECTORY = STORED_DIRECTORY / "format-2"


@pytest.fixture(params=sorted(path.name for path in STORED_DIRECTORY.glob("format-*")))
def format_directory(request):
    return STORED_DIRECTORY / request.param


def assert_predicts_stored_pose(model, format_directory):
    (expected,) = json.loads((format_directory / "poses.json").read_text())
    (actual,) = deeppose.predict(format_directory / expected["file_name"], model, "image")
    np.testing.assert_allclose(actual["keypoints"], expected["keypoints"], atol=0.02)


def test_stored_model_predicts_stored_pose(format_directory):
    assert_predicts_stored_pose(format_directory / "model.safetensors", format_directory)


def test_stored_run_resumes_from_checkpoint(tmp_path, caplog, monkeypatch):
    """Formats 1 and 2 sampled other augmentations, which `test_run_migration.py` replays."""
    monkeypatch.setattr(planes, "_decode_stored_planes", lambda *_: None)  # the run used Pillow
    format_directory = STORED_DIRECTORY / "format-3"
    run_directory = shutil.copytree(format_directory / "run", tmp_path / "run")
    data = format_directory / "figures"
    deeppose.train(run_directory / "recipe.toml", data, run_directory, resume=True)
    assert "stage 2, step 6" in caplog.text and "step 3" not in caplog.text
    assert "damaged" not in caplog.text and "corrupt" not in caplog.text
    assert_predicts_stored_pose(run_directory, format_directory)


def test_stored_classifier_accepts_its_pose_model_before_and_after_migration(tmp_path):
    directory = STORED_DIRECTORY / "classifier-format-2"
    (expected,) = json.loads((directory / "classes.json").read_text())
    stored_path, migrated_path = FORMAT_2_DIRECTORY / "model.safetensors", tmp_path / "migrated"
    deeppose.load_model(stored_path).save(migrated_path)
    image_path = FORMAT_2_DIRECTORY / expected["file_name"]
    for model in (stored_path, migrated_path):
        (actual,) = deeppose.classify(
            image_path, directory / "classifier.safetensors", model, "image"
        )
        assert actual["chances"] == pytest.approx(expected["chances"], abs=0.01)


def test_transformer_weights_digest_equals_that_of_format_2():
    expected = "c7a33e68ab0d829e8d0e2cc745435b20fca2b7e4d6c023a9ed12f60f5d7821a9"
    assert compute_weights_digest(deeppose.load_model("shipped:fast@1").cascade) == expected


@pytest.mark.parametrize(
    ("make_dataset", "expected_fingerprint"),
    [
        (make_detector_dataset, "9568b5964fdb26affbd9d82bb49ae40661f1dea60b7ab29d50a08b49a32ca593"),
        (
            make_localiser_dataset,
            "c5123ff9a98a22597b1deb386629ace4d04f9021f4732d82de5f63f834ea88a7",
        ),
    ],
    ids=["detector", "localiser"],
)
def test_box_fingerprint_and_split_equal_those_of_format_2(make_dataset, expected_fingerprint):
    dataset = make_dataset(deeppose.load_dataset(FORMAT_2_DIRECTORY / "figures"))
    assert dataset.pool.compute_fingerprint() == expected_fingerprint
    (indices,) = choose_split_indices([dataset], 200, 0)
    assert (indices.train, indices.validation) == ([4, 1, 0, 2], [3])
