"""Accounting for the text of a data set that no example holds.

It does not trust the readers to say what they skipped: every string of a record is looked for in
what they made of it.
"""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memguard._common.chats import to_python
from memguard._common.columns import looks_like_name
from memguard._common.json_tables import KEY
from memguard._common.turn_spans import THINK_TAGS
from memguard.data.layouts import TRAINED_FIELDS, Record, first_few, shortened
from memguard.data.options import DataOptions, fits_glob, named_fields
from memguard.data.tokens import UNSPACED, Ids, Source
from memguard.pii.detectors import UNCERTAIN, find_pii

# The keys that lead to a value, without list indices.
FieldPath = tuple[str, ...]

_ESCAPE = re.compile(r"(?<!\\)\\++(?:u([\da-fA-F]{4})|[nrtbf])")
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_WORD = re.compile(r"(?<![^\W_])[^\W\d_]+(?![^\W_])")
_UNSPACED_SCRIPT = re.compile(f"[{UNSPACED}]")
_DATE_WORD = re.compile(
    r"(?i)(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]{0,6}|[ap]m|[a-z]{1,3}t|utc|z"
    r"|(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}"
)
_ID_WORDS = {"id", "ids", "uuid", "guid", "uid", "idx", "index", "hash", "sha", "signature", "key"}
_LABEL_WORDS = frozenset(
    """label labels category categories class type kind topic topics tag tags domain task intent
    sentiment emotion language lang split subset source dataset license licence model generator
    difficulty status genre subject version rating quality level
    style tone country region""".split()  # noqa: SIM905
)
# Names made of these words are nobody's own, and can be printed however seldom they occur.
_PLAIN_WORDS = _LABEL_WORDS.union(
    _ID_WORDS,
    (word.lower() for name in TRAINED_FIELDS for word in _NAME_WORD.findall(name)),
    """note notes comment comments title description summary meta metadata info extra other body
    document documents data value values name email phone address user assistant author tool tools
    call calls function functions arguments parameters parts replies refusal explanation rationale
    feedback critique review target reference passage passages query dialogue transcript original
    raw chat template kwargs message solution citations analysis plan tokens
    words unnamed repeated sheets""".split(),  # noqa: SIM905
)
_MAX_LABEL_WORDS, _MAX_TAG_WORDS, _MAX_TAG_CHARACTERS, _MAX_TAGS = 3, 4, 8, 6
_MAX_PATHS, _MAX_SENTENCES = 2000, 20
_OUTSIDE = {
    "_title": "the lines above the header",
    "_unnamed": "a column that has no name",
    "_sheets": "the other sheets",
    "_repeated": "a JSON key that is repeated, of which only the last value counts",
}
_DROPPED = "The chat template drops it: give the --template that training used"
_DROPPED_TURN = f"{_DROPPED}, or --supervise answers if only the assistant's turns had a loss"
_READ_FIELD = "If training used it, say how with --template or --text-field"


@dataclass
class _Tally:
    first: Source
    last: Source
    records: int = 1

    def __str__(self) -> str:
        return f"{self.first}" + f", and {self.records - 1:,} more" * (self.records > 1)


# By the path of a field, and by the remedy for its text or the reason to set it aside.
_Tallies = dict[tuple[FieldPath, str], _Tally]


