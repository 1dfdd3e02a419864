"""Read MATLAB files, validating their structure before SciPy parses them."""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import numpy as np
from jaxtyping import Float

from deeppose.errors import DataError

MAX_DECOMPRESSED_BYTES = 2**30  # of one variable
# From MathWorks' "MAT-File Format": element types, array classes, and the flag for complex values.
MATRIX_TYPE, COMPRESSED_TYPE, PRIMITIVE_TYPES = 14, 15, {*range(1, 8), 9, 12, 13, 16, 17, 18}
CELL, STRUCT, OBJECT, SPARSE, FUNCTION, COMPLEX_FLAG = 1, 2, 3, 5, 16, 0x800


def read_variables(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays in the file `path`, by name."""
    import scipy.io  # slow to import, and `predict` does not need it

    content = path.read_bytes()
    if content[:512].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise DataError(f"{path} is an HTML page, not a MATLAB file; download it again")
    try:
        if scipy.io.matlab.matfile_version(io.BytesIO(content))[0] == 1:
            _validate_layout(memoryview(content)[128:], "<" if content[126:128] == b"IM" else ">")
        variables = scipy.io.loadmat(io.BytesIO(content))
    except NotImplementedError:
        raise DataError(f"{path} is in MATLAB's v7.3 format; save it with -v7") from None
    except Exception as error:  # SciPy raises many exception types for a corrupt file
        raise DataError(
            f"{path} is truncated or is not a MATLAB file ({error}); download it again"
        ) from None
    return {
        name: value
        for name, value in variables.items()
        if isinstance(value, np.ndarray) and not name.startswith("__")
    }


def read_variable(path: Path, name: str) -> np.ndarray:
    if name not in (variables := read_variables(path)):
        raise DataError(
            f"{path} has no '{name}' among its variables [{', '.join(variables)}]; "
            "use the data set's original file"
        )
    return variables[name]


def read_poses(path: Path, name: str, joint_count: int) -> Float[np.ndarray, "instances joints 2"]:
    """Read the variable `name`, which is stored with shape (joint_count, 2, instances)."""
    values = read_variable(path, name)
    if values.ndim != 3 or values.shape[:2] != (joint_count, 2) or values.dtype.kind not in "fiu":
        raise DataError(
            f"{path}: '{name}' is {format_shape(values)}, and must be {joint_count}x2xN numbers; "
            "use the data set's original file"
        )
    return values.transpose(2, 0, 1).astype(float)


def format_shape(array: np.ndarray) -> str:
    return "x".join(map(str, array.shape)) or "a single value"


def _validate_layout(content: memoryview, byte_order: str) -> None:
    """Raise if an array's header disagrees with its data, on which SciPy can crash the process."""
    for data_type, body in _iterate_elements(content, byte_order):
        if data_type == COMPRESSED_TYPE:
            decompressed = zlib.decompressobj().decompress(body, MAX_DECOMPRESSED_BYTES)
            _validate_layout(memoryview(decompressed), byte_order)
        elif data_type == MATRIX_TYPE and body:
            # An array's subelements are its flags, dimensions and name, followed by its data.
            types, bodies = zip(*_iterate_elements(body, byte_order), strict=True)
            (flags,) = struct.unpack_from(byte_order + "I", bodies[0])
            if (array_class := flags & 255) < FUNCTION:
                primitive_count = len(list(takewhile(PRIMITIVE_TYPES.__contains__, types)))
                expected_count = {CELL: 3, STRUCT: 5, OBJECT: 6, SPARSE: 6}.get(array_class, 4)
                value_count = math.prod(np.frombuffer(bodies[1], byte_order + "u4").tolist())
                if (
                    primitive_count != expected_count + bool(flags & COMPLEX_FLAG)
                    or len(bodies[0]) != 8
                ):
                    raise ValueError("an array has the wrong number of subelements")
                if array_class != SPARSE and value_count > len(body):
                    raise ValueError(f"an array declares {value_count} values in {len(body)} bytes")
            _validate_layout(body, byte_order)


def _iterate_elements(content: memoryview, byte_order: str) -> Iterator[tuple[int, memoryview]]:
    """Yield the data type and the body of each element."""
    offset = 0
    while offset < len(content):
        data_type, size = struct.unpack_from(byte_order + "II", content, offset)
        if data_type >> 16:  # the small element format packs the size and the data into the tag
            body = content[offset + 4 : offset + 4 + (data_type >> 16)]
            data_type, size = data_type & 0xFFFF, 0
        elif len(body := content[offset + 8 : offset + 8 + size]) < size:
            raise ValueError("the file ends inside an array")
        yield data_type, body
        offset += 8 + size + (0 if data_type == COMPRESSED_TYPE else -size % 8)
