import json
import runpy
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from tensorboardX.proto.event_pb2 import Event

import deeppose
from deeppose.config import parse_grid
from deeppose.networks.losses import LOSSES
from deeppose.networks.plugins import REGISTRIES
from deeppose.runtime.devices import Devices
from deeppose.training.run import open_run, read_log
from deeppose.training.tensorboard import EVENT_FILE

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def examples():
    with pytest.MonkeyPatch.context() as patch:  # the heatmap example replaces built-in names
        for registry in REGISTRIES:
            patch.setattr(registry, "plugins", {})
        for name in ("grain", "heatmap", "integral", "wing"):
            runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"))
        yield


def load_weights(run_directory):
    return safetensors.numpy.load_file(run_directory / "model.safetensors")


def read_losses(run_directory):
    return [entry["loss"] for entry in read_log(run_directory) if "loss" in entry]


def test_plugin_options_are_inherited_overridden_and_serialised():
    overrides = {"options.width": 1, "stage2.options.width": 2, "stage3.options": {"sides": [1, 2]}}
    recipe = deeppose.load_recipe("demo", overrides)
    options = [dict(stage.plugin_options) for stage in recipe.stages]
    assert options == [{"width": 1}, {"width": 2}, {"width": 2, "sides": (1, 2)}]
    assert (
        deeppose.load_recipe(recipe)
        == recipe
        == recipe.model_validate_json(recipe.model_dump_json())
    )
    assert dict(deeppose.load_recipe(recipe, {"options.width": 5}).stages[1].plugin_options) == {
        "width": 5
    }


def test_plugin_replaces_the_built_in_head_of_its_name(
    examples, synthetic_directory, tiny_overrides, tmp_path
):
    settings = {"head": "heatmap", "loss": "heatmap", "options.upscale": 2, "stages": 1}
    deeppose.train("demo", synthetic_directory, tmp_path, tiny_overrides | settings)
    assert load_weights(tmp_path)["stages.0.head.module.out.bias"].shape == (14 * 2 * 2,)
    assert read_losses(tmp_path)[1] < read_losses(tmp_path)[0]


