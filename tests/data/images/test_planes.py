import numpy as np
import pytest
from PIL import ExifTags, Image

from deeppose.data.images import planes
from deeppose.data.images.files import read_downscaled_image, read_image, read_image_size
from deeppose.data.images.planes import (
    GREY,
    ImageRegion,
    count_segments,
    decode_planes,
    read_planes,
)
from deeppose.errors import MediaError


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("RGB", {"keep_rgb": True}),
        ("RGB", {"progressive": True}),
        ("L", {}),
        ("CMYK", {}),
    ],
)
def test_luma_of_any_jpeg_is_upright_and_padded_with_grey(tmp_path, rng, mode, options):
    path, exif = tmp_path / "image.jpg", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.fromarray(rng.integers(64, 192, (21, 27, 3), np.uint8))
    image.convert(mode).save(path, exif=exif, **options)
    content = read_planes(ImageRegion(path, read_image_size(path), 1, (0, 0, 32, 28)))
    assert len(content) == 16 * count_segments((32, 28))
    expected = np.full((28, 32), GREY)
    expected[:27, :21] = read_image(path).convert("L")
    np.testing.assert_allclose(content[: 28 * 32].reshape(28, 32), expected, atol=1)


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("size", [(64, 48), (61, 45)])
def test_stored_planes_of_a_jpeg_match_those_of_its_rgb_pixels(
    tmp_path, rng, monkeypatch, subsampling, size
):
    jpeg_path, png_path = tmp_path / "image.jpg", tmp_path / "image.png"
    image = Image.fromarray(rng.integers(64, 192, (3, 3, 3), np.uint8)).resize(size)
    image.save(jpeg_path, subsampling=subsampling, quality=95)
    read_image(jpeg_path).save(png_path)
    expected_planes = decode_planes(png_path, size, 1)
    monkeypatch.delattr(planes, "read_downscaled_image")  # so that only FFmpeg can decode it
    for actual, expected in zip(decode_planes(jpeg_path, size, 1), expected_planes, strict=True):
        np.testing.assert_allclose(actual.astype(int), expected, atol=2)


def test_jpeg_with_a_corrupt_scan_is_decoded_by_pillow_as_in_prediction(tmp_path, rng):
    path = tmp_path / "image.jpg"
    Image.fromarray(rng.integers(64, 192, (64, 64, 3), np.uint8)).save(path)
    content = path.read_bytes()
    path.write_bytes(content[:-700] + b"\xff\x00" * 20 + content[-660:])  # no code is all ones
    expected, size = read_downscaled_image(path, lambda _: 1, allow_ycbcr=True)
    np.testing.assert_array_equal(decode_planes(path, size, 1).luma, expected.getchannel(0))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-200],
        lambda content: content[:-200] + b"\xff\xc0" + content[-198:],  # a marker within the scan
        lambda content: content.replace(b"\xff\xc4\x00\x1f\x00", b"\xff\xc4\x00\x1f\x0f"),
    ],
    ids=["truncated", "stray marker", "invalid Huffman table"],
)
def test_validation_rejects_a_jpeg_that_does_not_decode(tmp_path, rng, corrupt):
    path = tmp_path / "image.jpg"
    Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(path)
    path.write_bytes(corrupt(path.read_bytes()))
    for read in read_image, read_image_size:
        with pytest.raises(MediaError, match="cannot read image"):
            read(path)
