from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from deeppose.exporting.onnx_graph import convert_to_onnx
from deeppose.networks.backbones.convolutional import ConvNorm
from deeppose.networks.build_context import BuildContext
from deeppose.networks.kernels import cpu, standard
from deeppose.networks.kernels.cpu import apply_max_pool, apply_residual_relu
from deeppose.networks.layers import Conv

PRECISIONS = FLOAT32, BFLOAT16 = [(jnp.float32, 2e-5), (jnp.bfloat16, 0.01)]


@pytest.fixture(autouse=True)
def no_size_threshold(monkeypatch):
    """Make small layers use the implementations that are meant for large ones."""
    monkeypatch.setattr(cpu, "MIN_MULTIPLICATIONS", 0)


@pytest.fixture(autouse=True)
def cpu_as_default_device():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def compute_outputs_and_gradients(function, *arrays):
    """Return the inference output, the training output and the gradients."""

    def apply_in_both_modes(*arrays):
        output, vjp = jax.vjp(function, *arrays)
        d_output = np.random.default_rng(1).normal(size=output.shape).astype(np.float32)
        return function(*arrays), output, vjp(d_output)

    return jax.tree.leaves(jax.jit(apply_in_both_modes)(*arrays))


def assert_equivalent(optimised, reference, *arrays, tolerance=1e-6):
    for actual, expected in zip(
        compute_outputs_and_gradients(optimised, *arrays),
        compute_outputs_and_gradients(reference, *arrays),
        strict=True,
    ):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=tolerance * np.abs(expected).max()
        )


