"""Made-up secrets keep a secret's form and nothing of its value, and a record stays consistent."""

import datetime
import ipaddress
import json
import re
from random import Random

import phonenumbers
import pytest
from hypothesis import given
from hypothesis import strategies as st
from memguard_layouts import seeded

from memguard.pii import lookalikes
from memguard.pii.detectors import KINDS, Match, canonical, find_pii
from memguard.pii.lookalikes import edited, edits, lookalike

# A kind, the cue that it needs, and two secrets of one form.
PAIRS = [
    ("email", "", "ana.ruiz@gmail.com", "xkqzvw.oyelaran@acme.io"),
    ("email", "", "jo [at] mail [dot] org", "al [at] posteo [dot] de"),
    ("phone", "", "+44 20 8123 4567", "+44 28 9032 1188"),
    ("phone", "", "(415) 867-5309 ext. 12", "(212) 664-7665 ext. 40"),
    ("phone", "", "07911 123457", "01865 270004"),
    ("phone", "", "+91 98765 43217", "+91 70123 55012"),
    ("phone", "Tel. ", "867-5309", "664-7665"),
    ("card", "", "4539 1488 0343 6467", "5425 2334 3010 9903"),
    ("card", "", "374245455400126", "340000000000009"),
    ("id", "", "219-09-9999", "078-05-1120"),
    ("id", "", "GB82 WEST 1234 5698 7654 32", "GB29 NWBK 6016 1331 9268 19"),
    ("id", "", "AB 12 34 56 C", "JG 10 37 59 A"),
    ("id", "MRN: ", "A-88213", "K-00417"),
    ("key", "", "sk-proj-aB3dE5fG7hI9jK1lM3nO5pQ7", "sk-proj-Zz81KqpWm0TTx4bbN7RuuC2e"),
    ("key", "", "AKIAIOSFODNN7EXAMPLE", "AKIA2J5QW7ZK3M4RTB6Y"),
    ("key", "Password: ", "Summer2024!", "Marmalade1066!"),
    ("address", "", "12 Park Road, Flat 4, Leeds LS1 4AB", "73 Acacia Road, Flat 9, Ely CB7 5NJ"),
    ("address", "", "450 Elm Avenue, Akron, OH 44308", "918 Sycamore Avenue, Boise, ID 83702"),
    ("address", "", "Hauptstraße 12, 10115 Berlin", "Goethestraße 97, 80336 München"),
    ("birthdate", "born ", "14 March 1985", "2 September 1985"),
    ("birthdate", "DOB: ", "03/25/1985", "11/04/1985"),
    ("birthdate", "geboren am ", "3. März 1985", "28. Oktober 1985"),
    ("ip", "", "84.12.201.7", "172.217.16.142"),
    ("ip", "", "2a02:8108:1:2::ab", "2600:1f18:aa:c::7"),
    ("number", "", "583920174655", "920174655583"),
]
GIVEN = [
    ("name", "Ana Ruiz", "Bartholomew Ng"),
    ("marked", "Ana Ruiz", "Bartholomew Ng"),
    ("marked", "chronic gout", "acute pancreatitis"),
    ("pattern 1", "zx-40417", "qp-00981"),
]


def replaced(texts, found=None, seed=0):
    found = found or [list(find_pii(text)) for text in texts]
    return list(map(edited, texts, edits(texts, found, Random(seed))))


def at(text, secret, kind):
    return Match(kind, text.index(secret), text.index(secret) + len(secret))


def drawn(kind, text, count=30, **more):
    return [lookalike(kind, text, Random(seed), **more) for seed in range(count)]


def test_records_that_differ_only_in_values_give_the_same():
    assert {kind for kind, *_ in PAIRS} == set(KINDS)
    for kind, *secrets in [*((kind, a, b) for kind, _, a, b in PAIRS), *GIVEN]:
        outputs = []
        for secret in secrets:
            texts = [f"It is {secret}.", f"Yes, {secret}!"]
            found = [[at(texts[0], secret, kind)], []]
            outputs.append([replaced(texts, found, seed) for seed in range(3)])
            assert not any(secret in text for record in outputs[-1] for text in record)
        assert outputs[0] == outputs[1], secrets
        assert outputs[0][0] != outputs[0][1]


