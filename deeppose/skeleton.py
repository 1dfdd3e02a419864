"""Skeletons: joints, limbs, flip pairs and the pair of joints that measures the torso."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from deeppose.errors import DataError, format_suggestion
from deeppose.joint_names import (
    JointPair,
    canonicalise_names,
    infer_flip_pairs,
    match_joints,
    split_side_prefix,
    strip_number_suffix,
)
from deeppose.sigmas import look_up_sigmas

_ARMS = {"upper_arm": ("shoulder", "elbow"), "lower_arm": ("elbow", "wrist")}
_LEGS = {"upper_leg": ("hip", "knee"), "lower_leg": ("knee", "ankle")}
_TORSO_DIAGONAL = ("left_shoulder", "right_hip")
MAX_JOINTS = 2000  # dense face meshes have about 500


def check_joint_count(joint_count: int, source: object) -> None:
    """Raise if `source` declares more than MAX_JOINTS. Call this before allocating per joint."""
    if joint_count > MAX_JOINTS:
        raise DataError(
            f"{source} has {joint_count:,} joints, and the limit is {MAX_JOINTS:,}; "
            "correct the joint count, or keep a subset of the joints"
        )


@dataclass(frozen=True)
class Limb:
    """A line segment of a skeleton, which PCP scores and overlays draw.

    Attributes:
        name: The limb's name. Scores pool names that differ only in a `left_` or `right_` prefix.
        start: The joints whose midpoint is one end of the limb; usually a single joint.
        end: The joints whose midpoint is the other end.

    Example:
        ```python
        torso = deeppose.Limb("torso", ("left_hip", "right_hip"), ("neck",))
        ```
    """

    name: str
    start: tuple[str, ...]
    end: tuple[str, ...]

    @classmethod
    def from_joints(cls, name: str, start: str, end: str) -> Self:
        return cls(name, (start,), (end,))


@dataclass(frozen=True)
class Skeleton:
    """The joints of a pose and their relations. `len(skeleton)` is the number of joints.

    Attributes:
        name: The name that messages use.
        joints: The joints' unique names, in the order of a pose's rows. Scores pool names that
            differ only in their side.
        limbs: The `Limb` objects that PCP scores and overlays draw.
        flip_pairs: The pairs of joints that a horizontal flip swaps. Without any, images are never
            flipped.
        diam_pair: The two joints whose distance is the torso diameter, or None if there is no
            torso.
        sigmas: One OKS sigma for each joint, or empty to look them up by joint name.

    Example:
        ```python
        body = deeppose.Limb("body", ("nose",), ("tail",))
        fish = deeppose.Skeleton("fish", ("nose", "tail"), (body,), diam_pair=("nose", "tail"))
        ```
    """

    name: str
    joints: tuple[str, ...]
    limbs: tuple[Limb, ...] = ()
    flip_pairs: tuple[JointPair, ...] = ()
    diam_pair: JointPair | None = None
    # Sigmas affect only scoring, so they are excluded from equality and from the repr that cache
    # keys hash.
    sigmas: tuple[float, ...] = field(default=(), repr=False, compare=False)

    def __post_init__(self) -> None:
        check_joint_count(len(self), source := f"skeleton '{self.name}'")
        if not self.joints or len(set(self.joints)) != len(self):
            raise DataError(f"{source} needs at least one joint, and a unique name for each")
        paired_joints = [joint for pair in self.flip_pairs for joint in pair]
        limb_joints = [joint for limb in self.limbs for joint in limb.start + limb.end]
        for joint in (*limb_joints, *paired_joints, *(self.diam_pair or ())):
            if joint not in self.joints:
                hint = format_suggestion(joint, self.joints)
                raise DataError(f"{source} has no joint '{joint}'; {hint}")
        if len(set(paired_joints)) < len(paired_joints):
            raise DataError(f"{source} gives a joint two flip partners; keep one")
        are_sigmas_in_range = all(0 < sigma <= 1 for sigma in self.sigmas)
        if len(self.sigmas) not in (0, len(self)) or not are_sigmas_in_range:
            raise DataError(
                f"{source} needs one of 'sigmas' for each of its {len(self)} joints, "
                "above 0 and at most 1 (COCO's nose has 0.026); correct 'sigmas'"
            )

    @classmethod
    def from_joint_names(
        cls,
        name: str,
        joints: tuple[str, ...],
        edges: Iterable[JointPair] = (),
        flip_pairs: tuple[JointPair, ...] | None = None,
        diam_pair: JointPair | None = None,
    ) -> Self:
        """Create a skeleton, inferring limb names and any omitted pairs from the joints' names."""
        check_joint_count(len(joints), f"skeleton '{name}'")
        flip_pairs = infer_flip_pairs(joints) if flip_pairs is None else flip_pairs
        names = _canonicalise_bilateral_joints(joints)
        limbs = tuple(
            Limb.from_joints(_make_limb_name(*(names.get(end, end) for end in edge)), *edge)
            for edge in edges
        )
        joint_by_name = dict(zip(canonicalise_names(joints), joints, strict=True))
        shoulder, hip = map(joint_by_name.get, _TORSO_DIAGONAL)
        diagonal = (shoulder, hip) if shoulder and hip else None
        return cls(name, joints, limbs, flip_pairs, diam_pair or diagonal)

    @classmethod
    def from_joint_count(cls, joint_count: int) -> Self:
        """Create a skeleton whose joints are named "1", "2" and so on."""
        check_joint_count(joint_count, "the skeleton")
        return cls("numbered points", tuple(map(str, range(1, joint_count + 1))))

    def __len__(self) -> int:
        return len(self.joints)

    @property
    def canonical_joints(self) -> tuple[str, ...]:
        """The joints' names in one spelling, such as `left_shoulder`, to match skeletons by."""
        return tuple(canonicalise_names(self.joints))

    @property
    def is_numbered(self) -> bool:
        """Whether the joints' names differ only by a number, and so identify no body parts."""
        return len({*map(strip_number_suffix, self.canonical_joints)}) == 1

    @property
    def is_human(self) -> bool:
        return any("wrist" in name for name in self.canonical_joints) and bool(self.diam_pair)

    @property
    def oks_sigmas(self) -> np.ndarray:
        """The sigmas (k,) that OKS uses: `sigmas` if set, otherwise a benchmark's by joint name."""
        return np.array(self.sigmas if len(self.sigmas) else look_up_sigmas(self.joints))

    @property
    def flip_indices(self) -> list[int]:
        """For each joint, the index of the joint that it becomes under a horizontal flip."""
        partners = dict(self.flip_pairs) | {second: first for first, second in self.flip_pairs}
        return self.get_joint_indices(partners.get(joint, joint) for joint in self.joints)

    @property
    def torso_diagonals(self) -> list[list[int]]:
        """The joint indices of `diam_pair` and of its flipped pair; empty if there is no torso."""
        indices = self.get_joint_indices(self.diam_pair or ())
        return [indices, [self.flip_indices[index] for index in indices]] if indices else []

    def get_joint_indices(self, names: Iterable[str]) -> list[int]:
        return [self.joints.index(name) for name in names]

    def group_by_body_part(
        self, values: np.ndarray, per_limb: bool = False
    ) -> dict[str, np.ndarray]:
        """Group the columns of `values` (N, joints), or with `per_limb` (N, limbs), by body part.

        Left and right are pooled, "mean" has every column, and a group that is all NaN is omitted.
        """
        names = [limb.name for limb in self.limbs] if per_limb else self.joints
        canonical_names = {} if per_limb else _canonicalise_bilateral_joints(self.joints)
        body_parts = np.array([_get_body_part(canonical_names.get(name, name)) for name in names])
        groups = {str(name): values[:, body_parts == name] for name in body_parts}
        groups["mean"] = values
        return {name: group for name, group in groups.items() if not np.isnan(group).all()}


