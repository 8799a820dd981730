"""The rows of a table, a data frame or a list: each a text, a pair of texts or a chat."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from probes._common.chats import to_python
from probes._common.columns import LABEL_NAMES, TEXT_NAMES, column_named, loose, text_column
from probes._common.errors import InputError, note
from probes._common.files import PathLike
from probes._common.tables import Row, Table
from probes.corpus import Chat, Given, Sentence, Turn, split_text
from probes.readers.chats import decoded, holds_turns, read_turns, words_of

# A file, a pandas DataFrame, a Hugging Face Dataset, columns by name, or a list of rows.
Data = PathLike | Mapping[str, Any] | Iterable[Any]
_CHATS = ("messages", "conversations", "conversation", "chat")
_PROMPTS = ("prompt", "instruction", "question", "query", "input")
_RESPONSES = ("response", "completion", "answer", "output")
_PAIRS = (
    *(("text", "text_pair"), ("text_a", "text_b"), ("text1", "text2")),
    *(("sentence1", "sentence2"), ("question1", "question2"), ("premise", "hypothesis")),
)
_INPUTS = (*TEXT_NAMES, *_CHATS, *_PROMPTS[:2], *(first for first, _ in _PAIRS[1:]))


@dataclasses.dataclass(frozen=True)
class Columns:
    """What the user said of the table. Whatever is None is found by its usual names."""

    label: str | None = None
    text: str | None = None  # or two names with a comma, for a pair
    group: str | None = None
    chat: bool = False  # a text is a user's turn, and a pair is that and the reply
    has_labels: bool = True  # if not, any column of `label` is only passed over
    trained_on: str | None = None  # a probe's own `text`, which is read wherever a record has it


@dataclasses.dataclass(frozen=True)
class Labelled:
    """Rows with their labels in a list of their own."""

    rows: Any
    labels: Any


class _Layout(NamedTuple):
    """The columns that a record's parts are in."""

    texts: list[str]
    is_chat: bool
    extras: dict[str, str]  # by their usual names: label, group, id, system, tools and so on


