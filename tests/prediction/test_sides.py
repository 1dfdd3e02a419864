"""Correcting left and right, on synthetic tracks of a figure that rotates about its spine."""

import numpy as np
import pytest

from deeppose.data.records import Poses, Record
from deeppose.prediction.sides import LOOKAHEAD_FRAMES, correct_sides, find_pair_chains
from deeppose.skeleton import COCO, LSP, Skeleton

FPS = 30
X_OFFSETS = np.array([-10, -10, -10, 10, 10, 10, -25, -25, -20, 20, 25, 25, 0, 0])
Y_OFFSETS = np.array([180, 140, 100, 100, 140, 180, 100, 70, 40, 40, 70, 100, 35, 10])
ARM_ORDER = [0, 1, 2, 3, 4, 5, 11, 10, 9, 8, 7, 6, 12, 13]
FOREARM_ORDER = [0, 1, 2, 3, 4, 5, 11, 10, 8, 9, 7, 6, 12, 13]
COLLAPSED_ORDER = [0, 1, 2, 2, 1, 0, 6, 7, 8, 8, 7, 6, 12, 13]


def make_frames(angles, swapped_indices=(), order=LSP.flip_indices, fps=FPS):
    frames = []
    for index, angle in enumerate(angles):
        keypoints = np.c_[100 + index + np.cos(angle) * X_OFFSETS, Y_OFFSETS, np.full(14, 0.99)]
        joint_order = order if index in swapped_indices else slice(None)
        stage = {
            "keypoints": keypoints[joint_order].round(3).ravel().tolist(),
            "present": np.linspace(0.6, 1, 14)[joint_order].tolist(),
        }
        record = Record(stage, stages=[stage], bbox=[0, 0, 120, 240], time=index / fps, track=0)
        frames.append(Poses("clip", [record], index, index / fps))
    return frames


def find_wrong_indices(frames, angles, lookahead):
    pairs = zip(correct_sides(frames, LSP, lookahead), make_frames(angles), strict=True)
    return [actual.frame for actual, expected in pairs if actual != expected]


@pytest.mark.parametrize("order", [LSP.flip_indices, ARM_ORDER])
@pytest.mark.parametrize("lookahead", [0, LOOKAHEAD_FRAMES])
def test_confident_swaps_are_corrected(order, lookahead):
    frames = make_frames(angles := np.zeros(72), {10, 20, 21, *range(40, 55), 71}, order)
    assert find_wrong_indices(frames, angles, lookahead) == []


@pytest.mark.parametrize("order", [FOREARM_ORDER, COLLAPSED_ORDER])
@pytest.mark.parametrize("lookahead", [0, LOOKAHEAD_FRAMES])
def test_swap_through_ambiguous_frames_is_corrected(order, lookahead):
    frames = make_frames(angles := np.zeros(72), range(40, 60))
    frames[38:40] = make_frames(angles, {38, 39}, order)[38:40]
    expected = [38, 39] if order == COLLAPSED_ORDER else []  # no swap can separate the joints
    assert find_wrong_indices(frames, angles, lookahead) == expected


def test_face_is_swapped_too():
    face = np.c_[[100, 80, 120, 70, 130], np.full(5, 20), np.ones(5)]
    frames = make_frames(np.zeros(5))
    for poses in frames:
        order = [0, 2, 1, 4, 3] if poses.frame == 2 else slice(None)
        poses.records[0]["face"] = face[order].ravel().tolist()
    assert list(correct_sides(frames, LSP))[2].records[0]["face"] == face.ravel().tolist()


def test_wrong_first_frames_do_not_decide_the_track():
    frames = make_frames(angles := np.zeros(72), range(6))
    assert find_wrong_indices(frames, angles, LOOKAHEAD_FRAMES) == []
    assert max(find_wrong_indices(frames, angles, lookahead=0)) <= 12


@pytest.mark.parametrize("turn_frame_count", [8, 15, 60])
@pytest.mark.parametrize("lookahead", [0, LOOKAHEAD_FRAMES])
def test_real_turn_is_followed(turn_frame_count, lookahead):
    angles = np.r_[np.zeros(60), np.linspace(0, np.pi, turn_frame_count), np.full(60, np.pi)]
    assert find_wrong_indices(make_frames(angles), angles, lookahead) == []


def test_persistent_change_overrides_continuity():
    angles = np.r_[np.zeros(90), np.full(90, np.pi)]  # such as an undetected cut
    assert find_wrong_indices(make_frames(angles), angles, LOOKAHEAD_FRAMES) == []
    assert max(find_wrong_indices(make_frames(angles), angles, lookahead=0)) < 90 + 2.5 * FPS


def test_sparse_frames_are_unchanged():
    frames = make_frames([0, np.pi, 0, 0, np.pi], fps=1)
    assert list(correct_sides(frames, LSP)) == frames


def test_paired_joints_are_grouped_by_limbs():
    (chain,) = find_pair_chains(LSP)
    assert chain.pairs.shape == (6, 2) and len(chain.links) == 5
    assert sorted(len(chain.pairs) for chain in find_pair_chains(COCO)) == [1, 1, 6]
    frames = make_frames(np.zeros(5), {2})
    assert list(correct_sides(frames, Skeleton.from_joint_count(14))) == frames
