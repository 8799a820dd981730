"""The turns of a chat, from the forms of OpenAI, ShareGPT, Anthropic, Bedrock and Gemini."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from memguard._common.chats import ROLE_ALIASES, is_chat, to_python
from memguard.data.layouts import REASONING_KEYS, SYSTEM_KEYS, Record, as_list, as_text, parse_cell
from memguard.data.options import DataOptions

_BODIES = ("value", "content", "parts", "text")
# OpenAI's, Axolotl's and ms-swift's ways to say that a turn has no loss.
_WEIGHTS = ("weight", "training", "loss")
_CALLS = ("toolUse", "functionCall", "function_call")
_RESULTS = ("toolResult", "functionResponse", "function_response")
_WITHOUT_TEXT = ("redacted_thinking", "reasoning.encrypted", "cachePoint", "thoughtSignature")


@dataclass(frozen=True, repr=False)
class Message:
    """One turn of a chat, or one field of a record that has no turns."""

    role: str
    # The record's field that holds it.
    source: str
    # Its text, in the parts that it was given in.
    parts: tuple[str, ...] = ()
    reasoning: str = ""
    calls: tuple[Any, ...] = ()
    # Its other keys, which a template may read.
    other: Mapping[str, Any] = field(default_factory=dict)
    # As trl hands it to a template, if trl can read it.
    given: Mapping[str, Any] | None = None
    has_weight: bool = True
    is_prompt: bool = False
    # Only context here: another part of the record tests it.
    is_repeat: bool = False

    @property
    def content(self) -> str:
        return "".join(self.parts)

    @property
    def standard_role(self) -> str:
        """The one that `--public role:NAME` knows it by."""
        role = {"developer": "system", "ipython": "tool"}.get(self.role, self.role)
        return role if role in ("system", "assistant", "tool", "text") else "user"

    def has_loss(self, options: DataOptions) -> bool:
        """trl ignores a turn's weight, so it counts only where the training is known."""
        if self.is_repeat or (options.finetuned and not self.has_weight):
            return False
        return options.supervise != "answers" or (self.role == "assistant" and not self.is_prompt)

    @property
    def said(self) -> tuple[Any, ...]:
        return self.role, self.content, self.reasoning, self.calls


def read_turns(record: Record, name: str, lone_role: str | None = None) -> list[Message]:
    """With `lone_role`, the field may also hold one turn, or just its text."""
    value = record[name]
    if lone_role and isinstance(value, str) and is_chat(f"[{value}"):
        value = _lone_turn(record, value)
    if isinstance(value, Mapping) and lone_role:
        value = value.get("messages", [value])
    elif lone_role and not is_chat(value):
        return [Message(lone_role, name, (as_text(record, name, value),))]
    return [
        message
        for index, turn in enumerate(as_list(record, name, value))
        for message in read_turn(record, name, f"{name}[{index}]", turn)
    ]


def _lone_turn(record: Record, cell: str) -> Any:
    """A table's cell may hold a turn as JSON. Any other JSON is an answer like others."""
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        return cell
    is_turn = {"from", "value"} <= value.keys() or {"role", "content"} <= value.keys()
    return parse_cell(record, "", cell) if is_turn else cell


def read_turn(record: Record, source: str, name: str, turn: Any) -> list[Message]:
    """Several, where a turn holds the results of tools: templates take each as a turn."""
    if not isinstance(turn, Mapping):
        raise record.error(f"{name} should be an object with a role and content")
    # Arrow gives every turn every key, with None where the turn had none.
    other = {key: to_python(value) for key, value in turn.items() if value is not None}
    given = dict(other)
    role = other.pop("from" if "from" in other else "role", "user" if "parts" in other else None)
    if not isinstance(role, str):
        raise record.error(f"{name} has no 'role' or 'from'")
    if not {*_BODIES, *REASONING_KEYS, "tool_calls", "function_call"} & set(turn):
        raise record.error(f"{name} has no 'content', 'value' or 'tool_calls'")
    key = next((key for key in _BODIES if key in other), "content")
    body = _TurnContent(record, name, other.pop(key, None))
    for reasoning_key in REASONING_KEYS:
        if not isinstance(other.get(reasoning_key, False), bool | Mapping):
            blocks = _TurnContent(record, name, other.pop(reasoning_key))
            body.reasoning += blocks.reasoning + blocks.parts
    if "function_call" in other:
        body.calls.append({"type": "function", "function": other.pop("function_call")})
    calls = as_list(record, "tool_calls", other.pop("tool_calls", None))
    if not all(isinstance(call, Mapping) for call in calls):
        raise record.error(f"the tool_calls of {name} should be a list of objects")

    given.pop("from", None)
    given |= {"role": role, "content": given.pop(key, "")}
    is_for_trl = key in ("value", "content") and body.is_standard
    role = role.strip().lower()
    message = Message(
        ROLE_ALIASES.get(role, role),
        source,
        tuple(body.parts),
        "\n".join(dict.fromkeys(filter(None, body.reasoning))),
        (*body.calls, *calls),
        {key: value for key, value in other.items() if key not in ("role", "content")},
        given if is_for_trl else None,
        has_weight=all(other.get(key, 1) != 0 for key in _WEIGHTS),
    )
    results = [Message("tool", source, (text,), other=keys) for text, keys in body.results]
    return results + [message] * bool(not results or any(message.said[1:]))


