"""Static analysis of a head and a loss, to determine whether training fits the mixture's scales."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.interpreters.partial_eval import dce_jaxpr

from deeppose.config import StageConfig
from deeppose.errors import ConfigError
from deeppose.networks.backbones.base import Backbone
from deeppose.networks.heads.base import PoseHead, TokenLayout
from deeppose.networks.losses import apply_loss, build_loss_module, get_required_attribute
from deeppose.networks.mixture import Mixture

TRACE_BATCH_SIZE = 8


def infer_learns_scales(
    make_head: Callable[[], PoseHead], backbone: Backbone, config: StageConfig
) -> bool:
    """Return True if the head's scales are variable and the loss has a gradient for them.

    Raise `ConfigError` if `config` asks for presence and the head or the loss cannot support it.
    """
    output_shapes, has_variable_scales = _trace_head(nnx.eval_shape(make_head), backbone)
    attribute = get_required_attribute(config.loss.name)  # known for a built-in loss
    learns_scales = has_variable_scales and (
        attribute == "scales" if attribute else _has_scale_gradient(config, output_shapes)
    )
    if config.head.predicts_presence and not (learns_scales and output_shapes.presence is not None):
        raise ConfigError(
            "presence=true needs a head that outputs presence logits (such as cells) and a loss "
            f"that trains its scales (such as laplace), not head={config.head.name} with "
            f"loss={config.loss.name}; change those, or set presence=false"
        )
    return learns_scales


def _trace_head(head: PoseHead, backbone: Backbone) -> tuple[Any, bool]:
    """Return the output shapes of `head`, and whether its scales depend on weights or tokens."""
    graph, state = nnx.split(head)

    def apply_head(state: object, tokens: jax.Array) -> Any:
        crop_centres = jnp.zeros((TRACE_BATCH_SIZE, head.crop_count, 2))
        layout = TokenLayout(crop_centres, crop_centres[:, :1], key=jax.random.key(0))
        return nnx.merge(graph, state, copy=True)(tokens, layout)  # type: ignore[arg-type]

    shape = TRACE_BATCH_SIZE, head.crop_count * math.prod(backbone.grid), backbone.width
    traced, output_shapes = jax.make_jaxpr(apply_head, return_shape=True)(
        state, jax.ShapeDtypeStruct(shape, np.float32)
    )
    if not isinstance(output_shapes, Mixture):
        return output_shapes, False
    fields = output_shapes._asdict().items()
    scales_mask = [name == "scales" for name, value in fields if value is not None]
    _, used_inputs = dce_jaxpr(traced.jaxpr, scales_mask)
    return output_shapes, any(used_inputs)


def _has_scale_gradient(config: StageConfig, output_shapes: Mixture) -> bool:
    """Evaluate the gradient on random inputs, so that a term with a weight of 0 does not count."""
    rng = np.random.default_rng(0)

    def sample_array(shape: tuple[int, ...]) -> np.ndarray:
        return rng.uniform(-0.5, 0.5, shape).astype(np.float32)

    output = jax.tree.map(lambda leaf: sample_array(leaf.shape), output_shapes)
    targets = sample_array((*output.logits.shape[:2], 2))
    scales = np.exp(6 * output.scales - 2)  # from 0.007 to 2.7, in case the loss clips them

    def total_loss(scales: jax.Array, output: Mixture, targets: jax.Array) -> jax.Array:
        module = build_loss_module(config, targets.shape[1], nnx.Rngs(0))
        joint_indices = jnp.indices(targets.shape[:2])[1]
        output = output._replace(scales=scales)
        return jnp.sum(apply_loss(config, output, targets, module, joint_indices))

    # Compiled ahead of time, so that the result is concrete even under the caller's `eval_shape`.
    compute_gradient = jax.jit(jax.grad(total_loss)).lower(scales, output, targets).compile()
    return bool(np.asarray(compute_gradient(scales, output, targets)).any())
