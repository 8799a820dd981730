"""Printing what a command found."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from probes._common.errors import printable
from probes.reports.terminal import table_lines

if TYPE_CHECKING:
    from probes.results import Result


def show(lines: Iterable[str]) -> None:
    print(printable("\n".join(lines)))


def invitation(out: Path) -> str:
    return f"Open {Path(out, 'index.html')}"


def show_result(result: "Result", out: Path) -> None:
    from probes.reports import tables

    notes = [f"Note: {note}" for note in result.notes]
    ending = f"Took {result.minutes:.1f} minutes. {invitation(out)}"
    show([*table_lines(tables.summary(result)), *notes, ending])


def show_sweep(results: "list[Result]", out: Path) -> None:
    from probes.reports import tables

    notes = [f"Note: {note}" for note in tables.notes_across_models(results)]
    show([*table_lines(tables.across_models(results)), *notes, invitation(out)])
