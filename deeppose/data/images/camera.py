"""A live camera as a video, through FFmpeg's capture devices."""

import pickle
import signal
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import IO, Any, Self

from PIL import Image

from deeppose.data.images.decoding import (
    DEFAULT_FPS,
    DisplayConverter,
    StreamDecoder,
    UnreadableVideoError,
)
from deeppose.data.images.files import encode_image
from deeppose.data.images.pixels import BrightnessScale
from deeppose.data.images.pyramids import InMemoryImage
from deeppose.data.images.video import Video, VideoFrame

POLL_INTERVAL_SECONDS = 0.002
CLOSE_TIMEOUT_SECONDS = 2  # a stalled device may never return from a read


@dataclass(eq=False)
class Camera(Video):
    """A camera that records until Ctrl-C or the end of `selection`.

    A thread reads it continuously and keeps only the newest frame. A slow consumer therefore skips
    frames, and its latency does not grow.
    """

    index: int
    _buffer: IO[bytes] | None = field(default=None, init=False)

    @classmethod
    def from_index(cls, index: int) -> Self:
        """Name the recording by its start time, so that its overlay replaces no earlier one."""
        return cls(Path(f"camera-{index}-{time.strftime('%Y%m%d-%H%M%S')}"), index)

    def iterate_frames(self, start: int = 0, step: int = 1) -> Iterator[VideoFrame]:
        if self._buffer and self._buffer.tell():
            yield from self._replay_frames(self._buffer)
            return
        newest_frame = deque[VideoFrame](maxlen=1)
        exceptions: list[Exception] = []
        with _catch_interrupt() as stop_event:
            arguments = newest_frame, exceptions, stop_event
            thread = threading.Thread(target=self._capture_frames, args=arguments, daemon=True)
            thread.start()
            try:
                while not stop_event.is_set() and (thread.is_alive() or newest_frame):
                    if not newest_frame:
                        time.sleep(POLL_INTERVAL_SECONDS)
                        continue
                    frame = newest_frame.pop()
                    if self._buffer:
                        content = encode_image(frame.image.image, "JPEG", quality=95)
                        pickle.dump((frame.frame_index, frame.time, content), self._buffer)
                    yield frame
            finally:
                stop_event.set()
                thread.join(CLOSE_TIMEOUT_SECONDS)
        if exceptions:
            raise exceptions[0]

    def buffer_frames(self) -> None:
        """Keep the next pass's frames in an unnamed temporary file, for one more pass."""
        self._buffer = tempfile.TemporaryFile()  # noqa: SIM115  # `_replay_frames` closes it

    def _replay_frames(self, buffer: IO[bytes]) -> Iterator[VideoFrame]:
        buffer.seek(0)
        with buffer, suppress(EOFError):
            while True:
                index, seconds, content = pickle.load(buffer)
                image = Image.open(BytesIO(content)).convert("RGB")
                yield VideoFrame(index, seconds, InMemoryImage(self.path.name, image))

    def _capture_frames(
        self, frames: deque[VideoFrame], exceptions: list[Exception], stop_event: threading.Event
    ) -> None:
        """Append frames until `stop_event`. They are converted here, while the device is open."""
        try:
            with open_camera(self.index) as container:
                decoder, converter = StreamDecoder(stream := container.streams.video[0]), None
                for index, seconds, frame in self.selection.select_frames(
                    decoder.decode_frames(), self.path
                ):
                    if stop_event.is_set():
                        break
                    converter = converter or DisplayConverter(stream, frame, BrightnessScale())
                    image = InMemoryImage(self.path.name, converter.convert_frame(frame))
                    frames.append(VideoFrame(index, seconds, image))
                self.errors = [f"camera {self.index} {error}" for error in decoder.errors]
        except Exception as exception:  # the consumer's thread raises it
            exceptions.append(exception)


def open_camera(index: int) -> Any:
    """Return the PyAV container of the camera `index`, with the platform's capture device."""
    import av

    try:
        if (platform := sys.platform) == "darwin":  # its default of 29.97 fps is often unsupported
            options = {"framerate": str(DEFAULT_FPS)}
            return av.open(f"{index}:none", "r", "avfoundation", options)
        if platform == "win32":
            devices = av.enumerate_input_devices("dshow")
            names = [device.name for device in devices if "video" in device.media_types]
            return av.open(f"video={names[index]}", "r", "dshow")
        return av.open(f"/dev/video{index}", "r", "v4l2")
    except (av.FFmpegError, OSError, IndexError) as error:
        raise UnreadableVideoError(
            f"there is no file named {index}, and camera {index} cannot be opened "
            f"({getattr(error, 'strerror', 'no such device')}); check that it is connected, and "
            "that no other program uses it"
        ) from None


@contextmanager
def _catch_interrupt() -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C sets. A second one raises `KeyboardInterrupt`."""
    event, original_handler = threading.Event(), signal.getsignal(signal.SIGINT)

    def handle_signal(*_: object) -> None:
        signal.signal(signal.SIGINT, original_handler)
        event.set()

    if original_handler is signal.default_int_handler:
        with suppress(ValueError):  # only the main thread may set a handler
            signal.signal(signal.SIGINT, handle_signal)
    try:
        yield event
    finally:
        if signal.getsignal(signal.SIGINT) is handle_signal:
            with suppress(ValueError):
                signal.signal(signal.SIGINT, original_handler)
