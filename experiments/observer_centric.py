"""Claim: scores on LSP's observer-centric labels are not comparable with person-centric ones.

    python -m experiments.observer_centric --data DATA

Scores the bundled LSP model against those labels, beside published predictions that were made for
them. The model is trained on person-centric labels, since LSPET has no others, so left and right
are converted by deeppose.evaluation.observer_centric. Cost: seconds after experiments.lsp.
"""

from dataclasses import replace

import deeppose
from experiments.common import make_parser, write_report


def main() -> None:
    args = make_parser(__doc__).parse_args()
    image_paths = deeppose.load_dataset(args.data / "lsp").test.files
    labels = deeppose.load_dataset(args.data / "lsp-observer-centric")
    sources = {
        "Pishchulin et al. 2013": args.data / "published-predictions" / "pishchulin13_lsp_oc.mat",
        "best": deeppose.load_model("shipped:lsp"),
    }
    dataset = replace(labels, test=replace(labels.test, files=image_paths))
    write_report(args, "observer_centric", sources, dataset)


if __name__ == "__main__":
    main()
