"""Everywhere that a record speaks of its secrets: in other spellings, in part, or by last digits."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from memguard.pii.detectors import Match
from memguard.pii.made_up_words import name_parts
from memguard.pii.normalising import Normalised
from memguard.pii.spellings import DISTINCT, Known, Spellings, letters_of

_LAST_FOUR = re.compile(
    r"(?i)(?:\b(?:end(?:s|ing|ed)?(?: (?:in|with|on))?(?: the)?(?: digits| numbers)?(?<!end)(?<!ended)"
    r"|(?:last|final)[ _-]?(?:four|4)(?:[ _-]?(?:digits|numbers))?"
    r"(?: (?:of|on)(?: [a-z']{1,12}){1,4}?)?(?: (?:are|is|were|was))?"
    r"|endet auf|endziffern|termina(?:d[ao])? en|terminant par)[\W_]{1,8}"
    r"|(?:[*#\u2022\u25cf]{3}|xxx|\u2022\u2022)[ -]?)(?P<digits>\d{4})(?![\d]|[.,]\d|\*\*\*)"
)
# Names that are also words, where they are words.
_NO_NAME = re.compile(
    r"(?:Will|May|Mark|Bill|Grant|Hope|Drew|Chase|Pat|Sue|Rob) (?:I|you|we|he|she|it|they|the|this)\b"
    r"|(?:April|May|June|August) \d"
)
_IN_AMOUNT = re.compile(r"(?<=[$£€])|(?<=\d[.,])|\d+(?:%|[.,]\d)")


class Mention(NamedTuple):
    match: Match
    # The kind that it is treated as.
    treatment: str
    # A spelling in which it was found.
    secret: str


def mentions(
    texts: Sequence[str], found: Sequence[Sequence[Match]], treatment: Callable[[str, str], str]
) -> list[list[Mention]]:
    """For each text, in order: what was `found` in it, and what was found in any, again."""
    kinds: dict[Known, str] = {}
    every: list[dict[tuple[int, int], Mention]] = [{} for _ in texts]
    for text, matches, here in zip(texts, found, every, strict=True):
        for kind, start, stop in matches:
            secret = text[start:stop]
            plain = Normalised(secret, tables=False).text
            known = Known(secret, treatment(kind, plain))
            kinds.setdefault(known, kind)
            # A detector knows the form of what the user has also marked.
            if (start, stop) not in here or not _is_marked(kind):
                here[start, stop] = Mention(Match(kind, start, stop), known.kind, secret)
            for _, first, last in name_parts(plain) if known.kind == "name" else ():
                if last - first > 1 and plain[first].isupper():
                    kinds.setdefault(Known(plain[first:last].title(), "name"), kind)
                    kinds.setdefault(Known(plain[first:last], "name"), kind)
    spellings = Spellings(kinds)
    for text, here in zip(texts, every, strict=True):
        taken = bytearray(len(text))
        for start, stop in here:
            taken[start:stop] = b"\1" * (stop - start)
        again = sorted(spellings.sightings(text), key=lambda s: (s.start - s.stop, s.start))
        for known, start, stop in again:
            # Inside a longer secret, only a name need stay the same as it is elsewhere.
            is_inside = all(taken[start:stop]) and known.kind != "name"
            if (start, stop) not in here and not is_inside and _is_meant(known, text, start):
                here[start, stop] = Mention(Match(kinds[known], start, stop), *known[::-1])
                taken[start:stop] = b"\1" * (stop - start)
    return [[here[span] for span in sorted(here)] for here in every]


def _is_marked(kind: str) -> bool:
    return kind == "marked" or kind.startswith("pattern")


def _is_meant(known: Known, text: str, start: int) -> bool:
    if known.kind == "name":
        return not _NO_NAME.match(text, start)
    is_short_number = known.text.isdigit() and len(letters_of(known.text)) < DISTINCT
    return not (is_short_number and _IN_AMOUNT.match(text, start))


def last_fours(text: str) -> Iterator[tuple[int, int]]:
    """Four digits that the text calls the end of a longer number."""
    return (found.span("digits") for found in _LAST_FOUR.finditer(text))
