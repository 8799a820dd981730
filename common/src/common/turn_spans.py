"""Where a chat template puts each turn.

Templates trim, escape and rearrange turns, so searching for a turn's text is not safe. Instead
the template is given the same chat again, with marks around each text or a blank in its place.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


THINK_TAGS = re.compile(r"(</?think>)")
# Private-use characters. A template may write them out as escapes.
_BLANK, _OPEN, _CLOSE = "\uf8f0", "\uf8f1", "\uf8f2"
_MARK = re.compile(rf"(?:{_OPEN}|\\uf8f1)(\d+)(?:{_OPEN}|\\uf8f1)|{_CLOSE}|\\uf8f2")
_NUMBERED_BLANK = re.compile(rf"(?:{_BLANK}|\\uf8f0)(\d+)(?:{_BLANK}|\\uf8f0)")
# So many values are found as fast with a rendering for each.
_FEW = 4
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
# Gives None for inputs that the template refuses.
Render = Callable[[Any], str | None]
# A stretch of the rendering, and whether it lies between <think> tags.
Found = tuple[Span, bool]
Located = dict[Place, list[Found]]


def locate(text: str, inputs: Any, places: Sequence[Place], render: Render) -> list[list[Found]]:
    """The characters of `text` that the value at each place gives. None if it is dropped."""
    strings = [place for place in places if isinstance(_at(inputs, place), str)]
    found = _in_groups(strings, partial(_by_marks, text, inputs, render))
    calls = [p for p in places if p[-1] == "tool_calls" and isinstance(_at(inputs, p), list)]
    if len(calls) > _FEW:
        for blanked, marked in ((calls[::2], calls[1::2]), (calls[1::2], calls[::2])):
            found |= _between_marked_calls(text, inputs, render, blanked, marked) or {}
    is_call = set(calls).__contains__
    if len(rest := [p for p in places if not (p in found or is_call(p))]) > _FEW:
        found |= _in_groups(rest, partial(_if_dropped, text, inputs, render))
    return [
        found[place] if place in found else _by_blank(text, inputs, render, place)
        for place in places
    ]


def _in_groups(places: list[Place], attempt: Callable[[list[Place]], Located | None]) -> Located:
    """Tries all places at once, and halves a group that fails. One that fails alone is left out."""
    if not places or (found := attempt(places)) is None:
        halves = (places[: len(places) // 2], places[len(places) // 2 :]) if places[1:] else ()
        return {place: at for half in halves for place, at in _in_groups(half, attempt).items()}
    return found


def _by_marks(text: str, inputs: Any, render: Render, places: list[Place]) -> Located | None:
    """In one rendering for all. None if the marks change what the template does."""
    stretches: list[tuple[Place, bool]] = []
    changes = {}
    for place in places:
        pieces = THINK_TAGS.split(_at(inputs, place))
        for at in range(0, len(pieces), 2):
            if core := pieces[at].strip():
                is_reasoning = pieces[at + 1 : at + 2] == ["</think>"]
                between = f"{_OPEN}{len(stretches)}{_OPEN}{core}{_CLOSE}"
                pieces[at] = pieces[at].replace(core, between, 1)
                stretches.append((place, is_reasoning))
        changes[place] = "".join(pieces)
    marked = render(_changed(inputs, changes))
    if marked is None or _MARK.sub("", marked) != text:
        return None
    found: Located = {place: [] for place in places}
    removed, opened = 0, None
    for mark in _MARK.finditer(marked):
        position = mark.start() - removed
        removed += len(mark[0])
        if (opened is None) != bool(mark[1]):  # the template cut a text in two
            return None
        if opened is None:
            opened = int(mark[1]), position
        else:
            place, is_reasoning = stretches[opened[0]]
            found[place].append((Span(opened[1], position), is_reasoning))
            opened = None
    return found if opened is None else None


def _between_marked_calls(
    text: str, inputs: Any, render: Render, blanked: list[Place], marked: list[Place]
) -> Located | None:
    """What `_by_blank` finds for each of many turns' tool calls, in two renderings for all.

    Marks on the names of the calls in between cut both renderings into the same pieces, and each
    piece that differs holds the number of its blank. None if that is not so.
    """
    inputs = _changed(inputs, {at: list(map(_marked_call, _at(inputs, at))) for at in marked})
    blanks = {at: _blank(inputs, at, f"{_BLANK}{n}{_BLANK}") for n, at in enumerate(blanked)}
    pieces, others = (
        (render(some) or "").replace("\\uf8f2", _CLOSE).split(_CLOSE)
        for some in (inputs, _changed(inputs, blanks))
    )
    if len(pieces) != len(others) or "".join(pieces) != text:
        return None
    found: Located = {place: [] for place in blanked}
    done = 0
    for piece, other in zip(pieces, others, strict=True):
        if piece != other:
            if len(numbers := set(_NUMBERED_BLANK.findall(other))) != 1:
                return None
            place, (start, stop) = blanked[int(*numbers)], _difference(piece, other)
            # A template may print a call's name again, with its result.
            first = found[place][0][0].start if found[place] else done + start
            found[place] = [(Span(first, done + stop), False)] * (done + stop > first)
        done += len(piece)
    return found


def _if_dropped(text: str, inputs: Any, render: Render, places: list[Place]) -> Located | None:
    """None if the template prints any of these values. A lone one is left to `_by_blank`."""
    if len(places) == 1:
        return None
    blanked = _changed(inputs, {place: _blank(inputs, place) for place in places})
    return {place: [] for place in places} if render(blanked) == text else None


def _by_blank(text: str, inputs: Any, render: Render, place: Place) -> list[Found]:
    other = render(_changed(inputs, {place: _blank(inputs, place)}))
    span = Span(0, 0) if other is None else _difference(text, other)
    return [(span, False)] if span.size > 0 else []


def _difference(text: str, other: str) -> Span:
    """The stretch of `text` outside what it shares with `other` at both ends."""
    start = len(os.path.commonprefix([text, other]))
    shared_end = os.path.commonprefix([text[start:][::-1], other[start:][::-1]])
    return Span(start, len(text) - len(shared_end))


def _blank(inputs: Any, place: Place, blank: str = _BLANK) -> Any:
    """What stands in for the value at a place."""
    value = _at(inputs, place)
    if place == ("tools",):
        is_wrapped = isinstance(value[0], Mapping) and "function" in value[0]
        return [{"type": "function", "function": _BLANK_TOOL} if is_wrapped else _BLANK_TOOL]
    if place[-1] == "tool_calls" and isinstance(value, list):
        return [_blank_call(call, blank) for call in value]
    return blank if isinstance(value, str) else None


def _blank_call(call: Mapping[str, Any], blank: str) -> dict[str, Any]:
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _blank_call(call["function"], blank)}
    is_string = isinstance(call.get("arguments"), str)
    return {**call, "name": blank, "arguments": blank if is_string else {blank: blank}}


def _marked_call(call: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _marked_call(call["function"])}
    return {**call, "name": f"{call.get('name', '')}{_CLOSE}"}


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
