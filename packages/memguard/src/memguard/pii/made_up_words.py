"""Made-up words, codes, e-mail addresses and keys, and the parts of names and street addresses.

A maker is given a secret in its plain spelling, and returns the pieces to change in it. It may look
at the secret's form, and never at its value. With `reserved`, not even a word's length counts.
"""

import functools
import itertools
import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from memguard.pii import addresses
from memguard.pii.wordlists import FAMILY, GIVEN, STATES, STREETS, TOWNS, WORDS


class Piece(NamedTuple):
    start: int
    stop: int
    text: str


class Part(NamedTuple):
    """What is made up as one: a whole secret, or a word of a name or an address."""

    role: str
    start: int
    stop: int


# With the vowel signs of the scripts that have them.
_LETTER = r"(?:[^\W\d_]|[\u05b0-\u05bd\u064b-\u065f\u0900-\u0963\u0981-\u0e4e])"
_RUN = re.compile(rf"(?:{_LETTER}|\d)+")
_SYLLABLES = re.compile(rf"\d+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|{_LETTER}+")
_NAME_WORD = re.compile(rf"(?:{_LETTER}|\d)+(?:'(?!s\b){_LETTER}+)?(?P<owns>'s\b)?")
_SCRIPTS = {
    "CJK": range(0x4E00, 0x9FA6),
    "HANGUL": range(0xAC00, 0xD7A4),
    "CYRILLIC": range(0x430, 0x450),
    "GREEK": range(0x3B1, 0x3CA),
}
_HEXADECIMAL = re.compile(r"[\W_\da-f]+|[\W_\dA-F]+")
_LISTS = {"given": GIVEN, "family": FAMILY, "street": STREETS, "town": TOWNS, "word": WORDS}

# These say what sort of code follows, and nothing of whose it is.
_TAG = re.compile(
    r"(?i:mrn|ssn|nhs|npi|ein|dni|nie|nif|cpf|bsn|id|no|nr|pin|acc|acct|emp|pat|pt|cus|cust|usr"
    r"|user|mem|mbr|pol|ord|inv|ref|case|tkt)(?:[-_ #:]+(?=[A-Z]*\d)|(?=\d{4}))"
)
_VENDOR = re.compile(
    r"[sprw]k[-_](?:(?:live|test|proj|ant|api\d\d|admin|svcacct|or|v1)[-_])*|gh[pousr]_|github_pat_"
    r"|glpat-|xox[abprs]-|hf_|AIza|npm_|AKIA|ASIA|eyJ"
)
SPELT_OUT = re.compile(r"(?i)[\[(](?:at|dot)[\])]")
_AT = re.compile(r"(?i)@|[\[(]at[\])]")
_PROVIDERS = re.compile(
    r"(?i)(?:gmail|googlemail|yahoo|hotmail|outlook|live|msn|icloud|me|aol|proton|protonmail|gmx"
    r"|web|mail|yandex|qq|163|zoho|fastmail|comcast|example)"
)
_SUFFIXES = re.compile(r"(?i)com?|org|net|ac|edu|gov|nhs|example")

TITLE = re.compile(r"(?i)mr|mrs|ms|mx|miss|dr|prof|sir|dame|rev|herr|frau|mme|sra?|jr|ii|iii")
_PARTICLE = re.compile(
    r"de[lnrs]?|della|dei|degli|di|d[ao]s?|du|l[aeo]s?|el|al|v[ao]n|bin|of|the|and|bis|ter"
)
_UNIT = re.compile(
    r"(?i:apt|apartment|suite|ste|unit|flat|floor|room|piso|app?to|post|office|box|postfach|postbus"
    r"|p|o|po|psc|[adf]po|a[aep]|us(?:s|ns|nv|cgc)|n[or]|[ns]?[ew]|[ns])"
)
_ORDINAL = re.compile(r"(?i)\d+(?:st|nd|rd|th)")
_JOINED = re.compile(rf"(?P<name>.{{3,}}?){addresses.ENDING}")


def cased(new: str, like: str) -> str:
    if like.isupper():
        return new.upper()
    return new.capitalize() if like[:1].isupper() else new.lower()


def ordinal_ending(number: int) -> str:
    return "th" if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")


