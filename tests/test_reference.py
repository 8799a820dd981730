"""The reference is whole and current, and the manual builds."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
import textwrap

import pytest
from markdown_blocks import ROOT
from public_surface import PACKAGES
from reference_pages import pages


def undocumented(value):
    """What the docstrings of a function, or of a class and its public methods, leave out."""
    node = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    if isinstance(node, ast.FunctionDef):
        return _left_out(node, ast.get_docstring(node))
    text = ast.get_docstring(node)
    missing = [] if text else [node.name]
    inherited = {name for base in value.__mro__[1:] for name in vars(base)}
    for member in node.body:
        if isinstance(member, ast.AnnAssign) and not member.target.id.startswith("_"):
            if member.target.id not in inherited and not _names(text, member.target.id):
                missing.append(f"{node.name}.{member.target.id}")
        elif isinstance(member, ast.FunctionDef) and member.name == "__init__":
            missing += _left_out(member, f"{text} {ast.get_docstring(member)}")
        elif isinstance(member, ast.FunctionDef) and member.name not in inherited:
            missing += [] if member.name[0] == "_" else _left_out(member, ast.get_docstring(member))
    return missing


def _left_out(function, text):
    if not text:
        return [function.name]
    given = function.args
    names = [own.arg for own in given.posonlyargs + given.args + given.kwonlyargs]
    names = [name for name in names if name not in ("self", "cls") and name[0] != "_"]
    return [f"{function.name}({name})" for name in names if not _names(text, name)]


def _names(text, name):
    return re.search(rf"`{name}\b|^ *{name}( \(.*\))?:", text or "", re.MULTILINE)


def test_the_check_of_docstrings_catches_what_it_should():
    class Probe:
        """Reads `layer`."""

        layer: int
        rank: int

        def fit(self, rows, seed):
            """Fit it.

            Args:
                rows: The vectors, in the order of the seed.
            """

        def score(self): ...

    assert undocumented(Probe) == ["Probe.rank", "fit(seed)", "score"]


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_and_argument_is_documented(package):
    module = importlib.import_module(package)
    values = [inspect.unwrap(getattr(module, name)) for name in module.__all__]
    documented = [value for value in values if inspect.isclass(value) or inspect.isfunction(value)]
    assert not [gap for value in documented for gap in undocumented(value)]


def test_the_reference_pages_are_current():
    stale = [path for path, text in pages().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run `python run.py snapshots`."


@pytest.mark.slow
def test_the_manual_builds(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "held_out" in (tmp_path / "memguard/api.html").read_text(encoding="utf-8")
