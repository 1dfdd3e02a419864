import json
import re
import shutil

from PIL import Image, ImageOps


def test_inspect_lists_problems_and_draws_readable_instances(
    run_cli, synthetic_directory, tmp_path
):
    valid_pose = [[10, 10], [40, 60], None]
    tiny_pose, out_of_bounds_pose = [[0.1, 0.1], [0.5, 0.9], None], [[10, 10], [900, 60], None]
    poses = [valid_pose, valid_pose, valid_pose, tiny_pose, out_of_bounds_pose]
    for split, names in {"train": "abcde", "val": "f"}.items():
        records = [{"id": name, "kps": pose} for name, pose in zip(names, poses, strict=False)]
        (tmp_path / f"{split}.json").write_text(json.dumps(records))
    for name, image_id in zip("abdef", (1, 2, 3, 4, 1), strict=True):
        shutil.copy(synthetic_directory / f"images/im000{image_id}.jpg", tmp_path / f"{name}.jpg")

    output = json.loads(run_cli("inspect", tmp_path, "--json", "--out", tmp_path / "grid.png"))
    assert output["summary"]["training"] == "5 poses in 5 images"
    locations = {
        category.split(";")[0]: location for category, (location,) in output["faults"].items()
    }
    assert locations.pop("joints that are never labelled") == "3"
    assert "c.png" in locations.pop("images that cannot be read")
    assert {category: location[-5:] for category, location in locations.items()} == {
        "poses under 2 pixels across": "d.jpg",
        "poses with a joint outside the image": "e.jpg",
        "test images that are also training images": "a.jpg",
    }
    assert Image.open(tmp_path / "grid.png").size == (6 * 220, 28 + 5 * 220)


def test_inspect_lists_near_duplicate_of_training_image(run_cli, synthetic_directory, tmp_path):
    original = Image.open(synthetic_directory / "images/im0001.jpg")
    images = {"train": original, "val": ImageOps.mirror(original).resize((90, 90))}
    for split, image in images.items():
        image.save(tmp_path / f"{split}.png")
        record = {"id": split, "kps": [[5, 5], [image.width - 5, image.height - 5]]}
        (tmp_path / f"{split}.json").write_text(json.dumps([record]))
    output = json.loads(run_cli("inspect", tmp_path, "--json", "--out", tmp_path / "grid.png"))
    (location,) = output["faults"]["test images that nearly copy training images"]
    assert re.fullmatch(r".*val.png ~ .*train.png \(similarity .*, mirrored\)", location)
