"""The examples of the README and the manual run as they are written, with fewer clips."""

import re
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from simdata.cli import main

PACKAGE = Path(__file__).parents[1]
DOCS = PACKAGE.parents[1] / "docs/simdata"
EXAMPLE = PACKAGE / "examples/double_pendulum.py"
WITHOUT_EXAMPLES = ("results.md", "api.md", "cli.md")
PAGES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name != "README.md"))
    for page in (PACKAGE / "README.md", *sorted(DOCS.glob("*.md")))
    if page.name not in WITHOUT_EXAMPLES
]
SMALLER = {"generate": ["--clips", "10", "--workers", "1"], "preview": ["--clips", "1"]}

pytestmark = pytest.mark.skipif(not DOCS.is_dir(), reason="needs the repository's docs")


def blocks(page):
    """(language, code), in order."""
    text = page.read_text(encoding="utf-8")
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def commands(code):
    lines = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]
    # The demo has a test of its own.
    return [words for words in lines if words[:1] == ["simdata"] and words[1] != "demo"]


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # simdata adds a system's folder,
    monkeypatch.delitem(sys.modules, "double_pendulum", raising=False)  # and imports it once
    shutil.copy(EXAMPLE, ".")
    names = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language == "python" and (saved := re.match(r"# (\w+)\.py\n", code)):
            Path(f"{saved[1]}.py").write_text(code)
            monkeypatch.delitem(sys.modules, saved[1], raising=False)
        elif language == "python" and ("torch" not in code or find_spec("torch")):
            exec(code, names)
        elif language == "bash":
            for words in commands(code):
                monkeypatch.setattr(sys, "argv", words + SMALLER.get(words[1], []))
                with pytest.raises(SystemExit) as stopped:
                    main()
                assert stopped.value.code == 0, words


def test_the_system_in_the_docs_is_the_example_file():
    (shown,) = (code for kind, code in blocks(DOCS / "custom-system.md") if kind == "python")
    assert shown in EXAMPLE.read_text()
