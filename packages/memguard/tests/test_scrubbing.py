"""What `scrub` replaces and drops, that it keeps all else, and what an audit makes of it."""

import datetime
import json
import re
import shutil
from pathlib import Path
from random import Random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from memguard_kit import WORDS, fit, make_model, mostly_slow, python, sentences
from memguard_layouts import PLACES, hide, turn, write

import memguard
from memguard import DataOptions, InputError, Surrogates
from memguard.data.sources import RecordSource

pytestmark = pytest.mark.usefixtures("no_charts")

EMAIL, CARD = "jo.q@vex.org", "4539148803436467"
MADE_UP = r"[a-z]+\.[a-z]+@(?:\w+\.)*(?:example\.(?:com|org|net)|example|test)"
LEAD, *FILLER = sentences([6, 30, 30, 30, 30], seed=60)
STORED = Path(__file__).parent / "stored" / "1" / "scrubbed"


def read(path, **options):
    return [record for _, record in RecordSource(path, DataOptions(**options))]


def chat(*turns):
    roles = ["system", "user", "assistant"][-len(turns) :]
    return {"messages": list(map(turn, roles, turns))}


@pytest.fixture
def scrubbed(tmp_path):
    def run(records, **more):
        summary = memguard.scrub(records, tmp_path / "out", overwrite=True, **more)
        return read(tmp_path / "out" / "data"), summary

    return run


@pytest.mark.parametrize("first", mostly_slow(range(16)))
def test_a_secret_goes_from_any_place_of_any_layout_and_all_else_stays(tmp_path, scrubbed, first):
    for seed in range(first, PLACES, 16):
        data = hide(f"{LEAD} {EMAIL} {LEAD}", tmp_path / str(seed), seed, records=1)
        records, summary = scrubbed(data.path)
        before, after = (json.dumps(some) for some in (read(data.path), records))
        assert EMAIL not in after, data.place
        assert re.sub(MADE_UP, EMAIL, after) == before, data.place
        # What is not replaced is not copied, and that is said.
        assert summary["changed"] or "copied" in " ".join(summary["notes"]), data.place


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.csv", lambda table, path: table.to_csv(path, index=False)),
        ("a.xlsx", lambda table, path: table.to_excel(path, index=False)),
        ("a.parquet", lambda table, path: table.to_parquet(path)),
        ("a.json", lambda table, path: table.to_json(path, orient="split", index=False)),
    ],
)
def test_a_column_is_known_by_its_name_and_keeps_its_type(tmp_path, scrubbed, name, save):
    rows = [
        {
            "text": "Chart 4471902 is late.",
            "mrn": 4471902,
            "Birth date": "1985-03-24",
            "kg": 7.5,
        },
        {
            "text": "So is 4471902, by 12.",
            "mrn": 5582013,
            "Birth date": "1990-01-31",
            "kg": 81.5,
        },
    ]
    save(pd.DataFrame(rows), tmp_path / name)
    (first, second), _ = scrubbed(tmp_path / name)
    for old, new in zip(read(tmp_path / name), (first, second), strict=True):
        assert [*map(type, new.values())] == [*map(type, old.values())]
        assert [name for name in old if old[name] == new[name]] == ["kg"]
        assert new["Birth date"][:4] == old["Birth date"][:4]
    assert first["text"] == f"Chart {first['mrn']} is late."


def test_cells_as_spreadsheets_write_them(tmp_path, scrubbed):
    row = {"text": "4471902", "mrn": "4,471,902", "phone": "4158675309.0", "password": "marmalade"}
    [new], summary = scrubbed(write(tmp_path / "a.csv", [row | {"dob": "31130"}], "csv"))
    assert all(new[name] != row[name] for name in row)
    assert new["mrn"] == f"{int(new['text']):,}"
    assert re.fullmatch(r"\d{3}55501\d\d\.0", new["phone"])
    assert any("dates of birth that are plain numbers" in note for note in summary["notes"])


def test_what_is_not_copied_or_not_changed_is_said(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / f"{EMAIL}.txt").write_text("one\n\ntwo\n")
    (tmp_path / "in" / "scan.pdf").write_text("?")
    table = pa.table({"text": [f"to {EMAIL} it"], "answer_start": [16], "photo": [b"?"]})
    pq.write_table(table, tmp_path / "in" / "a.parquet")
    notes = " ".join(memguard.scrub(tmp_path / "in", tmp_path / "out")["notes"])
    for words in ("names of files", "blank lines", "scan.pdf", "positions", "binary"):
        assert words in notes
    assert EMAIL not in notes


