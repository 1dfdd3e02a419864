"""The README.md of a model on the hub, generated from its metadata.

Text from users, such as the names of joints and data sets, appears only in code spans and code
blocks, where Markdown, HTML and links have no effect.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tomli_w

from deeppose import __version__
from deeppose.models.metadata import ModelMetadata
from deeppose.networks.backbones.base import HubFile
from deeppose.utils.text import replace_unprintable

CARD_FILE = "README.md"

_FRONT_MATTER = """\
---
library_name: deeppose
pipeline_tag: {task}
tags:
- deeppose
- jax
- flax
---"""
_USAGE_BY_KIND = {
    "model": 'deeppose.predict("photo.jpg", deeppose.load_model("hf://OWNER/NAME"))',
    "localiser": 'deeppose.predict("photo.jpg", localiser="hf://OWNER/NAME")',
    "classifier": 'deeppose.classify("photo.jpg", "hf://OWNER/NAME")',
}
_TASK_BY_KIND = {
    "model": "keypoint-detection",
    "localiser": "object-detection",
    "classifier": "image-classification",
}


def render_model_card(
    metadata: Any, weight_count: int, hub_files: Sequence[HubFile], plugins: Sequence[str]
) -> str:
    """Return the card of a model, localiser or classifier that stores `weight_count` numbers.

    `hub_files` are the pretrained backbones that it starts from, and `plugins` those that it needs.
    """
    blocks = [
        _FRONT_MATTER.format(task=_TASK_BY_KIND[metadata.kind]),
        f"# A DeepPose {metadata.kind}",
        f"It has {weight_count:,} stored weights, and was saved by deeppose {__version__}.",
        "## Use",
        "With the name of this repository in place of `OWNER/NAME`:",
        f"```python\nimport deeppose\n\nresults = {_USAGE_BY_KIND[metadata.kind]}\n```",
    ]
    if plugins:
        blocks.append(f"First register the plug-ins that it needs: {_format_names(plugins)}.")
    if classes := getattr(metadata, "classes", ()):
        blocks += ["## Classes", f"In order: {_format_names(classes)}."]
    if isinstance(metadata, ModelMetadata):
        blocks += _describe_cascade(metadata)
    if hasattr(metadata, "recipe"):
        blocks += _describe_training(metadata, hub_files)
    blocks += [
        "## Limits and terms",
        "This card was generated, and states no licence. The terms of the training data and of any "
        "pretrained backbone may apply. Accuracy on other kinds of image has not been measured.",
    ]
    return "\n\n".join(blocks) + "\n"


def format_code_span(text: str) -> str:
    """Return Markdown that shows `text` literally, on one line."""
    text = replace_unprintable(text)
    delimiter = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text or not text else ""
    return f"{delimiter}{padding}{text}{padding}{delimiter}"


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(map(format_code_span, names))


def _describe_cascade(metadata: ModelMetadata) -> Iterator[str]:
    skeleton, flips = metadata.skeleton, metadata.default_options.flip_average
    yield "## Output"
    yield (
        f"A cascade of {metadata.stage_count} stage(s), {'with' if flips else 'without'} flip "
        f"averaging, predicts the {len(skeleton)} joints of {format_code_span(skeleton.name)}. "
        f"In order: {_format_names(skeleton.joints)}."
    )
    if metadata.trained_on:
        yield "## Validation scores"
        yield (
            "Training measured these on its validation images. They are not test scores, and do "
            "not reflect any later change to the weights."
        )
        rows = (
            f"| {index + 1} | {np.mean(pdj):.3f} |"
            for index, pdj in enumerate(metadata.validation_pdj)
        )
        yield "\n".join(["| stage | PDJ@0.2, mean of the joints |", "|---|---|", *rows])


def _describe_training(metadata: Any, hub_files: Sequence[HubFile]) -> Iterator[str]:
    yield "## Training"
    if metadata.trained_on:
        yield f"Data: {_format_names([source.name for source in metadata.trained_on])}."
    else:
        yield "It was trained outside `deeppose train`, so its data and scores are not recorded."
    if hub_files:
        yield f"Pretrained backbone: {_format_names([file.repository for file in hub_files])}."
    yield "The recipe's settings that differ from the defaults:"
    lines = tomli_w.dumps(metadata.recipe.to_tables(exclude_defaults=True)).splitlines()
    yield "\n".join(f"    {replace_unprintable(line)}".rstrip() for line in lines)
