from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

import deeppose
from deeppose import ConfigError
from deeppose.data.splits import split_datasets
from deeppose.networks.build_context import BuildContext
from deeppose.networks.network import PoseNetwork
from deeppose.prediction.estimator import PoseEstimator
from deeppose.training.compression import distillation
from deeppose.training.compression.pruning import prune_backbone
from deeppose.training.run import read_log


def estimate_poses(model, instances):
    """Return the last stage's poses, from the weights that `model` has now."""
    output = PoseEstimator.from_model(model).estimate_poses(instances.files, instances.boxes)
    return output.estimate.pose[:, -1]


def test_teacher_labels_only_unlabelled_joints_above_the_confidence_threshold(
    run_directory, synthetic_directory, monkeypatch
):
    teacher = deeppose.load_model(run_directory)
    split = split_datasets([deeppose.load_dataset(synthetic_directory)], 3, 0)
    mask, absent_mask = split.train.mask.copy(), np.zeros_like(split.train.mask)
    mask[:5, :2], absent_mask[:, 1] = False, True
    split = replace(split, train=replace(split.train, mask=mask), absent=absent_mask)
    monkeypatch.setattr(distillation, "MIN_PSEUDO_LABEL_CONFIDENCE", 1.1)
    assert (distillation.add_pseudo_labels(split, teacher).train.mask == mask).all()

    monkeypatch.setattr(distillation, "MIN_PSEUDO_LABEL_CONFIDENCE", 0)
    labelled = distillation.add_pseudo_labels(split, teacher).train
    expected_poses = estimate_poses(teacher, split.train.take(np.arange(5)))
    np.testing.assert_allclose(labelled.poses[:5, 0], expected_poses[:, 0])
    np.testing.assert_array_equal(labelled.poses[mask], split.train.poses[mask])
    assert labelled.mask[:, 0].all() and not labelled.mask[:5, 1].any()


def test_student_learns_teacher_features_and_inherits_its_image_manifest(
    run_directory, synthetic_directory, tiny_overrides, tmp_path
):
    settings = tiny_overrides | {"stages": 1, "teacher": str(run_directory), "size": 24}
    settings |= {"images": 4, "steps": 30, "check_every": 5, "imitation": 10}
    student = deeppose.train("demo", synthetic_directory, tmp_path / "student", settings)
    losses = [entry["loss"] for entry in read_log(tmp_path / "student") if "loss" in entry]
    assert losses[0] > 1 and losses[-1] < 0.7 * losses[0]  # the pose loss alone is below 0.2
    teacher = deeppose.load_model(run_directory)
    assert student.about.training_images.trained == teacher.about.training_images.trained
    with pytest.raises(ConfigError, match="features per token"):
        deeppose.train("demo", synthetic_directory, tmp_path / "wider", settings | {"depth": 2})


@pytest.mark.slow
def test_pruning_keeps_the_units_that_determine_the_output(rng):
    def make_network(seed, **settings):
        settings |= {"pretrained": False, "depth": 1, "frozen": 0, "rank": 0, "taps": 1, "size": 56}
        config = deeppose.load_recipe(
            "quick", settings | {"head": "pooled", "stages": 1, "context": "crop"}
        ).stages[0]
        return PoseNetwork(config, 14, False, BuildContext(np.float32, nnx.Rngs(seed)))

    @jax.jit
    def extract_tokens(network):
        crop_transforms = np.tile(np.eye(2, 3), (8, 1, 1, 1))
        features = network.apply_frozen_layers(crops[32:], crop_transforms)
        return network.extract_tokens(features, crop_transforms)

    source, target = make_network(0), make_network(2, attention_heads=1, hidden=32)
    block = source.backbone.blocks[0]
    block.out_proj.kernel[...] *= (np.arange(384) // 64 == 4)[:, None]
    block.fc2.kernel[...] *= 5 * (np.arange(1536) % 48 == 7)[:, None]
    crops = rng.random((40, 1, 56, 56, 3), np.float32)
    prune_backbone(source, target, crops[:32])
    expected, actual = extract_tokens(source), extract_tokens(target)
    assert np.abs(actual - expected).mean() < 0.02 < np.abs(expected).mean() / 10


@pytest.mark.slow
def test_fitted_probes_keep_the_tokens_that_determine_the_pose(synthetic_directory, tmp_path):
    settings = {"teacher": "", "imitation": 0, "start_from": "", "depth": 1, "taps": 1, "size": 56}
    settings |= {"attention_heads": 1, "hidden": 16, "head_layers": 0, "keep_tokens": [0.75]}
    settings |= {"optimiser": "adam", "backbone_rate": 0.1, "learning_rate": 0.005, "steps": 40}
    model = deeppose.train("fast", synthetic_directory, tmp_path / "run", settings | {"batch": 4})
    instances = deeppose.load_dataset(synthetic_directory).test
    expected_poses = estimate_poses(model.with_all_tokens, instances)

    fitted_error = np.abs(estimate_poses(model, instances) - expected_poses).mean()
    model.networks[0].token_dropping.probes[...] *= -1
    inverted_error = np.abs(estimate_poses(model, instances) - expected_poses).mean()
    assert 0 < fitted_error < inverted_error / 2


@pytest.mark.parametrize(
    ("recipe", "keep_fractions"),
    [("quick", [0.5]), ("distilled", [0.5, 0.8]), ("distilled", [0.5] * 6)],
    ids=["unpruned backbone", "increasing", "too many"],
)
def test_invalid_keep_tokens_is_rejected(recipe, keep_fractions):
    with pytest.raises(ConfigError, match="keep_tokens"):
        deeppose.create_model(recipe, overrides={"keep_tokens": keep_fractions})
