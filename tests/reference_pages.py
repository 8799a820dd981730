"""The manual's reference, from the help texts and the docstrings. Run this file to rewrite it."""

import importlib
import inspect
import re
import typing
from pathlib import Path

from public_surface import PACKAGES, PROGRAMS, commands

DOCS = Path(__file__).parents[1] / "docs"
_NOTICE = "<!-- Made by `python run.py snapshots`. Edit the source, not this page. -->"


def pages():
    made = {DOCS / name.removeprefix("psvit_") / "api.md": _api_page(name) for name in PACKAGES}
    made |= {DOCS / name / "cli.md": _cli_page(name) for name in PROGRAMS}
    return {path: "\n\n".join([*parts, _NOTICE]) + "\n" for path, parts in made.items()}


def _api_page(package):
    """mkdocstrings fills in each `:::` line. The table is for readers on GitHub."""
    module = importlib.import_module(package)
    names = sorted(set(module.__all__) - {"__version__"}, key=lambda name: (name.lower(), name))
    rows = []
    for name in names:
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value)):
            summary = inspect.getdoc(value).partition("\n\n")[0]
            rows.append(_row(f"`{name}`", " ".join(summary.split())))
    return [
        f"# `{package}` in Python",
        f"Import each of these names from `{package}` itself. The built manual goes on to describe "
        f"every argument, as `help({package}.NAME)` does.",
        "\n".join(["| Name | What it is |", "|---|---|", *rows]),
        *(f"::: {package}.{name}" for name in names),
    ]


def _cli_page(program):
    parts = [
        f"# The `{program}` command",
        f"`{program} COMMAND --help` shows the same text. Exit codes and the rules of `--out` are "
        "[shared by all commands](../conventions.md).",
    ]
    for name, command in commands(program).items():
        arguments = [_label(own) for own in command.params if not own.opts[0].startswith("-")]
        parts += [
            f"## {program} {name}",
            f"```text\n{' '.join([program, name, *arguments])} [OPTIONS]\n```",
            _text(inspect.cleandoc(command.help or "")),
        ]
        declared, panels = inspect.signature(command.callback).parameters, {}
        for own in (own for own in command.params if not own.hidden):
            row = _row(f"`{_label(own)}`", _meaning(own, declared[own.name]), _default(own))
            panels.setdefault(own.rich_help_panel, []).append(row)
        for panel, rows in panels.items():
            parts += [f"**{_text(panel)}**"] if panel else []
            parts.append("\n".join(["| Argument | Meaning | Default |", "|---|---|---|", *rows]))
    return parts


def _row(*cells):
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _label(own):
    if own.opts[0].startswith("-"):
        return " ".join(filter(None, [", ".join(own.opts + own.secondary_opts), own.metavar]))
    name = (own.metavar or own.name).upper().strip("[].") + "..." * (own.nargs == -1)
    return name if own.required else f"[{name}]"


def _meaning(own, declared):
    choices = ", ".join(f"`{choice}`" for choice in _choices(declared.annotation))
    return " ".join([*_text(own.help or "").split(), *([f"One of {choices}."] if choices else [])])


def _choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [choice for inner in typing.get_args(hint) for choice in _choices(inner)]


def _default(own):
    if own.required:
        return "Required"
    if isinstance(own.show_default, str):
        return _text(own.show_default)
    if isinstance(own.default, bool):
        return "On" if own.default else ""
    return "" if own.default in (None, "", (), []) else f"`{own.default}`"


def _text(help_text):
    """Flags become code, and nothing else outside code is taken for markup."""
    parts = help_text.replace("\\[", "[").split("`")
    for index in range(0, len(parts), 2):
        plain = re.sub(r"[*\[\]]", r"\\\g<0>", parts[index]).replace("<", "&lt;")
        parts[index] = re.sub(r"(?<![\w-])--[a-z][\w-]*", r"`\g<0>`", plain)
    return "`".join(parts)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8", newline="\n")