@pytest.mark.parametrize("reserved", [False, True])
def test_a_lookalike_is_detected_whole_as_the_same_kind(reserved):
    for kind, cue, secret, _ in PAIRS:
        for new in [secret, *drawn(kind, secret, 8, reserved=reserved)]:
            assert list(find_pii(cue + new)) == [(kind, len(cue), len(cue + new))], new
            if kind in ("phone", "card", "id", "number"):
                assert re.sub(r"\w", "0", new) == re.sub(r"\w", "0", secret)


@pytest.mark.parametrize("reserved", [False, True])
def test_check_digits_hold(reserved):
    for card in drawn("card", "4539148803436467", reserved=reserved):
        weighted = (int(digit) * (2 - place % 2) for place, digit in enumerate(card))
        assert sum(sum(divmod(number, 10)) for number in weighted) % 10 == 0
    for iban in drawn("id", "GB82WEST12345698765432", reserved=reserved):
        spelt = re.sub("[A-Z]", lambda letter: str(ord(letter[0]) - 55), iban[4:] + iban[:4])
        assert iban.startswith("GB")
        assert int(spelt) % 97 == 1


@pytest.mark.parametrize(
    ("kind", "secret", "ranges"),
    [
        ("email", "ana@gmail.com", r"\w+@([\w.]+\.)?(example\.(com|org|net)|example|test)"),
        ("phone", "+1 415 867 5309", r"\+1 [2-9]\d\d 555 01\d\d"),
        ("phone", "07911 123457", r"07700 900\d{3}|01632 960\d{3}"),
        ("id", "219-09-9999", r"9\d\d-[0-4]\d-\d{4}"),
        ("ip", "84.12.201.7", r"(192\.0\.2|198\.51\.100|203\.0\.113)\.\d+"),
    ],
)
def test_reserved_ranges_are_used_on_request_and_with_variety(kind, secret, ranges):
    made = drawn(kind, secret, reserved=True)
    assert all(re.fullmatch(ranges, new) for new in made)
    assert len(set(made)) > 25
    assert not any(re.fullmatch(ranges, new) for new in drawn(kind, secret))


def test_unreserved_lookalikes_could_be_real():
    for new in drawn("phone", "+49 30 12345678", 10):
        assert phonenumbers.is_valid_number(phonenumbers.parse(new))
    assert all(ipaddress.ip_address(new).is_global for new in drawn("ip", "84.12.201.7"))

    def vowels(secret):
        mailboxes = "".join(new.partition("@")[0] for new in drawn("email", secret))
        return len(re.findall("[aeiou]", mailboxes)) / len(mailboxes)

    assert vowels("margaret@gmail.com") > 0.33 > 0.26 > vowels("xkqzvwpd@gmail.com")


@pytest.mark.parametrize("reserved", [False, True])
@pytest.mark.parametrize(
    ("secret", "layout"),
    [("14 March 1985", "%d %B %Y"), ("03/25/1985", "%m/%d/%Y"), ("1985-03-04", "%Y-%m-%d")],
)
def test_a_date_of_birth_keeps_its_year_and_layout(secret, layout, reserved):
    made = drawn("birthdate", secret, reserved=reserved)
    days = {datetime.datetime.strptime(new, layout) for new in made}
    assert {day.year for day in days} == {1985}
    assert len({day.month for day in days}) > 8


def test_a_date_keeps_its_language_and_an_address_its_plain_words():
    months = {new.split(" de ")[1] for new in drawn("birthdate", "5 de marzo de 1990", 80)}
    assert months > {"enero", "mayo", "diciembre"}
    for new in drawn("address", "12 Park Road, Flat 4, Leeds LS1 4AB", reserved=True):
        assert re.fullmatch(r"\d\d (?!Park)\w+ Road, Flat \d, \w+ [A-Z]{2}\d \d[A-Z]{2}", new)


