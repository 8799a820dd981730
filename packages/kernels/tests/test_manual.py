"""The examples of the README and the manual run as they are written."""

import doctest
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1]
DOCS = PACKAGE.parents[1] / "docs/kernels"

pytestmark = pytest.mark.skipif(not DOCS.is_dir(), reason="needs the repository's docs")


def examples(page):
    """(language, code), in order."""
    text = page.read_text(encoding="utf-8")
    return re.findall(r"^```(python|pycon)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


PAGES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name == "tutorial.md"))
    for page in (PACKAGE / "README.md", *sorted(DOCS.glob("*.md")))
    if examples(page)
]


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run_in_order(page):
    names = {"__name__": "__main__"}
    for language, code in examples(page):
        if language == "python":
            exec(code, names)
        else:
            session = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            assert not doctest.DocTestRunner().run(session, clear_globs=False).failed
            names |= session.globs
