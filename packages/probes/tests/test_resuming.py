"""The cache, sweeps and tuning stop at any point and resume to the same result."""

import contextlib
import csv
import json
import logging
import os
import shutil
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch
import transformers
from probes_kit import SPLITS, save, splits, tiny, write

import probes
from probes.corpus import Splits
from probes.features import activations
from probes.features.activations import load_features
from probes.features.options import FeatureSettings
from probes.readers.corpora import read_corpus
from probes.reports import publishing
from probes.studies.finetuning import FineTuner


@pytest.fixture(scope="module")
def corpora(sst):
    return Splits(read_corpus(sst.dev), read_corpus(sst.dev), read_corpus(sst.test))


class Calls:
    """Counts the calls of a real function, and can interrupt one."""

    def __init__(self, monkeypatch, owner, name):
        self.count, self.stop_at, real = 0, None, getattr(owner, name)

        def counted(*arguments):
            self.count += 1
            if self.count == self.stop_at:
                raise KeyboardInterrupt
            return real(*arguments)

        monkeypatch.setattr(owner, name, counted)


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
cache.COMMIT_SECONDS, write, calls = 0, cache.CacheEntry.write, iter(range(10**6))
cache.CacheEntry.write = lambda *given: os.kill(os.getpid(), 9) if next(calls) == 18 else write(*given)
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


