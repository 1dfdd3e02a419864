"""Randomly corrupted and malicious input files either load or raise `DeepPoseError`."""

import io
import json
import os
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import scipy.io

import deeppose
from deeppose import DeepPoseError

ROUND_COUNT = int(os.environ.get("DEEPPOSE_TEST_ROUNDS", 100))
EDGE_CASE_NUMBERS = [-1, 0, 10**9, 10**400, 1e308, float("nan")]
EDGE_CASE_VALUES = [None, True, *EDGE_CASE_NUMBERS, "", "../x", "a\0", [], [[]], {}]


def mutate_bytes(content, rng):
    offset, content = rng.integers(min(len(content), rng.choice([400, 10**9]))), bytearray(content)
    replacement = rng.bytes(rng.choice([0, 1, 1, 4]))
    content[offset : offset + rng.choice([0, 1, 1, 1, 4, 10**9])] = replacement
    return bytes(content)


def mutate_json(value, rng, depth=0):
    """Replace, delete or duplicate one random element at any depth of a JSON value."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.08 * depth:
        return EDGE_CASE_VALUES[rng.integers(len(EDGE_CASE_VALUES))]
    value = value.copy()
    key = list(value if isinstance(value, dict) else range(len(value)))[rng.integers(len(value))]
    if (uniform_sample := rng.random()) < 0.08:
        del value[key]
    elif uniform_sample < 0.16 and isinstance(value, list):
        value.append(value[key])
    else:
        value[key] = mutate_json(value[key], rng, depth + 1)
    return value


def assert_handles_corrupt_input(path, versions, load):
    """Call `load` with each of `versions` at `path`. Some must raise, and only `DeepPoseError`."""
    error_count = 0
    for content in versions:
        path.write_bytes(content)
        try:
            load()
        except DeepPoseError:
            error_count += 1
    assert error_count


def load_and_score(source):
    dataset = deeppose.load_dataset(source)
    deeppose.score(dataset.get_test_instances().poses + 1, dataset)


@pytest.mark.parametrize("name", ["coco", "mpii", "tennis"])
def test_corrupt_json_labels(real_data_directory, tmp_path, rng, name):
    content = json.loads(max((real_data_directory / f"{name}-sample").glob("*.json")).read_bytes())
    versions = (json.dumps(mutate_json(content, rng)).encode() for _ in range(3 * ROUND_COUNT))
    path = tmp_path / "labels.json"
    assert_handles_corrupt_input(path, versions, lambda: load_and_score(path))


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("name", ["lsp/joints.mat", "flic-sample/examples.mat"])
def test_corrupt_matlab_labels(real_data_directory, tmp_path, rng, name, compressed):
    content = scipy.io.loadmat(real_data_directory / name)
    variables = {key: value for key, value in content.items() if key[0] != "_"}
    scipy.io.savemat(buffer := io.BytesIO(), variables, do_compression=compressed)
    versions = (mutate_bytes(buffer.getvalue(), rng) for _ in range(ROUND_COUNT))
    assert_handles_corrupt_input(
        tmp_path / name.split("/")[1], versions, lambda: load_and_score(tmp_path)
    )


def test_corrupt_predictions(synthetic_directory, tmp_path, rng):
    dataset = deeppose.load_dataset(synthetic_directory)
    np.save(array := io.BytesIO(), dataset.test.poses)
    versions = (mutate_bytes(array.getvalue(), rng) for _ in range(ROUND_COUNT))
    path = tmp_path / "poses.npy"
    assert_handles_corrupt_input(path, versions, lambda: deeppose.score(path, dataset))
    records = [
        {"file_name": file.name, "keypoints": pose.ravel().tolist(), "bbox": [0, 0, 9, 9]}
        for file, pose in zip(dataset.test.files, dataset.test.poses, strict=True)
    ]
    versions = (json.dumps(mutate_json(records, rng)).encode() for _ in range(ROUND_COUNT))
    path = tmp_path / "poses.json"
    assert_handles_corrupt_input(path, versions, lambda: deeppose.score(path, dataset))


def test_corrupt_models(run_directory, synthetic_directory, tmp_path, rng):
    with safetensors.safe_open(run_directory / "model.safetensors", "numpy") as file:
        metadata, weights = json.loads(file.metadata()["deeppose"]), file.get_tensors()
    content = (run_directory / "model.safetensors").read_bytes()
    path = tmp_path / "model.safetensors"
    texts = (json.dumps(mutate_json(metadata, rng)) for _ in range(ROUND_COUNT))
    versions = [safetensors.numpy.save(weights, {"deeppose": text}) for text in texts]
    versions += [mutate_bytes(content, rng) for _ in range(ROUND_COUNT // 4)]

    def load_and_predict():
        model = deeppose.load_model(path)
        if rng.random() < 0.15:  # since each takes a second
            image = synthetic_directory / "images/im0001.jpg"
            # A valid change can raise the detection threshold, so that "auto" detects nothing.
            (record,) = deeppose.predict(image, model) or deeppose.predict(image, model, "image")
            assert np.isfinite(record["keypoints"]).all()

    assert_handles_corrupt_input(path, versions, load_and_predict)


class PicklePayload:
    """Creates the file `path` if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled_or_imported(
    run_directory, synthetic_directory, run_failing_cli, tmp_path
):
    payload, data = PicklePayload(tmp_path / "executed"), ("--data", synthetic_directory)
    (tmp_path / "model.pt").write_bytes(pickle.dumps(payload))
    np.save(tmp_path / "poses.npy", np.array([payload]), allow_pickle=True)
    assert "model.pt" in run_failing_cli("evaluate", tmp_path / "model.pt", *data)
    assert "poses.npy" in run_failing_cli("score", tmp_path / "poses.npy", *data)

    copy = shutil.copytree(run_directory, tmp_path / "run")
    np.savez(copy / "validation.npz", files=np.array([payload]))
    with pytest.raises(DeepPoseError, match=r"validation\.npz"):
        deeppose.report(copy, synthetic_directory, tmp_path / "report")

    (tmp_path / "module.py").write_text(f"open({str(payload.path)!r}, 'w')")
    with safetensors.safe_open(run_directory / "model.safetensors", "numpy") as file:
        text = file.metadata()["deeppose"].replace("resnet-mini", str(tmp_path / "module.py"))
        safetensors.numpy.save_file(file.get_tensors(), copy / "m", {"deeppose": text})
    assert "module.py" in run_failing_cli("evaluate", copy / "m", *data)
    assert not payload.path.exists()


@pytest.mark.parametrize("archive_type", ["zip", "tar", "link"])
def test_archive_writes_nothing_outside_extraction_directory(tmp_path, monkeypatch, archive_type):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(scratch))
    monkeypatch.setenv("TFDS_DATA_DIR", str(scratch))
    names, archive = ["../../../escaped", str(tmp_path / "escaped")], tmp_path / "archive"
    if archive_type == "zip":
        with zipfile.ZipFile(archive, "w") as file:
            for name in names:
                file.writestr(name, "")
    else:
        symlink = tarfile.TarInfo("link")
        symlink.type, symlink.linkname = tarfile.SYMTYPE, str(tmp_path)
        entries = [symlink, tarfile.TarInfo("link/escaped")]
        with tarfile.open(archive, "w") as file:
            for entry in entries if archive_type == "link" else map(tarfile.TarInfo, names):
                file.addfile(entry)
    with pytest.raises(DeepPoseError):
        deeppose.prepare("lsp", archive)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["archive", "scratch"]
