from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from deeppose.detection.localiser import Localiser
from deeppose.estimate import Estimate
from deeppose.models.loading import BUNDLED_PATHS, FAST_MODEL, resolve_model
from deeppose.prediction.box_providers import Detection, select_instances
from deeppose.prediction.pipeline import InstancePrediction, Pipeline
from deeppose.prediction.presets import PRESETS, Preset
from deeppose.skeleton import COCO

FILES = [Path()] * 5  # too many for the networks to be warmed up


def make_detections(box_scores, pose_scores, sizes):
    """Return detections whose boxes and poses do not overlap, and their stage-1 estimate."""
    boxes = np.array([[1000.0 * index, 0, size, size] for index, size in enumerate(sizes)])
    confidence = np.repeat(np.array(pose_scores)[:, None], 3, axis=1)
    estimate = Estimate(np.repeat(boxes[:, None, :2], 3, axis=1), confidence, confidence**0)
    detections = [
        Detection(None, box, score, first_stage=estimate[row])
        for row, (box, score) in enumerate(zip(boxes, box_scores, strict=True))
    ]
    return detections, estimate


def test_instances_are_thresholded_except_for_a_submission():
    preset = Preset(min_instance_score=0.1, min_top_score=0.3)
    detections, estimate = make_detections([0.9, 0.4, 0.3], [0.5, 0.5, 0.2], [10, 100, 10])
    assert select_instances(detections, estimate, preset) == [1, 0]
    assert select_instances(detections[1:], estimate[1:], preset) == []
    assert select_instances(detections[1:], estimate[1:], preset.keep_all_instances()) == [0, 1]


def test_only_a_submission_lowers_the_thresholds():
    labelling = Pipeline.from_options(None, "auto", FILES, coco_format=True)
    submission = Pipeline.from_options(None, "auto", FILES, include_box_score=True)
    assert labelling.box_provider.preset == PRESETS["balanced"]
    assert submission.box_provider.preset == PRESETS["balanced"].keep_all_instances()


def test_balanced_effort_skips_improbable_detections_and_confident_poses_in_given_boxes():
    detections, _ = make_detections([0.9, 0.9, 0.1], [0.999, 0.6, 0.2], [50, 50, 50])
    balanced, full = (Pipeline.from_options(None, "image", effort=x) for x in ("balanced", "full"))
    assert balanced.select_refinements(detections).tolist() == [False, True, False]
    with_detector = Pipeline.from_options(None, "auto", FILES)
    assert with_detector.select_refinements(detections).tolist() == [True, True, False]
    assert full.select_refinements(detections).all()
    assert full.select_refinements([*detections, replace(detections[0], first_stage=None)]) is None


def test_balanced_default_model_starts_from_the_student():
    student, teacher = resolve_model(FAST_MODEL), resolve_model(None)
    model = resolve_model(None, "balanced")
    assert model.stage_count == 2 and not model.options.flip_average
    assert model.stage_configs[0] == student.stage_configs[0]
    assert model.stage_configs[1].backbone == teacher.stage_configs[1].backbone
    expected_pdj = [student.validation_pdj[0], teacher.validation_pdj[1]]
    np.testing.assert_array_equal(model.validation_pdj, expected_pdj)
    assert model.weights.digest not in (student.weights.digest, teacher.weights.digest)
    trained_digests = {*model.about.training_images.trained}
    assert all(trained_digests >= {*x.about.training_images.trained} for x in (student, teacher))


def test_fast_effort_downloads_nothing():
    pipeline = Pipeline.from_options(None, "auto", FILES, effort="fast")
    detector = Localiser.from_file(BUNDLED_PATHS[PRESETS["fast"].detector])  # not yet built
    assert pipeline.box_provider.detector.weights.digest == detector.weights.digest
    assert not any(config.backbone.pretrained for config in pipeline.model.stage_configs)
    with mock.patch("deeppose.networks.pretrained._read_hub_weights", side_effect=OSError):
        assert detector.module.config.backbone.is_pruned


@pytest.mark.parametrize(("joints", "has_face"), [("lsp", True), ("coco", False)])
def test_record_has_face_if_its_keypoints_omit_it(rng, joints, has_face):
    pipeline = Pipeline.from_options(None, "image", joints=joints)
    skeleton, image = pipeline.model.skeleton, mock.MagicMock(image_size=(9, 9))
    confidence = np.ones((1, len(skeleton)))
    estimate = Estimate(rng.integers(9, size=(1, len(skeleton), 2)), confidence, confidence)
    record = pipeline.make_record(InstancePrediction(Detection(image, np.ones(4)), estimate))
    assert ("face" in record) == has_face
    if has_face:
        expected = estimate.pose[0, skeleton.get_joint_indices(COCO.joints[:5])]
        np.testing.assert_array_equal(np.reshape(record["face"], (5, 3))[:, :2], expected)
