import numpy as np
import pytest
import simdata_oracles as oracles

from simdata import Simulator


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


def test_the_rod_is_drawn_to_scale():
    clip = Simulator("pendulum", frames=1, ranges={"angle": 0, "length": 0.9}).clip()
    np.testing.assert_allclose(clip.positions[0, 0], [64, 64 + 0.9 * 128 / 2.4], atol=1e-4)
    assert clip.frames[0, 0, 64:112, 64].min() > 75


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("pendulum", "gravity"),
        pytest.param("moon", "mass", marks=pytest.mark.slow),
        pytest.param("roller", "gravity", marks=pytest.mark.slow),
    ],
)
def test_the_first_frame_does_not_give_the_target_away(name, target):
    assert oracles.predictability(name, target, 450) < 0.03
    assert oracles.predictability(name, target, 450, frames=2) > 0.15
