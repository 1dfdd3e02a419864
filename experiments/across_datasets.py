"""Claim: our models generalise to Image Parse and Buffy, with no training or tuning on them.

    python -m experiments.across_datasets --data DATA

Reproduces the paper's Table 2 (the LSP model on Parse's 205 test images; its mean PCP is 0.69) and
its Buffy curves (the FLIC model on the 276 frames of episodes 2, 5 and 6). Left and right are
converted by deeppose.evaluation.observer_centric. Buffy labels one person in each frame, and its
highest-scoring detection may be of another. So it is also scored with `--box auto`, which estimates
every person's pose and scores the one nearest the labels.
Cost: about four minutes of one core after experiments.flic.
"""

import deeppose
from experiments.common import make_parser, save_results, train_recipe, write_report

PAPER_PARSE_PCP = 0.69
BODY_PARTS = "elbow", "wrist"


def main() -> None:
    args = make_parser(__doc__).parse_args()
    sources = {"best": deeppose.load_model("shipped:lsp")}
    write_report(args, "across_parse", sources, args.data / "parse")

    flic_run, buffy = train_recipe(args, "flic", data=[args.data / "flic"]), args.data / "buffy"
    report = write_report(args, "across_buffy", {"flic": flic_run}, buffy)
    auto_box_curves = deeppose.evaluate(flic_run, buffy, box="auto")[-1]["pdj_curve"]
    curves_by_method = {
        "surest detection": report.entries["flic"].test.stages[-1].pdj_curves,
        "everyone detected": auto_box_curves,
    }
    results = {
        "paper_parse_pcp": PAPER_PARSE_PCP,
        "thresholds": auto_box_curves["thresholds"],
        "buffy": {
            method: {body_part: curves[body_part] for body_part in BODY_PARTS}
            for method, curves in curves_by_method.items()
        },
    }
    save_results(__file__, results)


if __name__ == "__main__":
    main()
