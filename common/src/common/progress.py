"""Progress bars on stderr, silent unless it is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress


@contextmanager
def progress_bar(
    label: str, total: int | None, *, done: int = 0, shown: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar."""
    if not (shown and sys.stderr.isatty()):
        yield lambda _: None  # in older releases of rich, a disabled bar prints an empty line
        return
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        # One step can take minutes, and an estimate needs two of them.
        speed_estimate_period=600,
    ) as progress:
        task = progress.add_task(escape(label), total=total, completed=done)
        yield lambda steps: progress.advance(task, steps)
