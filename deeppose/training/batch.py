"""The types that a task exchanges with the training loop.

A task (pose estimation or detection) defines its own targets, a `sampling.BatchSampler` that
returns them in a `TrainingBatch`, and a `LossFunction` that reads them. The loop only reads the
targets' `mask`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import jax
from jaxtyping import Bool, Float, Int

from deeppose.crops import FILL_VALUE, crop_images
from deeppose.data.images.pyramids import ImagePyramids
from deeppose.errors import PluginError
from deeppose.geometry import cell_centres, denormalise_points
from deeppose.utils.array_struct import ArrayStruct
from deeppose.utils.pytrees import register_pytree


class LossTargets(Protocol):
    """A task's targets: a registered `ArrayStruct` in which axis 0 of every field is the batch."""

    @property
    def mask(self) -> Bool[Any, "batch terms"]:
        """The loss terms that count. A step divides the summed loss by their number."""


Targets = TypeVar("Targets", bound=LossTargets)


@register_pytree
@dataclass(frozen=True, eq=False)
class Occluders(ArrayStruct):
    """One rectangle of constant colour for each image. It is empty if there is no occlusion."""

    region: Float[Any, "batch 4"]  # left, top, right, bottom in pixels
    colour: Float[Any, "batch 3"]


@register_pytree
@dataclass(frozen=True, eq=False)
class TrainingBatch(ArrayStruct, Generic[Targets]):
    """One step's targets, and the parameters from which the device computes the augmented crops."""

    crop_transforms: Float[Any, "batch crops 2 3"]
    colour_transforms: Float[Any, "batch 4 3"]
    targets: Targets
    visible_region: Float[Any, "batch 4"] | None = None  # left, top, right, bottom; grey outside
    occluders: Occluders | None = None
    augmentation_seeds: Int[Any, " batch"] | None = None  # for plug-in augmentations
    teacher_features: Float[Any, "batch tokens width"] | None = None  # for distillation


# Maps (network, frozen features, batch, dropout key) to losses with the shape of `targets.mask`,
# which are 0 for the terms that do not count.
LossFunction = Callable[[Any, jax.Array, TrainingBatch[Any], jax.Array | None], jax.Array]


def crop_training_images(
    images: ImagePyramids, batch: TrainingBatch[Any], size: tuple[int, int]
) -> Float[jax.Array, "batch crops height width 3"]:
    """Return the batch's crops of `size` (width, height), with erasing and colour jitter."""
    crops = crop_images(images, batch.crop_transforms, size)
    points = denormalise_points(cell_centres(*size), batch.crop_transforms[:, :, None, None])

    def make_region_mask(region: Float[Any, "batch 4"]) -> jax.Array:
        low, high = region[:, None, None, None, :2], region[:, None, None, None, 2:]
        is_inside = (points > low) & (points < high)
        return is_inside[..., :1] & is_inside[..., 1:]

    if (occluders := batch.occluders) is not None:
        colour = occluders.colour[:, None, None, None]
        crops = jax.numpy.where(make_region_mask(occluders.region), colour, crops)
    if batch.visible_region is not None:
        crops = jax.numpy.where(make_region_mask(batch.visible_region), crops, FILL_VALUE / 255)
    colours = batch.colour_transforms[:, None, None, None]  # three rows for RGB, then the offset
    mixed = sum(crops[..., channel, None] * colours[..., channel, :] for channel in range(3))
    return (colours[..., 3, :] + mixed).clip(0, 1)


def check_loss_shape(losses: Any, mask: Bool[Any, "batch terms"], loss_name: str) -> None:
    """Raise `PluginError` unless `losses` has the shape of `mask`."""
    if (shape := jax.numpy.shape(losses)) != mask.shape:
        raise PluginError(
            f"loss '{loss_name}' returned shape {shape}; "
            f"return a number for each joint, with shape {mask.shape}"
        )
