"""A record's fields, checked and brought into one of four forms."""

import ast
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from memguard.data.layouts import Fields, Layout, is_chat, kind_of, plain
from memguard.data.tasks import TASKS
from memguard.data.token_rows import TokenRow, split_row

Message = dict[str, Any]

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
}


@dataclass(frozen=True, repr=False)
class Texts:
    """Plain text, or the values for a format or task template."""

    values: tuple[str, ...]
    fields: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Pair:
    prompt: str
    context: str
    answer: str
    is_alpaca: bool
    fields: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Chat:
    messages: list[Message]
    tools: list[Any] | None
    fields: tuple[str, ...]
    # Assistant turns before this one belong to the prompt.
    first_answer: int = 0


Content = Texts | Pair | Chat | list[TokenRow]


def read_content(record: Fields, layout: Layout, template: str) -> Content:
    names = layout.fields
    if layout.kind == "task":
        values = [record[name] for name in names]
        try:
            texts = TASKS[template].read(*values)
        except (TypeError, ValueError, LookupError):
            raise record.error(
                f"this is not a labelled record in {template}'s published layout "
                f"({', '.join(names)})"
            ) from None
        return Texts(tuple(_text(record, ", ".join(names), text) for text in texts), names)
    if layout.kind == "token-ids":
        return split_row(record, names[0])
    if layout.kind in ("text", "format"):
        return Texts(tuple(_text(record, name, record[name]) for name in names), names)
    if layout.kind == "chat":
        messages = _messages(record, names[0])
        system = _text(record, "system", record.get("system"))
        if system and messages and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return Chat(messages, _tools(record), names)
    if is_chat(record[names[0]]) or is_chat(record[names[-1]]):
        prompt = _messages(record, names[0], lone_role="user")
        answer = _messages(record, names[-1], lone_role="assistant")
        return Chat(prompt + answer, _tools(record), names, len(prompt))
    is_alpaca = layout.kind == "alpaca"
    return Pair(
        prompt=_text(record, names[0], record[names[0]]),
        context=_text(record, names[1], record.get(names[1])) if is_alpaca else "",
        answer=_text(record, names[-1], record[names[-1]]),
        is_alpaca=is_alpaca,
        fields=names,
    )


def _text(record: Fields, name: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = " ".join(value)
    elif isinstance(value, int | float):
        value = str(value)
    if not isinstance(value, str):
        raise record.error(f"the field {name!r} should be text, and holds {kind_of(value)}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise record.error(f"the field {name!r} holds half of a Unicode surrogate pair") from None
    return value


def parsed(record: Fields, name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value.strip())  # pandas writes a list's repr into a cell
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise record.error(f"the field {name!r} is not valid JSON") from None


def _tools(record: Fields) -> list[Any] | None:
    tools = parsed(record, "tools", record.get("tools"))
    if tools and not isinstance(tools, list):
        raise record.error(f"the field 'tools' should be a list, and holds {kind_of(tools)}")
    return tools or None


def _messages(record: Fields, name: str, lone_role: str | None = None) -> list[Message]:
    value = record[name]
    if lone_role and not is_chat(value):
        return [{"role": lone_role, "content": _text(record, name, value)}]
    turns = parsed(record, name, value) or []
    if not isinstance(turns, list):
        raise record.error(f"the field {name!r} should be a list of turns")
    return [_message(record, f"{name}[{index}]", turn) for index, turn in enumerate(turns)]


def _message(record: Fields, name: str, turn: Any) -> Message:
    if not isinstance(turn, Mapping):
        raise record.error(f"{name} should be an object with a role and content")
    # Arrow gives every turn every key, with None where the turn had none.
    message = {key: plain(value) for key, value in turn.items() if value is not None}
    role = message.pop("from", message.get("role"))
    if not isinstance(role, str):
        raise record.error(f"{name} has no 'role' or 'from'")
    if not {"content", "value", "tool_calls", "function_call"} & set(turn):
        raise record.error(f"{name} has no 'content', 'value' or 'tool_calls'")
    content = message.pop("value", message.get("content"))
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        if any(not isinstance(part.get("text"), str) for part in content):
            raise record.error(
                f"{name} has a content part that is not text",
                "Remove images and audio, and give tool use as 'tool_calls'",
            )
        content = "".join(part["text"] for part in content)
    if "function_call" in message:
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    calls = message.pop("tool_calls", None)
    if calls:
        if not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
            raise record.error(f"the tool_calls of {name} should be a list of objects")
        message["tool_calls"] = calls
    role = role.strip().lower()
    return message | {"role": _ROLES.get(role, role), "content": _text(record, name, content)}
