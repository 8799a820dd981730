"""A long video is read once. This counts operations; benchmarks/framecast/growth.py has times."""

import numpy as np
from framecast_kit import moving_square, write_video

import psvit
from framecast import TASKS, identity
from framecast.codecs import footage
from framecast.preparing import prepared
from framecast.readers.options import Options


def test_an_array_is_converted_and_hashed_no_more_often_for_being_long(monkeypatch):
    convert, hashed, counts = footage.as_bytes, identity.hashed, []

    def counted(*parts):
        counts[-1] += any(np.size(part) > 100_000 for part in parts)
        return hashed(*parts)

    monkeypatch.setattr(identity, "hashed", counted)
    monkeypatch.setattr(footage, "as_bytes", lambda x: counted(x.copy()) and convert(x))
    for length in (60, 600):
        counts.append(0)
        video, boxes = moving_square(length)
        prepared(TASKS["tracking"], [{"video": video, "boxes": boxes}], Options(), 0).contents()
    assert counts == [3, 3]


def test_a_file_is_read_forwards_and_once(tmp_path, monkeypatch):
    frames, asked = psvit.Footage.frames, []
    monkeypatch.setattr(psvit.Footage, "frames", lambda s, at: asked.extend(at) or frames(s, at))
    video, boxes = moving_square(100)
    row = {"video": write_video(tmp_path / "a.gif", video), "boxes": boxes}
    prepared(TASKS["tracking"], [row], Options(), 0)
    assert asked == list(range(100))


def test_an_array_that_its_owner_fills_again_is_read_again():
    codec, video = TASKS["colorization"].answer, np.zeros((5, 8, 8, 3))
    for level in (0, 1):
        video[:] = level
        assert codec.encode(codec.parse([video], None)).max() == 255 * level
