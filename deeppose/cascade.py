"""The DeepPose cascade: each stage regresses a pose from crops around the previous estimate.

Equation numbers are those of Toshev and Szegedy (2014). docs/method.md lists where each one is.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from deeppose.crops import crop_images
from deeppose.data.images.pyramids import ImagePyramids
from deeppose.estimate import Estimate
from deeppose.geometry import (
    MIN_PRESENCE_PROBABILITY,
    compute_relative_tight_box_size,
    compute_stage_crops,
    make_crop_transform,
)
from deeppose.microbatching import choose_microbatch_size, map_microbatches
from deeppose.networks.network import Network, PoseNetwork
from deeppose.skeleton import Skeleton


def apply_stages(
    stages: Sequence[Callable[..., Estimate]],
    images: ImagePyramids,
    initial_box: Float[Any, "batch 4"],
    *completed: Estimate,
) -> Estimate:
    """Run the cascade, and return every stage's estimate, with leading axes (batch, stages).

    `completed` are the estimates of leading stages that do not need to be run again.
    """
    estimates = list(completed)
    for stage in stages[len(completed) :]:
        estimates.append(stage(images, initial_box, *estimates[-1:]))
    return Estimate.stack(estimates, axis=1)


class StageOutput(NamedTuple):
    """A head's output for each joint, in the normalised coordinates of `crop_transforms`."""

    head_output: Any
    mirrored_output: Any  # for the mirrored crops, or None without flip averaging
    crop_transforms: Float[Any, "batch crops 2 3"]


class Stage(nnx.Module):
    """One stage: eq. 5 without a `previous` estimate, and eq. 6 with one."""

    def __init__(self, skeleton: Skeleton, network: PoseNetwork, flip_average: bool) -> None:
        self.skeleton, self.network = skeleton, network
        self.flip_average = flip_average and bool(skeleton.flip_pairs)

    def __call__(
        self,
        images: ImagePyramids,
        initial_box: Float[Any, "batch 4"],
        previous: Estimate | None = None,
    ) -> Estimate:
        """Eq. 2, y = N^-1(psi(N(x); theta)): crop, apply the network, and return to pixels."""
        return self.decode(self.regress(images, initial_box, previous), initial_box)

    def regress(
        self,
        images: ImagePyramids,
        initial_box: Float[Any, "batch 4"],
        previous: Estimate | None = None,
        key: jax.Array | None = None,
    ) -> StageOutput:
        """Crop `images`, and apply the network. A random `key` selects training mode."""
        config, skeleton = self.network.config, self.skeleton
        pose, present_mask = (
            (previous.pose, previous.present >= MIN_PRESENCE_PROBABILITY)
            if previous
            else (None, None)
        )
        centre, size = compute_stage_crops(pose, initial_box, skeleton, config, present_mask)
        tight_box_size = (
            None if previous else compute_relative_tight_box_size(initial_box, config.crop)
        )

        regress = partial(self._regress_views, key=key)
        microbatch_size = choose_microbatch_size(
            len(initial_box), crops_per_instance=centre.shape[1] * (2 if self.flip_average else 1)
        )
        if key is not None:  # BatchNorm needs the whole batch
            microbatch_size = len(initial_box)
        views = map_microbatches(regress, microbatch_size, images, centre, size, tight_box_size)
        return StageOutput(views[0], views[1], make_crop_transform(centre, size))

    def decode(self, output: StageOutput, initial_box: Float[Any, "batch 4"]) -> Estimate:
        """Convert the result of `regress` to a pose in pixels, with confidences."""
        return self.network.head.decode_views(*output, initial_box, self.skeleton)

    def _regress_views(
        self,
        images: ImagePyramids,
        centre: Float[Any, "batch crops 2"],
        size: Float[Any, "batch crops 2"],
        tight_box_size: Float[Any, "batch 2"] | None,
        key: jax.Array | None,
    ) -> tuple[Any, Any]:
        """Return the head's output for each instance, and for its mirror image or else None."""
        if not self.flip_average:
            return self._regress_joints(images, centre, size, tight_box_size, key), None
        flip_indices = np.array(self.skeleton.flip_indices)
        # In the mirror image, a left joint's crop is that of the right joint.
        crop_order = flip_indices if centre.shape[1] > 1 else slice(None)
        centre, size, tight_box_size = jax.tree.map(  # both views run in one batch
            lambda *pair: jnp.stack(pair, axis=1).reshape(-1, *pair[0].shape[1:]),
            (centre, size, tight_box_size),
            (centre[:, crop_order], size[:, crop_order] * np.array([-1, 1]), tight_box_size),
        )
        output = self._regress_joints(images, centre, size, tight_box_size, key)
        return (
            jax.tree.map(lambda leaf: leaf[::2], output),
            jax.tree.map(lambda leaf: leaf[1::2, flip_indices], output),
        )

    def _regress_joints(
        self,
        images: ImagePyramids,
        centre: Float[Any, "batch crops 2"],
        size: Float[Any, "batch crops 2"],
        tight_box_size: Float[Any, "batch 2"] | None,
        key: jax.Array | None,
    ) -> Any:
        """Return psi(N(x); theta), the head's output for all joints."""
        crop_transforms, joints = make_crop_transform(centre, size), jnp.arange(len(self.skeleton))
        features = extract_frozen_features(self.network, images, crop_transforms)
        return self.network(features, crop_transforms, joints, key, tight_box_size)


class Cascade(nnx.Module):
    """The networks of all stages, as a model file stores them."""

    def __init__(
        self, skeleton: Skeleton, stages: Sequence[PoseNetwork], flip_average: bool
    ) -> None:
        self.skeleton, self.flip_average = skeleton, flip_average
        self.stages = nnx.List(stages)

    def make_stages(self) -> list[Stage]:
        """Wrap each network in a `Stage`, for `apply_stages`."""
        return [Stage(self.skeleton, network, self.flip_average) for network in self.stages]


def extract_frozen_features(
    network: Network, images: ImagePyramids, crop_transforms: Float[Any, "batch transforms 2 3"]
) -> Float[jax.Array, "batch groups ..."]:
    """Crop `images`, and run the frozen layers of `network`.

    Each image may have several consecutive rows of `crop_transforms`, as in flip averaging.
    """
    crop_transforms = network.select_crop_transforms(crop_transforms)
    crops = crop_images(
        images,
        crop_transforms.reshape(len(images.levels), -1, 2, 3),
        network.config.crop.input_size,
    )
    crops = crops.reshape(len(crop_transforms), -1, *crops.shape[2:])
    return network.apply_frozen_layers(crops, crop_transforms)
