"""Street addresses: a house number beside a street's name, and the flat and town that follow."""

import re
from collections.abc import Iterator


def _any_of(words: str) -> str:
    return f"(?i:{'|'.join(words.split())})"


# All without accents, as normalised text is. After the name, these make it a street.
STREET = _any_of(
    "street st road rd avenue ave lane ln boulevard blvd crescent terrace parkway pkwy"
)
# These end other names too, so they need capitals, and those after them a town or a cue.
LIKELY = _any_of("drive dr court ct close highway hwy mews gardens grove alley plaza str")
POSSIBLE = _any_of(
    """way place pl square sq circle cir row hill hills hollow park walk trail loop pass ridge view
    heights green rise crossing point path run pike quay wharf parade vale meadow meadows creek
    cove bend end gate broadway"""
)
BEFORE_NAME = _any_of(
    r"""calle c/ carrer carrera avenida avda\.? av\.? paseo plaza camino carretera ronda rua r\.
    travessa praca estrada alameda largo viale piazza piazzale corso vicolo strada rue avenue
    boulevard bd chemin allee impasse quai ul\. ulica aleja jalan jl\. ул\. улица"""
)
ENDING = _any_of(
    r"""straße strasse str\.? gasse weg platz allee damm ufer straat laan plein gracht kade dijk
    singel vej gade stræde vagen gatan grand veien vegen gata gaten katu tie kuja polku vegur
    braut stræti"""
)
AFTER_NAME = r"(?:Stra(?:ß|ss)e|Str\.|Weg|Platz|Allee|Gasse|u\.|ut|utca|utja|ter|ulica|tee|tn)"

_CAPITAL = "[A-ZÆÐØÞĐŁΑ-ΩА-Я]"  # noqa: RUF001
_WORD = rf"{_CAPITAL}(?:[^\W\d_]|['-](?=[^\W\d_])){{0,30}}+"
_PARTICLE = r"(?:(?:de|del|della|dei|degli|di|da|das|do|dos|du|des|la|las|le|los|el|van) |[dl]')"
_NAME = rf"{_PARTICLE}{{0,2}}{_WORD}(?:\.? {_PARTICLE}{{0,2}}{_WORD}){{0,3}}"
_PART = rf"(?:{_WORD}|\d{{1,3}}(?:st|nd|rd|th)|[NSEW]\.|St\.)"
_GRAMMAR = _any_of(
    """a an the of on in to at by for from and or with per down up across off along this that my
    your our their is are was were minute minutes min hour hours mile miles km year years day days
    block blocks meter meters metres feet foot lane way new more other different"""
)
_ANY_WORD = rf"(?!{_GRAMMAR}\b)(?:[^\W\d_]{{2,20}}|\d{{1,3}}(?:st|nd|rd|th))"
_UNIT = (
    r"(?:(?i:apt|apartment|suite|ste|unit|flat|floor|room|piso|app?to)\.? ?#? ?|#)"
    r"(?:\d{1,5}[A-Za-z]?|[A-Z]\d{0,3})\b"
)
_BREAK = r"(?:[ ,]{0,2}\n[>, ]{0,3}|, ?| )"
_POSTCODE = r"(?:[A-Z]{1,2}\d[A-Z\d]? ?\d[A-Z]{2}|[A-Z]\d[A-Z] ?\d[A-Z]\d|\d{4,6}(?:-\d{3,4})?)\b"
_TOWN = rf"(?!I\b){_WORD}(?: (?!I\b){_WORD}){{0,2}}(?![:\w])"

