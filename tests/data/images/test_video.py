"""Decoding, display and frame order, on generated clips and with no model."""

import socket
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import tifffile
from PIL import Image

from deeppose.data.images.arrays import convert_to_image
from deeppose.data.images.video import (
    FrameDirectory,
    UnreadableVideoError,
    VideoFile,
    sort_frame_files,
    write_video,
)
from deeppose.prediction.sources import find_sources

NOISE = np.random.default_rng(0).integers(0, 256, (48, 256, 3), np.uint8)
PANNING_FRAMES = [NOISE[:, 2 * index : 2 * index + 64] for index in range(50)]
RAMP = np.tile(np.linspace(0, 4000, 64).astype(np.uint16), (48, 1))
CODECS = {
    "a.mp4": ("libx264", "aac"),
    "a.mkv": ("libx264", "aac"),
    "a.webm": ("libvpx", "libopus"),
    "a.avi": ("libx264", "pcm_s16le"),
    "a.flv": ("libx264", "aac"),
    "a.wmv": ("msmpeg4", "mp2"),
    "a.ts": ("libx264", "aac"),
    "a.vob": ("mpeg2video", "mp2"),
    "a.nut": ("mpeg4", "mp2"),
    "a.m2v": ("mpeg2video", None),
    "a.h264": ("libx264", None),
}


def encode_clip(path, frames, codec="libx264", audio_codec=None, configure=None, times=None):
    """Write `frames` at 25 frames a second, with 3 s of silence if `audio_codec` is given."""
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        pixel_format = "rgb24" if frames[0].ndim == 3 else "gray16le"
        if pixel_format != "rgb24":
            encoder.pix_fmt = pixel_format
        if configure:
            configure(stream)
        if audio_codec:
            audio = container.add_stream(audio_codec, 48000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 144000), np.int16), layout="mono")
            silence.sample_rate, silence.pts = 48000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), pixel_format)
            frame.pts, frame.time_base = times[index] if times else index, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return VideoFile(path)


def read_pixels(video, start=0):
    return np.array([frame.image.image for frame in video.iterate_frames(start)])


@pytest.mark.parametrize("name", CODECS)
def test_intact_container_has_even_times_and_no_errors(tmp_path, name):
    encode_clip(tmp_path / name, PANNING_FRAMES, *CODECS[name])
    (video,) = find_sources(tmp_path).videos
    times = [frame.time for frame in video.iterate_frames()]
    np.testing.assert_allclose(times, np.arange(50) / 25, atol=1e-3)
    assert video.errors == []


@pytest.mark.parametrize("name", list(CODECS)[:5])
def test_truncation_is_reported_despite_audio(tmp_path, name):
    video = encode_clip(tmp_path / name, PANNING_FRAMES, *CODECS[name])
    with av.open(str(video.path)) as container:
        position = list(container.demux(video=0))[30].pos
    video.path.write_bytes(video.path.read_bytes()[:position])
    assert len(read_pixels(video)) < 50 and "truncated" in video.errors[0]


def test_matroska_corruption_is_reported_but_variable_frame_rate_is_not(tmp_path):
    times = [index + 10 * (index > 5) for index in range(50)]
    video = encode_clip(tmp_path / "a.mkv", PANNING_FRAMES, "mpeg4", "aac", times=times)
    assert list(video.iterate_frames())[6].time == 16 / 25 and video.errors == []
    content = bytearray(video.path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 2000] = bytes(2000)
    video.path.write_bytes(content)
    assert len(read_pixels(video)) < 50 and "are lost" in video.errors[-1]


def test_concatenated_transport_streams_have_ascending_times(tmp_path):
    video = encode_clip(tmp_path / "a.ts", PANNING_FRAMES[:10])
    video.path.write_bytes(video.path.read_bytes() * 2)
    np.testing.assert_allclose([frame.time for frame in video.iterate_frames()], np.arange(20) / 25)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_display_matrix_is_applied(tmp_path, quarter_turns, is_mirrored):
    def set_matrix(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)

    (stored,) = read_pixels(encode_clip(tmp_path / "a.mp4", PANNING_FRAMES[:1]))
    (actual,) = read_pixels(
        encode_clip(tmp_path / "b.mp4", PANNING_FRAMES[:1], configure=set_matrix)
    )
    expected = np.rot90(stored, quarter_turns)
    np.testing.assert_array_equal(actual, expected[:, ::-1] if is_mirrored else expected)


@pytest.mark.parametrize(
    ("degrees", "size", "scale"), [(0, (96, 48), (1.5, 1)), (90, (48, 96), (1, 1.5))]
)
def test_sample_aspect_ratio_scales_frames_and_overlay(tmp_path, degrees, size, scale):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(degrees)

    video = encode_clip(tmp_path / "a.mp4", PANNING_FRAMES[:2], configure=set_aspect_ratio)
    assert video.get_label_scale() == scale
    write_video(
        tmp_path / "b.mp4", ((frame.time, frame.image.image) for frame in video.iterate_frames())
    )
    assert next(VideoFile(tmp_path / "b.mp4").iterate_frames()).image.image.size == size


