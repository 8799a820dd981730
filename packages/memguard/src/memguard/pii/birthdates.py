"""Dates that the words before them call dates of birth."""

import datetime
import re
from collections.abc import Iterator

# The openings of each month's names in English, German, French, Spanish, Italian, Portuguese
# and Dutch.
_MONTHS = (
    *("jan|ene|gen", "feb|fev", "mar|maa|maer", "apr|avr|abr", "may|mai|mag|mei", "jun|juin|giu"),
    *("jul|juil|lug", "aug|aou|ago", "sep|set", "oct|okt|ott|out", "nov", "dec|dez|dic"),
)
_NAME = rf"(?P<month>(?:{'|'.join(_MONTHS)})[a-z]{{0,7}})\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|o|\.)?", r"(?P<year>\d{4}|'?\d\d)"
_GAP = r"(?: ?[-./] ?| )"
_DATES = [
    re.compile(rf"(?<![a-z\d]){pattern}(?![\d]|[-./]\d)", re.ASCII | re.IGNORECASE)
    for pattern in (
        rf"(?P<year>\d{{4}})(?:{_GAP}|年)(?P<month>\d\d?)(?:{_GAP}|月)(?P<day>\d\d?)日?",
        rf"(?P<day>\d\d?){_GAP}(?P<month>\d\d?){_GAP}{_YEAR}",
        rf"{_DAY}(?: of | de |{_GAP})?{_NAME}(?:,\s?| of | del? |{_GAP})?{_YEAR}",
        rf"{_NAME}{_GAP}(?:the )?{_DAY}(?:,\s?| of |{_GAP}){_YEAR}",
        r"(?P<year>19\d\d|20\d\d)(?P<month>[01]\d)(?P<day>[0-3]\d)",
        r"(?P<day>[0-3]\d)(?P<month>[0-3]\d)(?P<year>19\d\d|20\d\d)",
    )
]
_CUE = re.compile(
    r"birth(?! control| rate| weight)|\bborn\b|(?<![a-z])(?:dob|d\.o\.b|d/o/b|bday)(?![a-z])"
    r"|\bgeb(?:oren|urts|oorte|\.)|\bnaci|\bnasc|naissance|\bnee? le\b|\bnat[oa] (?:il|a)\b"
    r"|\(b\. |рожден|родил|出生|生日|生年月日",
)
_AFTERWARDS = re.compile(r" (?:geboren\b|出生|\((?:dob|date of birth)\))")
# Between the cue and the date: a name or a place, or a question's end and the next speaker.
_BETWEEN = re.compile(r"[^\d.!]{0,60}|\.[^\d.!]{0,3}|[^\d.!]{0,20}\.\n[^\d.!]{0,30}")
_OTHER_DATE = re.compile(
    r"\b(?:died|death|until|since|admitted|visit|today|due|party)\b"
    # The next field. After a question, the next speaker answers it.
    r"|\A[^?]*?[\n,;|][ \"']*(?!user|patient|customer|caller|guest|human|assistant)\w[\w ]*[\"']?:"
)
_REACH = 100


def birthdates(text: str) -> Iterator[tuple[str, int, int]]:
    lower, done = text.lower(), 0
    for cue in _CUE.finditer(lower):
        if cue.end() <= done:
            continue
        date = _first_date(lower, cue.end(), cue.end() + _REACH)
        between = lower[cue.end() : date.start()] if date else ""
        if not date or not _BETWEEN.fullmatch(between) or _OTHER_DATE.search(between):
            date = _first_date(lower, max(cue.start() - 24, done), cue.start())
            if not date or not _AFTERWARDS.match(lower, date.end()):
                continue
        done = date.end()
        yield "birthdate", *date.span()


def day_of(written: str) -> str | None:
    """Equal for the spellings of one date. 03/04 and 04/03 cannot be told apart."""
    date = _first_date(written, 0, len(written))
    return _key(date) if date and date[0] == written else None


def dates(text: str) -> Iterator[tuple[int, int]]:
    """Those with no word of birth before them too."""
    return (date.span() for form in _DATES for date in form.finditer(text))


def _first_date(text: str, start: int, stop: int) -> re.Match[str] | None:
    if not re.search(r"\d\d", text[start:stop]):
        return None
    dates = (date for form in _DATES if (date := form.search(text, start, stop)) and _key(date))
    return min(dates, key=lambda date: (date.start(), -date.end()), default=None)


def _key(date: re.Match[str]) -> str | None:
    """None for no date, or for one on which nobody alive was born."""
    year, month = date["year"].lstrip("'"), date["month"].lower()
    named = (at for at, names in enumerate(_MONTHS, 1) if re.match(names, month))
    low, high = sorted((int(date["day"]), next(named, 0) or int(month)))
    if len(year) == 4 and not 1900 <= int(year) < 2100:
        return None
    try:
        datetime.date(2000, low, high)
    except ValueError:
        return None
    return f"{year[-2:]}-{low}-{high}"
