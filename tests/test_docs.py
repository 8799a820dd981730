"""Every page's links lead somewhere, and its examples use commands, flags and names that exist."""

import ast
import importlib
import re
import shutil

import pytest
import typer.main
from markdown_blocks import PAGES, PROGRAMS, blocks, calls, name_of, program, prose

every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)
OURS = {*PROGRAMS, "psvit_kernels"}


def broken_links(page):
    broken = []
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(target)
    return broken


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def unknown_flags(words):
    name, command, *arguments = words
    group = typer.main.get_command(program(name).app)
    if command not in group.commands:
        return [] if command in ("--help", "--version") else [command]
    parameters = group.commands[command].params
    known = {"--help", *(flag for own in parameters for flag in own.opts + own.secondary_opts)}
    return [word for word in arguments if word[:2] == "--" and word.split("=")[0] not in known]


def unknown_names(code):
    used = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module in OURS:
            used += [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in OURS:
            used.append((node.value.id, node.attr))
    return [name for home, name in used if name not in importlib.import_module(home).__all__]


def test_the_checks_catch_what_they_should(tmp_path):
    (tmp_path / "a.md").write_text("# A `b`, c\n[x](#a-b-c) [y](a.md#d) [z](b.md)")
    assert broken_links(tmp_path / "a.md") == ["a.md#d", "b.md"]
    assert unknown_flags(["simdata", "check", "x", "--out=y", "--fast"]) == ["--fast"]
    assert unknown_names("from probes import cli\nsimdata.check(simdata.files)") == ["cli", "files"]


@every_page
def test_links(page):
    assert not broken_links(page)


@every_page
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_examples_use_what_is_public(page):
    for language, code in blocks(page):
        if language == "bash":
            assert not [flag for words in calls(code) for flag in unknown_flags(words)], code
        elif language == "python":
            assert not unknown_names(code), code
