"""A saved probe scores as it did in its run, on its own model only."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from probes_chats import chat_model, labelled, turns, write_lines
from probes_kit import ARCHITECTURES, STORED, save, tiny
from sklearn.metrics import roc_auc_score

import probes
from probes import ranking
from probes.methods.labels import strata
from probes.readers.corpora import read_corpus
from probes.readers.splitting import split_corpus

NEW = [row["messages"] for row in labelled(20, seed=1)]


def held_out(rows):
    corpus = read_corpus(rows)
    test = split_corpus(corpus, strata(corpus, False), 0)[0].test
    return [rows[own.line - 1] for own in test.sentences]


def test_the_saved_probe_is_the_one_that_was_scored(kept):
    result, out = kept
    probe, rows = probes.load_probe(out, dtype="float32"), held_out(labelled())
    logits = result.arrays[result.best("label", "AUROC").key][2:].T
    expected = ranking.probabilities(logits)[:, probe.classes.index("good")]
    assert probe.score(rows) == pytest.approx(expected, abs=1e-4)
    right = np.array(probe.predict(rows)) == [row["label"] for row in rows]
    assert right.mean() == result.best("label").value > 0.7
    is_flagged = probe.score(rows) > probe.threshold
    recall = is_flagged[[row["label"] == "good" for row in rows]].mean()
    assert recall == result.best("label", "recall at 1% FPR").value
    assert probe.score("good") == probe.score(turns("good")) == probe.score([{"prompt": "good"}])
    assert probe.score([]).shape == (0,)
    page = (out / "index.html").read_text()
    assert page.split("<h1>")[1].startswith(result.details["test"]["verdict"]["outcome"])
    assert np.sum(result.details["test"]["confusion"]) == len(rows)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mlp", "mean-difference", "attention", "ridge"])
def test_every_kind_is_saved_whole_and_scored_on_a_second_set(
    kind, chat_folder, tmp_path, monkeypatch
):
    for name in ("classifiers", "attention"):
        monkeypatch.setattr(f"probes.methods.{name}.MAX_ROUNDS", 2)
    marks = ("1", "2", "3") if kind == "ridge" else ("good", "dull", "<b>")
    rows, second = labelled(90, marks=marks), labelled(30, 1, marks)
    options = {
        "probe": kind,
        "layers": [1, 2],
        "seeds": 2,
        "dtype": "float32",
        "out": tmp_path / "a",
    }
    with torch.no_grad():
        result = probes.classify(chat_folder, data=rows, test=second + rows[:20], **options)
    probe = probes.load_probe(tmp_path / "a", dtype="float32")
    main = result.best("label", "R²" if kind == "ridge" else "AUROC")
    outputs = result.arrays[main.key][2:].T
    expected = outputs[:, 0] if kind == "ridge" else ranking.probabilities(outputs)
    assert probe.score(held_out(rows)) == pytest.approx(expected, abs=1e-3)
    unseen = second + [row for row in rows[:20] if row in held_out(rows)]
    assert result.data["second set"]["sentences"] == len(unseen)
    if kind != "ridge":
        chances, gold = probe.score(unseen), np.array([row["label"] for row in unseen])
        areas = [roc_auc_score(gold == own, chances[:, n]) for n, own in enumerate(probe.classes)]
        assert result.best("second set", "AUROC").value == pytest.approx(np.mean(areas))
    assert probes.apply(tmp_path / "a", second, out=tmp_path / "b").rows == 30
    for folder in "ab":
        assert "<b></b>" not in (tmp_path / folder / "index.html").read_text()
    assert "On the second set" in (tmp_path / "a/index.html").read_text()


def test_it_holds_no_text_and_can_be_moved_alone(kept, tmp_path):
    kept[0].probe.save(tmp_path / "copy")
    assert sorted(own.name for own in (tmp_path / "copy").iterdir()) == sorted(
        own.name for own in (kept[1] / "probe").iterdir()
    )
    content = b"".join(own.read_bytes() for own in (tmp_path / "copy").iterdir())
    assert not [word for word in (b"film", b"sequel", b"story", b"chats.jsonl") if word in content]
    moved = probes.load_probe(tmp_path / "copy", dtype="float32")
    assert moved.score(NEW) == pytest.approx(kept[0].probe.score(NEW))


def test_another_model_is_refused_and_its_own_is_taken_in_any_precision(kept):
    expected = kept[0].probe.score(NEW)
    for dtype in (torch.bfloat16, torch.float16):
        probe = probes.load_probe(kept[1], model=chat_model()[0].to(dtype).train())
        assert probe.score(NEW) == pytest.approx(expected, abs=0.08)
    tuned, edited, renamed = chat_model()[0], chat_model()[0], chat_model()
    tuned.model.layers[0].mlp.up_proj.weight.data += 1e-5
    edited.model.layers[0].register_forward_hook(lambda _, __, out: out + 1)
    renamed[1].add_tokens(["new"])
    for model, message in (
        (chat_model(seed=1), "other weights"),
        (tuned, "other weights"),
        (chat_model(num_hidden_layers=2), "other layers"),
        (renamed, "another tokenizer"),
        (edited, "other activations at layer 1"),
    ):
        with pytest.raises(probes.InputError, match=message):
            probes.load_probe(kept[1], model=model)
    assert probes.load_probe(kept[1], model=chat_model("inst")).score(NEW) == pytest.approx(
        expected, abs=1e-4
    )


def test_a_probe_of_a_hooked_model_does_not_run_on_the_bare_one(chat_folder, tmp_path):
    model, tokenizer = chat_model()
    model.name_or_path = model.model.name_or_path = model.config.name_or_path = str(chat_folder)
    model.model.layers[0].register_forward_hook(lambda _, __, out: -out)
    result = probes.classify((model, tokenizer), labelled(40), layers=[1])
    result.probe.save(tmp_path)
    assert len(result.probe.score(NEW)) == 20
    with pytest.raises(probes.InputError, match="hooks or active adapter differ"):
        probes.load_probe(tmp_path).score(NEW)


def test_apply_scores_each_row_in_order_and_colours_its_tokens(kept, run, tmp_path, monkeypatch):
    monkeypatch.setattr("probes.studies.applying.CHUNK", 8)
    chats = [*NEW, turns("the " * 300), turns("=1+1 <script>é")]
    rows = [{"id": f"c{n}", "messages": chat} for n, chat in enumerate(chats)]
    command = "apply", kept[1], write_lines(tmp_path / "new.jsonl", rows), "--out", tmp_path / "out"
    code, _, error = run(*command)
    assert (code, "line 21: this row has" in error, (tmp_path / "out").exists()) == (2, True, False)
    code, printed, _ = run(*command, "--skip-long", "--dtype", "float32")
    assert (code, "Scored 21 rows" in printed, "1 of 22 rows exceed" in printed) == (0, True, True)
    with (tmp_path / "out/predictions.csv").open(encoding="utf-8") as file:
        found = list(csv.DictReader(file))
    assert [row["id"] for row in found] == [row["id"] for row in rows]
    assert (found.pop(20)["score"], found[-1]["text"][:2]) == ("", "'=")
    probe = kept[0].probe
    expected = probe.score(chats[:20] + chats[21:])
    assert [float(row["score"]) for row in found] == pytest.approx(expected, abs=1e-4)
    assert [row["flagged"] == "1" for row in found] == list(expected > probe.threshold)
    page = (tmp_path / "out/index.html").read_text(encoding="utf-8")
    assert ("<script>" in page, ">é<" in page) == (False, True)
    first = page.split('class="tokens"')[1].split("</p>")[0]
    odds = [float(part.split('"')[0]) for part in first.split('title="')[1:]]
    assert 1 / (1 + np.exp(-np.mean(odds))) == pytest.approx(expected.max(), abs=0.01)


def test_folders_that_hold_no_probe_are_named(kept, tmp_path):
    with pytest.raises(probes.InputError, match="holds no probe"):
        probes.load_probe(STORED / "ancestors")
    file = shutil.copytree(kept[1] / "probe", tmp_path / "probe") / "probe.json"
    stored = json.loads(file.read_text())
    for change, message in (
        ({"format_version": 2}, "format_version 2"),
        ({"classes": ["a"]}, "damaged"),
        ({"model": str(tmp_path / "gone")}, "Say where it is with --model"),
    ):
        file.write_text(json.dumps(stored | change))
        with pytest.raises(probes.InputError, match=message):
            probes.load_probe(tmp_path).score("a")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give --data"),
        (["--data", "DATA", "--dev", "DATA"], "Give --data"),
        (["--data", "DATA", "--positive", "god"], "Did you mean good?"),
        (["--data", "DATA", "--group-by", "user"], "there is no user among"),
        (["--data", "DATA", "--pooling", "tool"], "line 1: the probe reads a turn of the tool"),
        (["--data", "DATA", "--probe", "attention", "--pooling", "last"], "weighs many tokens"),
    ],
)
def test_bad_flags_exit_2_before_any_weight_loads(flags, message, run, chat_folder, tmp_path):
    model = shutil.copytree(chat_folder, tmp_path / "m", ignore=shutil.ignore_patterns("model.*"))
    data = write_lines(tmp_path / "a.jsonl", labelled(20))
    flags = [data if own == "DATA" else own for own in flags]
    code, _, error = run("classify", model, *flags, "--out", tmp_path / "out")
    assert (code, message in error.replace("line 2", "line 1")) == (2, True), error


@pytest.mark.slow
@pytest.mark.usefixtures("quickly")
def test_one_file_serves_a_sweep_and_the_controls(chat_folder, tmp_path):
    models = [chat_folder, save(chat_model(seed=1), tmp_path / "other")]
    controls = ["random-weights", "description-length", "erasure"]
    options = {"data": labelled(150), "layers": [1], "controls": controls, "out": tmp_path / "out"}
    first, _ = probes.sweep(probes.classify, models, **options)
    erased, other = (first.best("label", "AUROC", c) for c in ("concept erased", "random erasure"))
    assert erased.value < 0.7 < other.value
    assert first.best("label", "compression").value > 0
    assert probes.load_probe(tmp_path / "out/runs/2-other").layer == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_scores_alike_from_its_folder_and_in_memory(name, tmp_path):
    """From a folder, a decoder runs the shared opening once. In memory, each row runs whole."""
    folder = save(tiny(name), tmp_path)
    opening = "the director admires this story from the city , but the critic"
    rows = [(f"{opening} {own['messages'][1]['content']}", own["label"]) for own in labelled(20)]
    probe = probes.classify(folder, rows, layers=[2], pooling="mean", dtype="float32").probe
    probe.save(tmp_path / "probe")
    changes = {"hash_seed": 0, "num_buckets": 2} if name == "reformer" else {}
    given = probes.load_probe(tmp_path, model=tiny(name, **changes)[0], dtype="float32")
    texts = [text for text, _ in rows[:6]]
    assert probe.score(texts) == pytest.approx(given.score(texts), abs=1e-5)
    assert probe.score(texts).std() > 1e-4
