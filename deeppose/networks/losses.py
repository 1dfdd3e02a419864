"""Losses for pose heads. Each returns one value per joint; the caller masks unlabelled joints."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Bool, Float

from deeppose.config import StageConfig
from deeppose.errors import ConfigError, PluginError, format_suggestion
from deeppose.networks.flow import RealNVP
from deeppose.networks.grids import SIMCC_SIGMA, AxisLogits, Heatmaps, compute_gaussian
from deeppose.networks.mixture import Mixture, compute_log_density, compute_log_presence
from deeppose.networks.registry import Registry, bind_options, check_positive_options

# RLE's fixed term is log(a * scale) + |error| / (b * scale). These are (a, b) in each code base.
RLE_CONSTANTS = {"authors": (math.sqrt(2 * math.pi), math.sqrt(2)), "mmpose": (2.0, 1.0)}


def l2_loss(output: Any, targets: Float[Any, "batch joints 2"]) -> Float[jax.Array, "batch joints"]:
    """Eq. 4 (stage 1) and eq. 8 (later stages): the squared distance to the normalised label.

    Args:
        output: A `Mixture`, or any other output that has a `position`.
        targets: The normalised labels, (batch, joints, 2).

    Returns:
        Each joint's loss, (batch, joints).

    Example:
        ```python
        loss = (deeppose.l2_loss(output, targets) * mask).sum() / mask.sum()
        ```
    """
    return ((output.position - targets) ** 2).sum(axis=-1)


def laplace_loss(
    output: Mixture, targets: Float[Any, "batch joints dims"]
) -> Float[jax.Array, "batch joints"]:
    """Compute the negative log-likelihood of the labels under each joint's mixture.

    Args:
        output: A `Mixture`.
        targets: The normalised labels, (batch, joints, 2).

    Returns:
        Each joint's loss, (batch, joints).

    Example:
        ```python
        losses = deeppose.laplace_loss(output, targets)
        ```
    """
    return -compute_log_density(output, targets)


def smooth_l1_loss(
    output: Any, targets: Float[Any, "batch joints 2"], smooth_l1_beta: float = 1.0
) -> Float[jax.Array, "batch joints"]:
    """Compute the smooth L1 loss (Girshick 2015), summed over x and y.

    Args:
        output: A `Mixture`, or any other output that has a `position`.
        targets: The normalised labels, (batch, joints, 2).
        smooth_l1_beta: The error, in crop sides, at which the loss turns from quadratic to linear.

    Returns:
        Each joint's loss, (batch, joints).

    Example:
        ```python
        losses = deeppose.smooth_l1_loss(output, targets, smooth_l1_beta=0.05)
        ```
    """
    check_positive_options(smooth_l1_beta=smooth_l1_beta)
    errors = jnp.abs(output.position - targets)
    clipped_errors = jnp.minimum(errors, smooth_l1_beta)
    return (clipped_errors**2 / (2 * smooth_l1_beta) + errors - clipped_errors).sum(axis=-1)


def heatmap_loss(
    output: Heatmaps, targets: Float[Any, "batch joints 2"], heatmap_sigma: float = 2.0
) -> Float[jax.Array, "batch joints"]:
    """Compute half the mean squared difference from a Gaussian on each label (Xiao et al. 2018).

    Args:
        output: `Heatmaps`.
        targets: The normalised labels, (batch, joints, 2). They are not rounded to a cell.
        heatmap_sigma: The Gaussian's standard deviation, in heatmap cells. Its height is 1.

    Returns:
        Each joint's loss, (batch, joints).

    Example:
        ```python
        losses = deeppose.heatmap_loss(deeppose.Heatmaps(heatmaps), targets)
        ```
    """
    check_positive_options(heatmap_sigma=heatmap_sigma)
    rows, columns = output.heatmaps.shape[2:]
    x_gaussian = compute_gaussian(targets[..., 0], columns, heatmap_sigma)
    y_gaussian = compute_gaussian(targets[..., 1], rows, heatmap_sigma)
    gaussian = y_gaussian[..., None] * x_gaussian[..., None, :]
    return ((output.heatmaps - gaussian) ** 2).mean(axis=(2, 3)) / 2


def simcc_loss(
    output: AxisLogits, targets: Float[Any, "batch joints 2"], simcc_sigma: float = SIMCC_SIGMA
) -> Float[jax.Array, "batch joints"]:
    """Compute SimCC's loss (Li et al. 2022): each axis's KL divergence from a Gaussian, per bin.

    Args:
        output: `AxisLogits`.
        targets: The normalised labels, (batch, joints, 2).
        simcc_sigma: The Gaussian's standard deviation, in bins.

    Returns:
        Each joint's loss, (batch, joints). It tends to 0 on an axis as the label leaves the crop.

    Example:
        ```python
        losses = deeppose.simcc_loss(deeppose.AxisLogits(x_logits, y_logits), targets)
        ```
    """
    check_positive_options(simcc_sigma=simcc_sigma)

    def compute_divergence(logits: jax.Array, coordinates: Any) -> jax.Array:
        gaussian = compute_gaussian(coordinates, logits.shape[-1], simcc_sigma)
        density = gaussian / (simcc_sigma * math.sqrt(2 * math.pi))
        cross_entropy = -density * jax.nn.log_softmax(logits)
        return (jax.scipy.special.xlogy(density, density) + cross_entropy).mean(axis=-1)

    x_divergence = compute_divergence(output.x_logits, targets[..., 0])
    return x_divergence + compute_divergence(output.y_logits, targets[..., 1])


class RLELoss(nnx.Module):
    """Residual log-likelihood estimation (Li et al. 2021), with its learned RealNVP flow.

    It is called as `loss(output, targets)`, with a `Mixture` and the normalised labels, and returns
    each joint's loss. It reads the weighted means of the components' positions and scales.

    Args:
        rngs: The source of the flow's initial weights.
        rle_constants: Whose constants the fixed Laplace term has: `"authors"` or `"mmpose"`.

    Example:
        ```python
        rle_loss = deeppose.RLELoss(nnx.Rngs(0))  # train its parameters with the network's
        losses = rle_loss(output, targets)
        ```
    """

    def __init__(self, rngs: nnx.Rngs, rle_constants: str = "authors") -> None:
        if rle_constants not in RLE_CONSTANTS:
            hint = format_suggestion(str(rle_constants), RLE_CONSTANTS)
            raise ConfigError(f"options.rle_constants={rle_constants} is unknown; {hint}")
        self.normaliser, self.laplace_scale = RLE_CONSTANTS[rle_constants]
        self.flow = RealNVP(rngs)

    def __call__(
        self, output: Mixture, targets: Float[Any, "batch joints 2"]
    ) -> Float[jax.Array, "batch joints"]:
        scales = (jax.nn.softmax(output.logits)[..., None] * output.scales).sum(axis=2) + 1e-9
        errors = (output.position - targets) / scales
        # Both code bases add the flow's joint density, and a second log scale, once for each axis.
        flow_terms = jnp.log(scales) - self.flow.compute_log_density(errors)[..., None]
        fixed_terms = jnp.log(self.normaliser * scales) + jnp.abs(errors) / self.laplace_scale
        return (flow_terms + fixed_terms).sum(axis=-1)


def presence_loss(
    output: Mixture,
    labelled_mask: Bool[Any, "batch joints"],
    absent_mask: Bool[Any, "batch joints"],
) -> Float[jax.Array, "batch joints"]:
    """Return the cross-entropy of each joint's presence, or 0 for a joint in neither mask."""
    return -(
        labelled_mask * compute_log_presence(output, present=True)
        + absent_mask * compute_log_presence(output, present=False)
    )


