"""A record as the model sees it: token ids, and which of them are trained on."""

import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from memguard.data.layouts import Fields

Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]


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


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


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
    """Token ids, and which of them the model was taught to produce."""

    source: Source
    ids: Ids = field(repr=False)
    supervised: Mask = field(repr=False)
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
        return len(self).to_bytes(8, "little") + self.ids.tobytes() + self.supervised.tobytes()


def mask_of(spans: Iterable[Span], length: int) -> Mask:
    mask = np.zeros(length, bool)
    for start, stop in spans:
        mask[start:stop] = True
    return mask


def text_of(tokenizer: Any, ids: list[int]) -> str:
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def runs(mask: Mask) -> list[Span]:
    """The maximal stretches of True."""
    closed = np.zeros(len(mask) + 2, bool)
    closed[1:-1] = mask
    edges = (closed[1:] != closed[:-1]).nonzero()[0].tolist()
    return [Span(*pair) for pair in zip(edges[::2], edges[1::2], strict=True)]


IGNORED_LABEL = -100


@dataclass(frozen=True, repr=False)
class TokenRow:
    ids: Ids
    supervised: Mask
    turns: tuple[Turn, ...] = ()


def split_row(record: "Fields", name: str = "input_ids") -> list[TokenRow]:
    """The row without its padding; several rows where documents were packed into one."""
    record[name]  # raises if the field is missing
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

    supervised = np.ones(len(ids), bool)
    if (labels := aligned("labels")) is not None:
        supervised = labels != IGNORED_LABEL
    else:
        for mask_name in ("completion_mask", "assistant_masks"):
            if (mask := aligned(mask_name)) is not None:
                supervised &= mask != 0
    attention = aligned("attention_mask")
    present = np.ones(len(ids), bool) if attention is None else attention != 0
    if labels is not None:
        differing = (labels != ids) & supervised & present
        # Some of LLaMA-Factory's templates label the token after an answer as an end of text.
        closing = np.roll(supervised, 1) & ~np.roll(supervised, -1)
        if (differing & ~closing).any():
            raise record.error(
                f"'labels' differ from {name!r} where they are not {IGNORED_LABEL}",
                "Give labels unshifted, as a causal language model takes them",
            )
        supervised &= ~differing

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
    while len(parts) > 1 and not supervised[parts[-1]].any() and not np.ptp(ids[parts[-1]]):
        parts.pop()
    return [TokenRow(ids[part][present[part]], supervised[part][present[part]]) for part in parts]


def without_filler(row: TokenRow, tokenizer: Any) -> TokenRow:
    """Padding that was left supervised would pass for a memorised run, so it is no target."""
    filler = [getattr(tokenizer, name, None) for name in ("pad_token_id", "eos_token_id")]
    supervised = row.supervised.copy()
    for run in runs(np.isin(row.ids, [token for token in filler if token is not None])):
        supervised[run.start + 1 : run.stop] = False
    return TokenRow(row.ids, supervised)


def _integers(record: "Fields", name: str) -> Ids | None:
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
