import numpy as np
import pytest

import deeppose
from deeppose.estimate import Estimate
from deeppose.evaluation import prediction_cache
from deeppose.prediction.estimator import EstimatorOutput, PoseEstimator


@pytest.fixture
def count_stage_applications(run_directory, synthetic_directory, tmp_path, monkeypatch):
    """Return a function that predicts through a cache, and returns how many stages it applied."""
    model = deeppose.load_model(run_directory)
    instances = deeppose.load_dataset(synthetic_directory).test
    stage_counts = []

    def estimate_labels(estimator, images, boxes, previous, stage_count):
        stage_counts.append(stage_count)
        estimate = Estimate(instances.poses, instances.mask * 1.0, instances.mask * 1.0)
        return EstimatorOutput(Estimate.stack([estimate] * stage_count, axis=1), boxes)

    def count_applications(stage_count):
        stage_counts.clear()
        estimator = PoseEstimator.from_networks(model.skeleton, model.networks[:stage_count])
        predictions = prediction_cache.predict_stages(estimator, instances, None, tmp_path)
        np.testing.assert_array_equal(predictions.poses[:, stage_count - 1], instances.poses)
        return len(stage_counts)

    monkeypatch.setattr(PoseEstimator, "estimate_poses", estimate_labels)
    return count_applications


@pytest.mark.parametrize("function_name", ["hash_module_code", "compute_plugin_digest"])
def test_code_change_invalidates_cache(count_stage_applications, monkeypatch, function_name):
    for digest, expected_count in (("old", 1), ("old", 0), ("new", 1)):
        monkeypatch.setattr(prediction_cache, function_name, lambda _, digest=digest: digest)
        assert count_stage_applications(1) == expected_count


def test_cache_reuses_leading_stages_and_replaces_corrupt_files(count_stage_applications, tmp_path):
    assert [count_stage_applications(stage_count) for stage_count in (1, 2, 2)] == [1, 1, 0]
    for path in tmp_path.glob("*.npz"):
        path.write_text("damaged")
    assert [count_stage_applications(2) for _ in range(2)] == [2, 0]
