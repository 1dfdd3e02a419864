"""The per-joint OKS sigmas that the keypoint benchmarks publish, looked up by joint name."""

from collections.abc import Mapping, Sequence

from deeppose.joint_names import canonicalise_names, split_side_prefix

DEFAULT_SIGMA = 0.05  # for a joint that no benchmark has measured
SIDES = "left", "right"


def _add_sides(**sigmas: float) -> dict[str, float]:
    return {f"{side}_{part}": sigma for part, sigma in sigmas.items() for side in SIDES}


_LIMB_SIGMAS = _add_sides(
    shoulder=0.079, elbow=0.072, wrist=0.062, hip=0.107, knee=0.087, ankle=0.089
)
COCO_SIGMAS = {"nose": 0.026} | _add_sides(eye=0.025, ear=0.035) | _LIMB_SIGMAS
CROWDPOSE_SIGMAS = _LIMB_SIGMAS | {"head": 0.079, "neck": 0.079}
AP10K_SIGMAS = {"nose": 0.026, "neck": 0.035, "root_of_tail": 0.035} | _add_sides(
    eye=0.025, shoulder=0.079, elbow=0.072, front_paw=0.062, hip=0.107, knee=0.087, back_paw=0.089
)

# COCO-WholeBody (Jin et al. 2020), in thousandths and in the order of its annotations.
_FOOT_JOINTS = [f"{side}_{part}" for side in SIDES for part in ("big_toe", "small_toe", "heel")]
_FOOT_SIGMAS = "68 66 66 92 94 94 "
_FACE_JOINTS = [f"face_{index}" for index in range(68)]
_FACE_SIGMAS = (
    "42 43 44 43 40 35 31 25 20 23 29 32 37 38 43 41 45 "  # jaw
    "13 12 11 11 12 12 11 11 13 15 "  # eyebrows
    "9 7 7 7 12 9 8 16 10 "  # nose
    "17 11 9 11 9 7 13 8 11 12 10 34 "  # eyes
    "8 8 9 8 8 7 10 8 9 9 9 7 7 8 11 8 8 8 10 8 "  # mouth
)
FINGERS = "thumb", "forefinger", "middle_finger", "ring_finger", "pinky_finger"
_HAND_PARTS = ["hand_root", *(f"{finger}{index}" for finger in FINGERS for index in range(1, 5))]
_HAND_JOINTS = [f"{side}_{part}" for side in SIDES for part in _HAND_PARTS]
_HAND_SIGMAS = "29 22 35 37 47 26 25 24 35 18 24 22 26 17 21 21 32 20 19 22 31 "
WHOLEBODY_SIGMAS = COCO_SIGMAS | {
    joint: int(thousandths) / 1000
    for joint, thousandths in zip(
        _FOOT_JOINTS + _FACE_JOINTS + _HAND_JOINTS,
        (_FOOT_SIGMAS + _FACE_SIGMAS + 2 * _HAND_SIGMAS).split(),
        strict=True,
    )
}

# Each benchmark's sigmas, and the joints that identify a skeleton as a variant of it.
_BENCHMARKS = (
    (WHOLEBODY_SIGMAS, _LIMB_SIGMAS),  # includes COCO
    (CROWDPOSE_SIGMAS, _LIMB_SIGMAS),
    (AP10K_SIGMAS, AP10K_SIGMAS),
)
_ALIASES = {"head_top": "head", "top_head": "head", "tail_root": "root_of_tail"}
_ALIASES |= {"f_paw": "front_paw", "b_paw": "back_paw", "hind_paw": "back_paw"}


def look_up_sigmas(joints: Sequence[str]) -> tuple[float, ...]:
    """Return each joint's sigma in the applicable benchmark that names the most of `joints`.

    A benchmark applies if `joints` is a subset of its joints, or has all its identifying joints.
    A shared name alone does not suffice: COCO's sigma for `nose` says nothing about a fish.
    """
    names = _normalise_names(joints)
    name_set = set(names)
    applicable: list[Mapping[str, float]] = [
        sigmas
        for sigmas, identifying in _BENCHMARKS
        if sigmas.keys() >= name_set or identifying.keys() <= name_set
    ]
    best = max(applicable or [{}], key=lambda sigmas: len(sigmas.keys() & name_set))
    return tuple(best.get(name, DEFAULT_SIGMA) for name in names)


def is_crowdpose(joints: Sequence[str]) -> bool:
    return set(_normalise_names(joints)) == CROWDPOSE_SIGMAS.keys()


def _normalise_names(joints: Sequence[str]) -> list[str]:
    sides_and_parts = map(split_side_prefix, canonicalise_names(joints))
    return [side + _ALIASES.get(part, part) for side, part in sides_and_parts]
