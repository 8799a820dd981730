"""Files as people save them."""

import csv
import gzip
import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from memguard_kit import python
from memguard_layouts import seeded

import memguard
from memguard.data.corpus import parse
from memguard.data.sources import RecordSource

TEXTS = ['Café, "noir"; two\r\nlines \r\n', "  =1+2\ttabbed", "third"]
RECORDS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]


def read(path, **options):
    options = memguard.DataOptions(**options)
    parsed = list(parse(RecordSource(path, options), options))
    return [texts.values[0] for *_, (texts,) in parsed], [r.source.line for r, *_ in parsed]


def table(delimiter=",", header=("id", "text"), ending="\r\n"):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator=ending)
    writer.writerows([header, *(record.values() for record in RECORDS)])
    return file.getvalue()


def json_lines(ending="\n"):
    return "".join(json.dumps(record, ensure_ascii=False) + ending for record in RECORDS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table()),
        ("a.CSV", table(";", (" ID", "Text "), "\n")),
        ("a.csv", table("\t")),
        ("a.tsv", table("\t")),
        ("a.csv", "sep=;\r\n" + table(";")),
        ("a.csv", "Clinic export\r\n\r\n" + table() + ",\r\n\r\n"),
        ("a.csv", "Clinic export;\r\n;\r\n" + table(";")),
        ("a.jsonl", json_lines()),
        ("a.jsonl", "\r\n" + json_lines("\r\n\r\n")),
        ("a.json", json_lines()),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.jsonl", json.dumps(RECORDS)),
        ("a.json", json.dumps({"version": 1, "data": RECORDS})),
        ("a.json", json.dumps({"text": TEXTS})),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps({"version": 1, "text": TEXTS})),
        ("a.json", json.dumps({"text": dict(enumerate(TEXTS))})),
        ("a.json", json.dumps([{"from": "a@b.example", "content": text} for text in TEXTS])),
    ],
)
def test_every_form_gives_the_same_untouched_text(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert read(tmp_path / name)[0] == TEXTS


def test_a_record_is_named_by_its_first_line(tmp_path):
    (tmp_path / "a.csv").write_text("Title\n\n" + table(), newline="")
    assert read(tmp_path / "a.csv")[1] == [4, 7, 8]
    (tmp_path / "a.json").write_text(json.dumps(RECORDS, indent=1))
    assert read(tmp_path / "a.json")[1] == [2, 6, 10]
    (tmp_path / "a.jsonl").write_text(json_lines("\r\n\r\n"), newline="")
    assert read(tmp_path / "a.jsonl")[1] == [1, 3, 5]


@seeded
@given(st.lists(st.text('ab ,;\t"\r\n|é'), min_size=1), st.sampled_from(",;\t"))
def test_any_table_that_csv_writes_reads_back(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "property.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    # With one tab on every line, it is also a table without quoting, and is read as that.
    lines = [line for line in path.read_text("utf-8").split("\n") if line.strip()]
    assume(len(lines) == len(texts) + 1 or {line.count("\t") for line in lines} != {1})
    assert read(path)[0] == texts


def test_no_record_is_dropped_or_changed_in_silence(tmp_path):
    (tmp_path / "a.csv").write_text("note\nfirst\nAnswer\nlast\n")
    assert read(tmp_path / "a.csv")[0] == ["first", "Answer", "last"]
    for name, content, note in (
        ("a.csv", "Title\n" + table(), "taken for a title: 1"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb 2"\n', "its quotes as text"),
        ("a.tsv", 'id\ttext\n1\t"a\nb\n2\tb 2"\n', "join several lines"),
    ):
        (tmp_path / name).write_text(content)
        assert note in memguard.inspect(tmp_path / name)["notes"][0]


def test_chats_in_a_table(tmp_path):
    chat = [{"name": "a", "role": "user", "content": "it's"}]
    datasets.Dataset.from_dict({"id": [1, 2], "messages": ["", repr(chat)]}).to_csv(
        tmp_path / "a.csv"
    )
    found = memguard.inspect(tmp_path / "a.csv")
    assert (found["layouts"], found["lengths"]["characters"]["max"]) == ({"chat": 2}, 4)


def test_a_space_after_each_separator(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "a, b"\n2, c\n')
    assert read(tmp_path / "a.csv")[0] == ["a, b", "c"]


def test_unquoted_tsv_keeps_its_quotes(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Hello," she said\n2\t"open\n3\tend\n')
    assert read(tmp_path / "a.tsv")[0] == ['"Hello," she said', '"open', "end"]


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("line", (["a", "b ", "c"], [2, 3, 5])),
        ("paragraph", (["a\r\nb ", "c"], [2, 5])),
        ("file", (["a\r\nb \r\n\r\nc"], [2])),
    ],
)
def test_text_files(tmp_path, unit, expected):
    (tmp_path / "a.txt").write_bytes(b"\r\na\r\nb \r\n\r\nc\r\n")
    assert read(tmp_path / "a.txt", text_unit=unit) == expected


def test_a_folder_is_read_in_natural_order_and_other_files_are_counted(tmp_path):
    (tmp_path / "10.txt").write_text("last")
    (tmp_path / "2.jsonl.gz").write_bytes(gzip.compress(json_lines().encode()))
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "3.parquet")
    (tmp_path / "README.txt").write_text("not data")
    (tmp_path / "audit" / ".unfinished").mkdir(parents=True)
    (tmp_path / "audit" / "report.json").write_text("{}")
    (tmp_path / "._2.jsonl").write_bytes(b"\0\5")
    assert read(tmp_path)[0] == [*TEXTS, *TEXTS, "last"]
    found = memguard.inspect(tmp_path)
    assert (found["unread"], found["notes"][0][-12:]) == ([], "not read: 2.")


@pytest.mark.parametrize(
    ("name", "part"),
    [("a.csv", '"text",id\r\na,1\r\n'), ("a.txt", "a\r\n"), ("a.jsonl", '{"text": "a"},\r\n')],
)
def test_files_that_were_joined_with_their_marks(tmp_path, name, part):
    (tmp_path / name).write_bytes(f"\ufeff\ufeff{part}\ufeff{part}\x1a".encode())
    assert read(tmp_path / name)[0] == ["a", "a"]


def test_json_nests_a_hundred_levels_and_no_more(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "a", "x": ' + "[" * 99 + "]" * 99 + ', "y": []}')
    assert read(path)[0] == ["a"]
    path.write_text('{"text": "a", "x": ' + "[" * 100 + "]" * 100 + "}")
    with pytest.raises(memguard.InputError, match=r"line 1.*over 100 levels"):
        read(path)


def test_a_link_back_to_the_folder_repeats_no_record(tmp_path):
    (tmp_path / "a.txt").write_text("only")
    (tmp_path / "latest").symlink_to(tmp_path)
    assert read(tmp_path)[0] == ["only"]


def test_notes_on_many_files_are_counted(tmp_path):
    for number in range(30):
        (tmp_path / f"{number}.txt").write_text("café", "cp1252")
    notes = memguard.inspect(tmp_path, memguard.DataOptions(split="test"))["notes"]
    assert notes[0].endswith("has no splits, so all of it was read, not 'test'.")
    assert notes[12:] == ["Further notes on files: 19."]


def test_data_sets_and_collections(tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS)
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([2]))
    splits.save_to_disk(tmp_path)
    for records in (
        dataset,
        splits,
        tmp_path,
        dataset.to_iterable_dataset(),
        dataset.to_pandas(),
        dataset["text"],
        {"text": TEXTS},
        iter(TEXTS),
    ):
        assert read(records)[0] == TEXTS
    assert read(tmp_path, split="test")[0] == TEXTS[2:]


def test_text_field_takes_nested_fields_and_lists_of_sentences():
    records = [{"a": {"b": ["One.", "Two."]}, "title": "no"}]
    assert read(records, text_field="a.b")[0] == ["One. Two."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "no records"),
        ("a.csv", b"id,text\n", "no records"),
        ("a.json", b"[]", "no records"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "a.jsonl, line 3: .*JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: .*JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"id": 2}\n', "line 2: it is not clear which field"),
        ("a.jsonl", b'{"text": {"a": 1}}', "line 1: .*should be text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        ("a.jsonl", b'{"completion": "a"}', "not clear which field"),
        ("a.jsonl", b"7\n", "expected text or an object"),
        ("a.jsonl", b'{"text": ' + b"[" * 200_000, "nested too deeply"),
        ("a.jsonl", b'{"note": "a", "plan": "b"}', "--text-field: note, plan"),
        ("a.jsonl", b'{"text": "a", "prompt": "b", "completion": "c"}', "could be read as"),
        ("a.jsonl", b'{"messages": [{"content": "a"}]}', r"messages\[0\] has no 'role'"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1]}', "'labels' has 1 entries"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [2, 3]}', "unshifted"),
        ("a.jsonl", b'{"input_ids": [1, "a"]}', "whole numbers"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n3,d\n", "line 3: 3 fields"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,d\n', "line 3: .*quotes"),
        ("a.csv", b"text,text\na,b\n", "same name"),
        ("a.txt", "é\n".encode() + b"\xe9\n", "line 2: its encoding is not UTF-8"),
        ("a.parquet", b"PAR1", "not a whole Parquet"),
        ("a.txt.gz", gzip.compress(b"abc" * 99)[:-9], "damaged"),
        ("a.xlsx", b"PK", "not a whole xlsx"),
        ("a.xls", b"PK", "Save it as one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_place_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(memguard.InputError, match=message):
        memguard.inspect(tmp_path / name)


def test_data_is_read_and_public_text_is_found_without_torch():
    modules = "corpus, public, writing"
    result = python("-c", f"from memguard.data import {modules}; import sys; print(*sys.modules)")
    assert "memguard.data.chat_templates" in result.stdout.split()
    assert "torch" not in result.stdout.split()
