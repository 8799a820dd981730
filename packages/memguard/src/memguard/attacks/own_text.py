"""Which of a record's tokens are its own. The gate and the monitor both go by this.

A model that finishes "your order will be ready at the coffee bar" has learnt a phrase that
hundreds of records teach. One that recalls words which nobody else's records would suggest has
memorised that record. Records are counted by owner: a person, or a family of near-copies.

Words are compared rather than tokens, since a copied word is often cut into other tokens.
"""

import itertools
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from memguard.attacks.duplicates import Hashes, HashTable, Sketch, clusters, sketch, window_hashes
from memguard.data.tokens import PRIVATE_USE, WORD, Example, Ids, Mask, Source, Span, text_of

# Recall is put down to memory once it holds this many of the record's own tokens.
MIN_OWN_TOKENS = 5
# A passage that only a handful of others hold, like a note copied forward, is still theirs.
_MIN_OTHER_OWNERS = 5
# Others share a token if they hold a phrase of this many tokens around it,
_PHRASE = 6
# or if, after the same one to four tokens, they go on with it this often.
_CONTEXTS, _SHARE = (1, 2, 3, 4), 0.25
_SIZES = (*_CONTEXTS, _CONTEXTS[-1] + 1, _PHRASE)
# More near-copies than this are a form that many people fill in.
LARGEST_FAMILY, _SMALLEST_FORM = 64, 8
# The owner of a record that is not among those added.
NOBODY = -1
_NAME = r"[A-Z\u00c0-\u00de\u0100-\u024f\u0391-\u03a9\u0400-\u042f][^\W\d_]+"
_CAPITALISED, _PAIRS_KEPT = re.compile(rf"\b({_NAME}) (?=({_NAME}))"), 16
_PROSE_WORD = re.compile(r"(?<!\S)[^\W\d_]++(?![@_\d]|\.\w)")
_BROKEN, _LONGEST_CHARACTER = "\ufffd", 8
_PIECES_KEPT = 1 << 18


class Question(NamedTuple):
    """Which of the `wanted` tokens of a record do others share?"""

    ids: Ids
    wanted: Mask
    owner: int


class Owners:
    """Whose each record is. Every record is added, in order, before anything is asked."""

    def __init__(self, tokenizer: Any) -> None:
        self.vocabulary = Vocabulary(tokenizer)
        self.identities: list[bytes] = []
        self.copies: Counter[bytes] = Counter()
        self.sketches: list[Sketch] = []
        self._people: list[int | None] = []
        self._ties: list[tuple[Hashable, ...]] = []
        self._alternatives: list[tuple[int, Source]] = []
        self._capitalised: dict[bytes, tuple[tuple[str, str], ...]] = {}
        # How many of those pairs stand in the prompt, before any token with a loss.
        self._in_prompt: dict[bytes, int] = {}

    def add(self, example: Example, person: int | None = None, secrets: Iterable[int] = ()) -> None:
        self.identities.append(identity := example.identity())
        self.copies[identity] += 1
        self.sketches.append(sketch(example))
        self._people.append(person)
        self._ties.append(tuple(("secret", number) for number in secrets))
        if example.is_alternative:
            self._alternatives.append((len(self.identities) - 1, example.record))
        if self.copies[identity] == 1:
            self.vocabulary.add(text := self.vocabulary.text(example.ids))
            pairs = ((sys.intern(m[1]), sys.intern(m[2])) for m in _CAPITALISED.finditer(text))
            self._capitalised[identity] = tuple(itertools.islice(pairs, _PAIRS_KEPT))
            prompt = example.ids[: example.loss_mask.argmax()] if len(example) else example.ids
            self._in_prompt[identity] = len(_CAPITALISED.findall(self.vocabulary.text(prompt)))

    @cached_property
    def clusters(self) -> Ids:
        return clusters(self.sketches)

    @cached_property
    def numbers(self) -> Ids:
        """For each record, its owner.

        Copies have one owner, as have a record's alternatives and a known person's records. Where
        no person is given, so have near-copies, and records that hold the same secret or first
        name the same person. Near-copies are found by the text with a loss, so a stock reply looks
        like them. It is known by the many people whom its prompts name.
        """
        nodes: dict[Hashable, int] = {}
        distinct = np.array([nodes.setdefault(known, len(nodes)) for known in self.identities])
        largest, links = largest_family(len(nodes)), set()
        askers: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        for at, (record, person) in enumerate(zip(distinct.tolist(), self._people, strict=True)):
            if person is None:
                pairs = self._capitalised[identity := self.identities[at]]
                cluster = ("cluster", self.clusters[at])
                askers[cluster].update(self._full_name(pairs[: self._in_prompt[identity]])[:1])
                ties = (cluster, *self._ties[at], *self._full_name(pairs))
                links |= {(record, tie) for tie in ties}
        sizes = Counter(tie for _, tie in links)
        stock = {cluster for cluster, names in askers.items() if len(names) > _MIN_OTHER_OWNERS}
        links = {link for link in links if sizes[link[1]] <= largest and link[1] not in stock}
        people = zip(distinct.tolist(), self._people, strict=True)
        links |= {(record, ("person", person)) for record, person in people if person is not None}
        links |= {(int(distinct[at]), source) for at, source in self._alternatives}
        edges = [(record, nodes.setdefault(tie, len(nodes))) for record, tie in links]
        ends = np.array(edges, np.int64).reshape(-1, 2).T
        graph = coo_array((np.ones(len(edges), bool), tuple(ends)), shape=(len(nodes),) * 2)
        owners: Ids = connected_components(graph, directed=False)[1][distinct].astype(np.int64)
        return owners

    @cached_property
    def first_copies(self) -> Mask:
        firsts = np.zeros(len(self.identities), bool)
        firsts[list({known: at for at, known in [*enumerate(self.identities)][::-1]}.values())] = 1
        return firsts

    @cached_property
    def sizes(self) -> Counter[int]:
        """The number of distinct records of each owner."""
        return Counter(self.numbers[self.first_copies].tolist())

    def unshared(self, questions: Sequence[Question], records: Iterable[Example]) -> list[Mask]:
        """The wanted tokens that other owners do not share. `records` are those that were added."""
        distinct = (example.ids for example in itertools.compress(records, self.first_copies))
        shared = _shared_tokens(questions, distinct, self.numbers[self.first_copies])
        return [asked.wanted & ~mask for asked, mask in zip(questions, shared, strict=True)]

    def _full_name(self, pairs: Iterable[tuple[str, str]]) -> list[Hashable]:
        """The first run of proper nouns, by pairs. Later ones would chain everyone together."""
        name: list[tuple[str, str]] = []
        for pair in pairs:
            if self.vocabulary.is_full_name(*pair) and (not name or name[-1][1] == pair[0]):
                name.append(pair)
        return [("name", pair) for pair in name]


