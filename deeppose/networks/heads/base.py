"""The interface of a pose head, and the decoding of heads that predict a `Mixture`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Float, Int

from deeppose.estimate import Estimate
from deeppose.geometry import (
    CONFIDENCE_RADIUS,
    MIN_PRESENCE_PROBABILITY,
    compute_reference_length,
    compute_torso_diameter,
    denormalise_points,
)
from deeppose.networks import mixture as mixtures
from deeppose.networks.mixture import Mixture
from deeppose.skeleton import Skeleton
from deeppose.utils.pytrees import register_pytree

MIN_SCALE = 0.02  # keeps the likelihood bounded
MODE_RADIUS = 0.15  # in torso diameters: components this close together belong to one mode

# Each joint's position in normalised crop coordinates, and its confidence.
Keypoints = tuple[Float[jax.Array, "batch joints 2"], Float[jax.Array, "batch joints"]]

register_pytree(Estimate)


class HeadSpec(NamedTuple):
    """What a pose head is built for.

    Attributes:
        joint_count: The number of joints to predict.
        crop_count: The number of crops in a group.
        learns_scales: Whether the loss trains the scales of the output.
    """

    joint_count: int
    crop_count: int
    learns_scales: bool


class TokenLayout(NamedTuple):
    """A head's inputs other than the tokens.

    Positions are in the normalised coordinates of each group's first crop.

    Attributes:
        crop_centres: The centre of each crop.
        origins: The point that each joint's output is relative to, or one for all joints.
        tight_box_size: The size of the instance's unpadded box, in stage 1.
        key: A random key in training, and otherwise None.
        kept_indices: The index of each token in the grid, if other tokens have been dropped.
        crop_sizes: The side length of each crop, if they differ.
    """

    crop_centres: Float[jax.Array, "groups crops 2"]
    origins: Float[jax.Array, "groups #joints 2"]
    tight_box_size: Float[jax.Array, "groups 2"] | None = None
    key: jax.Array | None = None
    kept_indices: Int[jax.Array, "groups tokens"] | None = None
    crop_sizes: Float[jax.Array, "groups crops"] | None = None

    @classmethod
    def from_single_crop(cls, group_count: int) -> "TokenLayout":
        """Return the layout of `group_count` groups of one crop each."""
        return cls(jnp.zeros((group_count, 1, 2)), jnp.zeros((group_count, 1, 2)))


class PoseHead(nnx.Module):
    """The base class of pose heads.

    A subclass implements `__call__`. If it does not return a `Mixture`, or has its own decoding, it
    also sets `has_own_decoding` and implements `decode_keypoints`.
    """

    has_own_decoding: bool = False

    def __init__(self, spec: HeadSpec) -> None:
        self.joint_count, self.crop_count = spec.joint_count, spec.crop_count
        self.learns_scales = spec.learns_scales

    def __call__(self, tokens: Float[jax.Array, "groups tokens width"], layout: TokenLayout) -> Any:
        """Return the output that the loss reads: a pytree with leading axes (rows, joints).

        A row is either a group, with positions relative to `layout.origins`, or a single crop, with
        positions in that crop's normalised coordinates.
        """
        raise NotImplementedError

    def decode_keypoints(self, output: Any) -> Keypoints:
        """Return the normalised positions and the confidences that `output` encodes."""
        raise NotImplementedError

    def decode_flip_average(self, output: Any, mirrored_output: Any) -> Keypoints:
        """Decode the outputs for a crop and its mirror image, and average the results."""
        positions, confidence = self.decode_keypoints(output)
        mirrored_positions, mirrored_confidence = self.decode_keypoints(mirrored_output)
        positions += mirrored_positions * mixtures.MIRROR_SIGNS
        return positions / 2, (confidence + mirrored_confidence) / 2

    def decode_views(
        self,
        output: Any,
        mirrored_output: Any,
        crop_transforms: Float[Any, "batch crops 2 3"],
        initial_box: Float[Any, "batch 4"],
        skeleton: Skeleton,
    ) -> Estimate:
        """Convert the head's `output` for all joints to a pose in pixels, with confidences.

        `mirrored_output` is None, or the output for the mirrored crops with left and right joints
        already swapped.
        """
        if not self.has_own_decoding:
            if mirrored_output is not None:
                output = mixtures.average_mixtures(output, mixtures.mirror_mixture(mirrored_output))
            mixture = mixtures.denormalise_mixture(output, crop_transforms)
            return self.decode(mixture, initial_box, skeleton)
        positions, confidence = (
            self.decode_keypoints(output)
            if mirrored_output is None
            else self.decode_flip_average(output, mirrored_output)
        )
        pose = denormalise_points(positions, crop_transforms)
        return Estimate(pose, confidence, jnp.ones_like(confidence))

    def decode(
        self, mixture: Mixture, initial_box: Float[Any, "batch 4"], skeleton: Skeleton
    ) -> Estimate:
        """Convert a `mixture` in pixels to a pose with confidences.

        If the scales are learned, `mixture` is a density: the pose is its mode, and the confidence
        is its mass near the mode. Otherwise the pose is its mean, and the confidence is NaN.
        """
        mean_pose = mixture.position
        presence = jnp.ones(mean_pose.shape[:-1])
        if not self.learns_scales:
            return Estimate(mean_pose, jnp.nan * presence, presence)
        if mixture.presence is not None:
            presence = jnp.exp(mixtures.compute_log_presence(mixture))
        present_mask = presence >= MIN_PRESENCE_PROBABILITY
        torso_diameter = compute_torso_diameter(mean_pose, initial_box, skeleton, present_mask)
        pose = mixtures.find_mode(mixture, MODE_RADIUS * torso_diameter)
        radius = CONFIDENCE_RADIUS * compute_reference_length(
            pose, initial_box, skeleton, present_mask
        )
        confidence = presence * mixtures.compute_mass_near(mixture, pose, radius)
        return Estimate(pose, confidence, presence)


def compute_scales(raw: Float[jax.Array, "*shape"]) -> Float[jax.Array, "*shape"]:
    """Map unconstrained outputs to scales above `MIN_SCALE`. An output of 0 gives about 0.5."""
    return MIN_SCALE + jax.nn.softplus(2 * raw - 0.5)
