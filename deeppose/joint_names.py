"""Parsing joint names in any spelling: each joint's side, and its partner under a flip."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

JointPair = tuple[str, str]

_OPPOSITE_SIDES = {"left": "right", "right": "left"}
_SIDES = {"left": "left", "l": "left", "right": "right", "r": "right"}
_POSITIONS = {"f": "front", "h": "hind", "r": "rear", "t": "top", "b": "b"}  # b: back, or bottom
# Two-letter codes: both LF and FL mean left front.
_SIDE_CODES = {
    code: [_SIDES[side], position]
    for side in "lr"
    for letter, position in _POSITIONS.items()
    for code in (side + letter, letter + side)
}
_ABBREVIATIONS = {
    "sho": "shoulder",
    "elb": "elbow",
    "wri": "wrist",
    "kne": "knee",
    "ank": "ankle",
    "headtop": "head_top",
}
# An l or r without a separator is parsed as a side only before or after one of these.
_BILATERAL_PARTS = {
    *("shoulder", "elbow", "wrist", "hip", "knee", "ankle", "eye", "ear", "hand", "foot"),
    *("heel", "toe", "paw", "arm", "leg", "wing", "fin", *_ABBREVIATIONS),
}
_MIDLINE = {"spine", "back", "neck", "tail", "body", "trunk", "torso", "head", "nose", "center"}


def canonicalise_names(joints: Sequence[str]) -> list[str]:
    """Give each name one spelling: `left_shoulder` for `LShoulder`, `shoulder-left`, `lsho` etc.

    The other names resolve ambiguities: `rear` is the right ear only if there is also a `lear`.
    """
    context_words = set(_split_words(" ".join(joints).lower()))
    return [_canonicalise_in_context(joint, context_words) for joint in joints]


def match_joints(target_names: Sequence[str], source_names: Sequence[str]) -> dict[int, int]:
    """Map the index of each target joint to that of the source joint of the same name, if any.

    Canonical names are compared, unless two joints of one list have the same canonical name.
    """
    targets, sources = canonicalise_names(target_names), canonicalise_names(source_names)
    if any(len(set(names)) < len(names) for names in (targets, sources)):
        targets, sources = list(target_names), list(source_names)
    indices = {name: index for index, name in enumerate(sources)}
    return {index: indices[name] for index, name in enumerate(targets) if name in indices}


_match_joints_cached = functools.lru_cache(match_joints)  # a video repeats the call for every pose


def reorder_joints(
    values: Any,
    source_names: Sequence[str],
    target_names: Sequence[str],
    fill_value: Any = np.nan,
    axis: int = 1,
) -> Any:
    """Reorder the joint `axis` of `values` by name. Joints not in the source get `fill_value`."""
    matches = _match_joints_cached(tuple(target_names), tuple(source_names))
    indices = range(len(target_names))
    reordered = values.take(np.array([matches.get(index, 0) for index in indices]), axis)
    if missing_indices := [index for index in indices if index not in matches]:
        np.moveaxis(reordered, axis, 0)[missing_indices] = fill_value
    return reordered


def split_side_prefix(name: str) -> tuple[str, str]:
    """Split a canonical name into "left_", "right_" or "", and the body part."""
    prefix = next((prefix for prefix in ("left_", "right_") if name.startswith(prefix)), "")
    return prefix, name.removeprefix(prefix)


def infer_flip_pairs(joints: Sequence[str]) -> tuple[JointPair, ...]:
    """Pair the joints that differ only in side. Return no pairs if a flip might mislabel any."""
    names = canonicalise_names(joints)
    joint_by_name, pairs = dict(zip(names, joints, strict=True)), set()
    unsided_counts = Counter[str]()
    for name, joint in zip(names, joints, strict=True):
        flipped_name = "_".join(_OPPOSITE_SIDES.get(word, word) for word in name.split("_"))
        if (partner := joint_by_name.get(flipped_name)) is None or names.count(name) > 1:
            return ()
        if flipped_name != name:
            pairs.add((min(joint, partner), max(joint, partner)))
        elif (stem := strip_number_suffix(name)) not in _MIDLINE:
            unsided_counts[stem] += 1
    if max(unsided_counts.values(), default=0) > 1:  # paw1 to paw4 have sides, but unnamed ones
        return ()
    return tuple(sorted(pairs, key=lambda pair: joints.index(pair[0])))


def strip_number_suffix(name: str) -> str:
    return re.sub(r"_?\d+$", "", name)


def _canonicalise_in_context(name: str, context_words: Collection[str]) -> str:
    spaced_name = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    words = [
        _ABBREVIATIONS.get(word, word)
        for compound in _split_words(spaced_name)
        for word in _separate_side(compound, context_words)
    ]
    if side := next((word for word in words if word in _OPPOSITE_SIDES), None):
        words.insert(0, words.pop(words.index(side)))
    return "_".join(words) or name


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name)


def _separate_side(word: str, context_words: Collection[str]) -> list[str]:
    """Split `word` around the side that it contains, if any, and expand that to left or right."""
    if word in _SIDES or word in _SIDE_CODES:
        return _SIDE_CODES.get(word) or [_SIDES[word]]
    if word == "rear" and "lear" not in context_words:
        return [word]
    if match := re.fullmatch(r"(left|right)(.+)", word):
        return [match[1], match[2]]
    for match in re.finditer("left|right|^[lr]|[lr]$", word):
        prefix, side, suffix = word[: match.start()], _SIDES[match[0]], word[match.end() :]
        body_part = strip_number_suffix(prefix + suffix)
        has_partner = match[0] == side and prefix + _OPPOSITE_SIDES[side] + suffix in context_words
        if has_partner or body_part in _BILATERAL_PARTS or not body_part:
            return list(filter(None, (prefix, side, suffix)))
    return [word]
