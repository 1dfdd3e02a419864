"""Read `skeleton.toml`, and align its joints with those of the labels."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from deeppose.errors import DataError, format_suggestion
from deeppose.joint_names import JointPair, match_joints
from deeppose.skeleton import Skeleton
from deeppose.utils.files import read_toml

SKELETON_FILE = "skeleton.toml"


class _SkeletonFile(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    joints: tuple[str, ...]
    name: str | None = None
    limbs: list[JointPair] = []
    flip_pairs: tuple[JointPair, ...] | None = None
    diam_pair: JointPair | None = None
    sigmas: list[float] | dict[str, float] | float = []


def load_skeleton(path: str | Path) -> Skeleton:
    """Read a [skeleton file](data.md#the-skeleton-file).

    Args:
        path: A TOML file with a list of `joints`. If it omits `flip_pairs` or `diam_pair`, they are
            inferred from the joints' names.

    Returns:
        A `Skeleton`. Its `sigmas` are for OKS: one for each joint, or empty to select them by
        joint name.

    Example:
        ```python
        skeleton = deeppose.load_skeleton("fish.toml")
        dataset = deeppose.load_dataset("labels.json", skeleton=skeleton)
        ```
    """
    if not (path := Path(path)).is_file():
        raise DataError(f"no skeleton file at {path}; correct the path")
    content, valid_keys = read_toml(path, DataError), _SkeletonFile.model_fields
    for key in content.keys() - valid_keys.keys():
        raise DataError(f"{path}: unknown key '{key}'; {format_suggestion(key, valid_keys)}")
    try:
        file = _SkeletonFile.model_validate(content)
    except ValidationError as error:
        details = error.errors()[0]
        raise DataError(f"{path}: '{details['loc'][0]}': {details['msg']}") from None
    skeleton = Skeleton.from_joint_names(
        file.name or path.stem, file.joints, file.limbs, file.flip_pairs, file.diam_pair
    )
    return replace(skeleton, sigmas=_expand_sigmas(file.sigmas, skeleton, path))


def _expand_sigmas(
    sigmas: list[float] | dict[str, float] | float, skeleton: Skeleton, path: Path
) -> tuple[float, ...]:
    """Return one sigma per joint. A joint that a table omits keeps its default."""
    if isinstance(sigmas, list):
        return tuple(sigmas)
    if not isinstance(sigmas, dict):
        return (sigmas,) * len(skeleton)
    for joint in sigmas.keys() - skeleton.joints:
        suggestion = format_suggestion(joint, skeleton.joints)
        raise DataError(f"{path}: 'sigmas' has the unknown joint '{joint}'; {suggestion}")
    defaults = dict(zip(skeleton.joints, skeleton.oks_sigmas.tolist(), strict=True))
    return tuple((defaults | sigmas).values())


def reorder_skeleton(
    label_skeleton: Skeleton, requested_skeleton: Skeleton, source: str | Path
) -> Skeleton:
    """Return `requested_skeleton` with its joints in the order of `label_skeleton`.

    If the labels only number their points, the requested order is kept. Errors name `source`.
    """
    joints, sigmas = requested_skeleton.joints, requested_skeleton.sigmas
    matches = match_joints(label_skeleton.joints, joints)
    if len(matches) == len(joints) == len(label_skeleton):
        return replace(
            requested_skeleton,
            joints=tuple(joints[index] for index in matches.values()),
            sigmas=tuple(sigmas[index] for index in matches.values() if sigmas),
        )
    if label_skeleton.is_numbered or len(joints) != len(label_skeleton):
        return requested_skeleton  # `Dataset` reports a wrong joint count
    name = next(joint for index, joint in enumerate(label_skeleton.joints) if index not in matches)
    raise DataError(
        f"{source} labels a joint '{name}', which the skeleton '{requested_skeleton.name}' lacks; "
        f"use the labels' names in the skeleton, in any order: {', '.join(label_skeleton.joints)}"
    )