def digits(count: int, rng: Random) -> str:
    """The first is not 0, so that a number in JSON stays one."""
    return "".join(
        rng.choices("123456789", k=min(count, 1)) + rng.choices(string.digits, k=count - 1)
    )


def code(text: str, rng: Random, reserved: bool) -> list[Piece]:
    """A digit for each digit, and a letter for each letter."""
    tag = _TAG.match(text)
    pieces = []
    for run in _SYLLABLES.finditer(text, tag.end() if tag else 0):
        new = _number(run[0], rng, reserved) if run[0].isdecimal() else _letters(run[0], rng)
        pieces.append(Piece(*run.span(), new))
    return pieces


def _number(like: str, rng: Random, reserved: bool) -> str:
    # A look-alike without the padding would stand out.
    padding = 0 if reserved else len(like) - len(like.lstrip("0") or "0")
    return "0" * padding + digits(len(like) - padding, rng)


def _letters(like: str, rng: Random) -> str:
    new = (rng.choice(_alphabet(letter.lower()[0])) for letter in like)
    return "".join(n.upper()[0] if old.isupper() else n for n, old in zip(new, like, strict=True))


@functools.lru_cache(maxsize=4096)
def _alphabet(letter: str) -> Sequence[str]:
    script = _script(letter)
    if script == "LATIN" or not letter.isalpha():
        return string.ascii_lowercase
    return _letters_of(script, 0 if script in _SCRIPTS else ord(letter) & ~0x7F) or letter


@functools.cache
def _letters_of(script: str, block: int) -> str:
    signs = map(chr, _SCRIPTS.get(script, range(block, block + 0x80)))
    return "".join(s for s in signs if s.isalpha() and not s.isupper() and _script(s) == script)


def _script(letter: str) -> str:
    return unicodedata.name(letter, "LATIN").split()[0]


def word(role: str, text: str, rng: Random, reserved: bool) -> list[Piece]:
    """A given name, a family name, a street's name, a town, or any word."""
    return [Piece(0, len(text), _word(_LISTS[role], text, rng, reserved))]


def _word(listed: Sequence[str], like: str, rng: Random, reserved: bool) -> str:
    if len(like) == 1 or _script(like[0]) not in ("LATIN", "DIGIT"):
        return _letters(like, rng)
    if reserved:
        return cased(rng.choice(listed), like)
    # A longer text is a less likely one, so the length is kept, to within a letter. Real names
    # have a long tail, for which those that are spliced from two stand in.
    near = [new for new in rng.choices(listed, k=12) if abs(len(new) - len(like)) < 2]
    return cased(near[0] if near and rng.random() < 0.7 else _coined(listed, len(like), rng), like)


def _coined(listed: Sequence[str], length: int, rng: Random) -> str:
    """The start of one word and the end of another, joined at a vowel."""
    if length > 9:
        first = rng.choice(listed)[: length - 3]
        return first + _coined(listed, length - len(first), rng)

    def spliced() -> str:
        head, tail = (re.split("(?<=[^aeiou])(?=[aeiou])", w) for w in rng.choices(listed, k=2))
        return "".join(head[: rng.randint(1, len(head))] + tail[-rng.randint(1, 2) :])

    return min((spliced() for _ in range(6)), key=lambda new: abs(len(new) - length))


@functools.cache
def _pair_odds() -> dict[str, float]:
    """For two letters, the log of how much likelier the second follows in a word than by chance."""
    words = (f" {word}" for listed in _LISTS.values() for word in listed)
    pairs = Counter(a + b for word in words for a, b in itertools.pairwise(word))
    odds: dict[str, float] = {}
    for first in " " + string.ascii_lowercase:
        counts = {first + second: pairs[first + second] + 0.5 for second in string.ascii_lowercase}
        odds |= {pair: math.log(26 * n / sum(counts.values())) for pair, n in counts.items()}
    return odds


def _is_wordlike(letters: str) -> bool:
    pairs = itertools.pairwise(" " + letters.lower())
    return len(letters) > 2 and sum(_pair_odds().get(a + b, 0) for a, b in pairs) > -1


