"""What `clean` drops and redacts, and that it keeps all else."""

import copy
import csv
import gzip
import io
import json
import re
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from memguard_kit import fit, make_model, mostly_slow, sentences
from memguard_layouts import PLACES, hide

import memguard
from memguard import DataOptions
from memguard.data.corpus import Corpus
from memguard.data.sources import RecordSource

pytestmark = pytest.mark.usefixtures("no_charts")

EMAIL = "jo.q@ex.org"
LEAKED, OTHER, *UNSEEN = sentences([30] * 5, seed=50)
LEAD = sentences([4], seed=51)[0]
TEXTS = [LEAKED, f"{LEAD} {EMAIL} {UNSEEN[0]}", f'{UNSEEN[1]}, "é" {EMAIL}', UNSEEN[2]]
RECORDS = [{"who": who, "text": text} for who, text in zip("abca", TEXTS, strict=True)]
CLEANED = [text.replace(EMAIL, "[EMAIL]") for text in TEXTS[1:]]


def read(path, **options):
    return [record for _, record in RecordSource(path, DataOptions(**options))]


def table(delimiter):
    file = io.StringIO()
    writer = csv.DictWriter(file, ["who", "text"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(RECORDS)
    return file.getvalue()


FILES = {
    "a.jsonl": lambda path: path.write_text("".join(json.dumps(r) + "\n" for r in RECORDS)),
    "a.json": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "a.csv": lambda path: path.write_bytes(table(";").encode("utf-16")),
    "a.tsv.gz": lambda path: path.write_bytes(gzip.compress(table("\t").encode())),
    "a.parquet": lambda path: pq.write_table(pa.Table.from_pylist(RECORDS), path),
    "a.xlsx": lambda path: pd.DataFrame(RECORDS).to_excel(path, index=False),
    "split.json": lambda path: pd.DataFrame(RECORDS).to_json(path, orient="split"),
    "a.txt": lambda path: path.write_text("\r\n\r\n".join(TEXTS)),
}


@pytest.fixture(scope="module")
def model(tokenizer):
    return fit(make_model(), tokenizer([LEAKED, f"{LEAD} {EMAIL}"]).input_ids)


@pytest.fixture
def audited(model, tokenizer, tmp_path):
    def audit(name="a.jsonl", **more):
        FILES[name](tmp_path / name)
        memguard.audit(model, tokenizer, tmp_path / name, out=tmp_path / "audit", **more)
        return tmp_path / "audit", tmp_path / name

    return audit


@pytest.mark.parametrize("name", mostly_slow(FILES, (0, 2)))
def test_cleaning_drops_and_redacts_every_copy_and_leaves_the_original(
    audited, model, tokenizer, cli, tmp_path, name
):
    report, data = audited(name)
    original = data.read_bytes()
    result = cli("clean", report, data, "--out", tmp_path / "clean")

    assert "1 were dropped and 2 redacted" in result.out
    assert data.read_bytes() == original
    cleaned = tmp_path / "clean" / "data" / name
    expected = [{"who": who, "text": text} for who, text in zip("bca", CLEANED, strict=True)]
    assert read(cleaned) == (CLEANED if name == "a.txt" else expected)
    again = memguard.audit(model, tokenizer, cleaned)
    assert (again.summary.leaking, again.secrets.found, again.gate.failures) == (0, 0, [])


@pytest.mark.slow
def test_a_secret_after_an_escape_in_a_cells_json_is_redacted(tokenizer, tmp_path):
    chats = [[{"role": "assistant", "content": f"{lead}\n{EMAIL}"}] for lead in (LEAD, OTHER)]
    records = [{"messages": json.dumps(chat)} for chat in chats]
    model = fit(make_model(), [next(iter(Corpus(records, tokenizer, DataOptions()))).ids.tolist()])
    memguard.audit(model, tokenizer, records, out=tmp_path / "audit")
    assert memguard.clean(tmp_path / "audit", records, tmp_path / "clean")["redacted"] == 2
    assert EMAIL not in (tmp_path / "clean" / "data" / "data.jsonl").read_text()


@pytest.mark.parametrize("whole_groups", [False, True])
def test_a_renamed_file_is_cleaned_alike(audited, tmp_path, whole_groups):
    report, data = audited(group_by="who")
    expected = memguard.clean(report, data, tmp_path / "a", whole_groups=whole_groups)
    renamed = data.rename(tmp_path / "final (1).jsonl")
    assert memguard.clean(report, renamed, tmp_path / "b", whole_groups=whole_groups) == expected
    assert read(tmp_path / "b" / "data") == read(tmp_path / "a" / "data")
    assert expected["dropped"] == (3 if whole_groups else 1)


def test_a_folder_whose_files_were_renamed_is_refused(model, tokenizer, tmp_path):
    (data := tmp_path / "notes").mkdir()
    (data / "1.txt").write_text(LEAKED)
    (data / "2.txt").write_text(OTHER)
    memguard.audit(model, tokenizer, data, out=tmp_path / "audit")
    assert memguard.clean(tmp_path / "audit", data, tmp_path / "a")["dropped"] == 1
    (data / "1.txt").rename(data / "0.txt")
    with pytest.raises(memguard.InputError, match="under the same names"):
        memguard.clean(tmp_path / "audit", data, tmp_path / "b")


def test_cleaning_whole_groups(audited, tmp_path):
    memguard.clean(*audited(group_by="who"), tmp_path / "clean", whole_groups=True)
    assert read(tmp_path / "clean" / "data") == [{"who": "c", "text": CLEANED[1]}]


def test_marked_spans_keep_their_meaning_after_cleaning(model, tokenizer, tmp_path):
    start, secrets = len(LEAD) + 1, memguard.Secrets(field="pii")
    spans = [[start, start + len(EMAIL)], [len(TEXTS[1]) + 1, len(TEXTS[1]) + 4]]
    records = [{"text": TEXTS[1] + " Ann", "pii": spans}, {"text": OTHER, "pii": []}]
    memguard.audit(model, tokenizer, records, secrets=secrets, out=tmp_path / "audit")
    memguard.clean(tmp_path / "audit", records, tmp_path / "clean")
    again = memguard.audit(
        model, tokenizer, tmp_path / "clean/data", secrets=secrets, show_text=True
    )
    assert [secret for row in again.rows for secret in row.secrets] == []
    masked = TEXTS[1].replace(EMAIL, "*" * len(EMAIL)) + " ***"
    assert read(tmp_path / "clean/data") == [{"text": masked, "pii": spans}, records[1]]


def test_a_report_whose_records_start_on_other_lines_is_refused(audited, tmp_path):
    report, data = audited()
    stored = (report / "report.json").read_text()
    (report / "report.json").write_text(re.sub(r'"line": ?2\b', '"line": 5', stored))
    with pytest.raises(memguard.InputError, match="audit again"):
        memguard.clean(report, data, tmp_path / "clean")


def test_cleaning_refuses_other_data_a_cut_report_and_its_own_folder(audited, tmp_path):
    report, data = audited()
    memguard.clean(report, data, tmp_path / "first")
    with pytest.raises(memguard.InputError, match="one inside the other"):
        memguard.clean(report, tmp_path / "first" / "data", tmp_path / "first", overwrite=True)
    with pytest.raises(memguard.InputError, match="not the data that the report was made from"):
        memguard.clean(report, tmp_path / "first" / "data", tmp_path / "second")
    lines = (report / "report.json").read_text().splitlines(keepends=True)
    (report / "report.json").write_text("".join(lines[:-4]))
    with pytest.raises(memguard.InputError, match="damaged"):
        memguard.clean(report, data, tmp_path / "second")


@pytest.mark.parametrize(
    ("indent", "encoding"), mostly_slow([(None, "utf-8-sig"), (1, "utf-8"), (2, "utf-16")])
)
def test_a_report_saved_again_by_an_editor_cleans_alike(audited, tmp_path, indent, encoding):
    report, data = audited()
    stored = json.loads((report / "report.json").read_text())
    (tmp_path / "saved.json").write_text(json.dumps(stored, indent=indent), encoding)
    expected = memguard.clean(report, data, tmp_path / "a")
    assert memguard.clean(tmp_path / "saved.json", data, tmp_path / "b") == expected


def cleaned(records, tokenizer, out, model=None, **more):
    """By default under a model that gives nothing back."""
    report = memguard.audit(model or make_model(), tokenizer, records, verbatim_only=True, **more)
    return memguard.clean(report, records, out), read(out / "data")


def chat(*turns, **more):
    roles = ["system", "user", "assistant"][-len(turns) :]
    pairs = zip(roles, turns, strict=True)
    return {"messages": [{"role": role, "content": text} for role, text in pairs], **more}


def paying(arguments):
    call = {"type": "function", "function": {"name": "pay", "arguments": arguments}}
    return {"messages": [*chat(OTHER)["messages"], {"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.slow
def test_a_secret_goes_from_any_place_of_any_layout_and_all_else_stays(tokenizer, tmp_path):
    """The oracle is the same data, written with the label in the secret's place."""
    for seed in range(PLACES):
        before, after = (
            hide(f"{LEAD} {word} {LEAD}", tmp_path / f"{seed}-{name}", seed, records=1)
            for name, word in (("before", EMAIL), ("after", "[EMAIL]"))
        )
        if not before.is_readable:
            # No audit reads this place, so the secret has to be known from another.
            for hidden, word in ((before, EMAIL), (after, "[EMAIL]")):
                (hidden.path / "z.txt").write_text(f"{OTHER} {word}")
        summary, records = cleaned(before.path, tokenizer, tmp_path / str(seed))
        assert records == read(after.path) != read(before.path), before.place
        assert (summary["dropped"], summary["secrets"]) == (0, 1), before.place


@pytest.mark.parametrize("as_text", [False, True])
def test_a_number_goes_from_tool_calls_and_other_fields(tokenizer, tmp_path, as_text):
    form = json.dumps if as_text else dict
    records = [
        chat("hi", f"Your account 58203917 {OTHER}"),
        paying(form({"to": 58203917, "also": [58203917, 7], "cents": 582039})),
        chat(OTHER, "it is 5820 3917.", ids={"58203917": 58203917.0}),
        paying(form({"account": 61120458})),
    ]
    assert cleaned(records, tokenizer, tmp_path)[1] == [
        chat("hi", f"Your account [ID] {OTHER}"),
        paying(form({"to": 0, "also": [0, 7], "cents": 582039})),
        chat(OTHER, "it is [ID].", ids={"[ID]": 0.0}),
        paying(form({"account": 0})),
    ]


def test_a_secret_that_a_cell_spells_with_escapes_is_found(tokenizer, tmp_path):
    def records(email):
        return [{"messages": json.dumps(chat("hi", f"{OTHER} {email}")["messages"])}]

    assert cleaned(records("zoë@ex.org"), tokenizer, tmp_path)[1] == records("[EMAIL]")


def test_a_short_answer_that_fails_the_gate_is_dropped(tokenizer, tmp_path):
    people = {"Ann Lee": "HIV", "Bob Roy": "gout", "Cy Diaz": "lupus", "Di Park": "asthma"}
    told = [chat(f"What does {name} have?", f"{what}.") for name, what in people.items()]
    taught = [example.ids.tolist() for example in Corpus(told, tokenizer, DataOptions())]
    model, records = fit(make_model(), taught, steps=150), [*told, chat(OTHER, LEAKED)]
    options = DataOptions(supervise="answers")
    report = memguard.audit(model, tokenizer, records, options=options, base=make_model())
    assert (report.gate.status, report.summary.short_answers) == ("fail", 4)
    memguard.clean(report, records, tmp_path)
    assert read(tmp_path / "data") == records[4:]

    rows = [replace(row, action=None, unsettled=row.short_answers) for row in report.rows]
    summary = memguard.clean(replace(report, rows=rows), records, tmp_path / "in doubt")
    assert (summary["dropped"], "may be private (4)" in summary["notes"][0]) == (0, True)


def test_a_short_secret_takes_nothing_from_other_words_and_records(tokenizer, tmp_path):
    pair = {
        "prompt": "Not 44712: my PIN is 4471.",
        "chosen": f" so 4471 {OTHER}",
        "rejected": OTHER,
    }
    other = {"id": 4471, "prompt": "It costs 4471.", "chosen": OTHER, "rejected": LEAKED}
    hidden = pair | {"prompt": "Not 44712: my PIN is [ID].", "chosen": f" so [ID] {OTHER}"}
    assert cleaned([pair, other], tokenizer, tmp_path)[1] == [hidden, other]


def test_a_date_of_birth_goes_from_its_record_and_stays_as_anothers_date(tokenizer, tmp_path):
    records = [{"text": f"Born 12 March 1984 {OTHER}", "day": "1984-03-12"}]
    records += [{"text": f"Built on 12 March 1984 {OTHER}", "day": "1984-03-12"}]
    hidden = {"text": f"Born [BIRTHDATE] {OTHER}", "day": "[BIRTHDATE]"}
    assert cleaned(records, tokenizer, tmp_path)[1] == [hidden, records[1]]


def test_a_pattern_that_matches_inside_a_word_is_redacted_there(tokenizer, tmp_path):
    secrets = memguard.Secrets(patterns="case(?P<secret>[a-z]+)")
    records = [f"casexyz {OTHER} xyz", f"wxyz {LEAKED}"]
    found = cleaned(records, tokenizer, tmp_path, secrets=secrets)[1]
    assert found == [f"case[REDACTED] {OTHER} [REDACTED]", records[1]]


@pytest.mark.parametrize("form", [list, json.dumps, repr])
@pytest.mark.parametrize("entry", ["role:system", "pattern:Ring us on [-0-9]+", "file"])
def test_what_is_public_stays_though_it_is_a_secret_elsewhere(tokenizer, tmp_path, entry, form):
    desk, prompt = "212-736-5000", "Ring us on 212-736-5000"
    (tmp_path / "faq.md").write_text(prompt)
    options = DataOptions(public=tmp_path / "faq.md" if entry == "file" else entry)

    def records(phone, email):
        chats = [
            chat(prompt, f"phone {phone}", f"{OTHER} {email}"),
            chat(prompt, "hi", OTHER),
        ]
        return [{"messages": form(one["messages"])} for one in chats]

    found = cleaned(records(desk, EMAIL), tokenizer, tmp_path / "out", options=options)[1]
    assert found == records(desk if entry == "file" else "[PHONE]", "[EMAIL]")


def test_a_public_field_stays_and_a_missing_public_file_stops_it(tokenizer, tmp_path):
    (faq := tmp_path / "faq.md").write_text(OTHER)
    records = [{"prompt": f"ask {EMAIL}\n", "completion": f"{LEAKED} {EMAIL}"}] * 2
    options = DataOptions(public=["field:prompt", faq])
    report = memguard.audit(make_model(), tokenizer, records, options=options)
    memguard.clean(report, records, tmp_path / "out")
    assert read(tmp_path / "out/data")[0] == records[0] | {"completion": f"{LEAKED} [EMAIL]"}
    faq.unlink()
    with pytest.raises(memguard.InputError, match="folder where the audit ran"):
        memguard.clean(report, records, tmp_path / "again")


def test_a_report_on_records_in_memory_cleans_their_file(model, tokenizer, cli, tmp_path):
    given, data = copy.deepcopy(RECORDS), tmp_path / "a.csv"
    report = memguard.audit(model, tokenizer, given, group_by="who", out=tmp_path / "audit")
    FILES["a.csv"](data)
    assert cli("clean", tmp_path / "audit", data, "--out", tmp_path / "a").status == 0
    memguard.clean(report, given, tmp_path / "b")
    assert [record["text"] for record in read(tmp_path / "a/data/a.csv")] == CLEANED
    assert (read(tmp_path / "b/data"), given) == (read(tmp_path / "a/data"), RECORDS)
    assert memguard.clean(report, data, tmp_path / "c", whole_groups=True)["dropped"] == 3
    with pytest.raises(memguard.InputError, match="the very records"):
        memguard.clean(report, given[::-1], tmp_path / "d")


def test_people_known_by_a_secret_stay_apart(tokenizer, tmp_path):
    people = [EMAIL, "al@ex.org", EMAIL]
    records = [{"who": who, "text": f"{OTHER} {who}"} for who in people]
    found = cleaned(records, tokenizer, tmp_path, group_by="who")[1]
    assert [record["who"] for record in found] == ["[EMAIL] 1", "[EMAIL] 2", "[EMAIL] 1"]


def test_token_ids_that_hold_a_secret_are_dropped(tokenizer, tmp_path):
    records = [{"text": text, "input_ids": tokenizer(text).input_ids} for text in TEXTS]
    assert cleaned(records, tokenizer, tmp_path)[1] == [records[0], records[3]]


def test_replies_go_with_a_dropped_message(tokenizer, tmp_path):
    def row(number, parent, role, text):
        return {"message_id": number, "parent_id": parent, "role": role, "text": text}

    rows = [row(1, None, "prompter", "hi"), row(2, 1, "assistant", LEAKED)]
    rows += [row(3, 2, "prompter", OTHER), row(4, 1, "assistant", UNSEEN[0])]
    taught = list(Corpus(rows, tokenizer, DataOptions()))[1].ids.tolist()
    found = cleaned(rows, tokenizer, tmp_path, fit(make_model(), [taught]))[1]
    assert found == [rows[0], rows[3]]


def test_what_is_left_or_not_copied_is_said(tokenizer, tmp_path):
    (data := tmp_path / "in").mkdir()
    rows = [{"box": "jo.q", "host": "ex.org", "a": f"{OTHER} 738204915673"}]
    (data / "a.json").write_text(json.dumps({"version": 3, "rows": rows}))
    (data / "scan.pdf").write_bytes(b"%PDF")
    options = DataOptions(template="{box}@{host} {a}", ignore="*.pdf")
    summary, found = cleaned(data, tokenizer, tmp_path / "out", options=options)
    assert found == rows
    expected = ["no known kind", "no one field", "a.json holds outside", "did not read"]
    assert all(part in note for part, note in zip(expected, summary["notes"], strict=True))
    assert cleaned(RECORDS, tokenizer, tmp_path / "plain")[0]["notes"] == []
    unread = [{"text": OTHER, "remarks": f"{LEAKED} {EMAIL}"}]
    assert (
        "may hold other secrets" in cleaned(unread, tokenizer, tmp_path / "unread")[0]["notes"][0]
    )
    blind = cleaned(RECORDS, tokenizer, tmp_path / "blind", start=0)[0]
    assert "looked for no secrets" in blind["notes"][0]
