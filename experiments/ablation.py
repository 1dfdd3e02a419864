"""Claim: each change from the paper's method to `quick` is measured separately, on three seeds.

    python -m experiments.ablation --data DATA

Each variant adds one change to the previous variant, with new learning rates where the change needs
them. Each stage has 300 steps with a batch of 16. Scores are on the validation split.
Cost: minutes of an accelerator, or about three hours of two cores.
"""

import operator
from itertools import accumulate
from pathlib import Path
from typing import Any

from deeppose.training.run import read_log
from experiments.common import make_parser, save_results, train_variants

BASE_OVERRIDES = {
    "stages": 1,
    "steps": 300,
    "pretrained": False,
    "frozen": 0,
    "rank": 0,
    "optimiser": "adam",
    "backbone_rate": 0.01,
    "scale": 0,
    "rotation": 0,
    "colour": 0,
}
CHANGES: dict[str, dict[str, Any]] = {
    "random weights": BASE_OVERRIDES,
    "pretraining": {"pretrained": True},
    "adapters": {"frozen": 7, "rank": 32, "backbone_rate": 0.1},
    "Muon": {"optimiser": "muon"},
    "voting head": {"head": "cells", "learning_rate": 0.004, "backbone_rate": 0.25},
    "three taps": {"taps": 3},
    "Laplace loss": {"loss": "laplace"},
    "augmentation": {"scale": 0.2, "rotation": 30, "colour": 0.3},
    "a second stage": {"stages": 2, "sigma": 0.75, "trim": 0},
    "crops read together": {"context": "pose"},
    "trimmed normal": {"trim": 0.6},
    "real errors": {"displacements": "real", "stage2.shift": 0.1},
}


def read_final_validation(run_directory: Path) -> dict[str, float]:
    """Return the last validation scores in a run's log, rounded as training prints them."""
    *_, scores = (
        record["validation"] for record in read_log(run_directory) if "validation" in record
    )
    return {name: round(score, 3) for name, score in scores.items()}


def main() -> None:
    args = make_parser(__doc__).parse_args()
    variants = dict(zip(CHANGES, accumulate(CHANGES.values(), operator.or_), strict=True))
    runs_by_variant = train_variants(args, "ablation", "classic", variants)
    results = {
        name: list(map(read_final_validation, runs)) for name, runs in runs_by_variant.items()
    }
    print(save_results(__file__, results).read_text())


if __name__ == "__main__":
    main()