def _loose_word(listed: Sequence[str], like: str, rng: Random, reserved: bool) -> str:
    """For letters that may be a word or a random string. Which they are is part of the value."""
    if like.isdecimal():
        return _number(like, rng, reserved)
    if not reserved:
        return _word(listed, like, rng, reserved) if _is_wordlike(like) else _letters(like, rng)
    if rng.random() < 0.8:
        return _word(listed, like * 2, rng, reserved)
    return cased(_letters(like[0] * rng.randint(3, 9), rng), like)


def _is_random(run: str, shortest: int) -> bool:
    """Whether letters and digits, or the two cases, alternate as in a key."""
    changes = len(_SYLLABLES.findall(run)) - 1
    return run.isascii() and len(run) >= shortest and changes >= max(3, len(run) / 5)


def _random(like: str, whole: str, rng: Random) -> str:
    """From the alphabet of `whole`. Where its digits and capitals stand is part of its value."""
    sorts = [string.digits, string.ascii_lowercase, string.ascii_uppercase]
    if _HEXADECIMAL.fullmatch(whole):
        sorts = [string.digits, "abcdef", "ABCDEF"]
    sorts = [sort for sort in sorts if not set(sort).isdisjoint(whole)] or sorts
    new = [*map(rng.choice, sorts), *rng.choices("".join(sorts), k=len(like))][: len(like)]
    rng.shuffle(new)
    return "".join(new)


def shape(text: str, rng: Random, reserved: bool, *, shortest_key: int = 12) -> list[Piece]:
    """Any text: words for words, digits for digits, and random signs for random ones."""
    tag, pieces = _TAG.match(text), []
    is_hash = _HEXADECIMAL.fullmatch(text) and _is_random(text, 8)
    for run in _RUN.finditer(text, tag.end() if tag else 0):
        if is_hash or _is_random(run[0], shortest_key):
            pieces.append(Piece(*run.span(), _random(run[0], text, rng)))
            continue
        for found in _SYLLABLES.finditer(text, *run.span()):
            like = found[0]
            if like.isupper() and (len(like) < 5 or re.search(r"\d", text)):
                new = _letters(like, rng)
            else:
                new = _loose_word(WORDS, like, rng, reserved)
            pieces.append(Piece(*found.span(), new))
    return pieces or [Piece(0, len(text), "".join(rng.choices("#*+~=", k=len(text))))]


def unknown(text: str, rng: Random, reserved: bool) -> list[Piece]:
    """Of no known kind. A code keeps its length, so that it still fits the user's pattern."""
    is_code = re.search(r"\d", text) and " " not in text and not _is_random(text, 12)
    return (code if is_code and reserved else shape)(text, rng, reserved)


def key(text: str, rng: Random, reserved: bool) -> list[Piece]:
    """A vendor's prefix stays. A password is treated as any text is."""
    vendor = _VENDOR.match(text) if len(text) >= 19 else None
    if not vendor and not (len(text) >= 32 and re.search(r"[A-Za-z\d]{24}", text)):
        return shape(text, rng, reserved, shortest_key=6)
    start = vendor.end() if vendor else 0
    whole = text[start:] + "0" * text.startswith(("AKIA", "ASIA"))
    runs = _RUN.finditer(text, start)
    return [Piece(*run.span(), _random(run[0], whole, rng)) for run in runs]


def email(text: str, rng: Random, reserved: bool) -> list[Piece]:
    if not (at := _AT.search(text)):
        return []
    pieces = []
    lists = itertools.chain([GIVEN, FAMILY], itertools.repeat(WORDS))
    for run in _RUN.finditer(text, 0, at.start()):
        if _is_random(run[0], 6):
            pieces.append(Piece(*run.span(), _random(run[0], run[0], rng)))
            continue
        for found in _SYLLABLES.finditer(text, *run.span()):
            listed = next(lists) if found[0].isalpha() else WORDS
            if reserved and run.end() - run.start() == at.start():
                listed = rng.choice((GIVEN, FAMILY, WORDS))
            pieces.append(Piece(*found.span(), _loose_word(listed, found[0], rng, reserved)))
    bare = SPELT_OUT.sub(lambda found: "." * len(found[0]), text)
    labels = [*re.compile(r"[^\s.]+").finditer(bare, at.end())]
    if len(labels) < 2:
        return []
    if not reserved:
        return pieces + _likely_domain(labels, rng)
    for label, new in zip(labels, _reserved_domain(len(labels), rng), strict=True):
        pieces.append(Piece(*label.span(), cased(new, label[0])))
    return pieces


