"""How a trainer's rows hold their records: one in each, joined, or wrapped from row to row."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from memguard.data.tokens import Ids, Mask, PieceDecoder, Span
from memguard.defences.batches import Batch


class RowLayout:
    """Reads the training set's one-row batches. Without a tokenizer, it knows of no chats."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], tokenizer: Any, config: Any) -> None:
        self._wrapped_width = _wrapped_width(rows)
        self._first: Any = getattr(tokenizer or config, "bos_token_id", None)
        self._last: Any = getattr(tokenizer or config, "eos_token_id", None)
        self._opening, self._turns = _template(tokenizer)
        self._decoder = PieceDecoder(tokenizer) if self._turns else None

    def is_wrapped(self, row: Batch) -> bool:
        """Whether a record may run on into the next row."""
        return 0 < row.width == self._wrapped_width and int(row.depth.max()) + 1 >= row.width

    def records(self, ids: Ids, *, is_wrapped: bool) -> list[Span]:
        """A document's whole records, in tokens. Wrapped chats are divided at each prompt."""
        turns, cuts = [], np.flatnonzero(np.isin(ids, self._last)) + 1
        if self._decoder and self._turns:
            text, starts, _ = self._decoder.decode(ids)
            turns = list(self._turns.finditer(text))
        if turns and is_wrapped:
            cuts = np.searchsorted(starts, [turn.start() for turn in turns if turn["prompt"]])
        elif turns:  # each turn may end as a text does, and in some templates opens so too
            cuts = np.flatnonzero(ids == self._first)
            if len(cuts) > sum(bool(turn["answer"]) for turn in turns):
                cuts = cuts[:0]
        edges = cuts.tolist() if is_wrapped else [0, *cuts.tolist(), len(ids)]
        return [
            span for span in itertools.starmap(Span, itertools.pairwise(edges)) if span.size > 1
        ]

    def answers(self, text: str) -> Mask:
        """For each character. Many trainers put a loss on prompts too, so labels do not tell."""
        turns = list(self._turns.finditer(text)) if self._turns else []
        is_answer = np.full(len(text), not turns)
        for turn, after in itertools.zip_longest(turns, turns[1:]):
            is_answer[turn.start() : after and after.start()] = bool(turn["answer"])
        return is_answer

    def templates_own(self, text: str) -> list[Span]:
        """What the chat template itself writes first, such as a default system prompt."""
        found = (re.finditer(re.escape(line), text) for line in self._opening)
        return [Span(*match.span()) for match in itertools.chain(*found)]


def _wrapped_width(rows: Iterable[Mapping[str, Any]]) -> int | None:
    """Wrapping fills most rows. So may truncation, but then they open as records do: alike."""
    widths, openings = Counter[int](), Counter[bytes]()
    for row in map(Batch.of, rows):
        widths[row.width] += 1
        openings[row.ids[row.depth >= 0][:2].cpu().numpy().tobytes()] += 1
    usual = sum(count for _, count in openings.most_common(2) if count > 1)
    is_full = 2 * widths[max(widths, default=0)] > widths.total()
    return max(widths) if is_full and usual < 0.9 * widths.total() else None


def _template(tokenizer: Any) -> tuple[list[str], re.Pattern[str] | None]:
    """The lines that open a chat; and what stands before an `answer` or a `prompt`, or ends one."""
    chat = [{"role": role, "content": "\ue000"} for role in ("user", "assistant", "user")]
    parts = []
    # With no template, or one that refuses this chat, the labels alone say what is an answer.
    with contextlib.suppress(Exception):
        parts = tokenizer.apply_chat_template(chat, tokenize=False).split("\ue000")[:3]
    if len(parts) < 3 or parts[1] == parts[2] or not all(map(str.strip, parts[1:])):
        return [], None
    answer, prompt = (r"\s*".join(map(re.escape, text.split())) for text in parts[1:])
    # A tool's result, or the next chat's system prompt, may follow an answer too.
    ends = [re.escape(t) for t in tokenizer.get_added_vocab() if parts[2].lstrip().startswith(t)]
    turns = [f"(?P<answer>{answer})", f"(?P<prompt>{prompt})", *ends]
    return [line for line in parts[0].splitlines() if " " in line.strip()], re.compile(
        "|".join(turns)
    )
