"""What a record holds: plain text, a prompt and its answer, a chat, or token ids."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from memguard._common.chats import is_chat, to_python
from memguard.data.layouts import Layout, Record, as_text, parse_cell
from memguard.data.messages import (
    Message,
    read_history,
    read_system,
    read_tools,
    read_turn,
    read_turns,
)
from memguard.data.tasks import TASKS
from memguard.data.tokens import IGNORED_LABEL, Ids, TokenRow


@dataclass(frozen=True, repr=False)
class Texts:
    """Plain text, or the values that fill a format or a task's template, with the field of each."""

    values: tuple[str, ...]
    fields: tuple[str, ...]
    last_role: str = "text"
    preferred: bool | None = None

    @property
    def messages(self) -> list[Message]:
        roles = ["user"] * (len(self.values) - 1) + [self.last_role]
        return list(map(Message, roles, self.fields, [(value,) for value in self.values]))


@dataclass(frozen=True, repr=False)
class Pair:
    """A prompt and its answer, which need no chat template."""

    # A system prompt and earlier exchanges.
    earlier: list[Message]
    prompt: Message
    # Alpaca's input. None in other layouts.
    context: Message | None
    answer: Message
    preferred: bool | None = None

    @property
    def messages(self) -> list[Message]:
        return [*self.earlier, self.prompt, *filter(None, [self.context]), self.answer]


@dataclass(frozen=True, repr=False)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    # The record's chat_template_kwargs.
    variables: Mapping[str, Any] = field(default_factory=dict)
    preferred: bool | None = None


Content = Texts | Pair | Chat | TokenRow


def read_contents(record: Record, layout: Layout, template: str) -> list[Content]:
    """One for each packed document, answer of a preference pair, or branch of a tree."""
    names = layout.fields
    match layout.kind:
        case "task":
            return [_task(record, names, template)]
        case "token-ids":
            return [*_token_rows(record, names[0])]
        case "text" | "format":
            values = tuple(as_text(record, name, record[name]) for name in names)
            is_kto = names[-1] == "completion" and "label" not in names
            role = "text" if layout.kind == "text" else "assistant"
            return [Texts(values, names, role, _kto_label(record, names) if is_kto else None)]
        case "chat":
            return [_chat(record, read_turns(record, names[0]), _kto_label(record, names))]
        case "tree":
            root = record.values if names[0] == "replies" else record[names[0]]
            return [_chat(record, path, None) for path in _branches(record, names[0], root, [])]
        case "preference":
            return [*_preferences(record, names[:-2], *names[-2:])]
    label = _kto_label(record, names)
    if _has_turns(record, names):
        prompt = _prompt(record, names[:-1])
        return [_chat(record, prompt + read_turns(record, names[-1], "assistant"), label)]
    return [_pair(record, names[:-1], names[-1], label)]


class Threads:
    """OpenAssistant's flat form: a row for each message, after the row of its parent."""

    def __init__(self) -> None:
        # Only of the current tree, so that memory does not grow with the data.
        self._paths: dict[str, list[Message]] = {}

    @staticmethod
    def fits(record: Record, layout: Layout) -> bool:
        names = ("message_id", "parent_id", "role")
        return layout == Layout("text", ("text",)) and all(name in record for name in names)

    def read(self, record: Record) -> Chat | None:
        """The message after its path. None if its parent is not among the rows before it."""
        if not record.has("parent_id"):
            self._paths, before = {}, []
        elif (before := self._paths.get(str(record["parent_id"]), [])) == []:
            return None
        turn = {name: record[name] for name in ("role", "text")}
        own = read_turn(record, "text", "the message", turn)
        self._paths[str(record["message_id"])] = before + _repeated(own)
        return Chat(before + own)


def held_by(content: Content) -> list[Any]:
    """Every value of the record that the content holds."""
    if isinstance(content, TokenRow):
        return []
    turns = [turn for turn in content.messages if not turn.is_repeat]
    held: list[Any] = [(turn.parts, turn.reasoning, turn.calls, turn.other) for turn in turns]
    if isinstance(content, Pair):  # one field may hold both
        held.append(content.prompt.content + content.answer.content)
    return [*held, content.tools, content.variables] if isinstance(content, Chat) else held


