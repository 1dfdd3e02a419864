import json

import numpy as np
import pytest
from PIL import Image

import deeppose
from deeppose.data.images.files import encode_image
from deeppose.skeleton import COCO, LSP, merge_skeletons
from deeppose.visualisation.drawing import SIDE_COLOURS, TRACK_COLOURS, draw_pose
from deeppose.visualisation.primitives import WHITE, Segment, draw_segments

SIZE, GREY = 400, (128, 128, 128)
LEFT, RIGHT = SIDE_COLOURS["left"], SIDE_COLOURS["right"]
# The distance from the midline x = 200, and y.
BILATERAL_POSITIONS = {
    "eye": (20, 80),
    "ear": (45, 80),
    "shoulder": (60, 160),
    "elbow": (120, 160),
    "wrist": (120, 240),
    "hip": (40, 260),
    "knee": (40, 320),
    "ankle": (40, 380),
}
POSITIONS = {"head_top": (200, 50), "nose": (200, 100), "neck": (200, 130)} | {
    f"{side}_{part}": (200 + sign * offset, y)
    for part, (offset, y) in BILATERAL_POSITIONS.items()
    for side, sign in (("left", 1), ("right", -1))
}
LEFT_FOREARM, RIGHT_FOREARM, NECK_BASE, LEFT_TEMPLE = (320, 200), (80, 200), (200, 146), (232, 80)


def make_keypoints(joints, confidences=None):
    rows = [(*POSITIONS[joint], (confidences or {}).get(joint, 0.9)) for joint in joints]
    return np.ravel(rows).tolist()


def make_record(skeleton=COCO, confidences=None, **fields):
    return {
        "keypoints": make_keypoints(skeleton.joints, confidences),
        "present": [1.0] * len(skeleton),
        "bbox": [0, 0, SIZE, SIZE],
        "score": 0.8,
        "image_size": [SIZE, SIZE],
        "skeleton": skeleton.name,
        "joint_names": list(skeleton.joints),
    } | fields


def draw_records(*records, size=(SIZE, SIZE), **options):
    return deeppose.draw_poses(Image.new("RGB", size, GREY), records, **options)


def get_colours(image, *positions):
    return [image.getpixel(position) for position in positions]


def make_colour_mask(image, colour):
    return (np.asarray(image) == colour).all(axis=-1)


@pytest.mark.parametrize(
    ("record", "temple_colour"),
    [
        (make_record(COCO), LEFT),
        (make_record(LSP), GREY),
        (make_record(LSP, face=make_keypoints(COCO.joints[:5])), LEFT),
        (make_record(merge_skeletons([LSP, COCO])), LEFT),
    ],
)
def test_person_has_sides_neck_and_any_face(record, temple_colour):
    actual = get_colours(draw_records(record), LEFT_FOREARM, RIGHT_FOREARM, NECK_BASE, LEFT_TEMPLE)
    assert actual == [LEFT, RIGHT, WHITE, temple_colour]


def test_head_seen_from_behind_is_connected_between_ears():
    record = make_record(confidences=dict.fromkeys(COCO.joints[:3], 0.01))
    assert get_colours(draw_records(record), (200, 90), LEFT_TEMPLE) == [WHITE, GREY]


def test_doubtful_dropped_and_absent_joints_have_no_limbs():
    doubtful, dropped = (make_record(confidences={"left_wrist": value}) for value in (0.1, 0))
    absent = make_record(present=[float(joint != "left_wrist") for joint in COCO.joints])
    for record in doubtful, dropped, absent:
        assert get_colours(draw_records(record), LEFT_FOREARM, RIGHT_FOREARM) == [GREY, RIGHT]
    images = [draw_records(item, min_relative_confidence=0) for item in (doubtful, dropped, absent)]
    assert [image.getpixel(LEFT_FOREARM) for image in images] == [LEFT, GREY, GREY]


def test_uniformly_low_confidence_is_drawn():
    record = make_record(confidences=dict.fromkeys(COCO.joints, 0.05))
    assert draw_records(record) == draw_records(make_record())


@pytest.mark.parametrize("track_id", [0, 1, 1002])
def test_track_has_its_colour_and_joints_keep_their_sides(track_id):
    image = draw_records(make_record(track=track_id))
    colour = TRACK_COLOURS[track_id % len(TRACK_COLOURS)]
    wrists = POSITIONS["left_wrist"], POSITIONS["right_wrist"]
    assert get_colours(image, LEFT_FOREARM, RIGHT_FOREARM, *wrists) == [colour, colour, LEFT, RIGHT]


