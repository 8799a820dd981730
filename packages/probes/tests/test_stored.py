"""Files of format 1 still open. Never remake them: a new format gets a folder beside them."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from probes_kit import STORED, splits

import probes
from probes.features.activations import load_features
from probes.features.cache import CacheEntry
from probes.features.models import TextModel
from probes.features.options import FeatureSettings
from probes.readers.corpora import read_corpus
from probes.readers.vectors import read_vectors
from probes.studies.finetuning import FineTuner

SST, UD = (splits(STORED / "data", suffix) for suffix in ("txt", "conllu"))


@pytest.fixture(autouse=True)
def copied(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.setattr("probes.reports.publishing._write_sections", lambda *_: None)  # for speed
    # A job's record also holds this digest, which changes with releases of transformers.
    monkeypatch.setattr(TextModel, "setup_digest", "stored")


def stored(name):
    return json.loads((STORED / name).read_text())


def written(name):
    return json.loads(Path(name).read_text())


def test_each_kind_of_data():
    names = "dev.txt", "dev.conllu", "penn.mrg", "table.csv", "table.jsonl"
    found = [read_corpus(STORED / "data" / name) for name in names]
    assert [own.format for own in found] == ["sentiment", "conllu", "brackets", "table", "table"]
    assert found[0].words == found[1].words
    assert found[2].words == ["Its", "(", "film", "fell"]
    assert found[3].digest() == found[4].digest()
    assert read_vectors(STORED / "data/vectors.txt", {"film"})["film"].tolist() == [-1, 0.5]


def test_a_result_loads_and_agrees_with_its_csv():
    result = probes.load_result("structure")
    with open("structure/scores.csv", newline="") as file:
        values = [float(row["value"]) for row in csv.DictReader(file)]
    assert values == pytest.approx([score.value for score in result.scores], abs=1e-5)


def test_a_stored_probe_parses_as_it_did():
    probes.parse("structure", "the film is not good.", out="again")
    now, then = written("again/parse.json"), stored("parse/parse.json")
    assert (now.keys(), now["heads"]) == (then.keys(), then["heads"])
    assert now["depths"] == pytest.approx(then["depths"], abs=1e-3)


def test_a_stored_result_compares_with_a_new_one():
    options = {"levels": ["root"], "layers": [1], "protocol": "thesis", "seeds": 1}
    again = probes.ancestors("model", *SST, **options, dtype="float32")
    changes = probes.compare(["ancestors", again]).rows(selected=True)
    assert [own.metric for own in changes] == ["accuracy", "macro F1"]
    assert [(own.low, own.value, own.high) for own in changes] == [(0, 0, 0)] * 2


def test_cached_features_are_those_of_today():
    (path,) = Path().glob("cache/*/manifest.json")
    manifest = json.loads(path.read_text())
    entry = CacheEntry(Path("cache"), manifest["content"], manifest["origin"])
    entry.refresh()
    assert (entry.folder, list(entry.done)) == (path.parent, [1])
    corpora = SST.map(lambda _: read_corpus(SST.dev))
    today = (
        load_features("model", corpora, FeatureSettings(dtype="float32", layers=[1])).layer(1).dev
    )
    torch.testing.assert_close(entry.layer(1), today)


def test_a_stopped_tuning_run_resumes(monkeypatch):
    taken, step = [], FineTuner.step
    monkeypatch.setattr(FineTuner, "step", lambda tuner, n: taken.append(n) or step(tuner, n))
    result = probes.finetune("model", *SST, out="tuning", epochs=1, batch_size=2, dtype="float32")
    assert taken == [2, 3]
    assert result.details["losses"][:2] == stored("tuning/.unfinished/run.json")["losses"]


def test_a_sweeps_record_is_recognised(tmp_path):
    (tmp_path / "stored/sweep/runs").mkdir()
    options = {"dev": UD.dev, "test": UD.test, "dtype": "float32", "out": "sweep"}
    with pytest.raises(probes.InputError, match=r"differs in: min_arcs\. "):
        probes.sweep(probes.heads, ["model"], **options, min_arcs=1)
    probes.sweep(probes.heads, ["model"], **options)
    assert written("sweep/sweep.json")["runs"] == stored("sweep/sweep.json")["runs"]


@pytest.mark.parametrize("kind", ["linear", "mlp", "attention", "ridge"])
def test_a_saved_probe_scores_as_it_did(kind):
    home = STORED.parent / "probe-1"
    then = json.loads((home / "scores.json").read_text())
    probe = probes.load_probe(home / kind, model=home / "model", dtype="float32")
    assert probe.score(then["rows"]) == pytest.approx(np.array(then[kind]), abs=1e-4)
