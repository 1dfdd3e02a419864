"""Pose heads, which map a backbone's tokens to an output for each joint, and decode it."""

from deeppose.networks.backbones.base import ModuleFactory
from deeppose.networks.heads.cells import CellHead
from deeppose.networks.heads.grids import HeatmapHead, SimCCHead
from deeppose.networks.heads.linear import POOLING_NAMES, LinearHead, RLEHead
from deeppose.networks.heads.plugin import PluginHead
from deeppose.networks.registry import Registry

HEADS = Registry(
    "head",
    {
        **dict.fromkeys(POOLING_NAMES, LinearHead),
        "cells": CellHead,
        "heatmap": HeatmapHead,
        "rle": RLEHead,
        "simcc": SimCCHead,
    },
    plugin_wrapper=PluginHead,
)


def register_head(name: str, make: ModuleFactory) -> None:
    """Register a Flax NNX module that recipes can select with `head = name`.

    The module is called as `module(features, key)`, with feature maps (N, h, w, C). `key` is a
    random key in training, and otherwise None. It returns positions (N, joints, 2), from -0.5 to
    0.5 across the crop, or a `Mixture`.

    The module may also have a method `decode(output)`, which returns positions (N, joints, 2) and
    confidences (N, joints). Its output may then be any pytree of arrays (N, joints, ...), and the
    loss receives that.

    Args:
        name: The name that recipes use. It may replace "heatmap", "rle" or "simcc", but no other
            built-in head.
        make: The module's class, or a function that builds it. It is called as
            `make(shape, joints, rngs)`, with the shape (h, w, C) of a feature map and the number
            of joints. Its parameters with defaults become the recipe settings `options.NAME`.

    Example:
        ```python
        from flax import nnx


        class MeanHead(nnx.Module):
            def __init__(self, shape, joints, rngs):
                self.linear = nnx.Linear(shape[-1], 2 * joints, rngs=rngs)

            def __call__(self, features, key):
                return self.linear(features.mean(axis=(1, 2))).reshape(len(features), -1, 2)


        deeppose.register_head("mean", MeanHead)
        ```
    """
    HEADS.register_plugin(name, make)
