"""Canaries and cleaning."""

import csv
import gzip
import io
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from memguard_kit import fit, make_model, sentences

import memguard
from memguard import Canaries, DataOptions, Policy
from memguard.data.corpus import Corpus
from memguard.data.sources import RecordSource
from memguard.redaction import Redactor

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


@pytest.mark.parametrize("name", FILES)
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
    assert (
        memguard.audit(model, tokenizer, cleaned, policy=Policy(max_verbatim=0)).gate.status
        == "pass"
    )


def test_a_secret_after_an_escape_in_a_cells_json_is_redacted(tokenizer, tmp_path):
    chats = [[{"role": "assistant", "content": f"{lead}\n{EMAIL}"}] for lead in (LEAD, OTHER)]
    records = [{"messages": json.dumps(chat)} for chat in chats]
    model = fit(make_model(), [next(iter(Corpus(records, tokenizer, DataOptions()))).ids.tolist()])
    memguard.audit(model, tokenizer, records, out=tmp_path / "audit")
    assert memguard.clean(tmp_path / "audit", records, tmp_path / "clean")["redacted"] == 2
    assert EMAIL not in (tmp_path / "clean" / "data" / "data.jsonl").read_text()


def test_planting_in_strict_parquet_and_in_a_file_a_record(tmp_path):
    columns = [pa.field("id", pa.int32(), nullable=False), ("text", pa.string())]
    schema = pa.schema([*columns, ("tags", pa.map_(pa.string(), pa.string()))])
    rows = [{"id": 1, "text": OTHER, "tags": [("a", "b")]}]
    pq.write_table(pa.Table.from_pylist(rows, schema), tmp_path / "a.parquet")
    (tmp_path / "p" / ".unfinished" / "data").mkdir(parents=True)
    (tmp_path / "p" / ".unfinished" / "data" / "left over.txt").write_text("stale")
    memguard.plant_canaries(tmp_path / "a.parquet", tmp_path / "p", repeats=(2,), each=1)
    assert (read(tmp_path / "p/data")[0], len(read(tmp_path / "p/data"))) == (rows[0], 3)

    (tmp_path / "a.txt").write_text(letter := f"{OTHER}\n\n{LEAKED}")
    options = DataOptions(text_unit="file")
    memguard.plant_canaries(
        tmp_path / "a.txt", tmp_path / "t", options=options, repeats=(2,), each=1
    )
    planted = read(tmp_path / "t/data", text_unit="file")
    assert (planted.count(letter), len(planted)) == (1, 3)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.text("ab1 ", min_size=1, max_size=5), min_size=1), st.text("ab1 ", max_size=40))
def test_masking_hides_every_occurrence_and_nothing_else(secrets, text):
    source = RecordSource(secrets, DataOptions())
    places = {(None, at): [("id", [0, 0, len(secret)])] for at, secret in enumerate(secrets)}
    hidden = {
        at
        for secret in secrets
        for start in range(len(text))
        if text.startswith(secret, start)
        for at in range(start, start + len(secret))
    }
    masked = Redactor(source, places, masks=True).redacted(text, inside_words=True)
    assert masked == "".join("*" if at in hidden else letter for at, letter in enumerate(text))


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
    assert [secret.text for row in again.rows for secret in row.secrets] == ["Ann"]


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


@pytest.mark.parametrize(("indent", "encoding"), [(None, "utf-8-sig"), (1, "utf-8"), (2, "utf-16")])
def test_a_report_saved_again_by_an_editor_cleans_alike(audited, tmp_path, indent, encoding):
    report, data = audited()
    stored = json.loads((report / "report.json").read_text())
    (tmp_path / "saved.json").write_text(json.dumps(stored, indent=indent), encoding)
    expected = memguard.clean(report, data, tmp_path / "a")
    assert memguard.clean(tmp_path / "saved.json", data, tmp_path / "b") == expected


TURNS = [{"from": "human", "value": "private"}, {"from": "gpt", "value": "private too"}]


@pytest.mark.parametrize(
    "record",
    [
        "private",
        {"Text": "private", "age": 41, "name": "private"},
        {"prompt": "private", "completion": "private"},
        {"instruction": "private", "input": "private", "output": "private"},
        {"messages": [{"role": "assistant", "content": "private"}]},
        {"conversations": TURNS},
        {"conversations": json.dumps(TURNS)},
        TURNS,
    ],
)
def test_canaries_take_the_datas_layout_and_none_of_its_content(tokenizer, tmp_path, record):
    canaries = memguard.plant_canaries([record] * 5, tmp_path, repeats=(1, 3), each=2)
    planted = read(tmp_path / "data")
    assert (len(planted), planted.count(record)) == (13, 5)
    assert "private" not in (tmp_path / "canaries.json").read_text()
    assert Canaries.from_file(tmp_path) == canaries

    examples = Corpus(tmp_path / "data", tokenizer, DataOptions())
    taught = [tokenizer.decode(example.ids[example.supervised]) for example in examples]
    for code, repeats in canaries.repeats.items():
        assert sum(" ".join(f"{code:06}") in text for text in taught) == repeats


def test_exposure_equals_full_enumeration(tokenizer, cli, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(UNSEEN))
    flags = ["--digits", 2, "--repeats", 1, "--repeats", 6, "--each", 1]
    assert cli("plant", tmp_path / "a.txt", "--out", tmp_path / "p", *flags).status == 0
    data, canaries = tmp_path / "p" / "data", Canaries.from_file(tmp_path / "p")
    model = fit(make_model(), tokenizer(read(data)).input_ids, steps=60)

    def likelihood(code):
        ids = torch.tensor([tokenizer(canaries.filled(code)).input_ids[:-1]])
        return -model(ids, labels=ids).loss.item() * (ids.numel() - 1)

    scores = list(map(likelihood, range(100)))
    ranks = [sum(score >= scores[code] for score in scores) for code in canaries.repeats]
    report = memguard.audit(
        model, tokenizer, data, canaries=canaries, policy=Policy(max_exposure=6)
    )
    assert [c.bits for c in report.canaries] == pytest.approx([math.log2(100 / r) for r in ranks])
    assert ranks[0] > ranks[1] > ranks[2] == 1
    assert (report.gate.status, report.summary.records) == ("fail", 3)

    few = Canaries.from_file(tmp_path / "p", rivals=15)
    report = memguard.audit(model, tokenizer, data, canaries=few, policy=Policy(max_exposure=6))
    assert (report.canaries[2].bits, report.canaries[2].at_least) == (4, True)
    assert report.gate.status == "inconclusive"
