"""The input pipeline's memory, throughput and host time at COCO's scale.

    python -m benchmarks.input_pipeline --data DATA --coco256 DIR --coco DIR [--baseline CHECKOUT]

No network runs, except in `startup`. Times are the CPU time of all threads, unless named otherwise.

resident   the cache's size for COCO-256, LSP and LSPET, computed from its plan
sharded    its size on each of four simulated devices, for COCO at full resolution
streamed   the cost of an example that is not cached, including the device's share
host       the host's time for a step of 128 once the images are cached, for every sampler
startup    a whole run of two `demo` steps on COCO-256, with a cold and a warm compilation cache,
           and a cold run of the code in `--baseline`

To measure the older pipeline, run this file by its path, with a checkout of commit 3cb42a1 as
PYTHONPATH and `--only streamed host --name input_pipeline_before`.
Cost: about four minutes, two more for a baseline, and 4 GB of memory.
"""

import os
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import deeppose
from benchmarks.common import make_isotropic_displacements, measure_process
from deeppose.data.splits import Split
from deeppose.runtime.devices import Devices, tune_process
from deeppose.training import device_image_cache
from deeppose.training.detection.datasets import make_detector_dataset, make_localiser_dataset
from deeppose.training.detection.sampling import DetectorSampler, LocaliserSampler
from deeppose.training.device_image_cache import DeviceImageCache
from deeppose.training.pose_sampling import PoseSampler
from experiments.common import make_parser, save_results

BATCH_SIZE, BLOCK_LENGTH = 128, 20
WARM_ROW_COUNT, FIRST_HOST_STEP, HOST_STEP_COUNT = 256, 128, 384
# A pass is as long as the shuffle's window, and three are shorter than an epoch of these rows. So
# after the first pass, examples share a decoding as often as they do with the whole data set.
STREAMED_STEP_COUNT, STREAMED_ROW_COUNT = 8, 4096
UNLIMITED_GB = 1000
STORE_MODULE = "deeppose.training.image_store"
HAS_BLOCKS = hasattr(DeviceImageCache, "iterate_blocks")

Results = dict[str, dict[str, float]]
load_dataset = cache(deeppose.load_dataset)


def load_config(recipe: str, stage_number: int = 1) -> Any:
    overrides = {"batch": BATCH_SIZE, "steps": 100_000}
    return deeppose.load_recipe(recipe, overrides).stages[stage_number - 1]


def make_pose_sampler(
    directories: list[Path],
    recipe: str = "paper",
    stage_number: int = 1,
    row_count: int | None = None,
    device_count: int = 1,
) -> PoseSampler:
    """Return a sampler of the first `row_count` training poses, in the first data set's joints."""
    datasets = list(map(load_dataset, directories))
    skeleton = datasets[0].skeleton
    instances = deeppose.People.join(
        [(data.pool or data.test).convert_skeleton(data.skeleton, skeleton) for data in datasets]
    )
    instances = instances.take(range(len(instances))[:row_count])
    previous = make_isotropic_displacements(len(skeleton), 0.04) if stage_number > 1 else None
    split = Split(skeleton, instances, instances, np.ones(len(instances)))
    config = load_config(recipe, stage_number)
    return PoseSampler(split, config, (0, stage_number), previous, Devices(device_count))


def make_box_sampler(directory: Path, recipe: str, row_count: int) -> Any:
    is_detector, config = recipe == "detector", load_config(recipe)
    make_dataset = make_detector_dataset if is_detector else make_localiser_dataset
    dataset = make_dataset(load_dataset(directory))
    boxes = (dataset.train or dataset.test)[:row_count]
    arguments = boxes, np.ones(len(boxes)), config, (0, 1), Devices(1)
    if is_detector:
        return DetectorSampler(*arguments, *([] if HAS_BLOCKS else [(20, 15)]))
    return LocaliserSampler(*arguments)


