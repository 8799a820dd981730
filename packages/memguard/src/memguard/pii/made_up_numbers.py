"""Made-up phone, card and ID numbers, IP addresses and dates of birth.

The makers follow the rules in `made_up_words`. Each result is detected as what it replaces.
"""

import calendar
import ipaddress
import re
import string
from collections.abc import Sequence
from random import Random

import phonenumbers

from memguard.pii import numbers
from memguard.pii.detectors import as_date, month_of
from memguard.pii.made_up_words import Piece, cased, code, digits, ordinal_ending
from memguard.pii.normalising import Normalised
from memguard.pii.wordlists import MONTHS

# How the national numbers open that each regulator keeps for films and books, and their length.
_DRAMA = {
    33: (9, "19900 26191 35301 46571 53649 63998"),
    44: (10, "7700900 1632960 2079460 2896496 2920180 1134960 1144960 1154960 1164960 1174960"),
    49: (10, "3023125 6990009 4066969 2214710 8999998"),
    61: (9, "25550 27010 35550 37010 75550 77010 85550 87010"),
}
# How the numbers open that payment processors give out for tests, by their length.
_TEST_CARDS = {14: "305693 385200 362272", 15: "378282 371449 378734"}
_OTHER_TEST_CARDS = "411111 424242 401288 400005 555555 510510 520082 222300 601111 356600"
_DOCUMENTATION = ("192.0.2", "198.51.100", "203.0.113")
_PRIVATE = re.compile(r"10\.|192\.168\.|172\.(?:1[6-9]|2\d|3[01])\.")
_OCTETS = {1: (2, 9), 2: (32, 99)}
_EXTENSION = re.compile(rf"{numbers.EXTENSION}\Z")
_IBAN = re.compile(r"[A-Za-z]{2}\d\d(?:[ -]?[A-Za-z\d]){11,30}")
_NATIONAL_INSURANCE = re.compile(r"[A-Z]{2} ?\d\d ?\d\d ?\d\d ?[A-D]")
_SOCIAL_SECURITY = re.compile(r"\d{3}\D{1,3}\d\d\D{1,3}\d{4}|\d{9}")
_DAY_ENDING = re.compile(r"(?i)(?:st|nd|rd|th|er|o)(?![a-z])")
_TRIES = 40


def _over(places: Sequence[int], signs: str) -> list[Piece]:
    """The signs, over the last of the places."""
    last = places[len(places) - len(signs) :]
    return [Piece(at, at + 1, sign) for at, sign in zip(last, signs, strict=True)]


def _digit_places(text: str) -> list[int]:
    return [at for at, sign in enumerate(text) if sign.isdecimal()]


def written(text: str, pieces: Sequence[Piece]) -> str:
    parts, done = [], 0
    for start, stop, new in sorted(pieces):
        parts += [text[done:start], new]
        done = stop
    return "".join(parts) + text[done:]


def _any_digits(count: int, rng: Random) -> str:
    return "".join(rng.choices(string.digits, k=count))


def extension_start(text: str) -> int:
    return found.start() if (found := _EXTENSION.search(text)) else len(text)


def phone(text: str, rng: Random, reserved: bool) -> list[Piece]:
    """The country's code and the 0 that is dialled in its place stay."""
    end = extension_start(text)
    number, places = text[:end], _digit_places(text[:end])
    country, size = _country_and_size(number)
    pieces: list[Piece] = []
    for _ in range(_TRIES if size else 0):
        national, is_sure = _national(country, size, number, rng, reserved)
        pieces = _over(places, national)
        if is_sure or _is_in_use(written(number, pieces), country):
            break
    extension = [at for at in _digit_places(text) if at >= end]
    return pieces + _over(extension, digits(len(extension), rng))


def _country_and_size(number: str) -> tuple[int | None, int]:
    """The country that the layout shows, and how many digits the national number has."""
    every = re.sub(r"\D", "", number)
    if re.match(r"\(?(?:\+|00) ?\(?[1-9]", number):
        every = every.lstrip("0")
        for length in (1, 2, 3):
            if int(every[:length]) in phonenumbers.COUNTRY_CODE_TO_REGION_CODE:
                return int(every[:length]), len(every[length:].removeprefix("0"))
    if len(every) > 8 and every[0] == "0":
        in_pairs = re.fullmatch(r"\d\d(?:\D\d\d){4}", number)
        return 33 if in_pairs else 44 if len(every) == 11 else None, len(every) - 1
    if len(every) == 11 and every[0] == "1" and not number[1:3].isdigit():
        return 1, 10
    return 1 if len(every) in (7, 10) else None, len(every)


