import logging
import os
import sys
from pathlib import Path

import pytest
import transformers
from probes_kit import save, splits, tiny

from probes.cli import main
from probes.demos import write_treebank


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PROBES_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def treebank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("treebank")
    write_treebank(folder, 0, {"train": 60, "dev": 20, "test": 25})
    return folder


@pytest.fixture(scope="session")
def sst(treebank):
    return splits(treebank, "txt")


@pytest.fixture(scope="session")
def ud(treebank):
    return splits(treebank, "conllu")


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save(tiny("bert", transformers.AutoModelForMaskedLM), tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def real_data():
    if "REAL_DATA" not in os.environ:
        pytest.skip("REAL_DATA is not set")
    return Path(os.environ["REAL_DATA"])


@pytest.fixture
def run(monkeypatch, capsys):
    """The real entry point, in this process: gives the exit code, stdout and stderr."""

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["probes", *map(str, arguments)])
        log = logging.getLogger("probes")
        for name in ("handlers", "propagate", "level"):
            monkeypatch.setattr(log, name, getattr(log, name))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return invoke
