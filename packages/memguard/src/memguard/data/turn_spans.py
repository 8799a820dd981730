"""Where a chat template puts each turn.

Templates trim, escape and rearrange turns, so searching for a turn's text is not safe.
"""

import os
from collections.abc import Callable
from typing import Any

from memguard.data.contents import Message
from memguard.example import Span

# A private-use character, which stands in for a turn to find where the template puts it.
_BLANK = "\uf8f0"
_THOUGHTS = ("reasoning_content", "thinking")

Render = Callable[[list[Message]], str]


def turn_spans(text: str, turns: list[Message], wanted: list[int], render: Render) -> list[Span]:
    """The characters of `text` that each wanted turn gives; none if the template drops it."""
    simple = [at for at in wanted if not {"tool_calls", *_THOUGHTS} & turns[at].keys()]
    found = _all_at_once(text, turns, simple, render) if len(simple) > 1 else {}
    return [
        found.get(at)
        or _difference(text, render([*turns[:at], _blanked(turns[at]), *turns[at + 1 :]]))
        for at in wanted
    ]


def _all_at_once(
    text: str, turns: list[Message], wanted: list[int], render: Render
) -> dict[int, Span]:
    """In one rendering, not one for each turn. Empty unless filling the blanks gives `text`."""
    blanks = {at: _blanked(turns[at]) for at in wanted}
    opening, *gaps = render([blanks.get(at, turn) for at, turn in enumerate(turns)]).split(_BLANK)
    if len(gaps) != len(wanted):
        return {}
    as_given = [turns[at]["content"] for at in wanted]
    for contents in (as_given, [content.strip() for content in as_given]):
        if text == opening + "".join(map(str.__add__, contents, gaps)):
            spans, start = {}, len(opening)
            for at, content, gap in zip(wanted, contents, gaps, strict=True):
                spans[at] = Span(start, start + len(content))
                start += len(content) + len(gap)
            return spans
    return {}


def _blanked(turn: Message) -> Message:
    blank = dict(turn)
    for key in ("content", *_THOUGHTS):
        if turn.get(key):
            blank[key] = _BLANK
    if "tool_calls" in turn:
        blank["tool_calls"] = [_blanked_call(call) for call in turn["tool_calls"]]
    return blank


def _blanked_call(call: dict[str, Any]) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return call | {"function": _blanked_call(call["function"])}
    arguments = _BLANK if isinstance(call.get("arguments"), str) else {_BLANK: _BLANK}
    return call | {"name": _BLANK, "arguments": arguments}


def _difference(text: str, other: str) -> Span:
    """The stretch of `text` outside what it shares with `other` at both ends."""
    start = len(os.path.commonprefix([text, other]))
    shared_end = len(os.path.commonprefix([text[start:][::-1], other[start:][::-1]]))
    return Span(start, len(text) - shared_end)
