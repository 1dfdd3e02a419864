"""Does the cascade still help a modern head, or would one larger stage do as well?

    python -m experiments.head_comparison --data DATA [--scale small]

For each of five heads and three seeds, it trains three stages, and one stage whose input is
enlarged until it has the multiply-adds of those three. All stages have the same number of steps.
The full scale trains on LSP and LSPET, and scores on LSP's test images. The small scale trains on
LSP alone, and scores on every second test image.

It completes one seed before it starts the next, and saves the results after each head. Running it
again resumes it, and several copies that run at once share the work.
Cost: hours of an accelerator; with `--scale small`, about 70 minutes of one core.
"""

import itertools
import json
import math
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
from flax import nnx
from jax.extend.core import jaxprs_in_params

import deeppose
from deeppose.config import Recipe, StageConfig
from deeppose.evaluation.score_models import select_test_images
from deeppose.networks.build_context import make_abstract_context
from deeppose.networks.network import PoseNetwork
from deeppose.skeleton import LSP
from deeppose.utils.files import write_atomically
from experiments.common import SEEDS, make_parser, save_results

PATCH_SIZE = 14  # stage 1 is DINOv2, so its input has a whole number of patches
HEADS: dict[str, dict[str, Any]] = {
    "L2": {"head": "moments", "loss": "l2"},
    "RLE": {"head": "rle", "loss": "rle", "options.rle_pooling": "moments"},
    "SimCC": {"head": "simcc", "loss": "simcc"},
    "heatmaps": {"head": "heatmap", "loss": "heatmap"},
    "mixture": {"head": "cells", "loss": "laplace"},
}

# Overrides of `quick`. The small scale trains only the heads, on cached frozen features.
SCALES: dict[str, dict[str, Any]] = {
    "full": {
        "stages": 3,
        "steps": 3000,
        "batch": 64,
        "check_every": 3000,
        "frozen": 4,
        "stage3.size": 56,
    },
    "small": {
        "stages": 3,
        "validation": 50,
        "flip_average": False,
        "steps": 200,
        "cache": 64,
        "learning_rate": 0.01,
        "rank": 0,
        "taps": 1,
        "rotation": 15,
        "scale": 0.1,
        "colour": 0.0,
        "context": "crop",
        "displacements": "normal",
        "trim": 0.6,
        "crops": 7,
        "stage1": {"size": [56, 84], "depth": 8, "frozen": 8, "shift": 0.04},
        "stage2": {
            "backbone": "resnet18",
            "size": 24,
            "depth": 4,
            "frozen": 4,
            "sigma": 1.0,
            "shift": 0.0,
            "warm_start": False,
        },
        "stage3": {"sigma": 0.8, "warm_start": True},
    },
}
# Each scale's overrides for single heads. The full scale's are the rates of `classic`, and the
# small scale's were chosen on stage 1's validation scores.
HEAD_OVERRIDES: dict[str, dict[str, dict[str, Any]]] = {
    "full": {head: {"learning_rate": 0.01, "backbone_rate": 0.1} for head in ("L2", "RLE")},
    "small": {
        "L2": {"head": "dense", "learning_rate": 0.001},
        "RLE": {"options.rle_pooling": "dense", "learning_rate": 0.001},
    },
}


def make_cascade_recipe(scale: str, head: str, seed: int) -> Recipe:
    overrides = SCALES[scale] | HEADS[head] | HEAD_OVERRIDES[scale].get(head, {})
    return deeppose.load_recipe("quick", overrides | {"seed": seed})


