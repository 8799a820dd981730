"""LLaMA-Factory's dataset_info.json, which says where data sets are and what their columns hold."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from memguard._common.errors import InputError, first_line, require
from memguard._common.text import read_text
from memguard.data.contents import Chat, Content, Texts, read_contents
from memguard.data.layouts import THOUGHTS, Fields, Layout, parsed

_FILE = "dataset_info.json"
_PLACES = ("file_name", "hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")
# An entry that gives any column or tag of its own gets none of these.
_COLUMNS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "messages": "conversations",
}
_TAGS = {
    "role_tag": "from",
    "content_tag": "value",
    "user_tag": "human",
    "assistant_tag": "gpt",
    "observation_tag": "observation",
    "function_tag": "function_call",
    "system_tag": "system",
}
_ROLES = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": "assistant",
    "system_tag": "system",
}
# LLaMA-Factory adds this to the system turn of "openai" records that have no tools.
_THINKING = "detailed thinking"
_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Description:
    """One entry of the file."""

    name: str
    file: Path
    entry: Mapping[str, Any]

    def __post_init__(self) -> None:
        if self._formatting not in ("alpaca", "sharegpt", "openai"):
            raise self.error("its formatting must be alpaca, sharegpt or openai")
        for key, names in (("columns", self._columns), ("tags", self._tags)):
            if not isinstance(names, dict) or not all(
                isinstance(name, str | None) for name in names.values()
            ):
                raise self.error(f"its {key!r} must be an object of names")
        if any(map(self._columns.get, ("images", "videos", "audios"))):
            raise self.error("it has images, video or audio, and memguard reads only text")
        if not self._needed:
            raise self.error("its 'columns' name no text")
        if self._formatting != "alpaca" and not all(
            map(self._tags.get, ("role_tag", "content_tag"))
        ):
            raise self.error("its 'tags' need a role_tag and a content_tag")
        if not isinstance(self.entry.get("hf_hub_url", self.entry.get("file_name")), str):
            raise self.error("memguard reads only a file_name or hf_hub_url. Save a copy as a file")

    @property
    def path(self) -> Path | None:
        """Its file or folder, unless it comes from the hub."""
        if "hf_hub_url" in self.entry:
            return None
        path = self.file.parent / str(self.entry["file_name"])
        if not path.exists():
            raise self.error(f"{path} does not exist. Check its file_name")
        return path

    @property
    def notes(self) -> list[str]:
        note = f"{self.name}: training drew num_samples of its records, and all are read."
        return [note] if self.entry.get("num_samples") else []

    def stream(self) -> Iterable[Any]:
        entry, datasets = self.entry, require("datasets", f"Reading {self.name}")
        try:
            records: Iterable[Any] = datasets.load_dataset(
                entry["hf_hub_url"],
                entry.get("subset"),
                data_dir=entry.get("folder"),
                split=entry.get("split", "train"),
                streaming=True,
            )
        except Exception as error:
            raise self.error(f"it did not load ({first_line(error)})") from error
        return records

    def read(self, record: Fields) -> tuple[Layout, list[Content]]:
        """The record as LLaMA-Factory hands it to its template."""
        if missing := [name for name in self._needed if name not in record]:
            raise record.error(
                f"the field {missing[0]!r} is missing", f"Check {self.name}'s columns in {_FILE}"
            )
        if self._formatting == "alpaca" and not self._answer_columns:  # text for pretraining
            return Layout("text", self._needed), [Texts((self._prompt(record),), self._needed)]
        values = self._chat(record)
        layout = Layout("chat", ("messages",))
        if self.entry.get("ranking") and len(self._answer_columns) == 2:
            layout = Layout("preference", ("messages", "chosen", "rejected"))
            *values["messages"], values["chosen"], values["rejected"] = values["messages"]
        chats = read_contents(Fields(values, record.source), layout, "auto")
        named = [self._with_own_names(chat) for chat in chats if isinstance(chat, Chat)]
        return Layout(layout.kind, self._needed), [*named]

    @property
    def columns(self) -> list[str]:
        return list(filter(None, self._columns.values()))

    def _with_own_names(self, chat: Chat) -> Chat:
        """Each turn under its column, and only as LLaMA-Factory renders it, not as trl would."""
        turns = []
        for turn in chat.messages:
            column = turn.source
            if column == "messages" and self._formatting == "alpaca":
                column = "response" if turn.role == "assistant" else "prompt"
            turns.append(
                replace(turn, source=self._columns.get(column) or self._needed[0], given=None)
            )
        return replace(chat, messages=turns)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.file}, {self.name}: {cause}.")

    @property
    def _formatting(self) -> Any:
        return self.entry.get("formatting", "alpaca")

    @property
    def _columns(self) -> Any:
        return self.entry.get("columns", _COLUMNS)

    @property
    def _tags(self) -> Any:
        return self.entry.get("tags", _TAGS)

    @property
    def _answer_columns(self) -> tuple[str, ...]:
        answers = ("response",) if self._formatting == "alpaca" else ()
        columns = ("chosen", "rejected") if self.entry.get("ranking") else answers
        return tuple(filter(None, map(self._columns.get, columns)))

    @property
    def _needed(self) -> tuple[str, ...]:
        first = self._columns.get("prompt" if self._formatting == "alpaca" else "messages")
        return (first, *self._answer_columns) if first else ()

    def _value(self, record: Fields, column: str) -> Any:
        return record.get(name) if (name := self._columns.get(column)) else None

    def _list(self, record: Fields, column: str) -> list[Any]:
        name = self._columns.get(column)
        value = parsed(record, name, self._value(record, column)) or []
        if not isinstance(value, list):
            raise record.error(f"the field {name!r} should be a list")
        return value

    def _prompt(self, record: Fields) -> str:
        parts = [part for column in ("prompt", "query") if (part := self._value(record, column))]
        if not all(isinstance(part, str | int | float) for part in parts):
            raise record.error("the prompt and the query should be text")
        return "\n".join(map(str, parts))

    def _chat(self, record: Fields) -> dict[str, Any]:
        system, tools = self._value(record, "system"), self._value(record, "tools")
        turns = self._pairs(record) if self._formatting == "alpaca" else self._turns(record)
        if turns and turns[0]["role"] == "system":
            system = turns.pop(0)["content"]
        if self._formatting == "openai" and isinstance(system, str | None):
            system = _openai_system(system or "", has_tools=bool(tools))
        tools = parsed(record, "tools", tools)
        label = self._value(record, "kto_tag")
        return {"messages": turns, "system": system, "tools": tools, "kto_tag": label}

    def _pairs(self, record: Fields) -> list[dict[str, Any]]:
        pairs = self._list(record, "history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise record.error("the history should be a list of [prompt, response] pairs")
        turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
        turns.append(("user", self._prompt(record)))
        turns += [("assistant", record[name]) for name in self._answer_columns]
        return [{"role": role, "content": content} for role, content in turns]

    def _turns(self, record: Fields) -> list[dict[str, Any]]:
        tags = self._tags
        roles = {tags[tag]: role for tag, role in _ROLES.items() if tags.get(tag)}
        given = self._list(record, "messages")
        turns = []
        for turn in [
            *given,
            *(parsed(record, name, record[name]) for name in self._answer_columns),
        ]:
            role = turn.get(tags["role_tag"]) if isinstance(turn, Mapping) else None
            if not isinstance(role, str) or role not in roles or tags["content_tag"] not in turn:
                raise record.error(
                    f"a turn needs {tags['content_tag']!r}, and {tags['role_tag']!r} with one of "
                    f"{', '.join(roles)}",
                    f"Repair the record, or check {self.name}'s tags in {_FILE}",
                )
            others = {key: turn.get(key) for key in ("tool_calls", *THOUGHTS)}
            turns.append({"role": roles[role], "content": turn[tags["content_tag"]], **others})
        return turns


def descriptions_at(data: str) -> list[Description]:
    """Those that `data` names: the file or its folder, then `:one,two` if it has several.

    Empty if `data` is anything else, such as the file of the same name that `datasets` saves.
    """
    place, names = data, ""
    if not os.path.exists(os.path.expanduser(data)):
        place, _, names = data.rpartition(":")
    path = Path(place).expanduser()
    is_folder = os.path.isdir(path)
    path = path / _FILE if is_folder else path
    if not place or path.name != _FILE or not os.path.isfile(path):
        return []
    entries = _entries(path)
    if not entries:
        if is_folder and not names:
            return []
        raise InputError(f"{path}: no entry has a file_name or hf_hub_url. Give the data itself.")
    chosen = list(dict.fromkeys(filter(None, map(str.strip, names.split(",")))))
    if not chosen and len(entries) == 1:
        chosen = list(entries)
    unknown = [name for name in chosen if name not in entries]
    if unknown or not chosen:
        cause = f"it has no {unknown[0]!r}" if unknown else "it has several data sets"
        shown = ", ".join(list(entries)[:_NAMES_SHOWN]) + ", ..." * (len(entries) > _NAMES_SHOWN)
        raise InputError(
            f"{path}: {cause}. Name those that were trained on, as {place}:one,two. "
            f"It has: {shown}."
        )
    return [Description(name, path, entries[name]) for name in chosen]


def _entries(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON. Repair it.") from None
    except RecursionError:
        raise InputError(f"{path}: cannot be read. Check the file.") from None
    return {
        name: entry
        for name, entry in (stored.items() if isinstance(stored, dict) else ())
        if isinstance(entry, dict) and any(key in entry for key in _PLACES)
    }


def _openai_system(system: str, *, has_tools: bool) -> str:
    if has_tools:
        return system and system + "\n"
    if f"{_THINKING} on" in system or f"{_THINKING} off" in system:
        return system
    return "\n".join(filter(None, (system, f"{_THINKING} off")))
