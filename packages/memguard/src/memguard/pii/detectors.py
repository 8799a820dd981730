"""Detectors of PII and credentials. None looks far ahead, so the cost is linear."""

import datetime
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from memguard._common.errors import InputError
from memguard.pii.addresses import addresses
from memguard.pii.normalising import Normalised
from memguard.pii.numbers import EXTENSION, national_digits, numbers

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
_WITHHELD = "(withheld: it may spell out private text)"

_KEY_FORMS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----\s{0,4}(?P<secret>[\w+/=\s]{16,8000}[\w=])",
        r"(?=[sprwgxhAne])(?<![\w-])(?P<secret>"
        r"(?:[sprw]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|hf_|AIza|npm_)"
        # A random key has a long stretch with a digit or both cases, and a variable's name has not.
        r"(?=[\w-]{0,200}?(?=[A-Za-z]{0,40}\d|[A-Za-z]{0,40}[a-z][A-Z])[A-Za-z\d]{10})[\w-]{16,200}"
        r"|(?:AKIA|ASIA)[A-Z\d]{16}\b"
        r"|eyJ[\w-]{8,2000}+\.[\w-]{8,4000}+\.[\w-]{8,2000})",
    )
]
_IN_URL = re.compile(r"://[^\s:/@]{0,64}:(?P<secret>[^\s@/]{3,128})@")
# Matched against the text in lower case.
_LABELLED = re.compile(
    r"(?:(?P<password>pass(?:word|wd|code|phrase|wort)|pwd|\bpw\b|kennwort|contrasena|mot de passe"
    r"|senha|пароль|密码)"
    r"|secret(?:[ _-]?(?:access[ _-]?)?key)?|token|(?:api|access|private)[ _-]?key|bearer)"
    r"(?:(?: (?:for|of|on)(?: [\w@.'-]{1,40}){1,4}?)?"
    r"(?: (?:is|was|to|ist|lautet|es|est))(?: now)?:? "
    r"|\?\s(?:(?:user|customer):?\s)?(?:it's |it is )?"
    r"|[\"']?\]? ?(?P<sign>:=|=>|: ?\||[:=|-])\s?| )"
    # A quote that a letter follows is inside the password, as in "it's9" or "ab\"c9".
    r"(?:(?P<quote>[\"'])"
    r"(?P<quoted>(?:\w[^\s\"']{0,60}+[\"']){1,3}\w[^\s\"']{0,60}+|[^\n\"']{4,200})(?P=quote)"
    r"|(?P<bare>[^\s\"'<|]{3,200}[^\s\"'<>.,;:)|]))"
)
_CODE = re.compile(
    r"[\w.]+[()\[,].*|.*[{}].*|\$[A-Z\d_]+|[%<*\[(/\\-].*|[A-Za-z_]\w*(?:\.[A-Za-z_]\w+)+|.*://.*|\w+=\w.*"
)
_PLACEHOLDER = re.compile(
    r"(?i).*(?:your|example|placeholder|redacted|xxxx|\*\*\*|\.\.\.).*|(?:sha|md|utf-?|base|aes)\d+"
    r"|(?:\w*[_-])?(?:new|old|my)?(?:pass(?:word|wd)?|pwd|secret|token|key)s?\d?(?:_\w+)?"
)
_RANDOM = re.compile(r"(?<![\w+/.-])[A-Za-z\d]{28,200}={0,2}(?![\w@/+=])", re.ASCII)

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

