import pytest
import simdata_oracles as oracles


@pytest.mark.parametrize("name", oracles.ORDERS)
def test_integrators_are_of_fourth_order(name):
    assert 3.7 < oracles.ORDERS[name]() < 4.6
