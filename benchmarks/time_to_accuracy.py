"""Claim: we reach the PyTorch baseline's 10-minute score at least 5 times sooner, and at equal
time have at most half its error rate.

    python -m benchmarks.time_to_accuracy --data DATA

Runs `deeppose train` with full and shortened `quick` schedules, then the baseline for 10 minutes,
each as a separate process. Run nothing else at the same time. Finished measurements are cached in
RUNS. Needs Linux and the `peers` extra. Cost: about 25 minutes on two cores.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

import deeppose
from benchmarks.common import measure_process
from experiments.common import make_parser, save_results

SETTINGS_BY_RUN = {
    "quick": [],
    "quick-150": ["stages=1", "steps=150"],
    "quick-300": ["stages=1", "steps=300"],
}
PAPER_PCP = 0.61


def measure_deeppose(run: Path, data_directory: Path, settings: list[str]) -> dict[str, Any]:
    shutil.rmtree(run, ignore_errors=True)  # a resumed run cannot be timed
    arguments = ["-m", "deeppose", "train", *make_data_options(data_directory), "--out", run]
    arguments += ["--set", *settings] if settings else []
    with tempfile.TemporaryDirectory() as empty_cache:  # so that the time includes compilation
        cost = measure_process(arguments, DEEPPOSE_CACHE=empty_cache)
    scores = deeppose.evaluate(run, data_directory / "lsp")[-1]
    return {
        "settings": settings,
        "seconds": cost.seconds,
        "peak_gb": cost.peak_gb,
        "pcp": scores["pcp"]["mean4"],
        "pdj": scores["pdj"]["0.2"]["mean"],
    }


def measure_baseline(data_directory: Path) -> dict[str, Any]:
    script = Path(__file__).with_name("pytorch_baseline.py")
    command = [sys.executable, str(script), *make_data_options(data_directory)]
    return json.loads(subprocess.check_output(command))


def make_data_options(data_directory: Path) -> list[str]:
    return ["--data", str(data_directory / "lsp"), "--data", str(data_directory / "lspet")]


def save_plot(lines: dict[str, list[dict[str, Any]]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for name, points in lines.items():
        minutes, pcp = zip(*sorted((p["seconds"] / 60, p["pcp"]) for p in points), strict=True)
        axes.plot(minutes, pcp, "o-", label=name)
    axes.axhline(PAPER_PCP, color="grey", linestyle=":", label="the paper's figure")
    axes.set(xlabel="wall time in minutes", ylabel="PCP mean4, LSP test", xlim=0, ylim=(0, 0.9))
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    args, results = make_parser(__doc__).parse_args(), {}
    directory = args.runs / "time-to-accuracy"
    directory.mkdir(parents=True, exist_ok=True)
    for name in (*SETTINGS_BY_RUN, "baseline"):
        if not (cache_path := directory / f"{name}.json").exists():
            result = (
                measure_deeppose(directory / name, args.data, SETTINGS_BY_RUN[name])
                if name in SETTINGS_BY_RUN
                else measure_baseline(args.data)
            )
            cache_path.write_text(json.dumps(result))
        results[name] = json.loads(cache_path.read_text())
    path = save_results(__file__, results)
    lines = {
        "deeppose quick (a run for each point)": [results[name] for name in SETTINGS_BY_RUN],
        "PyTorch ResNet-18 (along one run)": results["baseline"]["curve"],
    }
    save_plot(lines, path.with_suffix(".png"))
    print(path.read_text())


if __name__ == "__main__":
    main()
