import numpy as np
import pytest
import simdata_oracles as oracles

from simdata import Simulator
from simdata.systems import balls
from simdata.systems.balls import fly

every_box = pytest.mark.parametrize("name", ["balls2d", "balls3d"])
many_clips = pytest.mark.parametrize("clips", [100, pytest.param(1000, marks=pytest.mark.slow)])


@every_box
@many_clips
def test_collisions_conserve_and_nothing_tunnels(name, clips):
    energy, momentum, gap, meetings = oracles.collision_errors(name, clips)
    assert meetings > clips / 2
    assert max(energy, momentum) < 1e-12
    assert gap > -1e-12


@every_box
@many_clips
def test_no_ball_sticks(name, clips):
    simulator = Simulator(name, ranges={"count": 3})
    for index in range(clips):
        moved = simulator.system.simulate(simulator.trial(index))
        x, v = np.split(moved.state[..., :-1], 2, axis=2)
        free = ~moved.collisions[1:]
        assert np.abs(np.diff(x, axis=0) - 0.04 * v[1:])[free].max() < 1e-12
        assert np.lib.stride_tricks.sliding_window_view(free, 12, axis=0).any(axis=2).all()


def test_a_glancing_blow_follows_the_line_of_centres():
    start = np.array([[0.3, 0.5], [0.6, 0.6]])
    flight = fly(start, np.array([[1.0, 0], [0, 0]]), np.array([0.1, 0.1]), np.array([0, 0.2]))
    struck = np.cos(np.pi / 6) * np.array([np.cos(np.pi / 6), 0.5])
    np.testing.assert_allclose(flight.state[1, :, 2:], [[1, 0] - struck, struck])
    np.testing.assert_allclose(flight.state[1, 1, :2], start[1] + struck * (0.03**0.5 - 0.1))


@pytest.mark.parametrize("dimensions", [2, 3])
def test_a_crowd_moves_the_same_when_only_pairs_within_reach_are_tried(monkeypatch, dimensions):
    rng, radii, times = np.random.default_rng(0), np.full(24, 0.04), np.linspace(0, 1, 20)
    start = balls.scatter(radii, dimensions, rng), rng.normal(0, 0.4, (24, dimensions))
    sift, tried = balls._within_reach, []
    monkeypatch.setattr(
        balls, "_within_reach", lambda *given: tried.append(sift(*given)) or tried[-1]
    )
    sifted = balls.fly(*start, radii, times)
    assert np.mean(list(map(len, tried))) < len(radii)
    monkeypatch.setattr(balls, "_FEW_PAIRS", 24**2)
    assert sifted.extras["ball_hits"].any()
    assert np.array_equal(sifted.state, balls.fly(*start, radii, times).state)
