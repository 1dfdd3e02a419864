"""The arguments that every network constructor takes in addition to its config."""

from dataclasses import dataclass

import jax
from flax import nnx
from jax.typing import DTypeLike


@dataclass(frozen=True)
class BuildContext:
    """Numerical type, random state and device axis for constructing a network.

    Attributes:
        dtype: The input type of matrix products, and on an accelerator the type of activations.
            Weights and sums are always float32.
        rngs: The source of initial weights.
        axis_name: The `pmap` axis over which BatchNorm averages its statistics, if any.
    """

    dtype: DTypeLike
    rngs: nnx.Rngs
    axis_name: str | None = None


def make_abstract_context(dtype: DTypeLike) -> BuildContext:
    """Return a context for use under `nnx.eval_shape`, where only the weights' shapes matter.

    Its stream repeats one key, because deriving a key per weight is most of the cost of tracing.
    """
    rngs = nnx.Rngs(0)
    rngs.default = _ConstantRngStream(0, tag="default")  # type: ignore[attr-defined]
    return BuildContext(dtype, rngs)


class _ConstantRngStream(nnx.RngStream):
    def __call__(self) -> jax.Array:
        return self.key.get_value()
