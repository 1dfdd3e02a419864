"""Claim: on a GPU, training steps and batched forward passes are twice as fast as PyTorch's best
eager setting, and as fast as `torch.compile`.

    python -m benchmarks.gpu_pytorch

The method is that of `compare_pytorch`, at a batch of 128, in bfloat16 if the device has it.
`torch.compile` covers the network and the loss, in its default mode. It needs PyTorch, but no data
and no download. --small checks the command on a CPU, with reduced networks and no code generation.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch

import deeppose
from benchmarks.common import list_supported_precisions
from benchmarks.compare_pytorch import benchmark_stage
from deeppose.data.splits import split_datasets
from deeppose.runtime.devices import tune_process
from experiments.common import save_results

BATCH_SIZE = 128
SMALL_OVERRIDES: dict[str, dict[str, Any]] = {
    "paper": {"size": 67},
    "quick": {"size": 28, "depth": 2, "frozen": 1, "taps": 1},
    "coco-resnet50": {"size": 32, "depth": 1},
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--small", action="store_true", help="reduce the networks; save nothing")
    parser.add_argument("--rows", nargs="+", choices=SMALL_OVERRIDES, help="only these recipes")
    args, results = parser.parse_args(), {}
    tune_process()
    with tempfile.TemporaryDirectory() as directory:
        dataset = deeppose.write_figures(Path(directory), 20 if args.small else 4 * BATCH_SIZE)
        split = split_datasets([deeppose.load_dataset(dataset)], 1, 0)
        for recipe in args.rows or SMALL_OVERRIDES:
            rows = benchmark_stage(
                recipe,
                1,
                list_supported_precisions()[-1],
                split,
                SMALL_OVERRIDES[recipe] | {"batch": 2} if args.small else {"batch": BATCH_SIZE},
                pretrained=False,
                compile_backend="aot_eager" if args.small else "inductor",
            )
            for workload, row in rows.items():
                results[f"{recipe}, {workload}"] = row
                print(f"{recipe}, {workload}: {row}", flush=True)
            if not args.small:  # after each recipe, so that a time limit loses only the others
                save_results(__file__, results, torch=torch.__version__)


if __name__ == "__main__":
    main()
