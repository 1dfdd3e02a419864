import os
import subprocess
import sys
from pathlib import Path

HOST_SCRIPT = """import ctypes, gc, logging, os, pathlib, sys, warnings
import jax, numpy

def get_settings():
    return dict(jax.config.values), warnings.showwarning, gc.get_threshold(), dict(os.environ)

class Library(ctypes.CDLL):
    def mallopt(self, *option):
        sys.exit(f"mallopt{option} was called")

ctypes.CDLL = Library
jax.devices()
original_settings = get_settings()
import deeppose
for model in (sys.argv[1], deeppose.load_model(sys.argv[1])):
    assert deeppose.predict(sys.argv[2], model, "image")
assert get_settings() == original_settings

deeppose.train  # imports Grain and Orbax
from deeppose.training.checkpoints import Checkpoints
checkpoints, state = Checkpoints(pathlib.Path(sys.argv[3])), {"kernel": numpy.ones(2)}
checkpoints.save_state(1, 5, state)
assert checkpoints.restore_state(1, state)[0] == 5
assert not logging.root.handlers"""


def test_prediction_and_checkpoints_preserve_host_process_settings(synthetic_directory, tmp_path):
    model = Path(__file__).parents[1] / "stored/format-1/model.safetensors"
    image = synthetic_directory / "images/im0001.jpg"
    command = [sys.executable, "-c", HOST_SCRIPT, model, image, tmp_path]
    environment = {name: value for name, value in os.environ.items() if "COMPILATION" not in name}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
