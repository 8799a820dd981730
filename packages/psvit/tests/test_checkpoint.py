from dataclasses import replace

import psvit_kit as kit
import pytest
import torch

from psvit.checkpoint import adapted

FILTERS = {"merges": 0, "patch_size": 8, "stem_filters": 3}


@pytest.mark.parametrize("stem", [{}, FILTERS, FILTERS | {"stem_depth": 1}], ids=str)
def test_grey_weights_give_the_same_frames_in_colour(stem):
    grey = kit.model(channels=1, stem_frames=2, **stem)
    colour = adapted(grey, replace(grey.config, channels=3), "grey")
    frames = kit.frames(grey, 3)
    torch.testing.assert_close(
        colour(frames.repeat(1, 1, 3, 1, 1)), grey(frames).repeat(1, 1, 3, 1, 1)
    )


def test_positions_stretch_to_another_size():
    grey = kit.model(channels=1)
    table = adapted(grey, replace(grey.config, image_size=(32, 48)), "grey").positions.space
    torch.testing.assert_close(table[[0, 23, -1]], grey.positions.space[[0, 11, -1]])
