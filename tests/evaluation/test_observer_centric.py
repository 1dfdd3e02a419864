import copy
from dataclasses import replace

import numpy as np
import pytest

import deeppose
from deeppose.estimate import Estimate
from deeppose.evaluation.observer_centric import compute_observer_order, convert_sides
from deeppose.models.metadata import TrainingSource
from deeppose.skeleton import LSP, Skeleton


def convert_poses(poses):
    return np.take_along_axis(poses, compute_observer_order(poses, LSP)[..., None], axis=-2)


def make_observer_centric(dataset):
    test = replace(dataset.test, poses=convert_poses(dataset.test.poses))
    return replace(dataset, convention="observer-centric", test=test)


def replace_metadata(model, **fields):
    model = copy.copy(model)
    model.about = model.about.model_copy(update=fields)
    return model


def test_conversion_reproduces_lsp_observer_centric_training_labels(real_data_directory):
    source, expected = (
        deeppose.load_dataset(real_data_directory / name).train
        for name in ("lsp", "lsp-observer-centric")
    )
    np.testing.assert_allclose(convert_poses(source.poses), expected.poses)


def test_arms_and_legs_swap_independently_and_inverted_pose_is_unchanged():
    joints = "left_shoulder", "right_shoulder", "left_hip", "right_hip"
    torso = Skeleton.from_joint_names("torso", joints)
    frontal = np.array([[1.0, 0], [-1, 0], [1, 3], [-1, 3]])
    poses = np.array([frontal, -frontal, frontal[[1, 0, 2, 3]], frontal[[0, 1, 3, 2]]])
    orders = compute_observer_order(poses, torso).tolist()
    assert orders == [[0, 1, 2, 3], [0, 1, 2, 3], [1, 0, 2, 3], [0, 1, 3, 2]]
    shoulders = Skeleton.from_joint_names("shoulders", joints[:2])
    assert compute_observer_order(frontal[1::-1], shoulders).tolist() == [1, 0]


def test_only_person_centric_model_is_converted(run_directory, synthetic_directory):
    model = deeppose.load_model(run_directory)
    dataset = make_observer_centric(person_centric := deeppose.load_dataset(synthetic_directory))
    confidence = np.arange(14.0)[None]
    expected = Estimate(dataset.test.poses[:1], confidence, confidence)
    flipped = expected[:, LSP.flip_indices]
    actual = convert_sides(flipped, model, dataset)
    np.testing.assert_equal(actual.get_fields(), expected.get_fields())
    assert convert_sides(flipped, model, person_centric) is flipped
    observer_model = replace_metadata(model, trained_on=(TrainingSource.from_dataset(dataset),))
    assert convert_sides(flipped, observer_model, dataset) is flipped


@pytest.mark.parametrize("box", ["given", "auto"])
def test_evaluate_converts_sides_and_score_does_not(run_directory, synthetic_directory, box):
    model = deeppose.load_model(run_directory)
    dataset = make_observer_centric(deeppose.load_dataset(synthetic_directory))
    records = deeppose.predict(dataset.test.files, model, "image")
    keypoints = np.reshape([record["keypoints"] for record in records], (-1, 14, 3))
    poses = keypoints[:, LSP.flip_indices, :2]
    # With left and right renamed, the model predicts that every figure faces away.
    flipped_skeleton = replace(LSP, joints=tuple(LSP.joints[index] for index in LSP.flip_indices))
    flipped_model = replace_metadata(deeppose.load_model(run_directory), skeleton=flipped_skeleton)
    unconverted_error = deeppose.score(poses, dataset)["pixels"]["mean"]
    converted_error = deeppose.score(convert_poses(poses), dataset)["pixels"]["mean"]
    scores = deeppose.evaluate(flipped_model, dataset, box=box)[-1]
    assert scores["sides_converted"] and abs(unconverted_error - converted_error) > 0.05
    assert scores["pixels"]["mean"] == pytest.approx(converted_error, abs=0.01)
