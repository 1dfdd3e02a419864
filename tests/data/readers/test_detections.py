import json

import numpy as np
import pytest

from deeppose import DataError, Skeleton
from deeppose.data.readers.detections import read_detections
from deeppose.prediction.pipeline import Pipeline
from deeppose.skeleton import COCO, LSP

DOG = Skeleton("dog", ("nose", "tail"))


@pytest.fixture
def read_boxes(tmp_path):
    def write_and_read(content, skeleton=LSP, names=("000785.jpg",)):
        (tmp_path / "boxes.json").write_text(json.dumps(content))
        return read_detections(
            tmp_path / "boxes.json", [tmp_path / name for name in names], skeleton
        )

    return write_and_read


def make_boxes(categories):
    """Return a box of each category: a results list, or a complete file if they have names."""
    detections = [
        {"image_id": 785, "category_id": category, "bbox": [9, 9, 50, 50]}
        for category in categories
    ]
    if not isinstance(categories, dict):
        return detections
    return {
        "annotations": detections,
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
    }


@pytest.mark.parametrize(
    ("categories", "skeleton", "expected_ids"),
    [
        ([1, 18], LSP, [1]),
        ([0, 1], LSP, [0]),
        ([None], LSP, [None]),
        (["car", "person"], LSP, ["person"]),
        ({0: "Pedestrian", 1: "car"}, LSP, [0]),
        ({1: "person", 18: "dog"}, DOG, [18]),
        ([18], DOG, [18]),
    ],
)
def test_category_matching_skeleton_is_selected(read_boxes, categories, skeleton, expected_ids):
    detections = read_boxes(make_boxes(categories), skeleton)
    assert list(detections.category_ids.values()) == [expected_ids]
    assert list(detections.image_ids.values()) == [785]
    np.testing.assert_allclose(*detections.boxes.values(), [[3, 3, 62, 62]])


@pytest.mark.parametrize(
    ("categories", "skeleton"),
    [([18], LSP), ({1: "dog"}, LSP), ({1: "car", 2: "bus"}, LSP), ([1, 18], DOG)],
)
def test_file_without_matching_category_raises(read_boxes, categories, skeleton):
    with pytest.raises(DataError, match="none is known to be"):
        read_boxes(make_boxes(categories), skeleton)


def test_normalised_box_coordinates_raise(read_boxes):
    with pytest.raises(DataError, match="from 0 to 1"):
        read_boxes([{"image_id": 785, "bbox": [0.1, 0.1, 0.7, 0.8]}])


def test_annotation_without_box_uses_full_image(read_boxes):
    detections = read_boxes([{"image_id": 785, "bbox": [0, 0, 0, 0], "keypoints": [5, 5, 2]}])
    assert np.isnan(*detections.boxes.values()).all()


def test_images_with_equal_names_are_matched_by_directory(read_boxes):
    names = "val/a.jpg", "train/a.jpg", "train/b.jpg"
    detections = read_boxes(
        [{"file_name": name, "bbox": [0, 0, 9, 9]} for name in names], LSP, names[1:]
    )
    assert [len(image_boxes) for image_boxes in detections.boxes.values()] == [1, 1]
    with pytest.raises(DataError, match="could be"):
        read_boxes(make_boxes([1]), LSP, ["a/785.jpg", "b/785.jpg"])


def test_low_score_boxes_are_reported_or_kept(tmp_path, caplog):
    entries = [{"image_id": 785, "bbox": [9, 9, 50, 50], "score": score} for score in (0.9, 0.01)]
    (path := tmp_path / "boxes.json").write_text(json.dumps(entries))
    file = tmp_path / "785.jpg"
    assert read_detections(path, [file], LSP).scores[file] == [0.9]
    assert "left out 1 box(es)" in caplog.text
    pipeline = Pipeline.from_options(None, path, [file], coco_format=True)
    assert (pipeline.skeleton, pipeline.box_provider.detections.scores[file]) == (COCO, [0.9, 0.01])
    assert Pipeline.from_options(None, path, [file], joints="lsp", coco_format=True).skeleton == LSP