def _national(
    country: int | None, size: int, number: str, rng: Random, reserved: bool
) -> tuple[str, bool]:
    """The digits, and whether they need no check."""
    if country == 1 and size in (7, 10):
        area = f"{rng.randint(2, 9)}{rng.randint(0, 8)}{rng.randint(0, 9)}"[: size - 7]
        line = f"5550{rng.randint(100, 199)}" if reserved else str(rng.randint(2000000, 9999999))
        return area + line, size == 7
    length, listed = _DRAMA.get(country or 0, (0, ""))
    if not reserved or size != length:
        return digits(size, rng), size < 8
    openings = listed.split()
    if country == 44:  # the grouping shows how long the area's code is
        groups = [group for group in re.findall(r"[1-9]\d*", number) if group != "44"]
        by_length = {2: openings[2:5], 3: openings[5:], 4: openings[:2]}
        openings = by_length.get(len(groups[0]) if groups else 0, openings)
    opening = rng.choice(openings)
    return opening + _any_digits(size - len(opening), rng), True


def _is_in_use(number: str, country: int | None) -> bool:
    if parsed := numbers.international(number):
        return phonenumbers.is_valid_number(parsed)
    groups = re.findall(r"\d+", number)
    if country == 1:
        national = int("".join(groups)[-10:])
        return phonenumbers.is_valid_number(phonenumbers.PhoneNumber(1, national))
    if len(groups) == 1:
        return len(groups[0]) > 15 or bool(numbers.readings(groups[0]))
    return numbers.is_phone(number, groups)


def card(text: str, rng: Random, reserved: bool) -> list[Piece]:
    """A look-alike keeps the network, which the first digit or two name."""
    places = _digit_places(text)
    if len(places) < 12:
        return []
    if reserved:
        openings = _TEST_CARDS.get(len(places), _OTHER_TEST_CARDS).split()
        opening = rng.choice(openings if 14 <= len(places) <= 16 else openings[:4])
    else:
        opening = "".join(text[at] for at in places[: 1 if text[places[0]] == "4" else 2])
    body = opening + _any_digits(len(places) - len(opening) - 1, rng)
    return _over(places, next(body + d for d in string.digits if numbers.passes_luhn(body + d)))


def identifier(text: str, rng: Random, reserved: bool) -> list[Piece]:
    if _IBAN.fullmatch(text) and text[:2].upper() in phonenumbers.SUPPORTED_REGIONS:
        return _iban(text, rng)
    places = _digit_places(text)
    if _SOCIAL_SECURITY.fullmatch(text) and (reserved or not text.isdigit()):
        # No social security number opens with 9, and no taxpayer's number has a group under 50.
        area = rng.randint(900, 999) if reserved else rng.randint(1, 665)
        group = rng.randint(1, 49 if reserved else 99)
        return _over(places, f"{area:03}{group:02}{rng.randint(1, 9999):04}")
    if _NATIONAL_INSURANCE.fullmatch(text):
        issued = "ABCEGHJKLMNPRSTWXYZ"
        opening = rng.choice("DFIQUV" if reserved else issued) + rng.choice(issued)
        signs = opening + _any_digits(6, rng) + rng.choice("ABCD")
        return _over([0, 1, *places, len(text) - 1], signs)
    return code(text, rng, reserved)


def _iban(text: str, rng: Random) -> list[Piece]:
    places = [at for at, sign in enumerate(text) if sign.isalnum()]
    # With a letter beyond F, it is not taken for a hash.
    sorts = (string.digits if text[at].isdigit() else "GHKLMNRSTW" for at in places[4:])
    account = cased("".join(map(rng.choice, sorts)), text)
    number = int("".join(str(int(sign, 36)) for sign in f"{account}{text[:2]}00"))
    return _over(places, f"{98 - number % 97:02}{account}")


