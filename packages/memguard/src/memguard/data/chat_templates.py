"""A chat as trainers render it. Where they differ, or a template drops a thought, in each way."""

import datetime
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from memguard._common.errors import InputError
from memguard._common.text import read_text
from memguard.data.accounting import THINK_TAGS, FieldPath, Held, is_text, leaves
from memguard.data.contents import Chat
from memguard.data.layouts import THOUGHTS
from memguard.data.messages import Message
from memguard.data.options import DataOptions, is_template_file
from memguard.data.tokens import Source, Span, Turn
from memguard.data.turn_spans import Place, locate

_TURN = (
    "{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.get('function', call) | tojson }}{% endfor %}"
)
_OWN_TEMPLATES = {
    "roles": "{% for m in messages %}{{ m.role | capitalize }}: "
    + _TURN
    + "{{ '\\n' }}{% endfor %}",
    "chatml": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + _TURN + "<|im_end|>\n{% endfor %}"
    ),
}
_ROLES = {"developer": "system", "ipython": "tool"} | {
    role: role for role in ("system", "assistant", "tool")
}
# The switches by which published templates keep the thoughts of earlier turns.
_KEEP_THOUGHTS = {
    "preserve_thinking": True,
    "keep_past_thinking": True,
    "clear_thinking": False,
    "drop_thinking": False,
    "truncate_history_thinking": False,
}
# These carry the tags past a template that would strip what lies between them.
_STAND_INS = {"<think>": "\uf8f3", "</think>": "\uf8f4"}
# Arguments of apply_chat_template that a record's chat_template_kwargs must not set.
_RESERVED = (
    "messages",
    "conversation",
    "chat_template",
    "tokenize",
    "return_assistant_tokens_mask",
)

Convert = Callable[[Any], Any]


class Dropped(NamedTuple):
    """Text of a record that a rendering leaves out."""

    path: FieldPath
    turn: int | None
    text: str


@dataclass(frozen=True, repr=False)
class Rendered:
    text: str
    supervised: list[Span]
    turns: list[Turn]
    # The name that the report gives to this rendering.
    template: str
    has_special_tokens: bool = False
    # What no rendering of the record holds. Only the first has any.
    dropped: list[Dropped] = field(default_factory=list)


def is_taught(turn: Message, options: DataOptions) -> bool:
    """trl ignores a turn's weight, so it counts only where the training is known."""
    if turn.is_repeat or (options.finetuned and not turn.has_weight):
        return False
    return options.supervise != "answers" or (turn.role == "assistant" and not turn.is_prompt)


def role_of(turn: Message) -> str:
    return _ROLES.get(turn.role, "user")


