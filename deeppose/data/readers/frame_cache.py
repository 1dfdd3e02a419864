"""Write labelled frames and embedded images to the cache, since training reads image files."""

from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image

from deeppose.data.images.files import encode_image
from deeppose.utils.directories import get_cache_directory
from deeppose.utils.files import write_atomically
from deeppose.utils.hashing import hash_bytes, make_cache_key

DECODER_VERSION = 2  # increment when the same video decodes to different pixels

FrameReader = Callable[[list[int]], Iterable[tuple[int, Image.Image]]]


def format_frame_name(frame_index: int) -> str:
    return f"frame_{frame_index:06d}"


def cache_frames(
    video_path: Path,
    frame_indices: Iterable[int],
    read_frames: FrameReader,
    video_index: int = 0,
    crop: Iterable[float] = (),
) -> dict[int, str]:
    """Return each frame's PNG path. `read_frames` is called with the indices not yet cached.

    `video_index` and `crop` distinguish the videos that a project takes from one `video_path`.
    """
    status = video_path.stat()
    key = make_cache_key(
        DECODER_VERSION,
        video_path.resolve(),
        status.st_size,
        status.st_mtime_ns,
        video_index,
        *crop,
    )
    # `split_hashing` identifies the clip by the last two directory names.
    directory = (
        get_cache_directory().absolute() / f"frames/{key}/videos/{video_path.stem}-{video_index}"
    )
    paths = {index: directory / f"{format_frame_name(index)}.png" for index in frame_indices}
    if missing_indices := sorted(index for index, path in paths.items() if not path.exists()):
        for index, image in read_frames(missing_indices):
            write_atomically(paths[index], encode_image(image, "PNG", compress_level=1))
    return {index: str(path) for index, path in paths.items()}


def cache_image(name: str, content: bytes) -> Path:
    """Return the path of a file called `name` that holds the encoded image `content`."""
    # The directory's name enters the split hash of a numbered image, so it must not change.
    path = get_cache_directory().absolute() / "frames" / hash_bytes(content)[:16] / name
    if not path.exists():
        write_atomically(path, content)
    return path
