import json

import numpy as np
import pytest
from PIL import Image

from deeppose.prediction.pose_classifier import fit_regression


def test_classifier_learns_classes_from_directories(
    run_cli, run_failing_cli, run_directory, synthetic_directory, tmp_path
):
    for image_id in range(1, 21):
        directory = tmp_path / "classes" / ("dark", "light")[image_id % 2]
        directory.mkdir(parents=True, exist_ok=True)
        image = Image.open(synthetic_directory / f"images/im{image_id:04d}.jpg")
        offset = 170 * (image_id % 2)
        image.point([value // 3 + offset for value in range(256)] * 3).save(
            directory / f"{image_id}.png"
        )
    (directory / "truncated.png").write_bytes((directory / "20.png").read_bytes()[:200])
    options = "--model", run_directory, "--box", "image"
    classifier_path = tmp_path / "classifier.safetensors"
    train_argv = "classify", directory.parent, *options, "--out", classifier_path
    lines = run_cli(*train_argv).splitlines()
    header, _, dark_row, _ = lines[4:]
    assert header.split()[5::2] == ["dark", "light"]
    assert sum(map(int, dark_row.split()[3::2])) == 10
    accuracy = {line.split()[3]: float(line.split()[4]) for line in lines[:3]}
    assert list(accuracy) == ["image:", "keypoints:", "both:"] and accuracy["both:"] >= 0.9

    out = tmp_path / "labels.json"
    stdout = run_cli("classify", directory, "--classifier", classifier_path, *options, "--out", out)
    assert "1.000 (10 of 10)" in stdout
    assert [prediction["label"] for prediction in json.loads(out.read_text())] == ["dark"] * 10
    run_cli(*train_argv)
    assert "output of classify" in run_failing_cli("predict", directory, *options, "--out", out)
    argv = "predict", directory, "--model", classifier_path, "--out", tmp_path / "poses.json"
    assert "is a classifier" in run_failing_cli(*argv)


@pytest.mark.parametrize("class_count", [2, 3])
def test_fitted_weights_apply_to_unstandardised_features(rng, class_count):
    labels = np.arange(60) * class_count // 60
    signal = 5 + 0.01 * (np.eye(class_count)[labels] + rng.normal(0, 0.05, (60, class_count)))
    feature_groups = [rng.normal(300, 100, (60, 20)), signal]
    regression, predicted_labels = fit_regression(feature_groups, labels)
    probabilities = regression(np.hstack(feature_groups))
    assert (predicted_labels == labels).all() and probabilities.shape == (60, class_count)
    assert probabilities[np.arange(60), labels].min() > 0.9


def test_consecutive_frames_share_cross_validation_fold():
    clip_ids = np.arange(60) // 6  # five clips of each class, with orthogonal features
    _, predicted_labels = fit_regression([np.eye(10)[clip_ids]], clip_ids // 5)
    assert np.mean(predicted_labels == clip_ids // 5) <= 0.5  # with shuffled folds it would be 1