_HOUSE = re.compile(
    r"\d(?<![\w$£€#.:/-]\d)(?<!\d,\d)\d{0,4}(?:[-/]\d{1,4})?[A-Za-z]?(?![\w%]|[.,:-]\d)"
)
# What follows the house number, and what precedes it. The last of each needs more evidence.
_NAME_AFTER = re.compile(
    rf",? (?:(?P<sure>(?:{_PART} ){{1,4}}(?:{STREET}|{LIKELY})\b(?!(?<=Dr)\.? {_CAPITAL}[a-z])"
    r"(?:\.? (?:[NS][EW]|North|South|East|West)\b)?"
    rf"|(?:{_ANY_WORD} ){{1,2}}{STREET}\b(?![ -][a-z]+(?:s|ing|ion)\b)"
    rf"|(?:(?:bis|ter) )?{BEFORE_NAME} {_NAME}"
    rf"|(?i:rue|impasse|chemin) {_PARTICLE}{{0,2}}{_ANY_WORD})"
    rf"|(?P<possible>(?:{_PART} ){{0,3}}(?={_CAPITAL}){POSSIBLE}\b)"
    rf"|(?P<lower>(?:{_ANY_WORD} ){{1,2}}(?:{LIKELY}|{POSSIBLE})\b)"
    rf"|(?P<any>{_NAME}))"
)
_NAME_BEFORE = re.compile(
    rf"(?<![\w'-])(?:(?P<sure>(?:{BEFORE_NAME}|Via(?= \S+[aeio]\b| d)) {_NAME},?(?: n[or]?\.?)?"
    rf"|{_CAPITAL}[\w-]{{2,30}}{ENDING}(?<!Christie)|{_WORD} {AFTER_NAME}"
    rf"|\w{{3,30}}(?:straße|strasse|straat)"
    rf"|(?i:calle|rua|avenida) (?:\w{{2,20}} ){{0,2}}\w{{2,20}})"
    rf"|(?P<any>{_NAME})) \Z"
)
_BOX = re.compile(
    r"(?=[PpU])\b(?:(?i:p\.? ?o\.? box|post office box|postfach|postbus) #?\d{1,6}\b"
    r"|(?:(?:PSC|Unit) \d{1,5},? Box \d{1,5}|US(?:S|NS|NV|CGC) [\w -]{2,30})"
    r",?\s[ADF]PO A[AEP] \d{5})"
)
_UNITS = re.compile(rf"(?:\.?{_BREAK}{_UNIT}){{1,2}}")
# As in "4500 County Road 12", and not "42 Oak Street 3 times".
_ROAD_NUMBER = re.compile(rf"(?:(?: u)?\.)? \d{{1,4}}(?=\.?(?:,? {_UNIT}|\n|, {_CAPITAL}))")
_LOCALITY = re.compile(
    rf"\.?{_BREAK}(?:(?:{_TOWN}{_BREAK}){{1,3}}{_POSTCODE}|\d{{4,5}} {_TOWN})"
    r"|,? [a-z]{3,20}(?: [a-z]{3,20})?,? (?!of|in|to|at|is|or|by)[a-z]{2} \d{5}\b"
    rf"|(?:(?<=St|Rd)\.)?, (?>{_TOWN})(?! \d)"
)
_SURE_POSTCODE = re.compile(rf"[A-Z]{{2}} \d{{5}}|\d[A-Z]{{2}}$|^, \d{{5}}(?<!000) {_CAPITAL}")
_NUMBER_BEFORE = re.compile(rf"(?:(?<![\w.,:/-])(?<!\d )\d{{1,5}} |{_UNIT},? )\Z")
_CUE = re.compile(
    r"(?i)(?:(?<!mail )(?<!ip )address(?:es)?(?: is| was| to| with)?|adresse|direccion|anschrift"
    r"|(?:liv(?:es?|ed|ing)|resid(?:es?|ing)|located) (?:at|on)|wohne? in|wohnt in|vive en|vivo en"
    r"|(?:ship|deliver|mail|moved?)(?:ed|ped)?(?: it| them)? to)[\s:\"'|=]{1,5}\Z"
)
_YEAR = re.compile(r"(?:19|20)\d\d")
_COUNTS_PARTS = re.compile(
    r"(?i)\b(?:chapter|part|section|step|table|figure|grade|level|episode|season|top|day) \Z"
)
_NO_STREET = re.compile(
    r"(?:Supreme|High|District|Appeals|Crown|Circuit|Federal|Tennis) Court"
    r"|(?:Hard|Google|Test|Wheel|Flash|Dis[ck]|USB|SSD|DVD) Drive"
)
_BEFORE_YEAR = re.compile(r"(?i)\b(?:the|in|since|by|until) \Z")
_REACH = 70


def addresses(text: str) -> Iterator[tuple[str, int, int]]:
    for box in _BOX.finditer(text):
        yield "address", *_whole(text, *box.span())
    done = 0
    for house in _HOUSE.finditer(text):
        if house.start() >= done and (span := _street(text, house, done)):
            start, done = _whole(text, *span)
            yield "address", start, done


def _street(text: str, house: re.Match[str], since: int) -> tuple[int, int] | None:
    """The house number with its street's name, on whichever side that stands."""
    readings = []
    if after := _NAME_AFTER.match(text, house.end()):
        readings.append((after.lastgroup, house.start(), after.end()))
    reach = max(house.start() - _REACH, since)
    # Most numbers follow a plain word, and this spares them the search.
    lead = text[max(reach, house.start() - 40) : house.start()]
    may_name = lead[-2:-1].isalpha() or lead[-2:] in (". ", ", ")
    if may_name and (before := _NAME_BEFORE.search(text, reach, house.start())):
        readings.append((before.lastgroup, before.start(), house.end()))
    for form, start, stop in sorted(readings, key=lambda reading: reading[0] != "sure"):
        if _NO_STREET.search(text, start, stop) or _COUNTS_PARTS.search(lead[-9:]):
            return None
        is_year = _YEAR.fullmatch(house[0]) and start == house.start()
        if form == "sure" and not (is_year and _BEFORE_YEAR.search(lead)):
            return start, stop
        unit = _UNITS.match(text, stop)
        locality = _LOCALITY.match(text, unit.end() if unit else stop)
        number = _NUMBER_BEFORE.search(text, max(start - 20, 0), start)
        first = number.start() if number else start
        has_cue = _CUE.search(text, max(first - 30, 0), first)
        has_flat = unit and re.search(r"(?i)ap|suite|ste|flat", unit[0])
        has_postcode = locality and _SURE_POSTCODE.search(locality[0])
        if has_cue or has_flat or has_postcode or (form == "possible" and locality and not is_year):
            return start, stop
    return None


def _whole(text: str, start: int, stop: int) -> tuple[int, int]:
    if number := _NUMBER_BEFORE.search(text, max(start - 20, 0), start):
        start = number.start()
    for part in (_ROAD_NUMBER, _UNITS, _LOCALITY):
        if found := part.match(text, stop):
            stop = found.end()
    return start, stop