def _reserved_domain(count: int, rng: Random) -> list[str]:
    """The names that RFC 2606 sets aside, and names under them."""
    words = [rng.choice(rng.choice((WORDS, FAMILY))) for _ in range(count)]
    style, ending = rng.random(), rng.choice(("com", "org", "net"))
    if style < 0.25:
        return [*words[1:], rng.choice(("example", "test"))]
    return [*words[2:], f"{words[0]}.example" if style < 0.6 else "example", ending]


def _likely_domain(labels: Sequence[re.Match[str]], rng: Random) -> list[Piece]:
    """A provider that millions share is part of the form, and so is an ending such as .co.uk."""
    return [
        Piece(label.start() + start, label.start() + stop, new)
        for label in labels[:-1]
        if not _PROVIDERS.fullmatch(label[0]) and not _SUFFIXES.fullmatch(label[0])
        for start, stop, new in shape(label[0], rng, False)
    ]


def state(text: str, rng: Random, reserved: bool) -> list[Piece]:
    return [Piece(0, len(text), cased(rng.choice(STATES), text))]


def ordinal(text: str, rng: Random, reserved: bool) -> list[Piece]:
    number = digits(len(text) - 2, rng)
    return [Piece(0, len(text), number + cased(ordinal_ending(int(number[-2:])), text[-2:]))]


def name_parts(text: str) -> Iterator[Part]:
    """Titles and words such as "van" stay."""
    words = [*_NAME_WORD.finditer(text)]
    names = [w for w in words if not TITLE.fullmatch(w[0]) and not _PARTICLE.fullmatch(w[0])]
    names = names or words
    for name in names:
        is_family = name is names[0] if "," in text else name is names[-1] and name is not words[0]
        role = "code" if re.search(r"\d", name[0]) else "family" if is_family else "given"
        yield Part(role, name.start(), name.start("owns") if name["owns"] else name.end())


def address_parts(text: str) -> Iterator[Part]:
    """Words such as Road and Flat stay."""
    words = [*_NAME_WORD.finditer(text)]
    sort = _sort_of_street(text, words)
    in_town = False
    for at, found in enumerate(words):
        (start, stop), written = found.span(), found[0]
        gap = text[words[at - 1].end() : start] if at else ""
        if sort is not None and at > sort.at:
            in_town |= sort.follows_name or gap.strip(" .'/-") != "" or written[0].isdigit()
        before_zip = re.match(r",? \d{5}\b", text[stop : stop + 8])
        if len(written) == 2 and written.upper() in STATES and before_zip:
            yield Part("state", start, stop)
        elif re.search(r"\d", written):
            yield Part("ordinal" if _ORDINAL.fullmatch(written) else "code", start, stop)
        elif not in_town and (joined := _JOINED.fullmatch(written)):
            yield Part("street", start, start + joined.end("name"))
            in_town = True
        elif not (sort and at == sort.at) and not _stays(written):
            yield Part("town" if in_town else "street", start, stop)


def _stays(written: str) -> bool:
    return bool(_UNIT.fullmatch(written) or _PARTICLE.fullmatch(written))


class _Sort(NamedTuple):
    at: int
    follows_name: bool


def _sort_of_street(text: str, words: Sequence[re.Match[str]]) -> _Sort | None:
    """The one word that says what sort of street it is. In Park Road, Park is the name."""
    for pattern, follows_name in (
        (f"{addresses.STREET}|{addresses.AFTER_NAME}", True),
        (f"{addresses.BEFORE_NAME}|Via", False),
        (addresses.LIKELY, True),
        (addresses.POSSIBLE, True),
    ):
        for at, found in enumerate(words):
            name = words[at - 1 : at] if follows_name else words[at + 1 : at + 2]
            spellings = (found[0], text[found.start() : found.end() + 1])
            has_name = name and not name[0][0].isdigit()
            if has_name and any(re.fullmatch(pattern, spelling) for spelling in spellings):
                return _Sort(at, follows_name)
    return None
