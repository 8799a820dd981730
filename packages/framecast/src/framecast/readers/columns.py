"""Which of a table's columns are the task's. No other column is ever an input."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from framecast._common.columns import TEXT_NAMES, column_named, text_column
from framecast._common.errors import InputError, unknown
from framecast.example import Example
from framecast.readers.options import Options
from framecast.readers.places import split_named

_FILE = ("path", "file", "file_name", "filename", "file_path", "filepath")
# Unlike probes, framecast takes target before sentiment.
_LABEL = ("label", "labels", "class", "category", "target", "sentiment")
_ALIASES: Mapping[str, Sequence[str]] = {
    "text": TEXT_NAMES,
    "label": _LABEL,
    "labels": (*_LABEL, "tags"),
    "answer": ("label",),
    "image": ("img", "image_path", "picture", *_FILE),
    "audio": ("audio_path", "wav", "recording", *_FILE),
    "video": ("video_path", "video_filename", "gif_name", "clip", *_FILE),
    "boxes": ("box", "bbox", "bboxes", "groundtruth"),
}
_SPLIT = ("split", "subset")
_FLAG = "--column text=NAME"


def names_for(column: str, options: Options) -> list[str]:
    if column in options.columns:
        return [options.columns[column]]
    return [options.remembered.get(column, column), column, *_ALIASES.get(column, ())]


def matched(
    wanted: Sequence[str], names: Iterable[Any], options: Options, place: str
) -> dict[str, Any]:
    """Those of the wanted columns that are among `names`."""
    names = list(names)
    found = {column: column_named(names, names_for(column, options), place) for column in wanted}
    chosen = options.columns.get("text") or options.remembered.get("text")
    if "text" in wanted and not (chosen and column_named(names, [chosen], place) is not None):
        taken = {name for column, name in found.items() if column != "text"}
        free = (name for name in names if name not in taken)
        found["text"] = None if "text" in options.columns else text_column(free, place, _FLAG)
    return {column: name for column, name in found.items() if name is not None}


def examples_of(
    rows: Iterable[tuple[str, Mapping[Any, Any]]],
    wanted: Sequence[str],
    options: Options,
    split: str | None,
) -> Iterator[Example]:
    """Rows with their places. A test record may lack the answer, as benchmarks publish them."""
    known: dict[tuple[Any, ...], dict[str, Any]] = {}
    for place, row in rows:
        if not isinstance(row, Mapping):
            raise InputError(
                f"{place}: a record must have named fields. If it is a list, name its columns "
                f"by number, as in --column {wanted[0]}=0."
            )
        if (names := tuple(row)) not in known:
            known[names] = _columns(wanted, names, options, place)
        columns = known[names]
        own, group = (_text(row[columns[x]]) if x in columns else "" for x in (" split", " group"))
        if own and not split_named(own):
            raise InputError(
                f"{place}: the split must be train, val or test, not {own!r}. "
                f"Correct it, or rename the column {columns[' split']}."
            )
        home = split_named(own) or split
        for column in wanted[:-1] if home == "test" and len(wanted) > 1 else wanted:
            if column not in columns:
                raise InputError(
                    f"{place}: there is no {options.columns.get(column, column)} among "
                    f"{', '.join(map(str, names))[:300]}. Name it with --column {column}=NAME."
                )
        fields = {name: row[columns[name]] for name in wanted if name in columns}
        yield Example(fields, place, home, group or None)


def _columns(
    wanted: Sequence[str], names: Sequence[Any], options: Options, place: str
) -> dict[str, Any]:
    found = matched(wanted, names, options, place)
    # The space keeps these two apart from a task's own columns.
    if split := column_named(names, _SPLIT, place):
        found[" split"] = split
    if options.group_by and (group := column_named(names, [options.group_by], place)) is not None:
        found[" group"] = group
    elif options.group_by and not options.may_lack_group:
        raise unknown(f"column in {place} called", options.group_by, map(str, names))
    return found


def _text(cell: object) -> str:
    """pandas writes NaN for an empty cell."""
    return "" if cell is None or cell != cell else str(cell).strip()