class _TurnContent:
    """The content of a turn, sorted by what each of its parts is."""

    def __init__(self, record: Record, name: str, content: Any) -> None:
        self._record, self._name = record, name
        self.parts: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[Any] = []
        self.results: list[tuple[str, dict[str, Any]]] = []
        self.is_standard = True
        if isinstance(content, Mapping):
            content, self.is_standard = to_python(content.get("parts", [content])), False
        if isinstance(content, list) and any(isinstance(part, Mapping) for part in content):
            for part in content:
                self._add(part if isinstance(part, Mapping) else {"text": part})
        else:
            self.parts.append(as_text(record, name, content))

    def _add(self, part: Mapping[str, Any]) -> None:
        part = {key: to_python(value) for key, value in part.items() if value is not None}
        kind = str(part.get("type"))
        self.is_standard &= kind == "text" and "text" in part
        text = _first(part, "text", "thinking", "reasoning", "refusal")
        if text is None and kind.endswith(("text", "thinking", "reasoning", "summary")):
            text = _first(part, "value", "content", "summary")
        if isinstance(reasoning := part.get("reasoningContent"), Mapping):
            self.reasoning.append(self._text(reasoning.get("reasoningText")))
        elif call := (part if kind == "tool_use" else _first(part, *_CALLS)):
            self._add_call(self._object(call))
        elif result := (part if kind == "tool_result" else _first(part, *_RESULTS)):
            self._add_result(self._object(result))
        elif text is not None:
            is_reasoning = kind.startswith(("thinking", "reasoning")) or part.get("thought") is True
            (self.reasoning if is_reasoning else self.parts).append(self._text(text))
        elif "json" in part:
            self.parts.append(_json(part["json"]))
        elif not {kind, *part} & {*_WITHOUT_TEXT}:
            raise self._record.error(
                f"{self._name} has a content part that is not text", "Remove images and audio"
            )

    def _add_call(self, call: Mapping[str, Any]) -> None:
        function = {"name": call.get("name"), "arguments": _first(call, "input", "args") or {}}
        number = _first(call, "id", "toolUseId")
        self.calls.append({"type": "function", "function": function} | _present(id=number))

    def _add_result(self, result: Mapping[str, Any]) -> None:
        response = result.get("response")
        text = self._text(result.get("content")) if response is None else _json(response)
        number = _first(result, "tool_use_id", "toolUseId", "id")
        self.results.append((text, _present(tool_call_id=number, name=result.get("name"))))

    def _text(self, value: Any) -> str:
        return "".join(_TurnContent(self._record, self._name, to_python(value)).parts)

    def _object(self, value: Any) -> Mapping[str, Any]:
        if not isinstance(value, Mapping):
            raise self._record.error(f"the tool use in {self._name} should be an object")
        return value


def read_system(record: Record) -> list[Message]:
    """The system prompt that stands in a field of its own."""
    for name in filter(record.has, SYSTEM_KEYS):
        value = record[name]
        value = parse_cell(record, name, value) if is_chat(value) else value
        return [
            Message("system", name, tuple(_TurnContent(record, name, value).parts), is_prompt=True)
        ]
    return []


def read_history(record: Record) -> list[Message]:
    """Alpaca's earlier exchanges. A field of this name that holds anything else is not read."""
    pairs = record.get(name := "history")
    if (isinstance(pairs, str) and pairs.lstrip().startswith("[[")) or is_chat(pairs):
        pairs = parse_cell(record, name, pairs)
    if is_chat(pairs) and {"role", "from"} & set(pairs[0]):
        return [replace(turn, given=None) for turn in read_turns(record, name)]
    pairs = list(map(to_python, pairs)) if isinstance(pairs, list) else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return []
    return [
        Message(role, name, (as_text(record, name, text),))
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def read_tools(record: Record) -> list[Any] | None:
    """In OpenAI's form, which templates take."""
    name = next(filter(record.has, ("tools", "functions", "toolConfig.tools", "input.tools")), "")
    tools = as_list(record, name, record.get(name)) if name else []
    return [tool for given in tools for tool in _as_functions(given)] or None


def _as_functions(tool: Any) -> list[Any]:
    if not isinstance(tool, Mapping):
        return [tool]
    declared = to_python(_first(tool, "functionDeclarations", "function_declarations"))
    if isinstance(declared, list):
        return [{"type": "function", "function": function} for function in declared]
    spec = tool.get("toolSpec") or tool
    schema = _first(spec, "inputSchema", "input_schema") if isinstance(spec, Mapping) else None
    if not isinstance(schema, Mapping):
        return [tool]
    function = {"name": spec.get("name"), "description": spec.get("description") or ""}
    return [{"type": "function", "function": function | {"parameters": schema.get("json", schema)}}]


def _first(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _present(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
