"""Claim: on LSP the cascade improves on its first stage, and reaches the paper's Table 1.

    python -m experiments.lsp --data DATA [--train-best]

Trains `classic` and `quick` on LSP and LSPET; `best` is the bundled model unless --train-best is
given. Scores them on the 1,000 person-centric test images, beside published predictions.
Cost: about an hour of one core, and two more for `best`.
"""

import deeppose
from deeppose.reports.sources import Source
from experiments.common import make_parser, train_recipe, write_report


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--train-best", action="store_true", help="also train `best`")
    args = parser.parse_args()
    lsp, published = deeppose.load_dataset(args.data / "lsp"), args.data / "published-predictions"
    sources: dict[str, Source] = {
        "classic": train_recipe(args, "classic"),
        "quick": train_recipe(args, "quick"),
        "best": train_recipe(args, "best")
        if args.train_best
        else deeppose.load_model("shipped:lsp"),
        "Pishchulin et al. 2013": published / "pishchulin13_lsp_pc.mat",
        "Wei et al. 2016": published / "cpm16_lsp_pc.mat",
    }
    write_report(args, "lsp", sources, lsp, baseline="Wei et al. 2016")


if __name__ == "__main__":
    main()
