"""Write the directory of the current format: python tests/stored/make.py"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import deeppose
from deeppose.models.migrations.model_files import BASE_FORMAT_VERSION
from deeppose.models.serialisation import MODEL_FILE
from deeppose.training.run import LOCK_FILE, RUN_FORMAT, Run
from deeppose.utils.outputs import MANIFEST_DIRECTORY

STORED_DIRECTORY = Path(__file__).resolve().parent
RECIPE_PATH = STORED_DIRECTORY / "format-1/run/recipe.toml"
IMAGE_NAME = "figures/images/im0010.jpg"
LAST_CHECKPOINT = 2, 3  # the stage number and the step at which the run is interrupted


def write_format_directory(directory):
    directory.mkdir()  # fails if it exists, since a released format is never rewritten
    data_directory = deeppose.write_figures(directory / "figures", count=10)
    with tempfile.TemporaryDirectory() as complete_run:
        deeppose.train(RECIPE_PATH, data_directory, complete_run)
        model_path = shutil.copy(Path(complete_run, MODEL_FILE), directory)
    (record,) = deeppose.predict(directory / IMAGE_NAME, model_path, "image")
    (directory / "poses.json").write_text(json.dumps([record | {"file_name": IMAGE_NAME}]) + "\n")

    save_checkpoint = Run.save_checkpoint

    def save_and_interrupt(run, stage_number, step, state):
        save_checkpoint(run, stage_number, step, state)
        if (stage_number, step) == LAST_CHECKPOINT:
            raise KeyboardInterrupt

    # Relative paths, so that the run records no absolute path.
    with (
        contextlib.chdir(directory),
        mock.patch.object(Run, "save_checkpoint", save_and_interrupt),
        contextlib.suppress(KeyboardInterrupt),
    ):
        deeppose.train(RECIPE_PATH, "figures", "run")
    (directory / "run" / LOCK_FILE).unlink(missing_ok=True)
    for checkpoint in directory.glob("run/checkpoints/stage1-*"):
        shutil.rmtree(checkpoint)
    for marker_file in directory.rglob("commit_success.txt"):  # Orbax writes an absolute path there
        marker_file.write_text(marker_file.read_text().replace(f"{directory}/", ""))
    shutil.rmtree(data_directory / MANIFEST_DIRECTORY)


if __name__ == "__main__":
    write_format_directory(STORED_DIRECTORY / f"format-{max(BASE_FORMAT_VERSION, RUN_FORMAT)}")
