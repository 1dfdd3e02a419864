"""DeepPose (Toshev & Szegedy 2014): cascaded pose regression on JAX, Flax and Optax."""

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi are imported on first use, so that scoring does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
