import numpy as np
import pytest

from deeppose import DataError
from deeppose.data.readers.skeleton_file import reorder_skeleton
from deeppose.joint_names import canonicalise_names, infer_flip_pairs
from deeppose.skeleton import LSP, Skeleton

SPELLINGS = [
    lambda side, body_part: f"{side}-{body_part}",
    lambda side, body_part: f"{side}{body_part.title()}",
    lambda side, body_part: f"{side[0]}{body_part.title()}".replace(side[0], side[0].upper(), 1),
    lambda side, body_part: f"{side}{body_part}",
    lambda side, body_part: f"{side[0]}{body_part[:3]}",
    lambda side, body_part: f"{body_part}.{side[0].upper()}",
    lambda side, body_part: f"{body_part}{side}",
    lambda side, body_part: f"{side} {body_part}".upper(),
]


@pytest.mark.parametrize("format_name", SPELLINGS)
def test_skeleton_is_inferred_from_any_spelling(format_name):
    body_parts = "shoulder", "elbow", "wrist", "hip", "ear"
    joints = tuple(
        format_name(side, body_part) for body_part in body_parts for side in ("left", "right")
    )
    skeleton = Skeleton.from_joint_names(
        "skeleton", joints, [(joints[0], joints[2]), (joints[3], joints[1])]
    )
    assert skeleton.canonical_joints == tuple(
        f"{side}_{body_part}" for body_part in body_parts for side in ("left", "right")
    )
    assert skeleton.flip_indices == [1, 0, 3, 2, 5, 4, 7, 6, 9, 8]
    assert skeleton.diam_pair == (joints[0], joints[7]) and skeleton.is_human
    assert [limb.name for limb in skeleton.limbs] == ["left_upper_arm", "right_upper_arm"]
    assert list(skeleton.group_by_body_part(np.ones((1, 10)))) == [*body_parts, "mean"]


@pytest.mark.parametrize("name", ["ear", "rear", "leg", "rib", "lip", "ring", "upright", "tail"])
def test_word_without_side_is_unchanged(name):
    assert canonicalise_names([name, "ear", "rear", "leg", "rib", "lip", "rip"])[0] == name


@pytest.mark.parametrize(
    ("joints", "expected_indices"),
    [
        ("left_eye right_eye LF_paw RF_paw LR_paw RR_paw", [1, 0, 3, 2, 5, 4]),
        ("pawFL pawFR rear_left_leg rear_right_leg rear", [1, 0, 3, 2, 4]),
        ("L1 R1 L2 R2 spine1 spine2", [1, 0, 3, 2, 4, 5]),
        ("topleft topright", [1, 0]),
        ("left_eye_left left_eye_right right_eye_left right_eye_right", [3, 2, 1, 0]),
        ("left_eye right_eye left_paw", None),
        ("left_eye right_eye paw1 paw2", None),
        ("left_eye right_eye LEye", None),
        ("lock rock", None),
    ],
)
def test_flip_pairs_cover_all_sided_joints_or_none(joints, expected_indices):
    names = tuple(joints.split())
    assert (
        Skeleton.from_joint_names("", names).flip_indices if infer_flip_pairs(names) else None
    ) == expected_indices


def test_skeleton_file_is_reordered_to_match_labels_by_name():
    reversed_skeleton = Skeleton.from_joint_names(
        "mine", tuple(joint.replace("_", "-") for joint in LSP.joints[::-1])
    )
    matched = reorder_skeleton(LSP, reversed_skeleton, "labels.json")
    assert (
        matched.joints == reversed_skeleton.joints[::-1]
        and matched.flip_indices == LSP.flip_indices
    )
    assert (
        reorder_skeleton(Skeleton.from_joint_count(14), reversed_skeleton, "labels.json")
        == reversed_skeleton
    )
    with pytest.raises(DataError, match="head_top"):
        reorder_skeleton(LSP, Skeleton("mine", ("nose", *LSP.joints[:-1])), "labels.json")
