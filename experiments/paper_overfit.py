"""Claim: the network and optimiser of the `paper` recipe can overfit a few real images.

    python -m experiments.paper_overfit --data DATA

Trains stage 1 on 8 LSP images, with a batch of 8, with dropout and without augmentation. Scores
the same images, beside their mean pose. Cost: about three minutes on two cores.
"""

import deeppose
from deeppose import geometry
from deeppose.data.splits import split_datasets
from deeppose.evaluation.scores import score_poses
from deeppose.prediction.estimator import get_estimator
from deeppose.training.run import read_log
from experiments.common import make_parser, save_results

OVERRIDES = {"stages": 1, "images": 8, "batch": 8, "steps": 200, "flip": False, "shift": 0}


def main() -> None:
    args = make_parser(__doc__).parse_args()
    lsp, run_directory = deeppose.load_dataset(args.data / "lsp"), args.runs / "paper-overfit"
    model = deeppose.train("paper", lsp, run_directory, OVERRIDES, resume=True)

    recipe = model.about.recipe
    instances = split_datasets(
        [lsp],
        recipe.max_validation_images,
        recipe.seed,
        max_training_instances=recipe.max_training_instances,
    ).train
    output = get_estimator(model).estimate_poses(instances.files, instances.boxes)
    transforms = geometry.make_crop_transform(
        *geometry.compute_centre_and_size(output.boxes[:, None])
    )
    mean_pose = geometry.normalise_points(instances.poses, transforms).mean(axis=0)
    poses_by_name = {
        "pcp": output.estimate.pose[:, 0],
        "pcp_of_mean_pose": geometry.denormalise_points(mean_pose, transforms),
    }
    losses = [record["loss"] for record in read_log(run_directory) if "loss" in record]
    results = {
        name: score_poses(poses, instances, lsp.skeleton).means["pcp"]["mean4"]
        for name, poses in poses_by_name.items()
    }
    print(save_results(__file__, {"losses": losses, **results}).read_text())


if __name__ == "__main__":
    main()
