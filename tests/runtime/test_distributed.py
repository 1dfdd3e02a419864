import socket
import time

import numpy as np
import pytest

import deeppose
from deeppose.training.run import read_log


@pytest.fixture
def launch_two_processes(launch_cli, make_train_argv):
    # On CPUs, JAX's collectives listen at the address that the host name resolves to.
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("this host's name is not a loopback address")

    def launch_job(out, overrides):
        with socket.create_server(("127.0.0.1", 0)) as server:  # to find a free port
            flags = "--coordinator", f"127.0.0.1:{server.getsockname()[1]}", "--processes", 2
        argv = *make_train_argv(out, overrides), *flags
        return [launch_cli(*argv, "--process", index) for index in range(2)]

    return launch_job


def read_losses(run_directory):
    return [entry["loss"] for entry in read_log(run_directory) if "loss" in entry]


@pytest.mark.slow
def test_two_processes_resume_and_train_like_one(
    launch_two_processes, run_directory, synthetic_directory, tiny_overrides, tmp_path
):
    deeppose.train("demo", synthetic_directory, tmp_path, tiny_overrides | {"stages": 1})
    (tmp_path / "model.safetensors").unlink()  # so that the job resumes from step 3
    (tmp_path / "checkpoints/stage1-step6").rename(tmp_path / "checkpoints/stage1-step6.tmp")
    for process in launch_two_processes(tmp_path, tiny_overrides):
        stderr_text = process.communicate(timeout=150)[1]
        assert process.returncode == 0, stderr_text
    np.testing.assert_allclose(read_losses(tmp_path), read_losses(run_directory), rtol=0.01)
    actual, expected = (
        deeppose.predict(synthetic_directory / "images/im0001.jpg", model, "image")[0]
        for model in (tmp_path, run_directory)
    )
    np.testing.assert_allclose(actual["keypoints"], expected["keypoints"], atol=0.5)


def test_killed_worker_ends_job_with_checkpoint(launch_two_processes, tiny_overrides, tmp_path):
    overrides = tiny_overrides | {"steps": 10**6, "check_every": 10**6}
    coordinator, worker = launch_two_processes(tmp_path, overrides)
    while coordinator.poll() is None and not read_log(tmp_path):
        time.sleep(0.02)
    worker.kill()
    stderr_text = coordinator.communicate(timeout=30)[1]
    assert coordinator.returncode == 2 and "Traceback" not in stderr_text
    assert "another process" in stderr_text.splitlines()[-1]
    (checkpoint,) = tmp_path.glob("checkpoints/*")
    assert int(checkpoint.name.removeprefix("stage1-step")) >= read_log(tmp_path)[-1]["step"]


def test_cli_rejects_missing_or_malformed_coordinator(
    run_failing_cli, make_train_argv, tiny_overrides, tmp_path
):
    argv = make_train_argv(tmp_path, tiny_overrides)
    assert "--coordinator" in run_failing_cli(*argv, "--process", 0)
    assert "HOST:PORT" in run_failing_cli(*argv, "--coordinator", "127.0.0.1")
