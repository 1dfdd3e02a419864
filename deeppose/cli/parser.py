"""The subcommands and their arguments."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import deeppose
from deeppose.cli import commands
from deeppose.errors import ArgumentError

# The keyword arguments of `add_argument`, by flag or positional name.
Arguments = Mapping[str, Mapping[str, Any]]


class Subcommand(NamedTuple):
    handler: Callable[[argparse.Namespace], None]
    description: str
    arguments: Arguments


_DATA_HELP = "a data set or a labelling tool's project: its directory, its label file, or tfds:NAME"
_MODEL_HELP = (
    "a run directory, a model file, hf://OWNER/NAME, shipped:everyday (the default), shipped:fast "
    "or shipped:lsp"
)
_PER_DATASET_HELP = "; once for all data sets, or once for each, with 'default' for its own"
_ASSIGNMENTS: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}

_SHARED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "--data": {"required": True, "metavar": "DIR", "help": _DATA_HELP},
    "--protocol": {
        "metavar": "NAME",
        "help": "LSP: person-centric, observer-centric; FLIC: modec, modec-hips, raw; "
        "one JSON file: held-out, test-only (default: the first that applies)",
    },
    "--skeleton": {"metavar": "FILE.toml", "help": "replaces the data set's own skeleton"},
    "--recipe": {"default": "quick", "help": "quick (default), best, finetune, ... or a TOML file"},
    "--set": {
        **_ASSIGNMENTS,
        "metavar": "KEY=VALUE",
        "help": "override a setting, such as sigma=1.5",
    },
    "--plugin": {
        "action": "append",
        "type": Path,
        "metavar": "FILE.py",
        "help": "first run this file, which registers backbones, heads, losses or augmentations; "
        "repeatable",
    },
    "--json": {"action": "store_true", "help": "print one JSON value instead of tables"},
    "--force": {
        "action": "store_true",
        "help": "replace files that this command did not write, or that have changed since",
    },
    "images": {"nargs": "+", "metavar": "FILE_OR_DIR"},
    "model": {"nargs": "?", "metavar": "MODEL", "help": _MODEL_HELP},
    "--model": {"help": _MODEL_HELP},
    "--effort": {
        "metavar": "fast|balanced|full",
        "help": "one stage, two, or all and flip averaging; the default model's fast is a separate "
        "small network (default: full, but balanced when predicting with the default model)",
    },
    "--joints": {
        "metavar": "lsp|coco|all",
        "help": "which of the model's joints (default: all; the default model writes lsp, or coco "
        "with --format coco or coco-results)",
    },
    "--localiser": {
        "metavar": "RUN",
        "help": "your own detector or localiser, or hf://OWNER/NAME, for --box auto",
    },
    "--box": {
        "default": "auto",
        "metavar": "auto|image|X,Y,W,H|FILE.json",
        "help": "the initial box, or a detector's boxes as COCO JSON (default: auto)",
    },
}


def _select_arguments(*names: str) -> dict[str, dict[str, Any]]:
    return {name: _SHARED_ARGUMENTS[name] for name in names}


_LABEL_ARGUMENTS = _select_arguments("--protocol", "--skeleton")
_PREDICTION_ARGUMENTS = _select_arguments("images", "--model", "--box", "--plugin", "--force")
_TRAINING_ARGUMENTS = {
    **_select_arguments("--recipe", "--set", "--plugin"),
    "--data": _SHARED_ARGUMENTS["--data"]
    | {"action": "append", "help": f"{_DATA_HELP}; repeatable"},
    **{
        flag: options | {"action": "append", "help": options["help"] + _PER_DATASET_HELP}
        for flag, options in _LABEL_ARGUMENTS.items()
    },
}

SUBCOMMANDS = {
    "train": Subcommand(
        commands.run_train,
        "train a cascade, a detector or a localiser",
        {
            **_TRAINING_ARGUMENTS,
            "--out": {"required": True, "metavar": "RUN", "help": "a new directory for the run"},
            "--resume": {"action": "store_true", "help": "continue from the last checkpoint"},
            "--coordinator": {
                "metavar": "HOST:PORT",
                "help": "train as several processes; process 0's address",
            },
            "--processes": {
                "type": int,
                "metavar": "N",
                "help": "the number of processes (default: from Slurm or Open MPI)",
            },
            "--process": {"type": int, "metavar": "I", "help": "this process's index, from 0"},
        },
    ),
    "evaluate": Subcommand(
        commands.run_evaluate,
        "score a model, stage by stage; on LSP, by default shipped:lsp",
        {
            **_select_arguments("model", "--data", "--effort", "--joints", "--localiser"),
            **_select_arguments("--protocol", "--skeleton", "--json", "--plugin"),
            "--box": {
                "default": "given",
                "metavar": "given|auto|labels|FILE.json",
                "help": "auto also detects the instances; labels accepts boxes computed from the "
                "labels; a detector's COCO results give COCO's top-down protocol (default: given)",
            },
            "--limit": {"type": int, "metavar": "N", "help": "score only the first N test images"},
            "--by-image": {
                "action": "store_true",
                "help": "list each test image's error, the largest first",
            },
        },
    ),
    "score": Subcommand(
        commands.run_score,
        "score a file of test predictions from any method",
        {
            "predictions": {
                "type": Path,
                "metavar": "PREDICTIONS",
                "help": "a .mat, .npy or .json file",
            },
            **_select_arguments("--data", "--protocol", "--skeleton", "--json"),
        },
    ),
    "predict": Subcommand(
        commands.run_predict,
        "estimate poses in images and videos; repeat it to resume",
        {
            **_PREDICTION_ARGUMENTS,
            "images": _SHARED_ARGUMENTS["images"]
            | {
                "help": "images, videos or directories; or a camera's index, to record until Ctrl-C"
            },
            **_select_arguments("--joints", "--effort", "--localiser"),
            "--out": {"required": True, "type": Path, "metavar": "FILE.json|FILE.csv"},
            "--format": {
                "default": "records",
                "metavar": "records|coco|coco-results|map|deeplabcut",
                "help": "coco is a label file, and coco-results a submission to COCO's server "
                "(default: records)",
            },
            "--image-info": {
                "metavar": "FILE.json",
                "help": "for coco-results: a COCO file that lists the images and their ids",
            },
            "--min-confidence": {
                "type": float,
                "default": 0,
                "metavar": "P",
                "help": "drop joints whose confidence is lower",
            },
            "--draw": {"metavar": "DIR", "help": "save an overlay of each image or video here"},
            "--draw-boxes": {"action": "store_true", "help": "also draw each instance's box"},
            "--draw-scores": {"action": "store_true", "help": "also write each instance's score"},
            "--people": {
                "type": int,
                "metavar": "N",
                "help": "the maximum for each image; the main one is first",
            },
            "--stages": {"action": "store_true", "help": "write and draw each stage's pose"},
            "--fps": {
                "type": float,
                "help": "read each directory of numbered images as a video at this rate",
            },
            "--start": {
                "metavar": "TIME",
                "help": "skip a video's frames before this time, such as 90.5, 1:30.5 or 1m30s",
            },
            "--end": {"metavar": "TIME", "help": "stop before this time of the video"},
            "--stride": {"type": int, "default": 1, "metavar": "N", "help": "use every Nth frame"},
            "--smooth": {"action": "store_true", "help": "filter a video's tracks, without lag"},
        },
    ),
    "suggest": Subcommand(
        commands.run_suggest,
        "select the most uncertain and diverse frames to label next",
        {
            **_PREDICTION_ARGUMENTS,
            **_select_arguments("--localiser", "--json"),
            "--out": {"required": True, "type": Path, "metavar": "DIR", "help": "for the frames"},
            "--count": {"type": int, "default": 20, "metavar": "N", "help": "(default: 20)"},
        },
    ),
    "sweep": Subcommand(
        commands.run_sweep,
        "train a grid of settings and seeds; repeat it to resume",
        {
            **_TRAINING_ARGUMENTS,
            "--grid": {
                **_ASSIGNMENTS,
                "required": True,
                "metavar": "KEY=A,B",
                "help": "such as sigma=1,2 seed=0,1,2",
            },
            "--out": {"required": True, "metavar": "SWEEP", "help": "a directory for the sweep"},
            "--store": {
                "metavar": "DIR",
                "help": "a directory of trained stages to share (default: SWEEP/runs)",
            },
            "--dry-run": {"action": "store_true", "help": "list what would be trained, and exit"},
        },
    ),
    "report": Subcommand(
        commands.run_report,
        "make tables, figures and an HTML page",
        {
            "sources": {
                "nargs": "+",
                "metavar": "SOURCE",
                "help": "a sweep, run, model or predictions file",
            },
            **_select_arguments("--data", "--protocol", "--skeleton", "--plugin", "--force"),
            "--out": {"required": True, "type": Path, "metavar": "DIR", "help": "for the report"},
            "--baseline": {
                "metavar": "NAME",
                "help": "a row to compare with, or previous (default: the first)",
            },
            "--pivot": {
                "type": lambda text: [key.strip() for key in text.split(",")],
                "metavar": "ROWS,COLUMNS",
                "help": "two settings to tabulate, such as stages,sigma (default: the first two "
                "that are swept)",
            },
        },
    ),
    "inspect": Subcommand(
        commands.run_inspect,
        "check and draw a data set",
        {
            "data": {"metavar": "DIR", "help": _DATA_HELP},
            **_LABEL_ARGUMENTS,
            **_select_arguments("--recipe", "--set", "--json", "--force"),
            "--out": {
                "type": Path,
                "default": "inspection.png",
                "help": "the image of labelled samples (default: inspection.png)",
            },
        },
    ),
    "classify": Subcommand(
        commands.run_classify,
        "train or apply a classifier of poses",
        {
            **_PREDICTION_ARGUMENTS,
            "--classifier": {
                "metavar": "FILE",
                "help": "apply this classifier; without it, train on DIR's subdirectories",
            },
            "--out": {
                "required": True,
                "type": Path,
                "metavar": "FILE",
                "help": "the classifier, or labels as JSON",
            },
        },
    ),
    "prepare": Subcommand(
        commands.run_prepare,
        "add a data set to tensorflow-datasets",
        {
            "name": {"metavar": "lsp|lspet|flic"},
            **_select_arguments("--protocol"),
            "--source": {"help": "an archive, a directory or a URL (default: download it)"},
        },
    ),
    "export": Subcommand(
        commands.run_export,
        "write a model as one program, cropping included",
        {
            **_select_arguments("model", "--joints", "--plugin", "--force"),
            "--out": {"required": True, "metavar": "FILE.jax|FILE.onnx"},
            "--side": {
                "type": int,
                "default": 1024,
                "help": "the maximum side length of an input image (default: 1024)",
            },
        },
    ),
    "demo": Subcommand(
        commands.run_demo,
        "train and score a small cascade on synthetic figures",
        {
            **_select_arguments("--set", "--force"),
            "--out": {"metavar": "DIR", "help": "for all outputs (default: a new one in runs)"},
        },
    ),
}


class _StoreOnce(argparse.Action):
    """Rejects a second, different value for an option, where argparse would keep only the last."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        args: argparse.Namespace,
        value: Any,
        flag: Any = None,
    ) -> None:
        first_value = vars(args).setdefault("first_values", {}).setdefault(self.dest, value)
        if flag and first_value != value:
            parser.error(f"{flag} takes one value, but was given {first_value} and {value}")
        setattr(args, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}; see '{self.prog} --help'")


def build_parser() -> argparse.ArgumentParser:
    """Return a parser whose result has `command`, that command's `handler`, and its arguments."""
    parser = _Parser(prog="deeppose", description=deeppose.__doc__)
    parser.add_argument("--version", action="version", version=f"deeppose {deeppose.__version__}")
    subparsers = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, subcommand in SUBCOMMANDS.items():
        description = subcommand.description
        subparser = subparsers.add_parser(name, help=description, description=description)
        subparser.set_defaults(handler=subcommand.handler, plugin=None)
        for argument, options in subcommand.arguments.items():
            subparser.add_argument(argument, **{"action": _StoreOnce, **options})
    return parser


def collect_flags(command: str) -> dict[str, str]:
    """Return the flag of each API parameter that has one, for messages shown by `command`.

    Other subcommands' flags are included, since a hint may refer to them, unless `command` has a
    positional argument of the same name.
    """
    return {"overrides": "--set"} | {
        flag[2:].replace("-", "_"): flag
        for subcommand in SUBCOMMANDS.values()
        for flag in subcommand.arguments
        if flag.startswith("--") and flag[2:] not in SUBCOMMANDS[command].arguments
    }
