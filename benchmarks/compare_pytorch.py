"""Claim: on the same network and batch, a training step is at least as fast as PyTorch's best eager
setting of the same precision. Forward passes are timed too.

    python -m benchmarks.compare_pytorch --data DATA

The networks are the stages of `quick`, and stage 1 of `paper` and `resnet50`. The PyTorch reference
has our weights, and is checked to give our joints and our loss. It is given its crops, whereas our
step computes them. Timings are interleaved. Needs the `peers` extra.
Cost: about nine minutes on two cores.
"""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx

import deeppose
from benchmarks.common import (
    get_output_kernel,
    list_supported_precisions,
    make_dispatch,
    make_isotropic_displacements,
)
from benchmarks.torch_reference import TorchReference, make_references
from deeppose.config import Precision
from deeppose.data.splits import Split, split_datasets
from deeppose.networks.build_context import BuildContext
from deeppose.networks.layers import prepare_for_inference
from deeppose.networks.losses import apply_loss
from deeppose.networks.mixture import Mixture
from deeppose.networks.network import PoseNetwork, initialise_backbone
from deeppose.runtime.devices import Devices, get_matmul_dtype, tune_process
from deeppose.training.batch import TrainingBatch, crop_training_images
from deeppose.training.loop import choose_block_length
from deeppose.training.pose_sampling import PoseSampler, PoseTargets, compute_pose_losses
from deeppose.training.step import Trainer
from experiments.common import load_saved_results, make_parser, save_results

# Each case's recipe, stage number, and count of timing rounds.
CASES = ("quick", 1, 7), ("quick", 2, 5), ("paper", 1, 3), ("resnet50", 1, 3)
GPU_BATCHES_PER_TIMING = 40  # with one synchronisation at the end
MAX_CANDIDATE_SLOWDOWN = 1.2  # PyTorch settings that are slower than its best by more are dropped
TOLERANCES = {"float32": 0.005, "bfloat16": 0.1}  # relative to the norm of our values

Row = dict[str, float]
Workload = Callable[[], object]


def benchmark_stage(
    recipe: str,
    stage_number: int,
    precision: Precision,
    split: Split,
    overrides: Mapping[str, Any] | None = None,
    round_count: int = 3,
    pretrained: bool = True,
    compile_backend: str | None = None,
) -> dict[str, Row]:
    """Time stage `stage_number` (from 1) in both frameworks, on JAX's default device.

    Returns the rows "forward" and "training", in images per second. Unless `pretrained`, the
    weights are random and nothing is downloaded. With a `compile_backend`, PyTorch's fastest eager
    setting is also timed under `torch.compile`.
    """
    config = deeppose.load_recipe(recipe, overrides).stages[stage_number - 1]
    is_refinement, tolerance = stage_number > 1, TOLERANCES[precision]
    context = BuildContext(get_matmul_dtype(precision), nnx.Rngs(0))
    network = PoseNetwork(config, split.skeleton, is_refinement, context)
    if pretrained:
        initialise_backbone(network)
    kernel = get_output_kernel(network)
    kernel[...] = 0.1 * context.rngs.params.normal(kernel.shape)

    displacements = (
        make_isotropic_displacements(len(split.skeleton), 0.01) if is_refinement else None
    )
    images, batch = PoseSampler(split, config, (0, stage_number), displacements).load_batch(0)
    crops = jax.jit(crop_training_images, static_argnums=2)(
        images,
        batch.replace(crop_transforms=network.select_crop_transforms(batch.crop_transforms)),
        config.crop.input_size,
    )
    build_references = partial(
        make_references, crops=crops, batch=batch, precision=precision, device=_get_torch_device()
    )
    compare_throughput = partial(
        _compare_throughput,
        batch_size=config.batch_size,
        round_count=round_count,
        compile_backend=compile_backend,
    )

    inference_network = prepare_for_inference(network)
    graph, state = nnx.split(inference_network)
    run_forward = partial(
        jax.jit(partial(_apply_network, graph)), state, crops, jax.device_put(batch)
    )
    references = build_references(inference_network, is_training=False)
    _check_outputs(references, run_forward(), batch.targets, tolerance)
    forward_row = compare_throughput(run_forward, 1, references)

    references = build_references(network, is_training=True)
    trainer = Trainer(network, Devices(1), jax.random.key(0), compute_pose_losses)
    block_length = choose_block_length()
    dispatch_steps = make_dispatch(trainer, images, batch, block_length)
    if not config.backbone.dropout_rate:  # with dropout, the losses differ at random
        loss = dispatch_steps().ravel()[0]
        for name, reference in references.items():
            _assert_close(name, reference.run_step(), loss, tolerance)
    training_row = compare_throughput(dispatch_steps, block_length, references)
    return {"forward": forward_row, "training": training_row}


