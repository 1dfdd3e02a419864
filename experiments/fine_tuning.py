"""Claim: with 100 labelled images, fine-tuning the LSP model beats starting from the backbone.

    python -m experiments.fine_tuning --data DATA

FLIC's skeleton and images differ from LSP's. Both runs are stage 1 of the `finetune` recipe,
on 90 FLIC instances with 10 more images for validation, and are scored on its whole test split.
Cost: about eight minutes of one core.
"""

from experiments.common import make_parser, train_recipe, write_report

OVERRIDES = {"stages": 1, "images": 90, "validation": 10}
INITIAL_MODELS = {"from the backbone": "", "from the LSP model": "shipped:lsp"}


def main() -> None:
    args = make_parser(__doc__).parse_args()
    flic = args.data / "flic"
    runs = {
        name: train_recipe(args, "finetune", OVERRIDES | {"start_from": initial_model}, [flic])
        for name, initial_model in INITIAL_MODELS.items()
    }
    write_report(args, "fine_tuning", runs, flic)


if __name__ == "__main__":
    main()
