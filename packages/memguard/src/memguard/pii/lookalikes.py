"""Made-up secrets of the same kind and form as real ones, and the edits that put them in a record.

What is drawn depends on the random generator and on a secret's form, and never on its value. The
one exception is that `edits` draws again if it has drawn a real secret.
"""

import functools
import itertools
import re
from collections.abc import Callable, Container, Iterator, Sequence
from random import Random
from typing import NamedTuple

from memguard.pii import made_up_numbers as numbers
from memguard.pii import made_up_words as words
from memguard.pii.detectors import Match, as_date, canonical, find_pii
from memguard.pii.made_up_numbers import written
from memguard.pii.made_up_words import Part, Piece
from memguard.pii.mentions import Mention, is_given, last_fours, mentions
from memguard.pii.normalising import Normalised, plain_of
from memguard.pii.spellings import letters_of

_MAKERS: dict[str, Callable[[str, Random, bool], list[Piece]]] = {
    "email": words.email,
    "phone": numbers.phone,
    "card": numbers.card,
    "id": numbers.identifier,
    "key": words.key,
    "birthdate": numbers.birthdate,
    "ip": numbers.ip_address,
    "code": words.code,
    "state": words.state,
    "ordinal": words.ordinal,
    **{role: functools.partial(words.word, role) for role in ("given", "family", "street", "town")},
}
_NAME = re.compile(r"(?:(?:[^\W\d_]|['.-]){1,30},? ){0,3}(?:[^\W\d_]|['.-]){2,30}")
# A reserved range or a list of names may run out. Then any value of the form will do, and at last
# also one that is another secret of the record.
_RESERVED_TRIES, _FRESH_TRIES, _TRIES = 20, 60, 1000


class Edit(NamedTuple):
    """Characters `start` to `stop`, which hold a secret of this `kind`, become `text`."""

    start: int
    stop: int
    text: str
    kind: str


def lookalike(kind: str, text: str, rng: Random, *, reserved: bool = False) -> str:
    """A made-up secret of the same kind and form. By chance it may be `text` itself.

    With `reserved` it is from a range that nobody is given, where there is one. Without, it is as
    plausible as a real one.
    """
    plain, pieces = plain_of(text), []
    for role, start, stop in _parts(kind, plain.text):
        made = _made(role, plain.text[start:stop], rng, reserved)
        pieces += [_placed(piece, plain, start) for piece in made]
    return written(text, _apart(pieces))


def edits(
    texts: Sequence[str],
    found: Sequence[Sequence[Match]],
    rng: Random,
    *,
    reserved: bool = True,
    phones: Container[str] = (),
) -> list[list[Edit]]:
    """For each text of one record, the edits that replace the secrets that were `found` in them.

    The edits are sorted, and do not overlap. One secret has one surrogate wherever the record
    mentions it, and no two have the same. `phones` are the data's, in canonical form: test data
    fills the small reserved ranges itself, and a surrogate would then pass for a leak.
    """
    if not any(found):
        return [[] for _ in texts]
    seen = [
        [_Mention(match, text) for match in matches]
        for text, matches in zip(texts, mentions(texts, found, _treatment), strict=True)
    ]
    surrogates = _Surrogates([*itertools.chain(*seen)], rng, reserved, phones)
    every = []
    for text, in_text in zip(texts, seen, strict=True):
        changes = [(mention.match, surrogates.pieces(mention)) for mention in in_text]
        for start, stop in last_fours(text) if surrogates.endings else ():
            if ending := surrogates.endings.get(text[start:stop]):
                changes.append((Match(ending.kind, start, stop), [Piece(start, stop, ending.text)]))
        every.append([*_merged(text, changes)])
    return every


def edited(text: str, made: Sequence[Edit]) -> str:
    return written(text, [Piece(*edit[:3]) for edit in made])


def _treatment(kind: str, text: str) -> str:
    """What the user marked or gave a pattern for is treated as the kind that it looks like."""
    if not is_given(kind):
        return kind
    for match in find_pii(text):
        if (match.start, match.stop) == (0, len(text)):
            return match.kind
    if len(text) < 40 and as_date(text) and not text.isdigit():
        return "birthdate"
    parts = [*words.name_parts(text)] if _NAME.fullmatch(text) else []
    is_name = parts and all(text[part.start].isupper() for part in parts) and not text.isupper()
    return "name" if is_name else kind


