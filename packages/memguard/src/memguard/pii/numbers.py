"""Phone, card and ID numbers and IP addresses, told by their form and by their labels."""

import ipaddress
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import phonenumbers

from memguard.pii.arithmetic import arithmetic, is_in_word_problem

_Found = tuple[str, int, int]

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

EXTENSION = r"(?i:,? ?(?:x|ext\.?|extension) ?\d{1,6})"
_AREA_CODE = re.compile(r"\((?!19\d\d|20\d\d)\d{2,5}\)[ /-]?\d")

# ASCII, or a Chinese character beside a number would make it part of a word.
_RUN = re.compile(
    # A space ends what is already a whole number or date.
    r"(?=[+(\d])(?:(?:\d{7,}+|\d{3}-\d{4}|(?!\d++-\d++/)\d++(?:[-./]\d++){2,}+)(?= [+(\d])"
    r"|(?:\(?\+ ?\(?|\((?=[\d -]{1,6}\)))?\d++"
    r"(?:(?:\)[ ./-]?|[ .-]?\((?=\d{1,5}\))| ?[-/] ?|[ .])\d++(?!:\d))*+)",
    re.ASCII,
)
_EXTENSION = re.compile(rf"{EXTENSION}\b", re.ASCII)
_PREFIX = re.compile(r"(?<![\w-])[A-Za-z]{1,4}-?\Z", re.ASCII)
_SUFFIX = re.compile(r"-?[A-Z][A-Z\d]{0,11}\b|[a-z]{1,2}\b", re.ASCII)
_LETTER = re.compile(r"\w", re.ASCII)
_IN_PATH = re.compile(r"(?<=\w[/#-])", re.ASCII)
_NEXT_IN_LIST = re.compile(r" ?(?:[,;/]|,? ?(?:or|and)) ?")

_ALONE, _END, _GAP = r"(?<!\w)(?<!\d[.-])", r"(?!\w)(?![.-]\d)", r"(?: ?[-.]\s?|\s)"
# These forms are known even among other numbers, or across a line break.
_SHAPES = {
    "card": rf"\d{{4}}(?:{_GAP}\d{{4}}){{3}}|3\d{{3}}{_GAP}\d{{6}}{_GAP}\d{{4,5}}|\d{{15,16}}",
    "phone": rf"(?:(?:\+?1|001)[ .-]?)?(?:\(\d{{3}}\)[ -]?|\d{{3}}(?:{_GAP}|/))\d{{3}}{_GAP}\d{{4}}"
    rf"{EXTENSION}?",
    "id": rf"\d{{3}}{_GAP}\d\d{_GAP}\d{{4}}",
}
_ANY_SHAPE = "|".join(f"(?P<{kind}>{shape})" for kind, shape in _SHAPES.items())
_FORMS = re.compile(rf"(?=[+(\d]){_ALONE}(?:{_ANY_SHAPE}){_END}", re.ASCII)
_ROW_BEFORE, _ROW_AFTER = re.compile(r"(?<=\d\s)"), re.compile(r"\s[\d=]")
_IBAN = re.compile(r"\b[A-Za-z]{2}\d\d(?:[ -]?[A-Za-z\d]){11,30}", re.ASCII)
_PRINTED_IBAN = re.compile(r"[A-Z]{2}\d\d [A-Z\d]{4}(?: \d{4}){2,6}(?: \d{1,3})?")
_NATIONAL_INSURANCE = re.compile(r"\b[A-Z]{2} ?\d\d ?\d\d ?\d\d ?[A-D]\b", re.ASCII)
_IPV4 = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)", re.ASCII)
_IPV6 = re.compile(r"(?<![\w:.])[\da-fA-F]{1,4}(?::[\da-fA-F]{0,4}){3,7}(?![\w:]|\.\d)", re.ASCII)
# As in "torch==2.1.0.40" or "Chrome/120.0.60.71".
_AFTER_PACKAGE = re.compile(r"(?<=[=<>~]=|[a-z][/-])")
_MASK = re.compile(r"/([12]?\d|30)\b(?!/)")
# Every home and every tutorial has these, so they name nobody.
_HOME_NETWORKS = ("192.168.0.", "192.168.1.", "10.0.0.", "10.0.1.")
_RESOLVERS = ("208.67.222.222", "208.67.220.220")

