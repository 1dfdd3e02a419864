"""A plug-in head and its loss, which predict heatmaps instead of regressing coordinates.

They replace the built-in head and loss named "heatmap", and learn by cross-entropy.

    deeppose train --plugin examples/heatmap.py --data lsp --out runs/heatmap \
        --set stages=1 head=heatmap loss=heatmap options.spread=1
"""

import jax
import jax.numpy as jnp
from flax import nnx

import deeppose


class HeatmapHead(nnx.Module):
    """Maps each feature cell to `upscale` by `upscale` pixels of each joint's heatmap."""

    def __init__(
        self, shape: tuple[int, ...], joints: int, rngs: nnx.Rngs, upscale: int = 4
    ) -> None:
        self.joint_count, self.upscale = joints, upscale
        self.hidden = nnx.Linear(shape[-1], 256, rngs=rngs)
        self.out = nnx.Linear(
            256, joints * upscale**2, kernel_init=nnx.initializers.zeros, rngs=rngs
        )

    def __call__(self, features: jax.Array, key: jax.Array | None) -> deeppose.Mixture:
        """Return a mixture with one component per heatmap pixel, for `features` (N, h, w, C)."""
        (batch_size, rows, columns, _), upscale = features.shape, self.upscale
        blocks = self.out(nnx.gelu(self.hidden(features)))
        blocks = blocks.reshape(batch_size, rows, columns, upscale, upscale, self.joint_count)
        logits = blocks.transpose(0, 5, 1, 3, 2, 4).reshape(batch_size, self.joint_count, -1)
        width, height = columns * upscale, rows * upscale
        centres = jnp.asarray(deeppose.cell_centres(width, height)).reshape(-1, 2)
        pixel_size = 1 / jnp.array([width, height])
        if key is None:  # outside training, keep only the 5x5 pixels around each peak
            offsets = jnp.abs(centres - centres[logits.argmax(axis=-1)][:, :, None]) / pixel_size
            logits = jnp.where(offsets.max(axis=-1) < 2.5, logits, -1e4)
        return deeppose.Mixture(logits, centres, pixel_size)


def heatmap_loss(output: deeppose.Mixture, targets: jax.Array, spread: float = 1.0) -> jax.Array:
    """Return the cross-entropy with a Gaussian on each target, of `spread` heatmap pixels."""
    offsets = (output.means - targets[:, :, None]) / (spread * output.scales)
    gaussian = jax.nn.softmax(-(offsets**2).sum(axis=-1) / 2)
    return -(gaussian * jax.nn.log_softmax(output.logits)).sum(axis=-1)


deeppose.register_head("heatmap", HeatmapHead)
deeppose.register_loss("heatmap", heatmap_loss)
