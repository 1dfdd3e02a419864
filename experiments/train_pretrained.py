"""Train one of the bundled models, and save it with int8 matrices for the package.

    python -m experiments.train_pretrained NAME --data DATA

NAME is the stem of a file in deeppose/weights. The file is written to RUNS; add it to the package
as docs/development.md describes. A repeated command resumes its run.
Cost: on one core with bfloat16, 115 minutes for `everyday` and 50 for `detector`; the others take
minutes of an accelerator.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import deeppose
from deeppose.models.loading import LOCALISER
from experiments.common import make_parser

# The detector trains mostly at a small input size, where a step costs a third as much.
SMALL_INPUT_OVERRIDES = {
    "validation": 100,
    "start_from": LOCALISER,
    "size": [168, 126],
    "steps": 2000,
    "learning_rate": 0.004,
}
FULL_INPUT_OVERRIDES = {"validation": 100, "steps": 1000, "learning_rate": 0.002, "seed": 1}


def train_everyday_model(data_directory: Path, runs_directory: Path) -> deeppose.Model:
    datasets = [data_directory / name for name in ("lsp", "lspet", "everyday", "flic")]
    protocols = [None, None, None, "raw"]  # FLIC's default protocol, MODEC, is not person-centric
    run = runs_directory / "everyday"
    return deeppose.train("everyday", datasets, run, resume=True, protocol=protocols)


def train_fast_model(data_directory: Path, runs_directory: Path) -> deeppose.Model:
    datasets = [data_directory / name for name in ("lsp", "lspet", "everyday")]
    overrides = {"teacher": "shipped:everyday@1"}
    return deeppose.train("distilled", datasets, runs_directory / "fast", overrides, resume=True)


def train_coco_model(recipe: str, data_directory: Path, runs_directory: Path) -> deeppose.Model:
    datasets = [data_directory / name for name in ("lsp", "lspet", "coco256")]
    return deeppose.train(recipe, datasets, runs_directory / recipe, resume=True)


def train_detector(data_directory: Path, runs_directory: Path) -> deeppose.Localiser:
    everyday, small_run = data_directory / "everyday", runs_directory / "detector-small"
    deeppose.train_localiser("detector", everyday, small_run, SMALL_INPUT_OVERRIDES, resume=True)
    overrides = FULL_INPUT_OVERRIDES | {"start_from": small_run.as_posix()}
    run = runs_directory / "detector"
    return deeppose.train_localiser("detector", everyday, run, overrides, resume=True)


def train_coco_detector(
    recipe: str, data_directory: Path, runs_directory: Path
) -> deeppose.Localiser:
    run = runs_directory / recipe
    return deeppose.train_localiser(recipe, data_directory / "coco256", run, resume=True)


def main() -> None:
    trainers: dict[str, Callable[[Path, Path], deeppose.Model | deeppose.Localiser]] = {
        "everyday": train_everyday_model,
        "fast": train_fast_model,
        "detector": train_detector,
        "everyday.v2": partial(train_coco_model, "everyday-coco"),
        "fast.v2": partial(train_coco_model, "distilled-coco"),
        "detector.v2": partial(train_coco_detector, "detector-coco"),
        "detector-fast": partial(train_coco_detector, "detector-fast"),
    }
    parser = make_parser(__doc__)
    parser.add_argument("model", choices=trainers)
    args = parser.parse_args()
    model = trainers[args.model](args.data, args.runs)
    model.save(args.runs / f"{args.model}.safetensors", half=True, int8=True)


if __name__ == "__main__":
    main()