def make_single_stage_recipe(cascade: Recipe, cost_ratio: float) -> Recipe:
    """Return stage 1 of `cascade` with about `cost_ratio` times as many patches."""
    columns, rows = (length // PATCH_SIZE for length in cascade.stages[0].crop.input_size)
    enlarged_counts = (count * cost_ratio**0.5 for count in (columns, rows))
    grids = itertools.product(*((math.floor(x), math.ceil(x)) for x in enlarged_counts))
    grid = min(grids, key=lambda grid: abs(math.prod(grid) - cost_ratio * columns * rows))
    size = [PATCH_SIZE * count for count in grid]
    return deeppose.load_recipe(cascade.truncate_stages(1), {"size": size})


def count_multiply_adds(jaxpr: Any) -> int:
    """Count the multiply-adds of the matrix products and convolutions in `jaxpr`."""
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            shape, contracted_axes = (
                equation.invars[0].aval.shape,
                params["dimension_numbers"][0][0],
            )
            total += equation.outvars[0].aval.size * math.prod(shape[i] for i in contracted_axes)
        elif name == "conv_general_dilated":
            kernel, output_axis = equation.invars[1].aval, params["dimension_numbers"].rhs_spec[0]
            total += equation.outvars[0].aval.size * kernel.size // kernel.shape[output_axis]
        inner_counts = map(count_multiply_adds, jaxprs_in_params(params))
        total += max(inner_counts, default=0) * (params["length"] if name == "scan" else 1)
    return total


def count_stage_multiply_adds(config: StageConfig, is_refinement: bool) -> int:
    """Count the multiply-adds that one more person adds to a stage's forward pass."""
    context = make_abstract_context
    network = nnx.eval_shape(lambda: PoseNetwork(config, LSP, is_refinement, context(np.float32)))

    def apply_network(network: PoseNetwork, crops: jax.Array, transforms: jax.Array) -> Any:
        features = network.apply_frozen_layers(crops, transforms)
        return network(features, transforms, np.arange(len(LSP)))

    def count_batch(batch_size: int) -> int:
        shape = batch_size, len(LSP) if is_refinement else 1
        crops = np.zeros((*shape, *config.crop.input_size[::-1], 3), np.float32)
        transforms = np.zeros((*shape, 2, 3), np.float32)
        return count_multiply_adds(jax.make_jaxpr(apply_network)(network, crops, transforms).jaxpr)

    return count_batch(2) - count_batch(1)


def count_recipe_multiply_adds(recipe: Recipe) -> list[int]:
    """Return the cumulative multiply-adds after each stage, without flip averaging."""
    counts = (count_stage_multiply_adds(c, index > 0) for index, c in enumerate(recipe.stages))
    return list(itertools.accumulate(counts))


def load_datasets(data_directory: Path, scale: str) -> list[deeppose.Dataset]:
    """Return the data sets to train on. The first has the test split."""
    lsp = deeppose.load_dataset(data_directory / "lsp")
    if scale == "small":  # scoring would otherwise take a third of the time
        return [select_test_images(lsp, lsp.test.files[::2])]
    return [lsp, deeppose.load_dataset(data_directory / "lspet")]


def run_trial(cascade: Recipe, datasets: list[deeppose.Dataset], directory: Path) -> dict[str, Any]:
    """Train and score `cascade` and its single stage. Return the scores by the table's column."""
    costs = count_recipe_multiply_adds(cascade)
    single_stage = make_single_stage_recipe(cascade, costs[-1] / costs[0])
    costs += count_recipe_multiply_adds(single_stage)
    scores = []
    for name, recipe in ("cascade", cascade), ("single-stage", single_stage):
        model = deeppose.train(recipe, datasets, directory / name, resume=True)
        scores += deeppose.evaluate(model, datasets[0])
    columns = [*(f"stage {index + 1}" for index in range(len(cascade.stages))), "one large stage"]
    return {
        column: {
            "PCP": score["pcp"]["mean4"],
            "PDJ@0.1": score["pdj"]["0.1"]["mean"],
            "PDJ@0.2": score["pdj"]["0.2"]["mean"],
            "multiply-adds": cost,
        }
        for column, score, cost in zip(columns, scores, costs, strict=True)
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--scale", choices=SCALES, default="full", help="small suits a CPU")
    args = parser.parse_args()
    datasets = load_datasets(args.data, args.scale)
    directory = args.runs / (name := f"head_comparison_{args.scale}")
    directory.mkdir(parents=True, exist_ok=True)
    paths = {(seed, head): directory / f"{head}-{seed}.json" for seed in SEEDS for head in HEADS}
    for (seed, head), path in paths.items():
        try:
            with filelock.FileLock(path.with_suffix(".lock"), timeout=0):
                if not path.exists():
                    recipe = make_cascade_recipe(args.scale, head, seed)
                    scores = run_trial(recipe, datasets, path.with_suffix(""))
                    write_atomically(path, json.dumps(scores).encode())
        except filelock.Timeout:  # another copy is running this trial
            continue
        with filelock.FileLock(directory / "results.lock"):
            trials = [
                {"head": head, "seed": seed, "scores": json.loads(path.read_bytes())}
                for (seed, head), path in paths.items()
                if path.exists()
            ]
            print(
                f"{len(trials)} of {len(paths)}:", save_results(__file__, {"trials": trials}, name)
            )


if __name__ == "__main__":
    main()
