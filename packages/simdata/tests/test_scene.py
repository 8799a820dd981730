import numpy as np
import pytest
import simdata_oracles as oracles

from simdata import Body, Disc, Line, Prop, Scene, Simulator
from simdata.clip import VideoFormat


@pytest.mark.parametrize("size", [32, 45, 128])
def test_a_lone_balls_centroid_is_its_stored_position(size):
    assert oracles.centroid_error(size, 8) < 0.05


def test_so_is_a_squares_and_a_triangles():
    assert oracles.centroid_error(64, 12, colour=True, settings={"shapes": True}) < 0.05


@pytest.mark.parametrize(("name", "settings"), [("balls2d", {"shapes": True}), ("balls3d", {})])
def test_boxes_and_radii_fit_what_is_drawn(name, settings):
    simulator = Simulator(name, frames=12, size=160, ranges={"count": 1}, settings=settings)
    for index in range(5):
        clip = simulator.clip(index)
        for frame, box, radius in zip(clip.frames, clip.boxes[:, 0], clip.radii[:, 0], strict=True):
            rows, columns = np.nonzero(frame[0] > 95)
            drawn = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            np.testing.assert_allclose(drawn, [*box[:2], *(box[:2] + box[2:])], atol=1.5)
            if name == "balls3d":
                assert len(rows) == pytest.approx(np.pi * radius**2, rel=0.06)


def test_a_body_that_leaves_the_frame_is_cut_off_and_does_not_wrap():
    path = np.array([[0, 0], [1, 0], [2, 0], [0, -1]])
    clip = Scene([Body(Disc(path, 0.25), path)], side=2).render(VideoFormat(4, 40, 1, 1.0))
    np.testing.assert_allclose(clip.visible[:, 0], [1, 0.5, 0, 0.5], atol=1e-3)
    areas = clip.frames.sum(axis=(1, 2, 3)) / 255
    np.testing.assert_allclose(areas, np.pi * 25 * clip.visible[:, 0], rtol=0.01)


@pytest.mark.parametrize("width", [0.4, 1.6, 5])
def test_a_line_has_the_same_ink_at_every_angle(width):
    angles = np.linspace(0, 2 * np.pi, 49)
    ends = 25 * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    frames = (
        Scene([Prop(Line(-ends, ends, width), 1)], side=64).render(VideoFormat(49, 64, 1, 1)).frames
    )
    area = 50 * width + np.pi * width**2 / 4
    np.testing.assert_allclose(
        frames.sum(axis=(1, 2, 3)) / 255, area, rtol=0.18 if width < 1 else 0.06
    )
