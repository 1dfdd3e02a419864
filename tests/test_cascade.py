import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from PIL import Image, ImageOps

import deeppose
from deeppose.data.dataset import WHOLE_IMAGE
from deeppose.geometry import compute_torso_diameter
from deeppose.networks.build_context import BuildContext
from deeppose.networks.network import PoseNetwork
from deeppose.prediction.estimator import PoseEstimator, get_estimator
from deeppose.skeleton import LSP


def test_each_stage_adds_its_output_scaled_by_its_crop_size(
    synthetic_directory, tiny_overrides, rng
):
    recipe = deeppose.load_recipe("demo", tiny_overrides | {"sigma": 1.5})
    outputs = rng.uniform(-0.4, 0.4, (2, 14, 2))
    networks = [
        PoseNetwork(config, 14, index > 0, BuildContext(jnp.float32, nnx.Rngs(0)))
        for index, config in enumerate(recipe.stages)
    ]
    for network, output in zip(networks, outputs, strict=True):
        # The kernel is initially zero, so the output equals the bias.
        network.head.output_projection.bias[...] = jnp.asarray(output.ravel())
    box, image_path = np.array([10.0, 20, 60, 100]), synthetic_directory / "images/im0001.jpg"
    result = PoseEstimator.from_networks(LSP, networks).estimate_poses([image_path], box[None])
    first_pose = [40, 70] + outputs[0] * [60, 100]
    second_pose = first_pose + 1.5 * compute_torso_diameter(first_pose, box, LSP) * outputs[1]
    np.testing.assert_allclose(result.estimate.pose[0], [first_pose, second_pose], atol=1e-3)


def test_flip_averaging_gives_a_mirrored_pose_for_a_mirrored_image(
    run_directory, synthetic_directory, tmp_path
):
    estimator = get_estimator(deeppose.load_model(run_directory, "float32").averaging_flips(True))
    with Image.open(synthetic_directory / "images/im0001.jpg") as original:
        image = original.resize((128, 128))
    paths = [tmp_path / "original.png", tmp_path / "mirrored.png"]
    image.save(paths[0])
    ImageOps.mirror(image).save(paths[1])
    pose, mirrored = estimator.estimate_poses(paths, np.tile(WHOLE_IMAGE, (2, 1))).estimate.pose
    np.testing.assert_allclose(mirrored[:, LSP.flip_indices] * [-1, 1] + [128, 0], pose, atol=0.01)


def test_new_image_sizes_do_not_trigger_compilation(run_directory, save_image, caplog):
    model = deeppose.load_model(run_directory)
    deeppose.predict(save_image(np.zeros((50, 40, 3))), model, "image")
    with jax.log_compiles():
        for shape in ((1, 1, 3), (333, 71, 3), (1900, 2500, 3)):
            (record,) = deeppose.predict(save_image(np.zeros(shape)), model, "image")
            assert np.isfinite(record["keypoints"]).all()
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text


def test_saved_model_file_reproduces_predictions(run_directory, synthetic_directory, tmp_path):
    model, image = deeppose.load_model(run_directory), synthetic_directory / "images/im0040.jpg"
    model.save(tmp_path / "full.safetensors")
    model.save(tmp_path / "half.safetensors", half=True)
    expected, from_float32, from_float16 = (
        deeppose.predict(image, source, "image")[0]["keypoints"]
        for source in (model, tmp_path / "full.safetensors", tmp_path / "half.safetensors")
    )
    assert from_float32 == expected
    np.testing.assert_allclose(from_float16, expected, atol=0.1)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"format": 99}, "format 99"),
        ({"recipe": 0}, "invalid_model"),
        ({"stage_count": 1, "validation_pdj": [[0] * 14], "learned_scales": [False]}, "weights"),
    ],
)
def test_invalid_model_file_raises_model_error(run_directory, tmp_path, changes, pattern):
    with safetensors.safe_open(run_directory / "model.safetensors", "numpy") as file:
        metadata, weights = json.loads(file.metadata()["deeppose"]), file.get_tensors()
    path = tmp_path / "invalid_model"
    safetensors.numpy.save_file(weights, path, {"deeppose": json.dumps(metadata | changes)})
    with pytest.raises(deeppose.ModelError, match=pattern):
        deeppose.load_model(path)


def test_balanced_effort_refines_only_low_confidence_instances(run_directory, synthetic_directory):
    model = deeppose.load_model(run_directory)
    instances = deeppose.load_dataset(synthetic_directory).test

    def estimate_poses(model):
        return get_estimator(model).estimate_poses(instances.files, instances.boxes).estimate.pose

    expected = estimate_poses(model)
    recipe = deeppose.load_recipe(model.about.recipe, {"stage2.skip_above": 0.5})
    model.about = model.about.model_copy(update={"recipe": recipe})
    confident = np.arange(len(instances)) % 3 == 0
    with mock.patch("deeppose.prediction.estimator.compute_pose_score", lambda _: 1.0 * confident):
        full, balanced = estimate_poses(model), estimate_poses(model.at("balanced"))
    assert np.abs(expected[confident, 1] - expected[confident, 0]).max() > 0.01
    np.testing.assert_array_equal(full, expected)
    np.testing.assert_array_equal(balanced[confident, 1], expected[confident, 0])
    np.testing.assert_allclose(balanced[~confident], expected[~confident], atol=1e-3)
