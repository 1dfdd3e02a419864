import json

import numpy as np
import pytest
from PIL import Image

import deeppose
from deeppose.geometry import compute_iou, convert_xywh_to_corners
from deeppose.runtime.devices import Devices
from deeppose.training.detection.datasets import make_detector_dataset
from deeppose.training.detection.sampling import DetectorSampler
from deeppose.training.run import read_log

SMALL_NETWORK = {"backbone": "resnet-mini", "pretrained": False, "frozen": 0, "rank": 0, "taps": 1}
SMALL_NETWORK |= {
    "size": 64,
    "head_layers": 0,
    "optimiser": "adam",
    "backbone_rate": 1,
    "colour": 0,
}


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    """Synthetic scenes with zero, one or two red blocks. A second block has no keypoints."""
    directory, rng = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    for name, image_ids in {"train": range(90), "test": range(90, 96)}.items():
        annotations = []
        for image_id in image_ids:
            image = Image.new("RGB", (200, 160), (0, 60 + image_id, 0))
            for block_index in range(image_id % 3):
                x, y, w, h = rng.integers([5, 5, 40, 50], [35, 70, 60, 80]).tolist()
                x += 100 * (block_index ^ image_id % 2)
                image.paste("red", (x, y, x + w, y + h))
                points = [0] * 6 if block_index else [x, y, 2, x + w, y + h, 2]
                annotations.append(
                    {"image_id": image_id, "bbox": [x, y, w, h], "keypoints": points}
                )
            image.save(directory / f"{image_id}.png")
        images = [{"id": image_id, "file_name": f"{image_id}.png"} for image_id in image_ids]
        categories = [{"id": 1, "name": "block", "keypoints": ["first", "last"]}]
        content = {"categories": categories, "images": images, "annotations": annotations}
        (directory / f"{name}.json").write_text(json.dumps(content))
    return directory


def test_sampler_uses_every_box_and_downweights_negative_images(scene_directory):
    annotations = make_detector_dataset(deeppose.load_dataset(scene_directory)).train
    assert (len(annotations), len(annotations.indices_by_file)) == (120, 90)
    config = deeppose.load_recipe("detector").stages[0]
    sampler = DetectorSampler(annotations, np.ones(120), config, (0, 1), Devices(1))
    for path, rows in annotations.indices_by_file.items():
        assert sampler.repeats[rows].sum() == pytest.approx(1 if int(path.stem) % 3 else 0.3)


def test_detector_learns_custom_instances(scene_directory, tmp_path):
    overrides = SMALL_NETWORK | {"start_from": "", "steps": 150, "batch": 4}
    detector = deeppose.train_localiser("detector", scene_directory, tmp_path, overrides)
    assert read_log(tmp_path)[-1]["validation"]["AP50"] > 0.9

    truth = deeppose.load_dataset(scene_directory).test_annotations
    outputs = detector.locate_all(list(truth.images.values()))
    for image_id, output in zip(truth.images, outputs, strict=True):
        expected = convert_xywh_to_corners(truth.boxes[truth.image_ids == image_id])
        actual = output.corners[output.presence > 0.35]
        assert len(actual) == len(expected)
        assert (compute_iou(expected[:, None], actual) > 0.6).sum() == len(expected)
    main_instance = detector.locate([scene_directory / "91.png"])
    np.testing.assert_allclose(main_instance.presence, outputs[1].presence[0], 1e-4)


@pytest.mark.slow
def test_pruned_detector_learns_its_teachers_features(scene_directory, tmp_path):
    overrides = {"size": [56, 42], "depth": 3, "steps": 12, "batch": 2, "check_every": 4}
    overrides |= {"imitation": 100, "validation": 4}
    student = deeppose.train_localiser("detector-fast", scene_directory, tmp_path, overrides)
    losses = [entry["loss"] for entry in read_log(tmp_path) if "loss" in entry]
    assert losses[0] > 30 and losses[-1] < losses[0]  # the detection loss alone is below 10
    assert not student.about.recipe.stages[0].backbone.pretrained
    with pytest.raises(deeppose.ConfigError, match="features per token"):
        deeppose.train_localiser(
            "detector-fast", scene_directory, tmp_path / "narrow", overrides | {"taps": 1}
        )
