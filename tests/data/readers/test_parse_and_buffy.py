import json

import numpy as np
import pytest
import scipy.io

from deeppose import load_dataset, score
from deeppose.skeleton import BUFFY, LSP


@pytest.fixture
def buffy_directory(tmp_path):
    """Two frames an episode, listed out of order. Only frame 9 of episode 2 has detections."""
    for directory in ("data", "labels"):
        (tmp_path / directory).mkdir()
    joints = np.arange(40.0).reshape(2, 10, 2).transpose(1, 2, 0)
    for episode in range(2, 7):
        sticks = "".join(f"{frame}\n" + " 1 2 3 4\n" * 6 for frame in (9, 7))
        (tmp_path / f"data/buffy_s5e{episode}_sticks.txt").write_text(sticks)
        scipy.io.savemat(tmp_path / f"labels/buffy_s5e{episode}_labels.mat", {"labels": joints})
    windows = [([0, 0, 20, 18], 0.1), ([300, 100, 400, 190], 0.9)]
    detections = np.array(windows, [("det", object), ("detscore", object)])
    fields = [(name, object) for name in ("stickmen", "episode", "frame")]
    frames = np.array([(detections, 2, 9), (np.zeros((1, 0)), 2, 7)], fields)
    scipy.io.savemat(tmp_path / "techrep2010_buffy_results.mat", {"techrep2010_buffy": frames})
    return tmp_path


def test_parse_tests_on_its_last_205_images(real_data_directory):
    parse = load_dataset(real_data_directory / "parse")
    assert (len(parse.train), len(parse.test), parse.test.files[0].name) == (100, 205, "im0101.jpg")
    assert (parse.skeleton, parse.protocol) == (LSP, "observer-centric")
    assert parse.test.files[-1].exists() and np.isnan(parse.test.boxes).all()


def test_buffy_splits_by_episode_and_uses_top_scoring_detection(buffy_directory):
    dataset = load_dataset(buffy_directory)
    assert (dataset.skeleton, dataset.protocol) == (BUFFY, "observer-centric")
    assert [file.parent.name[9] for file in dataset.train.files] == list("3344")
    assert [file.parent.name[9] for file in dataset.test.files] == list("225566")
    assert [file.name for file in dataset.test.files[:2]] == ["000009.jpg", "000007.jpg"]
    assert dataset.test.poses[1, BUFFY.joints.index("right_shoulder")].tolist() == [24, 25]
    assert dataset.test.boxes[0] == pytest.approx([265, 107, 170, 170])
    assert np.isnan(dataset.test.boxes[1:]).all()


def test_buffy_records_are_matched_by_pose_not_by_box(buffy_directory):
    test = load_dataset(buffy_directory).test
    pose, name = test.poses[0], "buffy_s5e2_original/000009.jpg"
    records = [
        {"file_name": name, "bbox": test.boxes[0].tolist(), "keypoints": (pose + 300).tolist()},
        {"file_name": name, "bbox": [0, 0, 20, 20], "keypoints": pose.tolist()},
    ]
    (path := buffy_directory / "predictions.json").write_text(json.dumps(records))
    assert score(path, buffy_directory)["pixels"]["mean"] == 0


CORRUPTIONS = {
    "s5e5_labels.mat is missing": lambda directory: (
        directory / "labels/buffy_s5e5_labels.mat"
    ).unlink(),
    "does not list the 2 frames": lambda directory: (
        directory / "data/buffy_s5e3_sticks.txt"
    ).write_text("9 1"),
    "must be 10x2xN": lambda directory: scipy.io.savemat(
        directory / "labels/buffy_s5e4_labels.mat", {"labels": 1}
    ),
    "an entry of 'techrep2010_buffy'": lambda directory: scipy.io.savemat(
        directory / "techrep2010_buffy_results.mat", {"techrep2010_buffy": [1, 2]}
    ),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_cli_prints_one_line_on_corrupt_buffy_file(buffy_directory, run_failing_cli, message):
    CORRUPTIONS[message](buffy_directory)
    assert message in run_failing_cli("score", "poses.npy", "--data", buffy_directory)
