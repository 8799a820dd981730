"""Where a chat template puts each turn.

Templates trim, escape and rearrange turns, so searching for a turn's text is not safe. Instead
the template is given the same chat again, with marks around each text or a blank in its place.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from memguard.data.accounting import THINK_TAGS
from memguard.example import Span

# Private-use characters. A template may write them out as escapes.
_BLANK, _OPEN, _CLOSE = "\uf8f0", "\uf8f1", "\uf8f2"
_MARK = re.compile(rf"(?:{_OPEN}|\\uf8f1)(\d+)(?:{_OPEN}|\\uf8f1)|{_CLOSE}|\\uf8f2")
_BLANK_TOOL = {
    "name": _BLANK,
    "description": _BLANK,
    "parameters": {
        "type": "object",
        "properties": {_BLANK: {"type": "string", "description": _BLANK}},
        "required": [_BLANK],
    },
}

# The keys and indices that lead to a value among a template's inputs.
Place = tuple[str | int, ...]
Render = Callable[[Any], str]
# A stretch of the rendering, and whether it lies between <think> tags.
Found = tuple[Span, bool]


def locate(text: str, inputs: Any, places: Sequence[Place], render: Render) -> list[list[Found]]:
    """The characters of `text` that the value at each place gives. None if it is dropped."""
    strings = [place for place in places if isinstance(_at(inputs, place), str)]
    found = _by_marks(text, inputs, strings, render)
    if found is None:
        found = {}
        for place in strings:
            found |= _by_marks(text, inputs, [place], render) or {}
    return [
        found[place] if place in found else _by_blank(text, inputs, place, render)
        for place in places
    ]


def _by_marks(
    text: str, inputs: Any, places: list[Place], render: Render
) -> dict[Place, list[Found]] | None:
    """In one rendering for all. None if the marks change what the template does."""
    stretches: list[tuple[Place, bool]] = []
    changes = {}
    for place in places:
        pieces = THINK_TAGS.split(_at(inputs, place))
        for at in range(0, len(pieces), 2):
            if core := pieces[at].strip():
                is_thought = pieces[at + 1 : at + 2] == ["</think>"]
                between = f"{_OPEN}{len(stretches)}{_OPEN}{core}{_CLOSE}"
                pieces[at] = pieces[at].replace(core, between, 1)
                stretches.append((place, is_thought))
        changes[place] = "".join(pieces)
    marked = _rendered(render, _changed(inputs, changes)) if places else text
    if marked is None or _MARK.sub("", marked) != text:
        return None
    found: dict[Place, list[Found]] = {place: [] for place in places}
    removed, opened = 0, None
    for mark in _MARK.finditer(marked):
        position = mark.start() - removed
        removed += len(mark[0])
        if (opened is None) != bool(mark[1]):  # the template cut a text in two
            return None
        if opened is None:
            opened = int(mark[1]), position
        else:
            place, is_thought = stretches[opened[0]]
            found[place].append((Span(opened[1], position), is_thought))
            opened = None
    return found if opened is None else None


def _by_blank(text: str, inputs: Any, place: Place, render: Render) -> list[Found]:
    """The stretch of `text` outside what it shares, at both ends, with a rendering of a blank."""
    value = _at(inputs, place)
    blank: Any = _BLANK
    if place == ("tools",):
        is_wrapped = isinstance(value[0], Mapping) and "function" in value[0]
        blank = [{"type": "function", "function": _BLANK_TOOL} if is_wrapped else _BLANK_TOOL]
    elif place[-1] == "tool_calls" and isinstance(value, list):
        blank = [_blank_call(call) for call in value]
    elif not isinstance(value, str):
        blank = None
    other = _rendered(render, _changed(inputs, {place: blank}))
    if other is None:
        return []
    start = len(os.path.commonprefix([text, other]))
    stop = len(text) - len(os.path.commonprefix([text[start:][::-1], other[start:][::-1]]))
    return [(Span(start, stop), False)] if stop > start else []


def _blank_call(call: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _blank_call(call["function"])}
    is_string = isinstance(call.get("arguments"), str)
    return {**call, "name": _BLANK, "arguments": _BLANK if is_string else {_BLANK: _BLANK}}


def _rendered(render: Render, inputs: Any) -> str | None:
    try:
        return render(inputs)
    except Exception:  # a template may refuse anything
        return None


def _at(value: Any, place: Place) -> Any:
    for key in place:
        value = value[key]
    return value


def _changed(value: Any, changes: dict[Place, Any]) -> Any:
    """A copy that shares whatever does not change."""
    if () in changes:
        return changes[()]
    inner: dict[Any, dict[Place, Any]] = {}
    for place, new in changes.items():
        inner.setdefault(place[0], {})[place[1:]] = new
    copy = dict(value) if isinstance(value, Mapping) else list(value)
    for key, some in inner.items():
        copy[key] = _changed(value[key], some)
    return copy
