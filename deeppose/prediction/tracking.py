"""Tracking instances through a video: each frame's initial box encloses the previous pose."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Float
from pydantic import BaseModel, Field

from deeppose.data.images.pyramids import ImageWindow
from deeppose.data.images.video import VideoFrame
from deeppose.data.records import Record
from deeppose.detection.localiser import load_localiser
from deeppose.errors import ArgumentError
from deeppose.estimate import Estimate, compute_pose_score
from deeppose.geometry import (
    compute_centre_and_size,
    compute_distance,
    compute_iou,
    convert_xywh_to_corners,
    pad_boxes,
)
from deeppose.models.loading import BUNDLED_PATHS, DETECTOR, FAST_DETECTOR
from deeppose.prediction.box_providers import (
    BoxProvider,
    Detection,
    FixedBoxProvider,
    MultiInstanceBoxProvider,
    apply_pose_nms,
    compute_pose_boxes,
    is_outside,
)
from deeppose.prediction.pipeline import InstancePrediction, Pipeline
from deeppose.prediction.propagation import PoseHistory, propagate_poses
from deeppose.prediction.scene_cuts import SceneCutDetector

DETECTION_INTERVAL_SECONDS = 0.3  # a third of this while a track is lost, or there is none
FULL_DETECTION_INTERVAL_SECONDS = 1.0  # of the default detector, where the small one may replace it
TRACK_TIMEOUT_SECONDS = 1.0  # a track that is lost for longer ends
CONFIRMATION_TIMEOUT_SECONDS = 2.0  # after this long with no detection, a track needs a high score
# Thresholds on the relative score: a pose score divided by its stage's validation PDJ.
MIN_CONTINUE_SCORE = 0.2  # to continue a track that was visible in the previous frame
MIN_START_SCORE = 0.4  # to start a track, or to recover a lost one
MIN_UNCONFIRMED_SCORE = 0.7  # to continue a track that the detector does not confirm
MIN_START_DETECTION_SCORE = 0.3  # of a box that starts a track
MIN_CONFIRMATION_IOU = 0.6  # a detection this close to a track's box confirms it, with no new pose
MAX_SEPARATE_IOU = 0.2  # boxes that overlap less contain different instances
# As fractions of a box's longer side.
MAX_RECOVERY_DISTANCE = 0.4  # between a lost track's expected box and a detection that recovers it
MAX_RECOVERY_SPEED = 1.0  # the increase in that distance for each second since its last pose
BOX_MARGIN = 0.04  # for limbs to move into
MIN_BOX_SCALE = 0.85  # from one frame to the next


@dataclass
class Track:
    """One instance's state."""

    track_id: int  # from 0
    box: list[float]  # encloses the last pose
    last_seen_time: float  # of the last pose, in seconds
    last_detected_time: float
    detection_score: float = 1
    classes: dict[str, float] = field(default_factory=dict)
    velocity: list[float] = field(default_factory=lambda: [0, 0])  # pixels per second
    history: PoseHistory = field(default_factory=PoseHistory)

    def predict_offset(self, time: float) -> Float[np.ndarray, "2"]:
        """Return the displacement from the last pose at `time`, assuming constant velocity."""
        return np.multiply(self.velocity, time - self.last_seen_time)

    def predict_box(self, time: float) -> Float[np.ndarray, "4"]:
        return np.add(self.box, [*self.predict_offset(time), 0, 0])

    def update_box(self, box: Float[np.ndarray, "4"], time: float, relative_score: float) -> None:
        """Move to `box`. A pose with a low score may lack limbs, so it cannot shrink the box."""
        old_centre, old_size = compute_centre_and_size(np.array(self.box))
        centre, size = compute_centre_and_size(box)
        if time > self.last_seen_time:
            velocity = (centre - old_centre) / (time - self.last_seen_time)
            self.velocity = (0.7 * np.array(self.velocity) + 0.3 * velocity).tolist()
        min_scale = np.interp(relative_score, (MIN_UNCONFIRMED_SCORE, 1), (1, MIN_BOX_SCALE))
        size = np.maximum(size, old_size * min_scale)
        self.box, self.last_seen_time = [*(centre - size / 2).tolist(), *size.tolist()], time

    def record_detection(self, detection: Detection, time: float) -> None:
        self.last_detected_time = time
        self.detection_score, self.classes = detection.score, dict(detection.classes)


class TrackerState(BaseModel):
    """All that a tracker carries between frames. A job resumes from its JSON form."""

    tracks: list[Track] = Field(default_factory=list)
    scene_cut_detector: SceneCutDetector = Field(default_factory=SceneCutDetector)
    next_track_id: int = 0
    last_detection_time: float = -DETECTION_INTERVAL_SECONDS
    last_full_detection_time: float = -FULL_DETECTION_INTERVAL_SECONDS
    previous_frame_time: float = 0


VisibleInstances = dict[int, InstancePrediction]  # by track id


