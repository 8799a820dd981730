"""What the packages promise changes only on purpose, and their command lines agree."""

import difflib
import importlib
import logging
import sys

import pytest
from public_surface import PACKAGES, PROGRAMS, SNAPSHOTS, api_lines, commands, program, surface

every_program = pytest.mark.parametrize("name", PROGRAMS)
LEVELS = ("leaf", "root")
MISSING_INPUT = {
    "memguard": "inspect absent.jsonl",
    "probes": "inspect absent.conllu",
    "simdata": "check absent",
    "psvit": "export absent --out out",
    "framecast": "export absent --out out",
}


@pytest.mark.parametrize("package", PACKAGES)
def test_the_api_and_the_command_line_match_their_snapshot(package):
    pinned = (SNAPSHOTS / f"{package}.txt").read_text(encoding="utf-8").splitlines()
    changes = list(difflib.unified_diff(pinned, surface(package).splitlines(), lineterm=""))
    advice = "If this is meant, run `python run.py snapshots` and add it to the changelog."
    assert not changes, "\n".join([*changes, advice])


def test_a_snapshot_holds_names_kinds_types_and_defaults():
    def study(a, /, b: int = 2, *, levels=LEVELS) -> str: ...

    lines = [line.strip() for line in api_lines("study", study)]
    assert lines == ["def study -> str", "a", "/", "b: int = 2", "*", "levels = ('leaf', 'root')"]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def invoke(name, line):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *line.split()])
        log = logging.getLogger(name)
        for setting in ("handlers", "propagate", "level"):
            monkeypatch.setattr(log, setting, getattr(log, setting))
        with pytest.raises(SystemExit) as stopped:
            program(name).main()
        return stopped.value.code, *capsys.readouterr()

    return invoke


@every_program
def test_versions_and_bad_input_look_alike(name, run, tmp_path):
    assert run(name, "--version") == (
        0,
        f"{name} {importlib.import_module(name).__version__}\n",
        "",
    )
    assert run(name, "demo --no-such-flag")[:2] == (2, "")
    code, out, error = run(name, MISSING_INPUT[name])
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert error.startswith(f"{name}: ")
    assert "absent" in error
    assert not list(tmp_path.iterdir())


@every_program
def test_shared_flags_agree(name):
    flags = {
        command: {own.opts[0]: own.default for own in found.params}
        for command, found in commands(name).items()
    }
    assert {"--out", "--seed", "--device"} <= flags["demo"].keys()
    for command, own in flags.items():
        assert ("--out" in own) == ("--overwrite" in own), command
        assert not own.get("--overwrite"), command
        # None leaves the default to a preset or a file of settings.
        assert own.get("--seed") in (0, None), command
        assert own.get("--device") in ("auto", None), command
