"""Key frames, and the corrections that are applied between them."""

import numpy as np
import pytest
from PIL import Image

from deeppose.data.images.pyramids import ImageWindow, InMemoryImage
from deeppose.estimate import Estimate
from deeppose.prediction.box_providers import Detection, estimate_first_stage
from deeppose.prediction.pipeline import Pipeline
from deeppose.prediction.propagation import PoseHistory, propagate_poses
from deeppose.skeleton import LSP

POSE = np.c_[150 + 25 * np.arange(14.0), 300 + 100 * (np.arange(14.0) % 3)]
BOX = [100, 200, 450, 450]


def make_estimate(pose, confidence):
    return Estimate(pose, np.full(14, confidence), np.ones(14))


def make_detection(pixels, box):
    image = Image.fromarray(pixels).resize((640, 960), Image.Resampling.BICUBIC)
    window = ImageWindow(InMemoryImage("", image), image.size, b"", image, np.zeros(2, int), 1)
    return Detection(window, np.array(box, float))


def correct_next_frame(key_pixels, next_pixels, next_pose):
    """Return the estimate after a key frame in which stage 1 was 9 pixels below POSE."""
    history, refined, biased_pose = PoseHistory(), make_estimate(POSE, 0.8), POSE + np.array([0, 9])
    biased_pose[13] += 100  # an outlier of stage 1, in the key frame only
    history.record_key_frame(make_estimate(biased_pose, 0.5), refined, 0, LSP)
    history.record_patches(refined, make_detection(key_pixels, BOX))
    detection = make_detection(next_pixels, BOX)
    return history.correct_estimate(make_estimate(next_pose, 0.4), detection, LSP)


def test_optical_flow_overrides_noise_outliers_and_swaps_of_first_stage(rng):
    texture = rng.integers(0, 256, (96, 64, 3), np.uint8)
    expected = POSE + np.array([10, 0])  # one texture pixel
    next_pose = expected + np.array([0, 9]) + rng.choice([-3, 3], POSE.shape)
    next_pose[12] += 100
    actual = correct_next_frame(texture, np.roll(texture, 1, axis=1), next_pose[LSP.flip_indices])
    errors = np.linalg.norm(actual.pose - expected, axis=1)
    assert errors[:12].max() < 2.5 and errors.max() < 6  # stage 1's are 4.2 even without its bias
    np.testing.assert_allclose(actual.confidence, 0.7)


def test_corrected_first_stage_is_used_where_patches_do_not_match(rng):
    texture, next_pose = rng.integers(0, 256, (96, 64, 3), np.uint8), POSE + np.array([40, 9])
    actual = correct_next_frame(texture, np.zeros_like(texture), next_pose)
    np.testing.assert_allclose(actual.pose[:13], POSE[:13] + np.array([40, 0]))
    np.testing.assert_allclose(actual.pose[13], next_pose[13])


@pytest.mark.parametrize(
    ("effort", "confidence", "expected"),
    [("balanced", 0.9, [0, 3]), ("balanced", 0.2, [0, 1, 2, 3]), ("full", 0.9, [0, 1, 2, 3])],
)
def test_only_confident_poses_at_balanced_effort_skip_refinement(
    model, frames, effort, confidence, expected
):
    pipeline = Pipeline.from_options(model, "image", effort=effort)
    detection, history = make_detection(frames[0], [100, 100, 400, 700]), PoseHistory()
    history.record_pose(make_estimate(POSE, confidence))
    key_indices, poses = [], []
    for index in range(4):
        (instance,) = propagate_poses(pipeline, [detection], [history], [np.zeros(2)], index / 15)
        poses.append(instance.last_stage.pose)
        key_indices += [index] if history.key_time == index / 15 else []
    assert key_indices == expected
    if effort == "balanced":  # the image is static, so the correction gives the refined pose
        np.testing.assert_allclose(poses[1], poses[0], atol=2)


@pytest.mark.parametrize("box", [[-64, -32, 768, 1024], [300, 400, 20, 30], [630, 950, 90, 90]])
def test_cropped_window_gives_the_same_first_stage(model, frames, box):
    pipeline = Pipeline.from_options(model, "image", effort="fast")
    detection = make_detection(frames[0], box)
    (instance,) = propagate_poses(pipeline, [detection], [PoseHistory()], [np.zeros(2)], 0)
    expected = estimate_first_stage(pipeline.model, [detection])[0]
    np.testing.assert_allclose(instance.last_stage.pose, expected.pose, atol=0.002 * max(box[2:]))
