"""Claim: `predict` needs no more memory for a long video than for a short one.

    python -m benchmarks.long_video --data DATA

Runs a tiny one-stage model on small synthetic videos, with smoothing, CSV output and the overlay,
so that only per-frame state could grow. Cost: about three minutes on two cores.
"""

import tempfile
from pathlib import Path

from PIL import Image

import deeppose
from benchmarks.common import measure_process
from deeppose.data.images.video import write_video
from experiments.common import make_parser, save_results

TINY_OVERRIDES = {"stages": 1, "steps": 6, "size": 16, "depth": 1}
COMMAND = "-m deeppose predict clip.mp4 --model run --smooth --out poses.csv --draw overlays"
FPS = 30


def main() -> None:
    make_parser(__doc__).parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        dataset = deeppose.write_figures(directory / "synthetic", count=40)
        deeppose.train("demo", dataset, directory / "run", TINY_OVERRIDES)
        images = [Image.open(path).resize((64, 96)) for path in dataset.glob("images/*")]
        for minutes in (1, 1, 15):  # the first run fills the caches, and its result is replaced
            frames = (
                (index / FPS, images[index % len(images)]) for index in range(minutes * 60 * FPS)
            )
            write_video(directory / "clip.mp4", frames)
            cost = measure_process(COMMAND.split(), directory)
            results[f"{minutes} min"] = {"peak GB": cost.peak_gb}
    print(save_results(__file__, results).read_text())


if __name__ == "__main__":
    main()
