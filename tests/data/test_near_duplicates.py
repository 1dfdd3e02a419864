from dataclasses import replace

import numpy as np
from PIL import Image, ImageOps

from deeppose import People, load_dataset
from deeppose.data.near_duplicates import SAME_IMAGE_SIMILARITY, find_near_duplicates


def test_only_resized_cropped_and_mirrored_copies_are_detected(tmp_path, rng):
    def save_instances(name, images, poses):
        paths = [tmp_path / f"{name}{index}.jpg" for index in range(len(images))]
        for image, path in zip(images, paths, strict=True):
            image.save(path, quality=60)
        return People(paths, np.zeros((len(paths), 4)), np.array(poses), np.ones((len(paths), 2)))

    images = [
        Image.fromarray(noise).resize((600, 600), Image.Resampling.BICUBIC)
        for noise in rng.integers(256, size=(6, 24, 24, 3), dtype=np.uint8)
    ]
    pose = np.array([[200.0, 150], [360, 450]])
    train = save_instances("train", images[:5], [pose] * 5)
    test_cases = [
        (images[0].resize((150, 120)), pose * (0.25, 0.2)),
        (images[1].crop((150, 100, 420, 500)), pose - (146, 104)),  # labels are 4 pixels off
        (ImageOps.mirror(images[2]), pose * (-1, 1) + (600, 0)),
        (images[5], pose),
    ]
    duplicates = find_near_duplicates(save_instances("test", *zip(*test_cases, strict=True)), train)
    assert {(d.path.stem, d.original_path.stem, d.is_mirrored) for d in duplicates} == {
        ("test0", "train0", False),
        ("test1", "train1", False),
        ("test2", "train2", True),
    }
    assert min(duplicate.similarity for duplicate in duplicates) > SAME_IMAGE_SIMILARITY
    assert find_near_duplicates(train, replace(train, mask=~train.mask)) == []


def test_duplicate_and_consecutive_shot_are_detected_across_lsp_splits(real_data_directory):
    lsp = load_dataset(real_data_directory / "lsp")
    duplicate, next_shot = find_near_duplicates(lsp.test.take([0, 1, 99, 210]), lsp.train)
    assert (duplicate.path.stem, duplicate.original_path.stem) == ("im1211", "im0483")
    assert (next_shot.path.stem, next_shot.original_path.stem) == ("im1100", "im0210")
    assert next_shot.similarity < SAME_IMAGE_SIMILARITY < duplicate.similarity
