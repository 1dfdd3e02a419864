"""Rescoring and OKS-NMS on values worked out from MMPose's definitions."""

import numpy as np
import pytest

from deeppose import Record
from deeppose.geometry import pad_boxes
from deeppose.prediction.top_down import apply_top_down_protocol, compute_crop_areas, rescore_poses
from deeppose.skeleton import COCO


def make_record(offset, box_score, height=100):
    keypoints = np.c_[np.full(17, offset), np.arange(17), np.full(17, 0.5)].ravel().tolist()
    box = pad_boxes(np.array([0.0, 0, 30, height])).tolist()
    return Record(keypoints=keypoints, skeleton="coco", bbox=box, box_score=box_score)


def test_score_averages_only_confidences_above_threshold():
    confidence = np.array([[0.9, 0.5, 0.2, 0.1], [0.2, 0.1, 0, 0], [0.4, np.nan, 0.6, 0.1]])
    np.testing.assert_allclose(rescore_poses(confidence, np.array([0.5, 1, 80])), [0.35, 0, 40])


def test_crop_area_is_that_of_the_enlarged_box_with_aspect_ratio_three_to_four():
    boxes = np.array([[5.0, 5, 30, 100], [5, 5, 120, 10]])
    np.testing.assert_allclose(compute_crop_areas(boxes), [93.75 * 125, 150 * 200])


def test_pose_is_suppressed_only_by_a_retained_pose_with_oks_above_threshold():
    offsets, mean_area = np.linspace(0, 20, 2001), (93.75 * 125 + 187.5 * 250) / 2
    oks = np.exp(-(offsets[:, None] ** 2) / (8 * COCO.oks_sigmas**2 * mean_area)).mean(axis=1)
    near, far = offsets[oks > 0.9].max(), offsets[oks < 0.9].min()

    def select_scores(*records):
        return [record["score"] for record in apply_top_down_protocol(records, COCO)]

    best = make_record(0, 0.8, height=200)
    assert select_scores(make_record(near, 0.6), best) == pytest.approx([0.4])
    assert select_scores(make_record(far, 0.6), best) == pytest.approx([0.4, 0.3])
    chain = best, make_record(near, 0.6), make_record(far, 0.002)
    assert select_scores(*chain) == pytest.approx([0.4, 0.001])
    assert select_scores() == []
