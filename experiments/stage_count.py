"""The paper's claim: most of the cascade's gain comes from its first refinement stage.

    python -m experiments.stage_count --data DATA

Adds a fourth stage to `classic`, and scores it and `best` after each stage.
Cost: about ten minutes of one core after experiments.lsp.
"""

import deeppose
from deeppose.reports.sources import Source
from experiments.common import make_parser, train_recipe, write_report


def main() -> None:
    args = make_parser(__doc__).parse_args()
    sources: dict[str, Source] = {
        "classic": train_recipe(args, "classic", {"stages": 4, "stage4.steps": 600}),
        "best": deeppose.load_model("shipped:lsp"),
    }
    write_report(args, "stage_count", sources, args.data / "lsp")


if __name__ == "__main__":
    main()
