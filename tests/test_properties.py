"""Invariants of poses, crop transforms and augmentation, checked on seeded random inputs."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from deeppose import People, geometry, load_recipe
from deeppose.data.dataset import WHOLE_IMAGE
from deeppose.data.splits import Split
from deeppose.evaluation.metrics import compute_instance_metrics
from deeppose.skeleton import FLIC, LSP, MPII, Skeleton
from deeppose.training.batch import crop_training_images
from deeppose.training.pose_sampling import PoseSampler

pytestmark = pytest.mark.parametrize("seed", range(12))


def make_random_instances(seed, instance_count=40):
    """Return an RNG, a skeleton, and partly labelled instances of any size and position."""
    rng = np.random.default_rng(seed)
    skeleton = (LSP, FLIC, MPII, Skeleton.from_joint_count(5))[seed % 4]
    size = 10 ** rng.uniform(0, 3, (instance_count, 1, 1))
    offsets = rng.normal(size=(instance_count, len(skeleton), 2))
    poses = size * (offsets + rng.normal(0, 5, (instance_count, 1, 2)))
    mask = rng.random(poses.shape[:2]) < 0.85
    mask[:, :2] = True
    boxes = geometry.compute_enclosing_box(poses, (0.2,) * 4, mask)
    return rng, skeleton, People(("",) * instance_count, boxes, poses, mask)


def test_normalised_poses_are_invariant_to_affine_maps(seed):
    rng, _, instances = make_random_instances(seed)
    centre, size = geometry.compute_centre_and_size(instances.boxes[:, None])
    transforms = geometry.make_crop_transform(
        centre, size * rng.choice([-1, 1], 2), rng.uniform(-4, 4, (40, 1))
    )
    normalised = geometry.normalise_points(instances.poses, transforms)
    np.testing.assert_allclose(
        geometry.denormalise_points(normalised, transforms), instances.poses, atol=1e-6
    )

    affine_map = rng.normal(size=(2, 3))
    transformed = affine_map[:, :2] @ transforms + affine_map * [0, 0, 1]
    actual = geometry.normalise_points(
        geometry.denormalise_points(instances.poses, affine_map), transformed
    )
    np.testing.assert_allclose(actual, normalised, atol=1e-6)


def test_flip_is_an_involution_and_preserves_torso_diameter(seed):
    rng, skeleton, instances = make_random_instances(seed)
    flip_indices, zoom = np.array(skeleton.flip_indices), 10 ** rng.uniform(-2, 2)
    np.testing.assert_array_equal(flip_indices[flip_indices], np.arange(len(skeleton)))
    mirrored = instances.poses[:, flip_indices] * [-zoom, zoom] + rng.normal(0, 99, 2)
    np.testing.assert_allclose(
        geometry.compute_torso_diameter(
            mirrored, instances.boxes * zoom, skeleton, instances.mask[:, flip_indices]
        ),
        geometry.compute_torso_diameter(instances.poses, instances.boxes, skeleton, instances.mask)
        * zoom,
    )


def test_metrics_are_invariant_to_scale_and_translation(seed):
    rng, skeleton, instances = make_random_instances(seed)
    noise = rng.normal(size=instances.poses.shape)
    predicted = instances.poses + 0.05 * instances.boxes[:, None, 2:] * noise
    zoom, shift = 10 ** rng.uniform(-2, 2, (40, 1, 1)), rng.normal(0, 999, (40, 1, 2))
    transformed = replace(instances, poses=instances.poses * zoom + shift)
    expected = compute_instance_metrics(predicted, instances, skeleton)
    assert 0 < np.nanmean(expected["pdj@0.1"]["mean"]) < 1
    actual = compute_instance_metrics(predicted * zoom + shift, transformed, skeleton)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), expected, actual)


def test_marker_pixel_matches_joint_target_after_augmentation(seed, save_image):
    rng = np.random.default_rng(seed)
    size, joint = rng.integers(150, 260, 2), rng.integers(14)
    pose, pixels = size * rng.uniform(0.4, 0.6, (1, 14, 2)), np.full((*size[::-1], 3), 128)
    x, y = pose[0, joint] = pose[0, joint].astype(int)
    pixels[int(y) - 4 : int(y) + 4, int(x) - 4 : int(x) + 4] = 170
    instances = People((save_image(pixels),), WHOLE_IMAGE[None], pose, np.ones((1, 14), bool))
    limits = {"rotation": 180, "scale": 0.6, "shift": 0.12, "colour": 0.4}
    settings = {name: rng.uniform(0, limit) for name, limit in limits.items()}
    config = load_recipe("demo", settings).stages[0]
    split = Split(LSP, instances, instances, np.ones(1))
    images, batch = PoseSampler(split, config, (seed, 1)).load_batch(0)

    crops = jax.jit(crop_training_images, static_argnums=2)(images, batch, (80, 96))
    red_channel = np.asarray(crops)[:, 0, ..., :1]
    intensity = red_channel - red_channel[:, :1, :1]
    weights = intensity / intensity.sum(axis=(1, 2), keepdims=True)
    centroids = (weights * geometry.cell_centres(80, 96)).sum(axis=(1, 2))
    is_mirrored = np.linalg.det(batch.crop_transforms[:, 0, :, :2]) < 0
    joint_indices = np.where(is_mirrored, LSP.flip_indices[joint], joint)
    targets = batch.targets.positions[np.arange(config.batch_size), joint_indices]
    np.testing.assert_allclose(centroids, targets, atol=0.3 / 80)
