import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import deeppose
from deeppose.runtime import caches, compilation


@pytest.fixture
def trace_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DEEPPOSE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/programs"


@pytest.fixture
def image_path(synthetic_directory):
    return synthetic_directory / "images/im0001.jpg"


def test_cached_trace_needs_no_module_and_survives_corruption(
    run_directory, image_path, trace_directory, monkeypatch
):
    expected = deeppose.predict(image_path, run_directory, "image")
    with monkeypatch.context() as patch:
        patch.delattr(compilation, "CompiledModule")
        assert deeppose.predict(image_path, run_directory, "image") == expected
    for index, entry in enumerate(sorted(trace_directory.iterdir())):  # truncate, empty or modify
        content = entry.read_bytes()
        entry.write_bytes([content[:100], b"", content[:9] + b"?" + content[10:]][index % 3])
    assert deeppose.predict(image_path, run_directory, "image") == expected


def test_cache_distinguishes_models_saved_at_one_path(run_directory, image_path, tmp_path):
    path, model = tmp_path / "model", deeppose.load_model(run_directory).first(1)
    poses = []
    for _ in range(2):
        model.save(path)
        poses.append(deeppose.predict(image_path, path, "image")[0]["keypoints"])
        model.cascade.stages[0].head.output_projection.bias[...] += 0.1
    assert np.abs(np.subtract(*poses)).max() > 1


def test_weights_edited_in_memory_bypass_cache(run_directory, image_path):
    model = deeppose.load_model(run_directory)
    model.cascade.stages[0].head.output_projection.bias[...] += 0.1
    edited_records = deeppose.predict(image_path, model, "image")
    assert edited_records != deeppose.predict(image_path, run_directory, "image")


def test_cache_evicts_least_recently_used_entries(trace_directory, monkeypatch):
    monkeypatch.setattr(caches, "MAX_TRACE_CACHE_BYTES", 250)
    missed_keys = ""
    for key in "abacab":
        compute_content = mock.Mock(return_value=key.encode() * 100)
        assert caches.get_cached_bytes(key, compute_content)[0] == ord(key)
        missed_keys += key * compute_content.call_count
        for path in trace_directory.iterdir():  # independent of the clock's resolution
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert missed_keys == "abcb"


def test_unwritable_cache_returns_computed_content(trace_directory):
    trace_directory.parent.write_text("a file instead of the directory")
    assert caches.get_cached_bytes("key", lambda: b"value") == b"value"


def test_truncated_machine_code_entry_is_recompiled(trace_directory):
    def run_compiling_process():
        code = "import jax, deeppose.runtime.caches as c; c.enable_compilation_cache()"
        command = [sys.executable, "-c", f"{code}; jax.jit(abs)(1.0)"]
        environment = {k: value for k, value in os.environ.items() if "COMPILATION" not in k}
        return subprocess.run(command, env=environment, capture_output=True).stderr

    run_compiling_process()
    (entry,) = trace_directory.parent.glob("compiled/*-cache")
    size = entry.stat().st_size
    for has_access_time_file in (True, False):
        entry.write_bytes(entry.read_bytes()[:20])
        if not has_access_time_file:
            entry.rename(entry.with_name("another-cache"))
        assert b"compilation cache" not in run_compiling_process()
        assert entry.stat().st_size > size / 2
