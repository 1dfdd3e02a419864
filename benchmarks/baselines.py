"""Worker processes for MediaPipe and YOLO, and interleaved timing of several methods."""

import argparse
import json
import subprocess
import time
import venv
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from deeppose.skeleton import LSP

MEDIAPIPE_VERSION = "0.10.14"
LIMB_JOINTS = LSP.joints[:12]  # the baselines lack the neck and head top, which PCP mean4 ignores

Runner = Callable[[Sequence[Path]], list[Any]]  # maps image paths to their results


@dataclass
class Measurement:
    """A runner's results, and the time that it took over all its passes."""

    results: list[Any] = field(default_factory=list)
    image_count: int = 0
    seconds: float = 0

    @property
    def images_per_second(self) -> float:
        return self.image_count / self.seconds


def start_mediapipe(environment_directory: Path) -> list[subprocess.Popen]:
    """Install MediaPipe in a virtual environment, and start two single-core workers."""
    python, requirement = environment_directory / "bin/python", f"mediapipe=={MEDIAPIPE_VERSION}"
    venv.create(environment_directory, with_pip=True, symlinks=True)
    subprocess.run([python, "-m", "pip", "install", "-q", requirement], check=True)
    return [_start_worker(python, "mediapipe_worker.py", *LIMB_JOINTS) for _ in range(2)]


def add_yolo_options(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--weights", type=Path, required=True, help="yolo11n-pose.pt")
    parser.add_argument(
        "--python", type=Path, required=True, help="an interpreter with ultralytics"
    )
    return parser


def start_yolo(args: argparse.Namespace, input_size: int) -> dict[str, list[subprocess.Popen]]:
    """Start YOLO's workers for each way of using two cores, and return them by row name."""

    def start_worker(runtime: str, thread_count: int) -> subprocess.Popen:
        arguments = args.weights, input_size, runtime, thread_count
        return _start_worker(args.python, "yolo_worker.py", *arguments)

    return {
        "YOLO11n-pose, PyTorch": [start_worker("PyTorch", 2)],
        "YOLO11n-pose, onnxruntime": [start_worker("onnxruntime", 2)],
        "YOLO11n-pose, onnxruntime, two processes": [
            start_worker("onnxruntime", 1) for _ in range(2)
        ],
    }


def query_workers(workers: Sequence[subprocess.Popen], paths: Sequence[Path]) -> list[Any]:
    """Divide `paths` among `workers`, and return the result for each path."""
    for worker, shard in zip(workers, np.array_split(np.array(paths), len(workers)), strict=True):
        print(json.dumps(list(map(str, shard))), file=worker.stdin, flush=True)
    return [result for worker in workers for result in read_response(worker)]


def read_response(worker: subprocess.Popen) -> list[Any]:
    """Return the next JSON list that `worker` prints, skipping its library's log lines."""
    assert worker.stdout
    return json.loads(next(line for line in worker.stdout if line.startswith("[")))


def run_interleaved(
    runners: Mapping[str, Runner], paths: Sequence[Path], chunk_size: int, min_seconds: float = 0
) -> dict[str, Measurement]:
    """Warm up each runner, and then time it on `paths`, in chunks of `chunk_size`.

    The runners alternate on each chunk, so that changes in the machine's load affect all equally.
    A runner repeats a chunk until it has spent more than `min_seconds` on it.
    """
    measurements = {name: Measurement() for name in runners}
    for runner in runners.values():
        runner(paths[: chunk_size // 4])
    for start in range(0, len(paths), chunk_size):
        chunk, seconds, results = paths[start : start + chunk_size], dict.fromkeys(runners, 0.0), {}
        while pending_names := [name for name in runners if seconds[name] <= min_seconds]:
            for name in pending_names:
                start_time = time.perf_counter()
                results[name] = runners[name](chunk)
                seconds[name] += time.perf_counter() - start_time
                measurements[name].image_count += len(chunk)
        for name, measurement in measurements.items():
            measurement.results += results[name]
            measurement.seconds += seconds[name]
    return measurements


def _start_worker(python: Path, script: str, *arguments: object) -> subprocess.Popen:
    command = list(map(str, (python, Path(__file__).with_name(script), *arguments)))
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
