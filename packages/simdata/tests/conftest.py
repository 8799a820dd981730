import shlex
import shutil
import sys
from pathlib import Path

import pytest
from simdata_kit import SCENES

from simdata import Simulator, generate
from simdata.api import typed_digits
from simdata.cli import main
from simdata.systems.moving_mnist import write_idx


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    path = tmp_path_factory.mktemp("digits") / "some images-idx3-ubyte"
    write_idx(path, typed_digits())
    return path


@pytest.fixture
def settings_for(digits):
    return lambda name: {"digits": digits} if name == "moving-mnist" else {}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["simdata", *shlex.split(command)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets") / "scènes one"
    generate(Simulator("balls2d", **SCENES), folder, clips=20, workers=1)
    return folder


@pytest.fixture
def copy(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "copy"))
