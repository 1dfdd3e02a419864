import numpy as np
import pytest

import deeppose
from deeppose.data.images import pyramids


def assert_same_pyramids(actual, expected):
    np.testing.assert_array_equal(actual.origin, expected.origin)
    np.testing.assert_array_equal(actual.scale, expected.scale)
    np.testing.assert_array_equal(actual.levels[..., 1:3], expected.levels[..., 1:])
    actual_channels, expected_channels = (
        pixels if pixels.ndim == 2 else (pixels[:, None] >> np.array([0, 8, 16])) & 255
        for pixels in (np.asarray(actual.pixels), expected.pixels)
    )
    for (offset, width, height, stride), start in zip(
        actual.levels.reshape(-1, 4), expected.levels[..., 0].ravel(), strict=True
    ):
        indices = offset + np.arange(height)[:, None] * stride + np.arange(width)
        np.testing.assert_array_equal(
            actual_channels[indices.ravel()], expected_channels[start:][: width * height]
        )


def test_device_pyramids_equal_the_host_pyramids(save_image, rng, monkeypatch):
    monkeypatch.setattr(pyramids, "MAX_PYRAMID_PIXELS", 20_000)  # two of the windows are halved
    images = rng.integers(0, 256, (3, 151, 203, 3), np.uint8)
    boxes = np.array([[90, 70, 21, 37], [111, 60, 51, 50], [np.nan] * 4])
    paths = [save_image(image, f"{index}.png") for index, image in enumerate(images)]
    expected, _ = pyramids.load_pyramids(paths, boxes)
    assert expected.scale.tolist() == [1, 2, 2]
    actual = deeppose.build_pyramids(images / 255, boxes)
    assert_same_pyramids(actual.map(np.asarray), expected)


@pytest.mark.parametrize(
    ("images", "boxes", "parameter"),
    [
        (np.zeros((8, 8, 3)), [[0, 0, 8, 8]], "images"),
        (np.zeros((1, 3, 8, 8)), [[0, 0, 8, 8]], "images"),
        (np.zeros((0, 8, 8, 3)), np.zeros((0, 4)), "images"),
        (np.zeros((1, 8, 8, 3), int), [[0, 0, 8, 8]], "images"),
        (np.full((1, 8, 8, 3), 255.0), [[0, 0, 8, 8]], "images"),
        (np.zeros((1, 8, 8, 3)), [0, 0, 8, 8], "boxes"),
        (np.zeros((1, 8, 8, 3)), [[0, 0, 8, 0]], "boxes"),
    ],
)
def test_invalid_arrays_raise_argument_error(images, boxes, parameter):
    with pytest.raises(deeppose.ArgumentError, match=f"`{parameter}`"):
        deeppose.build_pyramids(images, boxes)