def _task(record: Record, names: tuple[str, ...], template: str) -> Texts:
    values = [record[name] for name in names]
    try:
        texts = TASKS[template].read(*values)
    except (TypeError, ValueError, LookupError):
        raise record.error(
            f"this is not a labelled record in {template}'s published layout ({', '.join(names)})"
        ) from None
    texts = tuple(as_text(record, ", ".join(names), text) for text in texts)
    # The field before the answer may give several texts, as HellaSwag's endings do.
    fields = names[:-1] + names[-2:-1] * (len(texts) - len(names)) + names[-1:]
    return Texts(texts, fields, "assistant")


def _has_turns(record: Record, names: tuple[str, ...]) -> bool:
    """A list of objects in a string may be a chat in a table's cell, or an answer in JSON."""
    return any(
        is_chat(value) and re.search(r"""(['"])(role|from)\1""", value)
        if isinstance(value, str)
        else isinstance(value, Mapping) or is_chat(value)
        for value in map(record.get, names)
    )


def _text(record: Record, role: str, name: str) -> Message:
    return Message(role, name, (as_text(record, name, record.get(name)),), is_prompt=role == "user")


def _pair(record: Record, asking: tuple[str, ...], answer: str, preferred: bool | None) -> Pair:
    return Pair(
        read_system(record) + read_history(record),
        _text(record, "user", asking[0]),
        _text(record, "user", asking[1]) if len(asking) > 1 else None,
        _text(record, "assistant", answer),
        preferred,
    )


def _prompt(record: Record, asking: tuple[str, ...]) -> list[Message]:
    if len(asking) > 1 and not _has_turns(record, asking):
        parts = filter(None, (_text(record, "user", name).content for name in asking))
        turns = [Message("user", asking[0], ("\n".join(parts),))]
    else:
        turns = read_turns(record, asking[0], "user") if asking else []
    return [replace(turn, is_prompt=True) for turn in read_history(record) + turns]


def _chat(record: Record, messages: list[Message], preferred: bool | None) -> Chat:
    if messages and messages[0].role != "system":
        is_repeat = messages[0].is_repeat
        messages = [replace(turn, is_repeat=is_repeat) for turn in read_system(record)] + messages
    name = "chat_template_kwargs"
    variables = parse_cell(record, name, record.get(name)) or {}
    if not isinstance(variables, Mapping):
        raise record.error(f"the field {name!r} should be an object")
    variables = {
        str(key): to_python(value) for key, value in variables.items() if value is not None
    }
    return Chat(messages, read_tools(record), variables, preferred)


def _kto_label(record: Record, names: tuple[str, ...]) -> bool | None:
    """A 0 or 1 is more often a class, so it counts only in trl's own columns."""
    for name in ("kto_tag", "label"):
        labels = {"true": True, "false": False}
        if name == "kto_tag" or names == ("prompt", "completion"):
            labels |= {"1": True, "0": False}
        if (label := labels.get(str(record.get(name)).lower())) is not None:
            return label
    return None


def _preferences(
    record: Record, asking: tuple[str, ...], chosen: str, rejected: str
) -> tuple[Content, Content]:
    """The prompt is tested with the chosen answer, and is only context for the other."""
    if not _has_turns(record, (*asking, chosen, rejected)):
        good = _pair(record, asking or (chosen,), chosen, True)
        worse = _text(record, "assistant", rejected)
        if not asking:  # each answer repeats the prompt
            prompt = _shared_opening(good.answer.content, worse.content)
            answer, worse = (
                replace(turn, parts=(turn.content[len(prompt) :],)) for turn in (good.answer, worse)
            )
            good = replace(good, prompt=replace(good.prompt, parts=(prompt,)), answer=answer)
        context = good.context and replace(good.context, is_repeat=True)
        again = replace(good.prompt, is_repeat=True)
        return good, Pair(_repeated(good.earlier), again, context, worse, False)

    better, other = (read_turns(record, name, "assistant") for name in (chosen, rejected))
    said = [[turn.said for turn in turns[:-1]] for turns in (better, other)]
    shared = len(os.path.commonprefix(said))
    opening = [replace(turn, is_prompt=True) for turn in better[:shared]]
    # Answers that hold the user's turns are whole chats, whatever other fields repeat of them.
    if not better or better[0].role not in ("system", "user"):
        opening = _prompt(record, asking) + opening
    return (
        _chat(record, opening + better[shared:], True),
        _chat(record, _repeated(opening) + other[shared:], False),
    )


