"""Limits and streaming. The root's tests/test_tables.py has the formats, in every package."""

import gzip
import json
import tracemalloc

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memguard._common import json_tables, tables, text
from memguard._common.columns import column_named
from memguard._common.errors import InputError
from memguard._common.tables import Table

LIMIT = 5000
WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "records.json": lambda frame, path: frame.to_json(path, orient="records"),
    "table.json": lambda frame, path: frame.to_json(path, orient="table", index=False),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


@pytest.fixture
def small_limits(monkeypatch):
    for module in (text, tables, json_tables):
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", LIMIT)
    monkeypatch.setattr(text, "MAX_DETECTED_BYTES", 1000)


def records(path):
    return [row.record for row in Table(path, [["text"]])]


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("piece", ["ten chars.", "two\nlines."])
@pytest.mark.parametrize("name", WRITERS)
def test_the_limit_is_on_a_record_and_not_on_the_file(name, piece, tmp_path):
    frame = pd.DataFrame({"id": list("abc"), "text": piece * (LIMIT // 12)})
    WRITERS[name](frame, tmp_path / name)
    assert records(tmp_path / name) == frame.to_dict("records")
    frame.loc[1, "text"] = piece * (LIMIT // 10 + 1)
    WRITERS[name](frame, tmp_path / name)
    with pytest.raises(InputError, match=f"{name}, .*one record of over 5,000 characters"):
        records(tmp_path / name)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("piece", [b"a", b"a,"])
@pytest.mark.parametrize(
    ("suffix", "start"),
    [("csv", b"text\n"), ("tsv", b"text\n"), ("jsonl", b'{"text": "'), ("json", b'{"text": "')],
)
def test_an_endless_line_is_refused_without_being_read(suffix, start, piece, tmp_path):
    path = tmp_path / f"a.{suffix}.gz"
    path.write_bytes(gzip.compress(start + piece * 10**7, 1))

    def refuse():
        with pytest.raises(text.TooLongError):
            records(path)

    assert peak_of(refuse) < 2 * 10**6


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("name", [name for name in WRITERS if name != "a.xlsx"])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(name, tmp_path):
    peaks = []
    for count in (2500, 10_000):
        WRITERS[name](pd.DataFrame({"id": range(count), "text": "word " * 40}), tmp_path / name)
        peaks.append(peak_of(lambda: sum(1 for _ in Table(tmp_path / name, [["text"]]))))
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.usefixtures("small_limits")
def test_a_large_object_must_wrap_one_array_of_records(tmp_path):
    rows, outside = [{"text": "a" * 99}] * 99, []
    (path := tmp_path / "a.json").write_text(json.dumps({"by": "Ann", "rows": rows, "year": 2024}))
    found = Table(path, [["text"]]).read(lambda _, fields: outside.append(fields))
    assert ([row.record for row in found], outside) == (rows, [{"by": "Ann", "year": 2024}])
    chat = [{"role": "user", "content": "a" * 99}] * 99
    for stored in ({"train": rows, "test": rows}, {"text": "a", "spans": rows}, {"turns": chat}):
        path.write_text(json.dumps(stored))
        with pytest.raises(text.TooLongError):
            records(path)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet.gz"])
def test_what_must_be_unpacked_whole_has_a_limit(name, tmp_path, monkeypatch):
    frame, path = pd.DataFrame({"text": ["a"]}), tmp_path / name
    frame.to_excel(path) if "xlsx" in name else path.write_bytes(gzip.compress(frame.to_parquet()))
    assert records(path) == [{"text": "a"}]
    monkeypatch.setattr(tables, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(InputError, match="unpacks to over"):
        records(path)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.text(), min_size=1), st.sampled_from([None, 2]), st.integers(1, 9))
def test_json_reads_the_same_wherever_its_blocks_end(texts, indent, size):
    rows = [{"text": each, "n": [1.5, None, True]} for each in texts]
    saved = json.dumps(rows, indent=indent).replace("\n", "\r\n")
    blocks = (saved[at : at + size] for at in range(0, len(saved), size))
    lines, found, _ = zip(*json_tables.JsonReader(blocks, "a", (), print).read(lines=False))  # noqa: B905
    assert list(found) == rows
    assert list(lines) == [2 + 8 * at if indent else 1 for at in range(len(texts))]


def test_a_column_is_found_by_its_exact_name_first():
    assert column_named(["Label", "label"], ["label"], "a") == "label"
    assert column_named(["class", "Gold Label"], ["gold_label", "class"], "a") == "Gold Label"
    with pytest.raises(InputError, match="both Label and LABEL may be label"):
        column_named(["Label", "LABEL"], ["label"], "a")


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_under_an_index_a_record_that_names_a_column_is_no_header(suffix, tmp_path):
    frame = pd.DataFrame({"body": ["It broke", "Why?", "Thanks"], "kind": ["bug", "question", "x"]})
    path = tmp_path / f"a{suffix}"
    (frame.to_csv if suffix == ".csv" else frame.to_excel)(path)
    assert [row.record for row in Table(path, [["text", "question"]])] == frame.to_dict("records")


@pytest.mark.parametrize(
    ("saved", "rows"),
    [
        ('text,label\n"a b", "pos"\nc, neg\n', [("a b", "pos"), ("c", "neg")]),
        ('label,text\npos, "a, b"\n', [("a, b", "pos")]),
        ('text,label\n"a, ""b""", x\n', [('a, "b"', " x")]),
        ('"","text","label"\n"1","a,b",NA\n"2","NA","NA"\n', [("a,b", ""), ("NA", "NA")]),
        ('"x, y",text,label\n1,a,NA\n', [("a", "NA")]),
    ],
)
def test_spaces_after_commas_and_rs_missing_values(saved, rows, tmp_path):
    (tmp_path / "a.csv").write_text(saved)
    assert [(row["text"], row["label"]) for row in records(tmp_path / "a.csv")] == rows
