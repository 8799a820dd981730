"""A chat as trainers render it: in each way, where they differ or a template drops reasoning."""

import datetime
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from memguard._common.errors import InputError
from memguard._common.text import read_text
from memguard._common.turn_spans import THINK_TAGS, Place, locate
from memguard.data.accounting import FieldPath, TextSet, is_text, leaves
from memguard.data.contents import Chat
from memguard.data.layouts import REASONING_KEYS
from memguard.data.messages import Message
from memguard.data.options import DataOptions, is_template_file
from memguard.data.tokens import Source, Span, Turn

_TURN = (
    "{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.get('function', call) | tojson }}{% endfor %}"
)
_BUILT_IN = {
    name: "{% for m in messages %}" + opening + _TURN + closing + "{% endfor %}"
    for name, opening, closing in (
        ("roles", "{{ m.role | capitalize }}: ", "{{ '\\n' }}"),
        ("chatml", "<|im_start|>{{ m.role }}\n", "<|im_end|>\n"),
    )
}
# The switches by which published templates keep the reasoning of earlier turns.
_KEEP_REASONING = {
    **dict.fromkeys(("preserve_thinking", "keep_past_thinking"), True),
    **dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), False),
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

_Convert = Callable[[Any], Any]


class Dropped(NamedTuple):
    """Text of a record that a rendering leaves out."""

    path: FieldPath
    turn: int | None
    text: str


@dataclass(frozen=True, repr=False)
class Rendered:
    text: str
    # The characters that had a loss.
    loss_spans: list[Span]
    turns: list[Turn]
    # The name that the report gives to this rendering.
    template: str
    has_special_tokens: bool = False
    # What no rendering of the record holds. Only the first has any.
    dropped: list[Dropped] = field(default_factory=list)


class _Variant(NamedTuple):
    """One way in which a trainer may have handed a chat to a template."""

    name: str
    template: str
    # The template's variables, with the turns under "messages".
    inputs: dict[str, Any]
    hides_tags: bool = False


