"""Finding known secrets again, however they are spelt."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from memguard.pii.detectors import KINDS, Match, canonical, dates, find_pii, stands_alone
from memguard.pii.normalising import Normalised

# In letters and digits: from here on a secret is not spelt by chance in another way,
DISTINCT = 6
# and from here on not even inside a longer number.
_UNMISTAKABLE = 9
# A few signs may divide a secret, but not the end of one value of JSON and the next one's start.
_TOO_WIDE = re.compile(r'[\W_]{4}|["{}\[\]]')
_SIGNS = re.compile(r"[\W_]")


_Span = tuple[int, int]


class Known(NamedTuple):
    text: str
    kind: str


class Sighting(NamedTuple):
    secret: Known
    start: int
    stop: int


# One way to write a secret, and that secret.
_Spelling = tuple[str, Known]


class Spellings:
    """Finds secrets by their letters and digits, at one cost for any number of secrets.

    Unless `inside_words`, a secret that is part of a longer word or number is not found.
    """

    def __init__(self, secrets: Iterable[Known], *, inside_words: bool = False) -> None:
        self._inside_words = inside_words
        self._by_letters: defaultdict[str, list[_Spelling]] = defaultdict(list)
        self._by_canonical: dict[str, Known] = {}
        self._days: dict[str, Known] = {}
        for secret in sorted(set(secrets)):
            text, kind = secret
            spellings = {text, Normalised(text).text.strip()}
            if kind == "birthdate":
                self._days.setdefault(canonical(text), secret)
            elif kind in KINDS and len(letters_of(text)) >= DISTINCT:
                # Such as a phone number without its country.
                spellings.add(form := canonical(text))
                self._by_canonical.setdefault(form, secret)
                # As a number, it has lost its leading zeros.
                if len(digits := letters_of(text).lstrip("0")) >= DISTINCT and digits.isdigit():
                    spellings.add(digits)
            for spelling in sorted(filter(None, spellings)):
                self._by_letters[letters_of(spelling)].append((spelling, secret))
        self._bare_signs = self._by_letters.pop("", [])
        self._opening = min([4, *map(len, self._by_letters)])
        self._lengths: defaultdict[str, set[int]] = defaultdict(set)
        for letters in self._by_letters:
            self._lengths[letters[: self._opening]].add(len(letters))

    def find(self, text: str, detected: Iterable[Match] | None = None) -> Iterator[Match]:
        """A caller that has run `find_pii` on the text gives what that `detected`."""
        return (Match(secret.kind, *span) for secret, *span in self.sightings(text, detected))

    def sightings(self, text: str, detected: Iterable[Match] | None = None) -> Iterator[Sighting]:
        for signs, secret in self._bare_signs:
            for found in re.finditer(f"(?={re.escape(signs)})", text):
                yield Sighting(secret, found.start(), found.start() + len(signs))
        if not self._by_letters:
            return
        yield from self._spelt_in(text)
        if (normalised := Normalised(text)).text != text:
            for secret, start, stop in self._spelt_in(normalised.text):
                yield Sighting(secret, *normalised.original_span(start, stop))
        detected = find_pii(text) if detected is None else detected
        for _, start, stop in detected if self._by_canonical else ():
            if known := self._by_canonical.get(canonical(text[start:stop])):
                yield Sighting(known, start, stop)
        for start, stop in dates(text) if self._days else ():
            if known := self._days.get(canonical(text[start:stop])):
                yield Sighting(known, start, stop)

    def _spelt_in(self, text: str) -> Iterator[Sighting]:
        letters, size = letters_of(text), self._opening
        places: list[int] = []
        numbers = functools.cache(lambda: _numbers_in(text))
        for at in [at for at in range(len(letters)) if letters[at : at + size] in self._lengths]:
            for end in (at + length for length in self._lengths[letters[at : at + size]]):
                if end <= len(letters) and (known := self._by_letters.get(letters[at:end])):
                    places = places or [at for at, sign in enumerate(text) if sign.isalnum()]
                    for spelling, secret in known:
                        span = places[at], places[end - 1] + 1
                        if accepted := self._accepted(spelling, text, span, numbers):
                            yield Sighting(secret, *accepted)

    def _accepted(
        self, secret: str, text: str, span: _Span, numbers: Callable[[], dict[int, _Span]]
    ) -> _Span | None:
        """`text` has the secret's letters and digits in `span`. Where is the secret, if it is?"""
        start, stop = span
        found, letters = text[start:stop], letters_of(secret)
        lead = next(at for at, sign in enumerate(secret) if sign.isalnum())
        is_exact = lead <= start and text.startswith(secret, start - lead)
        if is_exact:
            start, stop = start - lead, start - lead + len(secret)
        elif secret.isalpha():  # the name Will is not the word will
            if found not in (secret.upper(), secret.title()):
                return None
        elif len(letters) < DISTINCT or _TOO_WIDE.search(found):
            return None
        if not (self._inside_words or stands_alone(text, start, stop)):
            # A longer number may be the secret after a country's code.
            is_at_end = is_exact or not text[stop : stop + 1].isalnum()
            if len(letters) < _UNMISTAKABLE or letters.isalpha() or not is_at_end:
                return None
            whole = start, stop
            start, stop = numbers().get(start, whole)[0], numbers().get(stop - 1, whole)[1]
        opens = text[start - 1 : start] == "(" and ")" in found and "(" not in found
        return start - (opens and not is_exact), stop


def _numbers_in(text: str) -> dict[int, _Span]:
    """For the place of each digit, the run of digits that it is in."""
    runs = re.finditer(b"\1+", bytes(map(str.isdigit, text)))
    return {at: run.span() for run in runs for at in range(*run.span())}


def letters_of(text: str) -> str:
    """Its letters and digits in lower case, one for one."""
    letters = _SIGNS.sub("", text)
    return letters.lower() if letters.isascii() else "".join(sign.lower()[0] for sign in letters)
