import multiprocessing
from dataclasses import replace
from functools import partial

import psvit_kit as kit
import pytest
import torch

from psvit.data.clips import Transform
from psvit.data.loader import WindowSampler, batches
from psvit.data.sources import open_source

CLIPS = kit.drifting(20, 10)


def test_a_short_clip_shortens_only_its_own_window():
    clips = open_source([CLIPS[0], CLIPS[1, :4]]).clips()
    windows = WindowSampler(clips, Transform(1, (16, 16), False), [6], 0)
    assert {len(windows(6, number)) for number in range(50)} == {4, 6}


@pytest.mark.parametrize(
    "method",
    [
        pytest.param("forkserver", marks=pytest.mark.slow),
        pytest.param("spawn", marks=pytest.mark.very_slow),
    ],
)
def test_workers_start_on_more_clips_than_a_process_can_pass_descriptors(method):
    given = open_source([torch.full((3, 1, 2, 2), float(n)) for n in range(600)]).clips()
    clips = [replace(clip, is_decoded=n % 2 == 1) for n, clip in enumerate(given)]  # and so kept
    windows = partial(WindowSampler(clips, Transform(1, (2, 2), True), [3], 0), 3)
    orders = [(0, range(50))]
    usual = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        (alone,), (helped,) = (batches([windows], orders, n, torch.device("cpu")) for n in (0, 1))
    finally:
        multiprocessing.set_start_method(usual, force=True)
    torch.testing.assert_close(helped, alone)