_ISSUERS = re.compile(
    r"4\d{12}(?:\d{3}){0,2}|(?:5[0-8]|2[2-7]|35|6\d)\d{14}|3[47]\d{13}|3[0689]\d{12}|62\d{17}"
)
_YEAR, _DAY = r"(?:19|20)\d\d", r"[0-3]?\d"
_DATE_OR_AMOUNT = re.compile(
    rf"(?:{_YEAR}([-./ ]){_DAY}\1{_DAY}|{_DAY}([-./ ]){_DAY}\2{_YEAR}|\d\d?/\d\d?/\d\d)(?!\d).*"
    rf"|{_YEAR}(?: ?[-/ ] ?{_YEAR})+|\+?\d+\.\d+(?: ?[-/ ] ?[\d.]+)?"
    r"|\d+0 ?- ?\d+00|[1-9]\d?\d?(?:[ .]\d00)*(?:[ .]?000)+"
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:[ .]\d{3})+")
_TIMESTAMP = re.compile(rf"1\d{{9}}(?:\d{{3}}){{0,3}}|{_YEAR}[01]\d[0-3]\d(?:[0-5]\d){{2,3}}")
_SOCIAL_SECURITY = re.compile(r"\d{3}-\d\d-\d{4}")
_MOST_DIGITS = 30


def _table(**words: str) -> dict[str, str]:
    return {word: meaning for meaning, listed in words.items() for word in listed.split()}


# The words that say what a number is. Written without accents, as normalised text is.
_LABELS = _table(
    phone="""phone phones telephone tel ph mobile mob cell cellphone fax landline whatsapp hotline
        pager telefon telefono telefone telefoon telefonnummer telefoonnummer handy handynummer
        rufnummer movil celular cellulare portable telemovel tlf телефон тел 电话 手机 電話 携帯""",
    call="""call calls called calling caller callback phoned phoning telephoned ring rings rang
        ringing dial dialed dialled dialing dialling text texts texted texting message messages
        messaged messaging sms voicemail answering unreachable reach reached reachable contact
        contacted anrufen erreichbar llamar llamame appeler appelez joignable""",
    card="""card cards cc visa mastercard amex maestro discover karte kartennummer kreditkarte
        tarjeta carte carta cartao карта карты 卡号""",
    id="""mrn ssn nhs npi ein itin nino iban dni nie nif cpf bsn pesel aadhaar passport medicare
        medicaid kontonummer versichertennummer steuernummer pasaporte passeport 身份证""",
    account="account acct licence license konto cuenta compte conto conta",
    pin="pin cvv cvc otp passcode",
    reference="""order booking reference ref ticket tracking invoice confirmation reservation claim
        serial bestellnummer pedido commande""",
    ip="ip ips ipv addr host client server from",
    harmless="isbn issn doi pmid arxiv version v ver sha checksum crc sku ean upc",
    # Also everyday words, as in "call any time" or "updated to".
    technical="""release build section sections commit md hash timestamp ts time epoch created
        updated seed mod modulo port pid size shape bytes""",
)
_SURE_LABELS = ("phone", "card", "id", "account", "pin")
# These are labels only before "number", "ID" or the like.
_OWNERS = _table(
    id="""patient record chart member membership subscriber policy customer client insurance
        tax taxpayer employee staff student routing security national social
        personal identity identification health hospital
        voter account acct licence license my his her your""",
    phone="contact home work office direct desk best daytime evening emergency",
    pin="access verification secret door sort",
    reference="part model item product",
)
_NUMBER_WORDS = {"number", "numbers", "no", "num", "nr", "numero", "nummer", "id", "code"}
_FILLER = re.compile("is|was|are|s|it|at|on|to|me|us|him|her|them|new|now|back|ist|lautet|es|est|e")
_WORD = re.compile(
    "|".join([*(word for word in _LABELS if word > "\u3000"), "[A-Z]?[a-z]+|[A-Z]+(?![a-z])"])
    + r"|[\u0400-\u04ff]+|(?<=\w) ?#"
)
_LINE_AFTER = re.compile(
    r"(?i)(?: is my | ?[(-]? ?)(?:phone|mobile|cell|fax|home|work|office)(?: number)?"
    r"(?:\)|(?= ?(?:[\n,;|.]|\Z)))"
)
_IN_DOI = re.compile(r"\b10\.\d{4,5}/\S*\Z")
_REACH = 80


class _Context(NamedTuple):
    # What the words directly before the number call it, or "".
    label: str
    # What any word shortly before it speaks of.
    topics: frozenset[str]