def _shared_opening(first: str, second: str) -> str:
    """Up to the last whole word that they share, so that neither answer begins inside one."""
    shared = os.path.commonprefix([first, second])
    return shared[: max(shared.rfind(" "), shared.rfind("\n") + 1)]


def _repeated(turns: list[Message]) -> list[Message]:
    return [replace(turn, is_repeat=True) for turn in turns]


def _branches(record: Record, name: str, node: Any, path: list[Message]) -> Iterator[list[Message]]:
    """The path to each last reply. A turn is tested on the first path that holds it."""
    if not isinstance(node, Mapping):
        raise record.error("each of the 'replies' should be an object with a role and text")
    turn = {key: value for key, value in node.items() if key != "replies"}
    # No template reads a tree's other keys, so they stay unread.
    turns = read_turn(record, name, "a reply", turn)
    path = [*path, *(replace(turn, other={}, given=None) for turn in turns)]
    replies = to_python(node.get("replies")) or []
    if not isinstance(replies, list):
        raise record.error("the 'replies' should be a list")
    if not replies:
        yield path
    for reply in replies:
        yield from _branches(record, name, reply, path)
        path = _repeated(path)


def _token_rows(record: Record, name: str) -> list[TokenRow]:
    """The row without its padding; several rows where documents were packed into one."""
    ids = _integers(record, name)
    if ids is None or not len(ids):
        return [TokenRow(np.zeros(0, np.int64), np.zeros(0, bool))]
    if ids.min() < 0:
        raise record.error(f"the field {name!r} holds a negative token id")

    def aligned(other: str) -> Ids | None:
        values = _integers(record, other)
        if values is not None and len(values) != len(ids):
            raise record.error(f"{other!r} has {len(values)} entries and {name!r} has {len(ids)}")
        return values

    loss_mask = np.ones(len(ids), bool)
    if (labels := aligned("labels")) is not None:
        loss_mask = labels != IGNORED_LABEL
    else:
        for mask_name in ("completion_mask", "assistant_masks"):
            if (mask := aligned(mask_name)) is not None:
                loss_mask &= mask != 0
    attention = aligned("attention_mask")
    present = np.ones(len(ids), bool) if attention is None else attention != 0
    if labels is not None:
        differing = (labels != ids) & loss_mask & present
        # Some of LLaMA-Factory's templates label the token after an answer as an end of text.
        closing = np.roll(loss_mask, 1) & ~np.roll(loss_mask, -1)
        if (differing & ~closing).any():
            raise record.error(
                f"'labels' differ from {name!r} where they are not {IGNORED_LABEL}",
                "Give labels unshifted, as a causal language model takes them",
            )
        loss_mask &= ~differing

    starts = [0]
    if (lengths := _integers(record, "seq_lengths")) is not None:
        if lengths.sum() != len(ids) or (lengths <= 0).any():
            raise record.error(f"'seq_lengths' do not add up to the length of {name!r}")
        starts += np.cumsum(lengths)[:-1].tolist()
    elif (positions := aligned("position_ids")) is not None:
        starts += (np.flatnonzero(np.diff(positions) <= 0) + 1).tolist()
    parts = [slice(*bounds) for bounds in itertools.pairwise([*starts, len(ids)])]
    parts = [part for part in parts if present[part].any()] or parts[:1]
    # Packers fill a row up with one unsupervised id, under positions that restart.
    while len(parts) > 1 and not loss_mask[parts[-1]].any() and not np.ptp(ids[parts[-1]]):
        parts.pop()
    return [TokenRow(ids[part][present[part]], loss_mask[part][present[part]]) for part in parts]


def _integers(record: Record, name: str) -> Ids | None:
    value = record.get(name)
    if value is None:
        return None
    try:
        array = np.asarray(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, RecursionError):
        array = np.asarray(None)
    if array.ndim == 2 and len(array) == 1:  # a tokenizer's batch of one
        array = array[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise record.error(f"the field {name!r} should be a list of whole numbers")
    return array.astype(np.int64)