def test_read_frames_matches_sequential_decoding(tmp_path):
    video = encode_clip(tmp_path / "a.avi", PANNING_FRAMES[:8])
    images = dict(video.read_frames([7, 2, 2]))
    np.testing.assert_array_equal(list(images.values()), read_pixels(video)[[2, 7]])
    with pytest.raises(UnreadableVideoError, match="no frame 8"):
        list(video.read_frames([8]))


@pytest.mark.parametrize("source", ["mkv", "png", "tif", "stack", "list"])
def test_high_depth_clip_shares_one_brightness_scale(tmp_path, source):
    frames = np.array([RAMP // 8, RAMP, RAMP // 8])
    frames[2, 5, 5] = 65535
    if source == "mkv":
        video = encode_clip(tmp_path / "a.mkv", frames, "ffv1")
    elif source in ("stack", "list"):
        frames = np.concatenate([frames, frames])
        (video,) = find_sources(frames if source == "stack" else list(frames), 25).videos
    else:
        for index, frame in enumerate(frames):
            if source == "tif":
                tifffile.imwrite(tmp_path / f"{index}.tif", frame)
            else:
                Image.fromarray(frame).save(tmp_path / f"{index}.png")
        video = FrameDirectory(tmp_path, 25)
    expected = np.minimum(frames // 16, 255)
    np.testing.assert_array_equal(read_pixels(video, 2)[..., 0], expected[2:])
    np.testing.assert_array_equal(read_pixels(video)[..., 0], expected)


@pytest.mark.parametrize("scale", [np.uint16(1), 1 / 4000])
def test_hot_pixel_does_not_darken_an_image(scale):
    clean = RAMP * scale
    hot = clean.copy()
    hot[0, 0] = 65535
    np.testing.assert_array_equal(
        np.asarray(convert_to_image(hot))[1:], np.asarray(convert_to_image(clean))[1:]
    )


def test_grey_stack_is_split_into_images():
    assert len(list(find_sources(np.zeros((5, 48, 64), np.uint8)).in_memory)) == 5


@pytest.mark.parametrize(
    "names",
    [
        "cam2_9 cam2_10 cam2_11",
        "9_cam2 10_cam2 11_cam2",
        "7f3_1 2a9_2 5c1_3",
        "1305031102.875304 1305031102.943211 1305031103.011214",
        "t0.25 t0.5 t1 t1.125",
        "1305031102_875304 1305031103_11214 1305031103_111214",
        "take1.8 take1.9 take1.10 take1.11",
        "2024-01-31_23-59-59.900 2024-02-01_00-00-00.100",
        "IMG_20240131_235959 IMG_20240201_000000",
        "12-00-59_500 12-01-00_000 12-01-00_500",
    ],
)
def test_frame_files_are_sorted_in_time_order(names):
    expected = [Path(f"{name}.png") for name in names.split()]
    assert sort_frame_files(expected[::-1]) == expected


@pytest.mark.parametrize("names", ["cam1_1 cam1_2 cam2_1", "rgb/1.1 depth/1.2 rgb/1.3", "1 plot"])
def test_ambiguous_frame_names_are_rejected(names):
    with pytest.raises(UnreadableVideoError):
        sort_frame_files([Path(f"{name}.png") for name in names.split()])


def test_directory_search_returns_only_videos_and_images(tmp_path):
    encode_clip(tmp_path / "a.mp4", PANNING_FRAMES[:2]).path.rename(tmp_path / "clip.unknown")
    for name in ("1.png", "still.gif", "still.ppm"):
        Image.fromarray(NOISE).save(tmp_path / name)
    (tmp_path / "notes.nfo").write_text("Recorded on Monday.\n" * 500)
    (tmp_path / "empty").touch()
    sources = find_sources(tmp_path)
    assert [video.path.name for video in sources.videos] == ["clip.unknown"]
    assert sources.image_files == [tmp_path / "1.png"]
    for sources in (find_sources(tmp_path, fps=25), find_sources(tmp_path, images_only=True)):
        assert len(sources.errors) == 1 and "clip.unknown" in sources.errors[0]


@pytest.mark.parametrize("suffix", [".mp4", ".m3u8"])
@pytest.mark.parametrize(
    "template",
    [
        "ffconcat version 1.0\nfile '{}'\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_opens_no_other_file_or_url(tmp_path, template, suffix):
    encode_clip(tmp_path / "a.ts", PANNING_FRAMES[:2])
    with socket.create_server(("127.0.0.1", 0)) as server:
        for target in ("a.ts", f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"):
            (playlist := tmp_path / f"playlist{suffix}").write_text(template.format(target))
            with pytest.raises(UnreadableVideoError, match="Playlists"):
                next(VideoFile(playlist).iterate_frames())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
