import pytest

from simdata.demo import typed_digits
from simdata.idx import write_idx


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    path = tmp_path_factory.mktemp("digits") / "some images-idx3-ubyte"
    write_idx(path, typed_digits())
    return path


@pytest.fixture
def settings_for(digits):
    return lambda name: {"digits": digits} if name == "moving-mnist" else {}
