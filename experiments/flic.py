"""Claim: on FLIC, our error rate for elbows and wrists at PDJ@0.2 is under half the paper's.

    python -m experiments.flic --data DATA

Trains the `flic` recipe on the whole training split, and scores each stage on the 1,016 test
instances under the MODEC protocol, beside published predictions.
Cost: about 15 minutes of one core.
"""

from experiments.common import make_parser, train_recipe, write_report


def main() -> None:
    args = make_parser(__doc__).parse_args()
    sources = {
        "flic": train_recipe(args, "flic", data=[args.data / "flic"]),
        "Wei et al. 2016": args.data / "published-predictions" / "cpm16_flic.mat",
    }
    write_report(args, "flic", sources, args.data / "flic")


if __name__ == "__main__":
    main()
