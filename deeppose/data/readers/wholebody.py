"""COCO-WholeBody, which stores 116 foot, face and hand points beside COCO's 17 `keypoints`."""

from itertools import pairwise

from deeppose.data.readers.parsing import JsonObject
from deeppose.joint_names import infer_flip_pairs
from deeppose.sigmas import FINGERS, SIDES, WHOLEBODY_SIGMAS
from deeppose.skeleton import COCO, Limb, Skeleton

EXTRA_POINT_COUNTS = {"foot_kpts": 6, "face_kpts": 68, "lefthand_kpts": 21, "righthand_kpts": 21}
# Runs of the 68-point face layout, as (first index, its mirror index, pair count). Within a run,
# the first index ascends as the mirror index descends.
_FACE_MIRROR_RUNS = (
    *((0, 16, 8), (17, 26, 5), (31, 35, 2)),  # jaw, eyebrows, nostrils
    *((36, 45, 4), (40, 47, 2)),  # eyes
    *((48, 54, 3), (55, 59, 2), (60, 64, 2), (65, 67, 1)),  # lips
)


def _make_skeleton() -> Skeleton:
    joints = tuple(WHOLEBODY_SIGMAS)
    sided_pairs = infer_flip_pairs([joint for joint in joints if not joint.startswith("face_")])
    face_pairs = [
        (f"face_{first + offset}", f"face_{mirror - offset}")
        for first, mirror, pair_count in _FACE_MIRROR_RUNS
        for offset in range(pair_count)
    ]
    finger_limbs = [
        Limb.from_joints(f"{side}_{finger}", f"{side}_{start}", f"{side}_{end}")
        for side in SIDES
        for finger in FINGERS
        for start, end in pairwise(
            ["hand_root", *(f"{finger}{position}" for position in range(1, 5))]
        )
    ]
    limbs, flip_pairs = (*COCO.limbs, *finger_limbs), (*sided_pairs, *face_pairs)
    return Skeleton("wholebody", joints, limbs, flip_pairs, COCO.diam_pair)


WHOLEBODY = _make_skeleton()


def has_wholebody_points(entry: JsonObject) -> bool:
    """Return True if an annotation or result has foot, face or hand points, under any key."""
    return any(map(entry.get, EXTRA_POINT_COUNTS)) or _is_merged(entry)


def merge_keypoints(entry: JsonObject) -> list[float]:
    """Return the 133 (x, y, visibility) triples as a flat list, with zeros for an absent key."""
    if _is_merged(entry):
        return list(entry["keypoints"])
    merged: list[float] = []
    for key, point_count in ({"keypoints": len(COCO)} | EXTRA_POINT_COUNTS).items():
        values = entry.get(key) or [0] * (3 * point_count)
        if len(values) != 3 * point_count:
            raise ValueError(f"'{key}' has {len(values)} numbers, not {3 * point_count}")
        merged += values
    return merged


def _is_merged(entry: JsonObject) -> bool:
    return len(entry.get("keypoints") or ()) == 3 * len(WHOLEBODY)
