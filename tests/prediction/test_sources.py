import numpy as np
import pytest
from PIL import ExifTags, Image

import deeppose


def test_in_memory_image_gives_same_pose_as_its_file(model, synthetic_directory, tmp_path):
    image, exif = Image.open(file := synthetic_directory / "images/im0001.jpg"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90, expand=True).save(tmp_path / "rotated.png", exif=exif)
    pixels, (expected,) = np.asarray(image), deeppose.predict(file, model)
    inputs = [pixels, pixels / 255, pixels.astype(int), pixels[None], iter([image]), [image, file]]
    for images in (*inputs, image.convert("RGBA"), Image.open(tmp_path / "rotated.png")):
        records = deeppose.predict(images, model)
        assert records[0]["file_name"] == "image-0"
        assert all(record["keypoints"] == expected["keypoints"] for record in records)
    assert expected.xy.shape == (14, 2) and expected.confidence.shape == (14,)
    assert expected.joints["head_top"].tolist() == expected["keypoints"][39:41]


def test_reused_buffer_is_copied(model, rng, tmp_path):
    buffer = np.zeros((40, 30), np.uint8)

    def generate_frames():
        for _ in range(3):
            buffer[:] = rng.integers(0, 256, buffer.shape)
            yield buffer

    records = deeppose.predict(generate_frames(), model, draw=tmp_path)
    assert len({str(record["keypoints"]) for record in records}) == 3
    assert (tmp_path / "image-2.pose.jpg").exists()


@pytest.mark.parametrize(
    ("value", "expected_text"),
    [(np.zeros((3, 40, 30)), "shape"), (np.zeros((0, 4)), "0 pixels"), (None, "NoneType")],
)
def test_invalid_image_raises_media_error(model, value, expected_text):
    with pytest.raises(deeppose.MediaError, match=expected_text):
        deeppose.predict(value, model)
