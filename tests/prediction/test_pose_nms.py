import numpy as np

from deeppose.detection.nms import apply_box_nms
from deeppose.detection.outputs import DetectorOutput
from deeppose.estimate import Estimate
from deeppose.prediction.box_providers import apply_pose_nms


def test_pose_nms_suppresses_half_body_duplicate(rng):
    pose = rng.uniform(0, [100, 200], (14, 2))
    upper_body_pose = np.where(pose[:, 1:] < 100, pose + 1, 50)
    poses, confidence = np.array([upper_body_pose, pose, np.add(pose, [40, 0])]), np.ones((3, 14))
    confidence[0] = pose[:, 1] < 100
    boxes = np.array([[0, 0, 100, 100], [0, 0, 100, 200], [0, 0, 110, 200]], float)
    estimate = Estimate(poses, confidence, confidence)
    assert apply_pose_nms(estimate, boxes, np.array([0.5, 0.9, 0.6])) == [1, 2]


def test_box_nms_merges_overlapping_boxes_and_drops_weak_or_empty_ones():
    edges = [[0, 0, 10, 20], [0, 0, 10, 22], [30, 0, 40, 20], [50, 0, 60, 9], [5, 5, 5, 5]]
    scores, corners = np.array([0.8, 0.8, 0.9, 0.01, 0.7]), np.reshape(edges, (5, 2, 2))
    candidates = DetectorOutput(scores, corners.astype(float), np.ones((5, 1)))
    output = apply_box_nms(candidates)
    assert output.presence.tolist() == [0.9, 0.8]
    np.testing.assert_allclose(output.corners.reshape(2, 4), [edges[2], [0, 0, 10, 21]], atol=0.1)
    assert apply_box_nms(candidates[3:4]).corners.shape == (0, 2, 2)
