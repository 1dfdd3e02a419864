import itertools
import struct

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from deeppose.data.images.files import read_downscaled_image, read_image, read_image_size
from deeppose.errors import MediaError
from deeppose.utils.prefetch import prefetch_map

# The transform from upright pixels to stored pixels, for each EXIF orientation.
STORAGE_TRANSFORMS = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.fixture
def pixels():
    """A smooth gradient, which survives lossy formats and has no rotational or mirror symmetry."""
    x, y = np.meshgrid(np.linspace(0, 255, 96), np.linspace(0, 255, 64))
    return np.dstack([x, y, (x + y) / 2]).round().astype(np.uint8)


def assert_decodes_to(path, expected, tolerance=0):
    assert read_image_size(path) == expected.shape[1::-1]
    assert np.abs(np.subtract(read_image(path), expected, dtype=int)).mean() <= tolerance


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "avif", "heic", "high_depth.tif"])
def test_every_exif_orientation_is_applied(pixels, tmp_path, suffix):
    for orientation, transform in STORAGE_TRANSFORMS.items():
        path, exif = tmp_path / f"{orientation}.{suffix}", Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        if suffix == "high_depth.tif":
            tags = [(ExifTags.Base.Orientation, "H", 1, orientation)]
            tifffile.imwrite(path, transform(pixels) * np.uint16(257), extratags=tags)
        else:
            Image.fromarray(transform(pixels)).save(path, exif=exif.tobytes())
        assert_decodes_to(path, pixels, tolerance=4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "tags",
    [
        [(0x10F, 5, 1, 8), (0x112, 3, 1, 6)],  # Make as a rational
        [(0x112, 3, 1, 6), (0x11A, 2, 3, 0x3237)],  # XResolution as text
        [(0x112, 3, 1, 6), (0x131, 3, 1, 7)],  # Software as an integer
        [(0x112, 3, 1, 6), (0x8769, 4, 1, 9999)],  # a pointer past the end
        [(0x112, 4, 1, 6)],  # Orientation in four bytes
        [(0x112, 1, 1, 6)],  # Orientation in one byte
    ],
)
def test_malformed_exif_tags_are_tolerated(pixels, tmp_path, tags):
    entries = b"".join(struct.pack("<HHII", *tag) for tag in tags)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "malformed.jpg", exif=exif)
    assert_decodes_to(tmp_path / "malformed.jpg", pixels, tolerance=4)


@pytest.mark.parametrize("is_colour", [False, True])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("u2", 1), ("u2", 4), ("u2", 16), (">u2", 257), ("i2", 16), ("i4", 257), ("u4", 2**24)]
    + [(dtype, scale) for dtype in ("f2", "f4", "f8") for scale in (1, 1 / 255)],
)
def test_high_depth_tiff_is_scaled_by_its_value_range(pixels, tmp_path, dtype, scale, is_colour):
    pixels = pixels if is_colour else pixels[..., [0, 0, 0]]
    values = ((pixels if is_colour else pixels[..., 0]) * float(scale)).astype(dtype)
    photometric = "rgb" if is_colour else "minisblack"
    tifffile.imwrite(
        tmp_path / "high_depth.tif", values, photometric=photometric, compression="lzw"
    )
    assert_decodes_to(tmp_path / "high_depth.tif", pixels)


def test_planar_and_min_is_white_tiffs_are_decoded(pixels, tmp_path):
    values, path = pixels * np.uint16(257), tmp_path / "high_depth.tif"
    tifffile.imwrite(path, np.moveaxis(values, 2, 0), photometric="rgb", planarconfig="separate")
    assert_decodes_to(path, pixels)
    tifffile.imwrite(path, ~values[..., 0], photometric="miniswhite")
    assert_decodes_to(path, pixels[..., [0, 0, 0]])


def test_transparency_is_composited_over_white(tmp_path):
    rgba = np.array([[[0, 0, 0, 0], [90, 90, 90, 255]]], np.uint8)
    image = Image.fromarray(rgba)
    for name in ("RGBA.png", "LA.png", "P.png", "RGBA.tif", "LA.tif", "RGBA.webp"):
        image.convert(name.split(".")[0]).save(tmp_path / name, lossless=True)
    image.convert("RGB").save(tmp_path / "keyed.png", transparency=(0, 0, 0))
    tifffile.imwrite(tmp_path / "high_depth.tif", rgba * np.uint16(257), photometric="rgb")
    for path in tmp_path.iterdir():
        assert_decodes_to(path, np.array([[[255] * 3, [90] * 3]]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["truncated.heic", "truncated.png", "truncated.tif"])
def test_truncated_file_raises_with_its_name(pixels, tmp_path, name):
    is_high_depth = name == "truncated.tif"
    Image.fromarray(pixels[..., 0] * np.uint16(257) if is_high_depth else pixels).save(
        path := tmp_path / name
    )
    content = path.read_bytes()
    for length in (0, 6, 30, len(content) // 2, len(content) - 40):
        path.write_bytes(content[:length])
        with pytest.raises(MediaError, match=name):
            read_image_size(path)


def test_16_bit_png_is_scaled_to_8_bits(rng, tmp_path):
    grey = rng.integers(0, 256, (6, 9), np.uint16)
    Image.fromarray(grey * 257).save(tmp_path / "high_depth.png")
    np.testing.assert_array_equal(np.asarray(read_image(tmp_path / "high_depth.png"))[..., 1], grey)


def test_image_over_pixel_limit_is_rejected(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(MediaError, match="80 million pixels"):
        read_image(tmp_path / "huge.png")


def test_prefetch_preserves_order_with_bounded_lookahead():
    started_indices = []
    results = prefetch_map(lambda index: started_indices.append(index) or index, itertools.count())
    assert list(itertools.islice(results, 50)) == list(range(50))
    results.close()
    assert 50 < len(started_indices) < 60


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [(640, 480), (642, 477), (5, 301)])
def test_reduced_jpeg_decode_matches_downscaled_full_image(tmp_path, orientation, size):
    exif, path = Image.Exif(), tmp_path / "photo.jpg"
    exif[ExifTags.Base.Orientation] = orientation
    x, y = np.meshgrid(*map(np.arange, size))
    sinusoids = 128 + 50 * np.sin(x / 9) + 50 * np.sin(y / 7)
    Image.fromarray(sinusoids.astype(np.uint8)).save(path, exif=exif, quality=98)
    full_image = read_image(path)
    for factor in (2, 4, 16):
        actual, full_size = read_downscaled_image(path, lambda _, factor=factor: factor)
        assert full_size == full_image.size == read_image_size(path)
        assert np.abs(np.subtract(actual, full_image.reduce(factor), dtype=int)).mean() < 1.5
