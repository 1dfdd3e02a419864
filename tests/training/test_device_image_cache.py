import jax
import numpy as np
import pytest
from PIL import Image

import deeppose
from deeppose.data.images import planes
from deeppose.data.splits import Split
from deeppose.errors import MediaError
from deeppose.runtime.devices import Devices
from deeppose.skeleton import LSP
from deeppose.training import sampling
from deeppose.training.batch import crop_training_images
from deeppose.training.device_image_cache import DeviceImageCache
from deeppose.training.image_regions import ImageCopies
from deeppose.training.pose_sampling import PoseSampler

IMAGE_SIZES = (301, 203), (150, 333), (97, 61), (259, 258)
# Each image has three instances, whose crops read pyramid levels 0 to 4 and overlap its edges.
BOXES = [[20, 15, 12, 14], [30, 10, 60, 70], [-10, 5, 290, 240]]
# Budgets in GB for each device.
STREAMED, PARTLY_CACHED, PLANES_CACHED, PYRAMIDS_KEPT = 0, 0.0002, 0.0005, 1

crop_images = jax.jit(crop_training_images, static_argnums=2)


def make_sampler(paths, boxes, **settings):
    boxes, fractions = np.array(boxes), np.linspace(0, 1, 14)[:, None]
    poses = boxes[:, None, :2] + fractions * boxes[:, None, 2:]
    instances = deeppose.People(paths, boxes, poses, np.ones((len(paths), 14)))
    overrides = {"steps": 40, "batch": 8, "size": 16, "rotation": 60, "scale": 0.5, "colour": 0}
    config = deeppose.load_recipe("demo", overrides | settings).stages[0]
    return PoseSampler(Split(LSP, instances, instances, np.ones(len(paths))), config, (0, 1))


@pytest.fixture
def sampler(tmp_path, rng):
    paths = [tmp_path / name for name in ("a.jpg", "b.png", "c.png", "d.jpg")]
    for path, size in zip(paths, IMAGE_SIZES, strict=True):
        colours = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8))
        colours.resize(size, Image.Resampling.BICUBIC).save(path, quality=95)
    return make_sampler([path for path in paths for _ in BOXES], BOXES * len(paths))


@pytest.fixture
def make_cache(monkeypatch):
    def create_cache(sampler, gigabytes, max_block_length=1):
        monkeypatch.setenv("DEEPPOSE_IMAGE_GB", str(gigabytes))
        return DeviceImageCache(sampler, max_block_length)

    return create_cache


@pytest.fixture
def decoded_regions(monkeypatch):
    """Each region that the cache decodes, in a list that grows during the test."""
    read_planes, regions = planes.read_planes, []
    monkeypatch.setattr(
        planes, "read_planes", lambda x, decode: regions.append(x) or read_planes(x, decode)
    )
    return regions


def crop_batches(cache, batch_count=6):
    batches = map(jax.device_get, cache.iterate_batches(range(batch_count)))
    return np.array([crop_images(*inputs, (16, 16)) for inputs in batches])


def test_crops_do_not_depend_on_what_is_cached(sampler, make_cache, decoded_regions):
    expected = crop_batches(make_cache(sampler, STREAMED))
    assert len(decoded_regions) == 48 and {0, 1, 2, 3} < {x.level for x in decoded_regions}
    decode_counts = {PARTLY_CACHED: range(5, 48), PLANES_CACHED: [4], PYRAMIDS_KEPT: [4]}
    for gigabytes, expected_counts in decode_counts.items():
        decoded_regions.clear()
        cache = make_cache(sampler, gigabytes)
        np.testing.assert_array_equal(crop_batches(cache), expected)
        assert len(decoded_regions) in expected_counts
        assert cache.keeps_pyramids == (gigabytes == PYRAMIDS_KEPT)


def test_pixels_that_truncation_erases_are_not_streamed(sampler, make_cache):
    sampler = make_sampler(sampler.image_paths, sampler.window_boxes, truncation=1)
    np.testing.assert_array_equal(
        crop_batches(make_cache(sampler, STREAMED)),
        crop_batches(make_cache(sampler, PYRAMIDS_KEPT)),
    )
    copies, batch = ImageCopies.from_sampler(sampler), sampler.sample_batch(0)
    indices = copies.index_by_row[sampler.get_rows(0)]
    visible_area, full_area = (
        copies.compute_patches(indices, batch.crop_transforms, region, sampler.config).size.prod(0)
        for region in (batch.visible_region, None)
    )
    assert visible_area.sum() < full_area.sum()


def test_streamed_image_is_decoded_once_for_all_its_instances(sampler, make_cache, monkeypatch):
    decode_planes, decoded_paths = planes.decode_planes, []
    monkeypatch.setattr(
        planes, "decode_planes", lambda *args: decoded_paths.append(args[0]) or decode_planes(*args)
    )
    monkeypatch.setattr("os.cpu_count", lambda: 1)  # two threads may both miss the cache
    monkeypatch.setattr("deeppose.utils.prefetch.cpu_count", lambda: 1)
    monkeypatch.setattr(sampling.BatchSampler, "shuffle_window_length", 8)
    crops = crop_batches(make_cache(sampler, STREAMED))
    assert sorted(decoded_paths) == sorted(set(sampler.image_paths))
    np.testing.assert_array_equal(crops, crop_batches(make_cache(sampler, PYRAMIDS_KEPT)))


