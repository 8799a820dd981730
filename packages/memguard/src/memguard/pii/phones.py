"""Telling phone numbers from other digits, by `phonenumbers`' numbering plans."""

import re

import phonenumbers

# A number without its country's code is tried in these. All 245 would accept any digits.
_REGIONS = (
    *("US", "GB", "DE", "FR", "ES", "IT", "BR", "IN", "AU", "JP", "CN", "NL", "BE"),
    *("CH", "AT", "SE", "PL", "PT", "MX", "RU", "TR", "ZA", "KR", "IE", "NZ"),
)
_CODES = [phonenumbers.country_code_for_region(region) for region in _REGIONS]
_TRUNK_CODES = [
    code
    for region, code in zip(_REGIONS, _CODES, strict=True)
    if phonenumbers.ndd_prefix_for_region(region, True) == "0"
]

COUNTRIES = phonenumbers.SUPPORTED_REGIONS
EXTENSION = r"(?i:,? ?(?:x|ext\.?|extension) ?\d{1,6})"
_AREA_CODE = re.compile(r"\((?!19\d\d|20\d\d)\d{2,5}\)[ -]?\d")


def international(written: str) -> phonenumbers.PhoneNumber | None:
    """The number, if it opens with + or 00 and has a length that its country uses."""
    if not re.match(r"\(?(?:\+|00) ?[1-9]", written):
        return None
    try:
        number = phonenumbers.parse("+" + written.lstrip("(+0 "))
    except phonenumbers.NumberParseException:
        return None
    return number if phonenumbers.is_possible_number(number) else None


def national_digits(written: str) -> str:
    """Without the country's code or the digit that is dialled in its place."""
    number = international(written)
    digits = str(number.national_number) if number else re.sub(r"\D", "", written)
    return re.sub(r"^(?:0(?=\d{8})|1(?=\d{10}$))", "", digits)


def is_phone(written: str, groups: list[str]) -> bool:
    """Whether the digits and their grouping show it, with no word to say so."""
    digits = "".join(groups)
    if number := international(written):
        if written[0] == "0":
            return len(groups) > 1 and phonenumbers.is_valid_number(number)
        return len(groups) > 2 or phonenumbers.is_valid_number(number)
    if not 8 <= len(digits) <= 13 or min(map(len, groups[1:]), default=0) < 2:
        return False
    if _AREA_CODE.match(written):
        return is_valid(digits)
    if len(digits) < 9:
        return False
    if digits[0] == "0":
        is_zip_code = [*map(len, groups)] == [5, 4]
        return len(groups[0]) > 1 and not is_zip_code and is_valid(digits)
    # Equal groups are as likely a list, and two groups a range.
    if len(groups) < 3 or " - " in written or len({*map(len, groups)}) == 1:
        return False
    return any(_groups_of(number) == groups for number in _readings(digits))


def is_valid(digits: str) -> bool:
    """Whether one of the countries could have given out this national number."""
    return any(map(phonenumbers.is_valid_number, _candidates(digits)))


def _readings(digits: str) -> list[phonenumbers.PhoneNumber]:
    return [number for number in _candidates(digits) if phonenumbers.is_valid_number(number)]


def _candidates(digits: str) -> list[phonenumbers.PhoneNumber]:
    codes = _TRUNK_CODES if digits[0] == "0" else _CODES
    return [phonenumbers.PhoneNumber(code, int(digits)) for code in codes]


def _groups_of(number: phonenumbers.PhoneNumber) -> list[str]:
    written = phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.NATIONAL)
    return re.findall(r"\d+", written)
