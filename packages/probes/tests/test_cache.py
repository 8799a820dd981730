"""The cache resumes, is shared, and never gives stale features."""

import json
import logging
import os
import shutil
import subprocess
import sys
import time

import pytest
import torch
from probes_kit import (
    Calls,
    save,
    tiny,
    write,
)

import probes
from probes.corpus import Splits
from probes.features import activations, cache
from probes.features.activations import load_features
from probes.features.options import FeatureSettings
from probes.readers.corpora import read_corpus


def test_extraction_resumes_and_is_then_shared(bert, corpora, tmp_path, monkeypatch, caplog):
    calls = Calls(monkeypatch, activations, "word_vectors")
    whole, total = load_features(bert, corpora, FeatureSettings(cache=tmp_path)), calls.count
    calls.count, calls.stop_at = 0, 5
    with pytest.raises(KeyboardInterrupt), caplog.at_level(logging.INFO, "probes"):
        load_features(bert, corpora, FeatureSettings())
    assert "MB of features" in caplog.text
    resumed = load_features(bert, corpora, FeatureSettings())
    assert calls.count == total + 1
    assert all(torch.equal(a, b) for a, b in zip(whole.layer(3), resumed.layer(3), strict=True))
    copy = shutil.copytree(bert, tmp_path / "moved")
    load_features(copy, corpora, FeatureSettings(layers=[1, 2]))
    assert calls.count == total + 1


@pytest.mark.very_slow
def test_extraction_survives_kill_9(bert, sst, corpora, cache, tmp_path):
    script = f"""
import os, sys
sys.path[:0] = {sys.path!r}
import probes
from probes.features import cache
Entry = cache.CacheEntry
cache.COMMIT_SECONDS, write, calls = 0, Entry.write, iter(range(10**6))
Entry.write = lambda *given: os.kill(os.getpid(), 9) if next(calls) == 18 else write(*given)
probes.ancestors({str(bert)!r}, {str(sst.dev)!r}, {str(sst.train)!r}, {str(sst.test)!r})
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    (manifest,) = cache.glob("*/manifest.json")
    assert json.loads(manifest.read_text())["done"]["3"] == 4
    resumed, whole = (
        load_features(bert, corpora, FeatureSettings(cache=own)) for own in (cache, tmp_path)
    )
    assert torch.equal(resumed.layer(3).train, whole.layer(3).train)


def test_new_weights_or_data_under_an_old_name_never_get_old_features(corpora, tmp_path, caplog):
    options, file = FeatureSettings(layers=[1]), tmp_path / "data.txt"

    def vectors(text):
        corpus = read_corpus(write(file, text))
        return load_features(tmp_path / "model", Splits(*[corpus] * 3), options).layer(1).test

    save(tiny(), tmp_path / "model")
    first = vectors("(2 (2 the) (2 film))")
    assert not caplog.text
    assert not torch.equal(first, vectors("(2 (2 the) (2 story))"))
    assert f"is stale and is not used: {file} or its encoding has changed" in caplog.text
    save(tiny(seed=1), tmp_path / "model")
    assert not torch.equal(first, vectors("(2 (2 the) (2 film))"))
    assert f"{tmp_path / 'model'} has changed" in caplog.text


def test_a_damaged_newer_or_oversized_cache_is_refused(bert, corpora, cache, monkeypatch):
    options, one = FeatureSettings(layers=[1]), Splits(*[corpora.dev] * 3)
    load_features(bert, one, options)
    (manifest,) = cache.glob("*/manifest.json")
    stored = json.loads(manifest.read_text())
    for change, message in (
        ({"format_version": 9}, "format_version 9"),
        ({"content": {}}, "is stale"),
    ):
        manifest.write_text(json.dumps(stored | change))
        with pytest.raises(probes.InputError, match=rf"manifest.json.*{message}.*Delete"):
            load_features(bert, one, options)
    manifest.write_text(json.dumps(stored))
    (manifest.parent / "layer-1.bin").write_bytes(b"short")
    with pytest.raises(probes.InputError, match=r"layer-1.bin has 5 bytes"):
        load_features(bert, one, options)
    usage = shutil.disk_usage(cache)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))
    with pytest.raises(probes.InputError, match="fewer --layers"):
        load_features(bert, one, FeatureSettings(pooling="last"))


def test_the_cache_gives_up_its_oldest_features_and_nothing_else(bert, corpora, cache, monkeypatch):
    def extract(layer, pooling):
        options, before = FeatureSettings(layers=[layer], pooling=pooling), set(cache.iterdir())
        load_features(bert, Splits(*[corpora.dev] * 3), options)
        return next(iter(set(cache.iterdir()) - before), None)

    def age(folder, days):
        os.utime(folder, (time.time() - days * 86400,) * 2)

    first, last, mine = extract(0, "first"), extract(0, "last"), cache / "mine"
    shutil.copytree(first, mine)
    for folder, days in ((mine, 9), (first, 5), (last, 3)):
        age(folder, days)
    room = (2 + 3 - 0.5) * (first / "layer-0.bin").stat().st_size  # two held, and three splits
    monkeypatch.setenv("PROBES_CACHE_GB", str(room / 1e9))
    mean = extract(0, "mean")
    assert set(cache.iterdir()) == {mine, last, mean}
    monkeypatch.setenv("PROBES_CACHE_GB", "0")
    extract(1, "last")  # an old entry that this run adds to, beside one that another may be using
    assert set(cache.iterdir()) == {mine, last, mean}
    assert (last / "layer-0.bin").exists()
    monkeypatch.setenv("PROBES_CACHE_GB", "lots")
    with pytest.raises(probes.InputError, match="PROBES_CACHE_GB must be a number"):
        extract(2, "last")


def test_a_deleted_layer_is_never_taken_as_done_while_it_is_remade(tmp_path, monkeypatch):
    content = {"dtype": "float32", "width": 1, "rows": 1}
    entry, batches = cache.CacheEntry(tmp_path, content, {}), []
    entry.fill([0], [1], lambda *_: None, "")
    entry.path(0).unlink()

    def stopping(path, stored, real=cache.write_json):
        if entry.path(0).exists():
            raise KeyboardInterrupt
        real(path, stored)

    with monkeypatch.context() as patch:
        patch.setattr(cache, "write_json", stopping)
        with pytest.raises(KeyboardInterrupt):
            entry.fill([0], [1], lambda *_: None, "")
    cache.CacheEntry(tmp_path, content, {}).fill([0], [1], lambda n, _: batches.append(n), "")
    assert batches == [0]
    assert json.loads((entry.folder / "manifest.json").read_text())["done"] == {"0": 1}


def test_a_tilde_in_the_cache_is_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert FeatureSettings(cache="~/features").cache_folder == tmp_path / "features"
