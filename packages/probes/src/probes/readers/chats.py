"""A cell's turns, in OpenAI's or ShareGPT's form, as a chat template takes them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from probes._common.chats import ROLE_ALIASES, is_chat, literal, to_python
from probes._common.errors import InputError
from probes.corpus import REASONING, Chat, Turn

_NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:""")
_TEXT_PARTS = ("text", "input_text", "output_text")


def holds_turns(value: Any) -> bool:
    value = to_python(value)
    return is_chat(value) and (not isinstance(value, str) or bool(_NAMES_A_ROLE.search(value)))


def read_turns(value: Any, place: str) -> list[Turn]:
    """Keys that are not read here stay as they are, for the template."""
    return [_turn(own, f"{place}, turn {n}") for n, own in enumerate(decoded(value, place), 1)]


def decoded(value: Any, place: str) -> Any:
    """As plain lists and objects, which a table's cell holds as text."""
    try:
        return _plain(literal(value) if isinstance(value, str) else value)
    except ValueError:
        raise InputError(f"{place} is not valid JSON. Save the data as JSON Lines.") from None


def words_of(chat: Chat) -> str:
    """All that was said, for the baselines and the pages."""
    return "\n".join(text for turn in chat.turns for text in _texts(turn) if text)


def _turn(given: Any, place: str) -> Turn:
    if not isinstance(given, Mapping):
        raise InputError(f'{place} must be like {{"role": "user", "content": "Hello"}}.')
    # Arrow gives every turn every key, with None where the turn had none.
    turn = {key: value for key, value in given.items() if value is not None}
    role = turn.pop("role" if "role" in turn else "from", None)
    if not isinstance(role, str) or not {"content", "value", "tool_calls"} & set(given):
        raise InputError(f"{place} needs a role and a content (or from and value).")
    role = role.strip().lower()
    content = turn.pop("content" if "content" in turn else "value", "")
    if isinstance(content, list | Mapping):
        parts = content if isinstance(content, list) else [content]
        content = [{"type": "text", "text": _part(part, place)} for part in parts]
    else:
        content = _encodable(str(content))
    return {"role": ROLE_ALIASES.get(role, role), "content": content, **turn}


def _part(part: Any, place: str) -> str:
    if isinstance(part, Mapping) and part.get("type", "text") in _TEXT_PARTS:
        part = part.get("text")
    if not isinstance(part, str):
        kind = part.get("type") if isinstance(part, Mapping) else None
        raise InputError(
            f"{place} has a part that is not text{f' ({kind})' * bool(kind)}. Remove images and "
            "audio, and give tool use as OpenAI's tool_calls and tool turns."
        )
    return _encodable(part)


def _texts(turn: Turn) -> Iterator[str]:
    yield from (_encodable(turn[key]) for key in REASONING if isinstance(turn.get(key), str))
    content = turn["content"]
    yield content if isinstance(content, str) else "".join(part["text"] for part in content)
    if "tool_calls" in turn:
        yield json.dumps(turn["tool_calls"], ensure_ascii=False, default=str)


def _plain(value: Any) -> Any:
    value = to_python(value)
    if isinstance(value, Mapping):
        return {key: _plain(own) for key, own in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
