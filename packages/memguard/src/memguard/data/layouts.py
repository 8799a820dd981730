"""A record's fields, the strings in them, and its layout: which of the fields hold what."""

import datetime
import numbers
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from memguard._common.chats import is_chat, literal, to_python
from memguard._common.columns import looks_like_name
from memguard._common.errors import InputError
from memguard._common.json_tables import KEY, VALUE
from memguard.data.options import DataOptions, format_fields, named_fields
from memguard.data.tasks import TASKS
from memguard.data.tokens import Source

SYSTEM_KEYS = ("system", "system_prompt", "systemInstruction", "system_instruction")
REASONING_KEYS = (
    *("reasoning_content", "thinking", "reasoning", "thought", "thoughts"),
    *("chain_of_thought", "reasoning_details", "thinking_blocks"),
)
_TEXTS = ("text", "content")
_CHATS = ("messages", "conversations", "conversation", "contents")
_ANSWERS = ("completion", "response", "output", "answer")
_PROMPTS = ("prompt", "question", "input")
_PREFERENCES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
KNOWN_FIELDS = frozenset(
    (*_TEXTS, *_CHATS, *_ANSWERS, *_PROMPTS, "instruction", "input_ids", *sum(_PREFERENCES, ()))
)
# Some trainer reads these, so even one word in them is text.
TRAINED_FIELDS = KNOWN_FIELDS.union(
    map(str.lower, SYSTEM_KEYS), REASONING_KEYS, ("context", "history")
)
# Their numbers spell nothing.
TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks")
_PACKING = ("seq_lengths", "position_ids")

_ABSENT = object()


class Record:
    """A record's values by name, whatever the name's case."""

    def __init__(self, record: Any, source: Source) -> None:
        self.source = source
        record = to_python(record)
        if isinstance(record, str | list):
            record = {_name_for(record): record}
        elif isinstance(record, dict) and VALUE in record:
            record = {_name_for(v) if name == VALUE else name: v for name, v in record.items()}
        elif not isinstance(record, Mapping):
            raise self.error(f"expected text or an object with fields, got {_type_of(record)}")
        self.values = {str(name): value for name, value in record.items()}
        self.names = list(self.values)
        self._spellings = {name.strip().lower(): name for name in reversed(self.values)}
        # The lists and objects that were found written out in a string, as in a table's cell.
        self.decoded: dict[str, Any] = {}

    def spelling(self, name: str) -> str | None:
        """A top-level field's name as the record writes it."""
        return name if name in self.values else self._spellings.get(name.lower())

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not _ABSENT

    def get(self, name: str) -> Any:
        value = self._find(name)
        return None if value is _ABSENT else to_python(value)

    def has(self, name: str) -> bool:
        """Whether the field is filled. Tables give every record the columns of all."""
        value = self.get(name)
        return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})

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
            return self.values[spelling]
        if "." not in name:
            return _ABSENT
        value: Any = self.values
        for key in name.split("."):
            if not isinstance(value, Mapping) or key not in value:
                return _ABSENT
            value = value[key]
        return value


@dataclass(frozen=True)
class Layout:
    # text, prompt-completion, alpaca, chat, preference, tree, token-ids, format or task.
    kind: str
    fields: tuple[str, ...]
    # The fields of other layouts that fit too, where --template chose among them.
    passed_over: tuple[str, ...] = ()

    def printable_fields(self, options: DataOptions) -> list[str]:
        """A lone column's name may be the first record of a table that has no header."""
        if named_fields(options) or self.kind != "text" or self.fields[0] in KNOWN_FIELDS:
            return list(self.fields)
        return ["(the only one)"]


def detect_layout(record: Record, options: DataOptions) -> Layout:
    """The layout of one record. Its neighbours may have others."""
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
    if record.has("input_ids"):
        return Layout("token-ids", ("input_ids",))

    fitting = _recognised(record, record.has) or _recognised(record, record.__contains__)
    if not fitting and "input_ids" in record:
        return Layout("token-ids", ("input_ids",))
    preferred = {
        "auto": (),
        "alpaca": ("alpaca", "prompt-completion"),
        "plain": ("prompt-completion", "alpaca"),
    }.get(options.template, ("chat", "prompt-completion", "alpaca"))
    found = [layout for layout in fitting if layout.kind in preferred] or fitting
    if len(found) == 1 or (found and not any(map(record.has, found[-1].fields))):
        others = (name for layout in fitting if layout != found[0] for name in layout.fields)
        return Layout(found[0].kind, found[0].fields, tuple(others))
    if found:
        readings = " or ".join(f"{layout.kind} ({', '.join(layout.fields)})" for layout in found)
        raise record.error(
            f"this could be read as {readings}", "Choose with --text-field or --template"
        )
    names = [name for name in record.names if name != KEY]
    only = names[0] if len(names) == 1 else None
    is_half_a_pair = bool(only and only.lower() in KNOWN_FIELDS)
    if only and looks_like_name(only) and not is_half_a_pair and isinstance(record[only], str):
        return Layout("text", (only,))
    raise record.error("it is not clear which field holds the text", _choose_among(record))


