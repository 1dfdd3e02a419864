"""Active learning: choosing frames to label, by the model's uncertainty and by diversity."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
from jaxtyping import Float
from PIL import Image

from deeppose.data.dataset import WHOLE_IMAGE
from deeppose.data.images.files import encode_image, map_catching_errors, read_image
from deeppose.data.images.pyramids import ImageWindow, read_window
from deeppose.data.images.video import UnreadableVideoError, Video, VideoFile
from deeppose.data.split_hashing import hash_image
from deeppose.detection.localiser import Localiser
from deeppose.errors import ArgumentError, DataError, DeepPoseError
from deeppose.estimate import Estimate, compute_pose_score
from deeppose.models.model import Model
from deeppose.prediction.box_providers import BoxOption
from deeppose.prediction.images import IN_MEMORY_CHUNK_SIZE
from deeppose.prediction.pipeline import InstancePrediction, Pipeline
from deeppose.prediction.skipped import report_skipped
from deeppose.prediction.sources import (
    Images,
    find_sources,
    get_source_path,
    hash_source,
    make_absolute,
)
from deeppose.utils.files import check_writable, lock_output
from deeppose.utils.outputs import OutputManifest
from deeppose.utils.progress import make_progress_bar

logger = logging.getLogger(__name__)

COMMAND = "suggest"  # in output manifests
LOCK_NAME = "frames"  # jobs that share an output directory save their frames one at a time
CANDIDATES_PER_SUGGESTION, MIN_CANDIDATE_COUNT = 15, 300  # sampled evenly from all frames
THUMBNAIL_SIZE = 12, 12
NO_DETECTION_CONFIDENCE = 0.5  # a frame with no detection may be empty, or a false negative


class Suggestion(TypedDict):
    """A frame or image to label."""

    file_name: str  # of the image or video
    frame: int | None
    confidence: float  # the lowest pose score in it


class Candidate(NamedTuple):
    """A frame of a video, or an image file, that could be suggested."""

    source: Path | Video
    frame_index: int | None  # None for an image file
    confidence: float = NO_DETECTION_CONFIDENCE
    feature_groups: Sequence[np.ndarray] = ()  # pose shape, pose position and thumbnail


def suggest_frames(
    images: Images,
    model: Model | str | Path | None = None,
    box: BoxOption = "auto",
    *,
    count: int = 20,
    localiser: Localiser | str | Path | None = None,
    out: str | Path | None = None,
    force: bool = False,
) -> list[Suggestion]:
    """Choose the [frames to label next](labs.md#which-frames-to-label-next).

    They have low confidence and differ from each other. Images that `model` was trained on are
    excluded.

    Args:
        images: The paths of videos, images or directories.
        model: As in `predict`.
        box: As in `predict`.
        count: The maximum number of frames to choose.
        localiser: As in `predict`.
        out: A directory in which to save the frames as PNG files, with a subdirectory for each
            video, as DeepLabCut has.
        force: Replace files that are not unchanged outputs of `suggest_frames`.

    Returns:
        A dictionary for each frame, the most useful first, with "file_name", "frame" (None for an
        image) and "confidence" (the lowest pose score in it).

    Example:
        ```python
        for suggestion in deeppose.suggest_frames("clip.mp4", "runs/mice", out="to-label"):
            print(suggestion["frame"], suggestion["confidence"])
        ```
    """
    sources = find_sources(images)
    if count < 1 or not sources.paths:
        raise ArgumentError("give a `count` of at least 1, and the paths of videos or images")
    if out:
        check_writable(Path(out) / LOCK_NAME)
    pipeline = Pipeline.from_options(
        model, box, sources.image_files, joints="all", localiser=localiser
    )
    training_images = pipeline.model.about.training_images
    training_digests = {*training_images.trained, *training_images.validated}
    files = [file for file in sources.image_files if hash_image(file) not in training_digests]
    if not (files or sources.videos):
        raise DataError("the model was trained on all these images; give unlabelled ones")
    if excluded_count := len(sources.image_files) - len(files):
        logger.warning("left out: %d image(s) that the model was trained on", excluded_count)

    candidates = _collect_candidates(files, sources.videos, pipeline, count)
    groups = list(zip(*(candidate.feature_groups for candidate in candidates), strict=True))
    uncertainty = 1 - np.array([candidate.confidence for candidate in candidates])
    chosen = [candidates[row] for row in select_diverse_rows(groups, uncertainty, count)]
    if out:
        with lock_output(Path(out) / LOCK_NAME, wait=True):
            save_frames(chosen, OutputManifest(COMMAND, Path(out), force, sources.image_files))
    return [
        Suggestion(
            file_name=get_source_path(candidate.source).as_posix(),
            frame=candidate.frame_index,
            confidence=round(candidate.confidence, 3),
        )
        for candidate in chosen
    ]


def select_diverse_rows(
    feature_groups: Sequence[Sequence[np.ndarray]],
    uncertainty: Float[np.ndarray, "candidates"],
    count: int,
) -> list[int]:
    """Greedily choose the row that maximises `uncertainty` times distance from the rows chosen.

    Each of `feature_groups` (candidates, features) is scaled to a total variance of 1.
    """
    features = np.hstack(
        [group / (np.sqrt(np.var(group, axis=0).sum()) + 1e-9) for group in feature_groups]
    )
    rows, distances = [int(uncertainty.argmax())], np.full(len(uncertainty), np.inf)
    while len(rows) < count:
        distances = np.minimum(distances, np.linalg.norm(features - features[rows[-1]], axis=1))
        if not distances.any():  # only duplicates remain
            break
        rows.append(int((distances * (uncertainty + 1e-6)).argmax()))
    return rows


def _collect_candidates(
    files: Sequence[Path], videos: Sequence[Video], pipeline: Pipeline, suggestion_count: int
) -> list[Candidate]:
    """Apply `pipeline` to evenly spaced images and frames."""
    frame_count = len(files) + sum(map(_count_frames, videos))
    stride = max(
        1, frame_count // max(MIN_CANDIDATE_COUNT, CANDIDATES_PER_SUGGESTION * suggestion_count)
    )
    errors, candidates = list[str](), list[Candidate]()
    samples = _read_samples(files, videos, stride, errors)
    with make_progress_bar("frames", math.ceil(frame_count / stride), unit="frame") as bar:
        while chunk := dict(itertools.islice(samples, IN_MEMORY_CHUNK_SIZE)):
            instances = pipeline.predict_instances(list(chunk))
            candidates += (
                _describe_candidate(candidate, image, instances, len(pipeline.skeleton))
                for image, candidate in chunk.items()
            )
            bar.update(len(chunk))
    report_skipped(errors, has_results=bool(candidates))
    return candidates


def _count_frames(video: Video) -> int:
    try:
        return video.count_frames() or 1
    except UnreadableVideoError:  # it is reported when its frames are read
        return 0


def _read_samples(
    files: Sequence[Path], videos: Sequence[Video], stride: int, errors: list[str]
) -> Iterator[tuple[ImageWindow, Candidate]]:
    """Yield every `stride`th image and frame. Read errors are appended to `errors`."""
    windows = map_catching_errors(lambda file: read_window(file, WHOLE_IMAGE), files[::stride])
    for file, window in zip(files[::stride], windows, strict=True):
        if isinstance(window, DeepPoseError):
            errors.append(str(window))
        else:
            yield window, Candidate(file, None)
    for video in videos:
        try:
            for frame in video.iterate_frames(step=stride):
                yield read_window(frame.image, WHOLE_IMAGE), Candidate(video, frame.frame_index)
        except UnreadableVideoError as error:
            errors.append(str(error))
        errors += video.errors


def _describe_candidate(
    candidate: Candidate,
    image: ImageWindow,
    instances: Sequence[InstancePrediction],
    joint_count: int,
) -> Candidate:
    """Add the features of `image`: its thumbnail, and the pose of its lowest-scoring instance."""
    pose = np.zeros((joint_count, 2))
    if estimates := [item.last_stage for item in instances if item.detection.image is image]:
        scores = compute_pose_score(Estimate.stack(estimates))
        pose = estimates[scores.argmin()].pose / max(image.image_size)
        candidate = candidate._replace(confidence=float(scores.min()))
    shape = (pose - pose.mean(axis=0)) / (pose.std(axis=0).sum() + 1e-9)
    thumbnail = np.asarray(image.pixels.resize(THUMBNAIL_SIZE, Image.Resampling.BOX), float)
    return candidate._replace(feature_groups=[shape.ravel(), pose.mean(axis=0), thumbnail.ravel()])


def save_frames(candidates: Sequence[Candidate], manifest: OutputManifest) -> None:
    """Save each frame as a PNG file in `manifest.directory`, never over another source's frame."""
    digests = {
        source: hash_source(source) for source in dict.fromkeys(item.source for item in candidates)
    }
    paths: dict[Path | Video, dict[int | None, Path]] = {}  # by source, then by frame index
    reserved_names: set[str] = set()
    for source, digest in digests.items():
        target = _choose_target(source, digest, manifest, reserved_names)
        paths[source] = {
            index: target if index is None else target / f"img{index:06d}.png"
            for index in (item.frame_index for item in candidates if item.source == source)
        }
    manifest.check_outputs(path for by_index in paths.values() for path in by_index.values())
    for source, by_index in paths.items():
        images = (
            VideoFile(source.path).read_frames(index for index in by_index if index is not None)
            if isinstance(source, Video)
            else [(None, read_image(source))]
        )
        for index, image in images:
            manifest.write_output(
                by_index[index], encode_image(image, "PNG"), digests[source], sync=False
            )


def _choose_target(
    source: Path | Video, digest: str, manifest: OutputManifest, reserved_names: set[str]
) -> Path:
    """Return a directory for a video's frames, or a file for an image, and reserve its name.

    The directory is named after the video, or after the image's directory. It gets a suffix of
    "-2", "-3" and so on if that name is reserved, or has frames from a source of another `digest`.
    """

    def is_taken(target: Path) -> bool:
        entries = map(manifest.find_entry, target.glob("*.png") if target.is_dir() else [target])
        # Names that differ only in case are one file on macOS and Windows.
        return str(target).casefold() in reserved_names or any(
            entry and entry.owner != digest for entry in entries
        )

    path = make_absolute(get_source_path(source))
    name, file_name = (
        (path.stem, "") if isinstance(source, Video) else (path.parent.name, f"{path.stem}.png")
    )
    default = manifest.directory / name / file_name
    numbered = (manifest.directory / f"{name}-{index}" / file_name for index in itertools.count(2))
    target = next(itertools.filterfalse(is_taken, itertools.chain([default], numbered)))
    if target != default:
        logger.warning("%s is saved in %s, since %s is from another source", path, target, default)
    reserved_names.add(str(target).casefold())
    return target
