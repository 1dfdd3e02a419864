"""Claim: the paper's method works without pretraining, and its cascade still improves on stage 1.

    python -m experiments.from_random_weights --data DATA

Trains `paper-small` on LSP and LSPET, and scores each stage on LSP's test images.
Cost: eight minutes of an accelerator, or hours of two cores.
"""

import deeppose
from deeppose.training.run import read_log
from experiments.common import make_parser, save_results, train_recipe


def main() -> None:
    args, results = make_parser(__doc__).parse_args(), {}
    run_directory = train_recipe(args, "paper-small")
    end_times = {record["stage"]: record["seconds"] for record in read_log(run_directory)}
    for stage_number, scores in enumerate(deeppose.evaluate(run_directory, args.data / "lsp"), 1):
        results[f"paper-small, stage {stage_number}"] = scores["pcp"] | {
            "PDJ@0.2": scores["pdj"]["0.2"]["mean"],
            "seconds": end_times[stage_number],
        }
    print(save_results(__file__, results).read_text())


if __name__ == "__main__":
    main()
