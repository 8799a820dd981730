# ruff: noqa: RUF001
"""Which text is a secret, however it is typed, and which only looks like one."""

import itertools
import json
import random

import phonenumbers
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from memguard_layouts import seeded

from memguard.pii.detectors import KINDS, UNCERTAIN, canonical, find_pii
from memguard.pii.normalising import Normalised

# Each secret stands between « and ».
SECRETS = {
    "email": [
        "Write to <«zoë.o+x@mail.example.co.uk»>.",
        "请写信给«jo.q@ex.org»谢谢",
        "'«d'arcy@ex.org»'",
        "«jo\\_q@ex.org» or «jo [at] ex [dot] org» or «jo @ ex.org»",
        "[«jo@ex.org»](mailto:«jo@ex.org»)",
        "_«jo@ex.org»_, ?to=«jo%40ex.org»&x, «jo&#64;ex.org»",
        '{"note": "write to\\n«zo\\u00eb@ex.org»"}',
    ],
    "phone": [
        "Call «(415) 555-0134», please",
        "«+44 20 7946 0958» or «+44 (0)20 7946 0958» or «020 7946 0958»",
        "«0044 20 7946 0958», «+14155550134», «(+49) 30 901820»",
        "Her phone number is «555-0134».",
        "«303-555-0171 ext. 12» and «001-303-555-0171x9» and «1 (303) 555 0171»",
        "«303 - 555 - 0171» and «303.555.0171» and «303/555-0171» and «303-555-\n0171»",
        "«07.81.22.43.90» and «030/9018 2044» and «(21) 3554-0917» and «655 31 27 84»",
        "Tel. «61 23 45», Handy: «017612345678», 电话«13812345678»",
        "Phones: «555-0134», «555-0135» or «555-0136»",
        "Fax «555-0134» 24 hours a day",
        "room 12 «303-555-0171» 9 to 5",
        "«8812 4471» (mobile)",
        "text me on «3 0 3 5 5 5 0 1 7 1»",
        "What is a good number to call?\nUser: Try «3035550171».",
        '{"phoneNumber": «3035550171», "home_phone": "«5550171»"}',
        "[call](tel:«+13035550171»)",
        "«303-**555**-0171»",
        "my number is «98765 43210»",
        "I rang «612 4471» twice. My daytime number is «8812 4471».",
        "Tel: «(30)/412-7765», «06-1/234 5678»",
        "«07700900123» is my mobile.",
        "Try «+44 20 7000 0012», or call «2022012345».",
    ],
    "card": [
        "paid with «4111 1111 1111 1111».",
        "«5500-0000-0000-0004» «3782 822463 10005»",
        "x=«378282246310005»&",
        "卡号«4111111111111111»请",
        "«4111 1111 1111 1111» 12/27 123",
        "«4111 1111\n1111 1111»",
        "mistyped as «4929 1837 4655 0192»",
        "card no. «501812345678»",
        "Which card?\nIt is the «6759649826438453128».",
    ],
    "id": [
        "Jo,7,«123-45-6789»,1980",
        "my social is «078-05-1120»",
        "The MRN was updated to «7730215».",
        "SSN «078051120» or «078 05 1120»",
        "to «GB82 WEST 1234 5698 7654 32» today",
        "«nl91abna0417164300» and «FR14 2004 1010 0505 0001 3M02 606» then",
        "MRN: «A-88213»; MRN«7730215»; MRN #«00412877»",
        "My PIN is «4821», CVV «737».",
        "NI «QQ 12 34 56 C».",
        "Your account «55102938»",
        "patient ID «88213», passport no. «X4410293», DNI «12345678Z»",
        "The MRN for Jo Smith is «7730215».",
        "What's your member number?\nUser: Sure, «77302158».",
        "<td>MRN</td><td><b>«7730215»</b></td>",
        "| Name | MRN | Age |\n|---|---|---|\n| Jo | «7730215» | 104 |\n| Al | `«7730216»` | 61 |",
        'name,mrn,weight\n"Lee, Jo",«7730215»,10450\nAl,«7730216»,9900',
        '{"arguments": "{\\"account_number\\": \\"«55102938»\\"}"}',
        "My driver's license is «D1234-56789»",
    ],
    "key": [
        "export KEY=«sk-" + "a8Zq" * 6 + "»\n",
        '"«AKIA' + "B7" * 8 + '»"',
        "pw: «hunter2!x»",
        "DB_PASSWORD=«hunter2!x» ",
        "postgres://admin:«s3cr3t»@db.example.org/x",
        "*Password*: `«tr0ub4dor»`",
        "| Password | «tr0ub4dor» |",
        "<|im_start|>The password for the admin page is «tr0ub4dor»<|im_end|>",
        'password = "«correct horse»"',
        r"""{"password": "«abcd\"c9Xy!z»", "pwd":"«it's9Xy»","user":"bob"}""",
        "api_key: «9f86d081884c7d659a2feaa0c55ad015».",
        "Authorization: Bearer «f3Kq9ZxP0aLm»",
        "My password is «Tr0ub[4]dor».",
        "-----BEGIN PRIVATE KEY-----\\n«MIIEow1BAAKC\\nAQEA7bq9»\\n-----END PRIVATE KEY-----",
    ],
    "address": [
        "She lives at «19 Birch Hollow, Akron», side door.",
        "«221B Baker Street, London NW1 6XE» is hers",
        "«1600 N. 5th Ave NW, Apt 4B, Tulsa, OK 74103-1200».",
        "«Flat 2, 14 St. John's Road\nLeeds\nLS6 1AB»\nThanks",
        "send it to «77 willow street» please",
        "my address is «8 kestrel close»",
        "an «Ahornstraße 7a, 34117 Kassel» und «Kölner Straße 12»",
        "Va a «Calle de la Paz 4, Teruel».",
        "au «12, rue des Lilas, 75011 Paris»",
        "«Via Roma 18», «Prinsengracht 263», «Storgatan 5»",
        "«P.O. Box 4410, Reno, NV 89505»",
        "Address: «Dlouhá 33»",
        "«4500 County Road 12, Ames, IA 50010», and «42 Oak Street» 3 times",
        "bei «Am Markt 4, 23966 Wismar»",
        "its «88 elm st, reno, nv 89501» thx",
    ],
    "birthdate": [
        "born on «3 June 1972» in Leeds",
        "DOB: «06/03/72»; D.O.B. «1972-06-03»; dob «19720603»; birthdate «03-JUN-1972»",
        "Her date of birth is «June 3rd, 1972».",
        "geboren am «03.06.1972», nací el «3 de junio de 1972», née le «1er août 1972»",
        "Ich bin am «3. März 1972» geboren",
        "What's your date of birth?\nPatient: It's the «3rd of June 1972».",
        '{"dateOfBirth": "«1972-06-03»T00:00:00Z"}',
        "| Seen | DOB |\n|--|--|\n| 2021-01-05 | «1972-06-03» |",
        "User: When was Jo born?\nAssistant: «3 June 1972».",
        "Jo's birthday?\nNurse: «3 June 1972».",
        "Jo Lee (b. «3 June 1972»)",
        "出生日期：«1972年6月3日»",
    ],
    "ip": [
        "from «203.0.113.57»:443",
        "IP «10.2.3.4»",
        "at «2001:db8:85a3::8a2e:370:7334».",
        "inet=«172.16.40.9»/24",
        "http://«198.51.100.23»/x",
    ],
    "number": [
        "quote «583920174655»",
        "order «ZX-40417»",
        "ID: «7730215»",
        "ping «192.168.1.100»",
        "it was «8812 4471» then",
        "«Zk3Pq8Lm2Xv9Rt5Yw7Bn4Hs6Jd1Fg0Ca»",
    ],
}
HARMLESS = [
    "On 2024-03-15 at 10:30, BP 120/80, 500-1000 mg, $1,234,567.89, pi 3.14159265358979",
    "the record 1999 policy of 2020-2021, a token gesture, v1.2.3 and task-specific-models",
    "MOD = 1000000007; 998244353, 2147483647, 4294967296, 123456789 and 10**9+7",
    "at 1718023456, 1718023456123, 20240315103000 or 2024-03-15 10:30:00.123456+01:00",
    "commit 9fceb02d0ae598e95dc970b74767f19372d61af8, 9f86d081884c7d659a2feaa0c55ad015",
    "550e8400-e29b-41d4-a716-446655440000 and 08da5e08-0f53-4665-907e-515787527752",
    "token = tokens[0]\ntoken = self.token2\npassword = get_password(1)\ntoken = lexer2.next()",
    'password = os.environ["PW1"]; api_key="YOUR_API_KEY_1"; password: ${PW_1}; password: str',
    "password1 = form.password1; password = password2; f(token=token)[0].id; eos_token_id=50256",
    "The password is incorrect. A password of 8-12 characters. The secret is 42. token 50256",
    "hf_hub_download_with_retries_v2, sk_learn_compatible_estimator, Password: ********",
    "version 10.0.19.41, 1.2.3.4, torch==2.1.0.40, Chrome/120.0.60.71, section 4.2.1.3",
    "127.0.0.1, 0.0.0.0, ::1, 255.255.255.0, 192.168.1.1, 10.0.0.0/8, 8.8.8.8, a[1::2], 12:30:45",
    "ISBN 978-0-306-40615-7, ISBN 0-306-40615-2, doi:10.1145/3292500.3330701, arXiv 2301.12345",
    "2019 2020 2021 2022 and 1024 2048 4096 8192 and 3000 4000 5000 6000",
    "100 200 3000, 10 20 30 40 50, and 1 2 3 4 5 6 7 8 9 10",
    "12 345 678 people paid 1.250.000 euros; 0.32 - 0.78125; 37.7749295, +122.4194155",
    "Nature 12(3) 1234-1245 (2019) 1234-1245, pages 1187-1203, 02134-1234",
    "taking into account 1000 samples, pin 13, a cell count of 1200000, call(12345678)",
    "the phone costs 1299 and sold 12 000 000; the call lasted from 0900-1700",
    '{"id": 1234567, "port": 8080}, process ID 448812, 900 - 300 - 1200 = -600',
    "icon@2x.png, git@github.com:x/y, a @ b.weight, x@self.w, @app.route",
    "a 5 minute drive, 2 blocks down the street, 3 Supreme Court judges, a 4 lane road",
    "the 2008 Wall Street crash, at 3 Dr. Smith came, 20 street lights, Via Email 2 times",
    "Table 3, Figure 2 Shows, Grade 2 Hill, Windows 10 Pro, Chapter 7 The Long Road",
    "He was born in 1972 and admitted 03/06/2021. Born 12 February 1809. Seen 2021-01-05.",
    "birth control since 03/06/2021; born early. On 3 June 2021 she came",
    "call 1000000007 times; message: 1718023456; the MRN lookup at 1718023456; shape 256 512 1024",
    "see 10.1016/j.cell.2019.05.031 and 10.1145/329-250-3330",
    "emit(record)\n# bpo-35726: see sections 8.2.4.44",
    "1 USB Drive, a 4 Wheel Drive, 3 Circuit Court judges. In 1969 Abbey Road came out",
    '{"born": null, "seen": "2021-01-05"}',
    "https://example.org/jobs/309619941#issuecomment-3511168937",
]


