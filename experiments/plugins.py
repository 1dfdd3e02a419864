"""Claim: the example plug-ins train like the built-in heads and losses, and can be compared.

    python -m experiments.plugins --data DATA

Trains stage 1 of `classic` for 800 steps with each, on three seeds. The examples are not tuned.
Cost: minutes of an accelerator, or about an hour of two cores.
"""

import runpy
from pathlib import Path
from typing import Any

from experiments.common import make_parser, train_variants, write_report

BASE_OVERRIDES = {"stages": 1, "steps": 800}
TOKEN_HEAD_RATES = {"learning_rate": 0.004, "backbone_rate": 0.25}  # those of `quick`
VARIANTS: dict[str, dict[str, Any]] = {
    "linear, L2": {},
    "linear, wing": {"loss": "wing"},
    "heatmaps": {"head": "heatmap", "loss": "heatmap"} | TOKEN_HEAD_RATES,
    "votes, Laplace": {"head": "cells", "loss": "laplace"} | TOKEN_HEAD_RATES,
}


def main() -> None:
    args = make_parser(__doc__).parse_args()
    for example in ("heatmap", "wing"):
        runpy.run_path(str(Path(__file__).parents[1] / f"examples/{example}.py"))
    variants = {name: BASE_OVERRIDES | overrides for name, overrides in VARIANTS.items()}
    runs = train_variants(args, "plugins", "classic", variants)
    write_report(args, "plugins", runs, args.data / "lsp")


if __name__ == "__main__":
    main()