def _parts(kind: str, text: str) -> list[Part]:
    role = _treatment(kind, text)
    parts: list[Part] = []
    if role in ("name", "address"):
        parts = [*(words.name_parts if role == "name" else words.address_parts)(text)]
    elif role == "phone" and 0 < (end := numbers.extension_start(text)) < len(text):
        parts = [Part(role, 0, end), Part("code", len(text.rstrip("0123456789")), len(text))]
    return parts or [Part(role, 0, len(text))] * bool(text)


def _made(role: str, text: str, rng: Random, reserved: bool) -> list[Piece]:
    """A text that is not of its kind's form is replaced by its shape."""
    return _MAKERS.get(role, words.unknown)(text, rng, reserved) or words.shape(text, rng, reserved)


def _placed(piece: Piece, plain: Normalised, offset: int) -> Piece:
    """In the original, whose escapes and markup stay where they are."""
    return Piece(*plain.original_span(offset + piece.start, offset + piece.stop), piece.text)


def _apart(pieces: Sequence[Piece]) -> list[Piece]:
    """One character, such as a ligature, may have become several."""
    apart, done = [], 0
    for start, stop, text in sorted(pieces, key=lambda piece: piece.start):
        apart.append(Piece(max(start, done), done := max(stop, done), text))
    return apart


class _Mention:
    """One place where a record holds a secret, with its parts as they are spelt there."""

    def __init__(self, mention: Mention, text: str) -> None:
        self.match, treatment, secret = mention
        self.plain = plain_of(text[self.match.start : self.match.stop])
        self.parts = _parts(treatment, self.plain.text)
        self.keys = [self._key(part, secret) for part in self.parts]

    def _key(self, part: Part, secret: str) -> str:
        if part.role in ("given", "family", "street", "town", "state", "ordinal", "code"):
            return self.spelling(part).casefold()
        end = numbers.extension_start(secret) if part.role == "phone" else None
        return canonical(secret[:end])

    def spelling(self, part: Part) -> str:
        return self.plain.text[part.start : part.stop]


class _Ending(NamedTuple):
    text: str
    kind: str


class _Surrogates:
    """What each secret of a record, and each part of a name or an address, becomes."""

    def __init__(
        self, seen: Sequence[_Mention], rng: Random, reserved: bool, phones: Container[str]
    ) -> None:
        self._phones = phones
        fullest: dict[str, tuple[_Mention, Part]] = {}
        for mention in seen:
            for key, part in zip(mention.keys, mention.parts, strict=True):
                if key not in fullest or _fullness(mention, part) > _fullness(*fullest[key]):
                    fullest[key] = mention, part
        self._real = {canonical(mention.spelling(part)) for mention, part in fullest.values()}
        self._taken: set[str] = set()
        self._drawn: dict[str, tuple[str, list[Piece]]] = {}
        # For the last four digits of each long number, those of its surrogate.
        self.endings: dict[str, _Ending] = {}
        for key, (mention, part) in fullest.items():
            text = mention.spelling(part)
            # Its own generator, so that drawing one again changes no other.
            pieces = self._draw(part.role, text, Random(rng.getrandbits(64)), reserved)
            self._drawn[key] = text, pieces
            old, new = (re.sub(r"\D", "", spelt) for spelt in (text, written(text, pieces)))
            if len(old) == len(new) > 6 and part.role not in ("birthdate", "ip", "email"):
                self.endings.setdefault(old[-4:], _Ending(new[-4:], mention.match.kind))

    def _draw(self, role: str, text: str, rng: Random, reserved: bool) -> list[Piece]:
        own = canonical(text)
        for tries in range(_TRIES):
            pieces = _made(role, text, rng, reserved and tries < _RESERVED_TRIES)
            new = canonical(written(text, pieces))
            # Never to draw a house's own number would give it away, over many copies.
            is_real = len(own) > 2 and (new in self._real if tries < _FRESH_TRIES else new == own)
            is_real |= tries < _RESERVED_TRIES and new in self._phones
            if new not in self._taken and not is_real:
                break
        self._taken.add(new)
        return pieces

    def pieces(self, mention: _Mention) -> list[Piece]:
        pieces, shift = [], mention.match.start
        for key, part in zip(mention.keys, mention.parts, strict=True):
            for piece in _respelt(part.role, mention.spelling(part), *self._drawn[key]):
                start, stop, text = _placed(piece, mention.plain, part.start)
                pieces.append(Piece(start + shift, stop + shift, text))
        return _apart(pieces)


