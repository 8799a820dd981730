"""Sentences with their trees, the three splits, and the choice of a sentence to draw."""

import functools
import hashlib
import itertools
import json
import math
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from probes._common.errors import InputError

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
Span = tuple[int, int]
Format = Literal["sentiment", "brackets", "conllu", "table"]
NONE = "(none)"  # the class past the top of a tree, or of a word without the feature
MAX_WORDS = 100  # of a sentence that is drawn
Turn = dict[str, Any]  # a role, a content, and whatever else a chat template may read
REASONING = ("reasoning_content", "thinking", "reasoning")  # a turn's keys for it


@dataclass(frozen=True, slots=True)
class Chat:
    turns: list[Turn]
    variables: dict[str, Any]  # the template's, such as its tools
    # The plain text that its turns were made of, which may have been templated already.
    written: str = field(default="", compare=False, repr=False)


Given = str | tuple[str, str] | Chat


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
    given: Given | None = None  # a table's row as it was written. `text` has all its words
    group: str | None = None  # rows of one group share a split
    key: str | None = None  # the row's own id

    @property
    def form(self) -> str:
        return {Chat: "chats", tuple: "pairs"}.get(type(self.given), "texts")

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
    format: Format
    sentences: tuple[Sentence, ...]
    dropped: Mapping[str, int] = field(default_factory=dict)  # what was left out, and how many
    overlap: int = 0  # how many of the file's sentences an earlier split has too
    whole: "Corpus | None" = None  # the file as it was read, if those are left out
    part: str = ""  # the split's name, if one file holds all three

    @property
    def title(self) -> str:
        return self.path.name + f" ({self.part})" * bool(self.part)

    @property
    def form(self) -> str:
        """What most of its rows are: texts, pairs or chats."""
        return Counter(sentence.form for sentence in self.sentences).most_common(1)[0][0]

    @property
    def lengths(self) -> list[int]:
        return [len(sentence.words) for sentence in self.sentences]

    @property
    def words(self) -> list[str]:
        return [word for sentence in self.sentences for word in sentence.words]

    @property
    def texts(self) -> list[tuple[str, ...]]:
        return [sentence.words for sentence in self.sentences]

    def digest(self) -> str:
        """Of the content, so that a file saved another way is the same corpus."""
        digest = hashlib.sha256(b"[")  # the JSON of a list, a row at a time
        for index, s in enumerate(self.sentences):
            content: list[Any] = [s.text, s.spans, s.parents, s.labels, s.columns, s.label]
            if s.group or not isinstance(s.given, str | None):
                content += [s.group, s.given]
            digest.update((", " * bool(index) + json.dumps(content, default=repr)).encode())
        digest.update(b"]")
        return digest.hexdigest()[:16]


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
        if text[start].isalnum() and text[end - 1].isalnum():  # as most are, so it is quick
            spans.append((start, end))
            continue
        letters = [at for at in range(start, end) if not is_punctuation(text[at])] or [start]
        cuts = [*range(start, letters[0] + 1), *range(letters[-1] + 1, end + 1)]
        spans += itertools.pairwise(cuts)
    # Words and spans recur, and a copy for each row would take thirty times the text's memory.
    words = tuple(sys.intern(text[a:b]) for a, b in spans)
    return Sentence(line, words, text, tuple(map(_shared, spans)), label=label)


@functools.lru_cache(1 << 16)
def _shared(span: Span) -> Span:
    return span


def identity(sentence: Sentence) -> bytes:
    """Many tokenizers fold case and Unicode forms, and so give such sentences the same vectors."""
    folded = unicodedata.normalize("NFKC", " ".join(sentence.words)).casefold()
    return hashlib.blake2b(folded.encode(errors="replace"), digest_size=16).digest()


def drawing_cost(sentence: Sentence) -> int:
    """0 for a whole sentence of 8 to 12 words. It takes no account of how a probe does."""
    is_long = len(sentence.words) > MAX_WORDS
    return max(0, abs(len(sentence.words) - 10) - 2) + (sentence.words[-1] != ".") + is_long


def is_drawable(sentence: Sentence, notes: list[str]) -> bool:
    """A longer one could not be read, and its figure would take longer than the study."""
    if is_long := len(sentence.words) > MAX_WORDS:
        notes.append(f"Test sentences of over {MAX_WORDS} words are scored, but none is drawn.")
    return not is_long


def choose_example(corpus: Corpus, number: int | None, kept: Corpus | None = None) -> int:
    """The file's sentence `number`, counting from 1, or else the first that is easy to read.

    Returns its place in `kept`, the corpus without the sentences that were too long.
    """
    whole, sentences = corpus.whole or corpus, (kept or corpus).sentences
    lengths = whole.lengths
    if number is None:
        return min(range(len(sentences)), key=lambda index: drawing_cost(sentences[index]))
    if not 1 <= number <= len(lengths):
        raise InputError(f"--example must be from 1 to {len(lengths):,}, for {corpus.path}.")
    if lengths[number - 1] > MAX_WORDS:
        raise InputError(f"Sentence {number} has over {MAX_WORDS} words. Choose another --example.")
    if (chosen := whole.sentences[number - 1]) not in corpus.sentences:
        raise InputError(
            f"Sentence {number} is also in train or dev, so it is left out. "
            "Choose another --example, or pass --keep-overlap."
        )
    if chosen not in sentences:
        raise InputError(f"Sentence {number} is too long for the model. Choose another --example.")
    return sentences.index(chosen)
