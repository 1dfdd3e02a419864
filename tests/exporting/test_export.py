import jax
import numpy as np
import onnxruntime
import pytest

import deeppose
from deeppose.data.images.files import read_image
from deeppose.prediction.estimator import get_estimator

SIDE_LENGTH = 256


def make_program_inputs(image_path, box):
    image, canvas = read_image(image_path), np.zeros((SIDE_LENGTH, SIDE_LENGTH, 3), np.uint8)
    canvas[: image.height, : image.width] = image
    return {"image": canvas, "size": np.int32(image.size), "box": np.float32(box)}


@pytest.mark.parametrize("suffix", [".jax", ".onnx"])
def test_exported_program_matches_the_model(
    run_cli, run_directory, synthetic_directory, tmp_path, suffix
):
    path, instances = tmp_path / f"model{suffix}", deeppose.load_dataset(synthetic_directory).test
    run_cli("export", run_directory, "--out", path, "--side", SIDE_LENGTH)
    estimator = get_estimator(deeppose.load_model(run_directory, "float32"))
    expected = estimator.estimate_poses(instances.files[:4], instances.boxes[:4])
    if suffix == ".jax":
        program = jax.jit(jax.export.deserialize(bytearray(path.read_bytes())).call)
    else:
        session = onnxruntime.InferenceSession(path)
    for row, box in enumerate(expected.boxes):
        inputs = make_program_inputs(instances.files[row], box)
        pose, confidence = (
            program(*inputs.values()) if suffix == ".jax" else session.run(None, inputs)
        )
        np.testing.assert_allclose(pose, expected.estimate.pose[row, -1], atol=0.05)
        np.testing.assert_allclose(confidence, expected.estimate.confidence[row, -1], atol=0.001)


def test_export_that_differs_from_the_model_is_not_written(run_directory, tmp_path, monkeypatch):
    wrong_outputs = [np.zeros((14, 2)), np.zeros(14)]
    monkeypatch.setattr("deeppose.exporting.export._export_jax", lambda *_: (b"", wrong_outputs))
    with pytest.raises(deeppose.ModelError, match="'joints'"):
        deeppose.export(run_directory, tmp_path / "model.jax", SIDE_LENGTH)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_exported_default_model_is_accurate_on_a_real_image(real_data_directory, tmp_path):
    deeppose.export(None, tmp_path / "model.onnx", SIDE_LENGTH)  # also compares it with the model
    instances = deeppose.load_dataset(real_data_directory / "lsp").test
    inputs = make_program_inputs(instances.files[0], [0, 0, *read_image(instances.files[0]).size])
    pose, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    assert np.median(np.linalg.norm(pose - instances.poses[0], axis=1)) < 4