@pytest.mark.parametrize("seed", range(5))
def test_one_secret_has_one_surrogate_in_every_spelling(seed):
    arguments = {"tel": 2081234567, "card": 4539148803436467, "to": "JO.KING@MAIL.ORG"}
    texts = [
        "+44 20 8123 4567|4539 1488 0343 6467|jo.king@mail.org|born 25 March 1985",
        "(020) 8123-4567|ending in 6467|****6467|jo.king [at] mail [dot] org|03/25/1985",
        json.dumps(arguments).replace("@", "\\u0040"),
        "It cost $6467, in room 6467.",
    ]
    first, second, call, other = replaced(texts, [list(find_pii(texts[0])), [], [], []], seed)
    phone, card, email, born = first.split("|")
    local, ending, masked, spelt, day = second.split("|")
    national = re.sub(r"\D", "", phone)[2:]
    assert national != "2081234567"
    assert re.sub(r"\D", "", local) == f"0{national}"
    assert (ending, masked) == (f"ending in {card[-4:]}", f"****{card[-4:]}")
    assert spelt.replace(" [at] ", "@").replace(" [dot] ", ".") == email
    assert day == f"{datetime.datetime.strptime(born, 'born %d %B %Y'):%m/%d/%Y}"
    number = int(card.replace(" ", ""))
    assert json.loads(call) == {"tel": int(national), "card": number, "to": email.upper()}
    assert other == texts[3]


def test_a_names_parts_follow_it():
    text = "Will Ruiz|Ms Ruiz|Will's|RUIZ, Will|Luis Ruiz|Will you? I will, Ruizes."
    found = [at(text, "Will Ruiz", "name"), at(text, "Luis Ruiz", "name")]
    whole, *rest, brother, words = replaced([text], [found])[0].split("|")
    first, last = whole.split()
    assert rest == [f"Ms {last}", f"{first}'s", f"{last.upper()}, {first}"]
    assert brother.split()[1] == last != "Ruiz"
    assert brother.split()[0] not in (first, "Luis")
    assert words == "Will you? I will, Ruizes."


def test_json_stays_valid():
    text = json.dumps({"note": "Dear\nAna", "account": "0012345678", "as_number": 12345678})
    found = [at(text, "nAna", "name"), at(text, "0012345678", "id")]
    for seed in range(40):
        new = json.loads(replaced([text], [found], seed)[0])
        assert re.fullmatch(r"Dear\n(?!Ana$)\w+", new["note"])
        assert new["as_number"] == int(new["account"][2:]) != 12345678


def test_overlapping_matches_leave_nothing_of_either():
    text = "See zebulon.quist@vexmoor.org ward 17 today"
    found = [*find_pii(text), at(text, "vexmoor.org ward 17", "marked"), at(text, "quist", "name")]
    [[edit]] = edits([text], [found], Random(0))
    assert (edit.start, edit.stop) == (4, len(text) - 6)
    assert not re.search("zebulon|quist|vexmoor|ward|17", edit.text)


def test_secrets_stay_apart_when_a_range_runs_out():
    phones = [f"Tel. 555-{number:04}" for number in range(100, 250)]
    made = replaced(["\n".join(phones)])[0].split("\n")
    assert len(set(made)) == len(phones)
    assert set(made).isdisjoint(phones)


@pytest.mark.slow
def test_work_grows_with_the_number_of_secrets(monkeypatch):
    calls = []
    monkeypatch.setattr(lookalikes, "canonical", lambda text: calls.append(1) or canonical(text))
    emails = [f"user{number}@host.org" for number in range(3000)]
    assert len(set(replaced([" ".join(emails)])[0].split()) - set(emails)) == 3000
    assert len(calls) < 6 * 3000


_KINDS = st.sampled_from([*KINDS, "name", "marked", "part"])
_PIECES = [secret for _, _, secret, _ in PAIRS]
_PIECES += [
    *" \n\\*_@.:'é李ßİ½ﬁ\u0301",
    "&amp;",
    "Dr ",
    "00",
]


@pytest.mark.slow
@seeded
@given(
    st.lists(st.sampled_from(_PIECES), min_size=1, max_size=6).map("".join),
    st.lists(
        st.tuples(
            st.sampled_from([*KINDS, "name", "marked", "part"]),
            st.integers(0, 60),
            st.integers(1, 40),
        ),
        min_size=1,
        max_size=4,
    ),
)
def test_any_span_of_any_kind_is_covered_by_edits_that_do_not_overlap(text, spans):
    starts = [(kind, start % len(text), size) for kind, start, size in spans]
    found = [Match(kind, start, min(start + size, len(text))) for kind, start, size in starts]
    made, _ = edits([text, text.upper()], [found, []], Random(0))
    ends = [end for edit in made for end in (edit.start, edit.stop)]
    assert ends == sorted(ends)
    for kind, start, stop in found:
        assert any(edit.start < stop <= edit.stop for edit in made)
        assert isinstance(lookalike(kind, text[start:stop], Random(0)), str)
