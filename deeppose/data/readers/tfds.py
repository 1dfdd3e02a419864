"""Download the public benchmarks, and store them with tensorflow-datasets (without TensorFlow)."""

import contextlib
import logging
import shutil
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from deeppose.data.dataset import Dataset, People
from deeppose.data.images.files import validate_images
from deeppose.data.readers import flic, lsp
from deeppose.data.readers.label_files import select_protocol
from deeppose.errors import ArgumentError, DataError, DeepPoseError, format_suggestion
from deeppose.skeleton import FLIC, LSP, Skeleton
from deeppose.utils.directories import walk_files
from deeppose.utils.files import write_atomically
from deeppose.utils.hashing import hash_bytes

try:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download import DownloadError, download_manager, downloader
except ImportError:
    raise DataError(
        "tensorflow-datasets is not installed; run pip install '.[tfds]' in deeppose's directory"
    ) from None

logger = logging.getLogger(__name__)


HUB_PREFIX = "hf://datasets/"
MAX_RETRIES = 2  # tensorflow-datasets' default of 10 takes over three minutes on an unreachable URL


class Mirror(NamedTuple):
    """A copy of a data set. Each public one has a SHA-256 of its archive or of its contents."""

    url: str  # or a local path
    archive_info: tuple[int, str] | None = None  # the archive's size in bytes, and its checksum
    content_checksum: str | None = None  # of `cat joints.mat images/*.jpg`


MIRRORS = {  # by `Dataset.benchmark_id`
    "lsp": [
        Mirror(
            "https://web.archive.org/web/2020id_/http://sam.johnson.io/research/lsp_dataset.zip",
            archive_info=(
                35416832,
                "07cba8044f153e48aec3d02cf2ab4c2c86dbf15edae5699e77b684562851676e",
            ),
        ),
        Mirror(
            f"{HUB_PREFIX}LiuRunky/Leeds_Sports_Pose",
            content_checksum="c9d364ea2b805d823ce89efb0d2dbac735f52a51c8371439c8b9558e71161af0",
        ),
    ],
    "lspet": [
        Mirror(  # GitHub does not guarantee that a commit's archive is byte-identical each time
            "https://github.com/axelcarlier/lsp/archive/8fabf3183516b1be5f9d44bd1c516609637e983e.zip",
            content_checksum="ea5e93e1ddbb42902d16fc890181d714851ed8f4a802cada33b2a1ef4dcc203a",
        )
    ],
    "flic": [
        Mirror(
            "https://drive.google.com/uc?id=0B4K3PZp8xXDJN0Fpb0piVjQ3Y3M&export=download",
            archive_info=(
                300257553,
                "778a4847f068592af40e959381c153838e4f68bb1d798e3824a9d88e5b881955",
            ),
        )
    ],
}


