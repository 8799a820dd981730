"""Seeded properties of every parser: what was written is read back, and damage is an InputError."""

import contextlib
import csv
import io
import json
import re

import conllu
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from probes_kit import STORED, random_parents

from probes import InputError, inspect
from probes.corpus import split_text
from probes.flags import for_api
from probes.readers.corpora import read_corpus, treebank_lines
from probes.readers.vectors import read_vectors

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
words = st.text("abé猫#(\"',;|=_0-", min_size=1, max_size=5)
sentences = st.lists(words, min_size=1, max_size=4).map(" ".join)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
endings = st.sampled_from(["\n", "\r\n", "\r"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parsed")

    def save(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return save


@seeded
@given(st.lists(st.text("a é猫\x85\u2028\x0c", min_size=1), min_size=1), encodings, endings)
def test_lines_in_any_encoding_and_ending(saved, lines, encoding, ending):
    assert treebank_lines(saved("a.txt", ending.join(lines).encode(encoding))) == lines


@seeded
@given(st.lists(st.tuples(words, st.booleans()), min_size=1, max_size=9), st.integers(0, 99))
def test_conllu_as_the_library_writes_it(saved, tokens, seed):
    parents = random_parents(np.random.default_rng(seed), len(tokens))
    rows = [
        dict.fromkeys(conllu.parser.DEFAULT_FIELDS)
        | {"id": n + 1, "form": form, "head": parents[n] + 1}
        | {"misc": {"SpaceAfter": "No"} if is_tight else None}
        for n, (form, is_tight) in enumerate(tokens)
    ]
    (found,) = read_corpus(saved("a.conllu", conllu.TokenList(rows).serialize())).sentences
    assert list(found.parents) == parents
    assert found.text == "".join(form + " " * (not tight) for form, tight in tokens).rstrip()
    assert [found.text[a:b] for a, b in found.spans] == [form for form, _ in tokens]


@seeded
@given(
    st.lists(st.tuples(sentences, words), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encodings,
)
def test_tables_as_the_csv_module_writes_them(saved, rows, separator, quoting, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("Text", "label"), *rows])
    found = read_corpus(saved("a.csv", text.getvalue().encode(encoding))).sentences
    assert [(own.text, own.label) for own in found] == rows


@seeded
@given(st.lists(st.tuples(sentences, words), min_size=1, max_size=5), st.sampled_from([None, 1]))
def test_json_in_lines_or_in_a_list(saved, rows, indent):
    records = [{"text": text, "label": label, "more": [{"a": "]"}]} for text, label in rows]
    for text in (json.dumps(records, indent=indent), "\n".join(map(json.dumps, records))):
        assert [(s.text, s.label) for s in read_corpus(saved("a.txt", text)).sentences] == rows


@seeded
@given(
    st.dictionaries(
        words,
        st.tuples(*[st.floats(width=32, allow_nan=False, allow_infinity=False)] * 2),
        min_size=1,
    ),
    st.booleans(),
    encodings,
)
def test_vectors_with_or_without_a_header(saved, table, has_header, encoding):
    lines = [f"{len(table)} 2"] * has_header + [f"{w} {x} {y}" for w, (x, y) in table.items()]
    found = read_vectors(saved("v.txt", "\r\n".join(lines).encode(encoding)), set(table))
    assert {word: tuple(vector) for word, vector in found.items()} == table


@seeded
@given(st.text())
def test_splitting_text_loses_only_space(text):
    found = split_text(text, 1)
    assert "".join(found.words) == re.sub(r"\s", "", text)
    assert all(found.words)


@seeded
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3)), min_size=1), st.text("01-, ²x"))
def test_lists_of_numbers(runs, noise):
    text = ", ".join(f"{first}-{first + more}" if more else str(first) for first, more in runs)
    wanted = [first + step for first, more in runs for step in range(more + 1)]
    assert for_api({"layers": text}) == {"layers": wanted}
    with contextlib.suppress(InputError):
        assert for_api({"layers": noise})["layers"]


SPLICES = [bytes([byte]) for byte in b'\0\t\n\r "#(),-.01:;[\\]_{|}\xff']
SPLICES += [b"", "²".encode(), b"9" * 5000, b"[" * 3000, b"null"]


@pytest.mark.parametrize(
    "name", ["dev.txt", "dev.conllu", "penn.mrg", "table.csv", "table.jsonl", "vectors.txt"]
)
@settings(seeded, max_examples=150)
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_by_name(saved, name, data):
    content = bytearray((STORED / "data" / name).read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        content[start : start + data.draw(st.integers(0, 4))] = data.draw(st.sampled_from(SPLICES))
    path, refusal = saved(name, bytes(content)), name
    try:
        assert read_vectors(path, {"the", "film"}) if "vectors" in name else inspect(path)["words"]
    except InputError as error:
        refusal = str(error)
    assert name in refusal