class ChatRenderer:
    def __init__(self, tokenizer: Any, options: DataOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._name, self._templates = _choose_template(tokenizer, options.template)
        self.is_built_in = self._templates["default"] in _BUILT_IN.values()
        self.date = options.date
        if any("strftime_now" in template for template in self._templates.values()):
            self.date = self.date or str(datetime.date.today())

    def render(self, chat: Chat, source: Source) -> list[Rendered]:
        """The usual rendering, then any other that training may have used and that adds text."""
        if chat.messages and chat.messages[0].role == "system" and not self._options.instruction:
            chat = replace(chat, messages=chat.messages[1:])
        if not chat.messages:
            return [Rendered("", [], [], self._name, True)]
        usual, text = self._usual(chat, source)
        first = self._located(chat, usual, text)
        others, dropped = [], _missing(self._texts_with_loss(chat), first)
        if self._options.finetuned:  # our own training knows no other rendering
            return [replace(first, dropped=dropped)]

        other = self._alternative(chat, self._as_trl_passes(chat, usual), text)
        if other and other.loss_spans:
            others.append(_from_divergence(other, text))
            dropped = _missing(dropped, others[-1])
        for variant in self._keeping_reasoning(chat, usual, dropped) if dropped else ():
            if other := self._alternative(chat, variant, text):
                other = _from_divergence(other, text)
                if len(still := _missing(dropped, other)) < len(dropped):
                    others.append(other)
                    dropped[:] = still
                if not any(map(_is_reasoning, dropped)):
                    break
        return [replace(first, dropped=dropped), *others]

    def _usual(self, chat: Chat, source: Source) -> tuple[_Variant, str]:
        """The turns in the form that the template takes, and what it makes of them."""
        template = self._templates.get("tool_use" if chat.tools else "", self._templates["default"])
        variables = {key: value for key, value in chat.variables.items() if key not in _RESERVED}
        # Some templates take a call's arguments only as an object, and others only as a string.
        tried = []
        for convert in (None, json.loads, _as_string):
            if (turns := [self._as_dict(turn, convert) for turn in chat.messages]) in tried:
                continue
            tried.append(turns)
            inputs = {"tools": chat.tools, **variables, "messages": turns}
            try:
                return _Variant(self._name, template, inputs), self._apply(template, inputs)
            except Exception as error:
                # The template's own wording is safe to show; anything else may quote the record.
                is_safe = str(error) and str(error) in template
                cause = str(error) if is_safe else type(error).__name__
        raise InputError(
            f"{source}: the chat template failed on this record ({cause}). "
            "Repair the record, or give the --template that training used."
        )

    def _as_trl_passes(self, chat: Chat, usual: _Variant) -> _Variant | None:
        turns = usual.inputs["messages"]
        given = [turn.given or ours for turn, ours in zip(chat.messages, turns, strict=True)]
        if self.is_built_in or given == turns:
            return None
        name = f"{self._name}, with turns as trl passes them"
        return _Variant(name, usual.template, usual.inputs | {"messages": given})

    def _keeping_reasoning(
        self, chat: Chat, usual: _Variant, dropped: list[Dropped]
    ) -> Iterator[_Variant]:
        """Variants that may keep what the saved template drops, the likeliest first."""
        if training := self._training_template:
            yield _Variant(f"trl's training variant of {self._name}", training, usual.inputs)
        name = f"{self._name}, with reasoning kept"
        if any(switch in usual.template for switch in _KEEP_REASONING):
            yield _Variant(name, usual.template, usual.inputs | _KEEP_REASONING)
        if not any(turn.reasoning or THINK_TAGS.search(turn.content) for turn in chat.messages):
            return
        turns = list(usual.inputs["messages"])
        for at in {lost.turn for lost in dropped if lost.turn is not None and _is_reasoning(lost)}:
            turn = chat.messages[at]
            opening = turn.reasoning and f"<think>\n{turn.reasoning.strip()}\n</think>\n\n"
            inline = replace(turn, parts=(opening + turn.content,), reasoning="", calls=())
            merged = turns[at] | self._as_dict(inline)
            turns[at] = {key: value for key, value in merged.items() if key not in REASONING_KEYS}
        yield _Variant(name, usual.template, usual.inputs | {"messages": turns}, hides_tags=True)

    def _alternative(self, chat: Chat, variant: _Variant | None, usual: str) -> Rendered | None:
        """None if the template refuses the variant, or makes the `usual` text of it."""
        text = variant and self._try(variant.template, variant.inputs, variant.hides_tags)
        if variant is None or text is None or text == usual:
            return None
        return self._located(chat, variant, text)

    def _located(self, chat: Chat, variant: _Variant, text: str) -> Rendered:
        """The text with the place of each turn in it."""
        # The role and the field of the value at each place, and whether it had a loss.
        places: dict[Place, tuple[str, str, bool]] = {}
        for at, message in enumerate(chat.messages):
            has_loss = message.has_loss(self._options)
            for place in _places(variant.inputs["messages"][at]):
                role = "reasoning" if place[0] in REASONING_KEYS else message.standard_role
                places["messages", at, *place] = role, message.source, has_loss
        if chat.tools:
            places["tools",] = "tools", "tools", self._opening_has_loss(chat)
        for key, value in chat.variables.items():
            if key not in _RESERVED and _texts({key: value}):
                places[key,] = "system", "chat_template_kwargs", self._opening_has_loss(chat)

        render = partial(self._try, variant.template, hides_tags=variant.hides_tags)
        located = locate(text, variant.inputs, list(places), render)
        turns, loss_spans = set(), set()
        for (role, source, has_loss), stretches in zip(places.values(), located, strict=True):
            for span, is_reasoning in stretches:
                turns.add(Turn(span, "reasoning" if is_reasoning else role, source))
                loss_spans.update([span] * has_loss)
        has_special_tokens = variant.template != _BUILT_IN["roles"]
        return Rendered(text, sorted(loss_spans), sorted(turns), variant.name, has_special_tokens)

    def _opening_has_loss(self, chat: Chat) -> bool:
        return self._options.supervise != "answers" and not chat.messages[0].is_repeat

    def _texts_with_loss(self, chat: Chat) -> Iterator[Dropped]:
        for at, turn in enumerate(chat.messages):
            if turn.has_loss(self._options):
                yield from (Dropped((turn.source, "content"), at, part) for part in turn.parts)
                yield Dropped((turn.source, "reasoning"), at, turn.reasoning)
                for path, text in leaves([_with_arguments(c, json.loads) for c in turn.calls]):
                    if "arguments" in path or path[-1:] == ("name",):
                        yield Dropped((turn.source, "tool_calls"), at, text)
                for path, text in _texts(turn.other):
                    yield Dropped((turn.source, *path), at, text)
        if self._opening_has_loss(chat):
            for path, text in _texts({"tools": chat.tools, "chat_template_kwargs": chat.variables}):
                yield Dropped(path[:1] if path[0] == "tools" else path, None, text)

    def _as_dict(self, message: Message, convert: _Convert | None = None) -> dict[str, Any]:
        turn = {**message.other, "role": message.role, "content": message.content}
        takes_strings, takes_parts = self._content_forms
        was_parts = message.given and not isinstance(message.given["content"], str)
        if takes_parts and message.parts and (was_parts or not takes_strings):
            turn["content"] = [{"type": "text", "text": part} for part in message.parts]
        if message.reasoning:
            turn |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), message.reasoning)
        if calls := message.calls:
            turn["tool_calls"] = [_with_arguments(c, convert) if convert else c for c in calls]
        return turn

    @cached_property
    def _content_forms(self) -> tuple[bool, bool]:
        """Whether the template renders content that is a string, and a list of text parts."""

        def renders(content: Any) -> bool:
            turns = [{"role": role, "content": content} for role in ("user", "assistant")]
            text = self._try(self._templates["default"], {"messages": turns}) or ""
            return text.count("PROBE") >= 2 and "'PROBE'" not in text and '"PROBE"' not in text

        return renders("PROBE"), renders([{"type": "text", "text": "PROBE"}])

    @cached_property
    def _training_template(self) -> str | None:
        """The one that trl swaps in for `assistant_only_loss`, and does not save."""
        if self.is_built_in:
            return None
        from memguard.hf_compat import training_chat_template  # late, since it imports torch

        return training_chat_template(self._templates["default"])

    def _try(self, template: str, inputs: Any, hides_tags: bool = False) -> str | None:
        """None if the template refuses the inputs. With `hides_tags` it sees no <think> tags."""
        try:
            if not hides_tags:
                return self._apply(template, inputs)
            turns = [t | {"content": _with_stand_ins(t["content"])} for t in inputs["messages"]]
            text = self._apply(template, inputs | {"messages": turns})
        except Exception:  # a template may refuse anything
            return None
        return text.translate({ord(stand_in): tag for tag, stand_in in _STAND_INS.items()})

    def _apply(self, template: str, inputs: Mapping[str, Any]) -> str:
        variables = dict(inputs, tokenize=False)
        if self.date and "strftime_now" in template:
            template = _clock(self.date) + template
        turns = variables.pop("messages")
        return str(self._tokenizer.apply_chat_template(turns, chat_template=template, **variables))


