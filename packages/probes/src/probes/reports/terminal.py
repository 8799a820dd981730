"""Results as plain text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from probes.reports.parts import Table

_MOST_LISTED = 20


def table_lines(table: Table) -> Iterator[str]:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if table.rows else ():
        cells = (
            cell.ljust(width) if place < table.labels else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        yield "  ".join(cells).rstrip()


def tree_lines(
    words: Sequence[str], heads: Sequence[int | None], head: int = 0, indent: str = ""
) -> Iterator[str]:
    below = [word for word, own in enumerate(heads) if own == head]
    for word in below:
        branch, stem = ("└─ ", "   ") if word == below[-1] else ("├─ ", "│  ")
        yield indent + branch * bool(head) + words[word]
        yield from tree_lines(words, heads, word + 1, indent + stem * bool(head))


def inspection_lines(found: Mapping[str, Any]) -> Iterator[str]:
    for name, value in found.items():
        if isinstance(value, dict):
            listed = [f"{key} {count:,}" for key, count in value.items()]
            if name == "depths" and value:
                mean = sum(int(depth) * n for depth, n in value.items()) / sum(value.values())
                listed = [f"mean {mean:.1f}", f"deepest {max(map(int, value))}"]
            elif len(listed) > _MOST_LISTED:
                listed[_MOST_LISTED:] = [f"and {len(listed) - _MOST_LISTED:,} more"]
            value = ", ".join(listed)
        if name != "format_version" and value != "":
            shown = f"{value:,}" if isinstance(value, int) else value
            yield f"{name.replace('_', ' '):<20}{shown}"
