"""Every page's links lead somewhere, and its examples use commands, flags and names that exist."""

import ast
import importlib
import re
import shutil

import pytest
from markdown_blocks import PAGES, blocks, calls, name_of, prose
from public_surface import PACKAGES, PROGRAMS, commands

every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


def broken_links(page):
    broken = []
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        if not path.exists() or (anchor and anchor not in sections(path)):
            broken.append(target)
    return broken


def stale_figures(page):
    """A link's text that quotes figures must take them from the section that it leads to."""
    stale = []
    links = re.findall(r"\[([^]]*)\]\(([^)#]*(?:results|findings)\.md)#?([^)]*)", prose(page))
    for text, file, anchor in links:
        source = _NUMBER.findall(sections(page.parent / file).get(anchor, ""))
        stale += [number for number in _NUMBER.findall(text) if number not in source]
    return stale


def sections(page):
    """The prose under each heading, up to the next one of any level, by its anchor."""
    _, *parts = re.split(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"): heading + text
        for heading, text in zip(parts[::2], parts[1::2], strict=True)
    }


def unknown_flags(words):
    name, command, *arguments = words
    if command not in (known_commands := commands(name)):
        return [] if command in ("--help", "--version") else [command]
    parameters = known_commands[command].params
    known = {"--help", *(flag for own in parameters for flag in own.opts + own.secondary_opts)}
    return [word for word in arguments if word[:2] == "--" and word.split("=")[0] not in known]


def unknown_names(code):
    used = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module in PACKAGES:
            used += [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in PACKAGES:
            used.append((node.value.id, node.attr))
    return [name for home, name in used if name not in importlib.import_module(home).__all__]


def test_the_checks_catch_what_they_should(tmp_path):
    (tmp_path / "a.md").write_text("# A `b`, c\n[x](#a-b-c) [y](a.md#d) [z](b.md)")
    assert broken_links(tmp_path / "a.md") == ["a.md#d", "b.md"]
    (tmp_path / "results.md").write_text("# Speed\n5,500 in 1.25.\n## Size\n1.2 MB")
    (tmp_path / "b.md").write_text("[5,500 in 1.2](results.md#speed) [1.25](results.md)")
    assert stale_figures(tmp_path / "b.md") == ["1.2", "1.25"]
    assert unknown_flags(["simdata", "check", "x", "--out=y", "--fast"]) == ["--fast"]
    assert unknown_names("from probes import cli\nsimdata.check(simdata.files)") == ["cli", "files"]


@every_page
def test_links_lead_somewhere_and_quote_current_figures(page):
    assert not broken_links(page)
    assert not stale_figures(page)


@every_page
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_examples_use_what_is_public(page):
    inline = re.findall(rf"`((?:{'|'.join(PROGRAMS)}) [a-z][^`]*)`", prose(page))
    assert not [flag for call in inline for flag in unknown_flags(call.split())]
    for language, code in blocks(page):
        if language == "bash":
            assert not [flag for words in calls(code) for flag in unknown_flags(words)], code
        elif language == "python":
            assert not unknown_names(code), code
