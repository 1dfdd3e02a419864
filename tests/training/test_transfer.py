from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import deeppose
from deeppose import ConfigError, People, Skeleton
from deeppose.networks.build_context import make_abstract_context
from deeppose.networks.network import PoseNetwork
from deeppose.networks.pretrained import get_variables
from deeppose.training import step, transfer


def make_network(recipe, settings, is_refinement=False):
    """Return a network of 3 joints with zero weights, which needs no initialiser compiled."""
    config = deeppose.load_recipe(recipe, settings).stages[0]
    network = nnx.eval_shape(
        lambda: PoseNetwork(config, 3, is_refinement, make_abstract_context(np.float32))
    )
    for variable in get_variables(network).values():
        variable.set_value(jnp.asarray(np.zeros(variable.shape, np.float32)))
    return network


def test_fine_tuning_copies_the_backbone_and_matches_joints_by_name(
    run_directory, synthetic_directory, tiny_overrides, tmp_path
):
    lsp, joints = deeppose.load_dataset(synthetic_directory), ("neck", "tail", "right_ankle")
    train, test = (
        People(split.files, split.boxes, split.poses[:, [12, 2, 0]], split.mask[:, :3])
        for split in (lsp.train, lsp.test)
    )
    dataset = replace(lsp, skeleton=Skeleton("three", joints), train=train, test=test)
    settings = tiny_overrides | {"start_from": str(run_directory), "stages": 1, "steps": 1}
    settings |= {"learning_rate": 1e-9}
    model = deeppose.train("demo", dataset, tmp_path / "run", settings | {"images": 4})
    # It was trained on 4 images itself, and on the others through `start_from`.
    assert model.about.training_images.count_leaked_images(lsp.train.files) == len(lsp.train)
    (target,) = model.networks
    source = deeppose.load_model(run_directory).networks[0]

    kernels = [network.backbone.stem.conv.kernel[...] for network in (target, source)]
    np.testing.assert_allclose(*kernels, atol=1e-6)
    source_kernel = np.asarray(source.head.output_projection.kernel[...]).reshape(-1, 14, 2)
    expected = source_kernel[:, [12, 2, 0]] * np.array([1, 0, 1])[:, None]  # "tail" is new
    actual = np.asarray(target.head.output_projection.kernel[...]).reshape(-1, 3, 2)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    with pytest.raises(ConfigError, match=r"start_from=.*backbone=resnet-mini"):
        deeppose.train("demo", dataset, tmp_path / "other", settings | {"backbone": "vgg-mini"})


@pytest.mark.slow
def test_learned_position_embedding_is_resampled_for_another_size():
    def embed_positions(network):
        blank_crops = np.zeros((1, 1, *network.config.crop.input_size, 3), np.float32)
        return network.backbone.embedding(blank_crops, np.zeros((1, 1, 2)))[0, 1:, 0].reshape(
            network.backbone.grid
        )

    source, target = (make_network("fast", {"depth": 1, "taps": 1, "size": n}) for n in (56, 42))
    embedding = np.zeros((37, 37, 384), np.float32)
    for value, column in enumerate((3, 12, 21, 30)):  # the only columns that a 4x4 grid reads
        embedding[:, column - 1 : column + 5] = value
    embedding[:, [0, 1, 18, 35, 36]] = 100
    source.backbone.embedding.position_embedding.set_value(jnp.asarray(embedding))
    transfer.copy_learned_weights(source, target)
    np.testing.assert_allclose(embed_positions(source)[0], [0, 1, 2, 3], atol=1e-3)
    np.testing.assert_allclose(embed_positions(target)[0], [0.1, 1.5, 2.9], atol=0.1)


def test_weight_paths_in_strings_name_existing_variables():
    """Renaming a module's attribute must not silently disable transfer or weight decay."""
    settings = {"depth": 1, "frozen": 0, "taps": 1, "size": 28, "head_layers": 0}
    settings |= {"context": "pose", "presence": True, "uncropped": []}
    paths = get_variables(make_network("quick", settings, is_refinement=True)).keys()
    assert {*transfer.JOINT_AXES, transfer.POSITION_EMBEDDING} <= paths
    assert all(any(path.endswith(suffix) for path in paths) for suffix in step.DECAYED_SUFFIXES)
    assert any(path.startswith(step.BACKBONE_PREFIX) for path in paths)
