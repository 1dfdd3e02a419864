"""`predict`: from images, videos and arrays to records, output files and overlays."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from deeppose.data.images.camera import Camera
from deeppose.data.images.frame_selection import FrameSelection, Time
from deeppose.data.images.video import InMemoryVideo, UnreadableVideoError, Video
from deeppose.data.readers.image_ids import read_image_info
from deeppose.data.records import Poses, Record, round_to_list
from deeppose.detection.localiser import Localiser
from deeppose.errors import ArgumentError, OutputError
from deeppose.models.model import Effort, Model
from deeppose.prediction.box_providers import BoxOption, is_box_file
from deeppose.prediction.images import predict_files, predict_iterable
from deeppose.prediction.journal import Journal
from deeppose.prediction.overlays import OverlayWriter
from deeppose.prediction.pipeline import Pipeline
from deeppose.prediction.sides import correct_sides
from deeppose.prediction.skipped import (
    get_skipped_list_path,
    report_empty_images,
    report_skipped,
    write_skipped_list,
)
from deeppose.prediction.smoothing import KEYPOINT_KEYS, smooth_tracks
from deeppose.prediction.sources import Images, Sources, find_camera, find_sources
from deeppose.prediction.submission import Submission
from deeppose.prediction.videos import read_video_poses, track_video
from deeppose.prediction.writers import Format, serialise_results, validate_format
from deeppose.skeleton import Skeleton
from deeppose.utils.outputs import OutputManifest, reserve_output
from deeppose.visualisation.drawing import render_overlay

COMMAND = "predict"  # in output manifests


def predict(
    images: Images,
    model: Model | str | Path | None = None,
    box: BoxOption = "auto",
    *,
    people: int | None = None,
    joints: str | None = None,
    effort: Effort | None = None,
    localiser: Localiser | str | Path | None = None,
    min_confidence: float = 0,
    stages: bool = False,
    fps: float | None = None,
    start: Time | None = None,
    end: Time | None = None,
    stride: int = 1,
    smooth: bool = False,
    out: str | Path | None = None,
    format: Format = "records",
    image_info: str | Path | None = None,
    draw: str | Path | None = None,
    draw_boxes: bool = False,
    draw_scores: bool = False,
    force: bool = False,
    each: Callable[[Record], object] | None = None,
) -> list[Record]:
    """Estimate the pose of each person in images and videos.

    An array has the shape (height, width), or (height, width, channels) in **RGB** or RGBA order,
    so pass an OpenCV frame as `frame[..., ::-1]`. A stack of grey images is (count, height, width);
    (3, height, width) is rejected, since it may be channels-first RGB. Pixel values and EXIF
    orientation are interpreted [as a file's are](photos.md#images-and-directories). Arrays and
    Pillow images are named by their index: `image-0`, `image-1` and so on.

    An unreadable file, or a box outside its image, is skipped with a warning. If no input is
    usable, the first such error is raised.

    Args:
        images: An image file, a video file, a directory, an array, a stack of arrays or a Pillow
            image; or an iterable of them. An integer is the index of a [camera](video.md#cameras),
            which records until Ctrl-C or `end`.
        model: A model, a run directory, a model file, or a `shipped:` or `hf://` name. The
            default is `shipped:everyday`.
        box: The initial box: "auto" to detect everyone, "image" for the full image,
            (x, y, w, h) in pixels, or the path of a detector's COCO JSON file.
        people: The maximum number of instances in an image. The main instance comes first.
        joints: The output skeleton: "lsp", "coco" or "all".
        effort: "fast", "balanced" or "full". The default is "full", but "balanced" for the default
            model without `stages` or "coco-results".
        localiser: A detector or localiser to use for `box="auto"`, in place of the bundled one.
        min_confidence: Joints below this confidence get a confidence of 0. An instance with no
            other joints is dropped.
        stages: Add every stage's pose to each record, under "stages".
        fps: Treat each directory, or the series of arrays, as a video at this frame rate.
        start: Skip each video's frames before this time: seconds, a `timedelta`, or text such as
            "1:30.5" or "1m30s". A record's "frame" and "time" still count from the first frame.
        end: Stop each video before this time.
        stride: Use every `stride`-th frame of each video, from the first one at `start`.
        smooth: Smooth each track of a video over time.
        out: A .json or .csv file to write the records to. An interrupted call with `out` resumes
            when it is repeated.
        format: The format of `out`: "records", "coco", "coco-results", "map" or "deeplabcut".
            "coco-results" is a [submission to COCO's server](scoring.md#cocos-top-down-protocol):
            the records are rescored, and duplicates are suppressed.
        image_info: For "coco-results", a COCO file whose "images" give the ids. Images that it does
            not list are skipped.
        draw: A directory in which to save each image and video with its poses drawn on it.
        draw_boxes: Also draw each instance's box.
        draw_scores: Also write each instance's score in its label.
        force: Replace files that are not unchanged outputs of `predict`.
        each: A function to call with each record. The records are then not kept in memory.

    Returns:
        A [record](photos.md) for each instance in each image and frame, or an empty list if `each`
        is given.

    Example:
        ```python
        for record in deeppose.predict("photo.jpg"):
            print(record["score"], record.joints["left_wrist"])  # x, y
            print(record.xy.shape, record.confidence.shape)  # (joints, 2) and (joints,)
        ```
    """
    selection = FrameSelection.from_options(start, end, stride)
    sources = find_camera(images, fps) or find_sources(
        images, fps, images_only=is_box_file(box) or format != "records"
    )
    sources.select_frames(selection)
    out = Path(out) if out else None
    is_recording = any(isinstance(video, Camera) for video in sources.videos)
    if is_recording and out and out.exists() and not force:  # its content cannot be recomputed
        raise OutputError(f"{out} exists; choose another name, or replace it with `force=True`")
    validate_format(format, out, sources, stages)
    is_submission = format == "coco-results"
    if image_info and not is_submission:
        raise ArgumentError('`image_info` requires `format="coco-results"`')
    if not 0 <= min_confidence <= 1:
        raise ArgumentError(f"`min_confidence={min_confidence}` must be from 0 to 1")
    if smooth and not sources.videos:
        raise ArgumentError("`smooth` is for video; for a directory of frames, add `fps`")
    if (draw_boxes or draw_scores) and not draw:
        raise ArgumentError("`draw_boxes` and `draw_scores` require `draw`")
    if draw:
        sources.buffer_images()  # drawing reads them a second time
    inputs: list[object] = [box, model, localiser, image_info, *sources.image_files]
    inputs += sources.in_memory if draw else ()
    inputs += (video.path for video in sources.videos)

    def check_outputs() -> OverlayWriter | None:
        if out and manifest:
            manifest.check_outputs([out, get_skipped_list_path(out, manifest)])
        return (
            OverlayWriter(sources, OutputManifest(COMMAND, Path(draw), force, inputs))
            if draw
            else None
        )

    with reserve_output(out, COMMAND, force, inputs) as manifest:  # also locks the journal
        check_outputs()
        listed_ids = read_image_info(Path(image_info), sources.image_files) if image_info else {}
        pipeline = Pipeline.from_options(
            model,
            box,
            sources.image_files,
            max_instances=people,
            joints=joints,
            effort=effort or ("full" if is_submission else None),
            localiser=localiser,
            include_stages=stages,
            coco_format=is_submission or format == "coco",
            include_box_score=is_submission,
            paths_by_id={str(image_id): path for path, image_id in listed_ids.items()},
        )
        submission = (
            Submission.from_options(pipeline, sources, listed_ids, joints)
            if is_submission
            else None
        )
        if pipeline.box_provider.detections and sources.videos:
            raise ArgumentError(f"the boxes in {box} are for images; give videos separately")
        can_resume = not any(isinstance(video, InMemoryVideo) for video in sources.videos)
        journal = Journal(out if can_resume else None)
        results = _Results(journal, pipeline.skeleton, min_confidence, smooth)
        errors = _predict_sources(
            replace(sources, image_files=list(submission.image_ids)) if submission else sources,
            pipeline,
            results,
        )
        if submission:
            results.image_poses = list(map(submission.select_poses, results.image_poses))

        overlays = check_outputs()  # again, since they may have been edited during a long job
        if out and manifest:
            with (
                manifest.open_output(out) as path,
                # A file name that is not UTF-8 keeps its bytes, so that it still names the file.
                path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
            ):
                file.writelines(
                    submission.serialise_results(results)
                    if submission
                    else serialise_results(results, pipeline, out.suffix, format)
                )
            write_skipped_list(out, errors, manifest)
        if overlays:
            render = partial(
                render_overlay,
                skeleton=pipeline.skeleton,
                panel_count=pipeline.model.stage_count if stages else 1,
                boxes=draw_boxes,
                scores=draw_scores,
            )
            overlays.write_images(results.iterate_poses(None), render)
            for video in results.video_keys:
                overlays.write_video(video, results.iterate_poses(video), render)
        records: list[Record] = []
        for record in (record for poses in results for record in poses.records):
            (each or records.append)(record)
        results.journal.delete_file()
    return records


@dataclass
class _Results:
    """The poses in the still images, then in each video's frames. Can be iterated repeatedly."""

    journal: Journal  # videos are read from it lazily, so memory does not grow with their length
    skeleton: Skeleton
    min_confidence: float
    smooth: bool
    image_poses: list[Poses] = field(default_factory=list)
    video_keys: dict[Video, str] = field(default_factory=dict)  # in the journal

    def __iter__(self) -> Iterator[Poses]:
        for video in (None, *self.video_keys):
            yield from self.iterate_poses(video)

    def iterate_poses(self, video: Video | None) -> Iterator[Poses]:
        """Yield the filtered poses of each frame of `video`, or of each still image for None."""
        items: Iterable[Poses] = self.image_poses
        if video:
            items = read_video_poses(self.journal, self.video_keys[video])
            items = correct_sides(items, self.skeleton)
            items = smooth_tracks(items) if self.smooth else items
        for poses in items:
            records = (
                _drop_joints(record, self.min_confidence) if self.min_confidence else record
                for record in poses.records
            )
            yield poses._replace(records=[record for record in records if record.confidence.any()])


def _predict_sources(sources: Sources, pipeline: Pipeline, results: _Results) -> list[str]:
    """Add the poses in `sources` to `results`, and return a message for each skipped input."""
    errors = []
    from_files = predict_files(sources.image_files, pipeline, results.journal)
    for image_results in (from_files, *predict_iterable(sources.in_memory, pipeline)):
        results.image_poses += image_results.poses
        errors += image_results.errors
    report_empty_images(results.image_poses, pipeline.skeleton)
    for video in sources.videos:
        try:
            key = track_video(video, pipeline, results.journal)
            if next(read_video_poses(results.journal, key), None):  # else no frame was readable
                results.video_keys[video] = key
        except UnreadableVideoError as error:
            errors.append(str(error))
        errors += video.errors
    errors += sources.errors
    if not (has_results := bool(results.image_poses or results.video_keys)):
        results.journal.delete_file()
    report_skipped(errors, has_results)
    return errors


def _drop_joints(record: Record, min_confidence: float) -> Record:
    """Set each confidence below `min_confidence` to 0, in `record` and in each of its stages."""
    record = Record(record)
    for key in record.keys() & KEYPOINT_KEYS:
        keypoints = np.reshape(record[key], (-1, 3))
        keypoints[keypoints[:, 2] < min_confidence, 2] = 0
        record[key] = round_to_list(keypoints)
    if "stages" in record:
        record["stages"] = [_drop_joints(stage, min_confidence) for stage in record["stages"]]
    return record
