"""Decoding a video file with FFmpeg into the frames that a player displays."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from deeppose.data.images.files import MAX_IMAGE_PIXELS
from deeppose.data.images.pixels import BrightnessScale
from deeppose.errors import MediaError

DEFAULT_FPS = 30
MAX_REORDERED_FRAMES = 16  # H.264's and HEVC's limit
MAX_MATROSKA_HEADER_BYTES = 128  # between consecutive packets of an intact file
DURATION_TOLERANCE_SECONDS = 0.1  # covers audio padding
# In MP4 and Matroska, each packet of these codecs is one frame, with its presentation timestamp.
SEEKABLE_CODECS = ("h264", "hevc", "vp9", "av1")
MAX_PROGRESSIVE_FIELD_ORDER = 1  # FFmpeg's AVFieldOrder: 0 is unknown, and 1 progressive


class UnreadableVideoError(MediaError):
    """A video cannot be opened, or has no decodable frame."""


@contextmanager
def open_video_stream(path: Path) -> Iterator[Any]:
    """Yield the main video stream of the file at `path`.

    FFmpeg gets a file object and no protocol, so a playlist cannot open another file or a URL.
    """
    import av

    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
            container = stack.enter_context(
                av.open(
                    file, "r", container_options={"protocol_whitelist": "none"}, buffer_size=2**18
                )
            )
        except (av.FFmpegError, OSError) as error:
            raise UnreadableVideoError(
                f"cannot read video {path} ({error.strerror}); replace the file. Playlists are not "
                "followed, and an MP4 truncated before its index was written must first be repaired"
            ) from None
        stream: Any = container.streams.best("video")
        codec = stream and stream.codec_context
        if not codec or codec.width * codec.height > MAX_IMAGE_PIXELS:
            raise UnreadableVideoError(
                f"{path} has no video stream, or its frames have over "
                f"{MAX_IMAGE_PIXELS // 10**6} million pixels; use another video"
            )
        yield stream


class StreamDecoder:
    """Decodes a video stream once. Afterwards, `errors` describes any truncation or corruption."""

    def __init__(self, stream: Any) -> None:
        self.errors: list[str] = []
        self._stream = stream
        self._frame_duration = 1 / float(stream.guessed_rate or DEFAULT_FPS)
        self._end_times: dict[int, float] = {}  # of the packets read, by stream index
        self._has_reordered_packets = self._has_skipped_bytes = False
        self._leading_timestamps: list[float] = []  # of the frames up to a seek's target
        stream.codec_context.thread_type = "AUTO"

    def decode_frames(self, start: float = 0) -> Iterator[tuple[int, float, Any]]:
        """Yield each decodable frame's index, its time in seconds from frame 0, and the frame.

        Where the format allows it, decoding begins at the last key frame before the time `start`.
        """
        packets = self._read_packets()
        if start and self._can_seek():
            packets = self._skip_packets(packets, start)
        frame_count, time, offset = 0, -self._frame_duration, None
        for timestamp, frame in self._sort_timestamps(self._decode_packets(packets)):
            if self._leading_timestamps and offset is None and timestamp is not None:
                frame_count = sum(other < timestamp for other in self._leading_timestamps)
                offset = -min(self._leading_timestamps)
                time += timestamp + offset
            previous_time, time = time, time + self._frame_duration
            if timestamp is not None:  # an elementary stream has none
                if offset is None or timestamp + offset <= previous_time:  # joined clips restart
                    offset = time - timestamp
                time = timestamp + offset
            # A timestamp gap alone may be a variable frame rate.
            if self._has_skipped_bytes and time - previous_time > 1.5 * self._frame_duration:
                self._add_error(
                    f"is corrupt: frames between {previous_time:.2f} s and {time:.2f} s are lost"
                )
            yield frame_count, round(time, 6), frame
            frame_count += 1
        if self._is_truncated():
            self.errors.insert(0, f"is truncated after frame {frame_count - 1}, at {time:.2f} s")

    def _can_seek(self) -> bool:
        """Return True if counting packets gives the same frame indices as decoding them."""
        context, format_name = self._stream.codec_context, self._stream.container.format.name
        is_inter_coded = context.codec.canonical_name in SEEKABLE_CODECS
        return context.field_order <= MAX_PROGRESSIVE_FIELD_ORDER and (
            format_name.startswith(("mov", "matroska"))
            if is_inter_coded
            else context.codec.intra_only and format_name.startswith(("mov", "matroska", "avi"))
        )

    def _skip_packets(self, packets: Iterator[Any], start: float) -> Iterator[Any]:
        """Return `packets` from the last key frame before `start`, and record the timestamps.

        The container's own seek would be faster, but cannot tell the index of the frame it finds.
        """
        group: list[Any] = []  # a key frame and the packets that follow it
        first_key_pts = first_timestamp = math.inf
        for packet in packets:
            if packet is None or packet.pts is None:
                break
            timestamp = float(packet.pts * self._stream.time_base)
            if timestamp - first_timestamp > start:
                break
            if packet.is_keyframe:
                group, first_key_pts = [packet], min(packet.pts, first_key_pts)
            elif group and packet.pts > group[0].pts:  # else it refers to the previous group
                group.append(packet)
            if packet.pts >= first_key_pts and not packet.is_discard:
                self._leading_timestamps.append(timestamp)
                first_timestamp = min(first_timestamp, timestamp)
        return itertools.chain(group, [packet], packets)

    def _sort_timestamps(self, frames: Iterator[Any]) -> Iterator[tuple[float | None, Any]]:
        """Pair frames with ascending timestamps, since AVI stores only those of decoding order."""
        pending_frames, timestamps = deque[Any](), list[float]()

        def pop_frames(remaining_count: int) -> Iterator[tuple[float | None, Any]]:
            while len(pending_frames) > remaining_count:
                frame = pending_frames.popleft()
                yield (None if frame.pts is None else heapq.heappop(timestamps)), frame

        for frame in frames:
            is_sorted = self._has_reordered_packets or not self._stream.codec_context.has_b_frames
            yield from pop_frames(0 if is_sorted else MAX_REORDERED_FRAMES)
            pending_frames.append(frame)
            if frame.pts is not None:
                heapq.heappush(timestamps, float(frame.pts * self._stream.time_base))
        yield from pop_frames(0)

    def _decode_packets(self, packets: Iterator[Any]) -> Iterator[Any]:
        from av import FFmpegError

        for packet in packets:
            try:
                frames = self._stream.codec_context.decode(packet)
            except FFmpegError:
                self._add_error("has corrupt frames, which are not counted")
                continue
            if any(item is not None and item.is_corrupt for item in (packet, *frames)):
                self._add_error("has corrupt frames, which may be incomplete or lost")
            yield from frames

    def _read_packets(self) -> Iterator[Any]:
        """Yield the video packets, then None to drain the decoder."""
        from av import FFmpegError

        container, end_position, last_pts = self._stream.container, None, -math.inf
        # Matroska's demuxer skips corrupt bytes, and reports that only in FFmpeg's log.
        is_matroska = "matroska" in container.format.name
        try:
            for packet in container.demux():
                if packet.pts is not None:
                    end_time = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    index = packet.stream_index
                    self._end_times[index] = max(end_time, self._end_times.get(index, end_time))
                if is_matroska and packet.pos is not None:
                    end_position = end_position or packet.pos
                    self._has_skipped_bytes |= packet.pos - end_position > MAX_MATROSKA_HEADER_BYTES
                    end_position = max(end_position, packet.pos) + packet.size
                if packet.stream_index == self._stream.index and packet.size:
                    if packet.pts is not None:
                        self._has_reordered_packets |= packet.pts < last_pts
                        last_pts = packet.pts
                    yield packet
        except (FFmpegError, OSError) as error:
            self._add_error(f"cannot be read to its end ({error.strerror})")
        yield None

    def _is_truncated(self) -> bool:
        """Return True if the packets end before the duration that the header declares."""
        from av.format import Flags

        stream, container = self._stream, self._stream.container
        if (
            stream.index not in self._end_times
            or container.format.flags & Flags.no_timestamps.value
        ):
            return False
        end_time = self._end_times[stream.index]
        if container.format.name == "avi":  # FFmpeg scales `duration` down to the file's size
            declared_end = stream.frames * stream.time_base
        elif stream.duration and container.format.name != "asf":  # ASF has one for all streams
            declared_end = stream.duration * stream.time_base
        else:  # audio may outlast the video
            declared_end, end_time = (container.duration or 0) / 1e6, max(self._end_times.values())
        return bool(
            declared_end - end_time > max(DURATION_TOLERANCE_SECONDS, 1.5 * self._frame_duration)
        )

    def _add_error(self, message: str) -> None:
        if message not in self.errors:
            self.errors.append(message)


class DisplayConverter:
    """Applies a stream's brightness scale, sample aspect ratio and display matrix."""

    def __init__(self, stream: Any, first_frame: Any, brightness: BrightnessScale) -> None:
        from av.video.reformatter import VideoReformatter

        self._brightness = brightness
        self._reformatter = VideoReformatter()  # reused, since its set-up is slow
        self._graphs: dict[tuple[int, int], Any] = {}  # by frame size, which may change
        self._filters = _make_orientation_filters(first_frame.side_data.get("DISPLAYMATRIX"))
        width, height = first_frame.width, first_frame.height
        display_width = round(width * float(stream.sample_aspect_ratio or 1))
        x_scale = display_width / width if 0 < display_width * height <= MAX_IMAGE_PIXELS else 1.0
        is_transposed = any(name == "transpose" for name, _ in self._filters)
        self.label_scale = (1.0, x_scale) if is_transposed else (x_scale, 1.0)
        if x_scale != 1:
            self._filters.insert(0, ("scale", f"round(iw*{x_scale}):ih"))

    def convert_frame(self, frame: Any) -> Image.Image:
        """Return the PyAV `frame` as an upright 8-bit RGB image with square pixels."""
        import av

        if (values := read_high_depth_values(frame)) is not None:
            pixels = self._brightness.convert_values(values)
            frame = av.VideoFrame.from_ndarray(pixels, "gray" if pixels.ndim == 2 else "rgb24")
        frame = self._reformatter.reformat(frame, format="rgb24")
        if self._filters:
            if (size := (frame.width, frame.height)) not in self._graphs:
                self._graphs = {size: _build_graph(frame, self._filters)}
            self._graphs[size].vpush(frame)
            frame = self._graphs[size].vpull()
        return Image.fromarray(frame.to_ndarray(format="rgb24"))