def merge_skeletons(skeletons: Sequence[Skeleton]) -> Skeleton:
    """Return the first skeleton, extended by the others' joints that it lacks, matched by name."""
    merged, *others = skeletons
    for other in others:
        matches = match_joints(other.joints, merged.joints)
        new_joints = tuple(name for index, name in enumerate(other.joints) if index not in matches)
        if not new_joints:
            continue
        # The name that each joint of `other` has in the result.
        names = {
            name: merged.joints[matches[index]] if index in matches else name
            for index, name in enumerate(other.joints)
        }
        limbs = [
            Limb(limb.name, *(tuple(names[name] for name in end) for end in (limb.start, limb.end)))
            for limb in other.limbs
            if {*limb.start, *limb.end} & {*new_joints}
        ]
        # A flip is safe only if both skeletons define it, and it maps new joints to new joints.
        pairs = [pair for pair in other.flip_pairs if {*pair} & {*new_joints}]
        are_pairs_new = all({*pair} <= {*new_joints} for pair in pairs)
        can_flip = merged.flip_pairs and other.flip_pairs and are_pairs_new
        diagonal = other.diam_pair and (names[other.diam_pair[0]], names[other.diam_pair[1]])
        sigmas = np.r_[merged.oks_sigmas, other.oks_sigmas[other.get_joint_indices(new_joints)]]
        merged = Skeleton(
            f"{merged.name}+{other.name}",
            merged.joints + new_joints,
            (*merged.limbs, *limbs),
            (*merged.flip_pairs, *pairs) if can_flip else (),
            merged.diam_pair or diagonal,
            tuple(sigmas.tolist()) if merged.sigmas or other.sigmas else (),
        )
    return merged


