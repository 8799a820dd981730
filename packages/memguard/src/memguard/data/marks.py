"""The field in which a record lists its secrets, as texts or as spans of its text."""

from collections.abc import Mapping
from typing import Any

from memguard._common.chats import to_python
from memguard._common.errors import InputError
from memguard.data.layouts import Layout, Record, parse_cell

# What `memguard clean` leaves in place of a marked secret, so that spans keep their meaning.
MASK = "*"
_LABEL_KEYS = ("label", "kind", "type", "entity_type", "entity_group")


def marked_texts(record: Record, layout: Layout, field: str) -> list[str]:
    texts = (_mark_text(record, layout, field, mark).strip() for mark in marks_in(record, field))
    return [text for text in dict.fromkeys(texts) if text.strip(MASK)]


def mark_labels(record: Record, layout: Layout, field: str) -> dict[str, str]:
    """What each marked text is called, as in {"text": "gout", "label": "diagnosis"}."""
    labels = {}
    for mark in marks_in(record, field):
        if isinstance(mark, Mapping):
            given = [mark.get(key) for key in _LABEL_KEYS]
        else:
            given = list(mark[2:3]) if span_of(mark) else []
        if label := next((label for label in given if isinstance(label, str)), ""):
            labels[_mark_text(record, layout, field, mark).strip()] = label.strip()
    return labels


def marks_in(record: Record, field: str) -> list[Any]:
    value = record.get(field)
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        value = parse_cell(record, field, value)
    if value is None:
        return []
    return [*map(to_python, value)] if isinstance(value, list) else [value]


def span_of(mark: Any) -> tuple[int, int] | None:
    if isinstance(mark, Mapping):
        mark = [mark.get("start"), mark.get("end", mark.get("stop"))]
    match mark:
        case [int(start), int(stop), *_]:
            return start, stop
    return None


def with_span(mark: Any, start: int, stop: int) -> Any:
    if isinstance(mark, Mapping):
        return {**mark, "start": start, "end" if "end" in mark else "stop": stop}
    return type(mark)([start, stop, *mark[2:]])


def missing_mark(record: Record, field: str) -> InputError:
    return record.error(
        f"a secret in {field!r} does not occur in the record",
        'Spell it as the text does, and list several as JSON: ["one", "two"]',
    )


def _mark_text(record: Record, layout: Layout, field: str, mark: Any) -> str:
    if isinstance(mark, str | int):
        return str(mark)
    for key in ("text", "value") if isinstance(mark, Mapping) else ():
        if isinstance(mark.get(key), str):
            return str(mark[key])
    text, span = record.get(layout.fields[-1]), span_of(mark)
    if span is None or not isinstance(text, str):
        raise record.error(
            f"the field {field!r} should list texts or, for plain text and answers, "
            "[start, end] spans"
        )
    if not 0 <= span[0] < span[1] <= len(text):
        raise record.error(f"a span in {field!r} lies outside the {len(text)} characters of text")
    return text[span[0] : span[1]]
