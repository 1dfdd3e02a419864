import jax
import numpy as np
import pytest

from deeppose.crops import FILL_VALUE, crop_images
from deeppose.data.dataset import WHOLE_IMAGE
from deeppose.data.images.pyramids import load_pyramids, read_window
from deeppose.geometry import (
    cell_centres,
    compute_centre_and_size,
    make_crop_transform,
    normalise_points,
)


def crop_source(source, crop_transforms, size, box=WHOLE_IMAGE):
    images, _ = load_pyramids([source], [box])
    return np.asarray(
        jax.jit(crop_images, static_argnums=2)(images, crop_transforms.reshape(1, -1, 2, 3), size)
    )[0]


def make_box_transform(*box):
    return make_crop_transform(*compute_centre_and_size(np.array(box, float)))


def test_crop_at_unit_scale_equals_the_image_pixels(rng, save_image):
    pixels = rng.integers(0, 256, (30, 40, 3))
    (actual,) = crop_source(save_image(pixels), make_box_transform(5, 3, 20, 10), (20, 10))
    np.testing.assert_allclose(actual * 255, pixels[3:13, 5:25], atol=0.01)


def test_pixels_outside_the_image_have_the_fill_value(save_image):
    (actual,) = crop_source(
        save_image(np.zeros((8, 8, 3))), make_box_transform(-8, 0, 16, 8), (16, 8)
    )
    np.testing.assert_allclose(actual[:, :8] * 255, FILL_VALUE, atol=0.01)
    np.testing.assert_allclose(actual[:, 8:], 0, atol=1e-4)


@pytest.mark.parametrize("factor", [2, 3.1, 7, 13.7])
def test_downsampling_does_not_alias(save_image, factor):
    stripes = np.broadcast_to(255 * (np.arange(512) % 2)[None, :, None], (512, 512, 3))
    (actual,) = crop_source(
        save_image(stripes), make_box_transform(20, 20, 32 * factor, 32 * factor), (32, 32)
    )
    np.testing.assert_allclose(actual, 0.5, atol=0.01)


@pytest.mark.parametrize("side_length", [200, 2600])  # 2600 exceeds a pyramid's capacity
def test_marker_appears_at_its_normalised_coordinates(rng, save_image, side_length):
    centre, radius = np.array([0.55, 0.45]) * side_length, side_length // 50
    pixels = np.zeros((side_length, side_length, 3))
    x, y = centre.astype(int)
    pixels[y - radius : y + radius, x - radius : x + radius] = 255
    size = side_length * rng.uniform(0.25, 0.5, (20, 2)) * rng.choice([-1, 1], (20, 2))
    crop_transforms = make_crop_transform(
        centre + side_length * rng.uniform(-0.04, 0.04, (20, 2)), size, rng.uniform(-3, 3, 20)
    )
    box = side_length * np.array([0.4, 0.3, 0.3, 0.3])
    intensity = crop_source(save_image(pixels), crop_transforms, (48, 40), box)[..., :1]
    actual = (intensity * cell_centres(48, 40)).sum(axis=(1, 2)) / intensity.sum(axis=(1, 2))
    np.testing.assert_allclose(actual, normalise_points(centre, crop_transforms), atol=0.15 / 40)


def test_small_crop_of_a_large_image_keeps_full_resolution(rng, save_image):
    pixels = rng.integers(0, 256, (2000, 2000, 3))
    box = np.array([900.0, 900, 300, 300])
    (actual,) = crop_source(
        save_image(pixels), make_box_transform(1000, 1000, 16, 16), (16, 16), box
    )
    np.testing.assert_allclose(actual * 255, pixels[1000:1016, 1000:1016], atol=0.1)


@pytest.mark.parametrize("box", [[900, 700, 700, 900], [1500, 1500, 99, 99], [-50, 0, 900, 900]])
def test_decoded_window_gives_the_same_crop_as_its_file(rng, save_image, box):
    path = save_image(rng.integers(0, 256, (1801, 2003, 3)), "image.bmp")
    box = np.array(box, float)
    window = read_window(path, WHOLE_IMAGE)
    np.testing.assert_array_equal(
        *(crop_source(source, make_box_transform(*box), (32, 32), box) for source in (window, path))
    )
