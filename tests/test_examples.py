import json
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from flax import nnx

import deeppose

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


def test_own_loop_trains_both_stages(synthetic_directory, tiny_overrides):
    path = EXAMPLES_DIRECTORY / "own_loop.py"
    assert len(path.read_text().splitlines()) < 80
    dataset = deeppose.load_dataset(synthetic_directory)
    model = deeppose.create_model("demo", dataset.skeleton, tiny_overrides)
    losses = runpy.run_path(str(path))["train_model"](model, dataset.train, step_count=12)
    assert losses[-1] < 0.7 * losses[0]
    for network in model.stages:  # both are initially zero
        assert np.any(network.head.output_projection.kernel[...])
        assert np.any(nnx.state(network, nnx.BatchStat)["backbone"]["stem"]["norm"]["mean"][...])


def test_notebook_runs_and_draws_each_equation(run_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    plt.switch_backend("agg")
    cells = json.loads((EXAMPLES_DIRECTORY / "equations.ipynb").read_text("utf-8"))["cells"]
    namespace = {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        assert not cell["outputs"]
        exec("".join(cell["source"]), namespace)
        namespace.update(RUN_DIRECTORY=run_directory, FIGURE_COUNT=2)  # instead of training
    assert len(plt.get_fignums()) == 7
    plt.close("all")
    np.testing.assert_allclose(namespace["second_poses"], namespace["output"].pose, atol=0.01)
