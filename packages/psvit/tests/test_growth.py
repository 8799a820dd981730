"""Long videos and many files. These count operations; benchmarks/psvit/growth.py has the times."""

import multiprocessing
import weakref
from dataclasses import replace

import av
import numpy as np
import pytest
import torch

from psvit import InputError
from psvit.data import videos
from psvit.data.clips import Clip
from psvit.data.examples import Windows
from psvit.data.framing import Framing
from psvit.data.sources import open_source
from psvit.training.batches import batches

LENGTH, GOP = 300, 10
KINDS = [
    ("avi", "mpeg4", {}),
    ("avi", "mpeg4", {"bf": "2"}),
    ("avi", "libx264", {"bf": "3"}),
    ("avi", "libx264", {"bf": "3", "x264-params": "open-gop=1:scenecut=0:b-adapt=0"}),
    ("avi", "mjpeg", {}),
    ("mpg", "mpeg2video", {"bf": "2", "qmax": "1", "qmin": "1"}),
    ("mts", "libx264", {"bf": "2"}),
    ("flv", "flv", {}),
    ("wmv", "wmv2", {}),
    ("mp4", "libx264", {"bf": "2"}),
]


def written(path, codec, options):
    """Its frames, as PyAV decodes them from the start."""
    texture = np.random.default_rng(0).integers(0, 255, (32, LENGTH + 48, 3), np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=25, options={"g": str(GOP)} | options)
        stream.height, stream.width = 32, 48
        stream.pix_fmt = {"mjpeg": "yuvj420p", "gif": "rgb8"}.get(codec, "yuv420p")
        for time in range(LENGTH):
            pixels = np.ascontiguousarray(texture[:, time : time + 48])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    with av.open(str(path)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return np.array(frames).transpose(0, 3, 1, 2)


def frames_decoded(monkeypatch, path, truth, starts):
    decoded = []
    for name in ("_counted", "_by_stamp"):
        method = getattr(videos.Video, name)
        monkeypatch.setattr(
            videos.Video,
            name,
            lambda *given, method=method: (decoded.append(None) or x for x in method(*given)),
        )
    video = videos.open_video(path)
    for start in starts:
        found = np.concatenate(list(video.sampled(25, np.arange(start, start + 4))))
        assert np.array_equal(found, truth[start : start + 4]), start
    return len(decoded)


@pytest.mark.parametrize(("suffix", "codec", "options"), KINDS)
def test_a_read_anywhere_decodes_from_a_keyframe_nearby(
    tmp_path, monkeypatch, suffix, codec, options
):
    truth = written(path := tmp_path / f"a.{suffix}", codec, options)
    starts = np.random.default_rng(0).permutation(LENGTH - 3)[:60]
    count = frames_decoded(monkeypatch, path, truth, starts)
    assert 4 * len(starts) <= count <= 2 * LENGTH + len(starts) * (2 * GOP + 4)


@pytest.mark.parametrize(("suffix", "codec"), [("gif", "gif"), ("mp4", "libx264")])
def test_reads_in_order_decode_each_frame_once(tmp_path, monkeypatch, suffix, codec):
    truth = written(path := tmp_path / f"a.{suffix}", codec, {"g": "1000"})
    assert frames_decoded(monkeypatch, path, truth, range(0, LENGTH - 3, 3)) == LENGTH - 2


def test_a_long_clip_is_read_without_keeping_a_block_for_each_frame():
    alive, counts = weakref.WeakValueDictionary(), []

    class Counting(Framing):
        def fitted(self, block):
            alive[len(counts)] = fitted = super().fitted(block)
            counts.append(len(alive))
            return fitted

    def blocks(start, stop):
        for t in range(start, stop):  # a 16-bit frame among the others comes as floats
            yield np.full((1, 1, 4, 4), *((t / 255, np.float32) if t == 9 else (t, np.uint8)))

    frames = Counting(1, (2, 2), False).read(Clip("a", (1, 4, 4), 200, blocks), 0, 200)
    torch.testing.assert_close(frames[:, 0, 0, 0], torch.arange(200) / 255)
    assert (len(counts), max(counts) <= 2) == (200, True)


@pytest.mark.parametrize(
    "method", ["forkserver", pytest.param("spawn", marks=pytest.mark.very_slow)]
)
def test_workers_start_on_more_clips_than_a_process_can_pass_descriptors(method):
    given = open_source([torch.full((3, 1, 2, 2), float(n)) for n in range(600)]).clips()
    clips = [replace(clip, is_decoded=n % 2 == 1) for n, clip in enumerate(given)]  # and so kept
    windows, orders = Windows(clips, Framing(1, (2, 2), True), 3, 0), [(0, range(50))]
    usual = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        (alone,), (helped,) = (batches([windows], orders, n, torch.device("cpu")) for n in (0, 1))
    finally:
        multiprocessing.set_start_method(usual, force=True)
    torch.testing.assert_close(helped, alone)


def test_damage_in_an_avi_is_found_after_a_seek_too(tmp_path):
    written(path := tmp_path / "a.avi", "mpeg4", {})
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[200]
    with path.open("r+b") as file:
        file.seek(packet.pos + packet.size // 2)
        file.write(bytes(packet.size // 4))
    video = videos.open_video(path)
    for start in (150, 20):
        assert len(list(video.sampled(25, np.arange(start, start + 4)))) == 4
    with pytest.raises(InputError, match="is corrupt"):
        list(video.sampled(25, np.arange(198, 204)))
