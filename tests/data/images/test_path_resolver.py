from pathlib import Path
from unittest import mock

import pytest

from deeppose.data.images.files import find_images
from deeppose.data.images.path_resolver import ImagePathResolver, find_mismatched_names
from deeppose.errors import DataError
from deeppose.utils.directories import walk_files


def test_search_follows_symlinks_without_cycles_and_skips_hidden_directories(tmp_path):
    names = "root/a/1.jpg root/b.jpg root/.trash/2.jpg root/a/._1.jpg root/__MACOSX/3.jpg far/4.jpg"
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    links = {"root/c": "far", "root/d": "root/a", "far/back": "root", "root/a/up": ""}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    root = tmp_path / "root"
    paths = [root / name for name in ("a/1.jpg", "b.jpg", "c/4.jpg", "d/1.jpg")]
    assert list(walk_files(root)) == paths
    assert find_images(root) == paths[:3]
    assert ImagePathResolver.from_directory(root, root).find_path("1.jpg") == paths[0]


def test_name_resolves_to_path_with_longest_common_suffix():
    paths = list(map(Path, ["x/a/1.jpg", "y/a/1.jpg", "x/b/1.jpg", "x/b/é.png", "x/c/2.jpg"]))
    resolver = ImagePathResolver(paths, Path("y"))
    assert resolver.find_path(r"C:\data\x\a\1.jpg") == paths[0]
    assert resolver.find_path("a/1.jpg") == resolver.find_path("1") == paths[1]
    assert resolver.find_path("./b/e\u0301") == paths[3]
    assert [resolver.find_path(name) for name in ("c/1.jpg", "3.jpg", "")] == [None] * 3
    assert resolver.resolve_path("3.jpg") == Path("y/3.jpg")
    assert resolver.find_path("elsewhere/2.jpg") == paths[4]
    assert not find_mismatched_names(resolver)
    resolver.find_path("c/2.jpg")
    assert find_mismatched_names(resolver) == {"elsewhere/2.jpg": paths[4].absolute()}
    with pytest.raises(DataError, match=r"x/a/1\.jpg.*y/a/1\.jpg"):
        ImagePathResolver(paths, Path()).find_path("a/1.jpg")


def test_resolution_cost_is_linear_in_file_count():
    paths = [Path(f"data/clip{index}/images/000001.jpg") for index in range(500)]
    names = [f"/old/clip{index}/images/000001.jpg" for index in range(500)]
    resolver = ImagePathResolver(paths, Path())
    with mock.patch.object(resolver, "_split_directory", wraps=resolver._split_directory) as spy:
        assert list(map(resolver.find_path, names)) == paths
    assert spy.call_count <= 3 * len(paths)


def test_names_with_conflicting_directories_are_mismatches():
    path = Path("day1/images/1.jpg")
    resolver = ImagePathResolver([path], Path())
    resolver.find_path("C:/day1/images/1.jpg")
    resolver.find_path("images/1.jpg")
    assert not find_mismatched_names(resolver)
    resolver.find_path("C:/day2/images/1.jpg")
    assert find_mismatched_names(resolver) == {"C:/day2/images/1.jpg": path.absolute()}