def _get_body_part(name: str) -> str:
    return split_side_prefix(name)[1]


def _canonicalise_bilateral_joints(joints: tuple[str, ...]) -> dict[str, str]:
    """Return the canonical name of each joint whose body part the skeleton has on both sides."""
    names = canonicalise_names(joints)
    return {
        joint: name
        for joint, name in zip(joints, names, strict=True)
        if all(side + _get_body_part(name) in names for side in ("left_", "right_"))
    }


def _make_limb_name(start: str, end: str) -> str:
    """Name the limb between two joints: `left_upper_arm`, `left_hip-toe` or `nose-tail`."""
    (side, start_part), end_part = split_side_prefix(start), _get_body_part(end)
    if start_part == end_part:
        return f"{start_part}-{end_part}"
    if not side or not end.startswith(side):
        return f"{start}-{end}"
    names = (name for name, ends in (_ARMS | _LEGS).items() if {*ends} == {start_part, end_part})
    return side + next(names, f"{start_part}-{end_part}")


def _make_human_skeleton(
    name: str, joint_names: str, bilateral_limbs: dict[str, JointPair], *midline_limbs: Limb
) -> Skeleton:
    joints = tuple(joint_names.split())
    limbs = [
        Limb.from_joints(f"{side}_{limb}", f"{side}_{start}", f"{side}_{end}")
        for limb, (start, end) in bilateral_limbs.items()
        for side in ("left", "right")
    ]
    flip_pairs = infer_flip_pairs(joints)
    return Skeleton(name, joints, (*limbs, *midline_limbs), flip_pairs, _TORSO_DIAGONAL)


_HEAD = Limb.from_joints("head", "neck", "head_top")
_TORSO = Limb("torso", ("left_hip", "right_hip"), ("left_shoulder", "right_shoulder"))

LSP = _make_human_skeleton(
    "lsp",
    """right_ankle right_knee right_hip left_hip left_knee left_ankle
    right_wrist right_elbow right_shoulder left_shoulder left_elbow left_wrist neck head_top""",
    _ARMS | _LEGS,
    _HEAD,
    _TORSO,
)
FLIC = _make_human_skeleton(
    "flic",
    """left_shoulder left_elbow left_wrist right_shoulder right_elbow right_wrist
    left_hip right_hip left_eye right_eye nose""",
    _ARMS,
    _TORSO,
)
MPII = _make_human_skeleton(
    "mpii",
    """right_ankle right_knee right_hip left_hip left_knee left_ankle pelvis thorax neck head_top
    right_wrist right_elbow right_shoulder left_shoulder left_elbow left_wrist""",
    _ARMS | _LEGS,
    _HEAD,
    _TORSO,
)
COCO = _make_human_skeleton(
    "coco",
    """nose left_eye right_eye left_ear right_ear left_shoulder right_shoulder left_elbow
    right_elbow left_wrist right_wrist left_hip right_hip left_knee right_knee left_ankle
    right_ankle""",
    _ARMS | _LEGS,
    _TORSO,
)
# Buffy's files call the limbs on the image's left "left". Here, as in Image Parse, they are the
# right ones of someone who faces the viewer.
BUFFY = _make_human_skeleton(
    "buffy",
    """head_top neck right_shoulder right_elbow left_shoulder left_elbow right_wrist left_wrist
    right_hip left_hip""",
    _ARMS,
    _HEAD,
    _TORSO,
)
BUILT_IN_SKELETONS = {skeleton.name: skeleton for skeleton in (LSP, FLIC, MPII, COCO)}


def resolve_skeleton(
    name: str, joints: tuple[str, ...], edges: Iterable[JointPair] = ()
) -> Skeleton:
    """Return the built-in skeleton that has `joints`, or else one inferred from their names."""
    matches = (skeleton for skeleton in BUILT_IN_SKELETONS.values() if skeleton.joints == joints)
    return next(matches, None) or Skeleton.from_joint_names(name, joints, edges)