def _recognised(record: Record, counts: Callable[[str], bool]) -> list[Layout]:
    """The layouts that fit, where one field that `counts` is enough for each."""

    def first(*names: str) -> str | None:
        present = [name for name in names if name in record]
        return next(filter(record.has, present), next(iter(present), None))

    if tree := _tree_field(record):
        return [Layout("tree", (tree,))]
    asking: tuple[str, ...] = ()
    if (prompt := first("instruction", *_PROMPTS)) and "instruction" in record:
        is_alpaca = record.has("instruction") or prompt in ("instruction", "input")
        context = first("input", "context") or "input"
        asking = ("instruction", context) if is_alpaca else (prompt,)
    elif prompt:
        asking = (prompt,)
    chat = first(*_CHATS)

    for answers in _PREFERENCES:
        if all(name in record for name in answers) and any(map(counts, answers)):
            if not any(map(record.has, asking)):
                asking = (chat,) if chat and record.has(chat) else ()
            return [Layout("preference", (*asking, *answers))]
    found = []
    if chat and counts(chat):
        found.append(Layout("text" if _is_prose(record[chat]) else "chat", (chat,)))
    # A prompt beside a chat or a text, with no answer, is a copy or a label.
    answer, text = first(*_ANSWERS), first(*_TEXTS)
    is_alone = not found and not (text and counts(text))
    if answer and asking and (counts(answer) or (is_alone and any(map(counts, asking)))):
        kind = "alpaca" if len(asking) == 2 else "prompt-completion"
        found.append(Layout(kind, (*asking, answer)))
    if text and counts(text):
        found.append(Layout("text", (text,)))
    return found


def _tree_field(record: Record) -> str | None:
    """OpenAssistant's trees are a first message with its replies, bare or under `prompt`."""
    if isinstance(record.get("replies"), list) and "role" in record:
        return "replies"
    root = record.get("prompt")
    return "prompt" if isinstance(root, Mapping) and "role" in root and "text" in root else None


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and not is_chat(value)


def _choose_among(record: Record) -> str:
    names = printable_names(record.names)
    if names is None:
        return "Name the field with --text-field; a table needs a header row"
    return f"Choose one with --text-field: {', '.join(names)}"


def printable_names(names: list[str]) -> list[str] | None:
    """None where they may be private: a headerless table's first row, or people as keys."""
    are_names = all(looks_like_name(name) and not re.search(r"\d{3}| ", name) for name in names)
    return names if are_names and len(names) <= 60 else None


def first_few(names: Collection[str], count: int, separator: str = ", ") -> str:
    more = len(names) - count
    return separator.join(list(names)[:count]) + f" and {more:,} more" * (more > 0)


def shortened(sentences: list[str], count: int, rest: str) -> list[str]:
    more = len(sentences) - count
    return sentences if more <= 1 else [*sentences[:count], f"{rest}: {more:,}."]


def _name_for(value: Any) -> str:
    return "text" if isinstance(value, str) else "messages" if is_chat(value) else "input_ids"


def as_text(record: Record, name: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = " ".join(value)
    elif isinstance(value, int | float):
        value = str(value)
    if not isinstance(value, str):
        raise record.error(f"the field {name!r} should be text, and holds {_type_of(value)}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise record.error(f"the field {name!r} holds half of a Unicode surrogate pair") from None
    return value


def as_list(record: Record, name: str, value: Any) -> list[Any]:
    items = to_python(parse_cell(record, name, value)) or []
    if not isinstance(items, list):
        raise record.error(f"the field {name!r} should be a list, and holds {_type_of(items)}")
    return items


def parse_cell(record: Record, name: str, value: Any) -> Any:
    """The value or, for a string such as a table's cell, the list or object written in it."""
    if not isinstance(value, str):
        return value
    try:
        found = literal(value) if value.strip() else None
    except ValueError:
        raise record.error(f"the field {name!r} is not valid JSON") from None
    record.decoded[value] = found
    return found


def _type_of(value: Any) -> str:
    return "null" if value is None else f"a value of type {type(value).__name__}"


def map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    value = to_python(value) if hasattr(value, "tolist") else value
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_strings(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def strings_in(value: Any) -> list[str]:
    found: list[str] = []
    map_strings(value, found.append)
    return found


def texts_in(value: Any) -> list[str]:
    """The strings, and after them the keys, numbers and dates, which a template may print too."""
    return [*strings_in(value), *_others_in(value)]


def scalar_text(value: Any) -> str | None:
    """Of a number or a date."""
    is_scalar = isinstance(value, numbers.Number | datetime.date) and not isinstance(value, bool)
    return str(value) if is_scalar else None


def _others_in(value: Any) -> Iterator[str]:
    value = to_python(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield str(key)
            if key in _PACKING:  # they spell nothing either, but reports number what follows them
                yield from ("" for _ in _others_in(item))
            elif key not in TOKEN_FIELDS:
                yield from _others_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from _others_in(item)
    elif text := scalar_text(value):
        yield text
