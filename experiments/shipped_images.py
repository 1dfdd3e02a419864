"""Write the manifest of the training images of `shipped:lsp`, whose model file does not have one.

    python -m experiments.shipped_images --data DATA

Repeats the format-1 split of its run on LSP and LSPET. Cost: a few seconds.
"""

import deeppose
from deeppose.data.leakage import TrainingImageManifest
from deeppose.data.splits import build_split
from deeppose.models.loading import BUNDLED_PATHS, LSP_MODEL
from deeppose.models.metadata import ModelMetadata
from deeppose.models.migrations.runs import choose_format1_split
from experiments.common import make_parser


def main() -> None:
    args, model_path = make_parser(__doc__).parse_args(), BUNDLED_PATHS[LSP_MODEL]
    recipe = ModelMetadata.from_file(model_path).recipe
    datasets = [deeppose.load_dataset(args.data / name) for name in ("lsp", "lspet")]
    indices = choose_format1_split(
        datasets, recipe.max_validation_images, recipe.seed, recipe.max_training_instances
    )
    split = build_split(datasets, indices)
    manifest = TrainingImageManifest.from_paths(split.train.files, split.validation.files)
    model_path.with_suffix(".seen.json").write_text(manifest.model_dump_json() + "\n")
    print(f"{len(manifest.trained)} training images, {len(manifest.validated)} validation images")
    test_paths = datasets[0].test.files
    leaked_count = manifest.count_leaked_images(test_paths)
    print(f"{leaked_count} of LSP's {len(test_paths)} test images are duplicates of those")


if __name__ == "__main__":
    main()
