"""The demo: train, score and draw a cascade on a synthetic data set."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from deeppose.data import load_dataset
from deeppose.data.images.files import encode_image
from deeppose.data.synthetic import write_figures
from deeppose.evaluation.score_models import evaluate
from deeppose.prediction.estimator import get_estimator
from deeppose.training.train_cascade import train
from deeppose.utils.outputs import OutputManifest
from deeppose.visualisation.grids import render_pose_grid

IMAGE_COUNT, DRAWN_IMAGE_COUNT = 1200, 4

logger = logging.getLogger(__name__)


def demo(
    out: str | Path | None = None, overrides: Mapping[str, Any] | None = None, force: bool = False
) -> list[dict[str, Any]]:
    """Train a small cascade on synthetic stick figures, and score it. Nothing is downloaded.

    Args:
        out: The directory for the data set (`figures`), the run (`run`) and a drawing of each
            stage's poses (`stages.png`). By default, a new directory in `runs`.
        overrides: Changes to the `demo` recipe, as for `load_recipe`.
        force: Whether to replace files that the demo did not write, or that have changed since.

    Returns:
        Each stage's scores on the test split, as from `evaluate`.

    Example:
        ```python
        scores = deeppose.demo("tour", {"stages": 2})
        print(scores[-1]["pdj"]["0.2"]["mean"])
        ```
    """
    if out is None:
        Path("runs").mkdir(exist_ok=True)
        out = tempfile.mkdtemp(prefix="demo-", dir="runs")
    out = Path(out)
    manifest, image_path = OutputManifest("demo", out, force), out / "stages.png"
    manifest.check_outputs([image_path])
    dataset = load_dataset(write_figures(out / "figures", IMAGE_COUNT, force=force))
    model = train("demo", dataset, out / "run", overrides, resume=True)

    samples = dataset.test.take(np.arange(DRAWN_IMAGE_COUNT))
    poses = get_estimator(model).estimate_poses(samples.files, samples.boxes).estimate.pose
    columns = {f"stage {index + 1}": poses[:, index] for index in range(model.stage_count)}
    grid = render_pose_grid(samples.files, columns | {"truth": samples.poses}, model.skeleton)
    manifest.write_output(image_path, encode_image(grid, "PNG"))
    logger.info("the poses at each stage are drawn in %s", image_path)
    return evaluate(model, dataset)