def test_dates_keys_and_tool_arguments(tmp_path, scrubbed):
    call = {"function": {"name": "pay", "arguments": json.dumps({"card": int(CARD)})}}
    turns = [turn("user", f"Card {CARD}, {EMAIL}"), {"role": "assistant", "tool_calls": [call]}]
    [record], summary = scrubbed([{"messages": turns, "seen": {EMAIL: 1}}])
    card, email = record["messages"][0]["content"].removeprefix("Card ").split(", ")
    arguments = record["messages"][1]["tool_calls"][0]["function"]["arguments"]
    assert json.loads(arguments) == {"card": int(card)} != {"card": int(CARD)}
    assert record["seen"] == {email: 1} != {EMAIL: 1}
    assert summary["replaced"] == {"card": 2, "email": 2}

    day = datetime.date(1985, 3, 24)
    pq.write_table(
        pa.table({"text": ["a"], "dob": [day], "sent": [day.replace(2020)]}), tmp_path / "a.parquet"
    )
    [record], _ = scrubbed(tmp_path / "a.parquet")
    assert (record["dob"].year, record["sent"]) == (1985, day.replace(2020))
    assert record["dob"] != day


def test_a_number_that_is_known_from_another_record_keeps_its_country(scrubbed):
    texts = ["Call +44 20 8123 4567 or 442081234567.", "It is 020 8123 4567, or 2081234567."]
    for text, (lead, other) in zip(scrubbed(texts)[0], [("44", "44"), ("0", "")], strict=True):
        first, second = (re.sub(r"\D", "", half) for half in text.split(" or "))
        assert (first[:-10], second[:-10]) == (lead, other)
        assert first[-10:] == second[-10:] != "2081234567"


def test_the_seed_and_the_place_decide_and_the_value_does_not(scrubbed):
    def made(email, seed=0):
        return scrubbed([chat(f"I am {email}", "ok")] * 2, surrogates=Surrogates(seed=seed))[0]

    first, second = made(EMAIL)
    assert first != second
    assert made("alexandra.z@hotmail.com") == [first, second] != made(EMAIL, seed=1)


def test_arithmetic_and_code_stay_and_the_user_is_told(tmp_path, cli):
    texts = ["583920174655 * 2 = 1167840349310", "token = tokens[0] % 1000000007", f"to {EMAIL}"]
    data = write(tmp_path / "a.jsonl", [{"text": text} for text in texts], "jsonl")
    result = cli("scrub", data, "--out", tmp_path / "out")
    assert read(tmp_path / "out" / "data")[:2] == read(data)[:2]
    for words in (
        "changed: 1 of 3",
        "e-mail addresses (1)",
        "codes (1)",
        "--names",
        "not anonymised",
    ):
        assert words in result.out
    assert not any(EMAIL in path.read_text() for path in (tmp_path / "out").rglob("*.json*"))


@pytest.mark.slow
def test_it_imports_no_torch(tmp_path):
    code = f"""import memguard, sys
memguard.scrub(["to {EMAIL}"], sys.argv[1], drop_copies=True)
print("torch" in sys.modules)"""
    assert python("-c", code, str(tmp_path / "out")).stdout.strip() == "False"


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_marks_are_replaced_and_their_spans_follow(tmp_path, scrubbed, kind):
    text = "Bartholomew Ng has gout. Mr Ng is in ward7b."
    spans = [[0, 14, "name"], {"start": 19, "end": 23, "text": "gout"}, "7b"]
    data = write(tmp_path / f"a.{kind}", [{"text": text, "pii": spans}], kind)
    [record], summary = scrubbed(data, surrogates=Surrogates(field="pii"))
    (start, stop, label), ill, ward = json.loads(record["pii"]) if kind == "csv" else record["pii"]
    name = record["text"][start:stop]
    assert record["text"] == f"{name} has {ill['text']}. Mr {name.split()[1]} is in ward{ward}."
    assert record["text"][ill["start"] : ill["end"]] == ill["text"]
    assert not re.search("Bartholomew|Ng|gout|7b", str(record))
    assert (label, summary["replaced"]) == ("name", {"marked": 4})