def create_cache(sampler: Any, gigabytes: float, block_length: int = 1) -> Any:
    """Return a cache that holds planes and not pyramids, as it does on an accelerator."""
    with mock.patch.dict(os.environ, DEEPPOSE_IMAGE_GB=str(gigabytes)):
        if not HAS_BLOCKS:
            return DeviceImageCache(sampler)
        with mock.patch.multiple(device_image_cache, MIN_USES_TO_KEEP=np.inf, ALWAYS_KEPT_PIXELS=0):
            return DeviceImageCache(sampler, block_length)


def iterate_steps(image_cache: Any, steps: range) -> Iterator[Any]:
    if not HAS_BLOCKS:
        return image_cache.iterate_batches(steps)
    bounds = pairwise([*steps[:: image_cache.max_block_length], steps.stop])
    return image_cache.iterate_blocks(range(*pair) for pair in bounds)


def run_steps(image_cache: Any, steps: range) -> tuple[float, float, int]:
    """Return the CPU seconds and the wall-clock seconds of `steps`, and the bytes transferred."""
    module = sys.modules[STORE_MODULE] if HAS_BLOCKS else device_image_cache
    write_chunk, sent_sizes = module._write_chunk, []

    def write_counted_chunk(target: jax.Array, chunk: Any, offset: int) -> jax.Array:
        sent_sizes.append(chunk.nbytes)
        return write_chunk(target, chunk, offset)

    with mock.patch.object(module, "_write_chunk", write_counted_chunk):
        start_cpu, start_wall = time.process_time(), time.perf_counter()
        for inputs in iterate_steps(image_cache, steps):
            leaves = jax.tree.leaves(inputs)
            sent_sizes.append(sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray)))
            inputs[0].pixels.block_until_ready()
    return time.process_time() - start_cpu, time.perf_counter() - start_wall, sum(sent_sizes)


def measure_resident(args: Namespace) -> Results:
    sampler = make_pose_sampler([args.coco256, args.data / "lsp", args.data / "lspet"])
    if HAS_BLOCKS:
        size = create_cache(sampler, UNLIMITED_GB).cached_bytes
    else:
        size = 4 * int(create_cache(sampler, 0)._pixel_counts.sum())
    return {"COCO-256, LSP and LSPET": {"poses": len(sampler.repeats), "GB": size / 1e9}}


def measure_sharded(args: Namespace) -> Results:
    results = {}
    for device_count in (1, 4) if HAS_BLOCKS else ():
        sampler = make_pose_sampler([args.coco], device_count=device_count)
        image_cache = create_cache(sampler, UNLIMITED_GB)
        pages = image_cache.store.pages
        results[f"COCO, {device_count} device(s)"] = {
            "MB an image": image_cache.cached_bytes / len(set(sampler.image_paths)) / 1e6,
            "share on each device": pages.addressable_shards[0].data.nbytes / pages.nbytes,
        }
    return results


def measure_streamed(args: Namespace) -> Results:
    example_count, results = STREAMED_STEP_COUNT * BATCH_SIZE, {}
    passes = [range(i * STREAMED_STEP_COUNT, (i + 1) * STREAMED_STEP_COUNT) for i in range(3)]
    samplers = {
        "COCO-256": make_pose_sampler([args.coco256], row_count=STREAMED_ROW_COUNT),
        "COCO": make_pose_sampler([args.coco], row_count=STREAMED_ROW_COUNT),
        "COCO, detector": make_box_sampler(args.coco, "detector", STREAMED_ROW_COUNT),
        "LSPET": make_pose_sampler([args.data / "lspet"], row_count=STREAMED_ROW_COUNT),
    }
    # FLIC's sample has fewer images than a batch, which would inflate the older pipeline's rate.
    if (flic := args.data / "flic").exists():
        samplers["FLIC"] = make_pose_sampler([flic], "paper-flic", row_count=STREAMED_ROW_COUNT)
    for name, sampler in samplers.items():
        image_cache = create_cache(sampler, 0)
        run_steps(image_cache, passes[0] if HAS_BLOCKS else range(1))  # compiles
        cpu_seconds, seconds, size = run_steps(image_cache, passes[1])
        with skip_pyramids():
            host_seconds = run_steps(image_cache, passes[2])[0] if HAS_BLOCKS else cpu_seconds
        results[name] = {
            "images a second": example_count / seconds,
            "images a CPU second": example_count / cpu_seconds,
            "images a host CPU second": example_count / host_seconds,
            "MB an example": size / example_count / 1e6,
        }
    return results


