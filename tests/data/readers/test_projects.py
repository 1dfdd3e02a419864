"""Projects of each labelling tool, in the layout that its documentation specifies."""

import base64
import json
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

import deeppose
from deeppose import DataError
from deeppose.data.dataset import People
from deeppose.data.readers import discovery
from deeppose.geometry import pad_boxes
from deeppose.skeleton import COCO

NAN = [np.nan, np.nan]


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or JSON, or without `content` a unique 200x100 image."""

    def write_content(name, content=None):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("L", (200, 100), len(list(tmp_path.rglob("*")))).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write_content


def load_project(source):
    """Return the data set, all instances sorted by file name, and their poses (NaN: unlabelled)."""
    dataset = deeppose.load_dataset(source)
    instances = People.join([dataset.train, dataset.test])
    instances = instances.take(np.argsort([file.name for file in instances.files], kind="stable"))
    assert all(file.is_file() for file in instances.files)
    return dataset, instances, np.where(instances.mask[..., None], instances.poses, np.nan)


def get_omissions(dataset, keyword):
    return [location for category, location in dataset.omissions if keyword in category]


# DeepLabCut and Lightning Pose

DEEPLABCUT_TABLE = """scorer,,,me,me,me,me
bodyparts,,,leftear,leftear,rightear,rightear
coords,,,x,y,x,y
labeled-data,day1,img01.png,10.5,20,30,40
labeled-data,day1,img02.png,,,50,60
labeled-data,day1,img03.png,,,,
"""


def write_lightning_table(write_file, name, directory):
    header = "scorer,m,m,m\nbodyparts,nose,nose,nose\ncoords,x,y,visible\n"
    rows = [f"{directory}/img{index}.png,10,20,{2 * index}\n" for index in range(3)]
    for index in range(3):
        write_file(f"{directory}/img{index}.png")
    return write_file(name, header + "".join(rows))


@pytest.mark.parametrize(
    "table",
    [
        DEEPLABCUT_TABLE,
        DEEPLABCUT_TABLE.replace(",,,me", ",me")
        .replace("s,,,", "s,")
        .replace("a,day1,", "a\\old\\"),
        "\ufeffMice\n\n" + DEEPLABCUT_TABLE.replace(",", ";").replace("10.5", "10,5") + ";;;;;;\n",
    ],
)
def test_deeplabcut_project_loads_in_each_csv_dialect(write_file, tmp_path, table):
    for index in (1, 2, 3):
        write_file(f"labeled-data/day1/img0{index}.png")
    write_file("labeled-data/day1/CollectedData_me.csv", table)
    write_file("labeled-data/day1/CollectedData_other.csv", "not read")
    config = write_file("config.yaml", "Task: maze\nscorer: me\nskeleton:\n- [leftear, rightear]")
    for source in (tmp_path, config):
        dataset, instances, poses = load_project(source)
        np.testing.assert_equal(poses, [[[10.5, 20], [30, 40]], [NAN, [50, 60]]])
        assert np.isnan(instances.boxes).all()
        assert dataset.skeleton.flip_pairs == (("leftear", "rightear"),)
        assert (dataset.skeleton.name, len(dataset.skeleton.limbs)) == ("maze", 1)


def test_deeplabcut_label_derived_boxes_are_rejected_for_evaluation(
    write_file, tmp_path, run_directory
):
    write_file("labeled-data/a/img1.png")
    rows = [["scorer", *"m" * 10], ["individuals", *"aaaabbbb", "single", "single"]]
    rows += [["bodyparts", *"nnttnnttcc"], ["coords", *"xy" * 5]]
    rows += [
        ["labeled-data/a/img1.png", *["10", "10", "30", "20", "100", "50", "140", "90", "5", "5"]]
    ]
    write_file("labeled-data/a/CollectedData_m.csv", "\n".join(map(",".join, rows)))
    dataset, instances, poses = load_project(tmp_path)
    assert poses.tolist() == [[[10, 10], [30, 20]], [[100, 50], [140, 90]]]
    np.testing.assert_allclose(instances.boxes[1], pad_boxes(np.array([100, 50, 40, 40])))
    with pytest.raises(DataError, match="localiser"):
        deeppose.evaluate(run_directory, dataset)


def test_deeplabcut_invalid_cell_error_names_line(write_file):
    with pytest.raises(DataError, match=r"line 5 .*'fifty'"):
        deeppose.load_dataset(
            write_file("CollectedData_me.csv", DEEPLABCUT_TABLE.replace("50", "fifty"))
        )


@pytest.mark.parametrize(
    ("names", "protocol"),
    [
        (["CollectedData.csv", "CollectedData_new.csv"], "own-test"),
        (["view0.csv", "view1.csv"], "held-out"),
    ],
)
def test_lightning_pose_tables_determine_protocol(write_file, tmp_path, names, protocol):
    for index, name in enumerate(names):
        write_lightning_table(write_file, name, f"labeled-data/video{index}")
    write_file("label_studio_config.xml", "<View><"), write_file("notes.csv", "a,b")
    dataset, instances, _ = load_project(tmp_path)
    assert (len(instances), dataset.protocol, dataset.unused_label_files) == (4, protocol, ())


def test_lightning_pose_error_names_corrupt_table(write_file, tmp_path):
    write_file("labeled-data/img0.png"), write_file("CollectedData.csv", "a,b")
    with pytest.raises(DataError, match=r"CollectedData.csv has no row that starts"):
        load_project(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        '{"t": 1}\n{"t": 2}\n',
        '{"keypoints": [1, ',
        [{"center": [1, 2], "radius": 3}],
        {"annotations": [], "categories": []},
        [{"id": f"other{index}", "kps": [[1, 2]]} for index in range(9)],
    ],
)
def test_unrelated_json_is_listed_as_unused_beside_a_project(write_file, tmp_path, content):
    write_lightning_table(write_file, "labeled-data/v/CollectedData_m.csv", "labeled-data/v")
    unrelated_path = write_file("videos/log.json", content)
    dataset, instances, _ = load_project(tmp_path)
    assert (len(instances), dataset.skeleton.joints, dataset.unused_label_files) == (
        2,
        ("nose",),
        (unrelated_path,),
    )


# YOLO

YOLO_LINE = "0 .5 .5 .8 .8 .2 .2 .5 .6"
YOLO_KEYS = "\nkpt_shape: [2, 2]\nnames: [fish]"


def write_yolo(write_file, root):
    for split in ("train", "val"):
        write_file(f"{root}/images/{split}/{split}.png")
        write_file(f"{root}/labels/{split}/{split}.txt", YOLO_LINE)


@pytest.mark.parametrize(
    ("paths", "layout"),
    [
        (
            "path: /gone\ntrain: images/train\nval: images/val\ntest: images/test",
            "{content}/{split}",
        ),
        ("train: ../train/images\nval: ../val/images", "{split}/{content}"),
        ("train: C:\\data\\train\\images\nval: [val/images]", "{split}/{content}"),
    ],
)
def test_yolo_dataset_loads_in_each_layout(write_file, tmp_path, paths, layout):
    line = "0 0.5 0.5 0.4 0.2 0.4 0.45 2 0.6 0.55 1 0.5 0.5 0\n\n"
    for split in ("train", "val"):
        write_file(layout.format(content="images", split=split) + f"/{split}.png")
        write_file(layout.format(content="labels", split=split) + f"/{split}.txt", line)
    write_file(layout.format(content="images", split="val") + "/water.png")
    write_file("data.yaml", f"{paths}\nnames: {{0: fish}}\nkpt_shape: [3, 3]\nflip_idx: [1, 0, 2]")
    dataset, instances, poses = load_project(tmp_path)
    np.testing.assert_allclose(poses, [[[80, 45], [120, 55], NAN]] * 2)
    np.testing.assert_allclose(instances.boxes[0], pad_boxes(np.array([60, 40, 80, 20])))
    assert (dataset.protocol, dataset.test.files[0].name) == ("own-test", "val.png")
    assert dataset.skeleton.flip_indices == [1, 0, 2] and len(dataset.test_annotations.images) == 2


def test_yolo_infers_coco_skeleton_and_names_invalid_lines(write_file):
    write_file("images/a.png")
    config = f"train: images\nval: images\nkpt_shape: [17, 2]\nflip_idx: {COCO.flip_indices}"
    write_file("labels/a.txt", "0" + " 0.5" * 38)
    dataset = deeppose.load_dataset(config := write_file("coco.yaml", config))
    assert (dataset.skeleton, dataset.protocol) == (COCO, "held-out")
    for line, message in {" 0.5" * 4: "needs 39", " 50" * 38: "from 0 to 1"}.items():
        write_file("labels/a.txt", f"0{line}")
        with pytest.raises(DataError, match=f"a.txt: line 1.*{message}"):
            deeppose.load_dataset(config)


@pytest.mark.parametrize(
    "paths",
    [
        "train: images/train\nval: ../b/images/val",
        "train: images/train\nval: {root}/b/images/val",
        "path: {root}/b\ntrain: images/train\nval: images/val",
        "path: ../b\ntrain: images/train\nval: images/val",
    ],
)
def test_yolo_resolves_existing_paths_literally(write_file, tmp_path, paths):
    write_yolo(write_file, "a"), write_yolo(write_file, "b")
    dataset, _, _ = load_project(write_file("a/data.yaml", paths.format(root=tmp_path) + YOLO_KEYS))
    assert dataset.test.files[0].resolve() == tmp_path / "b/images/val/val.png"


def test_yolo_searches_for_an_absent_root_and_rejects_ambiguity(write_file, tmp_path):
    write_yolo(write_file, "set")
    config = write_file(
        "data.yaml", "path: C:/me/set\ntrain: images/train\nval: images/val" + YOLO_KEYS
    )
    assert load_project(config)[0].test.files == (tmp_path / "set/images/val/val.png",)
    write_yolo(write_file, ".")
    with pytest.raises(DataError, match="could be"):
        load_project(config)
    write_file("data.yaml", "train: /day1/images/train\nval: /day2/images/train" + YOLO_KEYS)
    with pytest.raises(DataError, match="could both be"):
        load_project(config)


def test_yolo_labels_with_no_readable_image_are_reported(write_file, tmp_path, caplog):
    write_yolo(write_file, ".")
    orphan = write_file("labels/train/deleted.txt", YOLO_LINE)
    write_file("labels/train/classes.txt", "fish"), write_file("images/val/damaged.png", "text")
    write_file("model.yaml", "backbone: []" + YOLO_KEYS)
    write_file("data.yaml", "train: images/train\nval: images/val" + YOLO_KEYS)
    dataset, instances, _ = load_project(tmp_path)
    assert get_omissions(dataset, "no image") == [str(orphan)] and len(instances) == 2
    assert "damaged.png" in get_omissions(dataset, "cannot be read")[0]
    assert "label files with no image (1)" in caplog.text


# SLEAP


@pytest.mark.parametrize("embed", [False, True])
def test_sleap_project_loads_after_its_directory_is_renamed(write_video, tmp_path, embed):
    import sleap_io

    sleap_io.set_default_video_plugin("pyav")  # the default one forks
    (old_directory := tmp_path / "old").mkdir()
    video_path = write_video(
        [np.full((48, 64, 3), 20 * index) for index in range(8)], "old/clip.mp4"
    )
    skeleton, video = sleap_io.Skeleton(["head", "tail"], [(0, 1)]), sleap_io.load_video(video_path)
    labelled = sleap_io.Instance.from_numpy(np.array([[5, 6], NAN]), skeleton)
    predicted = sleap_io.PredictedInstance.from_numpy(np.ones((2, 2)), skeleton)
    frames = [sleap_io.LabeledFrame(video, 5, [labelled, predicted])]
    sleap_io.Labels(frames).save(str(old_directory / "labels.slp"), embed=embed, verbose=False)
    if embed:
        video_path.unlink()
    dataset, instances, poses = load_project(old_directory.rename(tmp_path / "new"))
    np.testing.assert_equal(poses, [[[5, 6], NAN]])
    assert abs(np.mean(Image.open(instances.files[0])) - 100) < 4 and dataset.skeleton.limbs


def test_sleap_videos_with_one_name_are_matched_by_directory(write_video, tmp_path):
    import sleap_io

    skeleton, frames = sleap_io.Skeleton(["head"]), []
    for day in (1, 2):
        video = sleap_io.Video(f"D:/lab/day{day}/cam.mp4", open_backend=False)
        instance = sleap_io.Instance.from_numpy(np.array([[day, 5.0]]), skeleton)
        frames.append(sleap_io.LabeledFrame(video, 1, [instance]))
    sleap_io.Labels(frames).save(str(tmp_path / "labels.slp"), verbose=False)
    for day in (1, 2):
        with pytest.raises(DataError, match=r"day./cam.mp4, which is missing"):
            load_project(tmp_path)
        (tmp_path / f"day{day}").mkdir()
        write_video([np.full((48, 64, 3), 100 * day)] * 2, f"day{day}/cam.mp4")
    _, instances, poses = load_project(tmp_path)
    brightness = [np.mean(Image.open(file)) for file in instances.files]
    np.testing.assert_allclose(brightness, 100 * poses[:, 0, 0], atol=4)


# CVAT

CVAT_META = """<meta><job><labels><label><name>fish</name><svg>
&lt;line data-node-from="1" data-node-to="2"&gt;&lt;/line&gt;
&lt;circle data-node-id="1" data-label-name="tail"/&gt;
&lt;circle data-node-id="2" data-label-name="nose"/&gt;</svg></label>
<label><name>tail</name><parent>fish</parent></label>
<label><name>nose</name><parent>fish</parent></label></labels></job></meta>"""
CVAT_POINTS = '<points label="nose" points="5,6"/><points label="tail" outside="1" points="7,8"/>'


def format_cvat_track(*shapes):
    elements = [
        f'<skeleton frame="{index}" keyframe="0"><points label="nose" points="{x},6" '
        f'keyframe="{is_key}" outside="{is_outside}"/></skeleton>'
        for index, (x, is_key, is_outside) in enumerate(shapes)
    ]
    meta = "<meta><task><source>ride.mp4</source></task></meta>"
    return f'<annotations>{meta}<track label="fish">{"".join(elements)}</track></annotations>'


@pytest.mark.parametrize(
    "body",
    [
        f'<image name="frame_000003.png"><skeleton label="fish">{CVAT_POINTS}</skeleton></image>',
        f'<track label="fish"><skeleton frame="3">{CVAT_POINTS}</skeleton></track>',
    ],
)
def test_cvat_skeletons_load_from_images_and_tracks(write_file, tmp_path, body):
    write_file("images/frame_000003.png")
    write_file("annotations.xml", f"<annotations>{CVAT_META}{body}</annotations>")
    dataset, _, poses = load_project(tmp_path)
    assert dataset.skeleton.joints == ("tail", "nose") and len(dataset.skeleton.limbs) == 1
    np.testing.assert_equal(poses, [[NAN, [5, 6]]])


def test_cvat_point_sequences_require_equal_lengths(write_file):
    image = '<image name="{}.png" width="200" height="100"><points label="p" points="{}"/></image>'
    write_file("a.png")
    first = image.format("a", "1,2;3.5,4;5,6")
    _, _, poses = load_project(write_file("annotations.xml", f"<annotations>{first}</annotations>"))
    assert poses.tolist() == [[[1, 2], [3.5, 4], [5, 6]]]
    mixed_counts = f"<annotations>{first}{image.format('b', '1,2;3,4')}</annotations>"
    with pytest.raises(DataError, match=r"b.png.*2 points here and 3"):
        deeppose.load_dataset(write_file("annotations.xml", mixed_counts))


@pytest.mark.parametrize(
    ("final_frames", "expected"),
    [
        ([(3, 0, 0), (3, 0, 0)], [1, 2, 3]),
        ([(3, 0, 0), (3, 1, 1), (9, 1, 0), (9, 0, 0)], [1, 2, 3, 9]),
        ([(4, 0, 0), (5, 1, 1)], [1, 2, 3, 4]),
    ],
)
def test_cvat_tracks_end_at_their_last_key_frame(
    write_file, write_video, tmp_path, final_frames, expected
):
    write_file("annotations.xml", format_cvat_track((1, 1, 0), (2, 0, 0), (3, 1, 0), *final_frames))
    assert get_omissions(deeppose.load_dataset(tmp_path), "export from CVAT")
    write_video([np.full((48, 64, 3), 20 * index) for index in range(8)], "ride.mp4")
    _, instances, poses = load_project(tmp_path)
    assert poses[:, 0, 0].tolist() == expected
    assert abs(np.mean(Image.open(instances.files[2])) - 40) < 4


@pytest.mark.parametrize(
    "bounding_shape",
    [
        '<box label="b" xtl="10" ytl="20" xbr="70" ybr="60"/>',
        '<box label="b" xtl="20" ytl="10" xbr="60" ybr="70" rotation="90"/>',
        '<ellipse label="b" cx="40" cy="40" rx="20" ry="30" rotation="90"/>',
        '<polygon label="b" points="10,20;70,30;40,60"/>',
        '<cuboid label="b" xtl1="10" ytl1="30" xbl1="10" ybl1="60" xtr1="50" ytr1="30" xbr1="50" '
        'ybr1="60" xtl2="30" ytl2="20" xbl2="30" ybl2="50" xtr2="70" ytr2="20" xbr2="70" '
        'ybr2="50"/>',
        '<mask label="b" left="10" top="20" width="60" height="40" rle="0, 2400"/>',
    ],
)
@pytest.mark.parametrize("is_skeleton", [False, True])
def test_cvat_shapes_bound_keypoints(write_file, bounding_shape, is_skeleton):
    points = '<points label="nose" points="20,30"/><points label="tail" points="60,50"/>'
    points = f'<skeleton label="fish">{points}</skeleton>' if is_skeleton else points
    write_file("images/a.png"), write_file("a.png")
    body = f'<image name="a.png"><tag label="day"/>{bounding_shape}{points}</image>'
    _, instances, poses = load_project(
        write_file("annotations.xml", f"<annotations>{body}</annotations>")
    )
    assert poses.tolist() == [[[20, 30], [60, 50]]] and instances.files[0].parent.name == "images"
    np.testing.assert_allclose(instances.boxes[0], pad_boxes(np.array([10, 20, 60, 40])))


@pytest.mark.parametrize(
    ("shapes", "expected_joints"),
    [
        ('<polyline label="spine" points="1,2;3,4;5,6"/>', ("1", "2", "3")),
        (
            '<points label="eye" points="1,2;3,4"/><points label="lip" points="5,6;7,8;9,9"/>',
            ("eye_1", "eye_2", "lip_1", "lip_2", "lip_3"),
        ),
        (
            '<points label="p" points="3,4"><attribute name="joint">tail</attribute></points>'
            '<points label="p" points="1,2"><attribute name="joint">nose</attribute></points>',
            ("nose", "tail"),
        ),
    ],
)
def test_cvat_loads_project_subsets_with_each_keypoint_shape(
    write_file, tmp_path, shapes, expected_joints
):
    images = ""
    for subset in ("Train", "Test"):
        write_file(f"images/{subset}/a.png")
        images += f'<image name="a.png" subset="{subset}">{shapes}</image>'
    write_file("annotations.xml", f"<annotations>{images}</annotations>")
    dataset, _, poses = load_project(tmp_path)
    assert dataset.skeleton.joints == expected_joints and poses[:, 0].tolist() == [[1, 2]] * 2
    assert (dataset.test.files, dataset.unused_label_files) == (
        (tmp_path / "images/Test/a.png",),
        (),
    )


# LabelMe


def make_labelme_file(image, *shapes):
    shape_types = {1: "point", 2: "rectangle", 3: "polygon"}
    return {
        "imagePath": image,
        "shapes": [
            {
                "label": label,
                "points": points,
                "group_id": group,
                "shape_type": shape_types[len(points)],
            }
            for label, points, group in shapes
        ],
    }


def test_labelme_assigns_points_by_group_or_containing_box(write_file, tmp_path):
    boxes = ("set", [[90, 90], [0, 0]], None), ("set", [[100, 0], [200, 90]], None)
    points = ("p10", [[150, 5]], None), ("p2", [[5, 5]], None), ("p10", [[91, 50]], None)
    write_file(
        "train/a.json",
        make_labelme_file("..\\old\\a.png", *boxes, *points, ("x", [[0, 0]] * 3, None)),
    )
    write_file("val/b.json", make_labelme_file("b.png", ("p2", [[1, 1]], 7), ("P2 ", [[2, 2]], 8)))
    write_file("train/a.png"), write_file("val/b.png")
    dataset, _, poses = load_project(tmp_path)
    expected = [[[5, 5], [91, 50]], [NAN, [150, 5]], [[1, 1], NAN], [[2, 2], NAN]]
    np.testing.assert_equal(poses, expected)
    assert (dataset.protocol, dataset.unused_label_files) == ("own-test", ())

    write_file(
        "val/b.json", make_labelme_file("b.png", ("p2", [[1, 1]], None), ("p2", [[2, 2]], None))
    )
    with pytest.raises(DataError, match=r"b.json.*'p2' twice"):
        deeppose.load_dataset(tmp_path)


def test_labelme_reads_nested_files_circles_and_embedded_images(write_file, tmp_path):
    (embedded := write_file("embedded.png")).rename(embedded := tmp_path / "embedded.bin")
    content = make_labelme_file(
        "gone.png", ("eye", [[50, 40]], 1), ("ball", [[50, 50], [50, 70]], 1)
    )
    content["shapes"][1]["shape_type"] = "circle"
    content["imageData"] = base64.b64encode(embedded.read_bytes()).decode()
    write_file("train/day1/a.json", content), write_file("val/b.json", content)
    dataset, instances, _ = load_project(tmp_path)
    assert (len(dataset.train), len(dataset.test)) == (1, 1)
    np.testing.assert_allclose(instances.boxes[0], pad_boxes(np.array([30, 30, 40, 40])))


def test_labelme_directory_scans_do_not_grow_with_file_count(write_file, tmp_path, monkeypatch):
    walk_file_names = Mock(wraps=discovery.walk_file_names)
    monkeypatch.setattr(discovery, "walk_file_names", walk_file_names)
    for index in range(100):
        write_file(f"{index}.json", make_labelme_file(f"{index}.png", ("eye", [[5, 6]], None)))
    deeppose.load_dataset(tmp_path)
    assert walk_file_names.call_count < 20


# Label Studio


def make_result(region_id, label=None, **value):
    key = "keypointlabels" if value.keys() == {"x", "y"} else "labels"
    value |= {key: [label]} if label else {}
    return {"id": region_id, "original_width": 200, "original_height": 100, "value": value}


def load_label_studio_results(write_file, results):
    write_file("a.png")
    task = {"data": {"image": "/data/upload/1/a.png"}, "annotations": [{"result": results}]}
    return load_project(write_file("export.json", [task]))


def test_label_studio_loads_full_and_minimal_exports(write_file):
    size = {"original_width": 200, "original_height": 100}

    def make_region(name, tag, label, x, **extra_keys):
        value = {"x": x, "y": 20, "width": 50, "height": 50, tag: [label]}
        return {"id": name, "type": tag, "value": value, **size, **extra_keys}

    result = [
        make_region("a", "rectanglelabels", "cat", 0),
        make_region("b", "rectanglelabels", "cat", 5),
    ]
    result += [make_region("c", "keypointlabels", "nose", 10, parentID="b")]
    result += [make_region("d", "keypointlabels", "nose", 30)]
    result += [{"type": "relation", "from_id": "a", "to_id": "d"}]
    annotations = [{"result": result}, {"result": [], "was_cancelled": True}]
    write_file("photos/my cat.png")
    task = {"data": {"img": "/data/upload/1/0a1b2c3d-my%20cat.png"}, "annotations": annotations}
    _, instances, poses = load_project(
        write_file("export.json", [task, {"data": {}, "annotations": []}])
    )
    assert poses.tolist() == [[[60, 20]], [[20, 20]]]
    np.testing.assert_allclose(instances.boxes[1], pad_boxes(np.array([10, 20, 100, 50])))

    minimal_task = {"img": "/data/local-files/?d=photos/my%20cat.png", "annotation_id": 1}
    minimal_task["kp-1"] = [{"x": 10, "y": 20, "keypointlabels": ["nose"], **size}]
    assert load_project(write_file("export.json", [minimal_task]))[2].tolist() == [[[20, 20]]]


def test_label_studio_points_with_one_label_are_identified_by_order(write_file):
    results = [make_result("a", "bird", x=20, y=30), make_result("b", "bird", x=30, y=40)]
    results += [make_result("c", "bird", x=10, y=10, width=80, height=80)]
    results += [make_result("d", "bird", x=40, y=30), make_result("e", "bird", x=25, y=50)]
    results += [make_result("f", "bird", points=[[10, 10], [50, 10], [50, 60]])]
    _, instances, poses = load_label_studio_results(write_file, results)
    assert poses.tolist() == [[[40, 30], [60, 40]], [[80, 30], [50, 50]]]
    np.testing.assert_allclose(instances.boxes[1], pad_boxes(np.array([20, 10, 80, 50])))


def test_label_studio_merges_results_and_reports_background_points(write_file):
    results = [make_result("feeder", "feeder", x=50, y=95)]
    for x in (5, 55):
        results += [make_result(f"box{x}", "chick", x=x, y=10, width=35, height=50)]
        point = {"x": x + 5, "y": 20, "width": 1}
        results += [make_result(f"p{x}", **point), make_result(f"p{x}", "beak", **point)]
    dataset, _, poses = load_label_studio_results(write_file, results)
    assert dataset.skeleton.joints == ("beak",) and poses.tolist() == [[[20, 20]], [[120, 20]]]
    assert "feeder" in get_omissions(dataset, "no subject")[0]


@pytest.mark.parametrize(
    ("rotation", "expected_box"), [(0, [60, 40, 80, 20]), (90, [90, 10, 20, 80])]
)
def test_label_studio_ellipse_bounds_its_points(write_file, rotation, expected_box):
    results = [make_result("a", "beak", x=50, y=45), make_result("b", "tail", x=52, y=55)]
    results += [make_result("c", "bird", x=50, y=50, radiusX=20, radiusY=10, rotation=rotation)]
    _, instances, poses = load_label_studio_results(write_file, results)
    assert poses.tolist() == [[[100, 45], [104, 55]]]
    np.testing.assert_allclose(instances.boxes[0], pad_boxes(np.array(expected_box)))


@pytest.mark.parametrize("is_minimal", [False, True])
def test_label_studio_reports_brush_masks_as_omissions(write_file, caplog, is_minimal):
    point = make_result("a", "beak", x=50, y=45)
    mask = make_result("b", format="rle", rle=[0, 1, 2], brushlabels=["bird"]) | {"parentID": "a"}
    task = {"data": {"image": "a.png"}, "annotations": [{"result": [point, mask]}]}
    if is_minimal:
        size = {"original_width": 200, "original_height": 100}
        regions = [result["value"] | size for result in (point, mask)]
        task = {"image": "a.png", "annotation_id": 1, "label": regions}
    write_file("a.png")
    dataset, instances, poses = load_project(path := write_file("export.json", [task]))
    assert poses.tolist() == [[[100, 45]]] and np.isnan(instances.boxes).all()
    assert get_omissions(dataset, "brush masks") == [f"{path}: task 1: bird"]
    assert "brush masks" in caplog.text
