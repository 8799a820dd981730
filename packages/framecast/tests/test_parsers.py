"""Seeded properties of each parser: what was written reads back, and junk gets an InputError."""

import contextlib
import csv
import gzip
import json
import struct
import unicodedata
from pathlib import Path

import h5py
import numpy as np
import pytest
from framecast_kit import read, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from framecast import InputError, Labels, cli
from framecast._common.text import read_text
from framecast.codecs.boxes import Boxes
from framecast.codecs.labels import parse_label
from framecast.codecs.text import tokenize
from framecast.readers.files import natural
from framecast.splits import sentence_of_each

TEXT, IMAGE = "text-classification", "image-classification"
seeded = settings(max_examples=50, deadline=None, derandomize=True, database=None)
texts = st.lists(st.text('ab ,;|"\n\té\u2028', max_size=9).map("x{}y".format), min_size=1)
keys = st.sampled_from(["text", "label", "split", "path", "questions", "choices", "tubes"])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("ab1", max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=12,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsed")


def texts_in(path):
    return [example.fields["text"] for example in read(TEXT, path)]


@seeded
@given(
    st.lists(st.text("ab é猫😀", max_size=6).map("text,{}".format), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([bytes, gzip.compress]),
)
def test_text_reads_back_in_any_encoding(folder, lines, encoding, ending, packed):
    (folder / "a.txt").write_bytes(packed(ending.join(lines).encode(encoding)))
    assert read_text(folder / "a.txt") == "\n".join(lines)


@seeded
@given(texts, st.sampled_from(",;\t|"))
def test_what_a_csv_writer_wrote_reads_back(folder, cells, delimiter):
    with (folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [("text", "label"), *((text, 1) for text in cells)]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert texts_in(folder / "a.csv") == cells


@seeded
@given(
    st.permutations(["id", "text", "label"]),
    st.lists(st.sampled_from(["Review, May", "Class; 2026", "label\t(0 or 1)", "a|b", ""])),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_the_header_is_found_in_any_order_under_any_title(folder, names, title, delimiter, quoting):
    with (folder / "a.csv").open("w", newline="") as file:
        file.writelines(f"{line}\r\n" for line in title[:19])
        writer = csv.DictWriter(file, names, delimiter=delimiter, quoting=quoting)
        writer.writeheader()
        writer.writerow({"id": 1, "text": "review", "label": "class"})
    assert texts_in(folder / "a.csv") == ["review"]


@seeded
@given(texts, st.sampled_from([None, 1]))
def test_json_reads_back_as_lines_a_list_or_a_list_in_an_object(folder, cells, indent):
    rows = [{"text": text, "label": 1} for text in cells]
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    wholes = [("a.json", json.dumps(x, indent=indent)) for x in (rows, {"tubes": rows})]
    for name, stored in [("a.jsonl", lines), ("a.json", lines), *wholes]:
        (folder / name).write_text(stored, encoding="utf-8")
        assert texts_in(folder / name) == cells


@seeded
@given(
    st.binary(max_size=30)
    | st.text('a1,;\t"\n\0{}[]:', max_size=30).map(lambda x: f"text,label\n{x}".encode())
    | json_values.map(lambda x: json.dumps(x).encode())
    | json_values.map(lambda x: json.dumps([{"text": x, "label": x}]).encode()),
    st.sampled_from(["b.csv", "b.tsv", "b.json", "b.jsonl"]),
)
def test_any_table_gives_texts_or_is_refused_by_name(folder, stored, name):
    (folder / name).write_bytes(stored)
    try:
        found = texts_in(folder / name)
    except InputError as error:
        found = [str(error)]
        assert name in found[0]
    assert {type(text) for text in found} == {str}


@seeded
@given(st.tuples(*[st.integers(1, 5)] * 3), st.data())
def test_idx_files_read_back_and_a_cut_one_is_refused(tmp_path_factory, shape, data):
    root, pixels = tmp_path_factory.mktemp("idx"), np.arange(np.prod(shape), dtype=np.uint8)
    whole = struct.pack(">4I", 0x803, *shape) + pixels.tobytes()
    (root / "labels-idx1").write_bytes(struct.pack(">2I", 0x801, shape[0]) + bytes(shape[0]))
    (root / "images-idx3").write_bytes(whole)
    assert np.array_equal([e.fields["image"] for e in read(IMAGE, root)], pixels.reshape(shape))
    (root / "images-idx3").write_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))])
    with pytest.raises(InputError, match="not a whole idx file"):
        read(IMAGE, root)