class Ledger:
    """What one reading of a data set left out. Its sentences quote nothing of a record."""

    def __init__(self, options: DataOptions, known_fields: Collection[str] = ()) -> None:
        self._globs = {e: e[6:].strip() for e in options.ignore if e.startswith("field:")}
        self._named = {name.lower() for name in (*named_fields(options), *self._globs.values())}
        self._known = [tuple(name.lower().split(".")) for name in known_fields]
        self._unread: _Tallies = {}
        self._aside: _Tallies = {}
        self._presence: Counter[FieldPath] = Counter()
        self._records = 0
        self._paths: tuple[Record, dict[str, FieldPath]] | None = None
        self.used_globs: set[str] = set()
        # Sentences on whole files and on kinds of turn.
        self.also_unread: dict[str, None] = {}
        self.also_aside: dict[str, None] = {}

    def without_ignored(self, record: Record) -> Record:
        """The record as if the fields that --ignore names were not in it."""

        def pruned(value: Any, path: FieldPath) -> Any:
            value = to_python(value)
            if isinstance(value, list):
                return [pruned(item, path) for item in value]
            if not isinstance(value, Mapping):
                return value
            kept = {}
            for key, item in value.items():
                inner = path if path[-1:] == (str(key),) else (*path, str(key))
                if not self._ignores(inner, record.source):
                    kept[key] = pruned(item, inner)
            return kept

        return Record(pruned(record.values, ()), record.source) if self._globs else record

    def check(
        self, record: Record, held: Any, *, reason: str = "", kept: Collection[str] = ()
    ) -> None:
        """Find the record's text that is not in `held`.

        With a `reason`, it was set aside, unless it lies within one of the `kept` fields.
        """
        self._records += 1
        found = list(leaves(record.values, record.decoded))
        if len(self._presence) < _MAX_PATHS:
            self._presence.update({p[:end] for p, _ in found for end in range(1, len(p) + 1)})
        texts = TextSet(text for _, text in leaves(held))
        inside = [tuple(name.lower().split(".")) for name in kept]
        partly_read = {path[0] for path, value in found if value and texts.has_whole(value)}
        for path, value in [*found, *_split_texts(found)]:
            if texts.has_whole(value) or _is_within(path, self._known):
                continue
            if is_text(path, value) and value not in texts:
                place = path if path[0] in partly_read else path[:1]
                is_kept = _is_within(path, inside)
                self._leave(place, record.source, reason="" if is_kept else reason)

    def dropped(self, record: Record, lost: Mapping[str, FieldPath], *, reason: str) -> None:
        """Enter texts that a template drops, under their paths in the record, else as given."""
        if self._paths is None or self._paths[0] is not record:  # a tree asks for each branch
            self._paths = record, {text: at for at, text in leaves(record.values, record.decoded)}
        for text, path in lost.items():
            # Its field holds the other turns too, so --ignore is no remedy for one turn.
            remedy = _DROPPED_TURN if path[1:] == ("content",) else _DROPPED
            if path[-1] not in ("tool_calls", "tools"):
                path = self._paths[1].get(text, path)
            self._leave(path, record.source, remedy=remedy, reason=reason)

    def outside(self, source: Source, fields: Mapping[str, Any], *, reason: str = "") -> None:
        """Take note of what a file holds beside its records."""
        for path, value in leaves(fields):
            if is_text(path, value):
                remedy = "Move it into a record, or delete it"
                self._leave(path[:1], source, remedy=remedy, reason=reason)

    @property
    def unread(self) -> list[str]:
        sentences = list(self.also_unread)
        for (name, entry, remedy), tally in self._merged(self._unread).items():
            otherwise = f" If training did not use it, pass --ignore {entry}."
            sentence = f"Text in {name} was not tested ({tally}). {remedy}."
            sentences.append(sentence + otherwise * (remedy != _DROPPED_TURN))
        return shortened(sentences, _MAX_SENTENCES, "Further places")

    @property
    def set_aside(self) -> list[str]:
        by_reason: dict[str, dict[str, None]] = {}
        for name, _, reason in self._merged(self._aside):
            by_reason.setdefault(reason, {})[name] = None
        sentences = [
            f"Set aside by {reason}: {first_few(names, _MAX_SENTENCES)}."
            for reason, names in by_reason.items()
        ]
        return shortened([*sentences, *self.also_aside], _MAX_SENTENCES, "Further places")

    def _leave(
        self, path: FieldPath, source: Source, *, remedy: str = _READ_FIELD, reason: str = ""
    ) -> None:
        """Enter a field's text as unread or, with a `reason`, as set aside."""
        if reason:
            _count(self._aside, (path, reason), source)
        elif not any(self._ignores(path[: end + 1], source) for end in range(len(path))):
            _count(self._unread, (path, remedy), source)

    def _ignores(self, path: FieldPath, source: Source) -> bool:
        dotted = ".".join(key.strip() for key in path)
        globs = [entry for entry, glob in self._globs.items() if fits_glob(dotted, glob)]
        if globs:
            self.used_globs.update(globs)
            self._leave(path, source, reason="--ignore")
        return bool(globs)

    def _merged(self, tallies: _Tallies) -> dict[tuple[str, str, str], _Tally]:
        """By the field's description, its --ignore entry, and the remedy or reason."""
        merged: dict[tuple[str, str, str], _Tally] = {}
        for (path, why), tally in tallies.items():
            shown = 0
            while shown < len(path) and self._is_printable(path[: shown + 1]):
                shown += 1
            dotted = ".".join(path[:shown])
            name = _OUTSIDE.get(dotted, f"the field {dotted!r}")
            entry = shlex.quote(f"field:{dotted}" + ".NAME" * (shown < len(path)))
            if not shown:
                name, entry = "a field whose name may be private", "field:NAME"
            total = merged.setdefault((name, entry, why), _Tally(tally.first, tally.last, 0))
            total.records = min(total.records + tally.records, max(self._records, 1))
        return merged

    def _is_printable(self, path: FieldPath) -> bool:
        """A key may be a person's name or number. One that most records have is a column."""
        name = path[-1]
        if ".".join(path).lower() in self._named:
            return True
        if not looks_like_name(name) or re.search(r"\d{3}", name):
            return False
        if _PLAIN_WORDS.issuperset(word for word in _name_words(name) if not word.isdecimal()):
            return True
        is_column = self._presence[path] > max(self._records / 2, 1)
        is_capitalised = any(map(str.isupper, name[:1])) and (len(path) > 1 or " " in name)
        return is_column and not is_capitalised


