"""The outputs of the detection heads, before and after decoding."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Float

from deeppose.networks.mixture import Mixture
from deeppose.utils.array_struct import ArrayStruct
from deeppose.utils.pytrees import register_pytree


@register_pytree
@dataclass(frozen=True, eq=False)
class DetectorOutput(ArrayStruct):
    """Scored boxes in pixels, as `Localiser.locate` and `Localiser.locate_all` return them."""

    presence: Float[Any, "*boxes"]  # the probability that the box contains an instance
    # The minimum and maximum (x, y): of the whole instance from a detector, else of its joints.
    corners: Float[Any, "*boxes 2 2"]
    classes: Float[Any, "*boxes classes"]  # the probability of each class


@register_pytree
@dataclass(frozen=True, eq=False)
class MainBoxOutput(ArrayStruct):
    """The output of `MainBoxHead`, in the crop's normalised coordinates."""

    box: Mixture  # over (x, y, log width, log height); its means are (batch, 1, cells, 4)
    presence_logits: Float[Any, "batch"]
    class_logits: Float[Any, "batch classes"]


@register_pytree
@dataclass(frozen=True, eq=False)
class CellBoxOutput(ArrayStruct):
    """The output of `DetectorHead`, in the crop's normalised coordinates."""

    edges: Float[Any, "batch cells 4"]  # left, top, right, bottom
    score_logits: Float[Any, "batch cells"]
    class_logits: Float[Any, "batch cells classes"]
