"""Secrets that have a recognisable form. No detector looks far ahead, so the cost is linear."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from memguard.pii.addresses import addresses
from memguard.pii.birthdates import birthdates, day_of
from memguard.pii.credentials import credentials
from memguard.pii.normalising import Normalised
from memguard.pii.numbers import EXTENSION, national_digits, numbers


class Match(NamedTuple):
    kind: str
    start: int
    stop: int


KINDS = {
    "email": "e-mail addresses",
    "phone": "phone numbers",
    "card": "card numbers",
    "id": "ID and account numbers",
    "key": "keys and passwords",
    "address": "street addresses",
    "birthdate": "dates of birth",
    "ip": "IP addresses",
    "number": "other long numbers and codes",
}
# Often harmless, so these warn and do not fail a model.
UNCERTAIN = frozenset({"number"})

# Not every letter, or Chinese text beside an address would become part of it.
_LETTERS = r"A-Za-z\u00c0-\u024f\u0370-\u04ff"
_AT = re.compile(r"@| @ | ?[\[(]at[\])] ?")
_MAILBOX = re.compile(
    rf"(?<![{_LETTERS}\d])[{_LETTERS}\d_](?:[{_LETTERS}\d_.+%-]|'(?=\w)){{0,63}}\Z"
)
_DOT = r"(?:\.| ?[\[(]dot[\])] ?)"
_DOMAIN = re.compile(rf"(?:[{_LETTERS}\d-]{{1,63}}+{_DOT}){{1,7}}[{_LETTERS}]{{2,24}}+(?![\d_(])")
# An image's scale, a repository or a product of matrices.
_NO_EMAIL = re.compile(
    r".*@\dx\.\w+|git@.*|.* @ (?!.*\.(?:com|org|net|edu|gov|uk|de)$).*|.*@(?:self|np|torch)\.\w+"
)
_ESCAPE = re.compile(r"\\(?:[nrt]|u[\da-fA-F]{4})\Z")
# How far back `occurrences` looks, so that a record full of secrets costs linear time.
_LOOK_BACK = 1 << 16


def matches(text: str, own_patterns: Sequence[str] = ()) -> Iterator[Match]:
    """The secrets in `text`, as spans of it: those of own patterns, then the others in order."""
    normalised = Normalised(text)
    for number, pattern in enumerate(map(re.compile, own_patterns), 1):
        spans = {*_spans(pattern, text)}
        spans |= {normalised.original_span(*span) for span in _spans(pattern, normalised.text)}
        yield from (
            Match(f"pattern {number}", *span) for span in sorted(spans) if span[0] < span[1]
        )
    for kind, start, stop in _built_in(normalised.text):
        start, stop = normalised.original_span(start, stop)
        if start < stop:
            yield Match(kind, start, stop)


def _spans(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, int]]:
    for found in pattern.finditer(text):
        group = "secret" if found.groupdict().get("secret") is not None else 0
        if found[group]:
            yield found.span(group)


def _built_in(text: str) -> list[Match]:
    """Of two that overlap, a certain kind comes before an uncertain one, and then the longer."""
    detectors = [credentials, _emails]
    if re.search(r"\d", text):
        detectors += [birthdates, numbers, addresses]
    found = [Match(*match) for detect in detectors for match in detect(text)]
    found.sort(key=lambda match: (match.kind in UNCERTAIN, match.start - match.stop))
    kept, taken = [], bytearray(len(text))
    for match in found:
        overlap = taken[match.start : match.stop]
        if not (any if match.kind in UNCERTAIN else all)(overlap):
            taken[match.start : match.stop] = b"\1" * len(overlap)
            kept.append(match)
    return sorted(kept, key=lambda match: match.start)


def _emails(text: str) -> Iterator[tuple[str, int, int]]:
    for at in _AT.finditer(text):
        domain = _DOMAIN.match(text, at.end())
        if domain and (mailbox := _MAILBOX.search(text, max(at.start() - 64, 0), at.start())):
            start, stop = mailbox.start(), domain.end()
            in_url = re.search(r"://[^\s/]*\Z", text[max(start - 70, 0) : start])
            if not in_url and not _NO_EMAIL.fullmatch(text, start, stop):
                yield "email", start, stop


def canonical(text: str) -> str:
    """Equal for the spellings of one secret, such as +44 20 7946 0958 and (020) 7946-0958."""
    plain = Normalised(text).text.strip().casefold()
    if (at := _AT.search(plain)) and _DOMAIN.fullmatch(plain, at.end()):
        return re.sub(_DOT, ".", _AT.sub("@", plain))
    if len(plain) < 40 and (day := day_of(plain)):
        return day
    if re.fullmatch(r"\d+(?:\.\d+){3}", plain) and len(max(plain.split("."), key=len)) < 4:
        return plain
    if number := re.fullmatch(rf"([\d ()+./-]{{9,40}})({EXTENSION})?", plain):
        extension = re.sub(r"\D+", "x", number[2] or "")
        return national_digits(number[1]) + extension or plain
    return "".join(filter(str.isalnum, plain)) or text


def occurrences(text: str, secret: str, before: int) -> Iterator[int]:
    """Where `secret` stands alone in `text` before a place, from the last to the first."""
    floor, stop = max(before - _LOOK_BACK, 0), before
    while (start := text.rfind(secret, floor, stop)) >= 0:
        if stands_alone(text, start, start + len(secret)):
            yield start
        stop = start + len(secret) - 1


def stands_alone(text: str, start: int, stop: int) -> bool:
    """Not inside a longer word or number. A table's cell may hold JSON, with its escapes."""
    is_escape = _ESCAPE.search(text, max(start - 6, 0), start)
    joins_left = not is_escape and _joins(text, start)
    return not joins_left and not _joins(text, stop)


def _joins(text: str, position: int) -> bool:
    """Scripts that put no spaces between words have no letter case either."""
    pair = text[position - 1 : position + 1] if position else ""
    is_word = all(letter.lower() != letter.upper() for letter in pair)
    return len(pair) == 2 and (pair.isdigit() or is_word)