def make_convolutions(
    rng, shape, kernel_size, stride, padding, output_width, dtype, channels=32, kernels=cpu
):
    """Return `apply_convolution`, XLA's equivalent, and random arguments for both."""
    x = rng.normal(size=(*shape, channels)).astype(np.float32)
    kernel = rng.normal(size=(kernel_size, kernel_size, channels, output_width)).astype(np.float32)
    reference = partial(
        jax.lax.conv_general_dilated,
        window_strides=(stride, stride),
        padding=padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return (
        partial(kernels.apply_convolution, stride=stride, padding=padding, dtype=dtype),
        reference,
        x,
        kernel,
    )


@pytest.mark.parametrize(
    ("shape", "kernel_size", "stride", "padding", "output_width", "dtype", "tolerance"),
    [
        ((2, 5, 6), 1, 1, ((0, 0), (0, 0)), 48, *BFLOAT16),
        ((2, 7, 6), 1, 2, ((0, 0), (0, 0)), 16, *FLOAT32),
        ((2, 13, 10), 3, 1, ((1, 1), (1, 1)), 48, *BFLOAT16),
        ((2, 9, 12), 5, 1, ((2, 2), (2, 2)), 16, *FLOAT32),
        ((2, 4, 3), 3, 1, ((1, 1), (1, 1)), 16, *BFLOAT16),
        ((2, 9, 8), 3, 2, ((1, 1), (0, 1)), 16, *FLOAT32),
        ((2, 7, 5), 2, 2, ((0, 0), (0, 0)), 16, *FLOAT32),
        ((1, 1, 1), 3, 1, ((1, 1), (1, 1)), 16, *BFLOAT16),
    ],
)
def test_convolution_values_and_gradients_match_xla(
    rng, shape, kernel_size, stride, padding, output_width, dtype, tolerance
):
    assert_equivalent(
        *make_convolutions(rng, shape, kernel_size, stride, padding, output_width, dtype),
        tolerance=tolerance,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_large_kernel_on_rgb_input_matches_xla(rng, dtype, tolerance):
    case = make_convolutions(rng, (2, 13, 10), 7, 2, ((3, 3), (3, 2)), 8, dtype, channels=3)
    assert_equivalent(*case, tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("kernels", [cpu, standard])
def test_products_use_the_requested_dtype(rng, kernels, dtype, tolerance):
    optimised, reference, *arrays = make_convolutions(
        rng, (2, 6, 6), 3, 2, ((1, 1), (1, 1)), 16, dtype, kernels=kernels
    )
    assert_equivalent(optimised, reference, *arrays, tolerance=tolerance)
    assert (np.abs(optimised(*arrays) - reference(*arrays)).max() > 0.01) == (dtype == jnp.bfloat16)


def test_depthwise_convolution_values_and_gradients_match_xla(rng):
    arrays = (rng.normal(size=shape).astype(np.float32) for shape in ((2, 5, 4, 6), (3, 3, 1, 6)))
    assert_equivalent(
        cpu.apply_depthwise_convolution,
        standard.apply_depthwise_convolution,
        *arrays,
        tolerance=1e-5,
    )


@pytest.mark.parametrize("padding", ["SAME", 1])
def test_conv_layer_matches_flax_weights_and_values(rng, padding):
    optimised, reference = (
        layer_type(32, 8, (3, 3), 2, padding=padding, dtype=jnp.float32, rngs=nnx.Rngs(0))
        for layer_type in (Conv, nnx.Conv)
    )
    np.testing.assert_equal(
        *(nnx.to_pure_dict(jax.device_get(nnx.state(module))) for module in (optimised, reference))
    )
    assert_equivalent(
        optimised, reference, rng.normal(size=(2, 8, 7, 32)).astype(np.float32), tolerance=1e-5
    )


@pytest.mark.parametrize(("kernel_size", "stride", "padding"), [(3, 2, 0), (3, 2, 1), (2, 2, 0)])
def test_max_pool_matches_flax(rng, kernel_size, stride, padding):
    assert_equivalent(
        partial(apply_max_pool, window_size=kernel_size, stride=stride, padding=padding),
        lambda x: nnx.max_pool(
            x, (kernel_size, kernel_size), (stride, stride), [(padding, padding)] * 2
        ),
        rng.normal(size=(2, 9, 8, 4)).astype(np.float32) - 1,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_residual_relu_matches_jax(rng, dtype, tolerance):
    x = rng.normal(size=(2, 3, 3, 4)).astype(np.float32)
    assert_equivalent(
        partial(apply_residual_relu, dtype=dtype), jax.nn.relu, x, tolerance=tolerance
    )


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_matches_flax(rng, training):
    module = ConvNorm(3, 4, 3, 1, BuildContext(jnp.float32, nnx.Rngs(0)))
    for variable in (module.norm.scale, module.norm.bias, module.norm.mean, module.norm.var):
        variable[...] = jnp.asarray(rng.uniform(0.5, 2, 4))

    def apply_to_copy(forward, x):
        copy = nnx.clone(module)
        return forward(copy, x) + copy.norm.mean[...] * copy.norm.var[...]

    assert_equivalent(
        partial(apply_to_copy, lambda copy, x: copy(x, training)),
        partial(
            apply_to_copy, lambda copy, x: copy.norm(copy.conv(x), use_running_average=not training)
        ),
        rng.normal(1, size=(2, 5, 5, 3)).astype(np.float32),
        tolerance=1e-5,
    )


def test_gradients_under_pmap_sum_to_the_full_batch_gradient(rng):
    optimised, reference, x, kernel = make_convolutions(
        rng, (2, 9, 9), 3, 1, ((1, 1), (1, 1)), 8, jnp.float32
    )
    compute_device_gradients = jax.pmap(
        jax.grad(lambda k, x: (optimised(x, k) ** 2).sum()), in_axes=(None, 0)
    )
    expected = jax.jit(jax.grad(lambda k: (reference(x, k) ** 2).sum()))(kernel)
    np.testing.assert_allclose(
        compute_device_gradients(kernel, x[:, None]).sum(0), expected, atol=2e-5 * expected.max()
    )


def test_float32_inference_exports_as_standard_onnx_layers(rng):
    optimised, _, x, kernel = make_convolutions(
        rng, (1, 9, 9), 3, 1, ((1, 1), (1, 1)), 8, jnp.float32
    )
    program = jax.make_jaxpr(
        lambda x: apply_max_pool(apply_residual_relu(optimised(x, kernel), jnp.float32), 3, 2)
    )(x)
    op_types = {node.op_type for node in convert_to_onnx(program, ["x"], ["y"]).graph.node}
    assert op_types == {"Conv", "Max", "MaxPool", "Transpose", "Identity"}


def test_bfloat16_inference_survives_serialisation(rng):
    optimised, _, *arrays = make_convolutions(
        rng, (2, 4, 4), 3, 1, ((1, 1), (1, 1)), 8, jnp.bfloat16
    )
    cached = jax.export.deserialize(jax.export.export(jax.jit(optimised))(*arrays).serialize())
    np.testing.assert_array_equal(jax.jit(cached.call)(*arrays), optimised(*arrays))
