"""Claim: on uncropped images, `--box auto` is within 0.05 PDJ of boxes computed from the labels.

    python -m experiments.first_box --data DATA [--train]

Scores the bundled LSP model, at the default effort of `predict`, with the bundled localiser, on the
200 LSPET images that both held out. With --train, a new localiser is first trained on LSP, LSPET
and FLIC. Cost: about three minutes of one core, and ten more with --train.
"""

from dataclasses import replace

import numpy as np

import deeppose
from deeppose.data.dataset import WHOLE_IMAGE
from deeppose.data.images.pyramids import read_window
from deeppose.data.split_hashing import hash_image
from deeppose.evaluation.scores import score_poses
from deeppose.prediction.box_providers import SingleInstanceBoxProvider
from deeppose.prediction.estimator import get_estimator
from deeppose.training.detection.datasets import make_localiser_dataset
from deeppose.training.detection.validation import score_localiser
from experiments.common import make_parser, save_results


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--train", action="store_true", help="train a new localiser")
    args = parser.parse_args()
    model = deeppose.load_model("shipped:lsp").at("balanced")
    lspet = deeppose.load_dataset(args.data / "lspet")
    validation_digests = set(model.about.training_images.validated)
    instances = lspet.train.take(
        np.flatnonzero([hash_image(path) in validation_digests for path in lspet.train.files])
    )
    lspet = replace(lspet, test=instances)  # test images are excluded from a localiser's training
    if args.train:
        datasets = [args.data / "lsp", lspet, args.data / "flic"]
        deeppose.train_localiser("localiser", datasets, args.runs / "localiser", resume=True)
    localiser = deeppose.load_localiser(args.runs / "localiser" if args.train else None)

    images = [read_window(path, WHOLE_IMAGE) for path in instances.files]
    detections = SingleInstanceBoxProvider(model, localiser).find_boxes(images)
    boxes_by_method: dict[str, dict] = {
        "from the labels": dict(zip(instances.files, instances.boxes, strict=True)),
        "auto": {detection.image.source: detection.box for detection in detections},
        "image": dict.fromkeys(instances.files, WHOLE_IMAGE),
    }
    pdj = {}
    for method, boxes in boxes_by_method.items():
        output = get_estimator(model).estimate_poses(list(boxes), np.array(list(boxes.values())))
        poses = np.full(instances.poses.shape, np.nan)  # an undetected instance misses every joint
        poses[[path in boxes for path in instances.files]] = output.estimate.pose[:, -1]
        pdj[method] = score_poses(poses, instances, model.skeleton).means["pdj@0.2"]["mean"]
    results = {
        "pdj@0.2": pdj,
        "localiser": score_localiser(localiser.module, make_localiser_dataset(lspet).test),
        "given a pose": len(detections) / len(instances),
    }
    print(save_results(__file__, results).read_text())


if __name__ == "__main__":
    main()