def numbers(text: str) -> Iterator[_Found]:
    yield from _outside_arithmetic(text, [*_runs(text), *_forms(text)])
    yield from _ibans(text)
    yield from _ip_addresses(text)
    yield from (("id", *found.span()) for found in _NATIONAL_INSURANCE.finditer(text))


def _outside_arithmetic(text: str, found: list[_Found]) -> Iterator[_Found]:
    """In a calculation, only a label makes a number more than uncertain."""
    is_calculated = bytearray(len(text))
    for start, stop in arithmetic(text) if any(kind != "number" for kind, *_ in found) else ():
        is_calculated[start:stop] = b"\1" * (stop - start)
    for kind, start, stop in found:
        # Not 415-555-0134 x 12.
        is_sum = all(is_calculated[start:stop]) and len(re.findall(r"\d+", text[start:stop])) < 3
        is_sum = is_sum or (kind == "card" and is_in_word_problem(text, start, stop))
        if not is_sum or _context_of(text, start, stop, 0).label in _SURE_LABELS:
            yield kind, start, stop
        elif text[start:stop].isdigit():
            yield "number", start, stop


def _runs(text: str) -> Iterator[_Found]:
    """Each run of digits with its separators, judged as a whole."""
    since, listed = 0, None
    for run in _RUN.finditer(text):
        (start, stop), written = run.span(), run[0]
        if len(written) < 3:
            continue
        prefix = _PREFIX.search(text, max(start - 5, 0), start)
        extension = _EXTENSION.match(text, stop)
        suffix = extension or _SUFFIX.match(text, stop)
        first, last = prefix.start() if prefix else start, suffix.end() if suffix else stop
        context = _context_of(text, first, last, since)
        if listed and _NEXT_IN_LIST.fullmatch(text, since, first):
            context = listed
        if prefix and (joined := _context_of(text, start, last, first)).label == "id":
            context, first = joined, start  # as in "MRN4471902"
        elif first and written[0] not in "+(" and _LETTER.match(text, first - 1):
            context = _Context("harmless", context.topics)
        since, listed = last, None
        kind = _kind(written, context, has_letters=first < start or (last > stop and not extension))
        if _LETTER.match(text, last) or (kind == "number" and _IN_PATH.match(text, first)):
            continue
        if kind:
            listed = context if context.label != "pin" else None
            yield kind, first, last


def _kind(written: str, context: _Context, *, has_letters: bool) -> str | None:
    if len(written) > 3 * _MOST_DIGITS or context.label == "harmless":
        return None
    groups = re.findall(r"\d+", written)
    digits = "".join(groups)
    size, label = len(digits), context.label
    if label == "pin" and size <= 8 and "." not in written:
        return "id" if size > 3 or written.isdigit() else None
    if size < 4 or size > _MOST_DIGITS or _IPV4.fullmatch(written):
        return None
    is_amount = _DATE_OR_AMOUNT.fullmatch(written)
    if is_amount and not (label == "phone" and re.fullmatch(r"\d{3,5}\.\d{4,8}", written)):
        return None
    if label == "id" or (label == "account" and size > 4):
        return "id"
    if label != "phone" and _SOCIAL_SECURITY.fullmatch(written) and not has_letters:
        return "id"
    if label == "reference":
        is_printed = not written.isdigit() and not has_letters
        kind = _card_or_phone(written, groups, context) if is_printed else None
        return kind or ("number" if size > 4 else None)
    if label not in ("phone", "card") and _TIMESTAMP.fullmatch(written):
        return None
    kind = None if has_letters else _card_or_phone(written, groups, context)
    if kind or is_constant(groups):
        return kind
    if "id" in context.topics and size > 5 and not _THOUSANDS.fullmatch(written):
        return "id"
    if has_letters or label == "technical":
        return None
    return "number" if _may_be_private(written, groups) else None


def _may_be_private(written: str, groups: list[str]) -> bool:
    """Not an amount, a range or a list."""
    digits, sizes = "".join(groups), [*map(len, groups)]
    if len(groups) == 1:
        return len(digits) > 8
    if not 7 <= len(digits) <= 19 or len(groups) > 5 or min(sizes[1:]) < 2:
        return False
    if _THOUSANDS.fullmatch(written) or re.search(r" [-/]|/|^\d{5}-\d{4}$", written):
        return False
    steps = [int(after) / max(int(before), 1) for before, after in itertools.pairwise(groups)]
    is_range = len(groups) == 2 and "-" in written and 1 < steps[0] < 1.2
    is_series = len(groups) > 2 and all(1 < step <= 2 for step in steps)
    return not is_range and not is_series and not all(group[-1] == "0" for group in groups)


