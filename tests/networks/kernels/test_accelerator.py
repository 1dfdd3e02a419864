"""The kernels that accelerators use: run on a CPU, and lowered for CUDA without a GPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import deeppose
from deeppose.cascade import Stage
from deeppose.data.splits import split_datasets
from deeppose.exporting.onnx_graph import convert_to_onnx
from deeppose.networks import kernels
from deeppose.networks.backbones.convnext import ConvNeXtBlock
from deeppose.networks.backbones.convolutional import ConvNorm
from deeppose.networks.build_context import make_abstract_context
from deeppose.networks.kernels import STANDARD_KERNELS, cudnn, standard, use_kernels
from deeppose.networks.layers import TransformerBlock
from deeppose.networks.network import PoseNetwork
from deeppose.networks.pretrained import get_variables
from deeppose.runtime.compilation import CompiledModule
from deeppose.runtime.devices import Devices, get_matmul_dtype
from deeppose.training.pose_sampling import PoseSampler, compute_pose_losses
from deeppose.training.step import Trainer

QKV_SHAPE = 2, 5, 3, 2, 64
CPU_BARRIER = "inlineable"


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Make the package and JAX trace as they do with a GPU that has bfloat16 and cuDNN."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("deeppose.runtime.devices.has_bfloat16", lambda: True)
    monkeypatch.setattr(cudnn, "is_shape_supported", lambda shape: True)
    version_check = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    monkeypatch.setattr(version_check, lambda: 91100)
    with use_kernels(STANDARD_KERNELS):  # so that `jit` does not reuse the CPU's traces
        yield


def lower_for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def list_operation_dtypes(stablehlo, operation):
    """Return the dtypes of the operands and the result of each `operation`."""
    signatures = re.findall(rf"stablehlo\.{operation}\b.* : (.*)", stablehlo)
    return [tuple(re.findall(r"(b?f\d+)>", signature)) for signature in signatures]


@pytest.mark.parametrize(
    ("recipe_name", "overrides", "devices"),
    [
        ("paper", {}, Devices(1)),
        ("resnet50", {"depth": 1}, Devices(1)),
        ("quick", {"depth": 2, "frozen": 1, "taps": 1, "optimiser": "adam"}, Devices(2)),
    ],
)
def test_step_and_prediction_lower_to_mixed_precision_for_cuda(
    synthetic_directory, request, recipe_name, overrides, devices
):
    recipe = deeppose.load_recipe(recipe_name, overrides | {"stages": 1, "batch": 2})
    split = split_datasets([deeppose.load_dataset(synthetic_directory)], 3, 0)
    images, batch = PoseSampler(split, recipe.stages[0], (0, 1)).load_batch(0)
    request.getfixturevalue("simulated_gpu")
    context = make_abstract_context(get_matmul_dtype(recipe.precision))
    network = nnx.eval_shape(lambda: PoseNetwork(recipe.stages[0], 14, False, context))

    def run_step(network, images, batch):
        trainer = Trainer(network, devices, jax.random.key(0), compute_pose_losses)
        return trainer.run_step(images, batch, 1), trainer.state

    def predict_pose(network, images):
        stage = CompiledModule(Stage(split.skeleton, network, flip_average=False), devices)
        return stage.call_on_device(images, jnp.ones((2, 4))).pose

    step = lower_for_cuda(run_step, network, images, batch)
    prediction = lower_for_cuda(predict_pose, network, images)
    is_transformer = recipe_name == "quick"
    assert ("__cudnn$fmhaSoftmaxBackward" in step) == is_transformer
    for program in (step, prediction):
        assert ("__cudnn$fmhaSoftmax" in program) == is_transformer
        assert CPU_BARRIER not in program and "HIGHEST" not in program
        assert "bf16" not in re.search(r"func public @main.*", program)[0]
        products = list_operation_dtypes(
            program, "dot_general" if is_transformer else "convolution"
        )
        assert ("bf16", "bf16", "bf16") in products
        assert is_transformer or set(products) == {("bf16", "bf16", "bf16")}
        assert all(
            dtypes[0] == dtypes[1] for dtypes in list_operation_dtypes(program, "dot_general")
        )
        for operation in ("reduce", "rsqrt", "sqrt", "exponential", "log"):
            assert not any("bf16" in dtypes for dtypes in list_operation_dtypes(program, operation))


def make_adapted_transformer_block(context):
    block = TransformerBlock(64, 1, context.dtype, context.rngs, mlp_width=16)
    block.qkv.add_adapter(2, context.rngs)
    return block


@pytest.mark.parametrize(
    ("make_block", "shape", "arguments"),
    [
        (make_adapted_transformer_block, (4, 9, 64), ()),
        (partial(ConvNorm, 8, 8, 3, 1), (4, 5, 5, 8), (True,)),
        (partial(ConvNeXtBlock, 8, 8, False), (4, 5, 5, 8), (True,)),
    ],
    ids=["transformer", "batch-norm", "convnext"],
)
def test_bfloat16_activations_give_the_float32_values_and_gradients(
    rng, make_block, shape, arguments
):
    x, d_output = rng.normal(size=(2, *shape)).astype(np.float32)

    def compute_output_and_gradients(dtype):
        block = nnx.eval_shape(lambda: make_block(make_abstract_context(dtype)))
        weight_rng = np.random.default_rng(0)
        for variable in get_variables(block).values():
            values = weight_rng.random(variable.shape, np.float32)
            variable.set_value(values + 0.5 if values.ndim == 1 else (values - 0.5) / 4)

        def compute_loss(block, x):
            # A transformer block takes its float32 residual stream, and casts it itself.
            x = x if isinstance(block, TransformerBlock) else x.astype(dtype)
            output = block(x, *arguments).astype(jnp.float32)
            return (d_output * output).sum(), output

        gradients, output = nnx.jit(nnx.grad(compute_loss, argnums=(0, 1), has_aux=True))(block, x)
        return [np.asarray(leaf) for leaf in (output, *jax.tree.leaves(gradients))]

    with use_kernels(STANDARD_KERNELS):
        results = [compute_output_and_gradients(dtype) for dtype in (jnp.bfloat16, jnp.float32)]
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == np.float32
        assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)
    assert np.abs(results[0][0] - results[1][0]).max() > 1e-3


@pytest.mark.parametrize("applies_mask", [True, False])
def test_trial_run_accepts_only_correct_fused_attention(monkeypatch, applies_mask):
    attend_with_xla = jax.nn.dot_product_attention

    def attend(*qkv, key_value_seq_lengths, implementation):
        lengths = key_value_seq_lengths if applies_mask else None
        return attend_with_xla(*qkv, key_value_seq_lengths=lengths)

    monkeypatch.setattr(jax.nn, "dot_product_attention", attend)
    assert cudnn.is_shape_supported.__wrapped__(QKV_SHAPE) == applies_mask


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="cuDNN may be available")
def test_attention_that_cudnn_cannot_run_uses_standard_operations(caplog):
    cudnn.is_shape_supported.cache_clear()
    qkv = jax.ShapeDtypeStruct(QKV_SHAPE, jnp.bfloat16)
    assert "cudnn" not in lower_for_cuda(cudnn.compute_attention, qkv)
    assert "is not fused" in caplog.text


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_block_traced_on_a_gpu_exports_for_every_platform(simulated_gpu, dtype):
    block = nnx.eval_shape(
        lambda: TransformerBlock(64, 1, dtype, make_abstract_context(dtype).rngs)
    )
    tokens = np.zeros((1, 5, 64), np.float32)
    export = partial(jax.export.export, platforms=("cpu", "cuda", "tpu"))
    program = export(jax.jit(TransformerBlock.__call__))(block, tokens).mlir_module()
    assert "cudnn" not in program and CPU_BARRIER not in program
    # The trace cache is an export of a function with fused attention enabled.
    fused = kernels.enable_fused_attention(TransformerBlock.__call__)
    assert ("cudnn" in lower_for_cuda(fused, block, tokens)) == kernels.may_fuse_attention(dtype)


def test_standard_depthwise_convolution_exports_as_one_onnx_layer():
    kernel, x = np.ones((7, 7, 1, 4), np.float32), np.ones((1, 9, 9, 4), np.float32)
    program = jax.make_jaxpr(lambda x: standard.apply_depthwise_convolution(x, kernel))(x)
    op_types = {node.op_type for node in convert_to_onnx(program, ["x"], ["y"]).graph.node}
    assert op_types == {"Conv", "Transpose", "Identity"}


@pytest.mark.parametrize(("backend", "expected"), [("cpu", jnp.float32), ("gpu", jnp.bfloat16)])
def test_paper_recipe_uses_bfloat16_only_on_accelerators(monkeypatch, backend, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr("deeppose.runtime.devices.has_bfloat16", lambda: True)
    assert get_matmul_dtype(deeppose.load_recipe("paper").precision) == expected
    assert (kernels.get_kernels() is STANDARD_KERNELS) == (backend == "gpu")
