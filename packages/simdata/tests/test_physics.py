import numpy as np
import pytest
import simdata_oracles as oracles
from scipy import stats

from simdata import Simulator
from simdata.dynamics import hard_spheres
from simdata.dynamics.hard_spheres import fly


@pytest.mark.parametrize(
    "error", [oracles.pendulum_error, oracles.moon_error, oracles.roller_error]
)
@pytest.mark.parametrize("split", ["train", "ood"])
def test_paths_match_scipys_solver(error, split):
    assert max(error(index=index, split=split, frames=50) for index in range(2)) < 0.01


def test_a_coarse_step_would_fail_that():
    assert oracles.moon_error(substeps=1, frame_interval=0.4) > 0.01


def test_the_roller_matches_through_flight_and_bounces():
    parameters = {"start": -2.9, "gravity": 60}
    _, _, state = oracles.motion("roller", parameters, frames=50)
    assert state[:, 4].sum() > 10
    assert oracles.roller_error(parameters=parameters, frames=50) < 0.01


@pytest.mark.parametrize("angle", [0.1, 1.5, 2.6])
def test_the_pendulums_period_is_the_elliptic_integral(angle):
    assert oracles.pendulum_period_error(angle) < 1e-5


def test_keplers_third_law():
    assert max(oracles.kepler_error(index) for index in range(4)) < 1e-5


@pytest.mark.parametrize("start", [-2.75, -2.9, -3])
def test_the_roller_takes_off_where_the_track_stops_pushing(start):
    assert oracles.take_off_error(start) < 0.01


@pytest.mark.parametrize("restitution", [0, 0.8, 1])
def test_the_roller_never_sinks_or_gains_energy(restitution):
    for start in np.linspace(2.6, 3, 25):
        parameters = {"start": start, "gravity": 140}
        x, y, vx, vy, _ = oracles.motion("roller", parameters, restitution=restitution)[2].T
        assert (y - oracles.TRACK(x)).min() > -1e-9
        energy = (vx**2 + vy**2) / 2 + 140 * y
        assert np.diff(energy).max() < 1e-4 * energy[0]
        assert np.hypot(vx, vy)[-10:].max() > 0


@pytest.mark.parametrize("name", ["balls2d", "balls3d"])
def test_collisions_conserve_and_nothing_tunnels_in_a_thousand_clips(name):
    energy, momentum, gap, meetings = oracles.collision_errors(name, 1000)
    assert meetings > 500
    assert max(energy, momentum) < 1e-12
    assert gap > -1e-12


@pytest.mark.parametrize("name", ["balls2d", "balls3d"])
def test_no_ball_sticks_in_a_thousand_clips(name):
    simulator = Simulator(name, ranges={"count": 3})
    for index in range(1000):
        moved = simulator.system.simulate(simulator.trial(index))
        x, v = np.split(moved.state[..., :-1], 2, axis=2)
        free = ~moved.collisions[1:]
        assert np.abs(np.diff(x, axis=0) - 0.04 * v[1:])[free].max() < 1e-12
        assert np.lib.stride_tricks.sliding_window_view(free, 12, axis=0).any(axis=2).all()


def test_a_glancing_blow_follows_the_line_of_centres():
    start = np.array([[0.3, 0.5], [0.6, 0.6]])
    flight = fly(start, np.array([[1.0, 0], [0, 0]]), np.array([0.1, 0.1]), np.array([0, 0.2]))
    struck = np.cos(np.pi / 6) * np.array([np.cos(np.pi / 6), 0.5])
    np.testing.assert_allclose(flight.velocities[1], [[1, 0] - struck, struck])
    np.testing.assert_allclose(flight.positions[1, 1], start[1] + struck * (0.03**0.5 - 0.1))


def test_taylor_green_decay_and_zero_divergence():
    assert oracles.taylor_green_error() < 1e-12
    assert oracles.divergence_error() < 1e-5


@pytest.mark.parametrize(
    "error", [oracles.fluid_error, oracles.wave_error, oracles.gray_scott_error]
)
def test_fields_match_a_fourier_solver(error):
    assert error() < 2e-3


def test_a_standing_waves_frequency():
    assert oracles.standing_wave_error() < 1e-5


@pytest.mark.parametrize("name", oracles.ORDERS)
def test_integrators_are_of_fourth_order(name):
    assert 3.7 < oracles.ORDERS[name]() < 4.6


def test_refused_orbits_do_not_skew_the_mass():
    simulator = Simulator("moon")
    drawn = [simulator.trial(index).parameters for index in range(1500)]
    assert stats.kstest([p["mass"] for p in drawn], "uniform", (72, 128)).pvalue > 0.01
    assert stats.kstest([p["speed"] for p in drawn], "uniform", (0.75, 0.45)).pvalue < 1e-6


@pytest.mark.parametrize(
    ("name", "target"), [("pendulum", "gravity"), ("moon", "mass"), ("roller", "gravity")]
)
def test_the_first_frame_does_not_give_the_target_away(name, target):
    assert oracles.predictability(name, target, 450) < 0.03
    assert oracles.predictability(name, target, 450, frames=2) > 0.15


@pytest.mark.parametrize("dimensions", [2, 3])
def test_a_crowd_moves_the_same_when_only_couples_within_reach_are_tried(monkeypatch, dimensions):
    rng, radii, times = np.random.default_rng(0), np.full(24, 0.04), np.linspace(0, 1, 20)
    start = hard_spheres.scatter(radii, dimensions, rng), rng.normal(0, 0.4, (24, dimensions))
    sift, tried = hard_spheres._within_reach, []
    monkeypatch.setattr(
        hard_spheres, "_within_reach", lambda *given: tried.append(sift(*given)) or tried[-1]
    )
    sifted = hard_spheres.fly(*start, radii, times)
    assert np.mean(list(map(len, tried))) < len(radii)
    monkeypatch.setattr(hard_spheres, "_FEW_COUPLES", 24**2)
    assert sifted.ball_hits.any()
    assert np.array_equal(sifted.positions, hard_spheres.fly(*start, radii, times).positions)