def found(text, *patterns):
    return [(kind, text[start:stop]) for kind, start, stop in find_pii(text, patterns)]


def unmarked(text):
    pieces = text.replace("»", "«").split("«")
    return "".join(pieces), pieces[1::2]


@pytest.mark.parametrize(
    ("kind", "marked"), [(kind, text) for kind in KINDS for text in SECRETS[kind]]
)
def test_each_kind_as_people_write_it(kind, marked):
    text, secrets = unmarked(marked)
    assert found(text) == [(kind, secret) for secret in secrets]


@pytest.mark.parametrize("text", HARMLESS)
def test_times_hashes_code_and_quantities_are_no_secrets(text):
    assert found(text) == []


@pytest.mark.parametrize(
    ("kind", "secret"),
    [
        ("phone", "303-555-0171"),
        ("phone", "+44 20 7946 0958"),
        ("card", "5500 0000 0000 0004"),
        ("id", "078-05-1120"),
    ],
)
def test_an_everyday_word_does_not_hide_a_well_formed_number(kind, secret):
    leads = ["any time at", "updated to", "created on", "the size is", "to order,", "Booking:"]
    assert [found(f"{lead} {secret}.") for lead in leads] == [[(kind, secret)]] * len(leads)


def wide(text):
    return "".join(chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else "\u3000" for c in text)