def _get_torch_device() -> str:
    return "cpu" if jax.default_backend() == "cpu" else "cuda"


def _apply_network(
    graph: nnx.GraphDef, state: nnx.State, crops: jax.Array, batch: TrainingBatch[PoseTargets]
) -> Mixture:
    network, transforms = nnx.merge(graph, state), batch.crop_transforms
    features = network.apply_frozen_layers(crops, network.select_crop_transforms(transforms))
    return network(features, transforms, batch.targets.joint_indices)


def _check_outputs(
    references: dict[str, TorchReference], expected: Mixture, targets: PoseTargets, tolerance: float
) -> None:
    """Check that each of `references` gives the `expected` means, and the same loss."""
    for name, reference in references.items():
        output = reference.forward()
        expected_loss = apply_loss(reference.config, expected, targets.positions).mean(
            where=targets.mask
        )
        _assert_close(name, output.means.reshape(expected.means.shape), expected.means, tolerance)
        _assert_close(name, reference.compute_loss(output), expected_loss, tolerance)


def _assert_close(
    setting: str, actual: torch.Tensor, expected: jax.Array, tolerance: float
) -> None:
    error = np.linalg.norm(actual.cpu().numpy() - expected) / np.linalg.norm(expected)
    assert error < tolerance, f"PyTorch's setting '{setting}' has a relative error of {error:.2g}"


def _measure_seconds(workload: Workload, batches_per_call: int = 1) -> float:
    """Return the seconds that `workload` takes for one batch."""
    is_gpu = _get_torch_device() == "cuda"
    call_count = -(-GPU_BATCHES_PER_TIMING // batches_per_call) if is_gpu else 1
    start_time = time.perf_counter()
    for _ in range(call_count):
        result = workload()
    jax.block_until_ready(result)
    if is_gpu:
        torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / (call_count * batches_per_call)


def _get_workload(reference: TorchReference) -> Workload:
    return reference.run_step if reference.is_training else reference.forward


def _compare_throughput(
    jax_workload: Workload,
    batches_per_call: int,
    references: dict[str, TorchReference],
    batch_size: int,
    round_count: int,
    compile_backend: str | None,
) -> Row:
    """Interleave `jax_workload` with the fastest `references`, and use each one's best round.

    Early rounds are slow in both frameworks, while the heap grows.
    """
    measure_jax = partial(_measure_seconds, jax_workload, batches_per_call)
    measure_jax()
    trial_seconds = {
        reference: min(_measure_seconds(_get_workload(reference)) for _ in range(2))
        for reference in references.values()
    }
    fastest = min(trial_seconds, key=trial_seconds.__getitem__)
    workloads = [
        _get_workload(reference)
        for reference, seconds in trial_seconds.items()
        if seconds <= MAX_CANDIDATE_SLOWDOWN * trial_seconds[fastest]
    ]
    rounds = [[measure_jax(), *map(_measure_seconds, workloads)] for _ in range(round_count)]
    jax_rate, *torch_rates = (batch_size / np.min(rounds, axis=0)).tolist()
    row = {"ours": jax_rate, "PyTorch": max(torch_rates), "ratio": jax_rate / max(torch_rates)}
    if compile_backend:
        torch.compiler.reset()  # or the earlier cases would count towards its recompilation limit
        torch.compiler.assume_constant_result(jax.lax.padtype_to_pads)  # Dynamo cannot trace it
        for name in "compute_output", "compute_loss":
            setattr(fastest, name, torch.compile(getattr(fastest, name), backend=compile_backend))
        seconds = min(_measure_seconds(_get_workload(fastest)) for _ in range(round_count + 1))
        compiled_rate = batch_size / seconds
        row |= {"torch.compile": compiled_rate, "ratio to compiled": jax_rate / compiled_rate}
    return row


def main() -> None:
    parser, quick = make_parser(__doc__), deeppose.load_recipe("quick")
    parser.add_argument(
        "--rows", nargs="+", help="time only these recipes, and keep the saved others"
    )
    args = parser.parse_args()
    tune_process()
    datasets = [deeppose.load_dataset(args.data / name) for name in ("lsp", "lspet")]
    split = split_datasets(datasets, quick.max_validation_images, quick.seed, quick.balance)
    results = load_saved_results(__file__)
    for recipe, stage_number, round_count in CASES:
        if args.rows and recipe not in args.rows:
            continue
        for precision in list_supported_precisions():
            rows = benchmark_stage(recipe, stage_number, precision, split, round_count=round_count)
            for workload, row in rows.items():
                results[f"{recipe}, stage {stage_number}, {precision}, {workload}"] = row
    print(save_results(__file__, results, torch=torch.__version__).read_text())


if __name__ == "__main__":
    main()
