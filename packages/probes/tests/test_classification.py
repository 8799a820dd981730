"""`classify` and `ancestors`, on vectors in which the answer is planted or absent."""

import json

import numpy as np
import pytest
from probes_kit import (
    ONE_PROBE,
    SPLITS,
    conllu,
    noise,
    noise_and,
    parent_sentiment,
    splits,
    tables,
    write,
)

import probes

QUICK = {"seeds": 1, "dtype": "float32"}


@pytest.mark.usefixtures("few_rounds")
def test_ancestors_finds_the_planted_level_at_the_planted_layer(planted):
    result, _ = planted
    best, majority = result.best("parent1"), result.best("parent1", condition="majority")
    assert (best.layer, best.dev) == (1, pytest.approx(1, abs=0.02))
    assert best.value > 0.98 > 0.8 > majority.value
    assert (
        result.rows(target="parent1", layer=0, metric="accuracy")[0].value < majority.value + 0.03
    )
    assert result.best("root").value < 0.6
    for kind in ("class", "position", "length"):
        counts = [row["count"] for row in result.details["breakdowns"]["root"][kind]]
        assert sum(counts) == result.data["test"]["words"]
    example = result.details["example"]
    assert example["predicted"]["parent1"] == example["gold"]["parent1"]


@pytest.mark.usefixtures("few_rounds")
def test_the_default_selects_on_dev_and_the_thesis_on_test(sst):
    arrays = noise_and(sst, parent_sentiment)
    arrays = {split: 300 * own for split, own in arrays.items()}
    arrays["train"][0] = arrays["train"][1]
    arrays["test"] = arrays["test"][::-1].copy()  # dev favours layer 1, and test layer 0
    default = probes.ancestors(arrays, *sst, levels=["parent1"], seeds=1)
    assert default.best("parent1").layer == 1
    thesis = probes.ancestors(arrays, *sst, levels=["parent1"], protocol="thesis", seeds=3)
    singles = [
        probes.ancestors(arrays, *sst, levels=["parent1"], protocol="thesis", seeds=1, seed=seed)
        for seed in range(3)
    ]
    values = [
        score.value for own in singles for score in own.rows(metric="accuracy", condition="model")
    ]
    assert thesis.best("parent1").value == max(values) > min(values)


@pytest.mark.usefixtures("few_rounds")
def test_binary_leaves_out_neutral_labels_and_keeps_none(tmp_path):
    for number, split in enumerate(SPLITS):
        write(
            tmp_path / f"{split}.txt",
            f"(4 (2 a{number}) (1 (0 b) (3 c)))\n(2 (4 d) (2 e{number}))\n",
        )
    files = splits(tmp_path, "txt")
    arrays = noise_and(files, parent_sentiment)
    result = probes.ancestors(arrays, *files, binary=True, levels=["leaf", "parent2"], seeds=1)
    counts = {
        level: {row["class"]: row["count"] for row in own["class"]}
        for level, own in result.details["breakdowns"].items()
    }
    assert counts == {
        "leaf": {"positive": 2, "negative": 1},
        "parent2": {"(none)": 3, "positive": 2},
    }
    assert result.best("leaf", condition="majority").value == pytest.approx(2 / 3)
    assert "leaf: 2 of 5 test labels are neutral and left out." in result.notes