def test_a_sweep_orders_by_step_warns_of_twins_holds_one_model_and_resumes(
    sst, cache, tmp_path, monkeypatch
):
    models = [
        save(tiny(seed=seed), tmp_path / f"step{n}") for n, seed in ((1000, 1), (0, 0), (200, 1))
    ]
    out, held, load = tmp_path / "out", [], load_features

    def watched(model, *rest):
        held.append(len(list(cache.rglob("manifest.json"))))
        if len(held) == 2:
            raise KeyboardInterrupt
        return load(model, *rest)

    monkeypatch.setattr("probes.studies.classification.load_features", watched)
    monkeypatch.setattr(  # for speed
        "probes.reports.publishing.write_page", lambda _, folder: (folder / "index.html").touch()
    )
    options = sst._asdict() | {
        "levels": ["leaf"],
        "layers": [0, 3],
        "seeds": 1,
        "protocol": "thesis",
    }
    with pytest.raises(KeyboardInterrupt):
        probes.sweep(probes.ancestors, models, out=out, **options)
    with pytest.raises(probes.InputError, match="differs in: dev, seeds, test"):
        probes.sweep(
            probes.ancestors,
            models,
            out=out,
            **options | {"seeds": 2, "dev": sst.test, "test": sst.dev},
        )
    results = probes.sweep(probes.ancestors, models, out=out, **options)
    assert held == [0, 0, 0, 0]
    assert not list(cache.rglob("*.bin"))
    assert [result.model for result in results] == [str(models[i]) for i in (1, 2, 0)]
    assert json.loads((out / "sweep.json").read_text())["notes"] == [
        f"{models[0]} has the same weights as {models[2]}."
    ]
    with (out / "scores.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["layer"] and row["metric"] == "accuracy"]
    assert [(row["step"], row["layer"]) for row in rows] == [
        (s, n) for s in ("0", "200", "1000") for n in "03"
    ]
    assert "1,000" in (out / "figures/leaf.svg").read_text()


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reviews")
    for split, count in zip(SPLITS, (48, 12, 12), strict=True):
        lines = (
            f"{'the ' * (n % 5)}{split[-1]} {['good', 'dull'][n % 2]},{['yes', 'no'][n % 2]}\n"
            for n in range(count)
        )
        write(folder / f"{split}.csv", "text,label\n" + "".join(lines))
    return splits(folder, "csv")


TUNING = {"epochs": 6, "batch_size": 8, "learning_rate": 1e-2, "dtype": "float32"}


@pytest.mark.parametrize("name", ["gpt2", "xlnet", "t5"])
def test_tuning_learns_and_its_model_can_be_probed(name, reviews, tmp_path, monkeypatch):
    monkeypatch.setattr("probes.reports.publishing.write_page", lambda *_: None)  # for speed
    changes = {
        "t5": {"decoder_start_token_id": 1, "num_decoder_layers": 1},
        "gpt2": {"pad_token_id": None},
    }
    base = save(tiny(name, **changes.get(name, {})), tmp_path / "base")
    result = probes.finetune(base, *reviews, out=tmp_path / "tuned", **TUNING)
    assert result.best("label").value > 0.9 > result.best("label", condition="majority").value
    corpora = reviews.map(read_corpus)
    before, after = (
        load_features(own, corpora, FeatureSettings()) for own in (base, tmp_path / "tuned")
    )
    assert not torch.equal(before.layer(3).test, after.layer(3).test)


def test_tuning_resumes_exactly_and_saves_an_ordinary_classifier(
    bert, reviews, tmp_path, monkeypatch
):
    options = TUNING | {"checkpoints": 2, "freeze": 1}
    whole = probes.finetune(bert, *reviews, out=tmp_path / "whole", **options)
    monkeypatch.setattr("probes.studies.finetuning.SAVE_SECONDS", 0)
    calls, out = Calls(monkeypatch, FineTuner, "step"), tmp_path / "stopped"
    calls.stop_at = 9
    with pytest.raises(KeyboardInterrupt):
        probes.finetune(bert, *reviews, out=out, **options)
    with pytest.raises(probes.InputError, match="differs in: learning_rate"):
        probes.finetune(bert, *reviews, out=out, **options | {"learning_rate": 0.5})
    monkeypatch.setattr("probes.studies.finetuning.SAVE_SECONDS", 300)
    resumed = probes.finetune(bert, *reviews, out=out, **options)
    assert calls.count == 36 + 1
    assert resumed.details == whole.details
    for name in (".", "checkpoints/step-0", "checkpoints/step-18", "checkpoints/step-36"):
        one, other = (
            safetensors.torch.load_file(own / name / "model.safetensors")
            for own in (out, tmp_path / "whole")
        )
        assert all(torch.equal(one[key], other[key]) for key in one)
    corpora, exact = reviews.map(read_corpus), FeatureSettings(dtype="float32")
    before, after = (load_features(own, corpora, exact) for own in (bert, out))
    is_same = [torch.equal(before.layer(n).test, after.layer(n).test) for n in range(4)]
    assert is_same == [True, True, False, False]
    assert not (out / ".unfinished").exists()
    classifier = transformers.pipeline("text-classification", str(out))
    assert [own["label"] for own in classifier(["the n good", "the n dull"])] == ["yes", "no"]


def test_tuning_that_stops_at_its_page_runs_again_with_every_checkpoint(
    bert, reviews, tmp_path, monkeypatch
):
    monkeypatch.setattr("probes.studies.finetuning.SAVE_SECONDS", 0)
    monkeypatch.setattr(publishing, "write_page", lambda *_: None)  # for speed
    Calls(monkeypatch, publishing, "write_page").stop_at = 1
    options = TUNING | {"epochs": 1, "checkpoints": 2, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        probes.finetune(bert, *reviews, **options)
    probes.finetune(bert, *reviews, **options)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step-0", "step-3", "step-6"]
    weights = [tmp_path / place / "model.safetensors" for place in (".", "earlier/1")]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    with pytest.raises(probes.InputError, match="is not empty"):
        probes.finetune(bert, *reviews, **options)


@contextlib.contextmanager
def files_up_to(size):
    """The system itself refuses larger files, in every library, as a full disk would."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("study", "options"),
    [
        ("classify", {"seeds": 1, "layers": [1], "dtype": "float32"}),
        ("finetune", TUNING | {"epochs": 1}),
        ("finetune", TUNING | {"epochs": 1, "checkpoints": 1}),
    ],
)
def test_a_full_disk_is_a_message_and_the_same_call_then_works(
    study, options, bert, reviews, tmp_path, monkeypatch
):
    monkeypatch.setattr("probes.reports.publishing.write_page", lambda *_: None)  # for speed
    monkeypatch.setattr("probes.methods.classifiers.MAX_ROUNDS", 1)
    with pytest.raises(probes.InputError, match="cannot write there"), files_up_to(2000):
        getattr(probes, study)(bert, *reviews, out=tmp_path / "out", **options)
    again = getattr(probes, study)(bert, *reviews, out=tmp_path / "out", **options)
    monkeypatch.setenv("PROBES_CACHE", str(tmp_path / "cache"))
    whole = getattr(probes, study)(bert, *reviews, out=tmp_path / "whole", **options)
    assert (again.scores, again.details) == (whole.scores, whole.details)


@pytest.mark.very_slow
def test_tuning_survives_kill_9_between_a_state_and_its_record(bert, reviews, tmp_path):
    script = f"""
import os, sys
sys.path[:0] = {sys.path!r}
import probes
from probes.studies import finetuning as run
run.SAVE_SECONDS, write, calls = 0, run.write_json, iter(range(10**6))
run.write_json = lambda *given: os.kill(os.getpid(), 9) if next(calls) == 11 else write(*given)
probes.finetune({str(bert)!r}, *{list(map(str, reviews))!r}, out="killed", **{TUNING!r})
"""
    killed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False)
    assert killed.returncode == -9
    assert len(json.loads((tmp_path / "killed/.unfinished/run.json").read_text())["losses"]) == 11
    for name in ("killed", "whole"):
        probes.finetune(bert, *reviews, out=tmp_path / name, **TUNING)
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1
