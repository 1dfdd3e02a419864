"""Claim: start-up needs the cache of traced functions, even with JAX's compilation cache warm.

    python -m benchmarks.startup_latency --data DATA

Times the process `deeppose predict --box image` on one image, alternately with and without that
cache, after one run of each that fills the caches. Cost: about a minute on two cores.
"""

import os
import statistics
import tempfile

from benchmarks.common import measure_process
from experiments.common import make_parser, save_results

# The script imports JAX before `cli.run` can configure the process, so it repeats that here.
LAUNCH_SCRIPT = """import gc; gc.set_threshold(100_000)
from deeppose import cli
from deeppose.models import serialisation
{patch}
cli.run()"""
PATCHES = {
    "both caches": "",
    "compilation cache only": (
        "serialisation.CachedCompiledModule = "
        "lambda key, make_module: serialisation.CompiledModule(make_module())"
    ),
}


def get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("JAX_") and "CACHE" in name]:
        del os.environ[name]
    argv = ["predict", args.data / "lsp/images/im1001.jpg", "--box", "image", "--force", "--out"]
    wall_seconds: dict[str, list[float]] = {name: [] for name in PATCHES}
    cpu_seconds: dict[str, list[float]] = {name: [] for name in PATCHES}
    with tempfile.TemporaryDirectory() as directory:
        for name, patch in [*PATCHES.items()] * (1 + args.repeats):
            arguments = ["-c", LAUNCH_SCRIPT.format(patch=patch), *argv, f"{directory}/poses.json"]
            start_cpu_seconds = get_child_cpu_seconds()
            cost = measure_process(arguments, DEEPPOSE_CACHE=directory, OPENBLAS_NUM_THREADS=1)
            wall_seconds[name].append(cost.seconds)
            cpu_seconds[name].append(get_child_cpu_seconds() - start_cpu_seconds)
    results = {
        name: {
            "wall_seconds": statistics.median(wall_seconds[name][1:]),
            "cpu_seconds": statistics.median(cpu_seconds[name][1:]),
        }
        for name in PATCHES
    }
    print(save_results(__file__, results).read_text())


if __name__ == "__main__":
    main()
