"""A record as words: which of them repeat an earlier one, and which are names.

Tokens will not do for this, since a copied word is often cut into other tokens than its source.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from memguard.example import PRIVATE_USE, WORD, Ids, Mask, Span, text_of

_PROSE_WORD = re.compile(r"(?<!\S)[^\W\d_]++(?![@_\d]|\.\w)")
_BROKEN, _LONGEST_CHARACTER = "\ufffd", 8
_PIECES_KEPT = 1 << 18


@dataclass(frozen=True, repr=False)
class Words:
    text: str
    spelt: list[str]
    # (words, 2): where each starts and stops, in characters and in tokens.
    characters: Ids
    tokens: Ids
    # (tokens, 2): the characters of each token.
    offsets: Ids

    @cached_property
    def folded(self) -> list[str]:
        return [word.casefold() for word in self.spelt]

    def gap(self, word: int) -> str:
        """The text between a word and the one before it."""
        start = self.characters[word - 1, 1] if word else 0
        return self.text[start : self.characters[word, 0]]

    def within(self, span: Span) -> range:
        """The words that start in a span of tokens."""
        return range(*self.tokens[:, 0].searchsorted(span).tolist())

    def positions(self, words: list[int]) -> Ids:
        """Those of the tokens of a few words, at a cost that the record's length does not touch."""
        return np.array(sorted({at for span in self.tokens[words].tolist() for at in range(*span)}))

    def token_mask(self, words: Any = slice(None)) -> Mask:
        """The tokens of the words that an index or mask selects."""
        edges = np.zeros(len(self.offsets) + 1, np.int64)
        starts, stops = self.tokens[words].T
        np.add.at(edges, starts, 1)
        np.add.at(edges, stops, -1)
        return edges.cumsum()[:-1] > 0


class Vocabulary:
    """Reads records as words, and knows how many of a data set's records use each word."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.records = 0
        self.holders: Counter[str] = Counter()
        self._lower_case: Counter[str] = Counter()
        self._full_names: dict[tuple[str, str], bool] = {}
        # Decoded alone, a token may lose the space before it.
        self._anchor = [] if tokenizer is None else self.encode("a")[:1]
        self._size = 0 if tokenizer is None else len(tokenizer)
        self._text = lru_cache(_PIECES_KEPT)(self._decode)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def read(self, ids: Ids) -> Words:
        pieces, sizes = self._whole_characters(ids.tolist())
        stops = np.cumsum([0, *map(len, pieces)])
        offsets = np.stack([stops[:-1], stops[1:]], 1).repeat(sizes, 0)
        text = "".join(pieces)
        found = list(WORD.finditer(text))
        characters = np.array([word.span() for word in found], np.int64).reshape(-1, 2)
        first = offsets[:, 1].searchsorted(characters[:, 0], "right")
        tokens = np.stack([first, offsets[:, 0].searchsorted(characters[:, 1])], 1)
        return Words(text, [word[0] for word in found], characters, tokens, offsets)

    def text(self, ids: Ids) -> str:
        return "".join(self._whole_characters(ids.tolist())[0])

    def add(self, text: str) -> None:
        """Count one record. Its copies should not be added."""
        self.records += 1
        self.holders.update({word.casefold() for word in set(WORD.findall(text))})
        # Not in an e-mail address or a link, where names are in lower case too.
        self._lower_case.update(set(_PROSE_WORD.findall(text)))

    def is_everywhere(self, word: str) -> bool:
        """In most records, like "the" and the words of a template."""
        return self.holders[word] > max(self.records / 2, 3)

    def is_proper(self, spelt: str) -> bool:
        """Capitalised here, and seldom or never in lower case elsewhere."""
        word = spelt.casefold()
        is_capitalised = len(spelt) > 1 and spelt[0].isupper()
        is_ordinary = self._lower_case[word] > 0.25 * self.holders[word]
        return is_capitalised and not is_ordinary and not self.is_everywhere(word)

    def is_full_name(self, first: str, last: str) -> bool:
        """Two proper nouns, such as "Amy Stone", but not "Caramel Sauce"."""
        if not (self.is_proper(first) and self.is_proper(last)):
            return False
        if (first, last) not in self._full_names:
            is_noun = self._rank(last.lower()) < self._rank(last)
            is_given_name = self._rank(first) < self._rank(first.lower())
            self._full_names[first, last] = is_given_name or not is_noun
        return self._full_names[first, last]

    def _rank(self, word: str) -> float:
        """A tokenizer gives frequent words a token each, and the more frequent the lower id."""
        anchored = self.encode(f"a {word}")[len(self.encode("a")) :]
        return anchored[0] if len(anchored) == 1 else math.inf

    def copied(self, words: Words) -> Mask:
        """For each word, whether it stands earlier in the record, where a model can copy it."""
        folded, copied = words.folded, np.zeros(len(words.spelt), bool)
        seen: set[str | tuple[str, str]] = set()
        for at, word in enumerate(folded):
            pair = (folded[at - 1] if at else "", word)
            if pair in seen:
                copied[at - 1 : at + 1] = True
            elif word in seen and not self.is_everywhere(word):
                copied[at] = True
            seen.update((word, pair))
        return copied

    def _whole_characters(self, ids: list[int]) -> tuple[list[str], list[int]]:
        """Pieces of text, and how many tokens make each: several where they split a character."""
        pieces, sizes, at = [], [], 0
        while at < len(ids):
            piece, size = self._text(ids[at]), 1
            while piece.endswith(_BROKEN) and size < min(_LONGEST_CHARACTER, len(ids) - at):
                size += 1
                piece = self._text(*ids[at : at + size])
            pieces.append(piece)
            sizes.append(size)
            at += size
        return pieces, sizes

    def _decode(self, *ids: int) -> str:
        if ids[0] >= self._size:
            return chr(PRIVATE_USE + ids[0] % 0x20000)
        anchor = text_of(self.tokenizer, self._anchor)
        return text_of(self.tokenizer, [*self._anchor, *ids]).removeprefix(anchor)
