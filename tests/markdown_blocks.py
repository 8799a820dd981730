"""The code blocks of the docs, and their shell lines as bash would expand them."""

import re
import subprocess
import textwrap
from pathlib import Path

from public_surface import PROGRAMS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("packages/*/*.md"), *ROOT.glob("docs/**/*.md")])
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_CALL = re.compile(rf"(?:python run\.py )?((?:{'|'.join(PROGRAMS)}) .*?)(?: +(?:#|&&|\||>).*)?")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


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
