"""SLEAP's `.slp` files, read through sleap-io."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image

from deeppose.data.images.arrays import convert_to_image
from deeppose.data.images.files import DECODER_ERRORS, IMAGE_SUFFIXES
from deeppose.data.images.path_resolver import ImagePathResolver, find_mismatched_names
from deeppose.data.images.video import VideoFile
from deeppose.data.readers.frame_cache import cache_frames
from deeppose.data.readers.instances import (
    XY,
    InstanceAnnotation,
    build_labels,
    compute_tight_box,
    scale_instance,
)
from deeppose.data.readers.parsing import Labels
from deeppose.data.readers.shapes import rotate_box
from deeppose.errors import DataError, DeepPoseError
from deeppose.utils.directories import walk_file_names

_ARRAY_SUFFIXES = ".slp", ".h5", ".hdf5", ".seq", *IMAGE_SUFFIXES  # sleap-io decodes these


def read_sleap(path: Path, resolver: ImagePathResolver) -> Labels | None:
    """Return the user instances, or None if there are none. SLEAP's predictions are left out."""
    import sleap_io

    instances, negative_images = list[InstanceAnnotation](), []
    try:
        project = sleap_io.load_slp(str(path.absolute()), open_videos=False)
        frames_by_video = defaultdict(list)
        for frame in project.labeled_frames:
            if frame.user_instances or frame.is_negative:
                frames_by_video[id(frame.video)].append(frame)
        video_paths = _resolve_video_paths(path, project.videos, {*frames_by_video})
        for video_index, video in enumerate(project.videos):
            if not (frames := frames_by_video.get(id(video))):
                continue
            indices = [frame.frame_idx for frame in frames]
            names, scale = _extract_frames(video, video_paths.get(id(video)), video_index, indices)
            for frame in frames:
                instances += _convert_instances(frame, names[frame.frame_idx], scale)
                negative_images += [names[frame.frame_idx]] if frame.is_negative else []
    except DECODER_ERRORS as error:
        raise DataError(f"cannot read {path} ({error}); save it again from SLEAP") from None
    if not instances:
        return None
    joints = dict.fromkeys(name for skeleton in project.skeletons for name in skeleton.node_names)
    edges = [edge for skeleton in project.skeletons for edge in skeleton.edge_names]
    return build_labels(
        path, instances, resolver, [*joints], edges, negative_images=negative_images
    )


def _convert_instances(frame: Any, image_name: str, scale: XY) -> Iterator[InstanceAnnotation]:
    """Yield the user instances of a sleap-io `frame`, with coordinates multiplied by `scale`."""
    boxes = {
        id(box.instance): compute_tight_box(
            rotate_box(box.x1, box.y1, box.x2, box.y2, np.degrees(box.angle))
        )
        for box in frame.bboxes
        if not box.is_predicted
    }
    for instance in frame.user_instances:
        nodes = zip(instance.skeleton.node_names, instance.numpy().tolist(), strict=True)
        points = {name: xy for name, xy in nodes if np.isfinite(xy).all()}
        yield scale_instance(InstanceAnnotation(image_name, points, boxes.get(id(instance))), scale)


def _resolve_video_paths(path: Path, videos: list[Any], labelled_ids: set[int]) -> dict[int, Path]:
    """Return each video's file by the video's `id()`. A list of images has no entry.

    Unlabelled videos are resolved too, so that no labelled video is matched with their files.
    """
    directory = path.absolute().parent
    names = {id(video): video.filename for video in videos if isinstance(video.filename, str)}
    suffixes = tuple({PureWindowsPath(name).suffix.lower() for name in names.values()})
    resolver = ImagePathResolver(walk_file_names(directory), directory, suffixes=suffixes)
    video_paths = {}
    for video_id, name in names.items():
        try:
            video_paths[video_id] = resolver.resolve_path(name)
        except DeepPoseError:
            if video_id in labelled_ids:
                raise
    mismatched_names = find_mismatched_names(resolver)
    for video_id in labelled_ids & names.keys():
        if (name := names[video_id]) in mismatched_names or not video_paths[video_id].is_file():
            raise DataError(
                f"{path} labels the video {name}, which is missing; put it under {directory} with "
                "its parent directory's name, or export a package with the images from SLEAP"
            )
    return video_paths


def _extract_frames(
    video: Any, video_path: Path | None, video_index: int, frame_indices: list[int]
) -> tuple[dict[int, str], XY]:
    """Return the frames' image paths, and the factors from label coordinates to their pixels."""
    if video_path is None:
        return {index: video.filename[index] for index in frame_indices}, (1, 1)
    crop = video.backend_metadata.get("crop") or ()
    is_array = video_path.suffix.lower() in _ARRAY_SUFFIXES
    scale = (1, 1) if is_array else VideoFile(video_path).get_label_scale()

    def read_array_frames(indices: list[int]) -> Iterator[tuple[int, Image.Image]]:
        video.replace_filename(str(video_path), open=False)
        video.open()
        yield from ((index, convert_to_image(video[index])) for index in indices)
        video.close()

    def read_video_frames(indices: list[int]) -> Iterator[tuple[int, Image.Image]]:
        for index, image in VideoFile(video_path).read_frames(indices):
            yield index, image.crop(tuple(np.multiply(crop, [*scale, *scale]))) if crop else image

    read_frames = read_array_frames if is_array else read_video_frames
    return cache_frames(video_path, frame_indices, read_frames, video_index, crop), scale
