"""A record's training text, and its tokens."""

import itertools
import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.data.chat_templates import ChatRenderer, Rendered, is_taught, role_of
from memguard.data.contents import Chat, Pair, Texts
from memguard.data.messages import Message
from memguard.data.options import DataOptions, format_parts
from memguard.data.tasks import TASKS
from memguard.data.tokens import Source, Span, TokenRow, Turn, mask_of

_ALPACA = "Below is an instruction that describes a task{}. " + (
    "Write a response that appropriately completes the request."
)
_ALPACA_CONTEXT = ", paired with an input that provides further context"
_ALPACA_HEADINGS = {"user": "\n\n### Instruction:\n", "assistant": "\n\n### Response:\n"}

# In characters: so far on either side, a cut in the text leaves its tokens as they were.
_NEARBY = 128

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
    spans = [*rendered.supervised, *(turn.span for turn in rendered.turns)]
    if has_offsets:
        tokens = _by_offsets(spans, encoded["offset_mapping"])
    else:
        before = _tokens_before({*itertools.chain(*spans)}, tokenizer, text, ids.tolist(), options)
        tokens = {span: Span(before[span.start], before[span.stop]) for span in spans}
    supervised = mask_of((tokens[span] for span in rendered.supervised), len(ids))
    return TokenRow(ids, supervised, tuple(t._replace(span=tokens[t.span]) for t in rendered.turns))


def _by_offsets(spans: list[Span], offsets: list[tuple[int, int]]) -> dict[Span, Span]:
    """For each span of characters, the tokens that overlap it."""
    starts, stops = np.asarray(offsets, np.int64).reshape(-1, 2).T
    # A special token that the tokenizer adds has the offsets (0, 0), wherever it stands.
    starts = np.minimum.accumulate(np.where(stops > 0, starts, sys.maxsize)[::-1])[::-1]
    firsts = np.maximum.accumulate(stops).searchsorted([span.start for span in spans], "right")
    ends = starts.searchsorted([span.stop for span in spans])
    return {
        span: Span(first, end) if first < end else Span(0, 0)
        for span, first, end in zip(spans, firsts.tolist(), ends.tolist(), strict=True)
    }


def _tokens_before(
    characters: set[int], tokenizer: Any, text: str, ids: list[int], options: dict[str, bool]
) -> dict[int, int]:
    """For a tokenizer with no offsets: how many of `ids` the text up to each character gives."""

    def encode(start: int, stop: int) -> list[int]:
        inner = {"add_special_tokens": False} if start else {}
        return list(tokenizer(text[start:stop], **options | inner)["input_ids"])

    def from_the_start(character: int) -> int:
        head = encode(0, character)
        shared = len(os.path.commonprefix([head, ids]))
        return shared - (shared == len(ids) > 0 and head[-1] == tokenizer.eos_token_id)

    def from_nearby(last: int, character: int) -> int | None:
        """Counts on from the last character, if the text around both is cut as in the whole."""
        around = encode(start := last - _NEARBY, character + _NEARBY)
        first, stop = (
            len(os.path.commonprefix([encode(start, end), around])) for end in (last, character)
        )
        count = counts[last] + stop - first
        return count if around[first : stop + 1] == ids[counts[last] : count + 1] else None

    counts: dict[int, int] = {}
    for last, character in itertools.pairwise([0, *sorted(characters)]):
        nearby = from_nearby(last, character) if last > 4 * _NEARBY else None
        counts[character] = nearby or from_the_start(character)
    return counts
