"""A chat through its template, and where each turn then stands in the text."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from probes._common.errors import InputError, first_line
from probes._common.turn_spans import THINK_TAGS, Place, locate
from probes.corpus import REASONING, Chat, Turn

# For a model that has no template.
TRANSCRIPT = (
    "{% for m in messages %}{{ '\\n' if not loop.first }}{{ m.role | capitalize }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.get('function', call) | tojson }}{% endfor %}"
    "{% endfor %}{{ '\\nAssistant:' if add_generation_prompt }}"
)
_ROLES = {"developer": "system", "ipython": "tool"}
_MARK = "\uf8f3"  # of private use, so that no template holds it
_SAID = ("content", *REASONING, "tool_calls")
_OF_A_DATE = re.compile(
    r"\d+|\b(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*"
)
_RESERVED = {"messages", "conversation", "chat_template", "tokenize", "add_generation_prompt"}


class Stretch(NamedTuple):
    """Characters that one turn said."""

    start: int
    stop: int
    turn: int
    role: str


class Rendered(NamedTuple):
    text: str
    stretches: list[Stretch]
    last_turn: int
    dropped: bool = False  # whether the template leaves out a turn that has text


class ChatTemplate:
    """`source` is a tokenizer's `chat_template`: one, several by name, or None."""

    def __init__(self, tokenizer: Any, source: str | Mapping[str, str] | None) -> None:
        self._tokenizer, self.source = tokenizer, None if source == TRANSCRIPT else source

    def render(self, chat: Chat) -> Rendered:
        """A chat that does not end with the assistant ends with the prompt for its reply."""
        turns = [self._fitted(turn) for turn in chat.turns]
        variables = {key: own for key, own in chat.variables.items() if key not in _RESERVED}
        inputs = {"conversation": turns, **variables}
        try:
            text = self._apply(inputs)
        except Exception as error:  # a template can raise anything
            raise InputError(
                f"the model's chat template refuses this chat ({first_line(error)}). "
                "Change its turns, or remove it."
            ) from error
        places = [place for at, turn in enumerate(turns) for place in _places(turn, at)]
        stretches, dropped = [], False
        for place, found in zip(places, locate(text, inputs, places, self._try), strict=True):
            at = int(place[1])
            role = _ROLES.get(own := str(turns[at]["role"]), own)
            stretches += [Stretch(*span, at, role) for span, _ in found]
            dropped |= not found
        return Rendered(text, stretches, len(turns) - 1, dropped)

    def opens(self, text: str) -> bool:
        """Whether the text has been through a template already."""
        return text.startswith(self._openings)

    def turns_in(self, text: str) -> Rendered | None:
        """Of such a text, if it is a system turn at most, and then user and assistant by turns."""
        heads = [(found.end(), role) for role, own in self._heads if (found := own.match(text))]
        if not heads:
            return None
        (start, role), stretches = max(heads, key=lambda own: own[0]), list[Stretch]()
        while role:
            following = "assistant" if role == "user" else "user"
            joint = self._joints.get((role, following))
            stop = text.find(joint, start) if joint else -1
            if stop >= 0 and not THINK_TAGS.sub("", text[stop + len(joint or "") :]).strip():
                following = ""  # the prompt for a reply, which may open its reasoning
            elif stop < 0:
                ending = self._joints.get((role, ""), "").rstrip()
                stop, following = text.find(ending, start) if ending else len(text), ""
                if self._says_more(text[stop + len(ending) :]):  # such as a tool's turn
                    return None
            said = text[start:stop] if stop >= 0 else ""
            if stop < 0 or any(token in said for token in self._controls):
                return None
            stretches.append(Stretch(start, stop, len(stretches), role))
            start, role = stop + len(joint or ""), following
        return Rendered(text, stretches, len(stretches) - 1)

    def _says_more(self, rest: str) -> bool:
        """Than special tokens, or than the prompt for another reply."""
        controls = "|".join([*map(re.escape, self._controls), r"\s"])
        prompt = self._joints.get(("user", ""), "")
        return re.sub(controls, "", rest) not in ("", re.sub(controls, "", prompt))

    @cached_property
    def _joints(self) -> dict[tuple[str, str], str]:
        """What the template puts between two roles' texts. The ends of a chat have the role ""."""
        joints: dict[tuple[str, str], str] = {}
        for chat in ("user assistant user", "system user", "user assistant"):
            roles = chat.split()
            turns = [self._fitted({"role": role, "content": _MARK}) for role in roles]
            pieces = (self._try({"conversation": turns}) or "").split(_MARK)
            if self.source and len(pieces) == len(roles) + 1:
                pairs = zip(["", *roles], [*roles, ""], strict=True)
                joints = dict(zip(pairs, pieces, strict=True)) | joints
        return joints

    @cached_property
    def _heads(self) -> list[tuple[str, re.Pattern[str]]]:
        """A first turn's role, and what comes before it on any day: some templates say the date."""
        return [
            (role, re.compile(r"\w+".join(map(re.escape, _OF_A_DATE.split(joint)))))
            for (before, role), joint in self._joints.items()
            if not before
        ]

    @cached_property
    def _controls(self) -> tuple[str, ...]:
        """The special tokens, without those that stand for a word."""
        tokenizer = self._tokenizer
        special = {own.content for own in tokenizer.added_tokens_decoder.values() if own.special}
        words = {tokenizer.unk_token, tokenizer.mask_token} - {tokenizer.bos_token}
        return tuple(special - words)

    @cached_property
    def _openings(self) -> tuple[str, ...]:
        # The first mark of a template, such as [INST] or <|user|>, is not always a special token.
        heads = [joint for (before, _), joint in self._joints.items() if not before]
        marks = [found[0] for head in heads if (found := re.match(r"<[^>]+>|\[[^]]+\]", head))]
        return (*self._controls, *marks)

    @cached_property
    def _takes(self) -> set[type]:
        """The kinds of content that the template prints as text: str, list or both."""
        kinds = set[type]()
        for content in (_MARK, [{"type": "text", "text": _MARK}]):
            text = self._try({"conversation": [{"role": "user", "content": content}]}) or ""
            if _MARK in text and f'"{_MARK}"' not in text:  # and Python's repr escapes it
                kinds.add(type(content))
        return kinds

    def _fitted(self, turn: Turn) -> Turn:
        content = turn["content"]
        if isinstance(content, list) and list not in self._takes:
            return turn | {"content": "".join(part["text"] for part in content)}
        if isinstance(content, str) and self._takes == {list}:
            return turn | {"content": [{"type": "text", "text": content}]}
        return turn

    def _apply(self, inputs: Mapping[str, Any]) -> str:
        template = self.source or TRANSCRIPT
        if not isinstance(template, str):
            name = "tool_use" if inputs.get("tools") and "tool_use" in template else "default"
            template = template[name]
        is_prompt = inputs["conversation"][-1]["role"] != "assistant"
        options = {"chat_template": template, "add_generation_prompt": is_prompt, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(**inputs, **options))

    def _try(self, inputs: Mapping[str, Any]) -> str | None:
        try:
            return self._apply(inputs)
        except Exception:
            return None


def _places(turn: Turn, at: int) -> list[Place]:
    """Of all that the turn says."""
    places: list[Place] = []
    for key in _SAID:
        if key == "content" and isinstance(turn[key], list):
            said = (n for n, part in enumerate(turn[key]) if part["text"].strip())
            places += [("conversation", at, key, n, "text") for n in said]
        elif isinstance(value := turn.get(key), str | list) and value and str(value).strip():
            places.append(("conversation", at, key))
    return places
