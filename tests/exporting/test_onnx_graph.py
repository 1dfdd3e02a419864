import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from flax import nnx

from deeppose import ModelError
from deeppose.exporting.onnx_graph import convert_to_onnx
from deeppose.networks.backbones.alexnet import apply_local_response_norm
from deeppose.networks.layers import TransformerBlock
from deeppose.networks.mixture import Mixture, compute_mass_near, find_mode


def decode_mixture(x):
    mixture = Mixture(x[..., 0], x[..., 1:3], 1 + x[..., 3:5] ** 2)
    return compute_mass_near(mixture, find_mode(mixture, jnp.ones(2)), jnp.ones(2))


def apply_transformer_block(x):
    return BLOCK(x[0])


def apply_norm_and_pooling(x):
    return nnx.max_pool(apply_local_response_norm(x), (3, 3), (2, 2), ((1, 0), (0, 1)))


def apply_interior_padding(x):
    return jax.lax.pad(x, 7.0, [(0, 0, 0), (1, 2, 1), (-1, 0, 2), (0, -1, 0)])


BLOCK = TransformerBlock(8, 2, np.float32, nnx.Rngs(0))


@pytest.mark.parametrize(
    "function",
    [decode_mixture, apply_transformer_block, apply_norm_and_pooling, apply_interior_padding],
)
def test_onnx_graph_matches_jax(function, rng):
    x = rng.normal(size=(2, 5, 20, 8)).astype(np.float32)
    graph = convert_to_onnx(jax.make_jaxpr(function)(x), ["x"], ["y"]).SerializeToString()
    (actual,) = onnxruntime.InferenceSession(graph).run(None, {"x": x})
    np.testing.assert_allclose(actual, jax.jit(function)(x), atol=1e-4)


def test_unsupported_primitive_is_named_in_the_error():
    with pytest.raises(ModelError, match="'sort'"):
        convert_to_onnx(jax.make_jaxpr(jnp.sort)(np.ones(3)), ["x"], ["y"])
