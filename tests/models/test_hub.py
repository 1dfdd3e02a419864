from dataclasses import replace
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors
from markdown_it import MarkdownIt

import deeppose
from deeppose.models.loading import (
    BUNDLED_PATHS,
    get_initial_model_path,
    load_teacher,
    resolve_model,
)
from deeppose.models.metadata import TrainingSource
from deeppose.models.model_card import render_model_card
from deeppose.models.serialisation import compute_weights_digest

COMMIT = "0123456789" * 4


@pytest.fixture(scope="module")
def model(run_directory):
    return deeppose.load_model(run_directory)


@pytest.fixture
def upload(tmp_path, monkeypatch):
    """A function that saves a model as hf://lab/poses in an offline hub cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def save_revision(model, branch="main", commit=COMMIT):
        model.save_pretrained(tmp_path / "hub/models--lab--poses/snapshots" / commit)
        (references := tmp_path / "hub/models--lab--poses/refs").mkdir(exist_ok=True)
        (references / branch).write_text(commit)

    return save_revision


def test_hub_name_loads_each_revision(model, upload):
    upload(model)
    upload(model.first(1), "small", "f" * 40)
    loaded = deeppose.load_model("hf://lab/poses")
    assert compute_weights_digest(loaded.cascade) == compute_weights_digest(model.cascade)
    assert resolve_model("hf://lab/poses@small").stage_count == 1
    assert resolve_model(Path(f"hf://lab/poses@{COMMIT}")).stage_count == 2
    with pytest.raises(deeppose.ModelError, match="cache"):
        deeppose.load_model("hf://lab/other")


def test_commands_and_recipes_take_hub_names(
    model, upload, run_cli, run_directory, synthetic_directory, tmp_path
):
    upload(model)
    image_path, output_path = synthetic_directory / "images/im0001.jpg", tmp_path / "poses.json"
    contents = []
    for source in ("hf://lab/poses", run_directory):
        run_cli("predict", image_path, "--model", source, "--box", "image", "--out", output_path)
        contents.append(output_path.read_text())
    assert contents[0] == contents[1]
    names = {"start_from": "hf://lab/poses", "teacher": "hf://lab/poses"}
    recipe = deeppose.load_recipe("demo", names)
    assert get_initial_model_path(recipe).parent.name == COMMIT
    assert load_teacher(recipe).skeleton == model.skeleton


def test_localiser_loads_from_the_hub(upload, monkeypatch):
    download = mock.Mock(return_value=str(BUNDLED_PATHS["shipped:detector"]))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    localiser = deeppose.load_localiser("hf://lab/boxes@refs/pr/1")
    download.assert_called_once_with("lab/boxes", "model.safetensors", revision="refs/pr/1")
    assert "object-detection" in render_model_card(localiser.about, 1, [], [])


@pytest.mark.parametrize(
    "name", ["hf://", "hf://poses", "hf://a/b/c", "hf://a/b@", "hf://a/b@../c", "hf://a/b\n"]
)
def test_malformed_hub_name_raises_model_error(upload, name):
    with pytest.raises(deeppose.ModelError, match="owner/name"):
        deeppose.load_model(name)


@pytest.mark.parametrize(
    ("error_type", "pattern"),
    [
        (errors.RepositoryNotFoundError, "does not exist"),
        (errors.GatedRepoError, "gated"),
        (errors.RevisionNotFoundError, "revision v2"),
        (errors.RemoteEntryNotFoundError, "model.safetensors"),
        (errors.HfHubHTTPError, "try again"),
    ],
)
def test_hub_failure_is_one_line(run_failing_cli, monkeypatch, tmp_path, error_type, pattern):
    download = mock.Mock(side_effect=error_type("first\nsecond", response=mock.Mock(headers={})))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert pattern in run_failing_cli("export", "hf://lab/poses@v2", "--out", tmp_path / "a.jax")


def test_saved_directory_is_ready_to_upload_and_keeps_an_edited_card(model, tmp_path):
    directory = tmp_path / "repository"
    for _ in range(2):
        model.save_pretrained(directory)
    assert {path.name for path in directory.iterdir()} == {"README.md", "model.safetensors"}
    card = huggingface_hub.ModelCard((directory / "README.md").read_text("utf-8"))
    assert card.data.pipeline_tag == "keypoint-detection"
    assert f"| 2 | {np.mean(model.validation_pdj[1]):.3f} |" in card.text
    (directory / "README.md").write_text("My card")
    with pytest.raises(deeppose.OutputError):
        model.save_pretrained(directory)
    model.save_pretrained(directory, force=True)
    assert (directory / "README.md").read_text("utf-8") == card.content


@pytest.mark.parametrize("text", ["<b>x</b> [a](b) *c* | d", "`a`` <i>", "a\n\n# b\n```\n<i>"])
def test_names_in_the_card_are_literal_text(model, text):
    def parse_card(name):
        fields = {
            "skeleton": replace(model.skeleton, name=name),
            "trained_on": (TrainingSource(name=name, protocol=name, is_synthetic=False),),
            "recipe": model.about.recipe.replace(start_from=name),
        }
        card = render_model_card(model.about.model_copy(update=fields), 1, [], [name])
        blocks = MarkdownIt().enable("table").parse(card)
        return [token for block in blocks for token in block.children or [block]]

    tokens = parse_card(text)
    assert [token.type for token in tokens] == [token.type for token in parse_card("plain")]
    assert [token.content for token in tokens].count(text.replace("\n", " ")) == 3
