"""Recognising which fields of a record hold what."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from memguard.data.options import DataOptions, named_fields
from memguard.data.tasks import TASKS
from memguard.data.templates import format_fields
from memguard.errors import InputError
from memguard.example import Source

Kind = Literal["text", "prompt-completion", "alpaca", "chat", "token-ids", "format", "task"]

_TEXTS = ("text", "content")
_CHATS = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "response", "output", "answer")
_PROMPTS = ("prompt", "question", "input")
KNOWN_FIELDS = frozenset((*_TEXTS, *_CHATS, *_ANSWERS, *_PROMPTS, "instruction", "input_ids"))


@dataclass(frozen=True)
class Layout:
    kind: Kind
    fields: tuple[str, ...]

    def printable_fields(self, options: DataOptions) -> list[str]:
        """A lone column's name may be the first record of a table that has no header."""
        if named_fields(options) or self.kind != "text" or self.fields[0] in KNOWN_FIELDS:
            return list(self.fields)
        return ["(the only one)"]


class Fields:
    """A record's values by name, whatever the name's case."""

    def __init__(self, record: Any, source: Source) -> None:
        self.source = source
        record = plain(record)
        if isinstance(record, str):
            record = {"text": record}
        elif isinstance(record, list):
            record = {"messages" if is_chat(record) else "input_ids": record}
        elif not isinstance(record, Mapping):
            raise self.error(f"expected text or an object with fields, got {kind_of(record)}")
        self._values = {str(name): value for name, value in record.items()}
        self._spellings = {name.strip().lower(): name for name in reversed(self._values)}

    @property
    def names(self) -> list[str]:
        return list(self._values)

    @property
    def values(self) -> dict[str, Any]:
        return self._values

    def spelling(self, name: str) -> str | None:
        """A top-level field's name as the record writes it."""
        return name if name in self._values else self._spellings.get(name.lower())

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not _ABSENT

    def get(self, name: str) -> Any:
        value = self._find(name)
        return None if value is _ABSENT else plain(value)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise self.error(
                f"the field {name!r} is missing",
                "Add it, remove the record, or choose another field with --text-field",
            )
        return self.get(name)

    def error(self, cause: str, remedy: str = "Repair or remove the record") -> InputError:
        return InputError(f"{self.source}: {cause}. {remedy}.")

    def _find(self, name: str) -> Any:
        if (spelling := self.spelling(name)) is not None:
            return self._values[spelling]
        value: Any = self._values
        for key in name.split("."):
            if not isinstance(value, Mapping) or key not in value:
                return _ABSENT
            value = value[key]
        return value


_ABSENT = object()


def plain(value: Any) -> Any:
    """Arrays, tensors and tuples as lists; pandas' NaN for an empty cell as None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and value != value:
        return None
    return list(value) if isinstance(value, tuple) else value


def kind_of(value: Any) -> str:
    return "null" if value is None else f"a value of type {type(value).__name__}"


def is_chat(value: Any) -> bool:
    if isinstance(value, str):  # a table's cell holds its turns as JSON
        return bool(re.match(r"""\s*\[\s*\{\s*["']\w+["']\s*:""", value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def looks_like_name(name: str) -> bool:
    return len(name) <= 40 and bool(re.fullmatch(r"[^\W\d][\w.:()#-]*( [\w()#-]+){0,2}", name))


def printable_names(names: list[str]) -> list[str] | None:
    """None where they may be private: a headerless table's first row, or people as keys."""
    are_names = all(looks_like_name(name) and not re.search(r"\d{3}| ", name) for name in names)
    return names if are_names and len(names) <= 60 else None


def detect_layout(record: Fields, options: DataOptions) -> Layout:
    """The layout of a file, from its first record."""
    if missing := [name for name in named_fields(options) if name not in record]:
        raise record.error(f"there is no field {missing[0]!r}", _choose_among(record))
    if options.template in TASKS:
        return Layout("task", named_fields(options))
    if fields := format_fields(options.template):
        return Layout("format", fields)
    if options.text_field:
        value = record[options.text_field]
        if isinstance(value, list) and value and isinstance(value[0], int):
            return Layout("token-ids", (options.text_field,))
        return Layout("chat" if is_chat(value) else "text", (options.text_field,))
    if "input_ids" in record:
        return Layout("token-ids", ("input_ids",))

    found = _recognised(record)
    preferred = {
        "auto": (),
        "alpaca": ("alpaca", "prompt-completion"),
        "plain": ("prompt-completion", "alpaca"),
    }.get(options.template, ("chat", "prompt-completion", "alpaca"))
    found = [layout for layout in found if layout.kind in preferred] or found
    if len(found) == 1:
        return found[0]
    if found:
        readings = " or ".join(f"{layout.kind} ({', '.join(layout.fields)})" for layout in found)
        raise record.error(
            f"this could be read as {readings}", "Choose with --text-field or --template"
        )
    (only,) = record.names if len(record.names) == 1 else (None,)
    is_half_a_pair = bool(only and only.lower() in KNOWN_FIELDS)
    if only and looks_like_name(only) and not is_half_a_pair and isinstance(record[only], str):
        return Layout("text", (only,))
    raise record.error("it is not clear which field holds the text", _choose_among(record))


def _recognised(record: Fields) -> list[Layout]:
    def first(names: tuple[str, ...]) -> str | None:
        return next((name for name in names if name in record), None)

    found = []
    answer, prompt = first(_ANSWERS), first(_PROMPTS)
    if chat := first(_CHATS):
        found.append(Layout("text" if _is_prose(record[chat]) else "chat", (chat,)))
    if answer and "instruction" in record:
        context = "context" if "context" in record and "input" not in record else "input"
        found.append(Layout("alpaca", ("instruction", context, answer)))
    elif answer and prompt:
        found.append(Layout("prompt-completion", (prompt, answer)))
    if text := first(_TEXTS):
        found.append(Layout("text", (text,)))
    return found


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and not is_chat(value)


def _choose_among(record: Fields) -> str:
    names = printable_names(record.names)
    if names is None:
        return "Name the field with --text-field; a table needs a header row"
    return f"Choose one with --text-field: {', '.join(names)}"
