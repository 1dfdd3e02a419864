"""Claim: storing a model's matrices in int8 barely changes its poses.

    python -m experiments.quantisation FLOAT_MODEL... --data DATA [--count N]

Applies each model at `balanced` to people of COCO-256's `val` images, with their true boxes, before
and after `save(int8=True)`. Cost: about a minute of one core for each 100 people and model.
"""

import tempfile
from pathlib import Path

import numpy as np

import deeppose
from deeppose.evaluation.oks import compute_oks
from deeppose.joint_names import reorder_joints
from deeppose.prediction.estimator import get_estimator
from deeppose.skeleton import COCO
from experiments.common import make_parser, save_results

OKS_THRESHOLDS = np.linspace(0.5, 0.95, 10)


def estimate_poses(model: deeppose.Model, instances: deeppose.People) -> np.ndarray:
    """Return the last stage's poses, with COCO's joints."""
    output = get_estimator(model.at("balanced")).estimate_poses(instances.files, instances.boxes)
    return reorder_joints(output.estimate.pose[:, -1], model.skeleton.joints, COCO.joints)


def compare_precisions(source: str, instances: deeppose.People) -> dict[str, float]:
    """Return the joints' displacement in pixels, and the scores of the float and int8 weights."""
    models = {"float": deeppose.load_model(source)}
    with tempfile.TemporaryDirectory() as directory:
        models["float"].save(path := Path(directory, "int8.safetensors"), half=True, int8=True)
        models["int8"], byte_count = deeppose.load_model(path), path.stat().st_size
    poses = {name: estimate_poses(model, instances) for name, model in models.items()}
    distances = np.linalg.norm(poses["int8"] - poses["float"], axis=-1)[instances.mask]
    results = {
        "people": len(instances),
        "int8 bytes": byte_count,
        "median displacement": float(np.median(distances)),
        "95th percentile displacement": float(np.percentile(distances, 95)),
    }
    for name, predicted in poses.items():
        oks = compute_oks(predicted, instances, COCO)
        results[f"mean OKS, {name}"] = float(oks.mean())
        results[f"AR, {name}"] = float(np.mean(oks[:, None] >= OKS_THRESHOLDS))
    return results


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("models", nargs="+", help="model files or names with float weights")
    parser.add_argument("--count", type=int, help="the number of people; by default, all")
    args = parser.parse_args()
    label_path = args.data / "coco256/annotations/person_keypoints_val.json"
    instances = deeppose.load_dataset(label_path, "test-only").test.select_labelled()
    instances = instances.take(np.random.default_rng(0).permutation(len(instances))[: args.count])
    results = {source: compare_precisions(source, instances) for source in args.models}
    print(save_results(__file__, results).read_text())


if __name__ == "__main__":
    main()
