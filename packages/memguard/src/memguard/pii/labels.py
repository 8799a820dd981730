"""What the words around a number say that it is."""

import itertools
import re
from typing import NamedTuple


def _table(**words: str) -> dict[str, str]:
    return {word: meaning for meaning, listed in words.items() for word in listed.split()}


# Written without accents, as normalised text is.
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


class Lead(NamedTuple):
    # What the words directly before the number call it, or "".
    label: str
    # What any word shortly before it speaks of.
    topics: frozenset[str]


def lead_of(text: str, start: int, stop: int, since: int) -> Lead:
    """For the number at `start`. Words before `since` belong to an earlier number."""
    if _IN_DOI.search(text, max(start - _REACH, 0), start):
        return Lead("harmless", frozenset())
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
    return Lead(label, frozenset(topics))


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