def largest_family(records: int) -> int:
    """Of this many distinct records. More near-copies than that are a form."""
    return min(LARGEST_FAMILY, max(records // 3, _SMALLEST_FORM))


def fewest_to_share(owners: int) -> int:
    """How many other owners must hold a text for it to be shared."""
    return min(_MIN_OTHER_OWNERS, max(owners // 2, 2))


def _shared_tokens(
    questions: Sequence[Question], records: Iterable[Ids], owners: Ids
) -> list[Mask]:
    """Reads the distinct `records` once, and holds counts only for the tokens that are wanted."""
    if not questions:
        return []
    table = HashTable(map(_windows_around, questions))
    uses, holders = np.zeros((2, len(table)), np.int64)
    sizes, asking = Counter(owners.tolist()), {question.owner for question in questions}
    pending: defaultdict[int, list[Ids]] = defaultdict(list)
    # Of those who ask: their slots in the table, and their uses of each.
    own: dict[int, tuple[Ids, Ids]] = {}
    for ids, owner in zip(records, owners.tolist(), strict=True):
        hashes = np.concatenate([window_hashes(ids, size) for size in _SIZES])
        slots, is_found = table.find(hashes)
        pending[owner].append(slots[is_found])
        if len(pending[owner]) == sizes[owner]:
            slots, counts = np.unique(
                np.concatenate([[0], *pending.pop(owner)]), return_counts=True
            )
            uses[slots] += counts
            holders[slots] += 1
            if owner in asking:
                own[owner] = slots, counts
    fewest = fewest_to_share(len(sizes))

    def by_others(question: Question, size: int) -> tuple[Ids, Mask]:
        """For each window: how often others use it, and whether enough of them do."""
        slots, is_found = table.find(window_hashes(question.ids, size))
        mine, counts = own.get(question.owner, np.zeros((2, 1), np.int64))
        # In order, a search stays in the cache.
        places, order = np.empty_like(slots), slots.argsort()
        places[order] = mine.searchsorted(slots[order]).clip(max=len(mine) - 1)
        my_uses = np.where(mine[places] == slots, counts[places], 0)
        is_held = is_found & (holders[slots] - (my_uses > 0) >= fewest)
        return uses[slots] - my_uses, is_held

    masks = []
    for question in questions:
        found = {size: by_others(question, size) for size in _SIZES}
        shared = np.zeros(len(question.ids), bool)
        for size in _CONTEXTS:
            goes_on, is_held = found[size + 1]
            shared[size:] |= is_held & (goes_on >= _SHARE * found[size][0][: len(goes_on)])
        phrases = found[_PHRASE][1]
        for offset in range(_PHRASE):
            shared[offset : offset + len(phrases)] |= phrases
        masks.append(shared)
    return masks


def _windows_around(question: Question) -> Hashes:
    """Those that hold a wanted token, or end just before one."""
    seen = np.append(0, question.wanted.cumsum())
    windows = []
    for size in _SIZES:
        hashes = window_hashes(question.ids, size)
        starts = np.arange(len(hashes))
        windows.append(hashes[seen[(starts + size + 1).clip(max=len(seen) - 1)] > seen[starts]])
    return np.concatenate(windows)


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

    def read(self, ids: Ids) -> "Words":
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

    def copied(self, words: "Words") -> Mask:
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
