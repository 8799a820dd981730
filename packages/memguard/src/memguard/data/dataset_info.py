"""LLaMA-Factory's dataset_info.json, which says where data sets are and what their columns hold."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from memguard._common.errors import InputError, first_line, require
from memguard._common.text import read_text
from memguard.data.contents import Chat, Content, Texts, read_contents
from memguard.data.layouts import REASONING_KEYS, Layout, Record, as_list, first_few, parse_cell
from memguard.data.messages import Message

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
_ROLES = {f"{role}_tag": role for role in ("user", "assistant", "system")}
_ROLES |= {"observation_tag": "tool", "function_tag": "assistant"}
# LLaMA-Factory adds this to the system turn of "openai" records that have no tools.
_THINKING = "detailed thinking"
_CAUSES = {key: f"its {key!r} must be an object of names" for key in ("columns", "tags")}
_CAUSES["formatting"] = "its formatting must be alpaca, sharegpt or openai"
_NAMES_SHOWN = 12


def entries_at(data: str) -> list["DatasetEntry"]:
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
        raise InputError(
            f"{path}: {cause}. Name those that were trained on, as {place}:one,two. "
            f"It has: {first_few(entries, _NAMES_SHOWN)}."
        )
    return [DatasetEntry.of(entries[name], name, path) for name in chosen]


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


class DatasetEntry(BaseModel, frozen=True):
    """One entry of the file. Its other keys are LLaMA-Factory's own business."""

    name: str
    file: Path
    file_name: str | None = None
    hf_hub_url: str | None = None
    subset: str | None = None
    folder: str | None = None
    split: str | None = "train"
    num_samples: int | None = None
    formatting: Literal["alpaca", "sharegpt", "openai"] = "alpaca"
    ranking: bool | None = None
    column_names: Mapping[str, str | None] = Field(_COLUMNS, alias="columns")
    tags: Mapping[str, str | None] = _TAGS

    @classmethod
    def of(cls, stored: dict[str, Any], name: str, file: Path) -> "DatasetEntry":
        try:
            entry = cls.model_validate(stored | {"name": name, "file": file})
        except ValidationError as error:
            key, problem = error.errors()[0]["loc"][0], error.errors()[0]["msg"].lower()
            cause = _CAUSES.get(str(key), f"its {key} is not valid ({problem}). Repair it")
            raise InputError(f"{file}, {name}: {cause}.") from None
        entry._check()
        return entry

    def _check(self) -> None:
        if any(map(self.column_names.get, ("images", "videos", "audios"))):
            raise self._error("it has images, video or audio, and memguard reads only text")
        if not self._needed:
            raise self._error("its 'columns' name no text")
        if self.formatting != "alpaca" and not all(map(self.tags.get, ("role_tag", "content_tag"))):
            raise self._error("its 'tags' need a role_tag and a content_tag")
        if self.hf_hub_url is None and self.file_name is None:
            raise self._error("memguard reads only a file_name or hf_hub_url. Save it as a file")

    @property
    def path(self) -> Path:
        """Its file or folder, if it does not come from the hub."""
        if not (path := self.file.parent / str(self.file_name)).exists():
            raise self._error(f"{path} does not exist. Check its file_name")
        return path

    @property
    def columns(self) -> list[str]:
        return list(filter(None, self.column_names.values()))

    def stream(self) -> Any:
        load = require("datasets", f"Reading {self.name}").load_dataset
        try:
            return load(
                self.hf_hub_url, self.subset, data_dir=self.folder, split=self.split, streaming=True
            )
        except Exception as error:
            raise self._error(f"it did not load ({first_line(error)})") from error

    def read(self, record: Record) -> tuple[Layout, list[Content]]:
        """The record as LLaMA-Factory hands it to its template."""
        if missing := [name for name in self._needed if name not in record]:
            raise record.error(
                f"the field {missing[0]!r} is missing", f"Check {self.name}'s columns in {_FILE}"
            )
        if self.formatting == "alpaca" and not self._answer_columns:  # text for pretraining
            return Layout("text", self._needed), [Texts((self._prompt(record),), self._needed)]
        values, layout = self._chat(record), Layout("chat", ("messages",))
        if self.ranking and len(self._answer_columns) == 2:
            layout = Layout("preference", ("messages", "chosen", "rejected"))
            *values["messages"], values["chosen"], values["rejected"] = values["messages"]
        return Layout(layout.kind, self._needed), [
            replace(chat, messages=list(map(self._under_its_column, chat.messages)))
            for chat in read_contents(Record(values, record.source), layout, "auto")
            if isinstance(chat, Chat)
        ]

    def _under_its_column(self, turn: Message) -> Message:
        """It is rendered only as LLaMA-Factory renders it, and not also as trl would."""
        column = turn.source
        if column == "messages" and self.formatting == "alpaca":
            column = "response" if turn.role == "assistant" else "prompt"
        return replace(turn, source=self.column_names.get(column) or self._needed[0], given=None)

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self.file}, {self.name}: {cause}.")

    @property
    def _answer_columns(self) -> tuple[str, ...]:
        answers = ("response",) if self.formatting == "alpaca" else ()
        columns = ("chosen", "rejected") if self.ranking else answers
        return tuple(filter(None, map(self.column_names.get, columns)))

    @property
    def _needed(self) -> tuple[str, ...]:
        first = self.column_names.get("prompt" if self.formatting == "alpaca" else "messages")
        return (first, *self._answer_columns) if first else ()

    def _value(self, record: Record, column: str) -> Any:
        return record.get(name) if (name := self.column_names.get(column)) else None

    def _list(self, record: Record, column: str) -> list[Any]:
        return as_list(record, str(self.column_names.get(column)), self._value(record, column))

    def _prompt(self, record: Record) -> str:
        parts = [part for column in ("prompt", "query") if (part := self._value(record, column))]
        if not all(isinstance(part, str | int | float) for part in parts):
            raise record.error("the prompt and the query should be text")
        return "\n".join(map(str, parts))

    def _chat(self, record: Record) -> dict[str, Any]:
        system, tools = self._value(record, "system"), self._value(record, "tools")
        turns = self._pairs(record) if self.formatting == "alpaca" else self._turns(record)
        if turns and turns[0]["role"] == "system":
            system = turns.pop(0)["content"]
        if self.formatting == "openai" and isinstance(system, str | None):
            system = _openai_system(system or "", has_tools=bool(tools))
        tools = parse_cell(record, "tools", tools)
        label = self._value(record, "kto_tag")
        return {"messages": turns, "system": system, "tools": tools, "kto_tag": label}

    def _pairs(self, record: Record) -> list[dict[str, Any]]:
        pairs = self._list(record, "history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise record.error("the history should be a list of [prompt, response] pairs")
        turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
        turns.append(("user", self._prompt(record)))
        turns += [("assistant", record[name]) for name in self._answer_columns]
        return [{"role": role, "content": content} for role, content in turns]

    def _turns(self, record: Record) -> list[dict[str, Any]]:
        who, what = self.tags["role_tag"], self.tags["content_tag"]
        roles = {name: role for tag, role in _ROLES.items() if (name := self.tags.get(tag))}
        answers = [parse_cell(record, name, record[name]) for name in self._answer_columns]
        turns = []
        for turn in (*self._list(record, "messages"), *answers):
            role = turn.get(who) if isinstance(turn, Mapping) else None
            if not isinstance(role, str) or role not in roles or what not in turn:
                raise record.error(
                    f"a turn needs {what!r}, and {who!r} with one of {', '.join(roles)}",
                    f"Repair the record, or check {self.name}'s tags in {_FILE}",
                )
            others = {key: turn.get(key) for key in ("tool_calls", *REASONING_KEYS)}
            turns.append({"role": roles[role], "content": turn[what], **others})
        return turns


def _openai_system(system: str, *, has_tools: bool) -> str:
    if has_tools:
        return system and system + "\n"
    if f"{_THINKING} on" in system or f"{_THINKING} off" in system:
        return system
    return "\n".join(filter(None, (system, f"{_THINKING} off")))