def feature_distillation_loss(
    tokens: Float[jax.Array, "batch tokens width"], teacher_tokens: Float[Any, "batch tokens width"]
) -> Float[jax.Array, "batch"]:
    """Return the fraction of the variance of `teacher_tokens` that `tokens` leave unexplained."""
    teacher_variance = teacher_tokens.var(axis=1).mean(axis=1)
    return ((tokens - teacher_tokens) ** 2).mean(axis=(1, 2)) / (teacher_variance + 1e-3)


LOSSES = Registry(
    "loss",
    {
        "l2": l2_loss,
        "smooth-l1": smooth_l1_loss,
        "laplace": laplace_loss,
        "rle": RLELoss,
        "heatmap": heatmap_loss,
        "simcc": simcc_loss,
    },
)
# The attribute of a head's output that each built-in loss needs.
REQUIRED_ATTRIBUTES = {
    "l2": "position",
    "smooth-l1": "position",
    "laplace": "scales",
    "rle": "scales",
    "heatmap": "heatmaps",
    "simcc": "x_logits",
}


def get_required_attribute(loss_name: str) -> str | None:
    """Return the attribute of a head's output that a built-in loss needs, or None for a plug-in."""
    return None if loss_name in LOSSES.plugins else REQUIRED_ATTRIBUTES.get(loss_name)


