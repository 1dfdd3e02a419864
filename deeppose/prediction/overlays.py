"""Writing overlays: copies of the inputs of `predict` with the predicted poses drawn on them."""

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image

from deeppose.data.images.files import IMAGE_OVERLAY_SUFFIX, encode_image
from deeppose.data.images.pyramids import ImageSource
from deeppose.data.images.video import VIDEO_OVERLAY_SUFFIX, Video, write_video
from deeppose.data.records import Poses
from deeppose.prediction.sources import Sources, get_source_path, hash_source, make_absolute
from deeppose.utils.outputs import OutputManifest
from deeppose.utils.prefetch import prefetch_map

logger = logging.getLogger(__name__)

RenderFunction = Callable[[ImageSource, Poses], Image.Image]


class OverlayWriter:
    """Writes the overlays of `sources` in `manifest.directory`, with the same directory tree.

    Each is recorded with its source's digest, so another source of that name never replaces it.
    Creating a writer raises `OutputError` unless every overlay may be written.
    """

    def __init__(self, sources: Sources, manifest: OutputManifest) -> None:
        images = *sources.image_files, *sources.in_memory
        self._images_by_name = {Path(image).as_posix(): image for image in images}
        video_paths = {video.path for video in sources.videos}
        directories = [
            path if path.is_dir() and path not in video_paths else make_absolute(path).parent
            for path in sources.paths
        ]
        self._input_root = os.path.commonpath([*map(make_absolute, directories or [Path()])])
        self._manifest = manifest
        manifest.check_outputs(map(self._choose_path, (*images, *sources.videos)))

    def write_images(self, results: Iterable[Poses], render: RenderFunction) -> None:
        """Write the overlay of each image that has `results`."""

        def write_image(poses: Poses) -> None:
            image = self._images_by_name[poses.file_name]
            content = encode_image(render(image, poses), "JPEG", quality=90)
            self._manifest.write_output(
                self._choose_path(image, warn=True), content, hash_source(image), sync=False
            )

        list(prefetch_map(write_image, results))

    def write_video(self, video: Video, results: Iterable[Poses], render: RenderFunction) -> None:
        """Write the overlay of `video`, given the `results` of each of its frames."""
        frames = prefetch_map(
            lambda pair: (pair[0].time, render(pair[0].image, pair[1])),
            zip(video.iterate_frames(), results, strict=False),
        )
        with self._manifest.open_output(
            self._choose_path(video, warn=True), hash_source(video), sync=False
        ) as path:
            write_video(path, frames)

    def _choose_path(self, source: ImageSource | Video, warn: bool = False) -> Path:
        """Return `NAME.pose.jpg`, or `NAME.DIGEST.pose.jpg` if that is another source's overlay."""
        suffix = VIDEO_OVERLAY_SUFFIX if isinstance(source, Video) else IMAGE_OVERLAY_SUFFIX
        path = make_absolute(get_source_path(source))
        name = (
            os.path.relpath(path, self._input_root)
            if path.is_relative_to(self._input_root)
            else path.name
        )
        entry = self._manifest.find_entry(self._manifest.directory / f"{name}{suffix}")
        if entry and entry.owner and entry.owner != (digest := hash_source(source)):
            suffix = f".{digest[:8]}{suffix}"
            if warn:
                logger.warning(
                    "another source's overlay has the name of %s; drawing it in %s",
                    path,
                    name + suffix,
                )
        return self._manifest.directory / f"{name}{suffix}"