def _card_or_phone(written: str, groups: list[str], context: _Context) -> str | None:
    digits = "".join(groups)
    size = len(digits)
    if 12 <= size <= 19 and written[0].isdigit():
        if context.label == "card" or ("card" in context.topics and passes_luhn(digits)):
            return "card"
        is_grouped = len(groups) == 1 or (len(groups[0]) == 4 and written[4] in " -")
        is_other = context.label == "phone" or (context.label == "technical" and len(groups) == 1)
        if is_grouped and not is_other and _is_card(digits):
            return "card"
    if not 6 <= size <= 17 or (context.label == "" and size > 15):
        return None
    is_called_so = context.label == "phone" or (context.label == "call" and len(groups) > 1)
    if is_constant(groups) and not is_called_so and written[0] not in "+(0":
        return None
    if context.label == "phone" or (context.label == "call" and size > 6):
        return None if size > 15 and not international(written) else "phone"
    if not context.topics.isdisjoint(("phone", "call")):
        if len(groups) > 1 and 7 <= size <= 13 and not _THOUSANDS.fullmatch(written):
            return "phone"
        if size > 8 and readings(digits):
            return "phone"
    return "phone" if is_phone(written, groups) else None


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
        is_added = len(groups) == 1 and "+ " in written
        return len(groups) > 2 or (phonenumbers.is_valid_number(number) and not is_added)
    if not 8 <= len(digits) <= 13 or min(map(len, groups[1:]), default=0) < 2:
        return False
    if _AREA_CODE.match(written):
        return bool(readings(digits))
    if len(digits) < 9:
        return False
    if digits[0] == "0":
        is_zip_code = [*map(len, groups)] == [5, 4]
        return len(groups[0]) > 1 and not is_zip_code and bool(readings(digits))
    # Equal groups are as likely a list, and two groups a range.
    if len(groups) < 3 or " - " in written or len({*map(len, groups)}) == 1:
        return False
    return any(_groups_of(number) == groups for number in readings(digits))


def readings(digits: str) -> list[phonenumbers.PhoneNumber]:
    """This national number in each of the countries that could have given it out."""
    codes = _TRUNK_CODES if digits[0] == "0" else _CODES
    candidates = (phonenumbers.PhoneNumber(code, int(digits)) for code in codes)
    return [*filter(phonenumbers.is_valid_number, candidates)]


def _groups_of(number: phonenumbers.PhoneNumber) -> list[str]:
    written = phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.NATIONAL)
    return re.findall(r"\d+", written)


def is_constant(groups: list[str]) -> bool:
    """Such as 1000000007, 2147483647, 123456789 or 256 512 1024."""
    if all(int(group).bit_count() == 1 for group in groups):
        return True
    digits = "".join(groups)
    near_power = any((int(digits) + step).bit_count() == 1 for step in (-1, 0, 1))
    in_order = digits in "01234567890123456789" or digits in "9876543210"
    return (
        near_power or in_order or "00000" in digits or len({*digits}) < 2 or digits == "998244353"
    )


def _is_card(digits: str) -> bool:
    return bool(_ISSUERS.fullmatch(digits)) and passes_luhn(digits)


def passes_luhn(digits: str) -> bool:
    doubled = "".join(str(2 * int(digit)) for digit in digits[-2::-2])
    return sum(map(int, doubled + digits[::-2])) % 10 == 0


def _forms(text: str) -> Iterator[_Found]:
    for found in _FORMS.finditer(text):
        kind, written, (start, stop) = str(found.lastgroup), found[0], found.span()
        groups = re.findall(r"\d+", written)
        digits = "".join(groups)
        label = _context_of(text, start, stop, 0).label
        if label == "harmless" or (label in ("technical", "reference") and written.isdigit()):
            continue
        # With spaces alone, it may be a row of any numbers.
        is_row = not written.strip("0123456789 \n") or " - " in written
        in_row = is_row and (_ROW_BEFORE.match(text, start) or _ROW_AFTER.match(text, stop))
        if kind == "card":
            is_round = all(re.fullmatch(rf"{_YEAR}|\d+00", group) for group in groups)
            is_mistyped = len(groups) > 1 and digits[0] in "23456" and not in_row
            is_meant = not is_round and (_is_card(digits) or is_mistyped)
        elif kind == "phone":
            is_figure = in_row or digits[0] < "2" or digits[-3:] == "000" or is_constant(groups)
            is_meant = not is_row or not is_figure
        else:
            is_meant = not in_row and "\n" not in written and len(set(written) - set(digits)) == 1
        if is_meant:
            yield kind, start, stop


