"""Claim: the confidences of `quick` and `best` rank their errors.

    python -m experiments.confidence --data DATA

Scores the last stage on the LSP test images. Cost: four minutes of one core after experiments.lsp.
"""

import deeppose
from experiments.common import make_parser, save_results, train_recipe


def main() -> None:
    args, results = make_parser(__doc__).parse_args(), {}
    for name, model in {"quick": str(train_recipe(args, "quick")), "best": "shipped:lsp"}.items():
        scores = deeppose.evaluate(model, args.data / "lsp")[-1]
        results[name] = scores["confidence"] | {"PDJ@0.2": scores["pdj"]["0.2"]["mean"]}
    print(save_results(__file__, results).read_text())


if __name__ == "__main__":
    main()
