import pytest
import simdata_oracles as oracles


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