@seeded
@given(json_values, st.sampled_from(["version", "shards", "shard", "file", "scene", "questions"]))
def test_a_simdata_set_with_any_part_changed_is_read_or_refused(tmp_path_factory, value, part):
    def written(changes):
        questions = changes.get("questions", [{"question": "why?", "answer": "so"}])
        shard = changes.get("shard", {"file": changes.get("file", "train-00000.h5")})
        manifest = {"format_version": changes.get("version", 1)}
        manifest["shards"] = changes.get("shards", [shard])
        (root / "dataset.json").write_text(json.dumps(manifest))
        write_jsonl(root / "train-00000.jsonl", [changes.get("scene", {"questions": questions})])
        return root

    root = tmp_path_factory.mktemp("scenes")
    with h5py.File(root / "train-00000.h5", "w") as file:
        file["frames"] = np.zeros((1, 2, 1, 8, 8), np.uint8)
    assert [e.fields["answer"] for e in read("video-qa", written({}))] == ["so"]
    with contextlib.suppress(InputError):
        assert [e.fields["answer"] for e in read("video-qa", written({part: value}))] == ["so"]


def boxes_in(cell):
    return Boxes("video").parse([np.zeros((1, 8, 8)), cell], Path).boxes


@seeded
@given(
    st.lists(st.tuples(*[st.floats(-9, 999)] * 4), min_size=1),
    st.sampled_from([",", ", ", "\t", " ", ";"]),
)
def test_boxes_read_back_and_those_without_area_are_absent(boxes, separator):
    wanted = [box if min(box[2:]) > 0 else [np.nan] * 4 for box in boxes]
    lines = "\r\n\r\n".join(separator.join(map(str, box)) for box in boxes)
    sheet = "".join('"{}","{}","{}","{}",\n,,,,\n'.format(*box) for box in boxes)
    predicted = json.dumps([box if min(box[2:]) > 0 else None for box in boxes])
    for cell in (lines, f"X,Y,Width,Height\n{sheet}", json.dumps(boxes), predicted, boxes):
        np.testing.assert_array_equal(boxes_in(cell), wanted)
    with pytest.raises(InputError, match=f"line {2 * len(boxes)} is '1,2,3'"):
        boxes_in(f"{lines}\n1,2,3")


@seeded
@given(st.text("12,. \n[]-e", max_size=20) | json_values | st.just([[10**400] * 4]))
def test_any_cell_gives_boxes_or_is_refused(cell):
    with contextlib.suppress(InputError):
        assert boxes_in(cell).shape[1:] == (4,)


@seeded
@given(st.sets(st.text("ab_é1", min_size=1, max_size=5)), st.sampled_from([",", "; ", " | "]))
def test_a_set_of_labels_reads_back_however_it_is_listed(labels, separator):
    listed = list(labels)
    for cell in (separator.join(listed), json.dumps(listed), repr(listed), listed):
        assert Labels("labels").parse([cell], Path) == tuple(sorted(labels))


@seeded
@given(st.text(max_size=12) | json_values)
def test_a_label_is_refused_or_is_its_own_clean_form(cell):
    try:
        label = parse_label(cell)
    except InputError:
        return
    assert parse_label(label) == label == label.strip() != ""


@seeded
@given(st.text(max_size=30))
def test_words_hold_every_visible_character_in_order(text):
    visible = unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "")
    assert "".join(tokenize(text)) == "".join(visible.split())


@seeded
@given(st.booleans() | st.integers() | st.floats(allow_nan=False) | st.sampled_from(["GS+T", "l1"]))
def test_a_setting_keeps_its_value_and_type(value):
    (found,) = cli._settings([f" Some-Name = {value}"]).items()
    assert (*found, type(found[1])) == ("some_name", value, type(value))


@seeded
@given(st.lists(st.integers(0, 9999), unique=True))
def test_names_sort_by_their_numbers(numbers):
    names = [Path(f"frame {number}.png") for number in numbers]
    assert sorted(names, key=natural) == [Path(f"frame {n}.png") for n in sorted(numbers)]


@seeded
@given(st.lists(st.lists(st.sampled_from("abcdefg"), min_size=3, max_size=6), min_size=1))
def test_a_phrase_belongs_to_the_one_sentence_that_holds_it(sentences):
    rows = sorted({" ".join(s[start:]) for s in sentences for start in range(len(s))})
    whole = [row for row in rows if sum(row in other for other in rows) == 1]
    holders = [[rows.index(other) for other in whole if row in other] for row in rows]
    assert sentence_of_each(rows) == [x[0] if len(x) == 1 else None for x in holders]