def skip_pyramids() -> Any:
    """Return a context that skips the work that an accelerator would do."""
    if not HAS_BLOCKS:
        return nullcontext()
    return mock.patch.object(sys.modules[STORE_MODULE], "_build_pyramids", lambda x, *_: x)


def measure_host(args: Namespace) -> Results:
    samplers = {
        f"{recipe}, stage {number}": make_pose_sampler(
            [args.coco256], recipe, number, WARM_ROW_COUNT
        )
        for recipe in ("paper", "everyday")
        for number in (1, 2)
    }
    for recipe in "detector", "localiser":
        samplers[recipe] = make_box_sampler(args.coco256, recipe, WARM_ROW_COUNT)
    results, step_count = {}, HOST_STEP_COUNT if HAS_BLOCKS else BLOCK_LENGTH
    steps = range(FIRST_HOST_STEP, FIRST_HOST_STEP + step_count)
    for name, sampler in samplers.items():
        # Repeats lengthen an epoch, so that shuffling is as rare as with the whole data set.
        sampler.repeats = sampler.repeats * 500
        sampler.__post_init__()
        image_cache = create_cache(sampler, 1, BLOCK_LENGTH)
        with skip_pyramids():
            run_steps(image_cache, range(2 * BLOCK_LENGTH))
            seconds = run_steps(image_cache, steps)[0]
        results[name] = {"ms a step": 1e3 * seconds / step_count}
    return results


def measure_startup(args: Namespace) -> Results:
    checkout, results = Path(deeppose.__file__).parents[1], {}
    runs = {"cold compilation cache": checkout, "warm compilation cache": checkout}
    if args.baseline:
        runs["baseline, cold compilation cache"] = args.baseline.resolve()
    for path in args.coco256.rglob("*.jpg"):  # so that no run waits for the disk
        path.read_bytes()
    with tempfile.TemporaryDirectory() as directory:
        for index, (name, source) in enumerate(runs.items()):
            command = ["-m", "deeppose", "train", "--recipe", "demo", "--set", "steps=2"]
            command += ["--data", args.coco256.resolve(), "--out", f"run{index}"]
            cache_directory = Path(directory, "cache" if source == checkout else "baseline-cache")
            start = os.times()
            cost = measure_process(
                command, Path(directory), PYTHONPATH=source, DEEPPOSE_CACHE=cache_directory
            )
            results[name] = {"s": cost.seconds, "CPU s": sum(os.times()[2:4]) - sum(start[2:4])}
    return results


MEASUREMENTS = {
    "resident": measure_resident,
    "sharded": measure_sharded,
    "streamed": measure_streamed,
    "host": measure_host,
    "startup": measure_startup,
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--coco256", type=Path, help="by default, DATA/coco256")
    parser.add_argument("--coco", type=Path, help="any part of COCO; by default, DATA/coco")
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, help="saves only with --name")
    parser.add_argument("--baseline", type=Path, help="another checkout, to time its start-up too")
    parser.add_argument("--name", help="of the results file")
    args, results = parser.parse_args(), {}
    args.coco256, args.coco = args.coco256 or args.data / "coco256", args.coco or args.data / "coco"
    jax.config.update("jax_num_cpu_devices", 4)
    tune_process()
    for name in args.only or MEASUREMENTS:
        results[name] = MEASUREMENTS[name](args)
        for case, figures in results[name].items():
            print(name, case, {key: round(value, 3) for key, value in figures.items()}, flush=True)
    if args.name or not args.only:
        save_results(__file__, results, args.name)


if __name__ == "__main__":
    main()
