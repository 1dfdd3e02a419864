"""The paper's claim: on validation, the best sigma is 2.0 for LSP and 1.0 for FLIC.

    python -m experiments.sigma --data DATA [--flic]

On LSP, trains a shortened `classic` with three seeds. Sigma varies at equal crop size, where a
wider crop has a lower resolution, and at equal pixels per torso diameter. The latter have three
stages, for the table of stage count by sigma. --flic trains the `flic` recipe instead, with one
seed. Cost: minutes of an accelerator, or about a day of two cores; 20 minutes for FLIC.
"""

from experiments.common import SEEDS, make_parser, run_sweep, write_report

EQUAL_CROP_SIZE = 56
# By sigma: 56 pixels per torso diameter, rounded to a multiple of the backbone's patch size.
EQUAL_DETAIL_SIZES = {0.5: 28, 1.0: 56, 1.5: 84, 2.0: 112, 2.3: 126}
OVERRIDES = {"stage1.steps": 800, "stage2.steps": 600, "trim": 0.6, "crops": 4}


def make_seed_grid(sigma: float, size: int, stage_count: int) -> dict[str, list]:
    """Return a grid over SEEDS. A stage 3 has the settings of stage 2, and half its steps."""
    grid: dict[str, list] = {
        "seed": SEEDS,
        "sigma": [sigma],
        "stage2.size": [size],
        "stages": [stage_count],
    }
    return grid | ({"stage3.steps": [300]} if stage_count == 3 else {})


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--flic", action="store_true", help="use FLIC instead of LSP")
    args = parser.parse_args()
    if args.flic:
        flic = args.data / "flic"
        run_sweep(args, "sigma-flic", "flic", {"sigma": [0.8, 1.0, 1.2]}, data=[flic])
        write_report(args, "sigma_flic", args.runs / "sigma-flic", flic, baseline="sigma=1.0")
    else:
        grids = [make_seed_grid(sigma, size, 3) for sigma, size in EQUAL_DETAIL_SIZES.items()]
        grids += [
            make_seed_grid(sigma, EQUAL_CROP_SIZE, 2) for sigma in EQUAL_DETAIL_SIZES if sigma != 1
        ]
        run_sweep(args, "sigma-lsp", "classic", grids, OVERRIDES)
        write_report(args, "sigma_lsp", args.runs / "sigma-lsp", args.data / "lsp")


if __name__ == "__main__":
    main()