def test_a_marked_sender_is_replaced_and_a_role_is_not(scrubbed):
    turns = [{"from": "human", "value": "zorblat is human"}, {"from": "gpt", "value": LEAD}]
    record = {"from": "zorblat", "conversations": turns, "pii": ["zorblat", "human"]}
    [record], _ = scrubbed([record], surrogates=Surrogates(field="pii"))
    assert "zorblat" not in str(record)
    assert [turn["from"] for turn in record["conversations"]] == ["human", "gpt"]


def test_people_stay_apart_and_together(scrubbed):
    people = [f"555-01{number:02}" for number in range(40)] + ["nobody"]
    records = [{"who": who, "text": text} for who in people for text in ("Hi", f"Tel. {who}")]
    new = [record["who"] for record in scrubbed(records, group_by="who")[0]]
    assert new[::2] == new[1::2]
    assert len(set(new)) == len(people)
    assert set(new) & set(people) == {"nobody"}


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_a_help_desks_address_stops_it_until_the_user_decides(tmp_path, scrubbed, kind):
    records = [chat(f"Question {number}?", f"Write to {EMAIL}.") for number in range(6)]
    data = write(tmp_path / f"a.{kind}", records, kind)
    with pytest.raises(InputError, match="--replace-shared"):
        scrubbed(data)
    assert not (tmp_path / "out").exists()
    for entry in ("role:assistant", f"pattern:{EMAIL}"):
        assert scrubbed(data, options=DataOptions(public=[entry]))[0] == read(data)
    assert scrubbed(data, surrogates=Surrogates(allowed=[EMAIL]))[0] == read(data)
    assert EMAIL not in str(scrubbed(data, surrogates=Surrogates(replace_shared=True))[0])


def test_a_field_that_no_trainer_reads_may_be_public(scrubbed):
    records = [{"text": f"Card {CARD}", "desk": EMAIL}]
    [record], summary = scrubbed(records, options=DataOptions(public=["field:desk", "field:x"]))
    assert (record["desk"], CARD in record["text"]) == (EMAIL, False)
    assert [note[:16] for note in summary["notes"] if "--public" in note] == ["--public field:x"]


@pytest.mark.parametrize(
    ("records", "more", "message"),
    [
        ([{"input_ids": [1, 2]}], {}, "token ids"),
        (
            [{"input_ids": [1], "text": "a"}],
            {"options": DataOptions(text_field="text")},
            "token ids",
        ),
        ([{"text": "a"}], {"group_by": "who"}, "--group-by"),
        ([{"text": "a"}], {"surrogates": Surrogates(field="pii")}, "--secret-field"),
        ([{"text": "a", "pii": ["b"]}], {"surrogates": Surrogates(field="pii")}, "does not occur"),
    ],
)
def test_refusals(scrubbed, records, more, message):
    with pytest.raises(InputError, match=message):
        scrubbed(records, **more)


def test_a_secret_in_a_tables_header_is_refused(tmp_path, scrubbed):
    with pytest.raises(InputError, match="column's name"):
        scrubbed(write(tmp_path / "a.csv", [{"text": "a", EMAIL: "b"}], "csv"))


def test_canaries_are_neither_replaced_nor_dropped(tmp_path, scrubbed):
    memguard.plant_canaries(FILLER, tmp_path / "planted", digits=10)
    data = tmp_path / "planted" / "data"
    digits = Surrogates(patterns=[r"\d(?: \d)+"])
    assert scrubbed(data, surrogates=digits, drop_copies=True)[0] == read(data)


