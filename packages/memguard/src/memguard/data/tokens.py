"""A record as the model sees it: token ids, and the loss mask over them."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memguard._common.turn_spans import Span as Span

Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]

# The label of a token that has no loss.
IGNORED_LABEL = -100

# Thai, Lao, Myanmar, Khmer, kana and Han put no spaces between words. For a class in a regex.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# From here on, a character stands for a token that has no text, because there is no tokenizer.
PRIVATE_USE = 0xF0000
# Each of these is a word by itself.
_SIGNS = f"{UNSPACED}{chr(PRIVATE_USE)}-\U0010ffff"
# Accents typed apart from their letters, and the vowel signs of Indic scripts. `\w` has neither.
_MARKS = "".join(c for c in map(chr, range(0x300, 0x3100)) if unicodedata.category(c)[0] == "M")


def _words_of(letter: str) -> re.Pattern[str]:
    return re.compile(rf"[{_SIGNS}][{_MARKS}]*|{letter}(?:{letter}|[{_MARKS}])*|\d+")


# "MRN4471902" is two words, since a number may name somebody.
WORD = _words_of(rf"[^\W\d_{_SIGNS}]")
# "HbA1c" is one, where words are counted.
WHOLE_WORD = _words_of(rf"[^\W_{_SIGNS}]")


class Turn(NamedTuple):
    """The tokens that one turn or field of a record became.

    `role` is system, tools, user, assistant, reasoning, tool, or text where there are no roles.
    """

    span: Span
    role: str
    field: str


@dataclass(frozen=True, slots=True)
class Source:
    """Names a record without quoting it."""

    file: str | None
    position: int
    line: int | None = None
    part: int | None = None

    def __str__(self) -> str:
        place = f"index {self.position}" if self.line is None else f"line {self.line}"
        if self.part is not None:
            place += f", part {self.part}"
        return place if self.file is None else f"{self.file}, {place}"


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """A record's token ids, and in `loss_mask` which of them were trained on."""

    source: Source
    ids: Ids = field(repr=False)
    loss_mask: Mask = field(repr=False)
    # Supervised tokens that `max_length` removed, and turns that the template left out.
    cut_tokens: int = 0
    unrendered_turns: int = 0
    # In order, supervised or not. Empty for records that are token ids.
    turns: tuple[Turn, ...] = field(default=(), repr=False)
    # Of preference data: whether the answer is a chosen one or a rejected one.
    preferred: bool | None = None
    # One of a record's answers, branches or renderings. A packed document is a record in itself.
    is_alternative: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def record(self) -> Source:
        """The same for a record's alternatives."""
        return replace(self.source, part=None) if self.is_alternative else self.source

    def in_roles(self, *roles: str) -> Mask:
        return mask_of((turn.span for turn in self.turns if turn.role in roles), len(self))

    def identity(self) -> bytes:
        """Equal for copies of a record. An unkeyed hash: it must never leave memory."""
        return hashlib.blake2b(self.ids.tobytes(), digest_size=8).digest()

    def content(self) -> bytes:
        return len(self).to_bytes(8, "little") + self.ids.tobytes() + self.loss_mask.tobytes()


def ids_hash(ids: Ids) -> bytes:
    """Unkeyed: it must never leave memory."""
    return hashlib.blake2b(ids.tobytes(), digest_size=16).digest()


def mask_of(spans: Iterable[Span], length: int) -> Mask:
    mask = np.zeros(length, bool)
    for start, stop in spans:
        mask[start:stop] = True
    return mask


def text_of(tokenizer: Any, ids: list[int]) -> str:
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


class PieceDecoder:
    """Decodes each id once. The rows of a trainer are ids, whose text is long gone."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space of whichever token comes first.
        self._lead = tokenizer("a", add_special_tokens=False)["input_ids"]
        self._lead_length = len(text_of(tokenizer, self._lead))
        self._known: dict[int, str] = {}

    def decode(self, ids: Ids) -> tuple[str, Ids, Ids]:
        """The text, and the characters at which each token starts and stops."""
        tokens = ids.tolist()
        for token in set(tokens).difference(self._known):
            self._known[token] = self._decode([token])
        pieces = list(map(self._known.__getitem__, tokens))
        joined = []
        for at in [at for at, piece in enumerate(pieces) if "\ufffd" in piece]:
            # Tokens that share a character's bytes are decoded, and judged, together.
            for stop in range(at + 2, min(at + 16, len(tokens)) + 1) if pieces[at] else ():
                if "\ufffd" not in (piece := self._decode(tokens[at:stop])):
                    pieces[at:stop] = [piece] + [""] * (stop - at - 1)
                    joined.append((at, stop))
                    break
        sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
        stops = sizes.cumsum()
        starts = stops - sizes
        for at, stop in joined:
            starts[at:stop] = starts[at]
        return "".join(pieces), starts, stops

    def _decode(self, tokens: list[int]) -> str:
        return text_of(self._tokenizer, self._lead + tokens)[self._lead_length :]


def runs(mask: Mask) -> list[Span]:
    """The maximal stretches of True."""
    closed = np.zeros(len(mask) + 2, bool)
    closed[1:-1] = mask
    edges = (closed[1:] != closed[:-1]).nonzero()[0].tolist()
    return [Span(*pair) for pair in zip(edges[::2], edges[1::2], strict=True)]


@dataclass(frozen=True, repr=False)
class TokenRow:
    """An example before it is cut to `max_length` and given its place in the data."""

    ids: Ids
    loss_mask: Mask
    turns: tuple[Turn, ...] = ()


def without_padding_loss(row: TokenRow, tokenizer: Any) -> TokenRow:
    """Padding that was left supervised would pass for a memorised run, so it is no target."""
    padding = [getattr(tokenizer, name, None) for name in ("pad_token_id", "eos_token_id")]
    supervised = row.loss_mask.copy()
    for run in runs(np.isin(row.ids, [token for token in padding if token is not None])):
        supervised[run.start + 1 : run.stop] = False
    return TokenRow(row.ids, supervised)
