import logging
import os
import sys
from pathlib import Path

import pytest
import transformers
from probes_chats import chat_model, labelled, write_lines
from probes_kit import (
    SPLITS,
    noise_and,
    parent_sentiment,
    save,
    splits,
    tiny,
    write,
)

import probes
from probes.cli import main
from probes.corpus import Splits
from probes.demos import write_treebank
from probes.readers.corpora import read_corpus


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


@pytest.fixture(scope="session")
def corpora(sst):
    return Splits(read_corpus(sst.dev), read_corpus(sst.dev), read_corpus(sst.test))


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reviews")
    for split, count in zip(SPLITS, (48, 12, 12), strict=True):
        lines = (
            f"{'the ' * (n % 5)}{split[-1]} {['good', 'dull'][n % 2]},{['yes', 'no'][n % 2]}\n"
            for n in range(count)
        )
        write(folder / f"{split}.csv", "text,label\n" + "".join(lines))
    return splits(folder, "csv")


@pytest.fixture
def few_rounds(monkeypatch):
    """Planted labels are separable, so their loss would go on falling for thousands of steps."""
    monkeypatch.setattr("probes.methods.classifiers.MAX_ROUNDS", 4)
    monkeypatch.setattr("probes.methods.structural.MAX_ROUNDS", 8)


@pytest.fixture(scope="session")
def planted(sst, tmp_path_factory):
    out = tmp_path_factory.mktemp("planted")
    arrays = noise_and(sst, parent_sentiment)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("probes.methods.classifiers.MAX_ROUNDS", 4)  # as `few_rounds` does
        return probes.ancestors(arrays, *sst, levels=["parent1", "root"], seeds=2, out=out), out


@pytest.fixture
def quickly(monkeypatch):
    """One round of training, and no figures."""
    monkeypatch.setattr("probes.methods.classifiers.MAX_ROUNDS", 1)
    monkeypatch.setattr("probes.methods.structural.MAX_ROUNDS", 1)
    monkeypatch.setattr("probes.methods.structural.ROUND_STEPS", 1)
    monkeypatch.setattr("probes.reports.pages.sweep_sections", lambda *_: [])
    monkeypatch.setattr(
        "probes.reports.publishing.write_page", lambda _, folder: (folder / "index.html").touch()
    )


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    return save(chat_model(), tmp_path_factory.mktemp("chat model"))


@pytest.fixture(scope="session")
def kept(chat_folder, tmp_path_factory):
    """A run on labelled chats, with its folder."""
    home = tmp_path_factory.mktemp("kept")
    data = write_lines(home / "chats.jsonl", labelled())
    options = {"layers": [1], "dtype": "float32", "cache": home / "cache", "positive": "good"}
    return probes.classify(chat_folder, data=data, out=home / "run", **options), home / "run"
