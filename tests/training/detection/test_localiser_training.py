import numpy as np
import pytest
from PIL import Image

import deeppose
from deeppose import Dataset, People, Skeleton
from deeppose.geometry import compute_iou, denormalise_points
from deeppose.runtime.devices import Devices
from deeppose.training.detection.datasets import make_localiser_dataset
from deeppose.training.detection.sampling import LocaliserSampler
from deeppose.training.run import read_log

SMALL_NETWORK = {"backbone": "resnet-mini", "pretrained": False, "frozen": 0, "rank": 0, "taps": 1}
SMALL_NETWORK |= {"size": 40, "head_layers": 0, "optimiser": "adam", "backbone_rate": 1}


@pytest.fixture(scope="module")
def block_datasets(tmp_path_factory):
    """Two data sets of synthetic images, whose instance is a red or a blue block."""
    directory, rng, datasets = tmp_path_factory.mktemp("blocks"), np.random.default_rng(0), []
    for colour in ("red", "blue"):
        top_left = rng.integers(5, 120, (60, 2))
        corners = np.stack([top_left, top_left + rng.integers(40, 70, (60, 2))], axis=1)
        paths = [directory / f"{colour}{index}.png" for index in range(60)]
        for path, box in zip(paths, corners, strict=True):
            image = Image.new("RGB", (200, 200), "darkgreen")
            image.paste(colour, box.ravel().tolist())
            image.save(path)
        train = People(paths, np.full((60, 4), np.nan), corners, np.ones((60, 2)))
        skeleton = Skeleton.from_joint_count(2)
        datasets.append(Dataset(colour, "raw", skeleton, train, train.take(range(0))))
    return datasets


def test_crops_contain_whole_instance_or_only_background(block_datasets):
    annotations = make_localiser_dataset(block_datasets[0]).train
    config = deeppose.load_recipe("localiser").stages[0]
    sampler = LocaliserSampler(annotations, np.ones(len(annotations)), config, (0, 1), Devices(1))
    batch, truth = sampler.sample_batch(0), annotations.corners[sampler.get_rows(0)]
    unit_corners = np.array([[-0.5, -0.5], [0.5, 0.5]])
    crops = np.sort(denormalise_points(unit_corners, batch.crop_transforms), axis=1)
    is_present = batch.targets.is_present
    assert 0 < is_present.mean() < 1
    assert (compute_iou(crops, truth)[~is_present] == 0).all()
    assert ((crops[:, 0] <= truth[:, 0]) & (crops[:, 1] >= truth[:, 1]))[is_present].all()


@pytest.mark.slow
def test_localiser_learns_box_presence_and_class(block_datasets, run_directory, tmp_path):
    overrides = SMALL_NETWORK | {"steps": 150, "classes": True, "colour": 0}
    localiser = deeppose.train_localiser("localiser", block_datasets, tmp_path / "run", overrides)
    metrics = read_log(tmp_path / "run")[-1]["validation"]
    assert metrics["IoU"] > 0.6
    assert min(metrics["found"], metrics["refused"], metrics["class"]) > 0.9

    Image.new("RGB", (200, 200), "darkgreen").save(tmp_path / "background.png")
    images = [tmp_path / "background.png", block_datasets[1].train.files[0]]
    (record,) = deeppose.predict(images, run_directory, localiser=localiser)
    assert record["file_name"].endswith("blue0.png") and record["classes"]["blue"] > 0.5
