import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from benchmarks import reference_backbones
from deeppose import ConfigError, ModelError, load_recipe
from deeppose.networks import pretrained
from deeppose.networks.backbones.base import Backbone, HubFile
from deeppose.networks.kernels import STANDARD_KERNELS, use_kernels

SAMPLES = json.loads(reference_backbones.SAMPLE_PATH.read_text())
COMMIT = "a" * 40
FAKE_HUB_FILE = HubFile("maker/net", COMMIT)
REPOSITORY = "timm/resnet18.test"


@pytest.fixture
def offline_hub_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path


@pytest.fixture
def snapshot_directory(offline_hub_cache):
    """The cached files of `REPOSITORY`, whose main branch is at `COMMIT`."""
    root = offline_hub_cache / f"models/{REPOSITORY}".replace("/", "--")
    (root / "refs").mkdir(parents=True)
    (root / "refs/main").write_text(COMMIT)
    (directory := root / "snapshots" / COMMIT).mkdir(parents=True)
    return directory


@pytest.mark.parametrize("name", SAMPLES)
def test_backbone_matches_its_reference_implementation(name, request):
    if not (weights := reference_backbones.make_random_weights(SAMPLES[name]["shapes"])):
        request.getfixturevalue("real_data_directory")  # pretrained weights need a download
    depth = reference_backbones.RANDOM_BACKBONE_DEPTHS.get(name, 0)
    backbone = reference_backbones.build_backbone(name, depth=depth)
    with use_kernels(STANDARD_KERNELS if "convnext" in name else None):  # compiles much faster
        tokens = reference_backbones.compute_tokens(backbone, weights)
    actual = reference_backbones.sample_tokens(tokens)
    np.testing.assert_allclose(actual, SAMPLES[name]["tokens"], atol=1e-3)


def test_hub_name_is_pinned_to_a_commit_and_loads_every_weight(real_data_directory):
    recipe = load_recipe("resnet50", {"backbone": "timm/resnet18.a1_in1k"})
    name = pretrained.pin_backbone_revisions(recipe).stages[0].backbone.name
    backbone = reference_backbones.build_backbone(name)
    assert len(backbone.hub_file.revision) == len(COMMIT)
    pretrained.load_pretrained_weights(backbone)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(nnx.state(backbone)))


def test_pinning_is_idempotent_and_skips_stages_without_hub_weights(snapshot_directory):
    (snapshot_directory / "config.json").write_text("{}")
    overrides = {"stages": 3, "stage2.backbone": REPOSITORY, "stage3.pretrained": False}
    recipe = pretrained.pin_backbone_revisions(load_recipe("resnet50", overrides))
    names = [stage.backbone.name for stage in recipe.stages]
    assert names == ["resnet50", f"{REPOSITORY}@{COMMIT}", REPOSITORY]
    assert pretrained.pin_backbone_revisions(recipe) == recipe


@pytest.mark.parametrize(
    ("config", "error_type", "cause"),
    [
        ('{"pretrained_cfg": {"mean": [0.5, 0.5, 0.5]}}', ConfigError, "mean="),
        ('{"downsample_in_bottleneck": true}', ConfigError, "downsample_in_bottleneck="),
        ("<html>", ModelError, "corrupt"),
        ("[]", ModelError, "corrupt"),
        (None, ModelError, "exists"),
    ],
)
def test_repository_with_an_unusable_config_is_rejected(
    snapshot_directory, config, error_type, cause
):
    if config:
        (snapshot_directory / "config.json").write_text(config)
    with pytest.raises(error_type, match=cause):
        pretrained.pin_backbone_revisions(load_recipe("resnet50", {"backbone": REPOSITORY}))


def test_weights_of_another_architecture_are_rejected(snapshot_directory):
    weights = reference_backbones.make_random_weights(SAMPLES["microsoft/resnet-26"]["shapes"])
    safetensors.numpy.save_file(weights, snapshot_directory / pretrained.WEIGHTS_FILE)
    backbone = reference_backbones.build_backbone(REPOSITORY, depth=1)
    with pytest.raises(ModelError, match="architecture is not implemented"):
        pretrained.load_pretrained_weights(backbone)


def test_download_error_names_the_url_and_the_cache_path(offline_hub_cache):
    with pytest.raises(ModelError, match=r"https://huggingface\.co/maker/net/") as error:
        pretrained._download_hub_file(FAKE_HUB_FILE, pretrained.WEIGHTS_FILE)
    path = offline_hub_cache / str(error.value).rpartition("save it as ")[2]
    path.parent.mkdir(parents=True)
    path.touch()
    assert pretrained._download_hub_file(FAKE_HUB_FILE, pretrained.WEIGHTS_FILE) == path


def test_corrupt_file_error_names_the_link_target_and_deleting_it_recovers(offline_hub_cache):
    link = offline_hub_cache / "models--maker--net/snapshots" / COMMIT / "model.safetensors"
    link.parent.mkdir(parents=True)
    link.symlink_to(blob := offline_hub_cache.resolve() / "blob")
    blob.write_bytes(b"truncated")
    with pytest.raises(ModelError, match=f"^{blob} "):
        pretrained._read_hub_weights(Backbone, FAKE_HUB_FILE)
    blob.unlink()
    with pytest.raises(ModelError, match=str(link)):
        pretrained._read_hub_weights(Backbone, FAKE_HUB_FILE)
    assert not link.is_symlink()