class ChatRenderer:
    def __init__(self, tokenizer: Any, options: DataOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._name, self._templates = _choose_template(tokenizer, options.template)
        self.is_own = self._templates["default"] in _OWN_TEMPLATES.values()
        self.date = options.date
        if any("strftime_now" in template for template in self._templates.values()):
            self.date = self.date or str(datetime.date.today())

    def render(self, chat: Chat, source: Source) -> list[Rendered]:
        if chat.messages and chat.messages[0].role == "system" and not self._options.instruction:
            chat = replace(chat, messages=chat.messages[1:])
        if not chat.messages:
            return [Rendered("", [], [], self._name, True)]
        template = self._templates.get("tool_use" if chat.tools else "", self._templates["default"])
        turns, text = self._first_rendering(chat, template, source)
        found = [self._located(chat, turns, template, self._name, text=text)]
        dropped = self._missing(list(self._wanted(chat)), found[0])

        is_known = self._options.finetuned
        given = [turn.given or usual for turn, usual in zip(chat.messages, turns, strict=True)]
        if not is_known and not self.is_own and given != turns:
            name = f"{self._name}, with turns as trl passes them"
            other = self._attempt(chat, given, template, name, unless=text)
            if other and other.supervised:
                found.append(_from_divergence(other, text))
                dropped = self._missing(dropped, found[-1])
        if dropped and not is_known:
            for other in filter(None, self._keeping_thoughts(chat, turns, template, dropped)):
                other = _from_divergence(other, text)
                if len(still := self._missing(dropped, other)) < len(dropped):
                    found.append(other)
                    dropped[:] = still
                if not any(map(_is_thought, dropped)):
                    break
        return [replace(found[0], dropped=dropped), *found[1:]]

    def _first_rendering(self, chat: Chat, template: str, source: Source) -> tuple[list[Any], str]:
        """The turns in the form that the template takes, and what it makes of them."""
        # Some templates take a call's arguments only as an object, and others only as a string.
        for convert in (None, json.loads, _as_string):
            turns = [self._as_dict(turn, convert) for turn in chat.messages]
            try:
                return turns, self._apply(template, _inputs(chat, turns))
            except Exception as error:
                # The template's own wording is safe to show; anything else may quote the record.
                cause = (
                    str(error) if str(error) and str(error) in template else type(error).__name__
                )
        raise InputError(
            f"{source}: the chat template failed on this record ({cause}). "
            "Repair the record, or give the --template that training used."
        )

    def _keeping_thoughts(
        self, chat: Chat, turns: list[Any], template: str, dropped: list[Dropped]
    ) -> Iterator[Rendered | None]:
        """Renderings that may keep what the saved template drops, the likeliest first."""
        if training := self._training_template:
            yield self._attempt(chat, turns, training, f"trl's training variant of {self._name}")
        name = f"{self._name}, with thoughts kept"
        if any(switch in template for switch in _KEEP_THOUGHTS):
            switched = replace(chat, variables={**chat.variables, **_KEEP_THOUGHTS})
            yield self._attempt(switched, turns, template, name)
        turns = list(turns)
        for at in {lost.turn for lost in dropped if lost.turn is not None and _is_thought(lost)}:
            turn = chat.messages[at]
            thought = turn.thought and f"<think>\n{turn.thought.strip()}\n</think>\n\n"
            inline = replace(turn, parts=(thought + turn.content,), thought="")
            turns[at] = turns[at] | self._as_dict(replace(inline, calls=()))
            turns[at] = {key: value for key, value in turns[at].items() if key not in THOUGHTS}
        yield self._attempt(chat, turns, template, name, hide_tags=True)

    def _attempt(
        self,
        chat: Chat,
        turns: list[Any],
        template: str,
        name: str,
        *,
        unless: str | None = None,
        hide_tags: bool = False,
    ) -> Rendered | None:
        """None if the template refuses these turns, or gives the text `unless`."""
        try:
            text = self._apply(template, _inputs(chat, turns), hide_tags=hide_tags)
        except Exception:  # a template may refuse anything
            return None
        if text == unless:
            return None
        return self._located(chat, turns, template, name, text=text, hide_tags=hide_tags)

    def _located(
        self,
        chat: Chat,
        turns: list[Any],
        template: str,
        name: str,
        *,
        text: str,
        hide_tags: bool = False,
    ) -> Rendered:
        # The role and the field of the value at each place, and whether it had a loss.
        places: dict[Place, tuple[str, str, bool]] = {}
        for at, (message, turn) in enumerate(zip(chat.messages, turns, strict=True)):
            for place in _places(turn):
                role = "reasoning" if place[0] in THOUGHTS else role_of(message)
                taught = is_taught(message, self._options)
                places["messages", at, *place] = role, message.source, taught
        if chat.tools:
            places["tools",] = "tools", "tools", self._teaches_opening(chat)
        for key, value in chat.variables.items():
            if key not in _RESERVED and _texts({key: value}):
                places[key,] = "system", "chat_template_kwargs", self._teaches_opening(chat)

        render = partial(self._apply, template, hide_tags=hide_tags)
        located = locate(text, _inputs(chat, turns), list(places), render)
        placed, supervised = set(), set()
        for (role, source, taught), stretches in zip(places.values(), located, strict=True):
            for span, is_thought in stretches:
                placed.add(Turn(span, "reasoning" if is_thought else role, source))
                supervised.update([span] * taught)
        has_special_tokens = template != _OWN_TEMPLATES["roles"]
        return Rendered(text, sorted(supervised), sorted(placed), name, has_special_tokens)

    def _teaches_opening(self, chat: Chat) -> bool:
        return self._options.supervise != "answers" and not chat.messages[0].is_repeat

    def _wanted(self, chat: Chat) -> Iterator[Dropped]:
        """Every text of the chat that may have had a loss."""
        for at, turn in enumerate(chat.messages):
            if is_taught(turn, self._options):
                yield from (Dropped((turn.source, "content"), at, part) for part in turn.parts)
                yield Dropped((turn.source, "reasoning"), at, turn.thought)
                arguments = [_with_arguments(call, json.loads) for call in turn.calls]
                for path, text in leaves(arguments):
                    if "arguments" in path or path[-1:] == ("name",):
                        yield Dropped((turn.source, "tool_calls"), at, text)
                for path, text in _texts(turn.other):
                    yield Dropped((turn.source, *path), at, text)
        if self._teaches_opening(chat):
            for path, text in _texts({"tools": chat.tools}):
                yield Dropped(path[:1], None, text)
            for path, text in _texts({"chat_template_kwargs": chat.variables}):
                yield Dropped(path, None, text)

    @staticmethod
    def _missing(wanted: list[Dropped], rendered: Rendered) -> list[Dropped]:
        held = Held(rendered.text[start:stop] for start, stop in rendered.supervised)
        return [piece for piece in wanted if piece.text not in held]

    def _as_dict(self, message: Message, convert: Convert | None = None) -> dict[str, Any]:
        turn = {**message.other, "role": message.role, "content": message.content}
        takes_strings, takes_parts = self._content_forms
        was_parts = message.given and not isinstance(message.given["content"], str)
        if takes_parts and message.parts and (was_parts or not takes_strings):
            turn["content"] = [{"type": "text", "text": part} for part in message.parts]
        if message.thought:
            turn |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), message.thought)
        if calls := message.calls:
            turn["tool_calls"] = [_with_arguments(c, convert) if convert else c for c in calls]
        return turn

    @cached_property
    def _content_forms(self) -> tuple[bool, bool]:
        """Whether the template renders content that is a string, and a list of text parts."""

        def renders(content: Any) -> bool:
            turns = [{"role": role, "content": content} for role in ("user", "assistant")]
            try:
                text = self._apply(self._templates["default"], {"messages": turns})
            except Exception:  # a template may refuse anything
                return False
            return text.count("PROBE") >= 2 and "'PROBE'" not in text and '"PROBE"' not in text

        return renders("PROBE"), renders([{"type": "text", "text": "PROBE"}])

    @cached_property
    def _training_template(self) -> str | None:
        """The one that trl swaps in for `assistant_only_loss`, and does not save."""
        if self.is_own:
            return None
        try:
            from trl.chat_template_utils import get_training_chat_template

            holder: Any = SimpleNamespace(chat_template=self._templates["default"])
            return get_training_chat_template(holder)
        except Exception:  # trl is absent, or older, or has none for this template
            return None

    def _apply(self, template: str, inputs: Mapping[str, Any], *, hide_tags: bool = False) -> str:
        variables = {key: value for key, value in inputs.items() if key != "messages"}
        turns = inputs["messages"]
        if hide_tags:
            turns = [turn | {"content": _with_stand_ins(turn["content"])} for turn in turns]
        if self.date and "strftime_now" in template:
            template = _clock(self.date) + template
        text = str(
            self._tokenizer.apply_chat_template(
                turns, chat_template=template, tokenize=False, **variables
            )
        )
        for tag, stand_in in _STAND_INS.items() if hide_tags else ():
            text = text.replace(stand_in, tag)
        return text


