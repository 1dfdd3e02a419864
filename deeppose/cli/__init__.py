"""The command line. It imports JAX only when a command needs it."""

import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from deeppose.cli.messages import log_to_console
from deeppose.cli.parser import build_parser, collect_flags
from deeppose.errors import DeepPoseError

EXIT_INVALID_INPUT, EXIT_INTERRUPTED = 2, 130

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name may not be encodable
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # we apply our own limit
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # malformed EXIF is harmless
    with log_to_console() as formatter:
        try:
            args = build_parser().parse_args(argv)
            formatter.flags = collect_flags(args.command)
            if args.plugin:
                from deeppose.networks.plugins import load_plugins

                load_plugins(args.plugin)
            args.handler(args)
        except (DeepPoseError, OSError) as error:
            logger.error("deeppose: %s", " ".join(str(error).splitlines()))
            return EXIT_INVALID_INPUT
        except KeyboardInterrupt:
            logger.error(
                "deeppose: interrupted; to continue, repeat the command (for train, with --resume)"
            )
            return EXIT_INTERRUPTED
    return 0


def run() -> NoReturn:
    """The entry point: configure the process, call `main` and exit."""
    # Importing and tracing create many objects and little garbage. Collecting it, especially at
    # exit, would add a second to every command.
    gc.set_threshold(100_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin and delay XLA's
    logging.getLogger("deeppose").propagate = False  # absl gives the root logger a handler
    status = main()
    if status and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(status)  # at a normal exit, JAX would wait for processes that may have died
    gc.freeze()
    sys.exit(status)
