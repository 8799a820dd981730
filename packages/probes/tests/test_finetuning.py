"""Fine-tuning learns, stops at any point, and resumes to the same weights."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from probes_kit import (
    TUNING,
    Calls,
    save,
    tables,
    tiny,
)

import probes
from probes.features.activations import load_features
from probes.features.options import FeatureSettings
from probes.readers.corpora import read_corpus
from probes.reports import publishing
from probes.studies.finetuning import FineTuner


@pytest.mark.parametrize(
    "name", ["gpt2", *(pytest.param(own, marks=pytest.mark.slow) for own in ("xlnet", "t5"))]
)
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


@pytest.mark.parametrize("labels", [("b", "a"), ("a", "b"), ("x", "y")])
@pytest.mark.usefixtures("quickly")
def test_tuning_a_classifier_keeps_each_labels_own_weights_or_starts_afresh(labels, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    model, own = tiny(kind=kind, id2label=dict(enumerate(labels)))
    model.classifier.bias.data = torch.tensor([5.0, -5.0])
    files, out = tables(tmp_path, "a a b", "a b", "a b"), tmp_path / "out"
    probes.finetune(save((model, own), tmp_path / "base"), *files, out=out, epochs=1)
    tuned = kind.from_pretrained(out)
    biases = {name: tuned.classifier.bias[i].item() for i, name in tuned.config.id2label.items()}
    expected = {"a": 0, "b": 0} if "x" in labels else dict(zip(labels, (5, -5), strict=True))
    assert biases == pytest.approx(expected, abs=0.01)
