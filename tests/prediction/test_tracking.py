"""The tracker, with a fake pipeline that is given the true position of each instance."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from deeppose.data.images.pyramids import InMemoryImage
from deeppose.data.images.video import VideoFrame
from deeppose.estimate import Estimate
from deeppose.prediction import tracking
from deeppose.prediction.box_providers import Detection
from deeppose.prediction.pipeline import InstancePrediction
from deeppose.prediction.tracking import Tracker, TrackerState

JOINT_OFFSETS = np.array([[-10, -30], [10, -30], [-10, 30], [10, 30]], float)
IMAGE = InMemoryImage("clip", Image.new("RGB", (600, 200)))


class FakePipeline:
    """A pipeline and box provider for instances whose x coordinates are `positions`, by name."""

    def __init__(self, max_instances=None):
        metadata = SimpleNamespace(box_margins=(0.1,) * 4)
        self.model = SimpleNamespace(validation_pdj=[[1]], about=metadata)
        self.box_provider, self.max_instances = self, max_instances
        self.positions, self.detector_call_count = {}, 0

    def find_boxes(self, images):
        self.detector_call_count += 1
        boxes = (np.array([x - 16, 64, 32, 72], float) for x in self.positions.values())
        return [Detection(*images, box) for box in boxes]

    def estimate_instances(self, detections):
        return list(map(self._estimate_nearest_instance, detections))

    def _estimate_nearest_instance(self, detection):
        centre = detection.box[0] + detection.box[2] / 2
        x = min(self.positions.values(), key=lambda x: abs(x - centre), default=np.inf)
        x, confidence = (x, 0.9) if abs(x - centre) < 20 else (centre, 0.05)
        pose = JOINT_OFFSETS + np.array([x, 100])
        estimate = Estimate(pose[None], np.full((1, 4), confidence), np.ones((1, 4)))
        return InstancePrediction(detection, estimate)

    def make_record(self, instance):
        centre = instance.last_stage.pose[:, 0].mean()
        return {"name": next(name for name, x in self.positions.items() if abs(x - centre) < 1e-6)}


@pytest.fixture(autouse=True)
def fake_propagation(monkeypatch):
    def propagate_poses(pipeline, detections, *_):
        return pipeline.estimate_instances(detections)

    monkeypatch.setattr(tracking, "propagate_poses", propagate_poses)


def resume_tracker(tracker):
    """Return a new tracker from the JSON form of the state of `tracker`."""
    state = TrackerState(**json.loads(json.dumps(tracker.state.model_dump())))
    return Tracker(tracker.pipeline, state)


def track_positions(get_positions, frame_count, max_instances=None, resume=False):
    """Return the track ids by instance name and frame index, and the detector's call count."""
    tracker, track_ids = Tracker(pipeline := FakePipeline(max_instances)), {}
    for index in range(frame_count):
        pipeline.positions = {name: x for name, x in get_positions(index).items() if x is not None}
        tracker = resume_tracker(tracker) if resume else tracker
        for record in tracker.track_frame(VideoFrame(index, index / 30, IMAGE)):
            track_ids.setdefault(record["name"], {})[index] = record["track"]
    return track_ids, pipeline.detector_call_count


def test_crossing_instances_keep_track_ids_with_few_detector_calls():
    track_ids, call_count = track_positions(lambda i: {"a": 50 + 5 * i, "b": 503 - 4 * i}, 100)
    assert [set(by_frame.values()) for by_frame in track_ids.values()] == [{0}, {1}]
    assert min(map(len, track_ids.values())) >= 95 and call_count <= 14


def test_track_continues_after_short_occlusion_and_ends_after_long_one():
    def get_positions(index):
        return {"a": None if 20 <= index < 35 or 50 <= index < 100 else 50 + 4 * index}

    track_ids, _ = track_positions(get_positions, 120)
    assert (track_ids["a"][19], track_ids["a"][35], track_ids["a"][110]) == (0, 0, 1)
    assert track_ids == track_positions(get_positions, 120, resume=True)[0]


def test_new_instance_is_tracked_within_ten_frames_unless_at_max_instances():
    def get_positions(index):
        return {"a": 100, "b": 400 if index >= 20 else None}

    assert min(track_positions(get_positions, 40)[0]["b"]) < 30
    assert list(track_positions(get_positions, 40, max_instances=1)[0]) == ["a"]


@pytest.mark.parametrize(
    ("change", "expected"), [("cut", [0, 0, 1, 1]), ("exposure", [0] * 4), ("occluder", [0] * 4)]
)
def test_only_scene_cut_ends_tracks_even_after_resuming(rng, change, expected):
    before, other = rng.integers(0, 256, (2, 4, 12, 3), np.uint8)
    occluded = np.where(np.arange(12)[:, None] < 2, other, before)
    after = {"cut": other, "exposure": before // 3, "occluder": occluded}[change]
    tracker, track_ids = Tracker(pipeline := FakePipeline()), []
    pipeline.positions = {"a": 300}
    for index, pixels in enumerate([before, before, after, after]):
        image = InMemoryImage("clip", Image.fromarray(pixels).resize((600, 200)))
        records = tracker.track_frame(VideoFrame(index, index / 30, image))
        track_ids += [record["track"] for record in records]
        tracker = resume_tracker(tracker)
    assert track_ids == expected


def test_better_detection_replaces_an_inflated_box(monkeypatch):
    tracker = Tracker(pipeline := FakePipeline())
    pipeline.positions, estimate_instance = {"a": 300}, pipeline._estimate_nearest_instance

    def estimate_with_lower_score_in_wide_box(detection):
        instance = estimate_instance(detection)
        instance.estimate.confidence[:] = 0.5 if detection.box[2] > 100 else 0.6
        return instance

    monkeypatch.setattr(
        pipeline, "_estimate_nearest_instance", estimate_with_lower_score_in_wide_box
    )
    tracker.track_frame(VideoFrame(0, 0, IMAGE))
    (track,) = tracker.state.tracks
    expected_box, track.box = track.box, [200, 0, 200, 200]
    for index in range(1, 12):
        tracker.track_frame(VideoFrame(index, index / 30, IMAGE))
    np.testing.assert_allclose(track.box, expected_box)


def test_lost_track_does_not_jump_to_untracked_neighbour():
    def get_positions(index):  # the neighbour is 0.8 box lengths away
        return {"main": None if 30 <= index < 36 else 100, "neighbour": 158}

    track_ids, _ = track_positions(get_positions, 60, max_instances=1)
    assert track_ids.keys() == {"main"} and track_ids["main"][59] == 0