def is_file(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def name_of(data: Data | Labelled, name: str) -> Path:
    """What messages call it."""
    return Path(data) if isinstance(data, str | os.PathLike) else Path(name)


def read_rows(
    data: Data | Labelled, columns: Columns, name: str = "data", suffix: str | None = None
) -> Iterator[Sentence]:
    """One at a time. `name` is for data in memory, and `suffix` for a file that lacks one."""
    rows: Iterable[Row]
    if is_file(data):
        named = columns.text or columns.trained_on
        texts = (named, *named.split(",")) if named else ()
        texts += () if columns.text else _INPUTS
        labels = [(columns.label,) if columns.label else LABEL_NAMES] * columns.has_labels
        rows = Table(name_of(data, name), [texts, *labels], suffix=suffix)
    else:
        records = enumerate(records_in_memory(data, columns, name), 1)
        rows = (Row(record, n, f"{name}, line {n}") for n, record in records)
    layouts: dict[tuple[str, ...], _Layout] = {}
    for number, (record, line, place) in enumerate(rows, 1):
        if not columns.has_labels and (isinstance(record, str) or holds_turns(record)):
            record = {columns.text or "text": record}
        if not isinstance(record, Mapping):
            raise InputError(
                f'{place}: a record must be like {{"text": ..., "label": ...}}. '
                "If it is a list, name its columns by number: --text-column 0 --label 1."
            )
        record = {str(key): value for key, value in record.items()}
        if (names := tuple(record)) not in layouts:
            layouts[names] = _layout(names, columns, place)
        yield _sentence(record, layouts[names], line or number, place)


def records_in_memory(data: Any, columns: Columns, name: str) -> Iterator[Any]:
    text, label = columns.text or "text", columns.label or "label"
    if isinstance(data, Labelled):
        rows = list(
            records_in_memory(data.rows, dataclasses.replace(columns, has_labels=False), name)
        )
        if len(rows) != len(labels := list(to_python(data.labels))):
            raise InputError(f"There are {len(rows):,} rows and {len(labels):,} labels.")
        yield from ({**row, label: own} for row, own in zip(rows, labels, strict=True))
    elif hasattr(data, "itertuples"):  # a DataFrame, with None for each kind of missing value
        yield from data.astype(object).where(data.notna(), None).to_dict("records")
    elif isinstance(data, Mapping):
        values = [to_python(column) for column in data.values()]
        is_table = all(hasattr(v, "__len__") and not isinstance(v, str) for v in values)
        if not is_table or len(set(map(len, values))) != 1 or hasattr(values[0], "column_names"):
            raise InputError(
                f"{name}: a dict must hold columns of one length. Put a single row in a list, "
                'and of a DatasetDict give one split, as in data["train"].'
            )
        yield from (dict(zip(data, row, strict=True)) for row in zip(*values, strict=True))
    elif not isinstance(data, Iterable):
        raise InputError(f"{name} must be a file, a DataFrame, a Dataset or a list.")
    else:
        features = getattr(data, "features", None) or {}  # a Dataset numbers its classes
        classes = {key: own.names for key, own in features.items() if hasattr(own, "int2str")}
        for row in data:
            if isinstance(row, Mapping):
                named = {k: None if row[k] in (None, -1) else c[row[k]] for k, c in classes.items()}
                yield {**row, **named}
            elif not columns.has_labels:
                yield {text: row}
            elif isinstance(row, tuple | list) and len(row) in (2, 3) and not holds_turns(row[1:]):
                yield {text: row[0] if len(row) == 2 else row[:2], label: row[-1]}
            else:
                raise InputError(f"{name} has no labels. Pass labels=, or (text, label) pairs.")


def _layout(names: tuple[str, ...], columns: Columns, place: str) -> _Layout:
    extras = {}
    if columns.has_labels:
        labels = (columns.label,) if columns.label else LABEL_NAMES
        extras["label"] = column_named(names, labels, place)
    elif columns.label and not columns.text and names[1:]:  # which may be named like a reply
        names = tuple(name for name in names if loose(name) != loose(columns.label))
    others, given = tuple(name for name in names if name != extras.get("label")), columns.text
    if not given and (own := columns.trained_on):
        given = own if all(column_named(others, [n], place) for n in _named(own, others)) else None
    texts, is_chat = _text_columns(others, given, place)
    if columns.has_labels:
        extras["label"] = _column(names, labels, place, "--label")
    if columns.group:
        extras["group"] = _column(names, (columns.group,), place, "--group-by")
    extras["id"] = "id" if "id" in names else None
    for usual in ("system", "tools", "chat_template_kwargs"):
        extras[usual] = column_named(set(others) - set(texts), [usual], place)
    if is_chat and loose(texts[0]) == "instruction":
        extras["input"] = column_named(others, ["input", "context"], place)
    present = {usual: name for usual, name in extras.items() if name is not None}
    return _Layout(texts, is_chat or columns.chat, present)


def _text_columns(names: tuple[str, ...], given: str | None, place: str) -> tuple[list[str], bool]:
    """One or two, and whether they are a chat's."""

    def find(*choices: str) -> Any:
        return column_named(names, choices, place)

    if given:
        if len(wanted := _named(given, names)) > 2:
            raise InputError(f"--text-column takes one name, or two for a pair, not {given!r}.")
        texts = [_column(names, (name,), place, "--text-column") for name in wanted]
        return texts, len(texts) == 2 and loose(texts[0]) in _PROMPTS[:2]
    for pair in _PAIRS:
        if all(found := [find(name) for name in pair]):
            return found, False
    prompt, response = find(*_PROMPTS), find(*_RESPONSES)
    if not find(*(name for name in TEXT_NAMES if name != "question")):
        if chat := find(*_CHATS):
            return [chat], False  # its cells tell
        if prompt and (response or loose(prompt) in _PROMPTS[:2]):
            return [prompt, response] if response else [prompt], True
    flag = "--text-column, name both as a pair (--text-column A,B)"
    text = text_column(names, place, flag) or _column(names, _INPUTS, place, "--text-column")
    if left := [name for name in (find(*_CHATS), prompt, response) if name not in (None, text)]:
        note(f"{place}: {text} is read as the text, and {' and '.join(left)} left out.")
    return [text], False


def _named(given: str, names: tuple[str, ...]) -> list[str]:
    """A comma parts a pair, unless it is in a column's own name."""
    is_one = loose(given) in map(loose, names)
    return [given] if is_one else [name.strip() for name in given.split(",")]


def _column(names: tuple[str, ...], choices: tuple[str, ...], place: str, flag: str) -> str:
    if (name := column_named(names, choices, place)) is None:
        usual = ("text", "messages", "prompt") if choices == _INPUTS else choices
        raise InputError(
            f"{place}: there is no {' or '.join(usual)} among "
            f"{', '.join(names)[:300] or 'no fields'}. Name the field with {flag}."
        )
    return str(name)


def _sentence(record: Mapping[str, Any], layout: _Layout, line: int, place: str) -> Sentence:
    extras = {usual: to_python(record[name]) for usual, name in layout.extras.items()}
    given = _given(record, layout, extras, place)
    if isinstance(given, Chat):
        text = words_of(given)
    else:
        text = given if isinstance(given, str) else "\n".join(given)
    if not text.strip():
        raise InputError(f"{place}: every turn is empty. Fill one in, or remove the record.")
    label = group = None
    if "label" in extras:
        label = _name(extras["label"], layout.extras["label"], place)
    if "group" in extras:
        group = extras["group"]
        group = json.dumps(group, default=str) if isinstance(group, list | dict) else group
        group = _name(group, layout.extras["group"], place)
    key = None if extras.get("id") is None else str(extras["id"])
    sentence = split_text(text.strip(), line, label)
    given = sentence.text if given == sentence.text else given  # one copy of it
    return dataclasses.replace(sentence, given=given, group=group, key=key)


def _given(record: Mapping[str, Any], layout: _Layout, extras: dict[str, Any], place: str) -> Given:
    cells = [(name, to_python(record[name])) for name in layout.texts]
    name, first = cells[0]
    if len(cells) == 1 and isinstance(first, list) and list(map(type, first)) == [str, str]:
        cells = [(name, text) for text in first]
    if not layout.is_chat and not any(holds_turns(value) for _, value in cells):
        one, *other = (_cell(value, name, place) for name, value in cells)
        return (one.strip(), other[0].strip()) if other else one
    turns: list[Turn] = []
    for role, (name, value) in zip(("user", "assistant"), cells, strict=False):
        if holds_turns(value):
            turns += read_turns(value, f"{place}: {name}")
        else:
            context = f"\n\n{extras['input']}" if role == "user" and extras.get("input") else ""
            turns.append({"role": role, "content": _cell(value, name, place) + context})
    is_plain = not any(holds_turns(value) for _, value in cells)
    written = "".join(turn["content"] for turn in turns) if is_plain else ""
    if extras.get("system") and turns[0]["role"] != "system":
        turns[:0] = read_turns([{"role": "system", "content": extras["system"]}], place)
    variables = {}
    if own := extras.get("chat_template_kwargs"):
        variables = decoded(own, f"{place}: chat_template_kwargs")
        if not isinstance(variables, dict):
            raise InputError(f"{place}: chat_template_kwargs must be an object.")
    if own := extras.get("tools"):
        variables["tools"] = decoded(own, f"{place}: tools")
    return Chat(turns, variables, written)


def _name(value: Any, column: str, place: str) -> str:
    """Of a class or a group. A data frame saves 1 as 1.0, and each program has its own True."""
    name = re.sub(r"^(-?\d+)\.0+$", r"\1", _cell(value, column, place).strip())
    return name.lower() if name.lower() in ("true", "false") else name


def _cell(value: Any, name: str, place: str) -> str:
    if value is None or value == [] or not str(value).strip():
        raise InputError(f"{place}: {name} is empty. Fill it in, or remove the record.")
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{place}: {name} must be text or a number, not {type(value).__name__}.")
    return str(value).encode(errors="replace").decode()