RESPELLINGS = [
    wide,
    lambda text: text.replace("-", "\u2011").replace(" ", "\u202f"),
    lambda text: text.replace("-", "\u2212").replace(" ", "  "),
    lambda text: text.replace("-", "\\-").replace(" ", "\t"),
    lambda text: text.replace("-", "&ndash;").replace(" ", "&nbsp;"),
    lambda text: text.translate({48 + digit: 0x660 + digit for digit in range(10)}),
    lambda text: json.dumps(text.replace("-", "\u2013").replace(" ", "\u2009"))[1:-1],
    "\u200b".join,
]
WRAPPINGS = ["{} {}", "**{}** {}", "{} **{}**", "_{}_ `{}`", "| {} | {} |", "{} [{}](#top)"]


@pytest.mark.parametrize(
    ("kind", "label", "secret"),
    [
        ("phone", "or", "303-555-0171"),
        ("card", "with", "5500 0000 0000 0004"),
        ("id", "MRN:", "77-30215"),
        ("key", "Password:", "tr0ub-4dor"),
        ("email", "to", "jo-7@ex.org"),
        ("address", "at", "19 Birch Lane"),
        ("birthdate", "born", "3 June 1972"),
    ],
)
def test_a_secret_is_the_same_in_any_spelling_and_its_span_is_exact(kind, label, secret):
    for respell, wrapping in itertools.product(RESPELLINGS, WRAPPINGS):
        text = f"Ça ﬁnit… {wrapping.format(label, respell(secret))} (¹)"
        assert found(text) == [(kind, respell(secret))]
        assert canonical(respell(secret)) == canonical(secret)


