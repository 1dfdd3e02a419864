"""The lines that connect a pose's joints in a drawing, and the body side of each joint.

A skeleton's limbs are those that PCP scores, so the built-in ones have no face, neck or flanks.
"""

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from deeppose.skeleton import COCO, LSP, Skeleton

FACE_JOINTS = COCO.joints[:5]
_SIDES = "left", "right"
_SHOULDERS, _HIPS = ("left_shoulder", "right_shoulder"), ("left_hip", "right_hip")
_HUMAN_CHAINS = [
    _SHOULDERS,
    _HIPS,
    *(
        tuple(f"{side}_{part}" for part in parts.split())
        for parts in ("shoulder hip knee ankle", "shoulder elbow wrist")
        for side in _SIDES
    ),
    ("left_ear", "left_eye", "nose", "right_eye", "right_ear"),
]


class Connection(NamedTuple):
    """A line between the midpoints of two groups of joints, which have canonical names."""

    start: tuple[str, ...]
    end: tuple[str, ...]


class Layout(NamedTuple):
    """How a skeleton is drawn."""

    joints: tuple[str, ...]  # canonical names
    sides: Mapping[str, str]  # "left" or "right", for the joints that have a side
    connections: list[Connection]
    is_human: bool  # whether `connect_head` applies


@functools.lru_cache
def get_layout(skeleton: Skeleton) -> Layout:
    """Return a person's layout for a skeleton with the built-in limbs, or else its own limbs."""
    joints = skeleton.canonical_joints
    joints = joints if len({*joints}) == len(joints) else skeleton.joints
    names = dict(zip(skeleton.joints, joints, strict=True))
    is_human = LSP.limbs[-1] in skeleton.limbs or (skeleton.is_human and not skeleton.limbs)
    connections = [*connect_joints(*_HUMAN_CHAINS)] if is_human else []
    for limb in skeleton.limbs:
        if not (is_human and limb in LSP.limbs):
            start, end = (tuple(names[name] for name in end) for end in (limb.start, limb.end))
            # A limb that ends between two joints has a line across that end.
            connections += [Connection(start, end), *connect_joints(start, end)]
    sides = {
        names[joint]: side
        for pair in skeleton.flip_pairs
        for joint, side in zip(pair, _SIDES, strict=True)
    }
    sides |= {
        name: side
        for name in joints + FACE_JOINTS
        for side in _SIDES
        if name.startswith(side + "_")
    }
    return Layout(joints, sides, connections, is_human)


def connect_joints(*chains: Iterable[str]) -> list[Connection]:
    """Return a connection between each two consecutive joints of each chain."""
    pairs = (pair for chain in chains for pair in itertools.pairwise(chain))
    return [Connection((start,), (end,)) for start, end in pairs]


def connect_head(visible_joints: Collection[str]) -> list[Connection]:
    """Connect the shoulders, the neck and the head, skipping the joints that are not visible."""
    head = ("nose",) if "nose" in visible_joints else (*FACE_JOINTS, "head_top")
    groups = (
        tuple(name for name in group if name in visible_joints)
        for group in (_SHOULDERS, ("neck",), head)
    )
    return [Connection(*pair) for pair in itertools.pairwise(filter(None, groups))]
