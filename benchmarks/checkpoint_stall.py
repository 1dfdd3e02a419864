"""Claim: a checkpoint of `paper` (470 MB) stalls training only for a copy on the device.

    python -m benchmarks.checkpoint_stall --data DATA

The stall is the time from a validation step's loss to the next dispatch, with a validation that
does nothing. To compare another version, run this file by its path with that version's directory as
PYTHONPATH, and name its row with --row. Cost: about a minute.
"""

import functools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import deeppose
from deeppose.data.splits import split_datasets
from deeppose.networks.network import PoseNetwork
from deeppose.runtime.devices import Devices, tune_process
from deeppose.training import loop
from deeppose.training.pose_sampling import PoseSampler, compute_pose_losses
from deeppose.training.run import Run
from experiments.common import load_saved_results, make_parser, save_results

OVERRIDES = {"stages": 1, "batch": 1, "steps": 5, "check_every": 1}
WRITE_TIMEOUT_SECONDS = 120


def measure_checkpoints(data_directory: Path, run_directory: Path) -> dict[str, float]:
    """Return the median seconds from a validation step to the next dispatch, and to its file."""
    recipe, loss_times = deeppose.load_recipe("paper", OVERRIDES), dict[int, float]()
    split = split_datasets([deeppose.load_dataset(data_directory)], 1, 0)

    def record_time(step: int, _: object) -> None:
        loss_times.setdefault(step, time.perf_counter())

    run = Run(run_directory, Devices(1), [], on_log=record_time)
    make_network = functools.partial(PoseNetwork, recipe.stages[0], split.skeleton, False)
    trainer, _ = loop.create_stage_trainer(
        run, recipe, 1, make_network, compute_pose_losses, lambda _: None
    )
    run_step, stall_seconds, write_seconds = trainer.run_step, [], []

    def run_timed_step(inputs: Any, batch: Any, step: int) -> Any:
        if start_time := loss_times.get(step - 1):
            stall_seconds.append(time.perf_counter() - start_time)
            # In a real run, the 1,000 steps between checkpoints leave time for the write.
            while not (run_directory / f"checkpoints/stage1-step{step - 1}").exists():
                if time.perf_counter() - start_time > WRITE_TIMEOUT_SECONDS:
                    raise TimeoutError(f"the checkpoint of step {step - 1} was not written")
                time.sleep(0.01)
            write_seconds.append(time.perf_counter() - start_time)
        return run_step(inputs, batch, step)

    trainer.run_step = run_timed_step  # type: ignore[method-assign]
    loop.fit_stage(trainer, PoseSampler(split, recipe.stages[0], (0, 1)), lambda _: {}, run, 0)
    return {  # the first checkpoint also compiles
        "seconds stalled": statistics.median(stall_seconds[1:]),
        "seconds until written": statistics.median(write_seconds[1:]),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--row", default="written in the background", help="the result's name")
    args = parser.parse_args()
    tune_process()
    args.runs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.runs) as directory:
        row = measure_checkpoints(args.data / "lsp", Path(directory))
    print(save_results(__file__, load_saved_results(__file__) | {args.row: row}).read_text())


if __name__ == "__main__":
    main()
