"""The code blocks of the docs, and their shell lines as bash would expand them."""

import importlib
import re
import subprocess
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("packages/*/*.md"), *ROOT.glob("docs/**/*.md")])
PROGRAMS = {
    "memguard": "memguard.cli",
    "probes": "probes.cli.app",
    "simdata": "simdata.cli",
    "psvit": "psvit.cli",
    "framecast": "framecast.cli",
}
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_CALL = re.compile(rf"(?:python run\.py )?((?:{'|'.join(PROGRAMS)}) .*?)(?: +(?:#|&&|\||>).*)?")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def program(name):
    return importlib.import_module(PROGRAMS[name])


def blocks(page):
    """(language, code), in order."""
    found = _BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, textwrap.dedent(code)) for language, code in found]


def prose(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))


def calls(code):
    """The words of each call of our programs. Each is expanded when it is asked for."""
    assignments = ""
    for line in code.replace("\\\n", " ").splitlines():
        if re.fullmatch(r'\w+="[^"`]*"', line):
            assignments += line + "\n"
        elif found := _CALL.fullmatch(line.strip()):
            script = f"{assignments}printf '%s\\0' {found[1]}"
            yield subprocess.check_output(["bash", "-c", script], text=True).split("\0")[:-1]
