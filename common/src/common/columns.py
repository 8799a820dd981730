"""Finding a table's header and its columns, by the names that a command asks for."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .errors import InputError, note

TEXT_NAMES = (
    *("text", "sentence", "review", "content", "utterance", "question"),
    *("message", "tweet", "phrase"),
)
LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "target")
MAX_TITLE_ROWS = 30

# For each column that a command needs, the names that it may have, with the usual one first.
Wanted = Sequence[Sequence[str]]
# A row's first line, and its cells.
Cells = tuple[int, list[Any]]


class Header(NamedTuple):
    """One way to read a table. Better readings compare greater."""

    wanted_columns: int
    has_columns: bool
    agreement: float
    line: int


def loose(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def column_named(names: Iterable[Any], choices: Iterable[str], place: str) -> Any | None:
    """The first of `choices` among `names`: as it is spelt, or else in any case."""
    names = list(names)
    for choice in choices:
        hits = [name for name in names if name == choice]
        hits = hits or [name for name in names if loose(name) == loose(choice)]
        if len(hits) > 1:
            raise InputError(f"{place}: both {hits[0]} and {hits[1]} may be {choice}. Rename one.")
        if hits:
            return hits[0]
    return None


def text_column(names: Iterable[Any], place: str, flag: str) -> Any | None:
    """`text`, or the only column with a usual name for it. One of two is half of the input."""
    names = list(names)
    hits = [hit for name in TEXT_NAMES if (hit := column_named(names, [name], place))]
    if len(hits) > 1 and loose(hits[0]) == "text":
        note(f"{place}: {hits[0]} is read as the text, and {' and '.join(hits[1:])} left out.")
    elif len(hits) > 1:
        raise InputError(
            f"{place}: the text may be in {' or in '.join(sorted(hits, key=names.index))}. "
            f"Choose one with {flag}, or join them into one column."
        )
    return hits[0] if hits else None


def spreadsheet_text(text: str) -> str:
    """For a CSV's cell. A spreadsheet would run text that begins like a formula."""
    return f"'{text}" if re.match(r"(?![-+]?[\d.]+$)[=+\-@\t\r]", text) else text


def looks_like_name(name: str) -> bool:
    return len(name) <= 40 and bool(re.fullmatch(r"[^\W\d][\w.:()#-]*( [\w()#-]+){0,2}", name))


def filled(cells: Iterable[Any]) -> list[str]:
    return [text for cell in cells if (text := str(cell).strip(" \t\r\n\x1a"))]


def _heads_an_index(cells: list[Any]) -> bool:
    """pandas and R leave the header's first cell empty, and fill it in every record."""
    names = filled(cells[1:])
    return not filled(cells[:1]) and 1 < len(set(names)) == len(cells) - 1


def find_header(sample: Iterable[Cells], wanted: Wanted) -> Header:
    """The row that names most of the wanted columns. Those above it are a title."""
    rows = [(line, cells) for line, cells in sample if filled(cells)]
    if not rows:
        return Header(0, False, 0, 1)
    groups = [set(map(loose, names)) for names in wanted]
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    top = rows[: MAX_TITLE_ROWS + 1]
    texts = [filled(cells) for _, cells in top]
    names = [{loose(text) for text in row if len(text) < 200} for row in texts]
    sizes = [len(row) + _heads_an_index(cells) for row, (_, cells) in zip(texts, top, strict=True)]
    scores = [min(len(row), sum(bool(row & group) for group in groups)) for row in names]

    def may_lie_below_a_title(at: int) -> bool:
        """A record is never dropped as a title, which fills fewer cells than the header does."""
        is_lone_column = width == 1 and any(loose(group[0]) in names[at] for group in wanted)
        is_fullest = all(above < sizes[at] for above in sizes[:at])
        return scores[at] > 1 or is_lone_column or is_fullest

    named = sorted((at for at, score in enumerate(scores) if score), key=lambda at: -scores[at])
    plausible = [
        at
        for at, (_, cells) in enumerate(top)
        if len(cells) == width and all(map(looks_like_name, texts[at]))
    ]
    fullest = max(plausible, key=lambda at: len(texts[at]), default=0)
    at = next(filter(may_lie_below_a_title, [*named, fullest, 0]))
    line, header = rows[at]
    agreement = sum(len(cells) == len(header) for _, cells in rows[at:]) / len(rows[at:])
    return Header(max(scores), len(header) > 1, agreement, line)
