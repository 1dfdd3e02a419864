"""Claim: the LSP score does not depend on test images that are near duplicates of training images.

    python -m experiments.near_copies --data DATA

Finds the near duplicates of LSP's training half and of LSPET, as `inspect` does, and scores the
bundled LSP model with and without them. Cost: about three minutes of one core.
"""

import numpy as np

import deeppose
from deeppose.data.near_duplicates import (
    MIN_SIMILARITY,
    SAME_IMAGE_SIMILARITY,
    find_near_duplicates,
)
from deeppose.evaluation.bootstrap import MetricSample, compute_bootstrap_interval
from deeppose.evaluation.metrics import compute_instance_metrics, select_headline_metrics
from deeppose.evaluation.score_models import predict_test_split
from experiments.common import get_pose_cache_directory, make_parser, save_results


def main() -> None:
    args = make_parser(__doc__).parse_args()
    lsp, lspet = (deeppose.load_dataset(args.data / name) for name in ("lsp", "lspet"))
    duplicates = find_near_duplicates(lsp.test, deeppose.People.join([lsp.train, lspet.train]))

    model = deeppose.load_model("shipped:lsp")
    poses = predict_test_split(model, lsp, (), get_pose_cache_directory(args)).estimate.pose[:, -1]
    values = select_headline_metrics(compute_instance_metrics(poses, lsp.test, lsp.skeleton))

    similarity_by_path = {duplicate.path: duplicate.similarity for duplicate in duplicates}
    similarity = np.array([similarity_by_path.get(path, 0) for path in lsp.test.files])
    subsets = {
        "all test images": np.arange(len(lsp.test)),
        "without the same photographs": np.flatnonzero(similarity < SAME_IMAGE_SIMILARITY),
        "without any near copy": np.flatnonzero(similarity < MIN_SIMILARITY),
        "the near copies alone": np.flatnonzero(similarity >= MIN_SIMILARITY),
    }
    scores = {
        name: {"images": len(rows)}
        | {
            metric: compute_bootstrap_interval([MetricSample(rows, values[metric][rows])])
            for metric in ("PCP", "PDJ@0.2")
        }
        for name, rows in subsets.items()
    }
    pairs = [
        {
            "test": duplicate.path.name,
            "training": duplicate.original_path.name,
            "of": (lsp if duplicate.original_path in lsp.train.indices_by_file else lspet).name,
            "similarity": duplicate.similarity,
        }
        for duplicate in duplicates
    ]
    print(save_results(__file__, {"scores": scores, "pairs": pairs}).read_text())


if __name__ == "__main__":
    main()
