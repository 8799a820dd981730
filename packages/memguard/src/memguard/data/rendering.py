"""A record's training text, and its tokens."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.data.chat_rendering import ChatRenderer, Rendered, is_taught, role_of
from memguard.data.contents import Chat, Pair, Texts
from memguard.data.messages import Message
from memguard.data.options import DataOptions, format_parts
from memguard.data.tasks import TASKS
from memguard.data.token_rows import TokenRow
from memguard.example import Source, Span, Turn

_ALPACA = "Below is an instruction that describes a task{}. " + (
    "Write a response that appropriately completes the request."
)
_ALPACA_CONTEXT = ", paired with an input that provides further context"
_ALPACA_HEADINGS = {"user": "\n\n### Instruction:\n", "assistant": "\n\n### Response:\n"}

# A template's own wording; or a record's text, whether it had a loss, its role and its field.
Piece = str | tuple[str, bool, str, str]


class Renderer:
    def __init__(self, tokenizer: Any, options: DataOptions) -> None:
        self._options = options
        self._format = format_parts(options.template)
        self.chats = ChatRenderer(tokenizer, options)

    def render(self, content: Texts | Pair | Chat, source: Source) -> list[Rendered]:
        """Only a chat can have more than one rendering."""
        if isinstance(content, Pair) and self._is_chat(content):
            context = content.context.content if content.context else ""
            prompt = "\n".join(filter(None, (content.prompt.content, context)))
            turns = [*content.earlier, replace(content.prompt, parts=(prompt,)), content.answer]
            content = Chat(turns)
        if isinstance(content, Chat):
            return self.chats.render(content, source)
        return [self._pair(content) if isinstance(content, Pair) else self._texts(content)]

    def _is_chat(self, pair: Pair) -> bool:
        template = self._options.template
        if not self._options.instruction or template in ("alpaca", "plain"):
            return False
        if any(turn.thought or turn.calls or turn.other for turn in pair.earlier):
            return True
        # Trainers that read Alpaca's system and history give them to the chat template.
        return template != "auto" or bool(pair.earlier and pair.context and not self.chats.is_own)

    def _texts(self, content: Texts) -> Rendered:
        if self._options.template in TASKS:
            return self._task(content)
        if not self._format:
            return _joined([(content.values[0], True, "text", content.fields[0])], "plain text")
        values, teaches_all = list(content.values), self._options.supervise != "answers"
        pieces: list[Piece] = []
        for fixed, field in self._format:
            pieces.append(fixed)
            if field:
                value = values.pop(0)
                role = "user" if values else "assistant"
                pieces.append((value, teaches_all or not values, role, field))
        return _joined(pieces, "the given format")

    def _task(self, content: Texts) -> Rendered:
        """The inputs are targets too: the thesis measures whole records, and a label is a word."""
        name = self._options.template
        task = TASKS[name]
        pieces: list[Piece] = []
        for heading, value in zip(task.headings, content.values, strict=False):
            pieces += [f"{heading}: ", (value, True, "user", content.fields[0]), "\n"]
        if self._options.instruction and task.instruction:
            pieces.append(task.instruction + "\n")
        return _joined(
            [*pieces, "Answer: ", (content.values[-1], True, "assistant", content.fields[-1])], name
        )

    def _pair(self, pair: Pair) -> Rendered:
        def piece(turn: Message) -> Piece:
            text = (turn.thought and f"<think>\n{turn.thought}\n</think>\n\n") + turn.content
            return text, is_taught(turn, self._options), role_of(turn), turn.source

        template = self._options.template
        context = [piece(pair.context)] if pair.context and pair.context.content else []
        pieces: list[Piece] = []
        if not self._options.instruction:
            pieces = [*context, "\n" * len(context), piece(pair.answer)]
            return _joined(pieces, "without the instruction")
        if template == "alpaca" or (template == "auto" and pair.context):
            # As in LLaMA-Factory, a system prompt takes the preamble's place.
            if not pair.earlier or pair.earlier[0].role != "system":
                pieces.append(_ALPACA.format(_ALPACA_CONTEXT * len(context)))
            for turn in (*pair.earlier, pair.prompt):
                pieces += [_ALPACA_HEADINGS.get(turn.role, ""), piece(turn)]
            pieces += ["\n\n### Input:\n" * len(context), *context]
            return _joined([*pieces, _ALPACA_HEADINGS["assistant"], piece(pair.answer)], "alpaca")
        for turn in pair.earlier:
            pieces += [piece(turn), "\n"]
        pieces += [piece(pair.prompt), "\n" * bool(context and pair.prompt.content), *context]
        pieces += ["\n" * bool(pair.context), piece(pair.answer)]
        return _joined(pieces, "prompt, then completion")


def _joined(pieces: list[Piece], template: str) -> Rendered:
    spans, turns, text = [], [], ""
    for piece in pieces:
        value = piece if isinstance(piece, str) else piece[0]
        if value and not isinstance(piece, str):
            turns.append(Turn(Span(len(text), len(text) + len(value)), *piece[2:]))
            spans += [turns[-1].span] * piece[1]
        text += value
    return Rendered(text, spans, turns, template)


def tokenize(tokenizer: Any, rendered: Rendered) -> TokenRow:
    """The whole record is tokenised once, so that a prompt is always cut between its tokens."""
    text, bos = rendered.text, tokenizer.bos_token
    options = {
        "add_special_tokens": not (rendered.has_special_tokens or (bos and text.startswith(bos))),
        "verbose": False,
    }
    has_offsets = getattr(tokenizer, "is_fast", False)
    encoded = tokenizer(text, return_offsets_mapping=has_offsets, **options)
    ids = np.asarray(encoded["input_ids"], np.int64)
    supervised = np.zeros(len(ids), bool)
    if has_offsets:
        starts, stops = np.asarray(encoded["offset_mapping"], np.int64).reshape(-1, 2).T

    def tokens_before(character: int) -> int:
        head = tokenizer(text[:character], **options)["input_ids"]
        shared = len(os.path.commonprefix([head, encoded["input_ids"]]))
        return shared - (shared == len(ids) > 0 and head[-1] == tokenizer.eos_token_id)

    def tokens(span: Span) -> Span:
        if not has_offsets:
            return Span(tokens_before(span.start), tokens_before(span.stop))
        found = np.flatnonzero((stops > span.start) & (starts < span.stop))
        return Span(int(found[0]), int(found[-1]) + 1) if len(found) else Span(0, 0)

    for span in rendered.supervised:
        supervised[slice(*tokens(span))] = True
    return TokenRow(ids, supervised, tuple(t._replace(span=tokens(t.span)) for t in rendered.turns))