def _ibans(text: str) -> Iterator[_Found]:
    """The longest start of each candidate that is one, since a word may follow it."""
    done = 0
    while found := _IBAN.search(text, done):
        start, done = found.start(), found.start() + 4
        if text[start : start + 2].upper() not in phonenumbers.SUPPORTED_REGIONS:
            continue
        for stop in range(found.end(), start + 14, -1):
            if not _LETTER.match(text, stop) and _is_iban(text[start:stop]):
                yield "id", start, (done := stop)
                break


def _is_iban(written: str) -> bool:
    code = re.sub("[ -]", "", written)
    is_grouped = code == written or (written[4] in " -" and written[-1].isalnum())
    if len(code) < 15 or not is_grouped or sum(map(str.isdigit, code)) < 10:
        return False
    # One hash in 97 has the right check digits.
    if re.fullmatch(r"(?i)[\da-f]+", code) and not code[2:].isdigit():
        return False
    number = int("".join(str(int(sign, 36)) for sign in code[4:] + code[:4]))
    return number % 97 == 1 or bool(_PRINTED_IBAN.fullmatch(written))


def _ip_addresses(text: str) -> Iterator[_Found]:
    """Those that may be one person's or one machine's: no network, mask, router or loopback."""
    for found in (*_IPV4.finditer(text), *(_IPV6.finditer(text) if ":" in text else ())):
        try:
            address = ipaddress.ip_address(found[0])
        except ValueError:
            continue
        if address.is_loopback or address.is_multicast or address.is_reserved:
            continue
        if address.version == 4:
            context, parts = _context_of(text, found.start(), found.end(), 0), address.packed
            is_version = max(parts) < 32 and context.label != "ip"
            is_version |= bool(_AFTER_PACKAGE.match(text, found.start()))
            is_router = address.is_private and parts[2] < 2 and parts[3] == 1
            is_shared = len({*parts}) == 1 or 0 in (parts[0], parts[3]) or found[0] in _RESOLVERS
            is_version |= context.label in ("harmless", "technical") and "ip" not in context.topics
            mask = _MASK.match(text, found.end())
            is_network = mask and int(address) % 2 ** (32 - int(mask[1])) == 0
            if is_version or is_router or is_shared or is_network:
                continue
        elif found[0].endswith(":") or len(found[0].partition(":")[0]) < 4:
            continue
        kind = "number" if found[0].startswith(_HOME_NETWORKS) else "ip"
        yield kind, found.start(), found.end()


def _context_of(text: str, start: int, stop: int, since: int) -> _Context:
    """For the number at `start`. Words before `since` belong to an earlier number."""
    if _IN_DOI.search(text, max(start - _REACH, 0), start):
        return _Context("harmless", frozenset())
    before = text[max(since, start - _REACH) : start]
    words = ["no" if word[-1] == "#" else word.lower() for word in _WORD.findall(before)]
    topics = {_LABELS[word] for word in words if word in _LABELS}
    for word, following in itertools.pairwise(words):
        if following in ("number", "id") and (owned := _owned(word, following)):
            topics.add(owned)
    # A full stop ends a label, unless it shortens one, as in "Tel. 555 0134".
    label = "" if re.search(r"(?:[a-z]{5}\.|[?!(*/+<>^%])\s*\Z", before[-9:]) else _label(words)
    if not label and re.search(r"(?:^|[^\w ]) ?ID\W{1,4}\Z", before[-9:]):
        label = "reference"
    if label in ("", "call") and _LINE_AFTER.match(text, stop):
        label = "phone"
    return _Context(label, frozenset(topics))


def _label(words: list[str]) -> str:
    following = ""
    for word in reversed(words[-6:]):
        if owned := following in _NUMBER_WORDS and _owned(word, following):
            return owned
        if word not in _NUMBER_WORDS and not _FILLER.fullmatch(word):
            return _LABELS.get(word, "")
        following = word
    return ""


def _owned(word: str, number_word: str) -> str | None:
    if word in ("my", "his", "her", "your") and number_word != "id":
        return "call" if number_word == "number" else None
    if number_word == "code":
        return "pin" if word == "security" or _OWNERS.get(word) == "pin" else None
    return _OWNERS.get(word)
