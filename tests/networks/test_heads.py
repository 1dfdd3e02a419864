import jax
import numpy as np
import onnxruntime
import pytest
from flax import nnx

import deeppose
from deeppose.exporting.onnx_graph import convert_to_onnx
from deeppose.geometry import cell_centres, denormalise_points, make_crop_transform
from deeppose.networks.build_context import make_abstract_context
from deeppose.networks.grids import AxisLogits, Heatmaps
from deeppose.networks.heads import HEADS
from deeppose.networks.losses import LOSSES
from deeppose.networks.mixture import Mixture
from deeppose.networks.network import PoseNetwork
from deeppose.skeleton import LSP
from deeppose.training.input_validation import check_head_and_loss

BOX = np.array([[0, 0, 200, 200]], np.float32)
POSITIONS = np.random.default_rng(0).uniform(-0.3, 0.3, (1, 14, 2)).astype(np.float32)
CENTRES = np.random.default_rng(1).uniform(0, 200, (1, 14, 2)).astype(np.float32)
SIZES = np.linspace((30, 30), (60, 60), 14, dtype=np.float32)[None]
CROP_TRANSFORMS = make_crop_transform(CENTRES, SIZES).astype(np.float32)


@pytest.fixture(autouse=True)
def no_plugins(monkeypatch):
    for registry in (HEADS, LOSSES):
        monkeypatch.setattr(registry, "plugins", {})


def make_abstract_network(**settings):
    """Return a validated refinement stage, whose weights are only shapes."""
    config = deeppose.load_recipe("demo", {"size": 16, "depth": 1} | settings).stages[1]

    def make_network():
        network = PoseNetwork(config, LSP, True, context := make_abstract_context(np.float32))
        network.build_loss(context)
        check_head_and_loss(network)
        return network

    return nnx.eval_shape(make_network)


def encode_positions(head_name, positions):
    """Return the output with which a head would have no loss at `positions`."""
    offsets = (cell_centres(40, 40)[0, :, 0] - positions[..., None]) * 40  # (1, joints, 2, cells)
    if head_name == "simcc":
        return AxisLogits(*np.moveaxis(-((offsets / 4) ** 2) / 2, 2, 0))
    if head_name == "heatmap":
        x, y = np.moveaxis(np.exp(-((offsets / 2) ** 2) / 2), 2, 0)
        return Heatmaps(y[..., None] * x[..., None, :])
    means = positions[:, :, None]
    return Mixture(np.zeros_like(means[..., 0]), means, np.full_like(means, 0.02))


@pytest.mark.parametrize("name", ["heatmap", "simcc", "rle"])
def test_flip_average_recovers_the_encoded_pose_in_jax_and_onnx(name):
    head = make_abstract_network(head=name, loss=name, context="pose").head
    shift = np.float32([0.004, -0.003])  # the two views err in opposite directions
    views = POSITIONS + shift, (POSITIONS - shift) * np.float32([-1, 1])
    leaves, structure = jax.tree.flatten([encode_positions(name, view) for view in views])

    def decode_views(*leaves):
        estimate = head.decode_views(*structure.unflatten(leaves), CROP_TRANSFORMS, BOX, LSP)
        return estimate.pose, estimate.confidence

    pose, confidence = jax.jit(decode_views)(*leaves)
    np.testing.assert_allclose(pose, denormalise_points(POSITIONS, CROP_TRANSFORMS), atol=0.01)
    assert 0.9 < np.min(confidence) <= np.max(confidence) <= 1
    inputs = {f"input{index}": leaf for index, leaf in enumerate(leaves)}
    graph = convert_to_onnx(jax.make_jaxpr(decode_views)(*leaves), list(inputs), ["xy", "score"])
    results = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, inputs)
    for actual, expected in zip(results, (pose, confidence), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_plugin_head_decodes_each_joint_from_its_own_crop_in_pose_context():
    class MeanHead(nnx.Module):
        def __init__(self, shape, joints, rngs):
            pass

        def __call__(self, features, key):
            return features.mean(axis=(1, 2))[:, :28].reshape(-1, 14, 2)

        def decode(self, output):
            return output.position, output.position[..., 0] + 0.5

    deeppose.register_head("mean", MeanHead)
    network = make_abstract_network(head="mean", context="pose")
    tokens = np.zeros((14, np.prod(network.backbone.grid), network.backbone.width // 2, 2))
    tokens[range(14), :, range(14)] = POSITIONS[0, :, None]

    @jax.jit
    def predict_pose(tokens):
        output = network.apply_head(tokens, CROP_TRANSFORMS, np.arange(14))
        return network.head.decode_views(output, None, CROP_TRANSFORMS, BOX, LSP)

    estimate = predict_pose(tokens.reshape(1, -1, network.backbone.width))
    np.testing.assert_allclose(estimate.pose, denormalise_points(POSITIONS, CROP_TRANSFORMS), 1e-4)
    np.testing.assert_allclose(estimate.confidence, POSITIONS[..., 0] + 0.5, atol=1e-5)


def test_mixture_over_crops_of_unequal_size_is_anchored_on_their_cells():
    network = make_abstract_network(head="cells", context="pose", sigma={"default": 1, "knee": 2})
    network = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), network)
    cells = cell_centres(*network.backbone.grid).reshape(-1, 2)
    tokens = np.zeros((1, 14 * len(cells), network.backbone.width), np.float32)
    output = jax.jit(PoseNetwork.apply_head)(network, tokens, CROP_TRANSFORMS, np.arange(14))
    actual = denormalise_points(np.asarray(output.means), CROP_TRANSFORMS[:, :, None])
    expected = denormalise_points(cells, CROP_TRANSFORMS[0, :, None]).reshape(-1, 2)
    np.testing.assert_allclose(actual[0], np.broadcast_to(expected, actual[0].shape), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"head": "heatmap", "loss": "l2"}, "set loss=heatmap"),
        ({"head": "dense", "loss": "simcc"}, "set loss=l2"),
        ({"head": "simcc", "loss": "simcc", "options.simcc_sigma": 0}, "simcc_sigma=0"),
    ],
)
def test_head_and_loss_that_do_not_fit_raise_config_error(settings, pattern):
    with pytest.raises(deeppose.ConfigError, match=pattern):
        make_abstract_network(**settings)


def test_decode_with_wrong_shapes_raises_plugin_error():
    class PositionOnlyHead(nnx.Module):
        def __init__(self, shape, joints, rngs):
            pass

        def __call__(self, features, key):
            return jax.numpy.zeros((len(features), 14, 2))

        def decode(self, output):
            return output.position

    deeppose.register_head("positions", PositionOnlyHead)
    with pytest.raises(deeppose.PluginError, match="confidences"):
        make_abstract_network(head="positions")
