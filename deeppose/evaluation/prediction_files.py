"""Reading any method's predictions for a test split from a .mat, .npy or .json file."""

import itertools
from pathlib import Path
from tokenize import TokenError

import numpy as np

from deeppose.data.dataset import Dataset
from deeppose.data.readers import flic
from deeppose.data.readers.matlab import format_shape, read_variables
from deeppose.data.readers.parsing import read_json
from deeppose.data.readers.wholebody import WHOLEBODY
from deeppose.errors import DataError
from deeppose.evaluation.matching import MatchedPredictions, match_records
from deeppose.skeleton import COCO, FLIC, MPII

PREDICTION_SUFFIXES = (".mat", ".npy", ".json")
_PARSE_ERRORS = EOFError, MemoryError, OverflowError, SyntaxError, TokenError, TypeError, ValueError
# The variables of MPII predictions: pytorch-pose's and HRNet's, then two of Tompson et al.
MPII_VARIABLES = "preds", "pos_pred_src", "keypointsAll"
# For a skeleton's joints, the other joint counts that an array may have, each with the array's
# column for every joint (-1 if it has none).
ALTERNATIVE_LAYOUTS = {
    FLIC.joints: {9: [*range(8), -1, -1, 8], 29: flic.JOINT_COLUMNS},
    MPII.joints: {14: [*range(6), -1, -1, *range(6, 14)]},  # without the pelvis and the thorax
    WHOLEBODY.joints: {len(COCO): [*range(len(COCO)), *[-1] * (len(WHOLEBODY) - len(COCO))]},
}


def read_predictions(path: Path, dataset: Dataset) -> MatchedPredictions:
    """Read an array or a list of records from `path`, and match it with the test instances."""
    if not path.is_file():
        raise DataError(f"{path} is not a file; pass a .mat, .npy or .json file of predictions")
    if (suffix := path.suffix.lower()) not in PREDICTION_SUFFIXES:
        raise DataError(f"{path}: predictions must be a .mat, .npy or .json file")
    try:
        if suffix == ".mat":
            content = _read_matlab_array(path)
        elif suffix == ".npy":
            content = np.load(path, allow_pickle=False)
        else:
            content = read_json(path)
            if isinstance(content[0] if isinstance(content, list) and content else content, dict):
                return match_records(path, content, dataset)
        return parse_prediction_array(np.asarray(content, float), dataset, str(path))
    except _PARSE_ERRORS as error:
        raise DataError(
            f"cannot read {path} ({error}); it must hold an array of numbers, or a list of records"
        ) from None


def parse_prediction_array(
    array: np.ndarray, dataset: Dataset, source_name: str
) -> MatchedPredictions:
    """Interpret an array whose axes, in any order, are instances, joints and (x, y[, confidence]).

    `source_name` appears only in the error message.
    """
    instance_count, joint_count = len(dataset.get_test_instances()), len(dataset.skeleton)
    layouts = {joint_count: list(range(joint_count))} | ALTERNATIVE_LAYOUTS.get(
        dataset.skeleton.canonical_joints, {}
    )
    if array.shape == (instance_count, 2 * joint_count):
        array = array.reshape(instance_count, joint_count, 2)
    axis_orders = itertools.permutations(range(3)) if array.ndim == 3 else ()
    candidates = [
        poses
        for poses in map(array.transpose, axis_orders)
        if len(poses) == instance_count and poses.shape[1] in layouts and poses.shape[2] in (2, 3)
    ]
    # If several axis orders fit, only the array's own order is accepted.
    if not candidates or (len(candidates) > 1 and candidates[0].shape != array.shape):
        raise DataError(
            f"{source_name} is {format_shape(array)}, but {dataset.name} has {instance_count} test "
            f"poses of {joint_count} joints; expected {instance_count}x{joint_count}x2"
        )
    columns = np.array(layouts[candidates[0].shape[1]])
    points = np.where(columns[:, None] < 0, np.nan, candidates[0][:, columns])
    confidence = points[..., 2] if points.shape[2] == 3 else np.ones(points.shape[:2])
    return MatchedPredictions(points[..., :2], confidence)


def _read_matlab_array(path: Path) -> np.ndarray:
    """Return the first of MPII_VARIABLES in a .mat file, or its only 3-D or only variable."""
    variables = read_variables(path)
    names = (
        [name for name in MPII_VARIABLES if name in variables][:1]
        or [name for name, value in variables.items() if value.ndim == 3]
        or list(variables)
    )
    if len(names) != 1:
        raise DataError(f"{path} holds [{', '.join(names)}]; save only the predictions in it")
    array = variables[names[0]]
    return np.stack(list(array.ravel())) if array.dtype == object else array  # a cell for each pose
