"""The secrets that a record lists in a field of its own."""

from collections.abc import Mapping
from typing import Any

from memguard.data.layouts import Fields, Layout, parsed, plain

# What `memguard clean` leaves in place of a marked secret, so that spans keep their meaning.
MASK = "*"


def marked_texts(record: Fields, layout: Layout, field: str) -> list[str]:
    value = record.get(field)
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        value = parsed(record, field, value)
    if value is None:
        return []
    marks = value if isinstance(value, list) else [value]
    texts = (_text(record, layout, field, plain(mark)).strip() for mark in marks)
    return [text for text in dict.fromkeys(texts) if text.strip(MASK)]


def _text(record: Fields, layout: Layout, field: str, mark: Any) -> str:
    if isinstance(mark, str | int):
        return str(mark)
    if isinstance(mark, Mapping):
        for key in ("text", "value"):
            if isinstance(mark.get(key), str):
                return str(mark[key])
        mark = [mark.get("start"), mark.get("end", mark.get("stop"))]
    text = record.get(layout.fields[-1])
    match mark:
        case [int(start), int(stop), *_] if isinstance(text, str):
            if 0 <= start < stop <= len(text):
                return text[start:stop]
            raise record.error(
                f"a span in {field!r} lies outside the {len(text)} characters of text"
            )
    raise record.error(
        f"the field {field!r} should list texts or, for plain text and answers, [start, end] spans"
    )
