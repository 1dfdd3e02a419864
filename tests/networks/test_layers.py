import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from deeppose.networks.layers import Dense


def apply_reference_dense(layer, x):
    return x @ (layer.kernel[...] + layer.down[...].T @ layer.up[...]) + layer.bias[...]


def compute_gradients(apply_layer, layer, x):
    gradient = nnx.grad(lambda layer, x: (apply_layer(layer, x) ** 2).sum(), argnums=(0, 1))
    return jax.tree.leaves(nnx.jit(gradient)(layer, x))


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.02)])
def test_custom_dense_gradient_matches_automatic_differentiation(rng, dtype, tolerance):
    layer = nnx.eval_shape(lambda: Dense(12, 7, dtype, nnx.Rngs(0)))
    layer.add_adapter(3, nnx.Rngs(1))
    for variable in (layer.kernel, layer.bias, layer.up):
        variable.set_value(rng.normal(size=variable.shape).astype(np.float32))
    x = rng.normal(size=(2, 5, 12)).astype(np.float32)
    for actual, expected in zip(
        compute_gradients(Dense.__call__, layer, x),
        compute_gradients(apply_reference_dense, layer, x),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())