def ip_address(text: str, rng: Random, reserved: bool) -> list[Piece]:
    """A look-alike of an address in a private network stays in that network."""
    if re.fullmatch(r"(?i)[\da-f]+(?::[\da-f]*){2,}", text):
        return _ipv6_address(text, rng, reserved)
    if not re.fullmatch(r"\d+(?:\.\d+){3}", text):
        return []
    if reserved:
        return [Piece(0, len(text), f"{rng.choice(_DOCUMENTATION)}.{rng.randint(2, 254)}")]
    network = private[0] if (private := _PRIVATE.match(text)) else ""
    ranges = [_OCTETS.get(len(octet), (100, 254)) for octet in text[len(network) :].split(".")]
    for _ in range(_TRIES):
        new = network + ".".join(str(rng.randint(*ends)) for ends in ranges)
        address = ipaddress.ip_address(new)
        if private or (address.is_global and not address.is_multicast):
            break
    return [Piece(0, len(text), new)]


def _ipv6_address(text: str, rng: Random, reserved: bool) -> list[Piece]:
    def drawn(group: re.Match[str]) -> str:
        return "".join(rng.choices("0123456789abcdef", k=4 if reserved else len(group[0])))

    first, _, rest = text.partition(":")
    rest = re.sub(r"\w+", drawn, rest)
    new = "2001:db8:" + re.sub(r"^\w+:", "", rest) if reserved else f"{first}:{rest}"
    return [Piece(0, len(text), new.upper() if text.isupper() else new)]


def birthdate(text: str, rng: Random, reserved: bool) -> list[Piece]:
    """The year stays, so that an age beside it stays true."""
    if not (date := as_date(text)):
        return []
    month = rng.randint(1, 12)
    day = rng.randint(1, calendar.monthrange(2001, month)[1])  # no 29 February
    if not is_ambiguous(date):
        return _dated(date, day, month)
    if reserved or max(int(date["day"]), month_of(date)) <= 12:
        # A date in either order, so nothing shows whether the real day was above 12.
        return _dated(date, rng.randint(1, 12), month)
    return _dated(date, *((month, day) if month_of(date) > 12 else (day, month)))


def is_ambiguous(date: re.Match[str]) -> bool:
    """Whether its layout leaves open which number is the month."""
    return date["month"].isdigit() and date.start("year") > date.start("month")


def same_birthdate(text: str, old: str, new: str) -> list[Piece]:
    """`old` became `new`. What does `text`, another spelling of it, become?"""
    date, before, after = (as_date(Normalised(spelt).text) for spelt in (text, old, new))
    if not (date and before and after):
        return []
    day, month = int(after["day"]), month_of(after)
    if int(date["day"]) != int(before["day"]) and (is_ambiguous(date) or day <= 12):
        day, month = month, day
    return _dated(date, day, month)


def _dated(date: re.Match[str], day: int, month: int) -> list[Piece]:
    in_twos = len(date["day"]) == len(date["month"]) == 2
    width = 2 if in_twos or "0" in (date["day"][0], date["month"][0]) else 1
    start, stop = date.span("day")
    ending = found[0] if (found := _DAY_ENDING.match(date.string, stop)) else ""
    is_english = ending.lower() in ("st", "nd", "rd", "th")
    new_day = f"{day:0{width}}" + (cased(ordinal_ending(day), ending) if is_english else "")
    new_month = f"{month:0{width}}" if date["month"].isdigit() else _month_name(date, month)
    return [Piece(start, stop + len(ending), new_day), Piece(*date.span("month"), new_month)]


def _month_name(date: re.Match[str], month: int) -> str:
    old, text = date["month"], date.string
    # Languages share some names, and then the layout decides.
    likely = ("es", "pt") if " de " in text else ("de",) if re.match(r"\d+\. ", text) else ()
    spelt = {
        language: Normalised(MONTHS[language][month_of(date) - 1]).text
        for language in (*likely, *MONTHS)
    }
    whole = [language for language, name in spelt.items() if name == old.lower()]
    short = [language for language, name in spelt.items() if name.startswith(old.lower())]
    new = MONTHS[[*whole, *short, "en"][0]][month - 1]
    is_short = not whole or (len(old) == 3 and "-" in text)
    return cased(new[: 4 if new.startswith("jui") else 3] if is_short else new, old)
