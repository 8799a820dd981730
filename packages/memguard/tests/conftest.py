import functools
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from memguard_kit import fit, make_model, make_tokenizer, sentences

from memguard.cli import main

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tokenizer():
    return make_tokenizer()


@pytest.fixture(scope="session")
def texts():
    """Eight to learn, four that share only part of those, and two never seen."""
    learnt = sentences([44, 61, 50, 34, 27, 15, 47, 72])
    tails = sentences([25, 30, 12, 40], seed=1)
    heads = [
        " ".join(learnt[at].split()[:keep]) for at, keep in ((0, 22), (1, 27), (2, 33), (7, 17))
    ]
    spliced = [f"{head} {tail}" for head, tail in zip(heads, tails, strict=True)]
    return learnt + spliced + sentences([45, 23], seed=2)


@pytest.fixture(scope="session")
def tuned(tokenizer, texts):
    """Shared between tests: copy a model before changing it."""

    @functools.cache
    def tune(architecture="gpt2", **overrides):
        return fit(make_model(architecture, **overrides), tokenizer(texts[:8]).input_ids)

    return tune


@pytest.fixture(scope="session")
def model_folder(tuned, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tuned().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def data_file(texts, tmp_path):
    path = tmp_path / "données privées.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["memguard", *map(str, arguments)])
        monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=printed.out, err=printed.err)

    return run


@pytest.fixture
def counted(monkeypatch):
    """Counts the calls of a function, or with `size` the sizes of what they are given."""

    def count(owner, name, size=lambda *_, **__: 1):
        sizes, function = [], getattr(owner, name)

        def counting(*given, **more):
            sizes.append(size(*given, **more))
            return function(*given, **more)

        monkeypatch.setattr(owner, name, counting)
        return sizes

    return count


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing them takes most of a tiny audit's time."""
    monkeypatch.setattr("memguard.reports.audit_page._charts", lambda *_: {})
