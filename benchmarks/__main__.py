"""Run the benchmarks of docs/performance.md, except `time_to_accuracy` and those that need YOLO.

    python -m benchmarks --data DATA

Needs Linux, DATA/coco256 and DATA/coco, and the `peers` and `tfds` extras.
Run nothing else at the same time. Cost: about 85 minutes on two cores.
"""

import subprocess
import sys

from experiments.common import make_parser

BENCHMARKS = (
    "command_latency scale long_video startup_latency input_pipeline compare_video "
    "compare_pytorch utilisation dispatch checkpoint_stall"
)


def main() -> None:
    make_parser(__doc__).parse_args()
    for name in BENCHMARKS.split():
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]], check=True)
    subprocess.run([sys.executable, "-m", "experiments.docs"], check=True)


if __name__ == "__main__":
    main()
