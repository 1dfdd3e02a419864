"""Check a GPU or TPU against the CPU, and time a short training run.

    python -m benchmarks.accelerator

It needs no data and downloads nothing: images are synthetic, and weights are random.
Without an accelerator, or with --small, it uses tiny networks.
The exit status is 1 if the device disagrees with the CPU. Cost: under ten minutes.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from tabulate import tabulate

import deeppose
from benchmarks.common import get_output_kernel, list_supported_precisions
from deeppose.data.splits import Split, split_datasets
from deeppose.networks.build_context import BuildContext
from deeppose.networks.network import PoseNetwork
from deeppose.runtime.devices import tune_process
from deeppose.training.batch import crop_training_images
from deeppose.training.pose_sampling import PoseSampler, compute_pose_losses
from experiments.common import describe_machine

Rows = dict[str, dict[str, Any]]

RANDOM_WEIGHT_OVERRIDES = {"stages": 1, "pretrained": False, "frozen": 0, "rank": 0, "batch": 4}
SMALL_OVERRIDES = {"size": 16, "batch": 4, "depth": 1, "optimiser": "adam"}
# Tolerances apply to the norm of the difference, relative to the norm of the CPU's values.
FEATURE_TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
GRADIENT_TOLERANCE = 0.1  # the gradients of ReLU and max pooling are discontinuous


def compare_with_cpu(
    split: Split, recipe: str, overrides: dict[str, Any], precision: str
) -> dict[str, Any]:
    """Compare a batch's crops, features and gradients with the CPU's, and with a second run."""
    config = deeppose.load_recipe(recipe, RANDOM_WEIGHT_OVERRIDES | overrides).stages[0]
    context = BuildContext(jax.numpy.dtype(precision), nnx.Rngs(0))
    network = PoseNetwork(config, split.skeleton, False, context)
    kernel = get_output_kernel(network)
    kernel[...] += 0.01 * jax.random.normal(jax.random.key(0), kernel.shape)
    graph, *states = nnx.split(network, nnx.Param, ...)

    def compute_loss(params: Any, other_state: Any, images: Any, batch: Any) -> tuple[Any, Any]:
        model = nnx.merge(graph, params, other_state, copy=True)
        crops = crop_training_images(images, batch, config.crop.input_size)
        features = model.apply_frozen_layers(crops, batch.crop_transforms)
        tokens = model.extract_tokens(features, batch.crop_transforms)
        loss = compute_pose_losses(model, features, batch, None).sum()
        return loss, {"crops": crops, "features": tokens}

    compute_gradients = jax.jit(jax.grad(compute_loss, has_aux=True))
    inputs = *states, *PoseSampler(split, config, (0, 1)).load_batch(0)

    def compute_on_device(device: Any) -> dict[str, np.ndarray]:
        gradients, activations = compute_gradients(*jax.device_put(inputs, device))
        return {
            name: np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
            for name, tree in (activations | {"gradients": gradients}).items()
        }

    expected = compute_on_device(jax.devices("cpu")[0])
    actual, repeated = (compute_on_device(jax.devices()[0]) for _ in range(2))
    errors = {
        name: float(np.linalg.norm(actual[name] - values) / np.linalg.norm(values))
        for name, values in expected.items()
    }
    return errors | {
        "agrees": errors["crops"] < FEATURE_TOLERANCES["float32"]
        and errors["features"] < FEATURE_TOLERANCES[precision]
        and errors["gradients"] < GRADIENT_TOLERANCE,
        "repeats exactly": np.array_equal(actual["gradients"], repeated["gradients"]),
    }


def measure_throughput(
    dataset_directory: Path, recipe: str, overrides: dict[str, Any], step_count: int
) -> dict[str, float]:
    """Time `train` and `predict` from image files, and extrapolate to the full `recipe`."""
    time_by_step: dict[int, float] = {}
    model = deeppose.train(
        recipe,
        dataset_directory,
        dataset_directory.with_name("run"),
        overrides | {"stages": 1, "steps": step_count, "check_every": step_count},
        on_log=lambda step, _: time_by_step.setdefault(step, time.perf_counter()),
    )
    # The first half includes compilation.
    step_seconds = (time_by_step[step_count] - time_by_step[step_count // 2]) / (step_count // 2)
    paths = sorted((dataset_directory / "images").iterdir())
    deeppose.predict(paths, model, "image")
    start_time = time.perf_counter()
    deeppose.predict(paths, model, "image")
    prediction_seconds = time.perf_counter() - start_time
    stages = deeppose.load_recipe(recipe, overrides).stages
    return {
        "training images/s": stages[0].batch_size / step_seconds,
        "predicted images/s": len(paths) / prediction_seconds,
        "hours for every stage": step_seconds * sum(stage.step_count for stage in stages) / 3600,
    }


def run_checks(is_small: bool) -> dict[str, Rows]:
    overrides_by_recipe: Rows = (
        {"demo": SMALL_OVERRIDES} if is_small else {"paper": {}, "quick": {"depth": 6}}
    )
    with tempfile.TemporaryDirectory() as directory:
        dataset = deeppose.write_figures(Path(directory, "synthetic"), 40 if is_small else 512)
        split = split_datasets([deeppose.load_dataset(dataset)], 8, 0)
        with ThreadPoolExecutor() as pool:  # compilation dominates, and runs in parallel
            futures = {
                f"{recipe}, {precision}": pool.submit(
                    compare_with_cpu, split, recipe, overrides, precision
                )
                for recipe, overrides in overrides_by_recipe.items()
                for precision in list_supported_precisions()
            }
        recipe, overrides = next(iter(overrides_by_recipe.items()))
        results = {
            "agreement": {name: future.result() for name, future in futures.items()},
            "whole run": {
                recipe: measure_throughput(dataset, recipe, overrides, 40 if is_small else 200)
            },
        }
    return results


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--small", action="store_true", help="use tiny networks")
    parser.add_argument("--out", type=Path, help="also save the results to this JSON file")
    args, start_time = parser.parse_args(argv), time.perf_counter()
    tune_process()
    results = run_checks(args.small or jax.default_backend() == "cpu")
    machine = describe_machine() | {"minutes": round((time.perf_counter() - start_time) / 60, 1)}
    print(", ".join(f"{name}: {value}" for name, value in machine.items()))
    for title, rows in results.items():
        table = [{title: name} | row for name, row in rows.items()]
        print(f"\n{tabulate(table, 'keys', 'github', floatfmt='.4g')}")
    if args.out:
        args.out.write_text(json.dumps({"machine": machine} | results, indent=1) + "\n")
    return int(not all(row["agrees"] for row in results["agreement"].values()))


if __name__ == "__main__":
    raise SystemExit(main())