def read_high_depth_values(frame: Any) -> np.ndarray | None:
    """Return the pixels of a grey or RGB `frame` of 16 bits or more, and None for other formats.

    These formats do not declare their value range, so they need a `BrightnessScale`.
    """
    pixel_format = frame.format
    is_grey = pixel_format.name.startswith(("gray", "ya"))
    has_16_bits = pixel_format.components[0].bits >= 16 or pixel_format.name.endswith(
        ("16le", "16be")
    )
    if not has_16_bits or not (is_grey or pixel_format.is_rgb):
        return None
    if "f32" in pixel_format.name:
        return np.asarray(frame.to_ndarray(format="grayf32le" if is_grey else "gbrpf32le"))
    return np.asarray(frame.to_ndarray(format="gray16le" if is_grey else "rgb48le"))


def _make_orientation_filters(display_matrix: Any) -> list[tuple[str, str | None]]:
    """Return the filters for a matrix that maps (x, y) to (a x + c y, b x + d y)."""
    if display_matrix is None:
        return []
    (a, b, _), (c, d, _), _ = np.frombuffer(display_matrix, np.int32).reshape(3, 3).tolist()
    angle = round(math.degrees(math.atan2(b, a)))  # clockwise
    filters: dict[tuple[str, str | None], bool]
    if angle % 90:
        filters = {("vflip", None): a * d < b * c, ("rotate", f"{angle}*PI/180"): True}
    elif angle % 180:
        filters = {("transpose", "cclock_flip"): True, ("hflip", None): c < 0}
        filters["vflip", None] = b < 0
    else:
        filters = {("hflip", None): a < 0, ("vflip", None): d < 0}
    return [entry for entry, is_needed in filters.items() if is_needed]


def _build_graph(frame: Any, filters: Sequence[tuple[str, str | None]]) -> Any:
    from av.filter import Graph

    graph = Graph()
    source = graph.add_buffer(None, frame.width, frame.height, "rgb24", time_base=Fraction(1))
    nodes = [graph.add(name, arguments) for name, arguments in filters]
    graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
    return graph
