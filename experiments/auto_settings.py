"""Claim: on a small project with hidden points, settings chosen from the data lower the error.

    python -m experiments.auto_settings --data DATA [--split validation] [--rows NAME ...]

Trains `finetune` on a synthetic project of 55 frames, with the bundled models' fixed settings,
with its `auto` settings, and with those for 0.4 of their steps. Each run is scored on 60 further
frames: compare settings on the `validation` frames, and report the `test` frames. DATA is not read,
and finished runs are reused. Cost: about 25 minutes on two slow cores.
"""

from pathlib import Path
from typing import Any

import numpy as np

import deeppose
from deeppose.prediction.estimator import get_estimator
from deeppose.training.auto_settings import FIRST_STAGE_DEFAULTS, REFINEMENT_DEFAULTS
from experiments.common import load_saved_results, make_parser, save_results
from experiments.synthetic_reaching import write_project

PROJECT_FRAME_COUNT, SCORED_FRAME_COUNT = 55, 60
SEEDS = {"project": 1, "validation": 2, "test": 3}
OVERRIDES: dict[str, dict[str, Any]] = {
    "fixed": {"stage1": FIRST_STAGE_DEFAULTS, "stage2": REFINEMENT_DEFAULTS},
    "auto-short": {"stage1.steps": 100, "stage2.steps": 120},
    "auto": {},
}


def score_stages(model: deeppose.Model, project_directory: Path) -> list[dict[str, float]]:
    """Return each stage's pixel errors at the labelled points of all frames of a project."""
    frames = deeppose.People.join(deeppose.load_dataset(project_directory).splits)
    poses = get_estimator(model).estimate_poses(frames.files, frames.boxes).estimate.pose
    errors = np.linalg.norm(poses.swapaxes(0, 1) - frames.poses, axis=-1)[:, frames.mask]
    return [
        {"median": np.median(row), "mean": row.mean(), "90th percentile": np.percentile(row, 90)}
        for row in errors
    ]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--rows", nargs="+", choices=OVERRIDES, help="keep the saved others")
    args = parser.parse_args()
    directory = args.runs / "auto-settings"
    project = write_project(directory / "project", PROJECT_FRAME_COUNT, SEEDS["project"])
    scored_project = write_project(directory / args.split, SCORED_FRAME_COUNT, SEEDS[args.split])
    results = load_saved_results(__file__) if args.split == "test" else {}
    for name in args.rows or OVERRIDES:
        model = deeppose.train("finetune", project, directory / name, OVERRIDES[name], resume=True)
        for stage_number, scores in enumerate(score_stages(model, scored_project), 1):
            results[f"{name}, stage {stage_number}"] = scores
    print(save_results(__file__, results).read_text() if args.split == "test" else results)


if __name__ == "__main__":
    main()
