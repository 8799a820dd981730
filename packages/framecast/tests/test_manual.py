"""The tutorial and the page on adding a task run as they are written, with a smaller model."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from framecast_kit import EXAMPLES, QUICK, command

import framecast

DOCS = Path(__file__).parents[3] / "docs/framecast"

pytestmark = pytest.mark.skipif(not DOCS.is_dir(), reason="needs the repository's docs")


def blocks(page):
    """(language, code), in order."""
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    ("page", "written"),
    [
        pytest.param("tutorial.md", "out/report/metrics.json", marks=pytest.mark.slow),
        ("add-a-task.md", "out/counting/preview.json"),
    ],
)
def test_a_pages_examples_run_in_order(page, written, tmp_path, monkeypatch, capsys):
    train = framecast.train
    monkeypatch.setattr(framecast, "train", lambda *given, **own: train(*given, **own | QUICK))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "counting.py").write_text(blocks("add-a-task.md")[0][1])
    sys.modules.pop("counting", None)  # another test imports the example's own file
    try:
        for language, code in blocks(page):
            if language == "python":
                exec(code, {"__name__": "__main__"})
            for line in re.findall(r"^framecast (.*)", code, re.MULTILINE) * (language == "bash"):
                status, _, error = command(monkeypatch, capsys, *shlex.split(line))
                assert status == 0, error
    finally:
        sys.modules.pop("counting", None)
    assert (tmp_path / written).exists()


def test_the_task_in_the_manual_is_the_example_file():
    assert blocks("add-a-task.md")[0][1] in (EXAMPLES / "counting.py").read_text()
