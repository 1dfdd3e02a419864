"""Atomic writes, locks and manifests: no command replaces a file that it did not write."""

import hashlib
import os
import shutil
import stat
import time

import pytest
from PIL import Image

import deeppose
from deeppose import OutputError
from deeppose.models.loading import BUNDLED_PATHS, FAST_MODEL
from deeppose.utils.files import lock_output, open_atomic_write
from deeppose.utils.outputs import MANIFEST_DIRECTORY, OutputEntry, OutputManifest


def check_output(path, command="predict", **options):
    """Check `path` as a new job would."""
    OutputManifest(command, path.parent, **options).check_outputs([path])


def test_only_unchanged_output_of_same_command_is_replaceable(tmp_path):
    path = tmp_path / "original" / "poses.json"
    for content in (b"first", b"second"):
        check_output(path)
        OutputManifest("predict", path.parent).write_output(path, content)
    path = path.parent.rename(tmp_path / "moved") / path.name
    check_output(path)
    with pytest.raises(OutputError, match="predict"):
        check_output(path, "classify")
    with pytest.raises(OutputError, match="input"):
        check_output(path, force=True, inputs=[None, str(path)])

    path.write_bytes(b"Second")
    with pytest.raises(OutputError, match=r"changed.*`force=True`"):
        check_output(path)
    OutputManifest("predict", path.parent).remove_output(path)
    assert path.read_bytes() == b"Second"
    check_output(path, force=True)
    path.write_bytes(b"")
    check_output(path)


def test_output_tree_has_one_manifest_that_tolerates_truncated_line(tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "nested" / "line\nbreak é.png"]
    manifest_path = tmp_path / MANIFEST_DIRECTORY / "predict.jsonl"
    for path in paths:
        OutputManifest("predict", tmp_path).write_output(path, b"pixels", owner="job")
        with manifest_path.open("a") as file:
            file.write('["truncated", "0a')
    manifest = OutputManifest("predict", tmp_path)
    assert list(map(manifest.find_entry, paths)) == [OutputEntry("predict", "job")] * 2
    assert list(tmp_path.rglob(f"{MANIFEST_DIRECTORY}/*")) == [manifest_path]


@pytest.mark.parametrize(
    "record_name",
    [
        f"{MANIFEST_DIRECTORY}/nested/poses.json.sha256",
        f"nested/{MANIFEST_DIRECTORY}/poses.json.sha256",
    ],
)
def test_record_of_earlier_release_is_recognised(tmp_path, record_name):
    path, record_path = tmp_path / "nested/poses.json", tmp_path / record_name
    for directory in (path.parent, record_path.parent):
        directory.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"[]")
    record_path.write_text(f"\n{hashlib.sha256(b'[]').hexdigest()} predict\n")
    OutputManifest("predict", tmp_path).check_outputs([path])


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_replaced_file_keeps_its_permissions(tmp_path, mode):
    (path := tmp_path / "poses.json").write_text("old")
    path.chmod(mode)
    os.utime(path, (0, 0))
    with open_atomic_write(path) as temporary_path:
        temporary_path.write_text("new")
        assert not temporary_path.stat().st_mode & 0o077
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)
    assert path.stat().st_mtime > time.time() - 600