def test_kept_pyramids_survive_the_loading_of_later_images(save_image, rng, make_cache):
    paths = [save_image(rng.integers(256, size=(40, 50, 3)), f"{index}.png") for index in range(20)]
    sampler = make_sampler(paths, [[5, 5, 30, 30]] * len(paths))  # loaded over three batches
    np.testing.assert_array_equal(
        crop_batches(make_cache(sampler, PYRAMIDS_KEPT)),
        crop_batches(make_cache(sampler, STREAMED)),
    )


def test_crops_are_close_to_those_of_prediction(sampler, make_cache):
    expected = [crop_images(*sampler.load_batch(index), (16, 16)) for index in range(2)]
    errors = 255 * (crop_batches(make_cache(sampler, STREAMED), 2) - np.array(expected))
    assert np.abs(errors).mean() < 2.5 and abs(errors.mean()) < 0.5


def test_crops_do_not_depend_on_the_blocks(sampler, make_cache):
    expected, blocks = crop_batches(make_cache(sampler, STREAMED), 10), [[9], [5, 6, 7, 8], [0, 1]]
    results = make_cache(sampler, PARTLY_CACHED, 4).iterate_blocks(blocks)
    for block, (images, batch) in zip(blocks, results, strict=True):
        for offset, batch_index in enumerate(block):
            step_images = images.replace(pixels=None)[offset].replace(pixels=images.pixels)
            crops = crop_images(*jax.device_get((step_images, batch[offset])), (16, 16))
            np.testing.assert_array_equal(crops, expected[batch_index])


def test_store_is_sharded_so_that_several_devices_hold_what_one_cannot(sampler, make_cache):
    single_cache = make_cache(sampler, PLANES_CACHED / 4)
    sampler_of_four = PoseSampler(sampler.split, sampler.config, (0, 1), devices=Devices(4))
    cache = make_cache(sampler_of_four, PLANES_CACHED / 4)
    assert single_cache.cached_bytes < 1.5 * np.prod(IMAGE_SIZES, axis=1).sum() < cache.cached_bytes
    np.testing.assert_array_equal(crop_batches(cache), crop_batches(single_cache))
    pages = cache.store.pages
    assert [4 * shard.data.nbytes for shard in pages.addressable_shards] == [pages.nbytes] * 4


def test_one_device_has_uncommitted_pixels_so_that_the_step_compiles_once(sampler, make_cache):
    images, _ = next(make_cache(sampler, STREAMED).iterate_batches([0]))
    assert not images.pixels.committed


def test_instances_share_a_copy_unless_separate_copies_are_smaller(save_image):
    path = save_image(np.zeros((1500, 2000, 3)))
    near, far = [[100, 100, 50, 50], [120, 90, 50, 50]], [[100, 100, 50, 50], [1800, 900, 50, 50]]
    assert list(ImageCopies.from_sampler(make_sampler([path] * 2, near)).index_by_row) == [0, 0]
    assert len(ImageCopies.from_sampler(make_sampler([path] * 2, far)).scales) == 2
    # A large instance is downscaled, which must not cost a small one its resolution.
    copies = ImageCopies.from_sampler(make_sampler([path] * 2, [near[0], [0, 0, 2000, 1500]]))
    assert list(copies.scales[copies.index_by_row]) == [1, 2]


def test_each_process_decodes_only_its_slice(sampler, make_cache, decoded_regions):
    for process_index in range(2):
        devices = Devices(1, 2, process_index)
        process_sampler = PoseSampler(sampler.split, sampler.config, (0, 1), devices=devices)
        _, batch = next(make_cache(process_sampler, STREAMED).iterate_batches([0]))
        expected = sampler.sample_batch(0).crop_transforms[devices.get_process_slice(8)]
        np.testing.assert_array_equal(batch.crop_transforms, expected)
    assert len(decoded_regions) == 8


def test_image_that_changes_during_training_is_reported(sampler, make_cache):
    cache = make_cache(sampler, STREAMED)
    Image.new("RGB", (50, 50)).save(sampler.image_paths[0])
    with pytest.raises(MediaError) as error:
        crop_batches(cache)
    assert str(error.value) == f"{sampler.image_paths[0]} changed during training; restore it"


def test_non_numeric_budget_is_rejected(
    run_failing_cli, make_train_argv, tiny_overrides, tmp_path, monkeypatch
):
    monkeypatch.setenv("DEEPPOSE_IMAGE_GB", "lots")
    assert "DEEPPOSE_IMAGE_GB=lots" in run_failing_cli(*make_train_argv(tmp_path, tiny_overrides))
