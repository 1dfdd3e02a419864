import functools
import hashlib
import http.server
import re
import shutil
import sys
import threading

import pytest
import tensorflow_datasets as tfds

import deeppose
from deeppose import ArgumentError, DataError
from deeppose.data.readers.tfds import MIRRORS, Mirror

PUBLIC_MIRRORS = dict(MIRRORS)


@pytest.fixture(autouse=True)
def isolated_tfds(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    for name in MIRRORS:  # so that no test can request a public URL
        monkeypatch.setitem(MIRRORS, name, [])
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))


@pytest.fixture
def server_url(tmp_path, synthetic_directory):
    """The URL of a local server with the synthetic data as `lsp.zip`, and HTML as `page.zip`."""
    copy = shutil.copytree(
        synthetic_directory, tmp_path / "lsp/lsp_dataset", ignore=lambda *_: ["SYNTHETIC.txt"]
    )
    shutil.make_archive(tmp_path / "www/lsp", "zip", copy.parent)
    (tmp_path / "www/page.zip").write_text("<!DOCTYPE html><html>Sign in</html>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "www")
    handler.func.log_message = lambda *_: None
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def assert_same_dataset(actual, expected):
    assert (actual.protocol, actual.skeleton) == (expected.protocol, expected.skeleton)
    assert actual.train.compute_fingerprint() == expected.train.compute_fingerprint()
    assert actual.test.compute_fingerprint() == expected.test.compute_fingerprint()


def test_downloaded_archive_equals_directory_dataset(run_cli, server_url, synthetic_directory):
    run_cli("prepare", "lsp", "--source", f"{server_url}/lsp.zip")
    assert_same_dataset(
        deeppose.load_dataset("tfds:lsp"), deeppose.load_dataset(synthetic_directory)
    )
    record = deeppose.prepare("lsp").as_data_source("test")[0]
    assert record["image"].ndim == 3
    assert "tensorflow" not in sys.modules


def test_flic_is_prepared_from_a_directory(real_data_directory):
    deeppose.prepare("flic", real_data_directory / "flic-sample", "raw")
    expected = deeppose.load_dataset(real_data_directory / "flic-sample", "raw")
    assert_same_dataset(deeppose.load_dataset("tfds:flic", "raw"), expected)


def test_failed_download_error_gives_manual_command(server_url, tmp_path):
    for source, expected_message in {"gone.zip": "404", "page.zip": "an HTML page"}.items():
        with pytest.raises(
            DataError, match=f"{expected_message}.*deeppose prepare lsp --source PATH"
        ):
            deeppose.prepare("lsp", f"{server_url}/{source}")
    with pytest.raises(DataError, match="is LSP, not LSPET"):
        deeppose.prepare("lspet", tmp_path / "www/lsp.zip")
    with pytest.raises(ArgumentError, match="did you mean 'lspet'"):
        deeppose.prepare("lspett")


def compute_content_checksum(directory):
    paths = [directory / "joints.mat", *sorted(directory.glob("images/*.jpg"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def make_archive_mirror(url, path):
    return Mirror(url, (path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest()))


def test_mirrors_are_tried_until_checksum_matches(
    server_url, synthetic_directory, tmp_path, monkeypatch
):
    requested_repositories, directory = [], tmp_path / "lsp"
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda name, **_: requested_repositories.append(name) or directory,
    )
    MIRRORS["lsp"] = [
        Mirror(f"{server_url}/gone.zip"),
        make_archive_mirror(f"{server_url}/lsp.zip", tmp_path / "www/page.zip"),
        Mirror("hf://datasets/some/one", content_checksum="0" * 64),
    ]
    with pytest.raises(DataError, match=r"404.*a file with the wrong.*files with the wrong"):
        deeppose.prepare("lsp")
    assert requested_repositories == ["some/one"]

    expected_checksum = compute_content_checksum(synthetic_directory)
    MIRRORS["lsp"].append(Mirror(f"{server_url}/lsp.zip?again", content_checksum=expected_checksum))
    assert_same_dataset(
        deeppose.load_dataset("tfds:lsp"), deeppose.load_dataset(synthetic_directory)
    )


def test_download_follows_google_drive_confirmation_form(server_url, tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.download.downloader, "_DRIVE_URL", re.compile(".*/confirm"))
    form = '<html><form action="/lsp.zip"><input name="confirm" value="t"></form></html>'
    (tmp_path / "www/confirm.html").write_text(form)
    MIRRORS["lsp"] = [make_archive_mirror(f"{server_url}/confirm.html", tmp_path / "www/lsp.zip")]
    assert deeppose.prepare("lsp").info.splits["test"].num_examples == 31


def test_invalid_download_is_not_cached(server_url, tmp_path):
    with pytest.raises(DataError, match="an HTML page"):
        deeppose.prepare("lsp", f"{server_url}/page.zip")
    shutil.copy(tmp_path / "www/lsp.zip", tmp_path / "www/page.zip")
    deeppose.prepare("lsp", f"{server_url}/page.zip")


@pytest.mark.parametrize("name", ["lsp", "lspet"])
def test_content_checksums_match_real_data(real_data_directory, name):
    directory = real_data_directory / name
    assert PUBLIC_MIRRORS[name][-1].content_checksum == compute_content_checksum(directory)
