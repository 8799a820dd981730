import numpy as np
import pytest

from simdata import Simulator, raytracing
from simdata.scene import PALETTE


def test_the_visible_share_of_a_ball_is_the_share_of_its_colour():
    simulator = Simulator("balls3d", colour=True, frames=60, ranges={"count": 2})
    clip = min((simulator.clip(index) for index in range(4)), key=lambda clip: clip.visible.min())
    time, k = np.unravel_index(np.abs(clip.visible - 0.5).argmin(), clip.visible.shape)
    assert 0.3 < clip.visible[time, k] < 0.7
    hues = np.array([list(PALETTE.values())[code] for code in clip.attributes["colour"]])
    pixels = clip.frames[time].reshape(3, -1).T.astype(float)
    pixels = pixels[pixels.max(axis=1) > 95]
    owner = (pixels @ (hues.T / np.linalg.norm(hues, axis=1))).argmax(axis=1)
    share = (owner == k).sum() / (np.pi * clip.radii[time, k] ** 2)
    assert share == pytest.approx(clip.visible[time, k], abs=0.06)


def test_a_crowded_room_looks_the_same_when_only_neighbours_are_tried(monkeypatch):
    simulator = Simulator("balls3d", frames=5, size=32, ranges={"count": 24, "radius": 0.05})
    neighbours, found = raytracing._neighbours, []
    monkeypatch.setattr(
        raytracing, "_neighbours", lambda *x: found.append(neighbours(*x)) or found[-1]
    )
    sifted = simulator.clip(0).frames
    assert np.mean(found) < 0.4
    for value in (True, False):
        monkeypatch.setattr(
            raytracing, "_neighbours", lambda *_, x=value: np.full((2, 5, 24, 24), x)
        )
        assert np.array_equal(simulator.clip(0).frames, sifted) == value
