"""Progress bars on stderr, silent unless it is a terminal."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import length_hint
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

Item = TypeVar("Item")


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


def with_progress(
    label: str, items: Iterable[Item], total: int = 0, size: Callable[[Item], int] = lambda _: 1
) -> Iterator[Item]:
    """Yield `items` under a bar. Give the `total` of a generator, and the `size` of a batch."""
    with progress_bar(label, total or length_hint(items)) as advance:
        for item in items:
            yield item
            advance(size(item))