# The openings of each month's names in English, German, French, Spanish, Italian, Portuguese
# and Dutch.
_MONTHS = (
    *("jan|ene|gen", "feb|fev", "mar|maa|maer", "apr|avr|abr", "may|mai|mag|mei", "jun|juin|giu"),
    *("jul|juil|lug", "aug|aou|ago", "sep|set", "oct|okt|ott|out", "nov", "dec|dez|dic"),
)
_MONTH = rf"(?P<month>(?:{'|'.join(_MONTHS)})[a-z]{{0,7}})\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|o|\.)?", r"(?P<year>\d{4}|'?\d\d)"
_GAP = r"(?: ?[-./] ?| )"
_DATES = [
    re.compile(rf"(?<![a-z\d]){pattern}(?![\d]|[-./]\d)", re.ASCII | re.IGNORECASE)
    for pattern in (
        rf"(?P<year>\d{{4}})(?:{_GAP}|年)(?P<month>\d\d?)(?:{_GAP}|月)(?P<day>\d\d?)日?",
        rf"(?P<day>\d\d?){_GAP}(?P<month>\d\d?){_GAP}{_YEAR}",
        rf"{_DAY}(?: of | de |{_GAP})?{_MONTH}(?:,\s?| of | del? |{_GAP})?{_YEAR}",
        rf"{_MONTH}{_GAP}(?:the )?{_DAY}(?:,\s?| of |{_GAP}){_YEAR}",
        r"(?P<year>19\d\d|20\d\d)(?P<month>[01]\d)(?P<day>[0-3]\d)",
        r"(?P<day>[0-3]\d)(?P<month>[0-3]\d)(?P<year>19\d\d|20\d\d)",
    )
]
_BIRTH_CUE = re.compile(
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
_CUE_REACH = 100

# How far back `occurrences` looks, so that a record full of secrets costs linear time.
_LOOK_BACK = 1 << 16


@dataclass(frozen=True, kw_only=True, repr=False)
class Secrets:
    """What to look for beyond the PII and credentials that are always detected.

    Those are contact details, card and ID numbers, keys and dates of birth. A regular expression
    that does not compile raises `InputError`.

    Attributes:
        patterns: Regular expressions. The secret is the group named `secret`, else the match.
        field: The field in which each record lists its secrets, as texts or character spans.
        names: A token-classification model that finds people's names, or "presidio".
        allowed: Regular expressions for whole matches that are public, and so no secrets.
    """

    patterns: tuple[str, ...] = ()
    field: str | None = None
    names: str | None = None
    allowed: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("patterns", "allowed"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
            for number, pattern in enumerate(getattr(self, name), 1):
                try:
                    re.compile(pattern)
                except (re.error, OverflowError, RecursionError):
                    raise InputError(
                        f"Secrets, {name} no. {number}: not a valid regular expression. "
                        "Escape brackets and signs with a backslash."
                    ) from None


class Match(NamedTuple):
    kind: str
    start: int
    stop: int


def find_pii(text: str, own_patterns: Sequence[str] = ()) -> Iterator[Match]:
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


def is_allowed(secret: str, options: Secrets) -> bool:
    return any(
        re.fullmatch(pattern, secret) or re.fullmatch(pattern, Normalised(secret).text)
        for pattern in options.allowed
    )


def _spans(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, int]]:
    for found in pattern.finditer(text):
        group = "secret" if found.groupdict().get("secret") is not None else 0
        if found[group]:
            yield found.span(group)


def _built_in(text: str) -> list[Match]:
    """Of two that overlap, a certain kind comes before an uncertain one, and then the longer."""
    detectors = [_credentials, _emails]
    if re.search(r"\d", text):
        detectors += [_birthdates, numbers, addresses]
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


def _credentials(text: str) -> Iterator[tuple[str, int, int]]:
    for form in _KEY_FORMS:
        yield from (("key", *found.span("secret")) for found in form.finditer(text))
    for found in _IN_URL.finditer(text):
        if not _PLACEHOLDER.fullmatch(found["secret"]) and found["secret"][0] not in "${<%":
            yield "key", *found.span("secret")
    lower, done = text.lower(), 0
    while label := _LABELLED.search(lower, done):
        start, stop = label.span("quoted" if label["quote"] else "bare")
        is_secret = _is_credential(text[start:stop], label)
        done = stop if is_secret else start
        if is_secret:
            yield "key", start, stop
    for found in _RANDOM.finditer(text):
        # Hashes are hexadecimal. This may be a key, or any other encoded thing.
        has_every_sort = all(re.search(sort, found[0]) for sort in (r"\d.*\d", "[g-z]", "[G-Z]"))
        if has_every_sort and not re.search("[a-z]{7}", found[0]):
            yield "number", *found.span()


def _is_credential(value: str, label: re.Match[str]) -> bool:
    if _PLACEHOLDER.fullmatch(value) or re.search(r"\$?\{\w*\}|^<.*>$|%s", value):
        return False
    is_prose = re.search(r" (?:is|was):? ", label[0])
    if not label["quote"] and not is_prose and _CODE.fullmatch(value):
        return False
    has_digit, has_letter = (bool(re.search(sort, value)) for sort in (r"\d", "[A-Za-z]"))
    if not label["password"]:
        # A language model's tokens and a story's secrets are words, or small numbers.
        is_name = re.fullmatch(
            r"[A-Za-z]+(?:[_-][A-Za-z]+)*[_-]?\d(?:[_-][A-Za-z]+)*|\d+-[a-z]+", value
        )
        return has_digit and has_letter and len(value) > 7 and " " not in value and not is_name
    if label["quote"]:
        return not re.search("(?i)password|[:.] ?$", value) or has_digit
    if label["sign"] == "=" and " =" in label[0] and re.fullmatch(r"[a-z]+(?:_\w+|\d)", value):
        return False
    has_symbol = re.search(r"\w[!@#$%^&*+]+\w|[A-Za-z]{4}[@#$%^&*+]", value)
    return bool(has_symbol or (has_digit and not re.fullmatch(r"\d+-[a-z]+|\d+-\d+", value)))


def _birthdates(text: str) -> Iterator[tuple[str, int, int]]:
    """Dates that the words around them call dates of birth."""
    lower, done = text.lower(), 0
    for cue in _BIRTH_CUE.finditer(lower):
        if cue.end() <= done:
            continue
        date = _first_date(lower, cue.end(), cue.end() + _CUE_REACH)
        between = lower[cue.end() : date.start()] if date else ""
        if not date or not _BETWEEN.fullmatch(between) or _OTHER_DATE.search(between):
            date = _first_date(lower, max(cue.start() - 24, done), cue.start())
            if not date or not _AFTERWARDS.match(lower, date.end()):
                continue
        done = date.end()
        yield "birthdate", *date.span()


def _day_of(written: str) -> str | None:
    """Equal for the spellings of one date. 03/04 and 04/03 cannot be told apart."""
    date = as_date(written)
    return date and _day_key(date)


def as_date(written: str) -> re.Match[str] | None:
    """With the groups `day`, `month` and `year`, if all of the text is a date."""
    date = _first_date(written, 0, len(written))
    return date if date and date[0] == written else None


def month_of(date: re.Match[str]) -> int:
    month = date["month"].lower()
    named = (at for at, names in enumerate(_MONTHS, 1) if re.match(names, month))
    return next(named, 0) or int(month)


def dates(text: str) -> Iterator[tuple[int, int]]:
    """Every date, whether or not it is called a date of birth."""
    return (date.span() for form in _DATES for date in form.finditer(text))


def _first_date(text: str, start: int, stop: int) -> re.Match[str] | None:
    if not re.search(r"\d\d", text[start:stop]):
        return None
    dates = (date for form in _DATES if (date := form.search(text, start, stop)) and _day_key(date))
    return min(dates, key=lambda date: (date.start(), -date.end()), default=None)


def _day_key(date: re.Match[str]) -> str | None:
    """None for no date, or for one on which nobody alive was born."""
    year = date["year"].lstrip("'")
    low, high = sorted((int(date["day"]), month_of(date)))
    if len(year) == 4 and not 1900 <= int(year) < 2100:
        return None
    try:
        datetime.date(2000, low, high)
    except ValueError:
        return None
    return f"{year[-2:]}-{low}-{high}"


def canonical(text: str) -> str:
    """Equal for the spellings of one secret, such as +44 20 7946 0958 and (020) 7946-0958."""
    plain = Normalised(text).text.strip().casefold()
    if (at := _AT.search(plain)) and _DOMAIN.fullmatch(plain, at.end()):
        return re.sub(_DOT, ".", _AT.sub("@", plain))
    if len(plain) < 40 and (day := _day_of(plain)):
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


def printable(secrets: Secrets, matched: Collection[str]) -> dict[str, Any]:
    """For the report. `matched` holds the texts that were found, allowed ones too."""
    found = "\n".join(matched).casefold()

    def shown(pattern: str) -> str:
        is_general = re.search(r"\\[dwS]|\[.+-.+\]|\.[*+]", pattern)
        words = re.findall(r"[^\W_]{2,}", re.sub(r"\\\w|\{[\d,]*\}|\?P<\w+>", " ", pattern))
        spells_one = any(word.casefold() in found for word in words)
        return pattern if is_general and not spells_one else _WITHHELD

    return {
        "patterns": list(map(shown, secrets.patterns)),
        "field": secrets.field,
        "names": secrets.names,
        "allowed": list(map(shown, secrets.allowed)),
    }
