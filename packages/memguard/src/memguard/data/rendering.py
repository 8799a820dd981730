"""A record's training text, and its tokens."""

import itertools
import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.data.chat_templates import ChatRenderer, Rendered
from memguard.data.contents import Chat, Pair, Texts
from memguard.data.messages import Message
from memguard.data.options import DataOptions, format_fields, format_wording
from memguard.data.tasks import TASKS
from memguard.data.tokens import Source, Span, TokenRow, Turn, mask_of

_ALPACA = "Below is an instruction that describes a task{}. " + (
    "Write a response that appropriately completes the request."
)
_ALPACA_CONTEXT = ", paired with an input that provides further context"
_ALPACA_HEADINGS = {"user": "\n\n### Instruction:\n", "assistant": "\n\n### Response:\n"}

# In characters: so far on either side, a cut in the text leaves its tokens as they were.
_NEARBY = 128

# A template's own wording, or a record's text.
_Piece = str | Message


class Renderer:
    def __init__(self, tokenizer: Any, options: DataOptions) -> None:
        self._options = options
        self.chats = ChatRenderer(tokenizer, options)
        # For `Texts`: the template's name, and its fixed text before each value.
        self._name, self._wording = "plain text", []
        if task := TASKS.get(options.template):
            self._name = options.template
            self._wording = task.wording(instruction=options.instruction)
        elif format_fields(options.template):
            self._name, self._wording = "the given format", format_wording(options.template)

    def render(self, content: Texts | Pair | Chat, source: Source) -> list[Rendered]:
        """Only a chat can have more than one rendering."""
        if isinstance(content, Texts):
            pairs = itertools.zip_longest(self._wording, content.messages, fillvalue="")
            # A task's inputs have a loss too: the thesis measures whole records.
            is_whole = content.last_role == "text" or self._name in TASKS
            return [self._joined([*itertools.chain(*pairs)], self._name, is_whole=is_whole)]
        if isinstance(content, Pair):
            if not self._is_chat(content):
                return [self._joined(*self._pair(content))]
            asking = (turn.content for turn in (content.prompt, content.context) if turn)
            prompt = replace(content.prompt, parts=("\n".join(filter(None, asking)),))
            content = Chat([*content.earlier, prompt, content.answer])
        return self.chats.render(content, source)

    def _is_chat(self, pair: Pair) -> bool:
        template = self._options.template
        if not self._options.instruction or template in ("alpaca", "plain"):
            return False
        if template != "auto" or any(t.reasoning or t.calls or t.other for t in pair.earlier):
            return True
        # Trainers that read Alpaca's system and history give them to the chat template.
        return bool(pair.earlier and pair.context and not self.chats.is_built_in)

    def _pair(self, pair: Pair) -> tuple[list[_Piece], str]:
        """Its pieces, and the template's name."""
        template = self._options.template
        context = [pair.context] if pair.context and pair.context.content else []
        if not self._options.instruction:
            return [*context, "\n" * len(context), pair.answer], "without the instruction"
        pieces: list[_Piece] = []
        if template == "alpaca" or (template == "auto" and pair.context):
            # As in LLaMA-Factory, a system prompt takes the preamble's place.
            if not pair.earlier or pair.earlier[0].role != "system":
                pieces.append(_ALPACA.format(_ALPACA_CONTEXT * len(context)))
            for turn in (*pair.earlier, pair.prompt):
                pieces += [_ALPACA_HEADINGS.get(turn.role, ""), turn]
            pieces += ["\n\n### Input:\n" * len(context), *context]
            return [*pieces, _ALPACA_HEADINGS["assistant"], pair.answer], "alpaca"
        for turn in pair.earlier:
            pieces += [turn, "\n"]
        pieces += [pair.prompt, "\n" * bool(context and pair.prompt.content), *context]
        return [*pieces, "\n" * bool(pair.context), pair.answer], "prompt, then completion"

    def _joined(self, pieces: list[_Piece], name: str, *, is_whole: bool = False) -> Rendered:
        """With `is_whole`, all of the record's text has a loss, whatever the options say."""
        text, loss_spans, turns = "", [], []
        for piece in pieces:
            if isinstance(piece, str):
                text += piece
                continue
            start = len(text)
            text += piece.reasoning and f"<think>\n{piece.reasoning}\n</think>\n\n"
            text += piece.content
            if len(text) > start:
                turns.append(Turn(Span(start, len(text)), piece.standard_role, piece.source))
                loss_spans += [turns[-1].span] * (is_whole or piece.has_loss(self._options))
        return Rendered(text, loss_spans, turns, name)


def tokenize(tokenizer: Any, rendered: Rendered) -> TokenRow:
    """The whole record is tokenised once, so that a prompt is always cut between its tokens."""
    text, bos = rendered.text, tokenizer.bos_token
    is_complete = rendered.has_special_tokens or (bos and text.startswith(bos))
    options = {"add_special_tokens": not is_complete, "verbose": False}
    has_offsets = getattr(tokenizer, "is_fast", False)
    encoded = tokenizer(text, return_offsets_mapping=has_offsets, **options)
    ids = np.asarray(encoded["input_ids"], np.int64)
    spans = [*rendered.loss_spans, *(turn.span for turn in rendered.turns)]
    if has_offsets:
        tokens = _by_offsets(spans, encoded["offset_mapping"])
    else:
        before = _tokens_before({*itertools.chain(*spans)}, tokenizer, text, ids.tolist(), options)
        tokens = {span: Span(before[span.start], before[span.stop]) for span in spans}
    loss_mask = mask_of((tokens[span] for span in rendered.loss_spans), len(ids))
    return TokenRow(ids, loss_mask, tuple(t._replace(span=tokens[t.span]) for t in rendered.turns))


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
