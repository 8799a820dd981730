"""Where a record speaks of its secrets: in any spelling, in part, or by their last digits."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from memguard.pii.detectors import Match
from memguard.pii.made_up_words import name_parts
from memguard.pii.normalising import plain_of
from memguard.pii.spellings import DISTINCT, Known, Spellings

_LAST_FOUR = re.compile(
    r"(?i)(?:\b(?:(?:ending|(?:ends?|ending|ended) (?:in|with))(?: the)?(?: digits| numbers)?"
    r"|(?:last|final)[ _-]?(?:four|4)(?:[ _-]?(?:digits|numbers))?"
    r"(?: (?:of|on)(?: [a-z']{1,12}){1,4}?)?(?: (?:are|is|were|was))?"
    r"|endet auf|endziffern|termina(?:d[ao])? en|terminant par)[\W_]{1,8}"
    r"|(?:[*#\u2022\u25cf]{3}|xxx|\u2022\u2022)[ -]?)(?P<digits>\d{4})(?![\d]|[.,]\d|\*\*\*)"
)
# Names that are also words, where they are words.
_NO_NAME = re.compile(
    r"(?:Will|May|Mark|Bill|Grant|Hope) (?:I|you|we|he|she|it|they|the|this)\b"
    r"|(?:April|May|June|August) \d"
)
_CUT_ESCAPE = re.compile(r"(?<=\\)(?:[nrt](?![a-z])|u[\da-fA-F]{4})")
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
    listed = [_listed(*pair, treatment) for pair in zip(texts, found, strict=True)]
    kinds: dict[Known, str] = {}
    for (kind, _, _), treated_as, secret in (one for here in listed for one in here.values()):
        kinds.setdefault(Known(secret, treated_as), kind)
        plain = plain_of(secret).text if treated_as == "name" else ""
        for part in (plain[start:stop] for _, start, stop in name_parts(plain) if stop - start > 1):
            # In lower case, a name's part may be any word.
            kinds.setdefault(Known(part.title() if part.islower() else part, "name"), kind)
    spellings = Spellings(kinds)
    for text, here in zip(texts, listed, strict=True):
        taken = bytearray(len(text))
        for start, stop in here:
            taken[start:stop] = b"\1" * (stop - start)
        again = sorted(spellings.sightings(text), key=lambda s: (s.start - s.stop, s.start))
        for known, start, stop in again:
            if same := here.get((start, stop)):
                # Such as 442081234567, beside a number that shows 44 to be its country.
                if same.treatment == known.kind and len(known.text) > len(same.secret):
                    here[start, stop] = same._replace(secret=known.text)
                continue
            # Inside a longer secret, only a name need stay the same as it is elsewhere.
            is_inside = all(taken[start:stop]) and known.kind != "name"
            if not is_inside and _is_meant(known, text, start):
                here[start, stop] = Mention(Match(kinds[known], start, stop), *known[::-1])
                taken[start:stop] = b"\1" * (stop - start)
    return [[here[span] for span in sorted(here)] for here in listed]


def _listed(
    text: str, found: Sequence[Match], treatment: Callable[[str, str], str]
) -> dict[tuple[int, int], Mention]:
    """Without those inside another of their kind, which are that one in a shorter spelling."""
    listed: dict[tuple[int, int], Mention] = {}
    reached: dict[str, int] = {}
    # A detector knows the form of what the user has also marked.
    for kind, start, stop in sorted(found, key=lambda m: (m.start, -m.stop, is_given(m.kind))):
        # In JSON, a name detector takes the n of "\nAna" for a part of the name.
        if (escape := _CUT_ESCAPE.match(text, start)) and escape.end() < stop:
            start = escape.end()
        treated_as = treatment(kind, plain_of(secret := text[start:stop]).text)
        if stop > reached.get(treated_as, 0) or is_given(treated_as):
            reached[treated_as] = stop
            listed.setdefault((start, stop), Mention(Match(kind, start, stop), treated_as, secret))
    return listed


def is_given(kind: str) -> bool:
    """Whether the user pointed it out, so that its kind says nothing of its form."""
    return kind == "marked" or kind.startswith("pattern")


def _is_meant(known: Known, text: str, start: int) -> bool:
    if known.kind == "name":
        return not _NO_NAME.match(text, start)
    is_short_number = known.text.isdigit() and len(known.text) < DISTINCT
    return not (is_short_number and _IN_AMOUNT.match(text, start))


def last_fours(text: str) -> Iterator[tuple[int, int]]:
    """Four digits that the text calls the end of a longer number."""
    return (found.span("digits") for found in _LAST_FOUR.finditer(text))
