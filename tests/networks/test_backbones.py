import jax
import numpy as np
import pytest
from flax import nnx

from deeppose import ConfigError, PluginError
from deeppose.config import StageConfig, load_recipe
from deeppose.geometry import make_crop_transform
from deeppose.networks.backbones import BACKBONES
from deeppose.networks.backbones.alexnet import apply_local_response_norm
from deeppose.networks.build_context import make_abstract_context
from deeppose.networks.network import PoseNetwork

PLUGIN_SOURCE = """
import deeppose
from flax import nnx

class PatchBackbone(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 8, (4, 4), 4, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)

    def __call__(self, images, key):
        return nnx.relu(self.norm(self.conv(images), use_running_average=key is None))

deeppose.register_backbone("mine", PatchBackbone)
"""


def build_abstract_network(config, is_refinement=False):
    if isinstance(config, dict):
        config = StageConfig.from_settings(config)
    return nnx.eval_shape(
        lambda: PoseNetwork(config, 14, is_refinement, make_abstract_context(np.float32))
    )


def count_parameters(module):
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(module, nnx.Param)))


@pytest.mark.parametrize(
    ("name", "is_refinement"),
    [
        ("alexnet", False),
        ("alexnet", True),
        ("dinov2-small", False),
        ("facebook/dinov2-giant", True),
        ("microsoft/resnet-50", False),
        ("resnet-mini", True),
        ("timm/convnext_atto.d2_in1k", True),
        ("vgg16", False),
        ("vgg-mini", True),
    ],
)
def test_backbone_supports_first_and_refinement_stages(name, is_refinement):
    crop_count = 14 if is_refinement else 1
    transforms = make_crop_transform(np.zeros((2, crop_count, 2)), np.ones((2, crop_count, 2)))
    depth = 0 if name == "alexnet" else 1
    settings = {"backbone": name, "pretrained": False, "size": (70, 98), "depth": depth}

    def apply_network(network, crops):
        return network(network.apply_frozen_layers(crops, transforms), transforms, np.arange(14))

    crops = np.zeros((2, crop_count, 98, 70, 3), np.float32)
    mixture = nnx.eval_shape(apply_network, build_abstract_network(settings, is_refinement), crops)
    assert mixture.means.shape == (2, 14, 1, 2)


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("dinov2-huge", "dinov2-large"),
        ("facebook/dinov2-with-registers-small", "facebook/dinov2-small"),
        ("timm/resnet50d.a1_in1k", "timm/resnet50.TAG"),
        ("timm/resnet50", "timm/resnet50.TAG"),
        ("timm/convnext_atto_ols.a2_in1k", "timm/convnext_atto.TAG"),
        ("timm/resnet50.a1_in1k@../main", "OWNER/NAME@REVISION"),
    ],
)
def test_unimplemented_backbone_is_reported_by_name_despite_other_settings(name, suggestion):
    with pytest.raises(PluginError, match=f"{name}.*{suggestion}"):
        build_abstract_network(load_recipe("quick", {"backbone": name}).stages[0])


@pytest.mark.parametrize(
    ("settings", "expected_hint"),
    [
        ({"backbone": "resnet18", "rank": 4, "taps": 2}, "rank=0 and taps=1"),
        ({"backbone": "timm/resnet34.a1_in1k", "blocks": [1, 1]}, r"blocks=\[\]"),
        ({"backbone": "vgg-mini", "pretrained": False, "hidden": 64}, "hidden=0"),
        ({"backbone": "timm/convnext_atto.d2_in1k", "dropout": 0.5}, "dropout=0"),
        ({"backbone": "dinov2-base", "pretrained": False, "attention_heads": 13}, "<= 12"),
        ({"pretrained": False, "hidden": 8, "head": "cells", "keep_tokens": [1] * 7}, "at most 6"),
    ],
)
def test_setting_that_the_backbone_lacks_is_rejected(settings, expected_hint):
    with pytest.raises(ConfigError, match=expected_hint):
        build_abstract_network(settings)


def test_token_probes_have_the_width_of_the_blocks():
    settings = {"backbone": "dinov2-base", "pretrained": False, "depth": 1, "hidden": 8}
    network = build_abstract_network(settings | {"head": "cells", "keep_tokens": [0.5]})
    assert network.token_dropping.probes.shape == (1, 768)


def test_paper_network_has_the_published_widths():
    network = build_abstract_network(load_recipe("paper").stages[0])
    assert network.backbone.dense[0].kernel.shape == (6 * 6 * 256, 4096)
    assert network.head.output_projection.kernel.shape == (4096, 28)
    assert round(count_parameters(network) / 1e6, 1) == 58.4


def test_resnet50_and_vgg16_have_the_published_parameter_counts():
    resnet = build_abstract_network(load_recipe("resnet50").stages[0]).backbone
    assert (count_parameters(resnet), resnet.grid) == (23_508_032, (7, 7))
    assert count_parameters(build_abstract_network({"backbone": "vgg16"}).backbone) == 14_714_688


@pytest.mark.parametrize("name", ["resnet-mini", "vgg-mini"])
def test_blocks_setting_gives_the_block_count_of_each_level(name):
    settings = {"backbone": name, "pretrained": False, "blocks": (2, 3)}
    backbone = build_abstract_network(settings).backbone
    assert (len(backbone.blocks), backbone.width) == (5, 32)


def test_local_response_norm_matches_krizhevskys_formula(rng):
    x = rng.uniform(0, 100, 8)
    expected = [
        x[channel] / (2 + 1e-4 * (x[max(channel - 2, 0) : channel + 3] ** 2).sum()) ** 0.75
        for channel in range(8)
    ]
    actual = jax.jit(apply_local_response_norm)(x.reshape(1, 1, 1, 8))
    np.testing.assert_allclose(np.ravel(actual), expected, rtol=1e-5)


def test_plugin_backbone_trains_and_is_required_to_load_the_model(
    run_cli, run_failing_cli, synthetic_directory, tmp_path, monkeypatch
):
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE)
    data, plugin = ("--data", synthetic_directory), ("--plugin", tmp_path / "mine.py")
    settings = "--set", "backbone=mine", "stages=1", "steps=2", "optimiser=adam"
    with monkeypatch.context() as patch:
        patch.setattr(BACKBONES, "plugins", {})
        run_cli("train", "--recipe", "demo", *data, "--out", tmp_path / "run", *settings, *plugin)
        assert "stage 1" in run_cli("evaluate", tmp_path / "run", *data)
    assert "--plugin" in run_failing_cli("evaluate", tmp_path / "run", *data)
