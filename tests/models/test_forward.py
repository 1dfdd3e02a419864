import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import deeppose
from deeppose.data.images.pyramids import ImagePyramids
from deeppose.estimate import Estimate
from deeppose.geometry import compute_torso_diameter
from deeppose.models import forward

# The second box is small enough that its window does not start at the image's corner.
BOXES = np.array([[0, 0, 90, 121], [43.5, 70, 25, 30]], np.float32)


@pytest.fixture
def model(run_directory):
    return deeppose.load_model(run_directory)


@pytest.fixture(scope="module")
def pixels(synthetic_directory):
    paths = sorted(synthetic_directory.glob("images/*.jpg"))[:2]
    return np.array([Image.open(path).resize((90, 121)) for path in paths])


def predict_keypoints(model, image, box):
    (record,) = deeppose.predict(image, model, box.tolist())
    return np.reshape(record["keypoints"], (-1, 3))


def test_call_agrees_with_predict_before_and_after_an_update(model, pixels, tmp_path):
    poses = []
    for _ in range(2):
        output = model(pixels / 255, BOXES)
        model.save(path := tmp_path / "model.safetensors")
        for row, source in enumerate([model, deeppose.load_model(path)]):
            expected = predict_keypoints(source, pixels[row], BOXES[row])
            np.testing.assert_allclose(output.pose[row], expected[:, :2], atol=0.02)
            np.testing.assert_allclose(output.confidence[row], expected[:, 2], atol=0.002)
        poses.append(np.asarray(output.pose))
        nnx.update(model, jax.tree.map(lambda x: 1.2 * np.asarray(x), nnx.state(model, nnx.Param)))
    assert np.abs(poses[1] - poses[0]).max() > 1
    targets = deeppose.normalise_points(output.pose, output.crop_transforms[-1])
    np.testing.assert_allclose(deeppose.l2_loss(output.head_outputs[-1], targets), 0, atol=1e-8)


def test_gradients_under_jit_and_vmap_reach_pixels_and_every_stage(model, pixels):
    graph, params, others = nnx.split(model, nnx.Param, ...)

    def compute_sum(params, image, box):
        return nnx.merge(graph, params, others)(image[None], box[None]).pose.sum()

    compute = jax.jit(jax.vmap(jax.value_and_grad(compute_sum, (0, 1)), (None, 0, 0)))
    _, gradients = compute(params, images := pixels / 255, BOXES)
    weight_gradients, pixel_gradients = jax.tree.map(np.asarray, gradients)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    for stage in weight_gradients["stages"].values():
        assert stage["backbone"]["stem"]["conv"]["kernel"].get_value().any()
    # A step of under half an 8-bit level keeps the pyramid's rounding fixed.
    step = np.sign(pixel_gradients) * 0.1 / 255
    above, below = (compute(params, images + sign * step, BOXES)[0] for sign in (1, -1))
    expected = 2 * (pixel_gradients * step).sum(axis=(1, 2, 3))
    assert expected.min() > 0.01
    np.testing.assert_allclose(above - below, expected, rtol=0.1)


def test_options_determine_the_traced_cascade(model, pixels):
    def trace(model):
        return jax.eval_shape(lambda model: model(pixels, BOXES), model)

    output = trace(model.first(1).averaging_flips(True))
    assert output.stage_poses.shape == (2, 1, 14, 2) and output.pose.shape == (2, 14, 2)
    assert [transforms.shape for transforms in output.crop_transforms] == [(2, 1, 2, 3)]
    assert list(nnx.state(model.first(1))["stages"]) == [0]


def test_early_exit_keeps_the_first_estimate_of_confident_instances(monkeypatch):
    class ConstantStage(float):
        def regress(self, *inputs):
            return None

        def decode(self, output, boxes):
            confidence = np.array([[0.9], [0.1]])
            return Estimate(np.full((2, 1, 2), self), confidence, np.ones((2, 1)))

    monkeypatch.setattr(forward, "build_pyramids", lambda *_: ImagePyramids.from_fields({}))
    estimate, _ = forward.apply_cascade(
        [ConstantStage(1), ConstantStage(2)], None, BOXES, 0.5, None
    )
    assert estimate.pose[..., 0, 0].tolist() == [[1, 1], [1, 2]]


def test_collapsed_pose_has_a_finite_diameter_gradient(model):
    compute = jax.jit(jax.grad(compute_torso_diameter), static_argnums=2)
    assert np.isfinite(compute(np.zeros((14, 2)), BOXES[0], model.skeleton)).all()


def test_snapshot_is_reused_until_a_weight_changes(model):
    snapshot, layer = model.get_snapshot(), model.stages[0].head.output_projection
    assert model.get_snapshot() is snapshot and snapshot.at("fast") is snapshot.at("fast")
    layer.bias[...] += 1
    assert model.get_snapshot().weights.digest != snapshot.weights.digest
    layer.bias = nnx.Param(snapshot.stages[0].head.output_projection.bias[...])
    assert model.get_snapshot().weights.digest == snapshot.weights.digest


def test_non_finite_weights_are_not_saved(model, tmp_path):
    model.stages[1].head.output_projection.bias[...] += np.inf
    with pytest.raises(deeppose.ModelError, match=r"stages\.1\.head"):
        model.save(tmp_path / "model.safetensors")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "error_type"),
    [
        (["demo", "horse"], deeppose.ArgumentError),
        (["detector"], deeppose.ConfigError),
        (["finetune"], deeppose.ConfigError),
    ],
)
def test_create_model_rejects_invalid_arguments(arguments, error_type):
    with pytest.raises(error_type):
        deeppose.create_model(*arguments)
