"""The time and peak memory of every command and of its Python call, cold and warm.

    python -m benchmarks.command_latency --data DATA [--only TEXT]

A cold run is a new process with an empty deeppose cache, but with the backbone already downloaded.
Needs the `tfds` extra. Cost: about 30 minutes on two cores.
"""

import json
import shlex
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks.common import ProcessCost, make_image_directory, measure_process
from experiments.common import load_saved_results, make_parser, save_results

MAX_REPEATED_SECONDS = 6  # a warm command that is faster is run five times, for the median

IMAGE_DIRECTORIES = {
    "1 thumbnail": "small1",
    "100 thumbnails": "small100",
    "1 photo of 12 MP": "large1",
    "100 photos of 12 MP": "large100",
}
PREDICTION_FILE = "data/published-predictions/cpm16_lsp_pc.mat"
# Each case's command line, and the equivalent Python call.
CASES = {
    "--help": ("--help", "__doc__"),
    "score, LSP": (
        f"score {PREDICTION_FILE} --data data/lsp",
        f"score('{PREDICTION_FILE}', 'data/lsp')",
    ),
    **{
        f"predict, {name}": (f"predict {directory} --out out/a.json", f"predict('{directory}')")
        for name, directory in IMAGE_DIRECTORIES.items()
    },
    "predict, 100 photos of 12 MP, drawn": (
        "predict large100 --out out/a.json --draw out/drawn",
        "predict('large100', draw='out/drawn')",
    ),
    "evaluate, LSP, effort fast": (
        "evaluate --data data/lsp --effort fast",
        "evaluate(None, 'data/lsp', effort='fast')",
    ),
    "classify, training on 100 thumbnails": (
        "classify classes --box image --out out/a.safetensors",
        "train_classifier('classes', box='image')",
    ),
    "train, 5 steps a stage of quick": (
        "train --data data/lsp --out out/run --set steps=5",
        "train('quick', 'data/lsp', 'out/run', {'steps': 5})",
    ),
    "sweep, 2 cells of 5 steps": (
        "sweep --recipe demo --data data/lsp --out out/s --grid seed=0,1 --set stages=1 steps=5",
        "sweep('demo', 'data/lsp', 'out/s', {'seed': [0, 1]}, {'stages': 1, 'steps': 5})",
    ),
    "report, a file of predictions": (
        f"report {PREDICTION_FILE} --data data/lsp --out out/report",
        f"report('{PREDICTION_FILE}', 'data/lsp', 'out/report')",
    ),
    "inspect, LSPET": ("inspect data/lspet --out out/a.png", "inspect('data/lspet')"),
    "prepare, LSP": ("prepare lsp --source data/lsp", "prepare('lsp', 'data/lsp')"),
    "export to .jax": ("export --out out/a.jax", "export(None, 'out/a.jax')"),
    "demo": ("demo --out out/demo", "demo('out/demo')"),
}

CALL_TWICE_SCRIPT = """import shutil, time, deeppose
for _ in range(2):
    shutil.rmtree("out", ignore_errors=True)
    start_time = time.perf_counter()
    deeppose.{}
    print(time.perf_counter() - start_time)"""


def link_inputs(working_directory: Path, data_directory: Path, runs_directory: Path) -> None:
    """Create the input paths that CASES refer to, in `working_directory`."""
    (working_directory / "data").symlink_to(data_directory.resolve())
    for name in IMAGE_DIRECTORIES.values():
        image_count, is_large = int(name[5:]), name.startswith("large")
        target = make_image_directory(data_directory, runs_directory, image_count, is_large)
        (working_directory / name).symlink_to(target)
    for index, path in enumerate(sorted((working_directory / "small100").iterdir())):
        class_directory = working_directory / "classes" / "ab"[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / path.name).symlink_to(path)


def measure_case(command: str, call: str, working_directory: Path) -> dict[str, float]:
    cache_directory, output_directory = working_directory / "cache", working_directory / "out"

    def run_python(*arguments: str) -> ProcessCost:
        shutil.rmtree(output_directory, ignore_errors=True)
        return measure_process(
            arguments,
            working_directory,
            DEEPPOSE_CACHE=cache_directory,
            TFDS_DATA_DIR=output_directory / "tfds",
        )

    shutil.rmtree(cache_directory, ignore_errors=True)
    arguments = "-m", "deeppose", *shlex.split(command)
    cold_cost, *warm_costs = (run_python(*arguments) for _ in range(2))
    if warm_costs[0].seconds < MAX_REPEATED_SECONDS:
        warm_costs += [run_python(*arguments) for _ in range(4)]
    call_cost = run_python("-c", CALL_TWICE_SCRIPT.format(call))
    first_seconds, second_seconds = map(float, call_cost.stdout.split()[-2:])
    return {
        "command, cold": cold_cost.seconds,
        "command, warm": statistics.median(cost.seconds for cost in warm_costs),
        "call, first": first_seconds,
        "call, again": second_seconds,
        "GB, cold": cold_cost.peak_gb,
        "GB, warm": warm_costs[0].peak_gb,
        "GB, calls": call_cost.peak_gb,
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--only", default="", help="measure only the cases whose name has this text"
    )
    args = parser.parse_args()
    results = dict.fromkeys(CASES) | load_saved_results(__file__)
    with tempfile.TemporaryDirectory() as directory:
        link_inputs(Path(directory), args.data, args.runs)
        for name in (name for name in CASES if args.only in name):
            results[name] = measure_case(*CASES[name], Path(directory))
            print(name, json.dumps(results[name]))
            save_results(__file__, results)


if __name__ == "__main__":
    main()
