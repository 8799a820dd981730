"""Which of a record's tokens are its own. The gate and the monitor both go by this.

A model that finishes "your order will be ready at the coffee bar" has learnt a phrase that
hundreds of records teach. One that recalls words which nobody else's records would suggest has
memorised that record. Records are counted by owner: a person, or a family of near-copies.
"""

import itertools
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from memguard.attacks.duplicates import Sketch, clusters, sketch
from memguard.attacks.windows import Hashes, HashTable, window_hashes
from memguard.attacks.words import Vocabulary
from memguard.example import Example, Ids, Mask, Source

# Recall is put down to memory once it holds this many of the record's own tokens.
MIN_OWN_TOKENS = 5
# A passage that only a handful of others hold, like a note copied forward, is still theirs.
_MIN_WITNESSES = 5
# Others share a token if they hold a phrase of this many tokens around it,
_PHRASE = 6
# or if, after the same one to four tokens, they go on with it this often.
_CONTEXTS, _SHARE = (1, 2, 3, 4), 0.25
_SIZES = (*_CONTEXTS, _CONTEXTS[-1] + 1, _PHRASE)
# More near-copies than this are a form that many people fill in.
LARGEST_FAMILY, _SMALLEST_FORM = 64, 8
_NAME = r"[A-Z\u00c0-\u00de\u0100-\u024f\u0391-\u03a9\u0400-\u042f][^\W\d_]+"
_CAPITALISED, _PAIRS_KEPT = re.compile(rf"\b({_NAME}) (?=({_NAME}))"), 16
# The owner of a record that is not among those added.
NOBODY = -1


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

    @cached_property
    def clusters(self) -> Ids:
        return clusters(self.sketches)

    @cached_property
    def numbers(self) -> Ids:
        """For each record, its owner.

        Copies have one owner, as have a record's alternatives and a known person's records. Where
        no person is given, so have near-copies, and records that hold the same secret or first
        name the same person.
        """
        nodes: dict[Hashable, int] = {}
        distinct = np.array([nodes.setdefault(known, len(nodes)) for known in self.identities])
        largest, links = min(LARGEST_FAMILY, max(len(nodes) // 3, _SMALLEST_FORM)), set()
        for at, (record, person) in enumerate(zip(distinct.tolist(), self._people, strict=True)):
            if person is None:
                name = self._full_name(self.identities[at])
                ties = (("cluster", self.clusters[at]), *self._ties[at], *name)
                links |= {(record, tie) for tie in ties}
        sizes = Counter(tie for _, tie in links)
        links = {link for link in links if sizes[link[1]] <= largest}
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

    def _full_name(self, identity: bytes) -> list[Hashable]:
        """The first run of proper nouns, by pairs. Later ones would chain everyone together."""
        name: list[tuple[str, str]] = []
        for pair in self._capitalised[identity]:
            if self.vocabulary.is_full_name(*pair) and (not name or name[-1][1] == pair[0]):
                name.append(pair)
        return [("name", pair) for pair in name]


def fewest_witnesses(owners: int) -> int:
    return min(_MIN_WITNESSES, max(owners // 2, 2))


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
    fewest = fewest_witnesses(len(sizes))

    def by_others(question: Question, size: int) -> tuple[Ids, Mask]:
        """For each window: how often others use it, and whether enough of them do."""
        slots, is_found = table.find(window_hashes(question.ids, size))
        mine, counts = own.get(question.owner, np.zeros((2, 1), np.int64))
        places, order = (
            np.empty_like(slots),
            slots.argsort(),
        )  # in order, a search stays in the cache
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