@pytest.mark.usefixtures("few_rounds")
def test_every_control_on_a_model(bert, ud, tmp_path):
    vectors = write(tmp_path / "glove.txt", "the 1 0\nthis 1 0\nnot 0 1\n")
    controls = ["random-weights", "control-task", "description-length", "erasure"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("probes.methods.mdl.FRACTIONS", (0.2, 1.0))
        result = probes.classify(
            bert,
            *ud,
            layers=[0],
            controls=controls,
            vectors=vectors,
            seed=1,
            out=tmp_path / "out",
            **QUICK,
        )
    values = {s.condition: s.value for s in result.rows(metric="accuracy", selected=True)}
    assert values["word lookup"] > 0.9
    assert (
        values["majority"] < values["static vectors"] < values["model"] != values["random weights"]
    )
    assert values["concept erased"] < values["random erasure"] - 0.1
    assert result.best("upos", "compression").value > 1
    assert result.best("upos", "own loss rise", "concept erased").value != 0
    assert any("still improving" in note for note in result.notes)
    page = (tmp_path / "out/index.html").read_text()
    assert all(
        text in page for text in ("selectivity", "Description length", "Does the model use it")
    )


@pytest.mark.usefixtures("few_rounds")
def test_classify_takes_sentence_labels_and_conllu_features(tmp_path):
    random, arrays = np.random.default_rng(0), {}
    for split in SPLITS:
        labels = random.choice(2, 80, p=[0.8, 0.2])
        records = (
            {"Body": f"{split} {i}", "topic": ["=a()", "<b>$x$"][y]} for i, y in enumerate(labels)
        )
        write(tmp_path / f"{split}.jsonl", "\n".join(map(json.dumps, records)))
        rows = (
            f"1\t{split}{i}\t_\tX\t_\t{['_', 'Case=Nom'][y]}\t_\t_\t_\t_\n\n"
            for i, y in enumerate(labels)
        )
        write(tmp_path / f"{split}.conllu", "".join(rows))
        arrays[split] = labels[:, None] + 0.01 * random.normal(size=(80, 2))
    options = {"label": "topic", "text_column": "body", "seeds": 1, "out": tmp_path / "out"}
    topic = probes.classify(arrays, *splits(tmp_path, "jsonl"), **options)
    case = probes.classify(arrays, *splits(tmp_path, "conllu"), label="Case", seeds=1)
    assert topic.best("topic", "macro F1").value == case.best("Case", "macro F1").value == 1
    assert topic.best("topic", "macro F1", "majority").value < 0.5
    assert "&lt;b&gt;$x$" in (tmp_path / "out/index.html").read_text()
    with pytest.raises(probes.InputError, match="Did you mean Case"):
        probes.classify(arrays, *splits(tmp_path, "conllu"), label="Cas")


@pytest.mark.usefixtures("quickly")
def test_a_split_with_none_of_trains_labels_is_refused_before_the_model_loads(tmp_path):
    files = tables(tmp_path, "1 0 1", "pos neg", "1 0")
    with pytest.raises(probes.InputError, match=r"dev.csv.*neg, pos.*train.csv.*0, 1"):
        probes.classify(tmp_path / "absent", *files)
    files = tables(tmp_path, "1 0 1", "1 0", "-1 -1")
    with pytest.raises(probes.InputError, match=r"test.csv.*-1"):
        probes.finetune(tmp_path / "absent", *files, out=tmp_path / "out")
    for split, tag in zip(SPLITS, ("NOUN", "NN", "NOUN"), strict=True):
        write(tmp_path / f"{split}.conllu", conllu(f"{split}/0/{tag} a/1/{tag}2"))
    for study in (probes.classify, probes.ancestors):
        with pytest.raises(probes.InputError, match=r"dev.conllu.*NN, NN2"):
            study(tmp_path / "absent", *splits(tmp_path, "conllu"))


@pytest.mark.usefixtures("quickly")
def test_labels_that_train_lacks_are_counted_in_dev_and_in_tuning(bert, tmp_path):
    files = tables(tmp_path, "a b a", "a c c", "b c")
    for result in (
        probes.classify(bert, *files, layers=[0], seeds=1),
        probes.finetune(bert, *files, out=tmp_path / "out", epochs=1),
    ):
        assert [note.split(" labels")[0] for note in result.notes if "never occur" in note] == [
            "label: 2 dev",
            "label: 1 test",
        ]


@pytest.mark.usefixtures("quickly")
def test_numpy_integers_serve_as_options(bert, ud, tmp_path):
    one = np.int64(1)
    probes.structure(noise(ud), *ud, ranks=np.array([2]), seed=one, out=tmp_path / "a")
    assert probes.load_result(tmp_path / "a").settings["ranks"] == [2]
    controls = ["random-weights", "erasure"]
    probes.ancestors(bert, *ud, seed=one, controls=controls, out=tmp_path / "b", **ONE_PROBE)
    files = tables(tmp_path, "a b", "a b", "a b")
    probes.finetune(bert, *files, out=tmp_path / "c", epochs=one, batch_size=one, seed=one)
    assert probes.load_result(tmp_path / "c").settings["steps"] == 2