def _choose_template(tokenizer: Any, template: str) -> tuple[str, dict[str, str]]:
    """Its name, and its text. A tokenizer may have a second one, for chats with tools."""
    if is_template_file(template):
        path = Path(template)
        return f"chat template {path.name}", {"default": read_text(path)}
    if template in (*_OWN_TEMPLATES, "plain"):
        name = "roles" if template == "plain" else template
        return name, {"default": _OWN_TEMPLATES[name]}
    if saved := getattr(tokenizer, "chat_template", None):
        named = saved if isinstance(saved, dict) else {"default": saved}
        return "the tokenizer's chat template", {"default": next(iter(named.values()))} | named
    if template == "chat":
        raise InputError(
            "The tokenizer has no chat template. Give --template the Jinja file that "
            "training used, or chatml or roles."
        )
    name = "roles (a fallback: the tokenizer has no chat template)"
    return name, {"default": _OWN_TEMPLATES["roles"]}


def _clock(date: str) -> str:
    """A `strftime_now` that stands still. transformers lets no function into a template."""
    day = datetime.datetime.fromisoformat(date)
    values = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBdHIjmMpSyYZz"}
    values |= {"%-d": str(day.day), "%-m": str(day.month), "%e": f"{day.day:2}", "%F": date}
    changes = "".join(f".replace({code!r}, {value!r})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + changes + " }}{% endmacro %}\n"


def _inputs(chat: Chat, turns: list[Any]) -> dict[str, Any]:
    variables = {key: value for key, value in chat.variables.items() if key not in _RESERVED}
    return {"tools": chat.tools, **variables, "messages": turns}


def _places(turn: Mapping[str, Any]) -> Iterator[Place]:
    """Where in a turn there is text."""
    for key, value in turn.items():
        if key == "content" and isinstance(value, list):
            for at, part in enumerate(value):
                yield (key, at, "text") if isinstance(part, Mapping) else (key, at)
        elif key in ("content", "tool_calls", *THOUGHTS):
            yield from [(key,)] * bool(value)
        elif key != "role" and _texts({key: value}):
            yield (key,)


def _texts(fields: Mapping[str, Any]) -> list[tuple[FieldPath, str]]:
    return [leaf for leaf in leaves(fields) if is_text(*leaf)]


def _is_thought(lost: Dropped) -> bool:
    return lost.path[-1] == "reasoning" or bool(THINK_TAGS.search(lost.text))


def _with_arguments(call: Mapping[str, Any], convert: Convert) -> Mapping[str, Any]:
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _with_arguments(call["function"], convert)}
    try:
        return {**call, "arguments": convert(call["arguments"])}
    except (KeyError, TypeError, ValueError, RecursionError):
        return call


def _as_string(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _with_stand_ins(content: Any) -> Any:
    if isinstance(content, list):
        return [part | {"text": _with_stand_ins(part["text"])} for part in content]
    return THINK_TAGS.sub(lambda tag: _STAND_INS[tag[0]], content)


def _from_divergence(other: Rendered, first: str) -> Rendered:
    """Turns that end before two renderings differ are tested in the first."""
    shared = len(os.path.commonprefix([first, other.text]))
    return replace(other, supervised=[span for span in other.supervised if span.stop > shared])
