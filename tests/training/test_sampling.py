from dataclasses import replace

import jax
import numpy as np
import pytest

from deeppose import People, load_dataset, load_recipe
from deeppose.crops import crop_images
from deeppose.data.dataset import WHOLE_IMAGE
from deeppose.data.splits import Split, split_datasets
from deeppose.geometry import cell_centres, compute_torso_diameter, denormalise_points
from deeppose.skeleton import LSP
from deeppose.training.displacements import DisplacementModel
from deeppose.training.pose_sampling import PoseSampler

SETTINGS = {"rotation": 60, "scale": 0.2, "shift": 0.05, "size": 64, "batch": 16, "crops": 14}
SMALL_ERRORS = DisplacementModel(np.zeros((14, 2)), np.tile(0.05**2 * np.eye(2), (14, 1, 1)))


def make_config(**overrides):
    return load_recipe("demo", SETTINGS | overrides).stages[0]


@pytest.mark.parametrize(
    ("previous", "overrides"),
    [(None, {}), (SMALL_ERRORS, {}), (SMALL_ERRORS, {"context": "pose", "head": "cells"})],
)
def test_target_matches_its_pixels_and_flip_swaps_sides(rng, save_image, previous, overrides):
    left_wrist, right_wrist = LSP.get_joint_indices(("left_wrist", "right_wrist"))
    poses, pixels = rng.uniform(60, 140, (1, 14, 2)), np.zeros((200, 200, 3))
    poses[0, left_wrist], pixels[87:93, 117:123, 0] = (120, 90), 255
    instances = People((save_image(pixels),), WHOLE_IMAGE[None], poses, np.ones((1, 14), bool))
    split, config = Split(LSP, instances, instances, np.ones(1)), make_config(sigma=1, **overrides)
    images, batch = PoseSampler(split, config, (0, 1), previous).load_batch(0)

    mirrored = np.linalg.det(batch.crop_transforms[:, 0, :, :2]) < 0
    assert 0 < mirrored.sum() < 16
    red_joints = np.where(mirrored, right_wrist, left_wrist)
    rows, columns = np.nonzero(batch.targets.joint_indices == red_joints[:, None])
    crops = jax.jit(crop_images, static_argnums=2)(images, batch.crop_transforms, (64, 64))
    crops = np.asarray(crops)[rows, columns if previous else 0]
    redness = crops[..., :1] - crops[..., 1:2]
    centroids = (redness * cell_centres(64, 64)).sum(axis=(1, 2)) / redness.sum(axis=(1, 2))
    np.testing.assert_allclose(centroids, batch.targets.positions[rows, columns], atol=0.2 / 64)


def test_each_epoch_samples_every_instance_once(synthetic_directory):
    split = split_datasets([load_dataset(synthetic_directory)], 3, seed=0)
    sampler, row_count = PoseSampler(split, make_config(batch=8), (0, 1)), len(split.train)
    rows = np.concatenate([sampler.get_rows(index) for index in range(row_count)])
    first_epoch, second_epoch, *_ = rows.reshape(-1, row_count)
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(row_count))
    assert list(first_epoch) != list(second_epoch)
    two_step_sampler = PoseSampler(split, make_config(batch=8, steps=2), (0, 1))
    sampled_rows = np.flatnonzero(two_step_sampler.count_samples_per_row())
    assert list(sampled_rows) == sorted(first_epoch[:16])


def test_rows_of_an_image_are_shuffled_into_one_window_for_each_repeat():
    row_count, paths = 9000, [f"{index // 3}.jpg" for index in range(9000)]
    poses, mask = np.ones((row_count, 14, 2)), np.ones((row_count, 14))
    instances = People(paths, np.ones((row_count, 4)), poses, mask)
    sampler = PoseSampler(Split(LSP, instances, instances, mask[:, 0]), make_config(), (0, 1))
    rows = sampler.get_rows(0, 600)[:row_count]
    assert sorted(rows) == list(range(row_count))
    positions = np.sort(np.argsort(rows).reshape(-1, 3))
    largest_gaps = np.diff(positions, append=positions[:, :1] + row_count).max(axis=1)
    spans = row_count - largest_gaps  # an image's window may wrap around the end of the epoch
    assert np.median(spans) > 300 and spans.max() < 1.2 * sampler.shuffle_window_length

    sampler = PoseSampler(replace(sampler.split, repeats=2 * mask[:, 0]), make_config(), (0, 1))
    positions = np.argsort(sampler.get_rows(0, 2 * row_count // 16), kind="stable").reshape(-1, 2)
    assert np.diff(positions).min() > 4 * sampler.shuffle_window_length


def test_crops_prefer_labelled_joints_and_use_a_fixed_set_of_displacements(synthetic_directory):
    split = split_datasets([load_dataset(synthetic_directory)], 3, 0, max_training_instances=1)
    split = replace(split, train=replace(split.train, mask=np.arange(14)[None] == 5))
    config = make_config(crops=1, draws=3, flip=False, shift=0, batch=40)
    batch = PoseSampler(split, config, (0, 2), SMALL_ERRORS).sample_batch(0)
    assert batch.targets.mask.all() and (batch.targets.joint_indices == 5).all()
    assert len(np.unique(batch.crop_transforms[:, 0, :, 2], axis=0)) == 3
    np.testing.assert_allclose(
        denormalise_points(batch.targets.positions, batch.crop_transforms)[:, 0],
        np.tile(split.train.poses[0, 5], (40, 1)),
        atol=1e-3,
    )


def test_fit_recovers_the_displacement_model_that_generated_the_errors(rng):
    count = 4000
    poses, boxes = rng.uniform(0, 100, (count, 14, 2)), np.tile([0.0, 0, 100, 100], (count, 1))
    truth = People(("x.jpg",) * count, boxes, poses, rng.random((count, 14)) < 0.8)
    expected = DisplacementModel(
        rng.normal(0, 0.1, (14, 2)), np.tile([[0.04, 0.01], [0.01, 0.02]], (14, 1, 1))
    )
    diameters = compute_torso_diameter(truth.poses, boxes, LSP, truth.mask)
    estimates = expected.simulate_estimates(truth, diameters, rng.standard_normal((count, 14, 2)))
    actual = DisplacementModel.fit(estimates, truth, boxes, LSP)
    np.testing.assert_allclose(actual.mean, expected.mean, atol=0.015)
    np.testing.assert_allclose(actual.covariance, expected.covariance, atol=0.004)
    assert np.isfinite(compute_torso_diameter(estimates, boxes, LSP)).all()
