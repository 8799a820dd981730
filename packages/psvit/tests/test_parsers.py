"""Seeded properties of each parser: what is written comes back, and damage is named."""

import contextlib
import gzip
import json
import re
import shutil
import struct
from pathlib import Path

import numpy as np
import psvit_kit as kit
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import psvit
from psvit import InputError, cli
from psvit.data import datasets
from psvit.data.arrays import in_usual_order
from psvit.data.clips import UNSPLIT, split_within
from psvit.data.images import natural
from psvit.data.sources import find_clips
from psvit.reports.layout import column

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
SCALARS = st.booleans() | st.integers(-3, 40) | st.floats(-9, 9) | st.sampled_from(["GS+LT", "mse"])
SETTINGS = st.dictionaries(st.from_regex(r"x[a-z]{1,4}_[a-z]{1,4}", fullmatch=True), SCALARS)
VALUES = st.recursive(SCALARS | st.none(), lambda x: st.lists(x, max_size=3), max_leaves=4)


def damaged(stored, place, damage):
    return stored[:place] + damage + stored[place + len(damage) :]


@seeded
@given(SETTINGS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n"]))
def test_settings_come_back_from_toml_and_from_set(tmp_path_factory, values, encoding, end):
    path = tmp_path_factory.getbasetemp() / "run.toml"
    lines = [f"{name.title().replace('_', '-')} = {json.dumps(x)}" for name, x in values.items()]
    path.write_bytes(end.join([*lines[:1], "", "[table]", *lines[1:]]).encode(encoding))
    assert cli.from_toml(path) == values
    assert cli.from_assignments(f" {name} ={x}" for name, x in values.items()) == values


@seeded
@given(
    st.sampled_from(["data", "out", "init", "size", "fps", "a.b", ""]),
    st.text()
    | st.text('"~[]{}x=0123456789\n\\u')
    | st.sampled_from(['"~nobody-here/a"', '"\\u0000"']),
)
def test_any_text_gives_options_or_an_input_error(tmp_path_factory, name, text):
    path = tmp_path_factory.getbasetemp() / "any.toml"
    path.write_text(line := f"{name}={text}", "utf-8")
    for parse, source in (
        (cli.from_toml, path),
        (cli.from_assignments, [line]),
    ):
        with contextlib.suppress(InputError):
            options = cli.merged({"data": "a", "out": "b"}, parse(source))
            assert isinstance(options["data"], str)


@seeded
@given(st.integers(0, 999), st.sampled_from([".{}", "{}.", "0{}", "{}e-3", "{}E2", "+{}"]))
def test_a_number_may_be_written_as_on_a_calculator(digits, form):
    text = form.format(digits)
    assert cli.from_assignments([f"lr={text}"]) == {"learning_rate": float(text)}


@seeded
@given(st.integers(1, 9999), st.integers(1, 9999), st.sampled_from(["x", " X ", "\u00d7"]))
def test_a_size_comes_back(height, width, times):
    options = {"data": "a", "out": "b", "size": f"{height}{times}{width}"}
    assert cli.merged({}, options)["size"] == (height, width)


@seeded
@given(st.lists(st.floats(-1e9, 1e9), min_size=1))
def test_a_column_of_a_table_reads_back_and_its_points_line_up(values):
    cells, largest = column(values, 3), max(map(abs, values))
    assert np.allclose([*map(float, cells)], values, rtol=0, atol=0.0051 * largest)
    assert len({len(cell.partition(".")[2].partition("e")[0]) for cell in cells}) == 1


@seeded
@given(st.permutations("NTCHW"))
def test_axes_undo_any_order(order):
    clips = np.arange(720).reshape(2, 3, 4, 5, 6)
    stored = clips.transpose(["NTCHW".index(axis) for axis in order])
    assert np.array_equal(in_usual_order(stored, "".join(order).lower()), clips)


@seeded
@given(
    st.text("ab é²_", max_size=4), st.lists(st.integers(0, 10**6), unique=True), st.integers(1, 8)
)
def test_frames_sort_by_number(prefix, numbers, digits):
    paths = {number: Path(f"{prefix}{number:0{digits}}.png") for number in numbers}
    assert sorted(paths.values(), key=natural) == [paths[number] for number in sorted(numbers)]


@settings(seeded, max_examples=20)
@given(
    st.dictionaries(st.sampled_from(["a_", "b 1-", "É", ""]), st.integers(2, 11), min_size=1),
    st.integers(0, 1),
)
def test_frames_in_one_folder_are_a_clip_for_each_prefix(tmp_path_factory, lengths, first):
    folder = tmp_path_factory.mktemp("frames")
    for prefix, length in lengths.items():
        for time in range(length):
            Image.new("L", (8, 8), time).save(folder / f"{prefix}{first + time}.png")
    clips = find_clips(folder).clips()
    levels = [[block.max() for block in clip.blocks(0, clip.length)] for clip in clips]
    assert sorted(levels) == sorted(list(range(length)) for length in lengths.values())


@settings(seeded, max_examples=20)
@given(st.lists(st.integers(1, 3), min_size=3, max_size=12), st.sampled_from(["mp4", "mkv"]))
def test_each_sample_of_a_video_is_the_frame_then_on_show(tmp_path_factory, holds, suffix):
    path, stamps = tmp_path_factory.mktemp("video") / f"a.{suffix}", 100 * np.cumsum([0, *holds])
    kit.write_video(path, kit.numbered(len(stamps)), stamps=stamps.tolist())
    (clip,) = find_clips(path, fps=10).clips()
    shown = [round(block[0, 1, -1, -1] / 5) for block in clip.blocks(0, sum(holds))]
    assert shown == np.repeat(range(len(holds)), holds).tolist()


@seeded
@given(
    st.sampled_from(["shards", "ood_ranges", "format_version"]),
    VALUES | st.lists(st.fixed_dictionaries({"file": VALUES | st.text()}), max_size=2),
)
def test_an_edited_manifest_is_read_or_refused(tmp_path_factory, name, value):
    folder = tmp_path_factory.getbasetemp() / "edited set"
    manifest = shutil.copytree(kit.STORED / "set", folder, dirs_exist_ok=True) / "dataset.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {name: value}))
    with contextlib.suppress(InputError):
        assert find_clips(folder).splits.keys() == {"train", "val", "test"}


@seeded
@given(
    st.sampled_from(["train", "val", "test", "ood"]), st.text("xyz"), st.text("_- .0", min_size=1)
)
def test_a_split_is_a_whole_word_of_a_name(split, word, gap):
    assert split_within(f"{word}{gap}{split.upper()}{gap}{word}") == split
    assert split_within(f"{word}x{split}{gap}") == UNSPLIT


@settings(seeded, max_examples=15)
@given(st.integers(1, 3), st.integers(1, 12), st.integers(0, 99))
def test_a_tfrecord_comes_back(tmp_path_factory, count, length, seed):
    clips = np.random.default_rng(seed).integers(256, size=(count, length, 64, 64, 3), dtype="u1")
    path = tmp_path_factory.getbasetemp() / "whole.tfrecords"
    path.write_bytes(kit.tfrecord(clips))
    read = [clip.blocks(0, clip.length)[0] for clip in datasets.bair_clips(path)]
    assert np.array_equal(read, clips.transpose(0, 1, 4, 2, 3))


@seeded
@given(st.integers(0, 90), st.binary(min_size=1, max_size=12))
def test_a_damaged_tfrecord_is_read_or_named(tmp_path_factory, place, damage):
    path = tmp_path_factory.getbasetemp() / "damaged.tfrecords"
    path.write_bytes(damaged(kit.tfrecord([kit.numbered(1, (64, 64))]), place, damage))
    try:
        outcome = str(datasets.bair_clips(path)[0].blocks(0, 1)[0].shape)
    except InputError as error:
        outcome = str(error)
    assert outcome == "(1, 3, 64, 64)" or "damaged.tfrecords is corrupt" in outcome


@seeded
@given(st.integers(0, 9), st.booleans(), st.integers(0, 30), st.binary(max_size=3), st.booleans())
def test_an_idx_file_is_read_or_named(tmp_path_factory, side, is_packed, place, damage, is_cut):
    whole = struct.pack(">4I", 0x803, 10, side, side) + bytes([200] * 10 * side**2)
    whole = gzip.compress(whole, mtime=0) if is_packed else whole
    path = tmp_path_factory.getbasetemp() / "digits-idx3"
    path.write_bytes(whole[:place] if is_cut else damaged(whole, place, damage))
    try:
        outcome = str(datasets.moving_mnist(path).endless(0, 2).shape)
    except InputError as error:
        outcome = str(error)
    assert outcome == "(2, 1, 64, 64)" or re.search("digits-idx3.* (corrupt|damaged)", outcome)
    assert outcome == "(2, 1, 64, 64)" or is_cut or damage or not side


@settings(seeded, max_examples=120)
@given(st.data(), st.sampled_from(["config.json", "run.json", "history.json"]), VALUES)
def test_an_edited_run_is_loaded_or_refused(tmp_path_factory, data, name, value):
    run = shutil.copytree(
        kit.STORED / "run", tmp_path_factory.getbasetemp() / "edited", dirs_exist_ok=True
    )
    stored = json.loads((run / name).read_text())
    table = data.draw(st.sampled_from([stored, stored.get("model", stored)]))
    table[data.draw(st.sampled_from(sorted(table)))] = value
    (run / name).write_text(json.dumps(stored))
    with contextlib.suppress(InputError):
        assert (psvit.export(run, run.with_name("exported"), overwrite=True) / "README.md").exists()