@pytest.mark.parametrize("position", [(-900, -900), (5000, 200), (200, 1e9)])
def test_labels_are_inside_image_and_do_not_overlap(position):
    def count_label_pixels(position, *track_ids):
        keypoints = [*position, 0.9] * len(COCO)
        image = draw_records(*(make_record(keypoints=keypoints, track=i) for i in track_ids))
        return [make_colour_mask(image, TRACK_COLOURS[index]).sum() for index in track_ids]

    expected = [count_label_pixels((200, 200), track_id)[0] for track_id in range(3)]
    assert min(expected) > 100
    assert count_label_pixels(position, 0, 1, 2) == expected


def test_boxes_and_scores_are_optional():
    plain, box_edge = draw_records(make_record()), (40, 200)
    assert get_colours(plain, box_edge) == [GREY]
    assert draw_records(make_record(), boxes=True).getpixel(box_edge) == WHITE
    assert draw_records(make_record(score=0.3)) == plain
    assert draw_records(make_record(), scores=True) != draw_records(
        make_record(score=0.3), scores=True
    )


def test_array_gives_new_array_equal_to_image_and_poses_follow_resizing():
    frame, record = np.full((SIZE, SIZE, 3), 128, np.uint8), make_record(track=0)
    frame.flags.writeable = False
    result = deeppose.draw_poses(frame[..., ::-1], deeppose.Poses("clip", [record]))
    assert result.flags.writeable
    np.testing.assert_array_equal(result, draw_records(json.loads(json.dumps(record))))
    np.testing.assert_array_equal(deeppose.draw_poses(frame, []), frame)
    assert draw_records(make_record(), size=(800, 200)).getpixel((640, 100)) == LEFT
    assert draw_records(record, size=(1, 1), boxes=True, scores=True).size == (1, 1)


def test_own_skeleton_has_only_its_own_limbs():
    joints = "nose", "left_eye", "left_shoulder", "right_shoulder"
    skeleton = deeppose.Skeleton.from_joint_names("cat", joints, [joints[2:]])
    record, chest = make_record(skeleton), (200, 160)
    image = draw_records(record, skeleton=skeleton)
    assert get_colours(image, chest, NECK_BASE, (210, 90)) == [WHITE, GREY, GREY]
    assert get_colours(draw_records(record), chest, POSITIONS["left_shoulder"]) == [GREY, LEFT]
    pose = deeppose.Record(record).xy
    assert draw_pose(Image.new("RGB", (SIZE, SIZE), GREY), pose, skeleton) == image


def test_segment_coverage_is_antialiased_at_subpixel_positions():
    image = Image.new("RGB", (20, 10))
    draw_segments(image, [Segment((-5, 5.25), (25, 5.25), 2, WHITE)], outline_width=1)
    np.testing.assert_allclose(np.asarray(image)[3:8, 10, 0], [0, 191, 255, 64, 0], atol=1)


@pytest.mark.parametrize(
    "options",
    [
        {"records": None},
        {"records": "poses.json"},
        {"records": [{"keypoints": []}]},
        {"skeleton": "coco"},
        {"skeleton": deeppose.Skeleton.from_joint_count(3)},
        {"min_relative_confidence": 30},
    ],
)
def test_invalid_argument_raises(options):
    with pytest.raises(deeppose.ArgumentError, match=next(iter(options))):
        deeppose.draw_poses(np.zeros((9, 9, 3), np.uint8), **{"records": [make_record()]} | options)


def test_command_draws_boxes_and_scores_as_draw_poses_does(
    run_cli, run_directory, synthetic_directory, tmp_path
):
    path, out = synthetic_directory / "images/im0001.jpg", tmp_path / "poses.json"
    options = "--box", "image", "--draw", tmp_path, "--draw-boxes", "--draw-scores"
    run_cli("predict", path, "--model", run_directory, "--out", out, *options)
    records = json.loads(out.read_text())
    expected = deeppose.draw_poses(Image.open(path), records, boxes=True, scores=True)
    actual = (tmp_path / "im0001.jpg.pose.jpg").read_bytes()
    assert actual == encode_image(expected, "JPEG", quality=90)
