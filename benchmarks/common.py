"""Measuring a process's time and memory, and making the inputs of the benchmarks."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image, ImageOps

from deeppose.config import Precision
from deeppose.data.images.pyramids import ImagePyramids
from deeppose.runtime.devices import has_bfloat16
from deeppose.training.batch import TrainingBatch
from deeppose.training.displacements import DisplacementModel
from deeppose.training.step import Trainer

THUMBNAIL_SIZE, LARGE_IMAGE_SIZE = 160, (4000, 3000)
DISTINCT_LARGE_IMAGE_COUNT = 20

# A child's peak memory starts at its parent's, so a small intermediate process starts the command.
_MONITOR_SCRIPT = """import json, os, subprocess, sys, time
start_time = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, text=True)
stdout, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
seconds, peak_gb = time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9
print(json.dumps({"seconds": seconds, "peak_gb": peak_gb, "stdout": stdout}))
sys.exit(status != 0)"""


class ProcessCost(NamedTuple):
    seconds: float
    peak_gb: float
    stdout: str


def measure_process(
    arguments: Sequence[object], working_directory: Path | None = None, **variables: object
) -> ProcessCost:
    """Run Python with `arguments` and the additional environment `variables`."""
    command = [sys.executable, "-c", _MONITOR_SCRIPT, sys.executable, *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    process = subprocess.run(
        command, cwd=working_directory, env=environment, capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(f"{arguments} failed:\n{process.stderr}")
    return ProcessCost(**json.loads(process.stdout))


def add_rows_option(
    parser: argparse.ArgumentParser, names: Sequence[str]
) -> argparse.ArgumentParser:
    parser.add_argument(
        "--rows", nargs="+", choices=names, default=names, help="the rows to measure (default: all)"
    )
    return parser


def make_image_directory(
    data_directory: Path, runs_directory: Path, image_count: int, is_large: bool = False
) -> Path:
    """Return a directory of LSPET's images as thumbnails or, if `is_large`, at 12 megapixels.

    Noise is added to the large images, so that their files are as large as a camera's.
    """
    root, rng = runs_directory.resolve() / "images", np.random.default_rng(0)
    image_directory = root / ("large" if is_large else "small")
    link_directory = root / f"{image_count}-{is_large}"
    image_directory.mkdir(parents=True, exist_ok=True)
    link_directory.mkdir(exist_ok=True)
    for index in range(image_count):
        source_index = index % DISTINCT_LARGE_IMAGE_COUNT if is_large else index
        path = image_directory / f"im{source_index + 1:05d}.jpg"
        if not path.exists():
            image = Image.open(data_directory / "lspet/images" / path.name).convert("RGB")
            if is_large:
                noise = rng.integers(-8, 9, (*LARGE_IMAGE_SIZE[::-1], 1), np.int16)
                pixels = np.asarray(ImageOps.pad(image, LARGE_IMAGE_SIZE)) + noise
                image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            else:
                image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
            image.save(path, quality=90)
        if not (link := link_directory / f"{index:05d}.jpg").exists():
            link.symlink_to(path)
    return link_directory


def list_supported_precisions() -> list[Precision]:
    return ["float32", "bfloat16"] if has_bfloat16() else ["float32"]


def make_isotropic_displacements(joint_count: int, variance: float) -> DisplacementModel:
    """Return zero-mean errors, to sample a refinement stage's batches without a trained stage 1."""
    covariances = np.tile(variance * np.eye(2), (joint_count, 1, 1))
    return DisplacementModel(np.zeros((joint_count, 2)), covariances)


def make_dispatch(
    trainer: Trainer[Any], images: ImagePyramids, batch: TrainingBatch[Any], block_length: int
) -> Callable[[], jax.Array]:
    """Return a function that dispatches `block_length` steps on one batch, as training does."""
    pixels = jax.device_put(images.pixels)
    if block_length == 1:
        return lambda: trainer.run_step(images.replace(pixels=pixels), batch, 1)
    block_images = ImagePyramids.stack([images.replace(pixels=None)] * block_length)
    inputs = block_images.replace(pixels=pixels), TrainingBatch.stack([batch] * block_length)
    return lambda: trainer.run_block(*inputs, range(1, block_length + 1), block_length)


def get_output_kernel(network: Any) -> Any:
    """Return the kernel of a built-in head's last layer.

    It is initially zero, which would hide differences in the earlier layers, so randomise it.
    """
    return network.head.output_projection.kernel