@dataclass
class Tracker:
    """Turns the frames of one video, given in order, into records with track ids."""

    pipeline: Pipeline
    state: TrackerState = field(default_factory=TrackerState)

    def track_frame(self, frame: VideoFrame) -> list[Record]:
        """Return a record for each track that is visible in `frame`, in order of track id."""
        pixels = frame.image.image  # not copied: each network's window is cropped from it
        image = ImageWindow(frame.image, pixels.size, b"", pixels, np.zeros(2, int), 1)
        if isinstance(self.pipeline.box_provider, FixedBoxProvider):
            if errors := self.pipeline.box_provider.find_box_errors(image):
                raise ArgumentError(errors[0])
            visible = dict(enumerate(self.pipeline.predict_instances([image])))
        else:
            visible = self._update_tracks(image, frame.time)
        return [
            Record(
                self.pipeline.make_record(visible[track_id]),
                frame=frame.frame_index,
                time=frame.time,
                track=track_id,
            )
            for track_id in sorted(visible)
        ]

    def _update_tracks(self, image: ImageWindow, time: float) -> VisibleInstances:
        state = self.state
        if state.scene_cut_detector.detect_cut(image.pixels):
            state.tracks = []
            overdue_time = time - CONFIRMATION_TIMEOUT_SECONDS  # so that the detector runs now
            state.last_detection_time = state.last_full_detection_time = overdue_time
        state.tracks = [
            track for track in state.tracks if time - track.last_seen_time <= TRACK_TIMEOUT_SECONDS
        ]
        visible = self._propagate_tracks(image, time)
        if time - state.last_detection_time >= self._get_detection_interval(len(visible)) - 1e-3:
            state.last_detection_time = time
            detections = self._choose_box_provider(len(visible), time).find_boxes([image])
            self._associate_detections(detections, visible, time)
        for track in state.tracks:
            if instance := visible.get(track.track_id):
                track.history.record_pose(instance.last_stage)
                score = self._compute_relative_score(instance, stage_index=-1)
                track.update_box(self._compute_next_box(instance), time, score)
        state.previous_frame_time = time
        return visible

    def _get_detection_interval(self, visible_count: int) -> float:
        if visible_count == self.pipeline.max_instances:  # the detector can only confirm tracks
            return CONFIRMATION_TIMEOUT_SECONDS / 2
        are_all_visible = 0 < visible_count == len(self.state.tracks)
        return DETECTION_INTERVAL_SECONDS if are_all_visible else DETECTION_INTERVAL_SECONDS / 3

    def _choose_box_provider(self, visible_count: int, time: float) -> BoxProvider:
        """Return the pipeline's provider, or at `effort="balanced"` usually the small detector's.

        The default detector still runs at intervals, to find what the small one misses.
        """
        provider, state = self.pipeline.box_provider, self.state
        if not (
            isinstance(provider, MultiInstanceBoxProvider)
            and provider.model.options.early_exit
            and provider.detector.weights.path == BUNDLED_PATHS[DETECTOR]
        ):
            return provider
        if visible_count == self.pipeline.max_instances:  # it could only confirm the tracks
            age = time - min(track.last_detected_time for track in state.tracks)
            needs_full_detector = age > 0.75 * CONFIRMATION_TIMEOUT_SECONDS
        else:
            age = time - state.last_full_detection_time
            is_any_lost = visible_count < len(state.tracks)  # it must recover before its timeout
            needs_full_detector = age + 1e-3 >= (
                DETECTION_INTERVAL_SECONDS if is_any_lost else FULL_DETECTION_INTERVAL_SECONDS
            )
        if not needs_full_detector:
            return replace(provider, detector=load_localiser(FAST_DETECTOR))
        state.last_full_detection_time = time
        return provider

    def _propagate_tracks(self, image: ImageWindow, time: float) -> VisibleInstances:
        """Estimate a pose in each track's predicted box, and return those that continue a track."""
        tracks = [
            track for track in self.state.tracks if not is_outside(track.predict_box(time), image)
        ]
        detections = [
            Detection(image, track.predict_box(time), track.detection_score, track.classes)
            for track in tracks
        ]
        histories = [track.history for track in tracks]
        offsets = [track.predict_offset(time) for track in tracks]
        instances = propagate_poses(self.pipeline, detections, histories, offsets, time)
        matches = [
            (track, instance)
            for track, instance in zip(tracks, instances, strict=True)
            if self._is_track_active(track, instance, time)
        ]
        # A lost track must not recover on the instance of a track that was never lost.
        occupied_boxes = [
            instance.detection.box for track, instance in matches if not self._is_lost(track)
        ]
        matches = [
            (track, instance)
            for track, instance in matches
            if not self._is_lost(track)
            or all(_compute_box_iou(instance, box) < MAX_SEPARATE_IOU for box in occupied_boxes)
        ]
        # Of two tracks on one instance, keep the one whose predicted box fits the pose better.
        instances = [instance for _, instance in matches]
        ious = [_compute_box_iou(item, self._compute_next_box(item)) for item in instances]
        return {
            matches[row][0].track_id: instances[row]
            for row in _suppress_duplicates(instances, ious)
        }

    def _associate_detections(
        self, detections: Sequence[Detection], visible: VisibleInstances, time: float
    ) -> None:
        """Assign each detection to a visible, lost or new track, and update `visible` in place."""
        tracks_by_id, unmatched = {track.track_id: track for track in self.state.tracks}, []
        for detection in detections:
            ious = {key: _compute_box_iou(item, detection.box) for key, item in visible.items()}
            if max(ious.values(), default=0) >= MIN_CONFIRMATION_IOU:
                tracks_by_id[max(ious, key=ious.__getitem__)].record_detection(detection, time)
            else:
                unmatched.append(detection)
        for instance in self.pipeline.estimate_instances(unmatched):
            duplicate_ids = (key for key, item in visible.items() if _is_duplicate(instance, item))
            if track := next(map(tracks_by_id.get, duplicate_ids), None):
                if (
                    instance.last_stage.confidence.sum()
                    > visible[track.track_id].last_stage.confidence.sum()
                ):
                    visible[track.track_id] = instance  # the track's box had drifted
                    track.box = self._compute_next_box(instance).tolist()
            elif track := (
                self._find_lost_track(instance, visible, time) or self._start_track(instance, time)
            ):
                visible[track.track_id], tracks_by_id[track.track_id] = instance, track
            if track:
                track.record_detection(instance.detection, time)
                if visible[track.track_id] is instance:
                    track.history.key_time = None  # its correction was for another estimate

    def _find_lost_track(
        self, instance: InstancePrediction, visible: VisibleInstances, time: float
    ) -> Track | None:
        """Return the lost track that is nearest to `instance` in position and size, if any."""
        centre, size = compute_centre_and_size(instance.detection.box)

        def compute_cost(track: Track) -> float:
            expected_centre, expected_size = compute_centre_and_size(track.predict_box(time))
            distance = compute_distance(centre, expected_centre) / expected_size.max()
            return distance + abs(np.log(size.max() / expected_size.max())) / 2

        candidates = [
            track
            for track in self.state.tracks
            if track.track_id not in visible
            and compute_cost(track)
            <= MAX_RECOVERY_DISTANCE + MAX_RECOVERY_SPEED * (time - track.last_seen_time)
        ]
        return min(candidates, key=compute_cost, default=None)

    def _start_track(self, instance: InstancePrediction, time: float) -> Track | None:
        """Return a new track, or None if the scores are too low or `max_instances` is reached."""
        if not (
            instance.detection.score >= MIN_START_DETECTION_SCORE
            and self._compute_relative_score(instance, stage_index=0) >= MIN_START_SCORE
            and len(self.state.tracks) < (self.pipeline.max_instances or np.inf)
        ):
            return None
        track = Track(
            self.state.next_track_id, self._compute_next_box(instance).tolist(), time, time
        )
        self.state.tracks.append(track)
        self.state.next_track_id += 1
        return track

    def _is_lost(self, track: Track) -> bool:
        return track.last_seen_time != self.state.previous_frame_time

    def _is_track_active(self, track: Track, instance: InstancePrediction, time: float) -> bool:
        # Later stages can score high on background, so they only bridge short gaps in detection.
        if time - track.last_detected_time > CONFIRMATION_TIMEOUT_SECONDS:
            return self._compute_relative_score(instance, stage_index=0) >= MIN_UNCONFIRMED_SCORE
        min_score = MIN_START_SCORE if self._is_lost(track) else MIN_CONTINUE_SCORE
        return self._compute_relative_score(instance, stage_index=-1) >= min_score

    def _compute_relative_score(self, instance: InstancePrediction, stage_index: int) -> float:
        mean_pdj = np.mean(self.pipeline.model.validation_pdj[stage_index])
        return float(compute_pose_score(instance.estimate)[stage_index] / max(mean_pdj, 1e-6))

    def _compute_next_box(self, instance: InstancePrediction) -> Float[np.ndarray, "4"]:
        return pad_boxes(compute_pose_boxes(instance.last_stage, self.pipeline.model), BOX_MARGIN)


def _compute_box_iou(instance: InstancePrediction, box: Float[np.ndarray, "4"]) -> float:
    """Return the IoU of `box` with the initial box of `instance`."""
    return float(compute_iou(*map(convert_xywh_to_corners, (instance.detection.box, box))))


def _suppress_duplicates(
    instances: Sequence[InstancePrediction], priorities: Sequence[float]
) -> list[int]:
    """Return the indices of the `instances` that duplicate none with a higher priority."""
    if not instances:
        return []
    return apply_pose_nms(
        Estimate.stack(instance.last_stage for instance in instances),
        np.array([instance.detection.box for instance in instances]),
        np.array(priorities),
    )


def _is_duplicate(instance: InstancePrediction, other: InstancePrediction) -> bool:
    """Return True if either pose would suppress the other."""
    return any(
        len(_suppress_duplicates([instance, other], priorities)) == 1
        for priorities in ([0.0, 1.0], [1.0, 0.0])
    )
