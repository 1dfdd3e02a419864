"""OKS sigmas: the benchmarks' values by joint name, and a skeleton file's overrides."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from pydantic import TypeAdapter

from deeppose import DataError, Skeleton, load_skeleton
from deeppose.data.readers.skeleton_file import reorder_skeleton
from deeppose.data.readers.wholebody import WHOLEBODY
from deeppose.skeleton import COCO, MAX_JOINTS, merge_skeletons

LIMB_SIGMAS = [79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]
AP10K_SIGMAS = [25, 25, 26, 35, 35, 79, 72, 62, 79, 72, 62, 107, 87, 89, 107, 87, 89]
AP10K_JOINTS = """left_eye right_eye nose neck root_of_tail left_shoulder left_elbow left_front_paw
    right_shoulder right_elbow right_front_paw left_hip left_knee left_back_paw right_hip
    right_knee right_back_paw"""
AP10K_SHORT_JOINTS = """L_Eye R_Eye Nose Neck Root-of-tail L_Shoulder L_Elbow L_F_Paw R_Shoulder
    R_Elbow R_F_Paw L_Hip L_Knee L_B_Paw R_Hip R_Knee R_B_Paw"""


@pytest.mark.parametrize(
    ("joints", "expected_thousandths"),
    [
        ([*COCO.joints[5:], "head", "neck"], [*LIMB_SIGMAS, 79, 79]),
        (["neck", "top_head", *COCO.joints[5:]], [79, 79, *LIMB_SIGMAS]),
        ([*COCO.joints[5:], "pelvis"], [*LIMB_SIGMAS, 50]),
        (AP10K_JOINTS.split(), AP10K_SIGMAS),
        (AP10K_SHORT_JOINTS.split(), AP10K_SIGMAS),
        (["LHeel", "RHeel", "face-47", "right_thumb4"], [66, 94, 34, 47]),
        (["nose", "tail"], [50, 50]),
    ],
)
def test_sigmas_match_benchmark_by_joint_name(joints, expected_thousandths):
    sigmas = Skeleton("test", tuple(joints)).oks_sigmas
    assert 1000 * sigmas == pytest.approx(expected_thousandths)


def test_wholebody_sigmas_match_published_sums_by_body_part():
    groups = np.split(WHOLEBODY.oks_sigmas, [17, 23, 91, 112])
    assert [group.sum() for group in groups] == pytest.approx([1.138, 0.48, 1.137, 0.553, 0.553])


@pytest.fixture
def load_toml(tmp_path):
    def load_with_sigmas(sigmas, joints=("nose", "tail")):
        path = tmp_path / "skeleton.toml"
        path.write_text(f"joints = {json.dumps(joints)}\nsigmas = {sigmas}")
        return load_skeleton(path)

    return load_with_sigmas


@pytest.mark.parametrize(
    ("sigmas", "expected"),
    [("[0.1, 0.2]", [0.1, 0.2]), ("0.1", [0.1, 0.1]), ("{tail = 0.2}", [0.05, 0.2])],
)
def test_skeleton_file_sets_sigmas(load_toml, sigmas, expected):
    skeleton = load_toml(sigmas)
    assert skeleton.oks_sigmas.tolist() == expected
    reordered = reorder_skeleton(Skeleton("labels", ("tail", "nose")), skeleton, "labels.json")
    assert reordered.oks_sigmas.tolist() == expected[::-1]
    merged = merge_skeletons([Skeleton("fin", ("fin",)), skeleton])
    assert merged.oks_sigmas.tolist() == [0.05, *expected]


@pytest.mark.parametrize("sigmas", ["[0.1]", "[0.1, 0]", "nan", "26", "{tale = 0.1}", "'wide'"])
def test_invalid_sigmas_raise(load_toml, sigmas):
    with pytest.raises(DataError, match="'sigmas'"):
        load_toml(sigmas)


def test_sigmas_round_trip_and_leave_training_identity_unchanged():
    custom = replace(COCO, sigmas=(0.1,) * 17)
    assert (custom, repr(custom)) == (COCO, repr(COCO))
    fields, adapter = asdict(custom), TypeAdapter(Skeleton)
    assert adapter.validate_json(json.dumps(fields)).sigmas == custom.sigmas
    del fields["sigmas"]
    assert adapter.validate_json(json.dumps(fields)).oks_sigmas[0] == 0.026


def test_excessive_joint_count_raises_before_allocation(load_toml):
    with pytest.raises(DataError, match="300,000,000 joints"):
        Skeleton.from_joint_count(300_000_000)
    with pytest.raises(DataError, match=f"{MAX_JOINTS:,}"):
        load_toml("[]", [f"left_{index}" for index in range(MAX_JOINTS + 1)])
