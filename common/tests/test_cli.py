"""Exit codes and messages. tests/test_conventions.py runs the five real programs."""

import sys

import pytest

from simdata._common import cli
from simdata._common.errors import InputError


@pytest.mark.parametrize(
    ("error", "options", "code", "said"),
    [
        (InputError("a\x1b[2Jb"), {}, 2, "simdata: a\ufffd[2Jb\n"),
        (KeyError("k"), {"exit_codes": {KeyError: 3}}, 3, "simdata: 'k'\n"),
        (MemoryError(), {"to_save_memory": "Less."}, 2, "simdata: Out of memory. Less.\n"),
        (ValueError("a secret"), {}, 70, "a secret"),
        (ValueError("a secret"), {"private": True}, 70, "an unexpected ValueError"),
        (KeyboardInterrupt(), {}, 130, ""),
    ],
)
def test_each_error_has_its_exit_code(monkeypatch, capsys, error, options, code, said):
    app = cli.program("A program.", "1.0")

    @app.command()
    def fail():
        raise error

    monkeypatch.setattr(sys, "argv", ["simdata", "fail"])
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with pytest.raises(SystemExit) as stop:
        cli.run(app, **options)
    errors = capsys.readouterr().err
    assert (stop.value.code, said in errors) == (code, True)
    assert not ("private" in options and "a secret" in errors)
