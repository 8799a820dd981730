"""Which records repeat an earlier one, exactly or nearly. It needs no tokenizer.

An audit's clusters also join records that fill in one form, or that have one canned reply. That is
safe for counting owners, but dropping them would lose data, so the test here is stricter.
"""

import hashlib
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from memguard.attacks.duplicates import SHINGLE, SIMILARITY, Hashes, WindowCounts, window_hashes
from memguard.data.contents import Content
from memguard.data.layouts import Record, texts_in
from memguard.data.public import turns_of
from memguard.data.tokens import WHOLE_WORD, TokenRow
from memguard.pii.detectors import UNCERTAIN, canonical, find_pii

# Signs count, since they are all that tells a + b from a - b.
_TOKEN = re.compile(rf"{WHOLE_WORD.pattern}|\S")
_SIDES = {"system": 0, "tools": 0, "user": 1, "tool": 1}
_ANSWER = 2
# Some trainer reads these beside the turns, so records that differ in one are no copies.
_ALSO_TAUGHT = (
    *("label", "labels", "kto_tag", "documents", "chat_template_kwargs"),
    *("image", "images", "audio", "audios", "video", "videos"),
)
# A record is compared with the first that holds each of this many of its rarest shared phrases.
_PHRASES = 12
# Text that this many records share may be a form.
_FORM_RECORDS = 3


class Fingerprint(NamedTuple):
    """The hashes are unkeyed: keep them in memory."""

    exact: bytes
    # The 4-grams of its system prompt, of its prompts and of its answers.
    sides: tuple[Hashes, ...]
    # Near-copies have the same: whose record it is, its secrets, and what else it teaches.
    owner: int

    @property
    def shingles(self) -> Hashes:
        return np.unique(np.concatenate(self.sides))


@dataclass
class Copies:
    """By the records' indices. The first of each group is no copy."""

    exact: set[int] = field(default_factory=set)
    near: set[int] = field(default_factory=set)
    # Those that resemble an earlier record only as one filled-in form does another.
    forms: set[int] = field(default_factory=set)

    def __contains__(self, index: int) -> bool:
        return index in self.exact or index in self.near


def fingerprint(record: Record, contents: Sequence[Content], group_by: str | None) -> Fingerprint:
    """Of what a trainer reads, whatever its case and spacing. Other fields do not count."""
    sides: list[list[str]] = [[], [], []]
    for content in contents:
        for role, _, values in turns_of(content):
            sides[_SIDES.get(role, _ANSWER)] += filter(None, texts_in(values))
    texts = ["\0".join(side) for side in sides]
    words = [_TOKEN.findall(text.casefold()) for text in texts]
    preferred = [content.preferred for content in contents if not isinstance(content, TokenRow)]
    taught = ascii([preferred, *map(record.get, _ALSO_TAUGHT)])
    exact = hashlib.blake2b(ascii((words, taught)).encode(), digest_size=16).digest()
    secrets = {
        canonical(text[start:stop])
        for text in texts
        for kind, start, stop in find_pii(text)
        if kind not in UNCERTAIN
    }
    owner = hash((str(group_by and record.get(group_by)), frozenset(secrets), taught))
    return Fingerprint(exact, tuple(map(_shingles, words)), owner)


def _shingles(words: list[str]) -> Hashes:
    """A short text has one, so it is like no other."""
    if len(words) < 2 * SHINGLE:
        words = [" ".join(words)] * SHINGLE
    ids = [zlib.crc32(word.encode(errors="surrogatepass")) for word in words]
    return np.unique(window_hashes(np.array(ids, np.int64), SHINGLE))


def find_copies(records: Iterable[tuple[int, Fingerprint]]) -> Copies:
    copies, distinct = Copies(), dict[bytes, tuple[int, Fingerprint]]()
    for index, record in records:
        if distinct.setdefault(record.exact, (index, record))[0] != index:
            copies.exact.add(index)

    def every() -> Iterator[Hashes]:
        return (record.shingles for _, record in distinct.values())

    holders = WindowCounts(every(), every())
    firsts: dict[tuple[int, int], Fingerprint] = {}
    for index, record in distinct.values():
        counts = holders[shingles := record.shingles]
        rarest = shingles[counts > 1][counts[counts > 1].argsort(kind="stable")[:_PHRASES]]
        keys = [(record.owner, phrase) for phrase in rarest.tolist()]
        earlier = {firsts[key].exact: firsts[key] for key in keys if key in firsts}
        alike = [other for other in earlier.values() if _are_alike(record, other)]
        if any(not _fill_one_form(shingles, other.shingles, holders) for other in alike):
            copies.near.add(index)
            continue
        copies.forms.update([index] if alike else ())
        for key in keys:
            firsts.setdefault(key, record)
    return copies


def _are_alike(first: Fingerprint, second: Fingerprint) -> bool:
    for one, other in zip(first.sides, second.sides, strict=True):
        shared = len(np.intersect1d(one, other, assume_unique=True))
        if shared < SIMILARITY * (len(one) + len(other) - shared):
            return False
    return True


def _fill_one_form(first: Hashes, second: Hashes, holders: WindowCounts) -> bool:
    """Whether many records have what the two share, and each has its own words where they differ.

    Edited copies of one text differ elsewhere each time, so where two differ, one of them has the
    wording that most of the others have.
    """
    differing = holders[np.setxor1d(first, second, assume_unique=True)]
    shared = np.sort(holders[np.intersect1d(first, second, assume_unique=True)])
    # The rarest that they share, of which there must be as much as there is that differs.
    family = shared[min(len(differing), len(shared) - 1)]
    return bool(family >= _FORM_RECORDS and 3 * (2 * differing > family).sum() < len(differing))