class _Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Writes one record for each instance: `id`, `file_name`, `image`, `box`, `pose` and `mask`."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS: ClassVar = [tfds.core.BuilderConfig(name="person-centric")]
    benchmark_id: ClassVar[str]
    skeleton: ClassVar[Skeleton] = LSP
    label_file = lsp.LABEL_FILES["person-centric"]
    read_dataset = staticmethod(lsp.read_lsp)

    def __init__(self, *, source: str | Path | None = None, **options: Any) -> None:
        """`source` is an archive, a directory or a URL that replaces the public mirrors."""
        self._mirrors = [Mirror(str(source))] if source else MIRRORS[self.benchmark_id]
        self.title = self.benchmark_id.upper()
        super().__init__(**{"file_format": "array_record", **options})

    @property
    def url_infos(self) -> dict[str, Any]:  # type: ignore[override]
        """The sizes and checksums against which the download manager verifies archives."""
        return {
            mirror.url: tfds.download.checksums.UrlInfo(*mirror.archive_info, filename=None)
            for mirror in self._mirrors
            if mirror.archive_info
        }

    def _info(self) -> Any:
        joint_count, tensor = len(self.skeleton), tfds.features.Tensor
        features = {
            "id": tfds.features.Scalar(np.int64),
            "file_name": tfds.features.Text(),
            "image": tfds.features.Image(encoding_format="jpeg"),
            "box": tensor(shape=(4,), dtype=np.float64, encoding="bytes"),
            "pose": tensor(shape=(joint_count, 2), dtype=np.float64, encoding="bytes"),
            "mask": tensor(shape=(joint_count,), dtype=np.bool_),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=f"{self.title}, as deeppose reads it.",
            features=tfds.features.FeaturesDict(features),
        )

    def download_and_prepare(self, **options: Any) -> None:
        with tempfile.TemporaryDirectory() as self._temporary_directory:
            super().download_and_prepare(**options)

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        dataset = self._read_first_valid_mirror(dl_manager)
        splits = {"train": dataset.train, "test": dataset.test}
        return {name: self._generate_examples(split) for name, split in splits.items() if split}

    def _generate_examples(self, instances: People) -> Iterator[tuple[int, dict[str, Any]]]:
        arrays = {"box": instances.boxes, "pose": instances.poses, "mask": instances.mask}
        for index, path in enumerate(instances.files):
            labels = {key: array[index] for key, array in arrays.items()}
            yield index, {"id": index, "file_name": path.name, "image": path.read_bytes(), **labels}

    def _read_first_valid_mirror(self, manager: Any) -> Dataset:
        messages = []
        for mirror in self._mirrors:
            source = Path(mirror.url)
            is_remote = mirror.url.startswith(("http://", "https://", HUB_PREFIX))
            try:
                if is_remote:
                    logger.info(f"downloading {self.title} from {mirror.url}")
                    source = _download_url(mirror.url, manager)
                return self._read_mirror(source, mirror)
            except DeepPoseError as error:
                messages.append(str(error))
                if is_remote and source.is_file():  # otherwise the manager reuses the invalid file
                    source.unlink()
                    Path(f"{source}.INFO").unlink(missing_ok=True)
        raise DataError(
            f"{'; '.join(messages)}; download {self.title} manually (docs/data.md lists sources), "
            f"then run: deeppose prepare {self.benchmark_id} --source PATH"
        )

    def _read_mirror(self, source: Path, mirror: Mirror) -> Dataset:
        """Read and validate `source`, which is the local copy of `mirror`."""
        output_directory = Path(tempfile.mkdtemp(dir=self._temporary_directory))
        paths = walk_files(_extract_archive(source, output_directory, mirror.url))
        if not (candidates := [path for path in paths if path.name == self.label_file]):
            raise DataError(f"{mirror.url} has no {self.label_file}")
        label_path = min(candidates, key=lambda path: len(path.parts))
        dataset = self.read_dataset(label_path.parent, self.builder_config.name)
        if dataset.benchmark_id != self.benchmark_id:
            raise DataError(f"{mirror.url} is {dataset.name}, not {self.title}")
        validate_images(image_paths := dataset.train.files + dataset.test.files)
        contents = (path.read_bytes() for path in (label_path, *image_paths))
        if mirror.content_checksum and hash_bytes(*contents) != mirror.content_checksum:
            raise DataError(f"{mirror.url} returned files with the wrong checksum")
        return dataset


class DeepposeLsp(_Builder):
    benchmark_id = "lsp"


class DeepposeLspet(_Builder):
    benchmark_id = "lspet"


class DeepposeFlic(_Builder):
    BUILDER_CONFIGS: ClassVar = [
        tfds.core.BuilderConfig(name=name) for name in flic.SWAPPED_BODY_PARTS
    ]
    benchmark_id, skeleton, label_file = "flic", FLIC, flic.LABEL_FILE
    read_dataset = staticmethod(flic.read_flic)


BUILDERS = {builder.benchmark_id: builder for builder in (DeepposeLsp, DeepposeLspet, DeepposeFlic)}


