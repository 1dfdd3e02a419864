"""Command-line options, training and result files, shared by the experiments and benchmarks."""

import argparse
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

import deeppose
from deeppose.data import DatasetSource
from deeppose.reports.results import ReportResults
from deeppose.reports.sources import Sources
from deeppose.runtime.devices import has_bfloat16
from deeppose.training.sweeps import CACHE_DIRECTORY, Grid, SweepTrial
from experiments.report_parsing import parse_report

SEEDS = [0, 1, 2]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options --data and --runs."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the directory of data sets")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="the directory for runs")
    return parser


def run_sweep(
    args: argparse.Namespace,
    name: str,
    recipe: str,
    grid: Grid | Sequence[Grid],
    overrides: Mapping[str, Any] | None = None,
    data: Sequence[DatasetSource] = (),
) -> list[SweepTrial]:
    """Train `grid` in RUNS/`name`, by default on LSP and LSPET. All sweeps share RUNS/stages."""
    data, store = data or [args.data / "lsp", args.data / "lspet"], args.runs / "stages"
    return deeppose.sweep(recipe, data, args.runs / name, grid, overrides, store=store)


def train_recipe(
    args: argparse.Namespace,
    recipe: str,
    overrides: Mapping[str, Any] | None = None,
    data: Sequence[DatasetSource] = (),
) -> Path:
    """Train `recipe`, reusing finished stages, and return its run directory."""
    return run_sweep(args, "latest", recipe, {}, overrides, data)[0].run


def train_variants(
    args: argparse.Namespace, name: str, recipe: str, variants: Mapping[str, Mapping[str, Any]]
) -> dict[str, list[Path]]:
    """Train `recipe` with each variant's overrides and all SEEDS. Return the runs by variant."""
    grids = [
        {"seed": SEEDS} | {key: [value] for key, value in overrides.items()}
        for overrides in variants.values()
    ]
    trials = iter(run_sweep(args, name, recipe, grids))
    return {variant: [next(trials).run for _ in SEEDS] for variant in variants}


def get_pose_cache_directory(args: argparse.Namespace) -> Path:
    return args.runs / "stages" / CACHE_DIRECTORY


def write_report(
    args: argparse.Namespace,
    name: str,
    sources: Sources,
    data: DatasetSource,
    baseline: str | None = None,
) -> ReportResults:
    """Write a report to RUNS/reports/`name`, and save its results without the learning curves."""
    directory, cache_directory = args.runs / "reports" / name, get_pose_cache_directory(args)
    results = deeppose.report(sources, data, directory, baseline, cache=cache_directory)
    for entry in results["entries"].values():
        entry.pop("learning", None)
    print((directory / "tables.md").read_text(encoding="utf-8"))
    save_results(__file__, results, name)
    return parse_report(results)


def measure_median_seconds(function: Callable[[], Any], repeat_count: int = 9) -> float:
    """Return the median duration of `function`, after one untimed call that compiles it."""
    durations = []
    for _ in range(repeat_count + 1):
        start_time = time.perf_counter()
        jax.block_until_ready(function())
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:])


def describe_machine() -> dict[str, Any]:
    """Return the commit, hardware and library versions of this process."""
    return {
        "commit": get_commit(),
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "bfloat16": has_bfloat16(),
        "python": platform.python_version(),
        "jax": jax.__version__,
    }


def get_commit() -> str:
    """Return the short hash of HEAD, with ", edited" if the package has uncommitted changes."""

    def run_git(*arguments: str) -> str:
        command, repository = ["git", *arguments], Path(__file__).parents[1]
        return subprocess.run(command, cwd=repository, capture_output=True, text=True).stdout

    if not (commit := shutil.which("git") and run_git("rev-parse", "--short", "HEAD").strip()):
        return "unknown"
    return f"{commit}, edited" if run_git("status", "--short", "deeppose") else commit


def save_results(
    script: str, results: dict[str, Any], name: str | None = None, **library_versions: str
) -> Path:
    """Write `results` and the machine's description to results/`name`.json beside `script`.

    `name` defaults to the stem of `script`. Returns the file's path.
    """
    path = _get_results_path(script, name)
    path.parent.mkdir(exist_ok=True)
    rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 5))
    text = json.dumps({"machine": describe_machine() | library_versions} | rounded, indent=1)
    # Put each list of numbers on one line.
    path.write_text(re.sub(r'\[[^"\[{]*?\]', lambda match: "".join(match[0].split()), text) + "\n")
    return path


def load_saved_results(script: str) -> dict[str, Any]:
    """Return what `script` last passed to `save_results`, or an empty dictionary."""
    results = json.loads(path.read_text()) if (path := _get_results_path(script)).exists() else {}
    return {name: value for name, value in results.items() if name != "machine"}


def _get_results_path(script: str, name: str | None = None) -> Path:
    return Path(script).parent / "results" / f"{name or Path(script).stem}.json"
