"""Converting in-memory images, which are arrays or Pillow images, to 8-bit RGB."""

from typing import Any

import numpy as np
from PIL import Image

from deeppose.data.images.files import convert_to_upright_rgb, validate_pixel_count
from deeppose.data.images.pixels import BrightnessScale, convert_to_rgb, convert_to_uint8
from deeppose.errors import MediaError

MAX_CHANNEL_COUNT = 8  # a longer last axis is the width of a stack of grey images


def is_image(value: Any) -> bool:
    """Return True if `value` is a single image, as opposed to a stack or a list of images."""
    if not hasattr(value, "__array__") or isinstance(value, Image.Image):
        return isinstance(value, Image.Image)
    # (3, height, width) may be channels-first RGB, so it is left for `convert_to_image` to reject.
    if value.ndim == 3 and value.shape[2] > MAX_CHANNEL_COUNT and value.shape[0] != 3:
        return False
    return value.ndim < 4 and np.asarray(value[:0] if value.ndim else value).dtype.kind in "buif"


def convert_to_image(value: Any, brightness: BrightnessScale | None = None) -> Image.Image:
    """Return a copy of `value` in 8-bit RGB, equal to reading a file with the same pixels."""
    if isinstance(value, Image.Image):
        validate_pixel_count(*value.size)
        return convert_to_upright_rgb(value, brightness)
    if not is_image(value):
        raise MediaError(
            f"a {type(value).__name__} is not an image; pass a path, a Pillow image or an array"
        )
    pixels = np.asarray(value)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise MediaError(
            f"an array of shape {pixels.shape} is not an image; pass (height, width), or "
            "(height, width, channels) in RGB or RGBA. Pass three grey images as a list"
        )
    validate_pixel_count(*pixels.shape[:2])
    if pixels.dtype.kind == "b":
        pixels = pixels.astype(float)
    if pixels.dtype != np.uint8:
        pixels = convert_to_uint8(pixels, brightness)
    return convert_to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
