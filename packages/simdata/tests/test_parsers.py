"""Seeded properties of every parser: what was written is read back, and damage is an InputError."""

import contextlib
import gzip
import itertools
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from simdata import ClipDataset, InputError, Simulator, check
from simdata.cli import _interval, _named, _two_numbers
from simdata.idx import read_idx

STORED = Path(__file__).parent / "stored" / "format-1"
seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)
numbers = st.floats(allow_nan=False, allow_infinity=False)
noise = st.text("0123456789x/:=.-+e_ ²٣naif", max_size=8)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("idx"), itertools.count()

    def save(content):
        (path := folder / str(next(names))).write_bytes(content)
        return path

    return save


@seeded
@given(st.tuples(*[st.integers(1, 5)] * 3), st.sampled_from([bytes, gzip.compress]))
def test_idx_files_plain_or_gzipped(saved, shape, pack):
    array = np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)
    path = saved(pack(struct.pack(">4i", 2051, *shape) + array.tobytes()))
    np.testing.assert_array_equal(read_idx(path, 3), array)


@seeded
@given(st.tuples(*[st.sampled_from([0, 1, 2, 2**32 - 1])] * 3), st.integers(0, 20), st.booleans())
@example((0, 2**32 - 1, 2**32 - 1), 16, False)
def test_an_idx_file_that_is_cut_or_misdescribed_is_refused(saved, shape, length, is_gzipped):
    content = struct.pack(">4I", 2051, *shape) + bytes(5)
    with pytest.raises(InputError):
        read_idx(saved((gzip.compress(content) if is_gzipped else content)[: min(length, 16)]), 3)


@seeded
@given(numbers, numbers, st.integers(0, 10**6), st.integers(0, 10**6))
def test_flags_are_read_as_written(low, high, job, jobs):
    ((name, text),) = _named("--range", [f" speed = {low}:{high}"]).items()
    assert (name, _interval("--range", name, text)) == ("speed", (low, high))
    assert _interval("--range", name, str(low)) == (low, low)
    assert _two_numbers("--shard", f"{job} / {jobs}", "/", "I/N") == (job, jobs)


@seeded
@given(noise)
@example("9" * 400)
def test_any_text_in_a_flag_is_read_or_refused(text):
    with contextlib.suppress(InputError):
        assert min(_two_numbers("--shard", text, "/", "I/N")) >= 0
    with contextlib.suppress(InputError):
        span = Simulator("moon", ranges={"mass": _interval("--range", "mass", text)}).ranges["mass"]
        assert 0 <= span.low <= span.high < np.inf
    for name in ("substeps", "restitution"):
        with contextlib.suppress(InputError):
            assert getattr(Simulator("roller", settings={name: text}).system, name) == float(text)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return Path(shutil.copytree(STORED / "scenes", tmp_path_factory.mktemp("parsed") / "scenes"))


@settings(seeded, max_examples=200)
@given(st.data(), st.sampled_from([..., None, "x", -1, 0, 2.5, 10**30, [], {}, {"x": 1}]))
def test_a_manifest_with_any_value_changed_or_gone_is_read_or_refused(scenes, data, value):
    facts = holder = json.loads((STORED / "scenes/dataset.json").read_text())
    key = data.draw(st.sampled_from(list(facts)))
    while isinstance(inner := holder[key], dict | list) and inner and data.draw(st.booleans()):
        keys = list(inner) if isinstance(inner, dict) else range(len(inner))
        holder, key = inner, data.draw(st.sampled_from(keys))
    if value is ...:
        del holder[key]
    else:
        holder[key] = value
    (scenes / "dataset.json").write_text(json.dumps(facts))
    with contextlib.suppress(InputError):
        if check(scenes).ok:
            assert [item["frames"].shape for item in ClipDataset(scenes)] == [(3, 3, 8, 8)]