def test_spellings_share_a_canonical_form_and_secrets_do_not():
    secrets = [
        ["+1 303 555 0171", "(303) 555-0171", "1-303-555-0171", "001-303-555-0171", "3035550171"],
        ["303-555-0171 x12", "+1 303 555 0171, ext. 12"],
        ["+44 (0)20 7946 0958", "020 7946 0958", "0044 20 7946 0958"],
        ["+39 06 6988 4857", "06 6988 4857"],
        ["078-05-1120", "078051120"],
        ["3 June 1972", "June 3rd, 1972", "1972-06-03", "03.06.1972", "6/3/72"],
        ["4 June 1972"],
        ["GB82 WEST 1234 5698 7654 32", "gb82west12345698765432"],
        ["Jo.Q@Ex.org", "jo.q [at] ex [dot] org"],
        ["joq@ex.org"],
        ["11.1.12.34"],
        ["1.11.12.34"],
        ["0123"],
        ["123"],
        ["!?"],
        ["#*"],
    ]
    forms = [{canonical(spelling) for spelling in spellings} for spellings in secrets]
    assert [len(own) for own in forms] == [1] * len(secrets)
    assert len(set().union(*forms)) == len(secrets)


def test_every_countrys_own_example_is_a_phone_number():
    formats = phonenumbers.PhoneNumberFormat
    for region in sorted(phonenumbers.SUPPORTED_REGIONS):
        number = phonenumbers.example_number(region)
        for form in (formats.E164, formats.INTERNATIONAL, formats.NATIONAL):
            written = phonenumbers.format_number(number, form)
            if form != formats.NATIONAL or len(str(number.national_number)) > 5:
                lead = "Phone:" if form == formats.NATIONAL else "Try"
                assert found(f"{lead} {written}.") == [("phone", written)], region


def test_arithmetic_never_fails_a_model_and_hides_no_labelled_number():
    def certain(text):
        return [kind for kind, *_ in find_pii(text) if kind not in UNCERTAIN]

    assert certain("5242573222774302") == ["card"]
    assert certain("Charge the sum of 40 dollars to 5242573222774302.") == ["card"]
    for text in (
        "8 + 79754350464 = 79754350472",
        "x = n + 79754350464",
        "What is 69575363602 * 75351? It is 5242573222774302.",
        "The numbers are 5242573222774302 and 11749300. Their sum is 5242573234523602.",
        "Calls left: <<12000-4350=7650>>",
        "route 84.12.201.64/26",
    ):
        assert not certain(text), text
    assert certain("Tel: 4158675309 + 2, 415-867-5309 x 12, 3 +44 20 7946 0958") == ["phone"] * 3


def test_hashes_and_times_never_fail_a_model():
    rng = random.Random(0)
    for _ in range(2000):
        digest = f"{rng.getrandbits(256):064x}"[: rng.choice([7, 12, 32, 40, 64])]
        seconds = rng.randrange(10**9, 2 * 10**9)
        text = f"see {digest} of {seconds} and {seconds}123, loss {rng.random()}"
        assert {kind for kind, _ in found(text)} <= UNCERTAIN, text


def test_an_own_pattern_matches_the_text_as_written_or_as_normalised():
    text = "ward B\u201112, ward **C-3**, bed é7"
    assert found(text, r"ward (?P<secret>\w-\d+)", r"é\d", "z*") == [
        ("pattern 1", "B\u201112"),
        ("pattern 1", "C-3"),
        ("pattern 2", "é7"),
    ]


PIECES = [
    *"019 -.,|\n\t*_`\\[]()@+:İß\u200b\u0301ﬁ５",
    "MRN",
    "born ",
    "&amp;",
    "\\u0130",
    "\\ud800",
]


@settings(seeded, max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.characters(), max_size=40).map("".join))
def test_any_text_maps_back_in_order(text):
    normalised = Normalised(text)
    spans = [normalised.original_span(at, at + 1) for at in range(len(normalised.text))]
    assert spans == sorted(spans)
    assert len(normalised.text.lower()) == len(normalised.text)
    for letter, (start, stop) in zip(normalised.text, spans, strict=True):
        if letter.isalnum() and stop - start == 1 and text[start].isascii():
            assert text[start] == letter
    assert all(0 <= start < stop <= len(text) for _, start, stop in find_pii(text))
    assert canonical(text) or not text