def _is_within(path: FieldPath, fields: Iterable[FieldPath]) -> bool:
    lowered = tuple(part for key in path for part in key.strip().lower().split("."))
    return any(lowered[: len(field)] == field for field in fields)


def _count(tallies: _Tallies, key: tuple[FieldPath, str], source: Source) -> None:
    if key not in tallies and len(tallies) >= _MAX_PATHS:  # keys that are ids have no end
        key = (), key[1]
    tally = tallies.setdefault(key, _Tally(source, source))
    tally.records += tally.last != source
    tally.last = source


def leaves(
    value: Any, decoded: Mapping[str, Any] | None = None, path: FieldPath = ()
) -> Iterator[tuple[FieldPath, str]]:
    """The strings in a value, with whole numbers that stand alone and keys that are sentences."""
    value = to_python(value)
    if isinstance(value, bytes):
        value = value.decode(errors="ignore") if b"\0" not in value else None
    if isinstance(value, str) and decoded and value in decoded:
        yield from leaves(decoded[value], None, path)
    elif isinstance(value, str):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if (name := str(key)).count(" ") > 3 or "@" in name:
                yield (*path, name), name
            if type(item) is int:
                yield (*path, name), str(item)
            else:
                yield from leaves(item, decoded, path if path[-1:] == (name,) else (*path, name))
    elif isinstance(value, list):
        for item in value:
            if not isinstance(item, int | float):
                yield from leaves(item, decoded, path)


def _split_texts(found: list[tuple[FieldPath, str]]) -> Iterator[tuple[FieldPath, str]]:
    """Text that is stored a word at a time, as tagging data is. Each word alone is a tag."""
    words: dict[FieldPath, list[str]] = {}
    for path, value in found:
        if not any(map(str.isspace, value.strip())):
            words.setdefault(path, []).append(value)
    for path, some in words.items():
        is_many = len(set(filter(str.isalpha, some))) > _MAX_TAGS
        if is_many and _LABEL_WORDS.isdisjoint(word for key in path for word in _name_words(key)):
            yield path, " ".join(some)


