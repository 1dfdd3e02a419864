"""After any interruption or fault, resuming a run gives the weights of an uninterrupted run."""

import functools
import multiprocessing
import resource
import shutil
import signal
import time
from contextlib import contextmanager, suppress

import pytest

import deeppose
from deeppose import DataError, MediaError, OutputError
from deeppose.cli import main
from deeppose.training.run import Run, read_log
from deeppose.training.step import Trainer

KILL_COUNT = 30
PHASE_PROBABILITIES = {"starting": 0.2, "training": 0.3, "saving": 0.35, "between stages": 0.15}
MAX_KILL_DELAYS = {"starting": 0.7, "training": 0.3, "saving": 0.01, "between stages": 0.004}


@pytest.fixture
def resume_run(synthetic_directory, tiny_overrides, tmp_path):
    """A function that starts or resumes, in `tmp_path`, a run with `run_directory`'s settings."""
    arguments = "demo", synthetic_directory, tmp_path, tiny_overrides
    return functools.partial(deeppose.train, *arguments, resume=True)


@pytest.fixture
def first_stage_directory(finished_sweep, tmp_path):
    """A copy, in `tmp_path`, of a finished run of only the first stage of `run_directory`."""
    sweep_directory, trials = finished_sweep
    (source,) = set(sweep_directory.glob("runs/[!.]*")) - {trial.run for trial in trials}
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    (tmp_path / "recipe.toml").unlink()  # a sweep resets the settings that stage 1 does not use
    return tmp_path


def get_modification_time(path):
    return path.exists() and path.stat().st_mtime_ns


def make_phase_predicate(phase, run_directory):
    """Return a function that is true once a job that starts now has reached `phase`."""
    validation_path = run_directory / "validation.npz"
    validation_time = get_modification_time(validation_path)
    entry_count = len(read_log(run_directory))
    stale_checkpoints = set(run_directory.glob("checkpoints/*tmp*"))
    return {
        "starting": lambda: True,
        "training": lambda: len(read_log(run_directory)) != entry_count,
        "saving": lambda: set(run_directory.glob("checkpoints/*tmp*")) - stale_checkpoints,
        "between stages": lambda: get_modification_time(validation_path) != validation_time,
    }[phase]


@pytest.mark.slow
def test_thirty_random_sigkills_do_not_change_the_weights(
    tiny_overrides, make_train_argv, assert_same_weights, tmp_path, rng
):
    settings = tiny_overrides | {"check_every": 2}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["deeppose.cli", "deeppose.training.train_cascade", "scipy.io"])
    reference_directory, run_directory = tmp_path / "reference", tmp_path / "killed"
    # Not in this process, whose simulated devices change how XLA divides its sums among threads.
    job = context.Process(target=main, args=[make_train_argv(reference_directory, settings)])
    job.start()
    job.join()

    kills, finished_run_count = [], 0
    while len(kills) < KILL_COUNT or run_directory.exists():
        job = context.Process(target=main, args=[make_train_argv(run_directory, settings)])
        phase = rng.choice(list(PHASE_PROBABILITIES), p=list(PHASE_PROBABILITIES.values()))
        has_reached_phase = make_phase_predicate(phase, run_directory)
        job.start()
        if len(kills) < KILL_COUNT:
            while job.is_alive() and not has_reached_phase():
                time.sleep(0.001)
            time.sleep(rng.uniform(0, MAX_KILL_DELAYS[phase]))
            job.kill()
        job.join()
        if job.exitcode == -signal.SIGKILL:
            kills.append((phase, any(run_directory.glob("checkpoints/*tmp*"))))
        else:
            assert job.exitcode == 0
            assert_same_weights(run_directory, reference_directory)
            assert not any(run_directory.glob(".*.part"))
            shutil.rmtree(run_directory)
            finished_run_count += 1
    assert finished_run_count and {phase for phase, _ in kills} == set(PHASE_PROBABILITIES)
    assert ("saving", True) in kills


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_checkpoint_at_current_step(
    run_directory, resume_run, assert_same_weights, tmp_path, signal_number, monkeypatch
):
    run_step, checkpoints_at_delivery = Trainer.run_step, []

    def raise_signal_at_step_4(trainer, images, batch, step):
        if step == 4 and not checkpoints_at_delivery:
            signal.raise_signal(signal_number)
        return run_step(trainer, images, batch, step)

    def record_checkpoints(*_):
        checkpoints_at_delivery.extend(sorted(path.name for path in tmp_path.glob("checkpoints/*")))

    monkeypatch.setattr(Trainer, "run_step", raise_signal_at_step_4)
    original_handler = signal.signal(signal_number, record_checkpoints)
    try:
        with pytest.raises(KeyboardInterrupt):
            resume_run()
    finally:
        signal.signal(signal_number, original_handler)
    assert checkpoints_at_delivery == ["stage1-step3", "stage1-step4"]
    resume_run()
    assert_same_weights(tmp_path, run_directory)