def test_force_never_replaces_a_link_to_an_input_or_a_file_of_an_input_directory(tmp_path):
    (source := tmp_path / "run.json").write_text("mine")
    (tmp_path / "hard.json").hardlink_to(source)
    (tmp_path / "soft.json").symlink_to(source)
    for name, item in (("hard.json", source), ("soft.json", source), ("run.json", tmp_path)):
        with pytest.raises(OutputError, match="also an input"):
            check_output(tmp_path / name, force=True, inputs=[item])
    OutputManifest("predict", tmp_path).write_output(output_path := tmp_path / "poses.json", b"[]")
    output_path.write_text("edited")
    check_output(output_path, force=True, inputs=[tmp_path])


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("inspect {data} --out {path}", "data/labeled-data/v/img0.png"),
        ("inspect {data} --out {path}", "data/labeled-data/v/unlabelled.png"),
        ("classify {data} --model {run} --out {path}", "run/model.safetensors"),
        ("classify {path} --classifier any --out {path}", "data/image.json"),
        ("predict {data} --model {run} --out {path}", "run/run.json"),
        ("predict {data}/a.jpg {path} --draw {data} --out {run}/p.json", "data/a.jpg.pose.jpg"),
    ],
)
def test_force_never_replaces_an_input(run_failing_cli, tmp_path, command, name):
    data, run_directory, path = tmp_path / "data", tmp_path / "run", tmp_path / name
    (image_directory := data / "labeled-data/v").mkdir(parents=True)
    rows = [f"labeled-data,v,img{index}.png,1,2" for index in range(6)]
    header = ["scorer,,,me,me", "bodyparts,,,nose,nose", "coords,,,x,y"]
    (image_directory / "CollectedData_me.csv").write_text("\n".join(header + rows))
    for file in (*(image_directory / f"img{index}.png" for index in range(6)), data / "a.jpg"):
        Image.new("RGB", (8, 8)).save(file)
    run_directory.mkdir()
    shutil.copy(BUNDLED_PATHS[FAST_MODEL], run_directory / "model.safetensors")
    if not path.exists():
        Image.new("RGB", (8, 8)).save(path, "PNG")
    expected = path.read_bytes()
    arguments = (
        argument.format(data=data, run=run_directory, path=path) for argument in command.split()
    )
    assert "also an input" in run_failing_cli(*arguments, "--force")
    assert path.read_bytes() == expected


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("predict {data}/images", "poses.csv"),
        ("classify {data}/images --classifier any", "labels.json"),
        ("classify {data}", "classifier.safetensors"),
        ("inspect {data}", "grid.png"),
        ("export", "model.jax"),
    ],
)
def test_concurrent_job_on_same_output_is_rejected(
    run_failing_cli, synthetic_directory, tmp_path, command, name
):
    arguments = (argument.format(data=synthetic_directory) for argument in command.split())
    with lock_output(tmp_path / name):
        assert "another job is writing" in run_failing_cli(
            *arguments, "--out", tmp_path / name, "--force"
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("predict {images} --out {out}/labels.json", "labels.json"),
        ("predict {images} --out {out}/poses.json", "poses.skipped.txt"),
        ("predict {images} --out {out}/poses.json --draw {out}", "im0062.jpg.pose.jpg"),
        ("classify {images} --classifier any --out {out}/labels.json", "labels.json"),
        ("classify {images} --out {out}/model.safetensors", "model.safetensors"),
        ("inspect {images} --out {out}/photo.png", "photo.png"),
        ("export --out {out}/model.jax", "model.jax"),
        ("demo --out {out}", "stages.png"),
    ],
)
def test_unrecorded_file_is_rejected_before_any_work(
    run_failing_cli, synthetic_directory, tmp_path, command, name
):
    (user_path := tmp_path / name).write_text("mine")
    line = run_failing_cli(
        *(
            argument.format(images=synthetic_directory / "images", out=tmp_path)
            for argument in command.split()
        )
    )
    assert str(user_path) in line and "--force" in line
    assert (list(tmp_path.iterdir()), user_path.read_text()) == ([user_path], "mine")


def test_forced_output_is_recorded_for_the_next_run(run_cli, synthetic_directory, tmp_path):
    (image_path := tmp_path / "grid.png").write_text("mine")
    for options in (["--force"], []):
        run_cli("inspect", synthetic_directory, "--recipe", "demo", "--out", image_path, *options)
        assert image_path.read_bytes().startswith(b"\x89PNG")


def test_write_figures_preserves_modified_image(tmp_path):
    for seed in (0, 1):
        deeppose.write_figures(tmp_path, 2, seed)
    first, second = sorted((tmp_path / "images").iterdir())
    shutil.copy(first, second)
    with pytest.raises(OutputError, match=r"im0002\.jpg"):
        deeppose.write_figures(tmp_path, 2)
    assert first.read_bytes() == second.read_bytes()
    deeppose.write_figures(tmp_path, 2, force=True)
    assert first.read_bytes() != second.read_bytes()
