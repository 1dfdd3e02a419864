import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

import deeppose
from deeppose.data.splits import split_datasets
from deeppose.prediction import images
from deeppose.prediction.pipeline import Pipeline
from deeppose.utils.outputs import MANIFEST_DIRECTORY


@pytest.fixture
def image_directory(synthetic_directory, tmp_path):
    """A directory with a/2.jpg, a/4.jpg, a/6.jpg, b/1.jpg, b/3.jpg and b/5.jpg."""
    for image_id in range(1, 7):
        directory = tmp_path / "images" / "ab"[image_id % 2]
        directory.mkdir(parents=True, exist_ok=True)
        source = synthetic_directory / f"images/im000{image_id}.jpg"
        shutil.copy(source, directory / f"{image_id}.jpg")
    return tmp_path / "images"


def test_file_format_and_orientation_do_not_change_pose(model, synthetic_directory, tmp_path):
    image = Image.open(synthetic_directory / "images/im0001.jpg")
    grey_image, exif = image.convert("L"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(tmp_path / "plain.png")
    image.convert("RGBA").save(tmp_path / "写真 ñ.PNG")
    image.save(tmp_path / "lossless.webp", lossless=True)
    image.convert("CMYK").save(tmp_path / "cmyk.tif")
    for name in ("rotated.png", "rotated.tiff"):
        image.rotate(90, expand=True).save(tmp_path / name, exif=exif)
    grey_image.save(tmp_path / "grey8.png")
    Image.fromarray(np.asarray(grey_image).astype(np.uint16) * 257).save(tmp_path / "grey16.png")

    records = {
        record.pop("file_name").split("/")[-1]: record
        for record in deeppose.predict(tmp_path, model)
    }
    assert records.pop("grey8.png") == records.pop("grey16.png")
    assert list(records.values()) == [records["plain.png"]] * 6


def test_unreadable_files_are_skipped_and_listed(run_cli, run_directory, image_directory, tmp_path):
    truncated_path = image_directory / "a/broken.jpg"
    truncated_path.write_bytes((image_directory / "a/2.jpg").read_bytes()[:900])
    out, overlay_directory = tmp_path / "poses.json", image_directory / "overlays"
    argv = "predict", image_directory, "--model", run_directory, "--box", "image", "--out", out
    for _ in range(2):  # the second run must not read the overlays as inputs
        run_cli(*argv, "--draw", overlay_directory)
        assert len(json.loads(out.read_text())) == 6
    assert "broken.jpg" in (tmp_path / "poses.skipped.txt").read_text()
    overlay = Image.open(overlay_directory / "b/1.jpg.pose.jpg")
    assert overlay.size == Image.open(image_directory / "b/1.jpg").size

    truncated_path.unlink()
    run_cli(*argv)
    assert not (tmp_path / "poses.skipped.txt").exists()


def test_box_outside_image_is_skipped_and_listed(model, image_directory, tmp_path):
    boxes = [
        {"image_id": image_id, "bbox": [x, 10, 25, 50]}
        for image_id, x in [(1, 9), (1, 900), (2, 900), (3, 9)]
    ]
    (box_path := tmp_path / "boxes.json").write_text(json.dumps(boxes))
    records = deeppose.predict(image_directory, model, box_path, out=tmp_path / "poses.json")
    assert [record["file_name"][-5:] for record in records] == ["1.jpg", "3.jpg"]
    lines = (tmp_path / "poses.skipped.txt").read_text().splitlines()
    assert len(lines) == 2 and "2.jpg" in lines[0] and "1.jpg" in lines[1] and "outside" in lines[1]


def test_overlays_of_linked_directory_use_link_name(model, image_directory, tmp_path):
    (image_directory / "a/link").symlink_to((image_directory / "b").rename(tmp_path / "b"))
    assert len(deeppose.predict(image_directory, model, "image", draw=tmp_path / "overlays")) == 6
    assert (tmp_path / "overlays/a/link/1.jpg.pose.jpg").is_file()


def test_output_edited_during_job_is_not_replaced(model, image_directory, tmp_path, monkeypatch):
    out, predict_records = tmp_path / "poses.json", Pipeline.predict_records

    def edit_output_and_predict(pipeline, windows):
        out.write_text("edited")
        return predict_records(pipeline, windows)

    monkeypatch.setattr(Pipeline, "predict_records", edit_output_and_predict)
    with pytest.raises(deeppose.OutputError, match="force"):
        deeppose.predict(image_directory, model, "image", out=out)
    assert out.read_text() == "edited"
    deeppose.predict(image_directory, model, "image", out=out, force=True)
    assert len(json.loads(out.read_text())) == 6


def test_interrupted_job_resumes_and_repeats_changed_files(
    model, image_directory, tmp_path, monkeypatch
):
    out, predict_records, chunks = tmp_path / "poses.json", Pipeline.predict_records, []

    def interrupt_third_chunk(pipeline, windows):
        chunks.append([window.source.name for window in windows])
        if len(chunks) == 3:
            raise KeyboardInterrupt
        return predict_records(pipeline, windows)

    monkeypatch.setattr(images, "CHUNK_SIZE", 2)
    monkeypatch.setattr(Pipeline, "predict_records", interrupt_third_chunk)
    with pytest.raises(KeyboardInterrupt):
        deeppose.predict(image_directory, model, "image", out=out)
    shutil.copy(image_directory / "b/5.jpg", image_directory / "a/2.jpg")
    deeppose.predict(image_directory, model, "image", out=out)
    assert chunks[3:] == [["2.jpg", "3.jpg", "5.jpg"]]
    actual = [record["keypoints"] for record in json.loads(out.read_text())]
    expected = [record["keypoints"] for record in deeppose.predict(image_directory, model, "image")]
    np.testing.assert_allclose(actual, expected, atol=0.1)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {MANIFEST_DIRECTORY, "poses.json", "images"}


@pytest.mark.parametrize(
    ("file_count", "expected_sizes"),
    [(0, []), (5, [5]), (160, [160]), (161, [128, 33]), (272, [128, 144])],
)
def test_short_remainder_joins_last_chunk(file_count, expected_sizes):
    chunks = images.split_into_chunks(range(file_count), 128)
    assert [len(chunk) for chunk in chunks] == expected_sizes
    assert [file for chunk in chunks for file in chunk] == list(range(file_count))


def test_box_file_gives_record_for_each_person_box(model, image_directory, tmp_path):
    def make_box(image_id, score=0.9, category_id=1):
        box = {"bbox": [20, 10, 25, 50], "score": score, "category_id": category_id}
        return {"image_id": image_id, **box}

    boxes = [*map(make_box, (1, 1, 4, 99)), make_box(2, score=0.1), make_box(3, category_id=18)]
    (box_path := tmp_path / "boxes.json").write_text(json.dumps(boxes))
    records = deeppose.predict(image_directory, model, box_path)
    assert [record["file_name"][-5:] for record in records] == ["4.jpg", "1.jpg", "1.jpg"]
    assert records[0]["bbox"] == [14, 4, 37, 62]
    with pytest.raises(deeppose.OutputError, match="input"):
        deeppose.predict(image_directory, model, box_path, out=box_path)


def test_output_loads_as_training_data_with_no_test_split(
    model, image_directory, synthetic_directory, tmp_path
):
    min_confidence, out = float(np.median(model.validation_pdj[-1])) + 0.002, tmp_path / "p.json"
    options = {"min_confidence": min_confidence, "out": out}
    for format in ("records", "coco"):
        records = deeppose.predict(image_directory, model, "image", format=format, **options)
        keypoints = np.array([record["keypoints"] for record in records]).reshape(6, 14, 3)
        dataset = deeppose.load_dataset(out)
        assert (dataset.protocol, len(dataset.test)) == ("model-labelled", 0)
        assert dataset.skeleton == model.skeleton
        assert 0 < dataset.train.mask.mean() < 1
        expected_poses = keypoints[..., :2] * (keypoints[..., 2:] > 0)
        np.testing.assert_array_equal(dataset.train.poses, expected_poses)
        expected_boxes = [record["bbox"] for record in records]
        np.testing.assert_allclose(dataset.train.boxes, expected_boxes, atol=0.01)
    split = split_datasets([deeppose.load_dataset(synthetic_directory), dataset], 200, seed=0)
    assert set(dataset.train.files) <= set(split.train.files)

    deeppose.predict(image_directory, model, "image", format="map", **options)
    pose = json.loads(out.read_text())[records[0]["file_name"]]
    assert pose == [[x, y] if confidence else None for x, y, confidence in keypoints[0].tolist()]
