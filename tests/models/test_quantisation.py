import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import deeppose
from deeppose.models.packed_digests import pack_digests, unpack_digests
from deeppose.models.quantisation import SCALE_SUFFIX, dequantise_arrays, quantise_arrays
from deeppose.networks.pretrained import get_variables

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
FLOAT_PATH = STORED_DIRECTORY / "format-3/model.safetensors"
INT8_PATH = STORED_DIRECTORY / "int8-format-4/model.safetensors"  # of the same model


def read_header(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("key", "input_axis"), [("fc1.kernel", 0), ("fc1.up", 0), ("fc1.down", 1)])
def test_error_is_half_a_level_of_each_output_channel(rng, dtype, key, input_axis):
    magnitudes = np.expand_dims([0, *np.logspace(-6, 3, 63)], input_axis)
    array = (rng.normal(size=(64, 64)) * magnitudes).astype(dtype)
    stored = quantise_arrays({key: array})
    assert (stored[key].dtype, stored[key + SCALE_SUFFIX].dtype) == (np.int8, dtype)
    (restored,) = dequantise_arrays(stored).values()
    max_values = np.abs(array, dtype=float).max(axis=input_axis, keepdims=True)
    assert (np.abs(restored - array) <= max_values / 253 + 1e-7).all()


def test_small_and_sensitive_arrays_are_unchanged():
    shapes = {"a.kernel": (8, 8), "a.bias": (5000,), "head.output_projection.kernel": (128, 76)}
    arrays = {key: np.ones(shape, np.float32) for key, shape in shapes.items()}
    assert quantise_arrays(arrays).keys() == arrays.keys()


def test_int8_file_is_smaller_and_loads_with_close_weights(tmp_path):
    model = deeppose.load_model(FLOAT_PATH)
    model.save(tmp_path / "int8", half=True, int8=True)
    model.save(tmp_path / "half", half=True)
    assert (tmp_path / "int8").stat().st_size < 0.85 * (tmp_path / "half").stat().st_size
    for path in (tmp_path / "int8", INT8_PATH):
        loaded = deeppose.load_model(path)
        assert loaded.about.model_dump() == model.about.model_dump()
        variables = get_variables(loaded.cascade)
        for key, expected in get_variables(model.cascade).items():
            tolerance = np.abs(np.asarray(expected[...])).max() / 200 + 1e-7
            np.testing.assert_allclose(variables[key][...], expected[...], atol=tolerance)


def test_only_int8_file_has_format_that_earlier_releases_reject(tmp_path):
    for int8, expected_format in ((False, 3), (True, 4)):
        deeppose.load_model(FLOAT_PATH).save_pretrained(tmp_path / "model", int8=int8)
        header = read_header(tmp_path / "model/model.safetensors")
        assert json.loads(header["deeppose"])["format"] == expected_format


@pytest.mark.parametrize("scales", [None, np.ones(3), np.ones((1, 1, 1, 3))])
def test_missing_or_misshapen_scales_raise_model_error(tmp_path, scales):
    arrays = safetensors.numpy.load_file(INT8_PATH)
    del arrays[key := min(key for key in arrays if key.endswith(SCALE_SUFFIX))]
    arrays |= {} if scales is None else {key: scales.astype(np.float32)}
    safetensors.numpy.save_file(arrays, tmp_path / "model", read_header(INT8_PATH))
    with pytest.raises(deeppose.ModelError, match="corrupt"):
        deeppose.load_model(tmp_path / "model")


@pytest.mark.parametrize("count", [0, 1, 60_000])
def test_digests_are_packed_without_loss(rng, count):
    digests = sorted(f"{value:012x}" for value in rng.integers(2**48, size=count))
    packed, other_entries = pack_digests([*digests, "images/unreadable.jpg"])
    assert (unpack_digests(packed), other_entries) == (digests, ["images/unreadable.jpg"])
    assert packed.nbytes < 20 + 4.6 * count


@pytest.mark.parametrize("content", [b"", b"text", zlib.compress(b"1"), zlib.compress(bytes(6000))])
def test_corrupt_packed_digests_raise_value_error(content):
    with pytest.raises(ValueError):
        unpack_digests(np.frombuffer(content, np.uint8))
