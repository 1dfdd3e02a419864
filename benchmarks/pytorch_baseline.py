"""A conventional PyTorch pose regressor, trained for a fixed time.

    python benchmarks/pytorch_baseline.py --data LSP --data LSPET --seconds 600

A pretrained ResNet-18 at 128 px with a pooled linear head, L2 and Adam, in bfloat16 and
channels-last. It uses the split, boxes and augmentation of the `quick` recipe's stage 1, and flip
averaging at test time. Prints JSON: test scores against wall time, excluding the time of scoring.
"""

import time

START_TIME = time.monotonic()  # before the imports, which count as training time

import argparse
import json

import cv2
import numpy as np
import timm
import torch

from deeppose import People, geometry, load_dataset, load_recipe, score
from deeppose.data.images.files import read_image
from deeppose.data.images.pyramids import resolve_initial_box
from deeppose.data.splits import split_datasets
from deeppose.training.augmentation import sample_colour_transforms, sample_crop_transforms
from deeppose.utils.prefetch import prefetch_map

INPUT_SIZE, BATCH_SIZE, LEARNING_RATE, EVALUATION_COUNT = 128, 32, 1e-3, 5
WARM_UP_FRACTION = 0.05
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_OFFSET = 0.5 - INPUT_SIZE / 2
PIXELS_TO_NORMALISED = np.array([[1, 0, _OFFSET], [0, 1, _OFFSET], [0, 0, INPUT_SIZE]]) / INPUT_SIZE


class InMemoryDataset:
    """Images that are decoded once and warped by OpenCV, so that loading is not the bottleneck."""

    def __init__(self, instances: People) -> None:
        self.instances, self.images, boxes = instances, [], []
        images = prefetch_map(read_image, instances.files)
        for image, box in zip(images, instances.boxes, strict=True):
            self.images.append(np.asarray(image))
            boxes.append(resolve_initial_box(image.size, box))
        self.centres, self.sizes = geometry.compute_centre_and_size(np.array(boxes)[:, None])

    def make_crops(
        self, rows: np.ndarray, crop_transforms: np.ndarray, colour_transforms: np.ndarray
    ) -> torch.Tensor:
        """Return standardised crops (batch, 3, height, width), channels-last in memory."""
        size, flags = (INPUT_SIZE, INPUT_SIZE), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        crops = np.empty((len(rows), *size, 3), np.float32)
        for index, row in enumerate(rows):
            warp = crop_transforms[index, 0] @ PIXELS_TO_NORMALISED - [0, 0, 0.5]
            crop = cv2.warpAffine(self.images[row], warp, size, None, flags, 0, (128,) * 3)
            crop = cv2.transform(crop, colour_transforms[index].T * [1, 1, 1, 255])
            standardise = np.c_[np.diag(1 / (255 * STD)), -MEAN / STD]
            cv2.transform(crop.astype(np.float32), standardise, crops[index])
        return torch.from_numpy(crops).permute(0, 3, 1, 2)


def apply_model(model: torch.nn.Module, crops: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        features = model.forward_head(model.forward_features(crops), pre_logits=True)
    return model.fc(features.float()).unflatten(1, (-1, 2))


@torch.no_grad()
def predict_poses(
    model: torch.nn.Module, dataset: InMemoryDataset, flip_indices: list[int]
) -> np.ndarray:
    """Return the mean of the predictions for each image and for its mirror image."""
    model.eval()
    poses, image_count = np.zeros((2, *dataset.instances.poses.shape)), len(dataset.images)
    for index, signs in enumerate(([1, 1], [-1, 1])):
        for rows in np.array_split(np.arange(image_count), image_count // BATCH_SIZE):
            transforms = geometry.make_crop_transform(
                dataset.centres[rows], dataset.sizes[rows] * signs
            )
            crops = dataset.make_crops(rows, transforms, np.tile(np.eye(4, 3), (len(rows), 1, 1)))
            outputs = apply_model(model, crops).numpy()
            poses[index, rows] = geometry.denormalise_points(outputs, transforms)
    model.train()
    return (poses[0] + poses[1][:, flip_indices]) / 2


def train_baseline(dataset_directories: list[str], budget_seconds: float) -> dict[str, object]:
    recipe, datasets = load_recipe("quick"), list(map(load_dataset, dataset_directories))
    split = split_datasets(datasets, recipe.max_validation_images, recipe.seed, recipe.balance)
    train, test = InMemoryDataset(split.train), InMemoryDataset(datasets[0].test)
    augmentation, flip_indices = recipe.stages[0].augmentation, split.skeleton.flip_indices
    joint_count = len(flip_indices)
    torch.manual_seed(0)
    cv2.setNumThreads(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2 * joint_count)
    torch.nn.init.zeros_(model.fc.weight)
    model = model.to(memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    rng = np.random.default_rng(0)
    epoch_rows = np.repeat(np.arange(len(split.train)), split.repeats.astype(int))

    curve: list[dict[str, float]] = []
    queue, step_count, loading_seconds, scoring_seconds = epoch_rows[:0], 0, 0.0, 0.0
    setup_seconds = time.monotonic() - START_TIME
    while len(curve) < EVALUATION_COUNT:
        loading_start_time = time.monotonic()
        queue = queue if len(queue) >= BATCH_SIZE else rng.permutation(epoch_rows)
        rows, queue = queue[:BATCH_SIZE], queue[BATCH_SIZE:]
        is_mirrored = rng.random((BATCH_SIZE, 1)) < 0.5
        transforms = sample_crop_transforms(
            train.centres[rows], train.sizes[rows], is_mirrored, augmentation, rng
        )
        label_indices = rows[:, None], np.where(is_mirrored, flip_indices, np.arange(joint_count))
        targets = geometry.normalise_points(split.train.poses[label_indices], transforms)
        colour_transforms = sample_colour_transforms(BATCH_SIZE, augmentation.colour_jitter, rng)
        crops = train.make_crops(rows, transforms, colour_transforms)
        loading_seconds += time.monotonic() - loading_start_time

        # A linear warm-up and decay, as a function of time instead of steps.
        elapsed_seconds = time.monotonic() - START_TIME - scoring_seconds
        progress = (elapsed_seconds - setup_seconds) / (budget_seconds - setup_seconds)
        factor = min(progress / WARM_UP_FRACTION, (1 - progress) / (1 - WARM_UP_FRACTION))
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * max(0, factor)
        losses = (
            (apply_model(model, crops) - torch.from_numpy(targets).float()).square().sum(dim=-1)
        )
        optimiser.zero_grad()
        losses[torch.from_numpy(split.train.mask[label_indices])].mean().backward()
        optimiser.step()
        step_count += 1

        if elapsed_seconds >= budget_seconds * (len(curve) + 1) / EVALUATION_COUNT:
            scores = score(predict_poses(model, test, flip_indices), datasets[0])
            curve.append({"seconds": round(elapsed_seconds, 1), "pcp": scores["pcp"]["mean4"]})
            scoring_seconds = time.monotonic() - START_TIME - elapsed_seconds
    return {
        "curve": curve,
        "pdj": scores["pdj"]["0.2"]["mean"],
        "images": step_count * BATCH_SIZE,
        "share_loading": loading_seconds / budget_seconds,
        "torch": torch.__version__,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", action="append", required=True, help="a data set; give LSP first")
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()
    print(json.dumps(train_baseline(args.data, args.seconds)))


if __name__ == "__main__":
    main()