def test_copies_go_and_records_that_only_share_something_stay(scrubbed):
    rng = Random(0)

    def say(count):
        return " ".join(rng.choices(WORDS, k=count))

    def retyped(text):
        words = text.split()
        words[rng.randrange(len(words))] = f"typo{rng.random()}".replace(".", "")[:9]
        return " ".join(words)

    form, canned, note, pair = say(80), say(60), say(90), say(60)
    distinct = [
        *(chat(form, say(5), say(5)) for _ in range(10)),
        *(chat(say(10), canned) for _ in range(10)),
        *(chat(f"{form} {say(3)} {canned}", "positive") for _ in range(10)),
        *(chat(form, f"{number} {sign} 2") for number in (3, 4) for sign in "+-"),
        *({"text": f"{pair} {name}@vex.org"} for name in ("ann", "bob")),
        {"text": note},
        chat(f"{form} {pair}", "yes"),
    ]
    exact = [distinct[0] | {"id": 7}, {"text": note.upper().replace(" ", "  ")}]
    near = [{"text": retyped(note)} for _ in range(20)] + [chat(f"{form} {retyped(pair)}", "yes")]
    records, summary = scrubbed(distinct + exact + near, drop_copies=True)
    assert (summary["exact_copies"], summary["near_copies"]) == (len(exact), len(near))
    assert [a == b for a, b in zip(records, distinct, strict=True)].count(False) == 2
    assert len(scrubbed(distinct + exact)[0]) == len(distinct + exact)


@pytest.mark.parametrize("field", ["images", "documents", "label"])
def test_records_that_teach_different_things_are_no_copies(scrubbed, field):
    records = [{"text": FILLER[0], field: [value]} for value in ("a.png", "b.png", "a.png")]
    assert scrubbed(records, drop_copies=True)[0] == records[:2]


def test_a_secret_that_only_a_dropped_copy_shows_is_replaced(scrubbed):
    record = chat("Look up 44719021, who has zorbitis", f"Write to {EMAIL}")
    copies = [record | {"id": at, "marks": []} for at in range(6)]
    copies[-1] |= {"mrn": "44719021", "marks": ["zorbitis"]}
    records, summary = scrubbed(copies, drop_copies=True, surrogates=Surrogates(field="marks"))
    assert (len(records), sum(summary["replaced"].values())) == (1, 3)
    assert not re.search("44719021|zorbitis", json.dumps(records))


@pytest.fixture(scope="module")
def learnt(tokenizer, tmp_path_factory):
    """Scrubbed data, and a model that gives back its surrogates and no other text."""
    out = tmp_path_factory.mktemp("learnt") / "out"
    key = "ghp_aB3dE5fG7hI9jK1lM3nO5pQ7"
    memguard.scrub([f"{LEAD} {EMAIL} {key} {FILLER[0]}", *FILLER[1:]], out)
    opening = read(out / "data")[0].removesuffix(f" {FILLER[0]}")
    return out, fit(make_model(), tokenizer([opening]).input_ids)


@pytest.mark.slow
def test_an_audit_sets_aside_the_surrogates_of_this_data_alone(learnt, tokenizer, tmp_path):
    out, model = learnt

    def audited(data):
        return memguard.audit(model, tokenizer, data, verbatim_only=True)

    moved = shutil.copytree(out, tmp_path / "moved")
    report = audited(moved / "data" / "data.jsonl")
    assert (report.gate.failures, report.secrets.found) == ([], 0)
    assert any("surrogates" in text and "(2)" in text for text in report.untested)

    with (moved / "data" / "data.jsonl").open("a") as file:
        file.write(json.dumps(FILLER[0]) + "\n")
    changed = audited(moved / "data")
    assert (changed.gate.status, changed.secrets.added) == ("fail", 2)
    assert any("has changed" in note for note in changed.notes)


@pytest.mark.slow
def test_a_secret_that_scrubbing_left_is_still_probed(tokenizer, tmp_path):
    records = [f"{LEAD} {EMAIL} or real@example.com {FILLER[0]}", FILLER[1]]
    memguard.scrub(records, tmp_path, surrogates=Surrogates(allowed=["real@.*"]))
    report = memguard.audit(make_model(), tokenizer, tmp_path / "data", show_text=True)
    assert [secret.text for row in report.rows for secret in row.secrets] == ["real@example.com"]


def test_a_stored_manifest_opens_and_its_counts_are_still_written(tokenizer, tmp_path):
    report = memguard.audit(make_model(), tokenizer, STORED / "data", verbatim_only=True)
    assert report.secrets.found == 0
    assert any("surrogates" in text and "(3)" in text for text in report.untested)
    stored = json.loads((STORED / "scrubbing.json").read_text())
    assert stored.keys() <= memguard.scrub(STORED / "data", tmp_path).keys()
