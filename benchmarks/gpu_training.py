"""Claims: on a GPU, `quick` trains in 3 minutes, the full `paper` recipe in 30, and the paper's
method reaches a PCP mean4 of 0.61 from random weights.

    python -m benchmarks.gpu_training quick --data DATA
    python -m benchmarks.gpu_training paper --data DATA --minutes 10
    python -m benchmarks.gpu_training paper-large --data DATA

Each trains on LSP and LSPET with an empty compilation cache, scores every stage on LSP, and writes
a report with learning curves to RUNS. With --minutes, a short trial measures the speed, and all
stages are shortened in proportion so that the trial and the run fit; scoring is additional.
--small checks the command on a CPU, with a tiny network, on the one data set that --data names.
"""

import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import deeppose
from deeppose.config import Recipe
from deeppose.runtime.devices import tune_process
from deeppose.training.loop import LOG_INTERVAL
from deeppose.training.run import read_log
from experiments.common import make_parser, save_results

LARGE_OVERRIDES = {
    "stage1": {"size": [192, 256], "batch": 128, "steps": 30_000},
    "stage2": {"size": 96, "batch": 64, "steps": 15_000},
    "stage3": {"size": 96, "batch": 64, "steps": 7_500},
}
CASES: dict[str, tuple[str, dict[str, Any]]] = {  # each one's recipe and overrides
    "quick": ("quick", {}),
    "paper": ("paper", {}),
    "paper-large": ("paper-small", LARGE_OVERRIDES),
}
SMALL_OVERRIDES = {
    "stages": 1,
    "steps": 80,
    "batch": 4,
    "size": 16,
    "depth": 1,
    "optimiser": "adam",
}
PAPER_PCP = 0.54, 0.60, 0.61  # mean4 after each stage, as published
TRIAL_STEP_COUNT = 600  # its first half covers compilation and the first epoch's decoding
MIN_STEP_COUNT = 2 * LOG_INTERVAL  # the speed is measured between two log entries


class RunTiming(NamedTuple):
    seconds: float
    step_counts: np.ndarray  # one for each stage
    seconds_per_step: np.ndarray  # in the second half of each stage, validation included

    def project_seconds(self, step_counts: np.ndarray) -> float:
        """Return the duration of the same run with other `step_counts`."""
        return self.seconds + float(self.seconds_per_step @ (step_counts - self.step_counts))


def measure_training(
    recipe: Recipe, step_counts: np.ndarray, data: list[Path], run_directory: Path
) -> RunTiming:
    """Train `recipe` with each stage's length replaced by `step_counts`."""
    times: dict[str, dict[int, float]] = {}  # by stage and step

    def record_time(step: int, metrics: dict[str, float]) -> None:
        if (name := next(iter(metrics))).endswith("/loss"):
            times.setdefault(name, {})[step] = time.perf_counter()

    overrides = {f"stage{index}.steps": int(count) for index, count in enumerate(step_counts, 1)}
    start_time = time.perf_counter()
    deeppose.train(recipe, data, run_directory, overrides, on_log=record_time)
    seconds, seconds_per_step = time.perf_counter() - start_time, []
    for time_by_step in times.values():
        *earlier_steps, last_step = time_by_step
        middle_step = earlier_steps[len(earlier_steps) // 2]
        duration = time_by_step[last_step] - time_by_step[middle_step]
        seconds_per_step.append(duration / (last_step - middle_step))
    return RunTiming(seconds, step_counts, np.array(seconds_per_step))


def fit_step_counts(trial: RunTiming, full_counts: np.ndarray, seconds: float) -> np.ndarray:
    """Return the largest fraction of `full_counts` that fits in what `trial` left of `seconds`."""
    overhead_seconds = trial.project_seconds(0 * full_counts)
    fraction = (seconds - trial.seconds - overhead_seconds) / (trial.seconds_per_step @ full_counts)
    step_counts = (fraction * full_counts // LOG_INTERVAL * LOG_INTERVAL).astype(int)
    return step_counts.clip(MIN_STEP_COUNT, full_counts)


def run_case(
    recipe: Recipe, data: list[Path], directory: Path, minutes: float | None
) -> dict[str, Any]:
    """Train `recipe` for at most about `minutes`, and return its times, scores and curves."""
    step_counts = full_counts = np.array([stage.step_count for stage in recipe.stages])
    compile_seconds = 0.0
    if minutes is not None:
        trial = measure_training(
            recipe, full_counts.clip(max=TRIAL_STEP_COUNT), data, directory / "trial"
        )
        step_counts = fit_step_counts(trial, full_counts, 60 * minutes)
    timing = measure_training(recipe, step_counts, data, run_directory := directory / "run")
    if minutes is not None:  # only the trial compiled
        compile_seconds = max(trial.seconds - timing.project_seconds(trial.step_counts), 0)
    deeppose.report(run_directory, data[0], directory / "report")
    return {
        "steps": step_counts.tolist(),
        "minutes": (timing.seconds + compile_seconds) / 60,
        "minutes at full length": (timing.project_seconds(full_counts) + compile_seconds) / 60,
        "ms a step": (1000 * timing.seconds_per_step).tolist(),
        "PCP mean4": [
            scores["pcp"]["mean4"] for scores in deeppose.evaluate(run_directory, data[0])
        ],
        "the paper's PCP mean4": PAPER_PCP,
        "validation": [entry for entry in read_log(run_directory) if "validation" in entry],
    }


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--minutes", type=float, help="shorten the stages to fit this time")
    parser.add_argument("--small", action="store_true", help="use a tiny network; save no results")
    args = parser.parse_args(argv)
    recipe, data = deeppose.load_recipe(*CASES[args.case]), [args.data / "lsp", args.data / "lspet"]
    if args.small:
        recipe, data = deeppose.load_recipe("demo", SMALL_OVERRIDES), [args.data]
    args.runs.mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix=f"{args.case}-", dir=args.runs))
    with mock.patch.dict(os.environ, DEEPPOSE_CACHE=str(directory / "cache")):
        tune_process()
        results = run_case(recipe, data, directory, args.minutes)
    if not args.small:
        save_results(__file__, results, f"gpu_{args.case.replace('-', '_')}")
    print(json.dumps(results | {"report": str(directory / "report")}, indent=1))


if __name__ == "__main__":
    main()
