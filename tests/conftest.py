import json
import os
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import jax
import jaxtyping
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import deeppose
from deeppose.cli import main

# Every annotation in these modules, array shapes included, is checked on each call. The hook
# instruments a module as it is imported, so none of them may be imported above this line.
SHAPE_CHECKED_MODULES = [
    "geometry",
    "crops",
    "cascade",
    "networks",
    "detection",
    "evaluation.metrics",
]
jaxtyping.install_import_hook(
    [f"deeppose.{name}" for name in SHAPE_CHECKED_MODULES],
    # With the numeric tower of PEP 484, an int is a valid float.
    "beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))",
)

# Four simulated devices, for the tests that request them; the others run on one.
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(scope="session", autouse=True)
def single_device_default():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "local_device_count", lambda: 1)
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_compilation_cache(tmp_path_factory):
    from deeppose.runtime.devices import tune_process

    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers' directories have a common parent
        directory = directory.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEEPPOSE_CACHE", str(directory / "cache"))
        tune_process()
        yield


@pytest.fixture(scope="session")
def real_data_directory():
    if not (directory := os.environ.get("DEEPPOSE_TEST_DATA")):
        pytest.skip("DEEPPOSE_TEST_DATA is not set to the directory of real data")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def synthetic_directory(tmp_path_factory):
    """A data set of 62 synthetic images in LSP's format."""
    return deeppose.write_figures(tmp_path_factory.mktemp("figures"), count=62)


@pytest.fixture(scope="session")
def tiny_overrides():
    """Overrides with which the demo recipe trains in a few seconds."""
    return {
        "stages": 2,
        "steps": 6,
        "check_every": 3,
        "batch": 4,
        "size": 16,
        "depth": 1,
        "optimiser": "adam",
        "learning_rate": 0.01,
    }


@pytest.fixture(scope="session")
def run_directory(tmp_path_factory, synthetic_directory, tiny_overrides):
    """A finished run of the demo recipe with `tiny_overrides`."""
    directory = tmp_path_factory.mktemp("run")
    deeppose.train("demo", synthetic_directory, directory, tiny_overrides)
    return directory


@pytest.fixture(scope="session")
def finished_sweep(tmp_path_factory, synthetic_directory, tiny_overrides):
    """A sweep's directory and trials. The last trial has the settings of `run_directory`."""
    directory, grid = tmp_path_factory.mktemp("sweep"), {"sigma": [1.0, 1.5]}
    return directory, deeppose.sweep("demo", synthetic_directory, directory, grid, tiny_overrides)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def save_image(tmp_path):
    """A function that saves an array as an image file and returns its path."""

    def save_pixels(pixels, name="image.png"):
        Image.fromarray(np.asarray(pixels, np.uint8)).save(tmp_path / name)
        return tmp_path / name

    return save_pixels


@pytest.fixture
def run_cli(capsys):
    """A function that runs a command, asserts its success and returns its standard output."""

    def run_command(*argv):
        status = main([str(argument) for argument in argv])
        captured = capsys.readouterr()
        assert status == 0, captured.err
        return captured.out

    return run_command


@pytest.fixture
def run_failing_cli(capsys):
    """A function that runs a command, asserts exit status 2 and returns the one error line."""

    def run_command(*argv):
        capsys.readouterr()
        assert main([str(argument) for argument in argv]) == 2
        captured = capsys.readouterr()
        assert captured.out == ""
        (error_line,) = (line for line in captured.err.splitlines() if line and "%|" not in line)
        return error_line

    return run_command


@pytest.fixture
def launch_cli():
    """A function that starts a command in a subprocess, which is killed when the test ends."""
    processes = []

    def start_process(*argv):
        command = [sys.executable, "-m", "deeppose", *map(str, argv)]
        # If this process ignores SIGINT, the child would inherit that.
        original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        signal.signal(signal.SIGINT, original_handler)
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def make_train_argv(synthetic_directory):
    """A function that returns the arguments that start or resume a run of the demo recipe."""

    def make_argv(out, settings):
        assignments = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        paths = "--data", str(synthetic_directory), "--out", str(out)
        return ["train", "--recipe", "demo", *paths, "--resume", "--set", *assignments]

    return make_argv


@pytest.fixture
def assert_same_weights():
    def compare_weights(*run_directories):
        paths = (directory / "model.safetensors" for directory in run_directories)
        np.testing.assert_equal(*map(safetensors.numpy.load_file, paths))

    return compare_weights


@pytest.fixture
def write_video(tmp_path):
    """A function that encodes arrays as a video, at 25 fps or at `times` in milliseconds."""

    def encode_frames(frames, name="clip.mp4", times=None, rotation=0, **options):
        with av.open(str(tmp_path / name), "w", options=options) as container:
            stream = container.add_stream("libx264", 25, {"crf": "5", "preset": "ultrafast"})
            codec = stream.codec_context
            (codec.height, codec.width), codec.time_base = frames[0].shape[:2], Fraction(1, 1000)
            if rotation:
                stream.set_display_rotation(rotation)
            for frame_index, pixels in enumerate(frames):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels, np.uint8))
                frame.pts = times[frame_index] if times else 40 * frame_index
                frame.time_base = codec.time_base
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return tmp_path / name

    return encode_frames