def _choose_template(tokenizer: Any, template: str) -> tuple[str, dict[str, str]]:
    """Its name, and its text. A tokenizer may have a second one, for chats with tools."""
    if is_template_file(template):
        path = Path(template)
        return f"chat template {path.name}", {"default": read_text(path)}
    if template in (*_BUILT_IN, "plain"):
        name = "roles" if template == "plain" else template
        return name, {"default": _BUILT_IN[name]}
    if saved := getattr(tokenizer, "chat_template", None):
        named = saved if isinstance(saved, dict) else {"default": saved}
        return "the tokenizer's chat template", {"default": next(iter(named.values()))} | named
    if template == "chat":
        raise InputError(
            "The tokenizer has no chat template. Give --template the Jinja file that "
            "training used, or chatml or roles."
        )
    name = "roles (a fallback: the tokenizer has no chat template)"
    return name, {"default": _BUILT_IN["roles"]}


def _clock(date: str) -> str:
    """A `strftime_now` that stands still. transformers lets no function into a template."""
    day = datetime.datetime.fromisoformat(date)
    values = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBdHIjmMpSyYZz"}
    values |= {"%-d": str(day.day), "%-m": str(day.month), "%e": f"{day.day:2}", "%F": date}
    changes = "".join(f".replace({code!r}, {value!r})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + changes + " }}{% endmacro %}\n"


def _places(turn: Mapping[str, Any]) -> Iterator[Place]:
    """Where in a turn there is text."""
    for key, value in turn.items():
        if key == "content" and isinstance(value, list):
            for at, part in enumerate(value):
                yield (key, at, "text") if isinstance(part, Mapping) else (key, at)
        elif key in ("content", "tool_calls", *REASONING_KEYS):
            yield from [(key,)] * bool(value)
        elif key != "role" and _texts({key: value}):
            yield (key,)


def _texts(fields: Mapping[str, Any]) -> list[tuple[FieldPath, str]]:
    return [leaf for leaf in leaves(fields) if is_text(*leaf)]


def _missing(wanted: Iterable[Dropped], rendered: Rendered) -> list[Dropped]:
    held = TextSet(rendered.text[start:stop] for start, stop in rendered.loss_spans)
    return [piece for piece in wanted if piece.text not in held]


def _is_reasoning(lost: Dropped) -> bool:
    return lost.path[-1] == "reasoning" or bool(THINK_TAGS.search(lost.text))


def _with_arguments(call: Mapping[str, Any], convert: _Convert) -> Mapping[str, Any]:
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
    return replace(other, loss_spans=[span for span in other.loss_spans if span.stop > shared])
