"""Unusable inputs are reported, and do not end a batch command."""

import pytest
from PIL import Image

import deeppose
from deeppose.prediction.skipped import write_skipped_list
from deeppose.utils.outputs import OutputManifest


def test_outputs_with_same_stem_have_separate_skipped_lists(tmp_path):
    def write_lists(errors_by_name):
        for name, errors in errors_by_name.items():
            (tmp_path / name).touch()
            write_skipped_list(tmp_path / name, errors, OutputManifest("predict", tmp_path))
        return {path.name: path.read_text() for path in tmp_path.glob("*.txt")}

    assert write_lists({"p.json": ["a"], "p.csv": []}) == {"p.skipped.txt": "a\n"}
    assert write_lists({"p.csv": ["b"]}) == {"p.skipped.txt": "a\n", "p.csv.skipped.txt": "b\n"}
    assert write_lists({"p.json": [], "p.csv": ["c"]}) == {"p.csv.skipped.txt": "c\n"}
    assert write_lists({"p.csv": []}) == {}


@pytest.mark.parametrize("fps", [None, 10])
def test_skipped_list_is_complete_after_resuming(model, tmp_path, fps):
    def raise_interrupt(record):
        raise KeyboardInterrupt

    (directory := tmp_path / "frames").mkdir()
    for index in range(4):
        Image.new("RGB", (32, 32)).save(directory / f"{index}.jpg")
    (directory / "1.jpg").write_bytes(b"")
    options = {"fps": fps, "out": tmp_path / "poses.csv"}
    with pytest.raises(KeyboardInterrupt):
        deeppose.predict(directory, model, "image", each=raise_interrupt, **options)
    assert len(deeppose.predict(directory, model, "image", **options)) == 3
    (line,) = (tmp_path / "poses.skipped.txt").read_text().splitlines()
    assert "1.jpg" in line


def test_unreadable_path_among_arrays_is_skipped_and_listed(model, frames, tmp_path, caplog):
    (corrupt_path := tmp_path / "corrupt.png").write_text("damaged")
    images = [frames[0], corrupt_path, tmp_path / "missing.png", frames[1]]
    options = {"out": tmp_path / "poses.json", "draw": tmp_path / "overlays"}
    records = deeppose.predict(images, model, "image", **options)
    assert [record["file_name"] for record in records] == ["image-0", "image-3"]
    overlay_names = {path.name for path in tmp_path.glob("overlays/*.jpg")}
    assert overlay_names == {"image-0.pose.jpg", "image-3.pose.jpg"}
    for text in (caplog.text, (tmp_path / "poses.skipped.txt").read_text()):
        assert "corrupt.png" in text and "missing.png" in text


def test_suggest_reports_unreadable_files_and_uses_the_others(model, tmp_path, caplog):
    paths = [tmp_path / name for name in ("good.png", "bad.png", "bad.mp4")]
    for path in paths:
        path.write_text("damaged")
    with pytest.raises(deeppose.MediaError, match="2 more"):
        deeppose.suggest_frames(paths, model, "image")
    Image.new("RGB", (32, 32)).save(paths[0])
    (suggestion,) = deeppose.suggest_frames(paths, model, "image")
    assert suggestion["file_name"] == paths[0].as_posix()
    assert "bad.png" in caplog.text and "bad.mp4" in caplog.text
