"""Converting pixels of any bit depth and colour mode to 8-bit RGB."""

import math
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

MIN_HOT_PIXEL_IMAGE_SIZE = 16  # in a smaller image, one pixel may be a real feature


class BrightnessScale:
    """Maps high-bit-depth values to 8 bits by their range, since cameras store 10 to 14 bits in 16.

    The range covers every array measured or converted so far, so a clip's frames can share it.
    """

    def __init__(self) -> None:
        self.is_measured = self._is_float = self._has_fractions = False
        self._low = self._high = 0.0
        self._lock = threading.Lock()

    def extend_range(self, values: np.ndarray) -> np.ndarray:
        """Extend the range to `values` (height, width, ...), and return them as finite floats."""
        is_float = values.dtype.kind == "f"
        values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
        low, high, peak = float(values.min()), float(values.max()), _compute_peak(values)
        has_fractions = is_float and bool((values % 1).any())
        if not has_fractions or high - low > 2 * (peak - low):
            high = peak
        with self._lock:
            self._low, self._high = min(self._low, low), max(self._high, high)
            self._is_float |= is_float
            self._has_fractions |= has_fractions
            self.is_measured = True
        return values

    def convert_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` as uint8. Integers are divided by a power of four; floats fill 0-255."""
        values = self.extend_range(values) - self._low
        span = max(self._high - self._low, 1)
        if self._has_fractions or (self._is_float and span == 1):
            values = (values * (255 / span)).round()
        else:
            bit_depth = max(8, math.ceil(math.log2(span + 1) / 2) * 2)
            values /= 2.0 ** (min(bit_depth, 32) - 8)
        return values.clip(max=255).astype(np.uint8)


def convert_to_rgb(image: Image.Image, brightness: BrightnessScale | None = None) -> Image.Image:
    """Return `image` in 8-bit RGB, with any transparency composited over white."""
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these, not scale them
        image = Image.fromarray(convert_to_uint8(np.asarray(image), brightness))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def convert_to_uint8(values: np.ndarray, brightness: BrightnessScale | None = None) -> np.ndarray:
    """Scale `values` by a clip's `brightness`, or by their own range if that is None."""
    return (brightness or BrightnessScale()).convert_values(values)


def read_high_depth_tiff(
    path: Path, validate_size: Callable[[int, int], None], brightness: BrightnessScale | None = None
) -> Image.Image | None:
    """Return the first page scaled to 8 bits, or None if it does not have more than 8.

    Pillow truncates such files or cannot open them. `validate_size(width, height)` is called
    before the pixels are decoded.
    """
    import tifffile

    try:
        file = tifffile.TiffFile(path)
    except tifffile.TiffFileError:  # another format with a TIFF suffix
        return None
    with file:
        page, photometric = file.pages.first, tifffile.PHOTOMETRIC
        if page.bitspersample in (1, 2, 4, 8) or page.photometric == photometric.PALETTE:
            return None
        validate_size(page.imagewidth, page.imagelength)
        if page.axes not in ("YX", "YXS", "SYX") or page.samplesperpixel > 5:
            raise ValueError(f"it is not a 2-D image: axes {page.axes}, shape {page.shape}")
        values = np.atleast_3d(page.asarray())
        orientation = page.tags.valueof(ExifTags.Base.Orientation, 1)
    values = np.moveaxis(values, 0, 2) if page.axes == "SYX" else values
    mode = {photometric.RGB: "RGB", photometric.SEPARATED: "CMYK"}.get(
        photometric(page.photometric), "L"
    )
    colours, extra_channels = np.split(values, [len(mode)], axis=2)
    image = Image.frombytes(
        mode, values.shape[1::-1], convert_to_uint8(colours, brightness).tobytes()
    )
    if page.photometric == photometric.MINISWHITE:
        image = ImageOps.invert(image)
    if any(page.extrasamples[:1]):  # 1 is premultiplied alpha, and 2 is straight alpha
        alpha = Image.fromarray(convert_to_uint8(extra_channels[..., 0]))
        mode = "RGBa" if page.extrasamples[0] == 1 else "RGBA"
        image = Image.merge(mode, (*image.convert("RGB").split(), alpha)).convert("RGBA")
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return image


def _compute_peak(values: np.ndarray) -> float:
    """Return the largest value that all of a 2x2 block reaches, which ignores hot pixels."""
    if min(values.shape[:2]) >= MIN_HOT_PIXEL_IMAGE_SIZE:
        values = np.minimum(values[1:], values[:-1])
        values = np.minimum(values[:, 1:], values[:, :-1])
    return float(values.max())
