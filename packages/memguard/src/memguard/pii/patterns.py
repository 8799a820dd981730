"""Secrets that have a recognisable form. Every repeat is bounded, so matching is linear."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple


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

_ALONE, _END = r"(?<!\w)(?<!\d[.-])", r"(?!\w)(?![.-]\d)"
_LATIN = r"A-Za-z\u00c0-\u024f"
_THEN = r"(?:\s?(?:number|no\.?|num|#|id|code))?(?:\s(?:is|was|at|on))?[\s:=#\"']{1,4}"
_DIGITS = r"\d(?:[ -]?\d)"

# Where two kinds match the same text, the earlier names it.
_BUILT_IN = {
    "key": [
        r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----\s{0,4}(?P<secret>[\w+/=\s\\]{16,8000}[\w=])",
        r"(?<![\w-])(?:[sprw]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|hf_|AIza|npm_)"
        r"(?=[\w-]{0,200}[A-Z\d])[\w-]{16,200}",
        r"\b(?:AKIA|ASIA)[A-Z\d]{16}\b",
        r"\beyJ[\w-]{8,2000}\.[\w-]{8,4000}\.[\w-]{8,2000}",
        r"\b[a-z]{2,12}://[^\s:/@]{1,64}:(?P<secret>[^\s@/]{3,128})@",
        rf"(?i)(?<![a-z])(?:password|passwd|passcode|passphrase|secret|token|api[ _-]?key|bearer)"
        rf"{_THEN}(?P<secret>(?=[^\s\"']{{0,200}}\d)[^\s\"'<]{{3,200}}[^\s\"'<>.,;:)])",
        r"(?<![\w+/.-])(?=[A-Za-z]{0,200}\d)(?=\d{0,200}[A-Za-z])[A-Za-z\d]{28,200}={0,2}(?![\w@])",
    ],
    "email": [
        rf"(?<![{_LATIN}\w.+%-])[{_LATIN}\w.+%-]{{1,64}}@(?:[{_LATIN}\d-]{{1,63}}\.){{1,7}}"
        rf"[{_LATIN}]{{2,24}}"
    ],
    "card": [
        rf"{_ALONE}\d{{4}}(?:[ -]\d{{4}}){{3}}{_END}",
        rf"{_ALONE}3\d{{3}}[ -]\d{{6}}[ -]\d{{4,5}}{_END}",
        rf"{_ALONE}[2-6]\d{{14,15}}{_END}",
    ],
    "phone": [
        rf"(?<![\w+])\+\d(?:[ .()-]{{0,2}}\d){{7,14}}{_END}",
        rf"{_ALONE}(?:1[ .-])?(?:\(\d{{3}}\) ?|\d{{3}}[ .-])\d{{3}}[ .-]\d{{4}}{_END}",
        rf"{_ALONE}\(?0\d{{1,4}}\)?[ /-]\d(?:[ -]?\d){{6,8}}{_END}",
        rf"(?i)\b(?:phone|tel|telephone|mobile|cell|fax|call(?: me| us)?)\.?{_THEN}"
        rf"(?P<secret>{_DIGITS}{{6,14}}){_END}",
    ],
    "id": [
        rf"{_ALONE}\d{{3}}[ -]\d{{2}}[ -]\d{{4}}{_END}",
        r"\b[A-Z]{2}\d{2}(?: ?[A-Z\d]{4}){2,7}(?: ?\d{1,3})?\b(?<=\d)",
        r"\b[A-Z]{2} ?\d{2} ?\d{2} ?\d{2} ?[A-D]\b",
        r"(?i)\b(?:id|mrn|ssn|nhs|pin|cvv|account|passport|licen[cs]e|policy|member(?:ship)?|"
        r"medical record|insurance|(?:patient|record|access|security|customer)(?= ?(?:n[ou]|#|id|"
        rf"code)))(?:{_THEN})(?P<secret>[a-z]{{0,4}}-?\d(?:[ -]?\d){{3,24}}[a-z]{{0,2}})\b",
    ],
    "number": [rf"{_ALONE}\d{{9,30}}{_END}"],
}
# ASCII, or a Chinese character beside a number would make it part of a word.
_COMPILED = [
    (kind, re.compile(pattern, re.ASCII))
    for kind, patterns in _BUILT_IN.items()
    for pattern in patterns
]
_ESCAPE = re.compile(r"\\(?:[nrt]|u[\da-fA-F]{4})\Z")


def matches(text: str, own_patterns: Sequence[str] = ()) -> Iterator[Match]:
    own = [(f"pattern {at}", re.compile(pattern)) for at, pattern in enumerate(own_patterns, 1)]
    for kind, pattern in own + _COMPILED:
        for found in pattern.finditer(text):
            has_group = "secret" in pattern.groupindex and found["secret"] is not None
            yield Match(kind, *found.span("secret" if has_group else 0))


def canonical(text: str) -> str:
    """Equal for the spellings of one secret."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return "".join(filter(str.isalnum, folded)) or folded


def occurrences(text: str, secret: str, before: int | None = None) -> Iterator[int]:
    """Where `secret` stands alone in `text`, from the last to the first."""
    stop = len(text) if before is None else before
    while (start := text.rfind(secret, 0, stop)) >= 0:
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
