"""Generate docs/api.md from the public docstrings: `python -m tools.api_reference`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import deeppose

PAGE_PATH = Path(__file__).parents[1] / "docs/api.md"
INTRODUCTION_PATH = Path(__file__).with_name("api_introduction.md")

# The names in `deeppose.__all__`, by section. The error classes follow in a table.
SECTIONS = {
    "Prediction": "predict stream draw_poses Record Poses suggest_frames",
    "Models": "load_model create_model Model ModelOutput load_localiser Localiser export",
    "Training": "train train_localiser sweep join load_recipe Recipe demo",
    "Evaluation": "evaluate score report",
    "Data sets": "load_dataset Dataset People load_skeleton Skeleton Limb inspect prepare "
    "write_figures",
    "Pose classification": "train_classifier classify confusion Classifier",
    "Cropping and normalising": "build_pyramids crop_images compute_centre_and_size "
    "make_crop_transform normalise_points denormalise_points compute_torso_diameter "
    "compute_joint_crops",
    "Losses": "l2_loss smooth_l1_loss laplace_loss RLELoss heatmap_loss simcc_loss",
    "Metrics": "compute_pcp compute_normalised_errors compute_pdj compute_oks",
    "Plug-ins": "register_backbone register_head register_loss register_augmentation Mixture "
    "Heatmaps AxisLogits cell_centres",
    "Errors": "DeepPoseError",
}
LIST_SECTIONS = "Args", "Attributes", "Raises"
_HEADER_PATTERN = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", re.MULTILINE)


def parse_docstring(target: Any) -> dict[str, str]:
    """Return the dedented sections of a Google-style docstring. The description has the key ""."""
    description, *items = _HEADER_PATTERN.split(inspect.getdoc(target) or "")
    sections = zip(["", *items[::2]], [description, *items[1::2]], strict=True)
    return {header: textwrap.dedent(body).strip() for header, body in sections}


def parse_entries(section: str) -> dict[str, str]:
    """Return the text of each `name: text` entry of a section, joining its continuation lines."""
    entries = (entry.partition(":") for entry in re.split(r"\n(?=\S)", section) if entry)
    return {name: " ".join(text.split()) for name, _, text in entries}


def iterate_public_objects(name: str) -> Iterator[tuple[str, Any]]:
    """Yield `deeppose.<name>` and, for a class, each member whose docstring has an example."""
    yield name, (target := getattr(deeppose, name))
    for member_name, member in inspect.getmembers(target) if inspect.isclass(target) else ():
        function = getattr(member, "fget", None) or getattr(member, "func", member)  # of a property
        # A module also inherits Flax's methods.
        is_own = inspect.isroutine(function) and str(
            getattr(function, "__module__", "")
        ).startswith("deeppose")
        is_public = member_name == "__call__" or not member_name.startswith("_")
        if is_own and is_public and "Example" in parse_docstring(member):
            yield f"{name}.{member_name}", member


def get_parameters(function: Any) -> list[inspect.Parameter]:
    """Return the parameters that a caller passes, without their annotations."""
    return [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]


def render_object(name: str, target: Any) -> Iterator[str]:
    """Yield the Markdown blocks that document one function, class, method or property."""
    yield f"{'####' if '.' in name else '###'} `{name}`"
    if inspect.isfunction(target) or inspect.ismethod(target):
        signature = f"{name}{inspect.Signature(get_parameters(target))}"
        yield textwrap.fill(signature, 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
    for header, body in parse_docstring(target).items():
        if header in LIST_SECTIONS:
            yield f"**{'Arguments' if header == 'Args' else header}**"
            yield "\n".join(f"- `{key}`: {text}" for key, text in parse_entries(body).items())
        elif header in ("Returns", "Yields"):
            yield f"**{header}:** {body}"
        else:
            yield body


def render_page() -> str:
    blocks = [INTRODUCTION_PATH.read_text(encoding="utf-8").strip()]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            for qualified_name, target in iterate_public_objects(name):
                blocks += render_object(qualified_name, target)
    rows = ["| subclass | cause |", "|---|---|"]
    for error_type in deeppose.DeepPoseError.__subclasses__():
        if error_type.__name__ in deeppose.__all__:
            rows.append(f"| `{error_type.__name__}` | {error_type.__doc__} |")
    return "\n\n".join([*blocks, "\n".join(rows)]) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
