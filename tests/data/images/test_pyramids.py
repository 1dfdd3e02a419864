from unittest import mock

import numpy as np

from deeppose.data.images import pyramids


def test_repeated_file_is_decoded_once_and_gives_the_same_windows(rng, save_image):
    path = save_image(rng.integers(256, size=(60, 90, 3)))
    boxes = np.array([[3.0, 5, 8, 9], [60, 30, 11, 7]])
    with mock.patch.object(pyramids, "read_source", wraps=pyramids.read_source) as read_source:
        actual, _ = pyramids.load_pyramids([path, path], boxes)
    assert read_source.call_count == 1
    expected, _ = pyramids.load_pyramids([pyramids.read_window(path, box) for box in boxes], boxes)
    np.testing.assert_array_equal(actual.levels, expected.levels)
    for start, stop in actual.levels[:, [0, -1], 0]:  # the padding between them is uninitialised
        np.testing.assert_array_equal(actual.pixels[start:stop], expected.pixels[start:stop])
