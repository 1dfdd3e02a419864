"""Claim: with ten times as many images, the time per image is no higher and memory is bounded.

    python -m benchmarks.scale --data DATA

Predicts 1,000 and 10,000 thumbnails. Then trains for 1.1 epochs on 11,000 and 110,000 files, which
are links to LSP's training images, with every crop's features cached. The network has one block, so
that loading and the cache are most of the work.
Needs 5 GB of disk. Cost: about 30 minutes on two cores.
"""

import tempfile
from pathlib import Path

import numpy as np
import scipy.io

import deeppose
from benchmarks.common import make_image_directory, measure_process
from experiments.common import make_parser, save_results

BATCH_SIZE = 50
ONE_BLOCK_SETTINGS = (
    "stages=1 depth=1 frozen=1 rank=0 taps=1 head=moments optimiser=adam check_every=100000"
)


def write_repeated_dataset(instances: deeppose.People, image_count: int, directory: Path) -> Path:
    """Write a data set in LSPET's layout that repeats `instances` up to `image_count` images."""
    (directory / "images").mkdir(parents=True)
    instances = instances.take(np.arange(image_count) % len(instances))
    for index, path in enumerate(instances.files):
        (directory / f"images/im{index + 1:05d}.jpg").symlink_to(path.resolve())
    joints = np.dstack([instances.poses, instances.mask]).transpose(1, 2, 0)
    scipy.io.savemat(directory / "joints.mat", {"joints": joints})
    return directory


def main() -> None:
    args, results = make_parser(__doc__).parse_args(), {}

    def measure_row(name: str, image_count: int, *arguments: object) -> None:
        cost = measure_process(arguments)
        row = {
            "seconds": cost.seconds,
            "ms an image": 1000 * cost.seconds / image_count,
            "peak GB": cost.peak_gb,
        }
        results[f"{name}, {image_count:,} images"] = row
        print(name, image_count, row)

    with tempfile.TemporaryDirectory(dir=args.runs) as directory_name:
        directory, cli = Path(directory_name), ("-m", "deeppose")
        predict = *cli, "predict", "--box", "image", "--out", directory / "poses.json"
        measure_process([*predict, make_image_directory(args.data, args.runs, 100)])  # warms up
        for image_count in (1000, 10_000):
            image_directory = make_image_directory(args.data, args.runs, image_count)
            measure_row("predict", image_count, *predict, image_directory)
        script = f"import deeppose; deeppose.predict({str(image_directory)!r}, box='image')"
        measure_row("predict from Python", image_count, "-c", script)

        instances = deeppose.load_dataset(args.data / "lsp").train
        for image_count in (11_000, 110_000):
            dataset = write_repeated_dataset(
                instances, image_count, directory / f"data{image_count}"
            )
            epoch_steps = image_count // BATCH_SIZE
            settings = (
                f"{ONE_BLOCK_SETTINGS} batch={BATCH_SIZE} cache={epoch_steps} "
                f"steps={epoch_steps + epoch_steps // 10}"
            )
            paths = "--data", dataset, "--out", directory / f"run{image_count}"
            measure_row("train", image_count, *cli, "train", *paths, "--set", *settings.split())
    save_results(__file__, results)


if __name__ == "__main__":
    main()
