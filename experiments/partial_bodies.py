"""Claim: each of the `everyday` recipe's settings for partial bodies is measured separately.

    python -m experiments.partial_bodies --data DATA

Fine-tunes stage 1 of the LSP model for 120 steps on the everyday set, disabling one setting at a
time, and scores it on `val` with true boxes. Cost: about twelve minutes of one core.
"""

from typing import Any

from experiments.common import make_parser, train_recipe, write_report

BASE_OVERRIDES = {
    "stages": 1,
    "steps": 120,
    "batch": 8,
    "weights": [],
    "validation": 4,
    "flip_average": False,
    # Higher than the recipe's probabilities, so that a run this short has enough such crops.
    "half_body": 0.15,
    "truncation": 0.15,
    "occlusion": 0.3,
}
VARIANTS: dict[str, dict[str, Any]] = {
    "all": {},
    "no half-body crops": {"half_body": 0},
    "no truncation": {"truncation": 0},
    "no occlusion": {"occlusion": 0},
    "no presence": {"presence": False},
    "no marked box": {"mark_box": False},
    "no stretching": {"stretch": 1},
}


def main() -> None:
    args = make_parser(__doc__).parse_args()
    everyday = args.data / "everyday"
    runs = {
        name: train_recipe(args, "everyday", BASE_OVERRIDES | overrides, [everyday])
        for name, overrides in VARIANTS.items()
    }
    write_report(args, "partial_bodies", runs, everyday)


if __name__ == "__main__":
    main()