def _fullness(mention: _Mention, part: Part) -> tuple[bool, int, int]:
    """A surrogate is drawn for the spelling that shows most: the country, or the whole name."""
    text = mention.spelling(part)
    if part.role == "birthdate":
        date = as_date(text)
        return True, bool(date), bool(date and not numbers.is_ambiguous(date))
    if part.role == "phone":
        return True, sum(map(str.isdigit, text)), not text.isdigit()
    return part.role in _MAKERS, len(mention.parts), 0


def _respelt(role: str, text: str, drawn_for: str, pieces: list[Piece]) -> list[Piece]:
    """The pieces that were drawn for one spelling of a secret, moved to another."""
    if text == drawn_for:
        return pieces
    new = written(drawn_for, pieces)
    if role == "birthdate" and (dated := numbers.same_birthdate(text, drawn_for, new)):
        return dated
    source, target = _slots(drawn_for), _slots(text)
    old, here = (letters_of(words.SPELT_OUT.sub("", spelt)) for spelt in (drawn_for, text))
    # One may have a country's code or leading zeros that the other has not.
    shift = here.rfind(old) if old in here else len(here) - len(old)
    to = {at: target[n + shift] for n, at in enumerate(source) if n + shift >= 0}
    moved = []
    for start, stop, made in _by_sign(drawn_for, pieces):
        if places := [to[at] for at in range(start, stop) if at in to]:
            like = text[places[0] : places[-1] + 1]
            made = made if like == drawn_for[start:stop] else words.cased(made, like)
            moved.append(Piece(places[0], places[-1] + 1, made))
    if text.isdigit() and text[0] != "0" and (number := written(text, moved))[0] == "0":
        return [Piece(0, len(text), number.lstrip("0") or "0")]  # as JSON needs it
    return moved or [Piece(0, len(text), new)]


def _slots(text: str) -> list[int]:
    """Where the letters and digits stand that all spellings share."""
    bare = words.SPELT_OUT.sub(lambda found: " " * len(found[0]), text)
    return [at for at, sign in enumerate(bare) if sign.isalnum()]


def _by_sign(text: str, pieces: Sequence[Piece]) -> Iterator[Piece]:
    """Another spelling may divide a number or a code elsewhere."""
    for piece in pieces:
        old = text[piece.start : piece.stop]
        if len(old) == len(piece.text) and old.isalnum():
            yield from (Piece(at, at + 1, sign) for at, sign in enumerate(piece.text, piece.start))
        else:
            yield piece


def _merged(text: str, changes: Sequence[tuple[Match, list[Piece]]]) -> Iterator[Edit]:
    """One edit for each run of mentions that overlap. It has the kind of the longest."""
    run: list[tuple[Match, list[Piece]]] = []
    stop = 0
    for change in sorted(changes, key=lambda change: change[0].start):
        if run and change[0].start >= stop:
            yield _painted(text, run)
            run = []
        run.append(change)
        stop = max(stop, change[0].stop)
    if run:
        yield _painted(text, run)


def _painted(text: str, run: list[tuple[Match, list[Piece]]]) -> Edit:
    """An inner secret keeps its own surrogate, and an outer one's replaces the rest."""
    first, last = run[0][0].start, max(match.stop for match, _ in run)
    new: dict[int, str] = {}
    run = sorted(run, key=lambda change: change[0].stop - change[0].start)
    for _, pieces in run:
        for start, stop, made in pieces:
            free = [at for at in range(start, stop) if at not in new]
            signs = made if len(made) == stop - start else None
            new |= {at: signs[at - start] if signs else made * (at == free[0]) for at in free}
    signs_now = (new.get(at, text[at]) for at in range(first, last))
    return Edit(first, last, "".join(signs_now), run[-1][0].kind)
