"""Claim: with several steps a dispatch, dispatching costs the host well under 0.5 ms a step of 128.

    python -m benchmarks.dispatch --data DATA

The network is almost free, and has `paper`'s batch and optimiser. The time is the CPU time of the
dispatching thread; `input_pipeline` measures the sampling that precedes it. Cost: half a minute.
"""

import statistics
import time

import jax
import numpy as np
from flax import nnx

import deeppose
from benchmarks.common import make_dispatch
from deeppose.data.splits import split_datasets
from deeppose.networks.build_context import BuildContext
from deeppose.networks.network import PoseNetwork
from deeppose.runtime.devices import Devices, tune_process
from deeppose.training.loop import ACCELERATOR_BLOCK_LENGTH
from deeppose.training.pose_sampling import PoseSampler, compute_pose_losses
from deeppose.training.step import Trainer
from experiments.common import make_parser, save_results

OVERRIDES = {"backbone": "resnet-mini", "depth": 1, "size": 8, "dropout": 0.0}
REPEAT_COUNT = 9


def main() -> None:
    args, results = make_parser(__doc__).parse_args(), {}
    tune_process()
    split = split_datasets([deeppose.load_dataset(args.data / "lsp")], 1, 0)
    config = deeppose.load_recipe("paper", OVERRIDES).stages[0]
    network = PoseNetwork(config, split.skeleton, False, BuildContext(np.float32, nnx.Rngs(0)))
    trainer = Trainer(network, Devices(1), jax.random.key(0), compute_pose_losses)
    images, batch = PoseSampler(split, config, (0, 1)).load_batch(0)
    for block_length in 1, ACCELERATOR_BLOCK_LENGTH:
        dispatch_steps, durations = make_dispatch(trainer, images, batch, block_length), []
        for _ in range(REPEAT_COUNT):  # the median ignores the first call, which compiles
            start_time = time.thread_time()
            losses = dispatch_steps()
            durations.append(time.thread_time() - start_time)
            losses.block_until_ready()
        milliseconds = 1000 * statistics.median(durations) / block_length
        results[f"blocks of {block_length}"] = {"ms a step": milliseconds}
    print(save_results(__file__, results).read_text())


if __name__ == "__main__":
    main()
