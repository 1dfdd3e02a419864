from pathlib import Path

import numpy as np
import pydantic
import pytest

import deeppose
from deeppose.models.loading import FAST_MODEL, LSP_MODEL, resolve_model
from deeppose.models.metadata import InferenceOptions, TrainingSource
from deeppose.models.migrations.weight_keys import (
    migrate_weight_key,
    sort_in_legacy_order,
)
from deeppose.models.serialisation import compute_weights_digest

STORED_MODEL_PATH = Path(__file__).parents[1] / "stored/format-2/model.safetensors"


@pytest.fixture(scope="module")
def model():
    return deeppose.load_model(STORED_MODEL_PATH)


def test_inference_options_leave_metadata_and_weights_unchanged(model):
    fast = model.averaging_flips(True).at("fast")
    assert fast.options == InferenceOptions(stage_count=1, flip_average=False, early_exit=True)
    assert fast.about is model.about and fast.stages[0] is model.stages[0]
    assert len(fast.networks) == len(fast.validation_pdj) == 1 and model.stage_count == 2
    assert fast.at("balanced").stage_count == 1 and model.at("full") is model
    with pytest.raises(pydantic.ValidationError):
        model.about.stage_count = 1


def test_invalid_stage_count_or_effort_raises_argument_error(model):
    with pytest.raises(deeppose.ArgumentError, match="stages"):
        model.first(1).first(2)
    with pytest.raises(deeppose.ArgumentError, match="effort"):
        model.at("fastest")


def test_save_stores_options_and_only_applied_stages(model, tmp_path, caplog):
    original = model.at("fast").averaging_flips(True)
    original.save(tmp_path / "first")
    deeppose.load_model(tmp_path / "first").save(tmp_path / "second")
    loaded = deeppose.load_model(tmp_path / "second")
    assert loaded.options == original.options and loaded.about.stage_count == 1
    assert compute_weights_digest(loaded.cascade) == compute_weights_digest(original.cascade)
    np.testing.assert_equal(loaded.validation_pdj, original.validation_pdj)
    assert not caplog.records  # it is not reported as an unfinished run


def test_save_preserves_disabled_token_dropping(tmp_path):
    deeppose.load_model(FAST_MODEL).with_all_tokens.save(tmp_path / "model", half=True)
    assert deeppose.load_model(tmp_path / "model").networks[0].token_dropping is None


def test_migration_structures_training_sources(model):
    expected = TrainingSource(
        name="synthetic figures", protocol="person-centric", is_synthetic=True
    )
    assert model.about.trained_on == (expected,)
    lsp_metadata = resolve_model(LSP_MODEL).about
    assert [source.name for source in lsp_metadata.trained_on] == ["LSP", "LSPET"]
    assert lsp_metadata.training_images.trained


@pytest.mark.parametrize(
    ("legacy_key", "key"),
    [
        ("stages.0.head.blocks.1.widen.kernel", "stages.0.head.blocks.1.fc1.kernel"),
        ("optimiser.1.0.mu.head.judge.bias", "optimiser.1.0.mu.head.classifier.bias"),
        ("backbone.module.first.kernel", "backbone.module.first.kernel"),  # a plug-in's attribute
    ],
)
def test_migration_renames_weight_keys_except_those_of_plugins(legacy_key, key):
    assert migrate_weight_key(legacy_key) == key


def test_legacy_order_sorts_by_legacy_name_and_numeric_index():
    expected = ["blocks.2.fc2.bias", "blocks.2.fc1.bias", "blocks.10.fc1.bias"]
    assert sort_in_legacy_order(sorted(expected)) == expected
