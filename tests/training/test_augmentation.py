import jax
import numpy as np

from deeppose import People, geometry, load_recipe
from deeppose.data.splits import Split
from deeppose.skeleton import LSP
from deeppose.training.batch import crop_training_images
from deeppose.training.pose_sampling import PoseSampler


def sample_white_image(rng, save_image, **settings):
    """Return a random pose on a white image, a batch that samples it, and the batch's crops."""
    poses = rng.uniform(100, 200, (1, 14, 2))
    boxes = geometry.pad_boxes(np.array([[100.0, 100, 100, 100]]))
    image_path = save_image(np.full((300, 300, 3), 255))
    instances = People((image_path,), boxes, poses, np.ones((1, 14), bool))
    config = load_recipe("demo", {"flip": False, "rotation": 20, "size": 48} | settings).stages[0]
    split = Split(LSP, instances, instances, np.ones(1))
    images, batch = PoseSampler(split, config, (0, 1)).load_batch(0)
    crops = jax.jit(crop_training_images, static_argnums=2)(images, batch, config.crop.input_size)
    return poses[0], batch, np.asarray(crops)[:, 0]


def test_truncation_erases_the_image_and_marks_outside_joints_absent(rng, save_image):
    pose, batch, crops = sample_white_image(rng, save_image, truncation=1)
    low, high = batch.visible_region[:, None, :2], batch.visible_region[:, None, 2:]
    inside_mask, targets = ((pose >= low) & (pose <= high)).all(axis=-1), batch.targets
    assert (targets.mask == inside_mask).all()
    assert (targets.absent_mask == ~inside_mask).all() and targets.absent_mask.any()
    pixel_centres = geometry.cell_centres(48, 48).reshape(-1, 2)
    points = geometry.denormalise_points(pixel_centres, batch.crop_transforms)
    visible_mask = ((points > low) & (points < high)).all(axis=-1)
    expected = np.where(visible_mask, 1, 128 / 255)
    np.testing.assert_allclose(crops[..., 0].reshape(16, -1), expected, atol=1e-3)


def test_half_body_crop_shrinks_the_box_without_erasing(rng, save_image):
    _, batch, crops = sample_white_image(rng, save_image, half_body=1)
    areas = np.abs(np.linalg.det(batch.crop_transforms[:, 0, :, :2]))
    assert crops.min() > 0.99
    assert batch.targets.absent_mask.any() and np.median(areas) < 0.8 * 124**2


def test_occluder_covers_pixels_and_keeps_labels(rng, save_image):
    _, batch, crops = sample_white_image(rng, save_image, occlusion=1)
    occluded_fractions = (crops.min(axis=-1) < 0.99).mean(axis=(1, 2))
    assert batch.targets.mask.all()
    assert 0.02 < occluded_fractions.min() < occluded_fractions.max() < 0.25


def test_absent_joints_do_not_affect_joint_crops(rng):
    pose, box = rng.uniform(0, 100, (14, 2)), np.array([0.0, 0, 100, 100])
    present_mask = np.arange(14) > 5
    pose_with_outliers = np.where(present_mask[:, None], pose, 5000)
    centre, size = geometry.compute_joint_crops(pose_with_outliers, box, LSP, 1, present_mask)
    np.testing.assert_allclose(size, geometry.compute_torso_diameter(pose, box, LSP, present_mask))
    assert (centre[present_mask] == pose[present_mask]).all() and centre.max() <= 100


def test_stretch_limits_the_aspect_distortion_of_a_wide_box():
    box = np.array([[0.0, 0, 300, 100]])
    for stretch, expected_height in {0: 100, 1: 600, 2: 300, 9: 100}.items():
        config = load_recipe("demo", {"size": [20, 40], "stretch": stretch}).stages[0]
        _, size = geometry.compute_initial_crop(box, config.crop)
        np.testing.assert_allclose(size.ravel(), [300, expected_height])