@pytest.mark.parametrize(
    ("signal_number", "exit_status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)]
)
def test_cli_saves_checkpoint_and_exits_on_signal(
    launch_cli, make_train_argv, tiny_overrides, tmp_path, signal_number, exit_status
):
    settings = tiny_overrides | {"stages": 1, "steps": 10**6, "check_every": 10**6}
    job = launch_cli(*make_train_argv(tmp_path, settings))
    while job.poll() is None and not read_log(tmp_path):
        time.sleep(0.02)
    job.send_signal(signal_number)
    _, stderr_text = job.communicate()
    assert job.returncode == exit_status
    assert "--resume" in stderr_text and "Traceback" not in stderr_text
    (checkpoint,) = tmp_path.glob("checkpoints/*")
    assert f"saved at step {checkpoint.name.removeprefix('stage1-step')};" in stderr_text


@contextmanager
def limit_file_size(max_bytes):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize(
    ("method_name", "file_name"), [("save_checkpoint", "stage2-step3"), ("save_model", "model")]
)
def test_full_disk_loses_no_saved_progress(
    run_directory, first_stage_directory, resume_run, assert_same_weights, method_name, file_name
):
    save = getattr(Run, method_name)

    def save_to_full_disk(run, *args):
        with limit_file_size(1000):
            save(run, *args)
            with suppress(OutputError):  # the training loop must notice a background write's error
                run.wait_for_checkpoint()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, method_name, save_to_full_disk)
        with pytest.raises(OutputError, match=f"{file_name}.*resume"):
            resume_run()
    assert len(deeppose.load_model(first_stage_directory).cascade.stages) == 1
    resume_run()
    assert_same_weights(first_stage_directory, run_directory)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_damaged_files_are_reported_and_recomputed(
    run_directory, first_stage_directory, resume_run, assert_same_weights, caplog
):
    directory = first_stage_directory
    truncate_file(directory / "validation.npz")
    first_stage_model = (directory / "model.safetensors").read_bytes()
    resume_run()
    assert "validation.npz" in caplog.text

    caplog.clear()
    (directory / "model.safetensors").write_bytes(first_stage_model)  # as if stopped before saving
    paths = [path for path in directory.glob("checkpoints/stage2-step6/**/*") if path.is_file()]
    truncate_file(max(paths, key=lambda path: path.stat().st_size))
    resume_run()
    assert "stage2-step6 cannot be read" in caplog.text and "stage 2, step 3" not in caplog.text
    assert any(directory.glob("checkpoints/unread-*-stage2-step6"))
    assert_same_weights(directory, run_directory)


def test_missing_or_changed_image_loses_no_steps(
    run_directory, synthetic_directory, tiny_overrides, assert_same_weights, tmp_path, monkeypatch
):
    data, out = shutil.copytree(synthetic_directory, tmp_path / "data"), tmp_path / "run"
    run_step = Trainer.run_step

    def move_images_at_step_3(trainer, images, batch, step):
        if step == 3:
            (data / "images").rename(data / "moved")
        return run_step(trainer, images, batch, step)

    with monkeypatch.context() as patch, pytest.raises(MediaError, match=r"im\d+\.jpg"):
        patch.setattr(Trainer, "run_step", move_images_at_step_3)
        deeppose.train("demo", data, out, tiny_overrides)
    assert (out / "checkpoints/stage1-step3").exists()

    (data / "moved").rename(data / "images")
    shutil.copy(data / "images/im0002.jpg", data / "images/im0001.jpg")
    with pytest.raises(DataError, match="other data"):
        deeppose.train("demo", data, out, tiny_overrides, resume=True)
    deeppose.train("demo", synthetic_directory, out, tiny_overrides, resume=True)
    assert_same_weights(out, run_directory)
