"""Finding, validating and decoding image files. Sizes and pixels are after EXIF orientation."""

import io
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pillow_heif
from PIL import ExifTags, Image

from deeppose.data.images.pixels import BrightnessScale, convert_to_rgb, read_high_depth_tiff
from deeppose.errors import ArgumentError, DeepPoseError, MediaError
from deeppose.utils.directories import walk_files
from deeppose.utils.hashing import hash_bytes
from deeppose.utils.prefetch import prefetch_map
from deeppose.utils.progress import make_progress_bar

pillow_heif.register_heif_opener()

MAX_IMAGE_PIXELS = 80_000_000
CHECKED_CHUNK_SIZE = 64
TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp"),
    *TIFF_SUFFIXES,
    *(".avif", ".heic", ".heif"),
)
IMAGE_OVERLAY_SUFFIX = ".pose.jpg"  # written by `predict`, and skipped in directories
JPEG_FORMATS = ("JPEG", "MPO")
JPEG_START, JPEG_SCAN_START, JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
JPEG_MARKER_PATTERN = re.compile(rb"\xff[^\x00\xd0-\xd7]")  # not an escaped byte or a restart
ORIENTATION_TRANSFORMS = {  # the inverse of each EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # these swap width and height
DECODER_ERRORS: tuple[type[Exception], ...] = (  # raised for corrupt files
    ArithmeticError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
)

ImageSize = tuple[int, int]  # width and height
Result = TypeVar("Result")


class FileScan(NamedTuple):
    digest: str  # SHA-256
    jpeg_size: ImageSize | None = None  # None unless the file is a JPEG that is known to decode
    is_upright_ycbcr: bool = False  # True for such a JPEG if its planes need no conversion


def read_image(path: Path, brightness: BrightnessScale | None = None) -> Image.Image:
    """Return the upright image at `path` in 8-bit RGB."""
    return read_downscaled_image(path, lambda _: 1, brightness)[0]


def read_downscaled_image(
    path: Path,
    get_factor: Callable[[ImageSize], int],
    brightness: BrightnessScale | None = None,
    allow_ycbcr: bool = False,
) -> tuple[Image.Image, ImageSize]:
    """Return the image downscaled by `get_factor(full_size)`, a power of two, and its full size.

    A JPEG is decoded directly at the reduced size, which is several times faster. The
    image is in RGB, except that with `allow_ycbcr` a JPEG that stores YCbCr is left in that mode.
    """
    with _open_image(path, brightness) as image:
        decoder_factor, size = 1, _get_upright_size(image)
        if image.format in JPEG_FORMATS:
            decoder_factor = min(get_factor(size), 8)  # the JPEG decoder's limit
            # A partly covered pixel must stay at the right or bottom edge of the upright image.
            if _get_orientation(image) != 1 or decoder_factor > min(size):
                decoder_factor = math.gcd(decoder_factor, *size)
            mode = "YCbCr" if allow_ycbcr and _stores_ycbcr(image) else None
            image.draft(mode, (image.width // decoder_factor, image.height // decoder_factor))
        if allow_ycbcr and image.mode == "YCbCr":
            image.load()
            image = _apply_orientation(image, _get_orientation(image))
        else:
            image = convert_to_upright_rgb(image, brightness)
    size = size if decoder_factor > 1 else image.size
    remaining_factor = get_factor(size) // decoder_factor
    return image.reduce(remaining_factor) if remaining_factor > 1 else image, size


def read_image_size(path: Path) -> ImageSize:
    """Return the upright width and height, after checking that the whole file decodes."""
    try:
        file_version = get_file_version(path)
    except (OSError, ValueError):
        return _decode_image_size.__wrapped__(path)  # raises a MediaError with the cause
    return _decode_image_size(path, *file_version)


@cache
def scan_image_file(path: Path, *file_version: int) -> FileScan:
    """Read `path` once, both to hash it and to validate it. `file_version` is only a cache key."""
    digest = hash_bytes(content := path.read_bytes())
    with suppress(*DECODER_ERRORS, Image.DecompressionBombError, MediaError):
        if header := _find_complete_jpeg_header(content):
            return FileScan(digest, *_decode_jpeg_header(header))
    return FileScan(digest)


def get_file_version(path: Path) -> tuple[int, int, int]:
    """Return numbers that change whenever the file at `path` does."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def read_header_size(path: Path) -> ImageSize:
    """Return the upright width and height that the header states, without decoding the pixels."""
    with _open_image(path) as image:
        is_untagged_png = image.format == "PNG" and "exif" not in image.info
        return image.size if is_untagged_png else _get_upright_size(image)


def convert_to_upright_rgb(
    image: Image.Image, brightness: BrightnessScale | None = None
) -> Image.Image:
    """Return a copy of `image` in 8-bit RGB, with its EXIF orientation applied.

    `ImageOps.exif_transpose` is not used: it rewrites the tags, and raises on malformed ones.
    """
    orientation = _get_orientation(image)
    return _apply_orientation(convert_to_rgb(image, brightness), orientation)


def encode_image(image: Image.Image, format: str, **options: int) -> bytes:
    """Return the contents of a file that stores `image` in the Pillow format `format`."""
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def map_catching_errors(
    read: Callable[[Path], Result], paths: Iterable[Path], chunk_size: int = 1
) -> Iterator[Result | DeepPoseError]:
    """Yield `read(path)` for each of `paths`, or the error that it raised, using worker threads.

    A thread takes `chunk_size` paths at a time, which saves overhead if `read` is quick.
    """

    def read_or_return_error(path: Path) -> Result | DeepPoseError:
        try:
            return read(path)
        except DeepPoseError as error:
            return error

    path_iterator = iter(paths)
    chunks = iter(lambda: list(islice(path_iterator, chunk_size)), [])
    return chain.from_iterable(
        prefetch_map(lambda chunk: list(map(read_or_return_error, chunk)), chunks)
    )


def read_image_sizes(paths: Iterable[Path]) -> dict[Path, ImageSize | DeepPoseError]:
    """Return each distinct path's `read_image_size` or its error, and show the progress."""
    unique_paths = list(dict.fromkeys(paths))
    results = map_catching_errors(read_image_size, unique_paths, CHECKED_CHUNK_SIZE)
    bar = make_progress_bar("checking images", len(unique_paths), iterable=results, unit="image")
    return dict(zip(unique_paths, bar, strict=True))


def validate_images(paths: Iterable[Path]) -> None:
    """Raise MediaError for the first of `paths` that is missing or does not decode completely."""
    for result in read_image_sizes(paths).values():
        if isinstance(result, DeepPoseError):
            raise result


def validate_pixel_count(width: int, height: int, name: str | Path = "an image") -> None:
    """Raise MediaError if an image is empty or has more than MAX_IMAGE_PIXELS."""
    if not 0 < width * height <= MAX_IMAGE_PIXELS:
        raise MediaError(
            f"{name} has {width * height:,} pixels; it must not be empty or have over "
            f"{MAX_IMAGE_PIXELS // 10**6} million pixels"
        )


def find_images(sources: str | Path | Iterable[str | Path]) -> list[Path]:
    """Return the files in `sources`, and the images at any depth in its directories.

    A file is listed once, even if several symbolic links lead to its directory.
    """
    unique_paths: dict[tuple[Path, str], Path] = {}
    resolve_directory = cache(Path.resolve)
    for source in map(Path, [sources] if isinstance(sources, str | Path) else sources):
        if not source.exists():
            raise MediaError(f"{source} is missing; correct the path")
        paths = (
            [
                path
                for path in walk_files(source)
                if path.suffix.lower() in IMAGE_SUFFIXES
                and not path.name.endswith(IMAGE_OVERLAY_SUFFIX)
            ]
            if source.is_dir()
            else [source]
        )
        if not paths:
            raise MediaError(
                f"{source} contains no images; their names must end in {', '.join(IMAGE_SUFFIXES)}"
            )
        for path in paths:
            unique_paths.setdefault((resolve_directory(path.parent), path.name), path)
    if not unique_paths:
        raise ArgumentError("no images were given; pass at least one file or directory")
    return list(unique_paths.values())


@contextmanager
def _open_image(path: Path, brightness: BrightnessScale | None = None) -> Iterator[Image.Image]:
    """Yield the image at `path`, and translate decoder errors in the block to MediaError."""
    validate_size = partial(validate_pixel_count, name=path)
    try:
        is_tiff = path.suffix.lower() in TIFF_SUFFIXES
        tiff_image = read_high_depth_tiff(path, validate_size, brightness) if is_tiff else None
        with tiff_image or Image.open(path) as image:
            validate_size(*image.size)
            yield image
    except Image.DecompressionBombError:
        raise MediaError(
            f"{path} has over {MAX_IMAGE_PIXELS // 10**6} million pixels; downscale it"
        ) from None
    except FileNotFoundError:
        raise MediaError(f"image {path} is missing; restore it, or correct the path") from None
    except DECODER_ERRORS as error:
        raise MediaError(f"cannot read image {path} ({error}); replace the file") from None


@cache
def _decode_image_size(path: Path, *file_version: int) -> ImageSize:
    """Return the size of `path` if it decodes. `file_version` is only a cache key."""
    with suppress(OSError, ValueError):  # decoding reports the cause
        if file_version and (size := scan_image_file(path, *file_version).jpeg_size):
            return size
    with _open_image(path) as image:
        return _load_upright_size(image)


def _find_complete_jpeg_header(content: bytes) -> bytes | None:
    """Return what precedes the compressed pixels of a JPEG, if they are one complete scan.

    The decoder accepts any bits within a scan, so such a file decodes if its header does.
    """
    offset, marker = len(JPEG_START), b""
    while marker != JPEG_SCAN_START:
        marker, length = struct.unpack_from(">2sH", content, offset)
        offset += len(marker) + length
        if not content.startswith(JPEG_START) or marker[0] != 0xFF:
            return None
    next_marker = JPEG_MARKER_PATTERN.search(content, offset)
    return content[:offset] if next_marker and next_marker[0] == JPEG_END else None


@lru_cache(maxsize=1024)  # a data set's files often share their size and their coding tables
def _decode_jpeg_header(header: bytes) -> tuple[ImageSize, bool]:
    """Return the `jpeg_size` and `is_upright_ycbcr` of a `FileScan`."""
    with Image.open(io.BytesIO(header + JPEG_END)) as image:
        validate_pixel_count(*image.size)
        is_upright_ycbcr = _stores_ycbcr(image) and _get_orientation(image) == 1
        return _load_upright_size(image), is_upright_ycbcr


def _load_upright_size(image: Image.Image) -> ImageSize:
    size = _get_upright_size(image)
    if image.format in JPEG_FORMATS:
        image.draft("L", (1, 1))
    image.load()
    return size if image.format in JPEG_FORMATS else _get_upright_size(image)


def _stores_ycbcr(jpeg: Any) -> bool:
    """Return False for a grey or CMYK JPEG, and for one whose components are marked as RGB."""
    is_marked_rgb = jpeg.info.get("adobe_transform") == 0 or jpeg.layer[0][0] == ord("R")
    return jpeg.mode == "RGB" and not is_marked_rgb


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    return image if orientation == 1 else image.transpose(ORIENTATION_TRANSFORMS[orientation])


def _get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that is still to be applied: 1 if it is absent or malformed."""
    if image.format == "TIFF":  # Pillow applies the orientation when it loads a TIFF
        return 1
    if image.format == "PNG":  # the tag may follow the pixels, whose errors must not be caught here
        image.load()
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation)
    except DECODER_ERRORS:
        return 1
    return next((value for value in ORIENTATION_TRANSFORMS if tag in (value, bytes([value]))), 1)


def _get_upright_size(image: Image.Image) -> ImageSize:
    return image.size[::-1] if _get_orientation(image) in TRANSPOSED_ORIENTATIONS else image.size
