"""A plug-in augmentation: Gaussian noise, like that of an image taken in low light.

    deeppose train --plugin examples/grain.py --data lsp --out runs/grain \
        --set 'augment=["grain"]' options.grain=0.05
"""

import jax

import deeppose


def add_grain(crop: jax.Array, key: jax.Array, grain: float = 0.03) -> jax.Array:
    """Add noise with a standard deviation of `grain` to `crop` (H, W, 3), from 0 to 1."""
    return (crop + grain * jax.random.normal(key, crop.shape)).clip(0, 1)


deeppose.register_augmentation("grain", add_grain)
