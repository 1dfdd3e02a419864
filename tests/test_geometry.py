import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import TypeCheckError

from deeppose import DataError, Skeleton, geometry
from deeppose.config import CropConfig, StageConfig
from deeppose.skeleton import FLIC, LSP

BOX = np.array([0.0, 0, 100, 100])


def test_box_corners_normalise_to_plus_or_minus_half():
    transform = geometry.make_crop_transform(
        *geometry.compute_centre_and_size(np.array([10.0, 20, 40, 80]))
    )
    corners = geometry.normalise_points(np.array([[10.0, 20], [50, 100]]), transform)
    np.testing.assert_allclose(corners, [[-0.5, -0.5], [0.5, 0.5]])


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_denormalise_inverts_normalise_in_rotated_and_mirrored_crops(rng, to_array):
    size = rng.uniform(5, 90, (50, 2)) * rng.choice([-1, 1], (50, 2))
    transforms = to_array(
        geometry.make_crop_transform(rng.normal(0, 50, (50, 2)), size, rng.uniform(-3, 3, 50))
    )
    points = to_array(rng.normal(0, 50, (50, 2)))
    restored = geometry.denormalise_points(
        geometry.normalise_points(points, transforms), transforms
    )
    np.testing.assert_allclose(restored, points, atol=1e-3)


def test_joint_crops_have_side_sigma_times_the_torso_diagonal():
    pose = np.zeros((14, 2))
    pose[LSP.get_joint_indices(("left_shoulder", "right_shoulder", "left_hip", "right_hip"))] = [
        [30, 0], [0, 0], [30, 40], [0, 40],
    ]  # fmt: skip
    centre, size = geometry.compute_joint_crops(pose, BOX, LSP, sigma=1.5)
    np.testing.assert_array_equal(centre, pose)
    np.testing.assert_allclose(size, np.full((14, 2), 75))


def test_joint_crops_in_box_units_do_not_depend_on_the_present_joints(rng):
    pose, box = rng.uniform(0, 100, (2, 14, 2)), np.array([[0.0, 0, 100, 200]] * 2)
    config = StageConfig().replace_settings({"sigma": 0.1, "sigma_unit": "box"})
    present_mask = np.arange(14) < [[14], [2]]
    _, size = geometry.compute_stage_crops(pose, box, LSP, config, present_mask)
    np.testing.assert_allclose(size, np.full((2, 14, 2), 20))


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_initial_crop_is_the_region_of_the_box(to_array):
    config = CropConfig(region=(0.5, 0.25, 0.5, 0.25))
    centre, size = geometry.compute_initial_crop(to_array([[10.0, 20, 100, 200]]), config)
    np.testing.assert_allclose([centre[0, 0], size[0, 0]], [[85, 95], [50, 50]])


def test_torso_diameter_falls_back_to_pose_extent(rng):
    pose = rng.uniform(0, 100, (14, 2))
    pose[:2] = [[0, 0], [100, 100]]
    torso = np.ravel(LSP.torso_diagonals)
    collapsed, mask = pose.copy(), np.ones(14, bool)
    collapsed[torso], mask[torso] = 50, False
    assert geometry.compute_torso_diameter(collapsed, BOX, LSP) == pytest.approx(20)
    assert geometry.compute_torso_diameter(pose, BOX, LSP, mask) == pytest.approx(36)
    assert geometry.compute_torso_diameter(
        pose, BOX, Skeleton("no torso", LSP.joints)
    ) == pytest.approx(36)
    assert geometry.compute_torso_diameter(np.full((14, 2), 50.0), BOX, LSP) == pytest.approx(4)


def test_torso_diameter_ignores_unlabelled_diagonal(rng):
    pose, mask = rng.uniform(0, 100, (14, 2)), np.ones(14, bool)
    (unlabelled, _), (start, end) = LSP.torso_diagonals
    mask[unlabelled], pose[start], pose[end] = False, (0, 0), (30, 40)
    assert geometry.compute_torso_diameter(pose, BOX, LSP, mask) == pytest.approx(50)


def test_box_margins_invert_enclosing_box(rng):
    pose, mask, margins = rng.uniform(0, 100, (14, 2)), np.arange(14) > 3, [0.1, 0.2, 0.3, 0.4]
    box = geometry.compute_enclosing_box(pose, margins, mask)
    np.testing.assert_allclose(geometry.compute_box_margins(box, pose, mask), margins)


@pytest.mark.parametrize("skeleton", [LSP, FLIC])
def test_flip_indices_swap_left_and_right(skeleton):
    for joint, partner in zip(skeleton.joints, skeleton.flip_indices, strict=True):
        side, _, body_part = joint.partition("_")
        expected = {"left": f"right_{body_part}", "right": f"left_{body_part}"}.get(side, joint)
        assert skeleton.joints[partner] == expected


def test_skeleton_rejects_unknown_joint_and_suggests_closest():
    with pytest.raises(DataError, match=r"'tale'.*'tail'"):
        Skeleton("fish", ("nose", "tail"), diam_pair=("nose", "tale"))


def test_reference_length_without_torso_is_pose_or_box_diagonal():
    box, pose = np.array([[5.0, 5, 60, 80]]), np.array([[[10.0, 10], [13, 14]]])
    assert geometry.compute_reference_length(pose, box, Skeleton.from_joint_count(2)) == 5
    assert geometry.compute_reference_length(pose[:, :1], box, Skeleton.from_joint_count(1)) == 100


@pytest.mark.parametrize(("pose_shape", "joint_count"), [((14, 3), 14), ((14, 2), 13)])
def test_wrong_shape_is_caught_under_pytest(pose_shape, joint_count):
    with pytest.raises(TypeCheckError):
        geometry.compute_bounds(np.zeros(pose_shape), np.ones(joint_count, bool))


def test_shape_checks_accept_int_for_float():
    np.testing.assert_array_equal(geometry.pad_boxes(BOX, margin=0), BOX)
