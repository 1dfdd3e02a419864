"""Run every experiment, then regenerate the tables and plots of the docs from the results.

    python -m experiments --data DATA

It resumes when run again: it skips experiments that completed at this commit, and does not retrain
finished stages. Cost: hours with an accelerator, and days without.
"""

import subprocess
import sys

from experiments.common import get_commit, make_parser

EXPERIMENTS = (
    "lsp observer_centric near_copies flic across_datasets stage_count sigma ablation plugins "
    "from_random_weights paper_overfit confidence first_box fine_tuning everyday partial_bodies "
    "photo_pipeline video custom_datasets auto_settings head_comparison"
)


def main() -> None:
    marker_directory, commit = make_parser(__doc__).parse_args().runs / "ended", get_commit()
    marker_directory.mkdir(parents=True, exist_ok=True)
    for name in EXPERIMENTS.split():
        if not (marker_file := marker_directory / f"{name}-{commit}").exists():
            subprocess.run([sys.executable, "-m", f"experiments.{name}", *sys.argv[1:]], check=True)
            marker_file.touch()
    subprocess.run([sys.executable, "-m", "experiments.docs"], check=True)


if __name__ == "__main__":
    main()
