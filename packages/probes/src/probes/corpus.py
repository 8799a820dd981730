"""Sentences, their trees, and the three splits."""

import hashlib
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
Span = tuple[int, int]
NONE = "(none)"  # the class past the top of a tree, or of a word without the feature


@dataclass(frozen=True, slots=True)
class Sentence:
    """The first nodes of the tree are the words' own, in order. Phrases follow."""

    line: int
    words: tuple[str, ...]
    text: str
    spans: tuple[Span, ...]  # each word's characters in `text`
    parents: tuple[int, ...] = ()  # by node; the root's is -1
    labels: tuple[str, ...] = ()  # by node
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # CoNLL-U's, by word
    label: str | None = None  # of the whole sentence

    def chain(self, node: int, height: float = math.inf) -> list[int]:
        """The node and its ancestors, up to the root or to `height` of them."""
        nodes = [node]
        while self.parents[nodes[-1]] >= 0 and len(nodes) <= height:
            nodes.append(self.parents[nodes[-1]])
        return nodes

    def features(self) -> list[dict[str, str]]:
        """Each word's FEATS and MISC, in CoNLL-U."""
        cells = zip(self.columns["misc"], self.columns["feats"], strict=True)
        pairs = ([pair.partition("=") for pair in "|".join(both).split("|")] for both in cells)
        return [{key: value for key, _, value in own if value} for own in pairs]


@dataclass(frozen=True)
class Corpus:
    path: Path
    format: Literal["sentiment", "brackets", "conllu", "table"]
    sentences: tuple[Sentence, ...]
    dropped: Mapping[str, int] = field(default_factory=dict)  # what was left out, and how many
    overlap: int = 0  # how many of the file's sentences an earlier split has too
    whole: "Corpus | None" = None  # the file as it was read, if those are left out

    @property
    def lengths(self) -> list[int]:
        return [len(sentence.words) for sentence in self.sentences]

    @property
    def words(self) -> list[str]:
        return [word for sentence in self.sentences for word in sentence.words]

    def digest(self) -> str:
        """Of the content, so that a file saved another way is the same corpus."""
        content = [
            (s.text, s.spans, s.parents, s.labels, s.columns, s.label) for s in self.sentences
        ]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


class Splits(NamedTuple, Generic[T_co]):
    train: T_co
    dev: T_co
    test: T_co

    def map(self, function: Callable[[T_co], U]) -> "Splits[U]":
        return Splits(function(self.train), function(self.dev), function(self.test))


def node_depths(parents: Sequence[int]) -> list[int]:
    """Each node's number of ancestors. No edge is followed twice, however deep the tree."""
    depths = {-1: -1}
    for node in range(len(parents)):
        trail = []
        while node not in depths:
            trail.append(node)
            node = parents[node]
        for below in reversed(trail):
            depths[below] = depths[parents[below]] + 1
    return [depths[node] for node in range(len(parents))]


def joined(words: Iterable[str]) -> tuple[str, tuple[Span, ...]]:
    """The words with a space between each two, and where each then stands."""
    words = list(words)
    starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
    return " ".join(words), tuple((s, s + len(w)) for s, w in zip(starts, words, strict=False))


def is_punctuation(word: str) -> bool:
    return all(unicodedata.category(character)[0] == "P" for character in word)


def split_text(text: str, line: int, label: str | None = None) -> Sentence:
    """Words lie between spaces, and each mark of punctuation at their ends is one more."""
    spans: list[Span] = []
    for found in re.finditer(r"\S+", text):
        start, end = found.span()
        letters = [place for place in range(start, end) if not is_punctuation(text[place])] or [
            start
        ]
        spans += itertools.pairwise(
            [*range(start, letters[0] + 1), *range(letters[-1] + 1, end + 1)]
        )
    return Sentence(line, tuple(text[a:b] for a, b in spans), text, tuple(spans), label=label)