def test_module_loss_is_trained_and_resumed_with_a_head_that_decodes_itself(
    examples, synthetic_directory, tiny_overrides, assert_same_weights, tmp_path, monkeypatch
):
    settings = tiny_overrides | {"head": "integral", "loss": "weighted-l1"}
    settings |= {"stages": 1, "steps": 1, "epochs": 0.8}  # 6 steps
    deeppose.train("demo", synthetic_directory, complete := tmp_path / "complete", settings)

    # Reduce a copy of the run to its first checkpoint, and resume it.
    shutil.copytree(complete, resumed := tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/stage1-step6")
    (resumed / "model.safetensors").unlink()
    deeppose.train("demo", synthetic_directory, resumed, settings, resume=True)
    assert_same_weights(complete, resumed)
    expected, actual = (
        safetensors.numpy.load_file(directory / "stage1-loss.safetensors")["log_scales"]
        for directory in (complete, resumed)
    )
    assert expected.all() and (actual == expected).all()

    monkeypatch.delitem(LOSSES.plugins, "weighted-l1")  # prediction does not need the loss
    assert deeppose.load_model(complete).networks[0].loss is None


@pytest.mark.slow
def test_loss_and_augmentation_options_can_be_swept(
    examples, synthetic_directory, tiny_overrides, tmp_path
):
    settings = tiny_overrides | {"stages": 1, "loss": "wing", "augment": ["grain"]}
    grids = [parse_grid(["options.width=0.1,0.01"]), {"options.grain": [0.5]}]
    default, narrow, grainy = deeppose.sweep("demo", synthetic_directory, tmp_path, grids, settings)
    assert read_losses(narrow.run)[0] < read_losses(default.run)[0] != read_losses(grainy.run)[0]
    with pytest.raises(deeppose.ConfigError, match=r"options\.widht.*width"):
        deeppose.train(
            "demo", synthetic_directory, tmp_path / "typo", settings | {"options.widht": 1}
        )
    with pytest.raises(deeppose.ConfigError, match=r"options\.bend"):
        deeppose.train(
            default.run / "recipe.toml", synthetic_directory, default.run, {"options.bend": 1}, True
        )


def test_plugin_with_wrong_output_shape_raises_plugin_error(
    synthetic_directory, tiny_overrides, tmp_path
):
    class FlatHead(nnx.Module):
        def __init__(self, shape, joints, rngs):
            self.joint_count = joints

        def __call__(self, features, key):
            return jnp.zeros((len(features), 2 * self.joint_count))

    deeppose.register_head("flat", FlatHead)
    deeppose.register_loss("summed", lambda output, targets: (output.position - targets).sum())
    for key, name, pattern in ("head", "flat", r"\(N, 14, 2\)"), ("loss", "summed", "summed"):
        with pytest.raises(deeppose.PluginError, match=pattern):
            deeppose.train(
                "demo", synthetic_directory, tmp_path / name, tiny_overrides | {key: name}
            )


@pytest.mark.slow
def test_weight_decay_shrinks_kernels_and_the_saved_model_is_the_moving_average(
    synthetic_directory, tiny_overrides, tmp_path
):
    settings = tiny_overrides | {
        "stages": 1,
        "schedule": "constant",
        "steps": 2,
        "learning_rate": 1e-6,
    }
    settings |= {"weight_decay": 5e5}  # each step halves a kernel, and the gradient is negligible
    norms = {}
    for name, overrides in {
        "plain": {"weight_decay": 0},
        "last": {},
        "mean": {"average": 0.9},
    }.items():
        deeppose.train("demo", synthetic_directory, tmp_path / name, settings | overrides)
        norms[name] = np.linalg.norm(
            load_weights(tmp_path / name)["stages.0.backbone.stem.conv.kernel"]
        )
    assert norms["last"] / norms["plain"] == pytest.approx(0.25, rel=1e-3)
    assert norms["mean"] / norms["plain"] == pytest.approx(0.1 * 0.5 + 0.9 * 0.25, rel=1e-3)


def test_tensorboard_events_and_callback_match_the_log(
    synthetic_directory, tiny_overrides, tmp_path
):
    callback_entries, events = [], []
    deeppose.train(
        "demo",
        synthetic_directory,
        tmp_path,
        tiny_overrides,
        on_log=lambda *entry: callback_entries.append(entry),
    )
    assert [
        metrics["stage2/loss"] for _, metrics in callback_entries if "stage2/loss" in metrics
    ] == read_losses(tmp_path)[2:]
    content = (tmp_path / EVENT_FILE).read_bytes()
    while content:
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12:end]), content[end + 4 :]
        events.append((event.step, {item.tag: item.simple_value for item in event.summary.value}))
    assert [
        (step, pytest.approx(metrics)) for step, metrics in events if metrics
    ] == callback_entries


def test_resume_rejects_an_edited_plugin(synthetic_directory, tiny_overrides, tmp_path):
    recipe = deeppose.load_recipe("demo", tiny_overrides | {"loss": "edited"})
    datasets = [deeppose.load_dataset(synthetic_directory)]

    def resume_with_weight(weight):
        deeppose.register_loss("edited", lambda output, targets: weight * targets)
        with open_run(tmp_path, recipe, datasets, datasets[0].skeleton, True, Devices(1)) as run:
            return run

    resume_with_weight(1)
    resume_with_weight(2)  # accepted, since nothing has been trained
    (tmp_path / "checkpoints/stage1-step3").mkdir(parents=True)
    assert resume_with_weight(2).get_learns_scales(1) is None  # inferred from the code
    with pytest.raises(deeppose.PluginError, match="loss 'edited'"):
        resume_with_weight(1)

    metadata = json.loads((tmp_path / "run.json").read_text())
    del metadata["plugins"]  # as in a run from before plug-ins were recorded
    (tmp_path / "run.json").write_text(json.dumps(metadata))
    assert all(resume_with_weight(weight).get_learns_scales(1) is False for weight in (1, 2))
