"""Chats as tables and data frames hold them: in a cell, as arrays, and under other roles' names."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "bing", "bard"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation"), "tool"),
    "function_call": "assistant",
}


def literal(text: str) -> Any:
    """JSON, or the repr of a list that pandas writes into a cell. Otherwise a ValueError."""
    with suppress(ValueError, RecursionError):
        return json.loads(text.strip())
    with (
        suppress(TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        return ast.literal_eval(text.strip())
    raise ValueError


def to_python(value: Any) -> Any:
    """Arrays, tensors and tuples as lists; pandas' NaN for an empty cell as None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and value != value:
        return None
    return list(value) if isinstance(value, tuple) else value


def is_chat(value: Any) -> bool:
    if isinstance(value, str):  # a table's cell holds its turns as JSON
        return bool(re.match(r"""\s*\[\s*\{\s*["']\w+["']\s*:""", value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)
