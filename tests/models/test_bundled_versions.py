"""Runs, classifiers and recipes keep working when a bundled model gets a newer version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from flax import nnx

import deeppose
from deeppose.detection.localiser import LocaliserMetadata
from deeppose.models import loading
from deeppose.models.metadata import ModelMetadata
from deeppose.models.serialisation import MODEL_FILE, serialise_module
from deeppose.prediction import pose_classifier
from deeppose.training.initial_weights import bind_recipe
from deeppose.training.run import RECIPE_FILE, read_run_recipe

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
LARGER_SETTINGS = {"rank": 96, "frozen": 0, "head_layers": 2}


@pytest.fixture
def install_weights(tmp_path, monkeypatch):
    """A function that adds or replaces a file in a substitute for the directory of weights."""
    (directory := tmp_path / "weights").mkdir()
    for name, path in loading.BUNDLED_PATHS.items():
        if name.endswith("@1"):
            (directory / path.name).symlink_to(path)

    def install_file(stem, content):
        (path := directory / f"{stem}.safetensors").unlink(missing_ok=True)
        path.write_bytes(content)
        paths = loading.find_bundled_paths(directory)
        for name in loading.BUNDLED_PATHS.keys() - paths.keys():
            monkeypatch.delitem(loading.BUNDLED_PATHS, name)
        for name, path in paths.items():
            monkeypatch.setitem(loading.BUNDLED_PATHS, name, path)

    return install_file


@pytest.fixture
def larger_default_model(install_weights):
    """Install version 2 of the default model, with larger adapters, as metadata alone."""
    about = ModelMetadata.from_file(loading.BUNDLED_PATHS["shipped:everyday@1"])
    fields = {
        "recipe": deeppose.load_recipe("quick", LARGER_SETTINGS),
        "stage_count": 2,
        "validation_pdj": about.validation_pdj[:2],
        "learned_scales": about.learned_scales[:2],
    }
    install_weights("everyday.v2", serialise_module(nnx.Module(), about.model_copy(update=fields)))


def read_stored_model(format_name):
    return (STORED_DIRECTORY / format_name / MODEL_FILE).read_bytes()


def get_adapter_settings(recipe):
    return [{key: stage.get_setting(key) for key in LARGER_SETTINGS} for stage in recipe.stages]


def test_name_without_version_is_latest_file(install_weights):
    install_weights("fast.v2", b"")
    assert loading.list_versions("shipped:fast") == ["shipped:fast@1", "shipped:fast@2"]
    assert loading.resolve_model_path("shipped:fast").name == "fast.v2.safetensors"
    assert loading.resolve_model_path("shipped:fast@1").name == "fast.safetensors"
    assert loading.resolve_model_path("shipped:detector").name == "detector.safetensors"
    with pytest.raises(deeppose.ModelError, match="shipped:fast@3"):
        deeppose.load_model("shipped:fast@3")


@pytest.mark.slow
def test_run_that_names_no_version_resumes_from_version_1(
    install_weights,
    run_directory,
    synthetic_directory,
    tiny_overrides,
    assert_same_weights,
    tmp_path,
):
    def train_run(name, **overrides):
        settings = tiny_overrides | {"start_from": "shipped:everyday"} | overrides
        return deeppose.train("demo", synthetic_directory, tmp_path / name, settings, resume=True)

    install_weights("everyday", (run_directory / MODEL_FILE).read_bytes())
    train_run("expected")
    train_run("resumed", stages=1)
    text = (recipe_path := tmp_path / "resumed/recipe.toml").read_text()
    assert 'start_from = "shipped:everyday@1"' in text
    recipe_path.write_text(text.replace("@1", ""))  # as earlier releases wrote it

    install_weights("everyday.v2", read_stored_model("format-2"))
    with pytest.raises(deeppose.ConfigError, match="start_from=shipped:everyday@1"):
        train_run("resumed", start_from="shipped:everyday@2")
    assert train_run("resumed").about.recipe.start_from == "shipped:everyday@1"
    assert_same_weights(tmp_path / "resumed", tmp_path / "expected")


@pytest.mark.usefixtures("larger_default_model")
@pytest.mark.parametrize(
    ("name", "key"), [("distilled", "teacher"), ("best", "start_from")], ids=["teacher", "start"]
)
def test_new_run_gets_latest_version_and_older_run_gets_version_1(tmp_path, name, key):
    recipe = deeppose.load_recipe(name, {key: "shipped:everyday"})
    assert bind_recipe(recipe).get_setting(key) == "shipped:everyday@2"
    (tmp_path / RECIPE_FILE).write_text(tomli_w.dumps(recipe.to_tables()))
    expected = deeppose.load_recipe(recipe, {key: "shipped:everyday@1"})
    assert bind_recipe(recipe, read_run_recipe(tmp_path)) == expected


@pytest.mark.usefixtures("larger_default_model")
def test_recipe_takes_adapter_sizes_of_initial_model_unless_it_sets_others():
    recipe = deeppose.load_recipe("best", {"start_from": "shipped:everyday"})
    bound_recipe = bind_recipe(recipe)
    assert get_adapter_settings(bound_recipe) == [LARGER_SETTINGS] * 3  # stage 3 is warm-started
    assert bind_recipe(recipe, bound_recipe) == bind_recipe(bound_recipe) == bound_recipe
    for overrides in ({"start_from": "shipped:everyday@1"}, {"rank": 16}, {"inherit": False}):
        other_recipe = deeppose.load_recipe(recipe, overrides)
        assert bind_recipe(other_recipe).stages == other_recipe.stages


def test_detector_recipe_unfreezes_blocks_that_initial_model_adapts(install_weights):
    recipe = deeppose.load_recipe("detector", {"frozen": 3})
    about = LocaliserMetadata(recipe=recipe, trained_on=(), classes=())
    install_weights("detector.v2", serialise_module(nnx.Module(), about))
    expected = recipe.replace(start_from="shipped:detector@2")
    assert bind_recipe(deeppose.load_recipe("detector")) == expected


@pytest.mark.parametrize("format_name", ["format-1", "format-2"])
def test_classifier_that_names_no_weights_uses_version_1(install_weights, format_name):
    install_weights("everyday", read_stored_model(format_name))
    install_weights("everyday.v2", read_stored_model("format-3"))
    directory = STORED_DIRECTORY / f"classifier-{format_name}"
    classifier = pose_classifier.Classifier.from_file(directory / "classifier.safetensors")
    localisers = {"format-1": "shipped:localiser@1", "format-2": "shipped:detector@1"}
    assert classifier.about.localiser == localisers[format_name]
    (expected,) = json.loads((directory / "classes.json").read_text())
    image_path = STORED_DIRECTORY / format_name / expected["file_name"]
    for model in (None, "shipped:everyday", deeppose.load_model()):
        (actual,) = deeppose.classify(image_path, classifier, model, "image")
        assert actual["chances"] == pytest.approx(expected["chances"], abs=0.01)
    with pytest.raises(deeppose.ModelError, match="another pose model"):
        deeppose.classify(image_path, classifier, STORED_DIRECTORY / "format-3" / MODEL_FILE)


def test_new_classifier_keeps_its_pose_model_and_detector(install_weights, tmp_path, monkeypatch):
    used_weights = []

    def extract_random_features(files, model, box, localiser):
        used_weights.append((model.weights.path.name, localiser))
        return pose_classifier._Features(
            files, *np.random.default_rng(0).random((2, len(files), 3))
        )

    monkeypatch.setattr(pose_classifier, "_extract_features", extract_random_features)
    for name in ("first", "second"):
        shutil.copytree(STORED_DIRECTORY / "format-2/figures/images", tmp_path / "classes" / name)
    install_weights("everyday.v2", read_stored_model("format-2"))
    install_weights("detector.v2", b"")
    deeppose.train_classifier(tmp_path / "classes", out=tmp_path / "classifier.safetensors")
    install_weights("everyday.v3", read_stored_model("format-3"))
    install_weights("detector.v3", b"")
    deeppose.classify(tmp_path / "classes", tmp_path / "classifier.safetensors")
    assert used_weights == [("everyday.v2.safetensors", "shipped:detector@2")] * 2