def build_loss_module(config: StageConfig, joint_count: int, rngs: nnx.Rngs) -> nnx.Module | None:
    """Construct the loss that `config` names if it is a module class, or else return None."""
    loss: Any = LOSSES[config.loss.name]
    if not (isinstance(loss, type) and issubclass(loss, nnx.Module)):
        return None
    arguments = _select_arguments(loss.__init__, rngs=rngs, joints=joint_count)
    return bind_options(loss, config)(**arguments)


def apply_loss(
    config: StageConfig, output: Any, targets: Any, module: Any = None, joint_indices: Any = None
) -> Any:
    """Call the loss that `config` names, with its options, on a head's `output`.

    `module` is the result of `build_loss_module`.
    """
    name, head_name = config.loss.name, config.head.name
    if module is None and isinstance(LOSSES[name], type):
        raise PluginError(f"loss={name} is a class, so it must be an nnx.Module for a pose head")
    message = f"loss={name} cannot read the output of head={head_name}"
    if (attribute := get_required_attribute(name)) and not hasattr(output, attribute):
        fitting_names = [key for key, item in REQUIRED_ATTRIBUTES.items() if hasattr(output, item)]
        choices = " or ".join(f"loss={key}" for key in fitting_names) or "a loss written for it"
        raise ConfigError(f"{message}; set {choices}, or change the head")
    loss = bind_options(LOSSES[name], config) if module is None else module.__call__
    try:
        return loss(output, targets, **_select_arguments(loss, joint_indices=joint_indices))
    except AttributeError as error:
        if isinstance(output, Mixture):
            raise
        raise PluginError(f"{message} ({error}); set loss={head_name}") from error


def _select_arguments(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Return those of the `arguments` for which `function` has a parameter."""
    names = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in names}


def register_loss(name: str, loss: Callable[..., Any]) -> None:
    """Register a function or a Flax NNX module class that recipes select with `loss = name`.

    If the loss trains `output.scales`, predictions are decoded as they are for `laplace`, and
    otherwise as for `l2`.

    Args:
        name: The name that recipes use. It must not be "l2", "laplace", "box" or "detector".
        loss: Called as `loss(output, targets)` with a `Mixture` and the true positions
            (batch, joints, 2), from -0.5 to 0.5 across the crop. It returns one value per joint,
            (batch, joints); unlabelled joints are masked afterwards. Its parameters with defaults
            become the recipe settings `options.NAME`. If it has a parameter `joint_indices`, that
            receives the skeleton's index of each joint, (batch, joints). A module class is
            constructed with `rngs`, and with the number of `joints` if it has that parameter; its
            parameters are trained with the network's.

    Example:
        ```python
        def l1_loss(output, targets):
            return abs(output.position - targets).sum(axis=-1)


        deeppose.register_loss("l1", l1_loss)
        ```
    """
    LOSSES.register_plugin(name, loss)