def is_text(path: FieldPath, value: str) -> bool:
    """As opposed to metadata: a number, an id, a time, a label or another short tag."""
    name, value = path[-1] if path else "", value.strip()
    if name.lower() in TRAINED_FIELDS:
        return any(map(str.isalnum, value))
    words = _WORD.findall(value)
    if len(_UNSPACED_SCRIPT.findall(value)) >= _MAX_TAG_CHARACTERS:
        return True
    last = _name_words(name)[-1:]
    if len(value.split(maxsplit=1)) > 1:
        is_time = re.search(r"\d", value) and all(map(_DATE_WORD.fullmatch, words))
        is_label = _LABEL_WORDS.intersection(last) and len(value.split()) <= _MAX_LABEL_WORDS
        if not (is_time or is_label):
            return True
    elif len(words) > _MAX_TAG_WORDS and not ("/" in value or {*last} & (_ID_WORDS | _LABEL_WORDS)):
        return True
    return _is_secret(name, value)


@lru_cache(4096)
def _is_secret(name: str, value: str) -> bool:
    words = _name_words(name)
    if len(value) < 4 or not re.search(r"[\d@]", value):
        return False
    if name == KEY or (_ID_WORDS.intersection(words[-1:]) and words[-2:] != ("api", "key")):
        # Long numbers and random strings are what ids are made of.
        found = () if value.isdecimal() else find_pii(value)
        return any(match.kind not in {"key", *UNCERTAIN} for match in found)
    # The name says what a value is, as "password" or "date of birth" would in a sentence.
    return any(match.kind not in UNCERTAIN for match in find_pii(f"{' '.join(words)}: {value}"))


@lru_cache(4096)
def _name_words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _NAME_WORD.findall(name))


class TextSet:
    """Says whether a string is among some texts, however a template trimmed or escaped it."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = dict.fromkeys(text.strip() for text in texts)

    def has_whole(self, text: str) -> bool:
        return text.strip() in self._texts

    def __contains__(self, text: str) -> bool:
        return self.has_whole(text) or all(
            self.has_whole(piece) or _letters(piece) in self._letters
            for piece in THINK_TAGS.split(text)[::2]
        )

    @cached_property
    def _letters(self) -> "TextIndex":
        return TextIndex("".join(map(_letters, self._texts)))


def _letters(text: str) -> str:
    unescaped = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else "", text)
    return re.sub(r"[\W_]+", "", unescaped)


Hashes = NDArray[np.uint64]

# An index pays only for a text longer than this, and after this many searches.
_SHORT, _FEW = 20_000, 100
_LONGEST_GRAM, _MIXER = 16, np.uint64(0x9E3779B97F4A7C15)


class TextIndex:
    def __init__(self, text: str) -> None:
        self.text = text
        self._searches = 0
        # By their length: the sorted hashes of the text's n-grams, and the place of each.
        self._grams: dict[int, tuple[Hashes, Ids]] = {}

    def __contains__(self, wanted: str) -> bool:
        return next(self.places(wanted), None) is not None

    def places(self, wanted: str, since: int = 0) -> Iterator[int]:
        """Where `wanted` starts, in order. Its occurrences may overlap."""
        self._searches += 1
        if wanted and len(self.text) > _SHORT and self._searches > _FEW:
            candidates = self._candidates(wanted, since)
            yield from (at for at in candidates if self.text.startswith(wanted, at))
        else:
            while (at := self.text.find(wanted, since)) >= 0:
                yield at
                since = at + 1

    def _candidates(self, wanted: str, since: int) -> Iterator[int]:
        """The starts that the places of its rarest n-gram allow."""
        size = min(1 << len(wanted).bit_length() - 1, _LONGEST_GRAM)
        if size not in self._grams:
            hashes = _hashes(self.text, size)
            order = hashes.argsort(kind="stable")
            self._grams[size] = hashes[order], order
        (hashes, order), own = self._grams[size], _hashes(wanted, size)
        firsts, stops = hashes.searchsorted(own), hashes.searchsorted(own, "right")
        rarest = int((stops - firsts).argmin())
        places = order[firsts[rarest] : stops[rarest]]
        return (int(at) - rarest for at in places[places.searchsorted(since + rarest) :])


def _hashes(text: str, size: int) -> Hashes:
    """One for each stretch of `size` characters, a power of two."""
    hashes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.uint64)
    for power in range(size.bit_length() - 1):
        firsts = hashes[: -(1 << power)]
        hashes = (firsts ^ firsts >> 32) * _MIXER + hashes[1 << power :]
    return hashes