def prepare(name: str, source: str | Path | None = None, protocol: str | None = None) -> Any:
    """[Download a benchmark](data.md#getting-them) once, and store it for `tfds:NAME`.

    This needs the `tfds` extra.

    Args:
        name: `"lsp"`, `"lspet"` or `"flic"`.
        source: An archive, a directory or a URL to use instead of the public mirrors. Its checksum
            is not verified.
        protocol: The label convention; for FLIC, `"modec"` (default), `"modec-hips"` or `"raw"`.

    Returns:
        The prepared tensorflow-datasets builder.

    Example:
        ```python
        builder = deeppose.prepare("lsp", source="lsp_dataset.zip")
        record = builder.as_data_source("test")[0]
        dataset = deeppose.load_dataset("tfds:lsp")
        ```
    """
    if name not in BUILDERS:
        raise ArgumentError(f"there is no tfds:{name}; {format_suggestion(name, BUILDERS)}")
    protocols = [config.name for config in BUILDERS[name].BUILDER_CONFIGS]
    builder = BUILDERS[name](
        source=source, config=select_protocol(protocol or None, protocols, f"tfds:{name}")
    )
    with contextlib.redirect_stdout(sys.stderr):
        builder.download_and_prepare()
    return builder


def read_tfds(name: str, protocol: str | None) -> Dataset:
    """Read the benchmark `name` from its prepared records, preparing them first if necessary."""
    builder = prepare(name, protocol=protocol)
    train, test = (_read_split(builder, split) for split in ("train", "test"))
    return Dataset(
        builder.title, builder.builder_config.name, builder.skeleton, train, test, benchmark_id=name
    )


def _read_split(builder: Any, split: str) -> People:
    """Return a split's instances. Their images are written out once, since training reads files."""
    records, decoders = [], {"image": tfds.decode.SkipDecoding()}
    for record in (
        builder.as_data_source(split, decoders=decoders) if split in builder.info.splits else ()
    ):
        image = record.pop("image")
        path = Path(builder.data_dir, "images", Path(record["file_name"].decode()).name)
        if not path.exists():
            write_atomically(path, image)
        records.append(record | {"path": path})
    records.sort(key=lambda record: record["id"])  # the data source is shuffled
    return People(
        tuple(record["path"] for record in records),
        np.reshape([record["box"] for record in records], (-1, 4)),
        np.reshape([record["pose"] for record in records], (-1, len(builder.skeleton), 2)),
        np.reshape([record["mask"] for record in records], (-1, len(builder.skeleton))),
    )


def _download_url(url: str, manager: Any) -> Path:
    """Download with tensorflow-datasets' `manager`, which verifies the checksums that it has."""
    original_retries, downloader.MAX_RETRIES = downloader.MAX_RETRIES, MAX_RETRIES
    try:
        if url.startswith(HUB_PREFIX):
            import huggingface_hub

            return Path(
                huggingface_hub.snapshot_download(url.removeprefix(HUB_PREFIX), repo_type="dataset")
            )
        return Path(manager.download(url))
    except download_manager.NonMatchingChecksumError:
        raise DataError(f"{url} returned a file with the wrong checksum") from None
    except (DownloadError, OSError, ValueError) as error:
        cause = str(error).rstrip(".") if isinstance(error, DownloadError) else type(error).__name__
        raise DataError(f"cannot download {url} ({cause})") from None
    finally:
        downloader.MAX_RETRIES = original_retries


def _extract_archive(source: Path, output_directory: Path, display_name: str) -> Path:
    """Return `output_directory` with the contents of `source`, or `source` if it is a directory.

    tensorflow-datasets' own extraction is not used, because it needs TensorFlow.
    """
    if source.is_dir():
        return source
    if not source.is_file():
        raise DataError(f"{display_name} does not exist")
    try:
        if tarfile.is_tarfile(source):
            shutil.unpack_archive(source, output_directory, "tar", filter="data")
        else:
            shutil.unpack_archive(source, output_directory, "zip")
    except (EOFError, shutil.ReadError, tarfile.TarError, zipfile.BadZipFile):
        with source.open("rb") as file:
            problem = "an HTML page" if b"<html" in file.read(2048).lower() else "corrupt"
        raise DataError(f"{display_name} is {problem}, not an archive") from None
    return output_directory
