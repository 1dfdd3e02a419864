from dataclasses import replace

import numpy as np
import pytest

import deeppose
from deeppose.prediction.estimator import PoseEstimator, get_estimator


@pytest.fixture(scope="module")
def instances(synthetic_directory):
    return deeppose.load_dataset(synthetic_directory).test.take(np.arange(3))


def test_model_and_its_networks_give_same_poses(model, instances):
    estimator = PoseEstimator.from_networks(
        model.skeleton, model.networks, model.options.flip_average
    )
    actual = estimator.estimate_poses(instances.files, instances.boxes)
    expected = get_estimator(model).estimate_poses(instances.files, instances.boxes)
    np.testing.assert_allclose(actual.estimate.pose, expected.estimate.pose, atol=1e-3)
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    assert np.isnan(actual.estimate.confidence).all()
    np.testing.assert_allclose(expected.estimate.confidence[0], model.validation_pdj, atol=1e-6)


def test_previous_stages_are_neither_compiled_nor_applied_again(model, instances):
    estimator, compiled_indices = get_estimator(model), []

    def record_compilation(stage_index):
        compiled_indices.append(stage_index)
        return estimator.compile_stage(stage_index)

    expected = estimator.estimate_poses(instances.files, instances.boxes).estimate
    first_stage = estimator.estimate_poses(instances.files, instances.boxes, stage_count=1).estimate
    output = replace(estimator, compile_stage=record_compilation).estimate_poses(
        instances.files, instances.boxes, first_stage
    )
    np.testing.assert_array_equal(output.estimate.pose, expected.pose)
    assert set(compiled_indices) == {1}


def test_refine_mask_selects_the_instances_that_later_stages_read(model, instances):
    estimator, refine_mask = get_estimator(model), np.array([False, True, False])
    expected = estimator.estimate_poses(instances.files, instances.boxes)
    files, first_stage = ["missing", instances.files[1], "missing"], expected.estimate[:, :1]
    actual = estimator.estimate_poses(files, expected.boxes, first_stage, refine_mask=refine_mask)
    stage_indices = refine_mask.astype(int)
    expected_poses = expected.estimate.pose[np.arange(3), stage_indices]
    np.testing.assert_allclose(actual.estimate.pose[:, 1], expected_poses, atol=1e-3)
    # No image is read if every stage has been applied.
    actual = estimator.estimate_poses(files, expected.boxes, first_stage, stage_count=1)
    np.testing.assert_array_equal(actual.estimate.pose, first_stage.pose)
