"""Whole studies, on vectors in which the answer is planted or absent."""

import csv
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import transformers
from probes_kit import SPLITS, conllu, random_parents, save, splits, tiny, write

import probes
from probes.corpus import Splits
from probes.features.activations import load_features
from probes.features.models import TextModel
from probes.features.options import FeatureSettings
from probes.methods.leace import LanguageModelLoss
from probes.readers.corpora import read_corpus

QUICK = {"seeds": 1, "dtype": "float32"}


@pytest.fixture(scope="module", autouse=True)
def few_rounds():
    """Planted labels are separable, so their loss would go on falling for thousands of steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("probes.methods.classifiers.MAX_ROUNDS", 4)
        patch.setattr("probes.methods.structural.MAX_ROUNDS", 8)
        yield


def noise_and(files, signal, seed=0):
    """Layer 0 is noise. Layer 1 has `signal(sentence)` under a little noise."""
    random, arrays = np.random.default_rng(seed), {}
    for split, file in zip(SPLITS, files, strict=True):
        planted = np.concatenate([signal(s) for s in read_corpus(file).sentences])
        noise = random.normal(size=(2, *planted.shape))
        arrays[split] = np.stack([noise[0], planted + 0.02 * noise[1]])
    return arrays


def parent_sentiment(sentence):
    return np.eye(5)[
        [int(sentence.labels[sentence.parents[w]]) for w in range(len(sentence.words))]
    ]


@pytest.fixture(scope="module")
def planted(sst, tmp_path_factory):
    out = tmp_path_factory.mktemp("planted")
    arrays = noise_and(sst, parent_sentiment)
    return probes.ancestors(arrays, *sst, levels=["parent1", "root"], seeds=2, out=out), out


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


def test_a_result_is_stored_whole(planted):
    result, out = planted
    loaded = probes.load_result(out)
    assert loaded.scores == result.scores
    with (out / "scores.csv").open() as file:
        values = [float(row["value"]) for row in csv.DictReader(file)]
    assert values == pytest.approx([score.value for score in result.scores], rel=1e-5)
    texts = {node.text for node in ElementTree.parse(out / "figures/heat-map.svg").iter()}
    assert f"{100 * result.best('root').value:.1f}" in texts
    assert (
        "http" not in (out / "index.html").read_text().replace("http-equiv", "").split("base64")[0]
    )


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


@pytest.mark.parametrize("layer", [0, 2, 3])
def test_own_loss_is_the_models_and_tampering_reaches_each_layer(layer, ud):
    model, tokenizer = tiny("gpt2", transformers.AutoModelForCausalLM)
    corpus = read_corpus(ud.dev)
    features = load_features(
        (model, tokenizer), Splits(*[corpus] * 3), FeatureSettings(dtype="float32")
    )
    loss, seen = LanguageModelLoss(features, 0), []
    ids = torch.tensor([[2, *tokenizer(corpus.sentences[3].text)["input_ids"]]])
    own = model(ids, labels=ids, output_hidden_states=True)
    assert loss.intact.earned[3] / loss.intact.possible[3] == pytest.approx(
        own.loss.item(), rel=1e-5
    )
    zeroed = loss.with_edit(lambda vectors: seen.append(vectors.clone()) or 0 * vectors, layer)
    assert abs(zeroed.value - loss.intact.value) > 0.01
    assert (torch.cat(seen) - own.hidden_states[layer][0, -1]).norm(dim=1).min() < 1e-4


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


def test_structure_recovers_a_planted_tree_and_nothing_in_noise(tmp_path):
    random = np.random.default_rng(0)
    for split, count in zip(SPLITS, (200, 40, 60), strict=True):
        trees = [random_parents(random, random.integers(6, 11)) for _ in range(count)]
        lines = (" ".join(f"w{random.integers(99)}/{head + 1}" for head in own) for own in trees)
        write(tmp_path / f"{split}.conllu", conllu(*lines))
    rotation = np.linalg.qr(random.normal(size=(16, 16))).Q

    def embedding(sentence):
        """One axis for each edge, beside six loud ones that the probe must learn to ignore."""
        points = np.zeros((len(sentence.words), 16))
        for word in range(len(points)):
            points[word, sentence.chain(word)[:-1]] = 1
        points[:, 10:] = random.normal(size=(len(points), 6))
        return points @ rotation

    files = splits(tmp_path, "conllu")
    result = probes.structure(noise_and(files, embedding), *files, ranks=[1, 16])
    values = {
        (s.metric, s.target, s.layer, s.variant): s.value for s in result.rows(condition="model")
    }
    chain = result.best("distance", condition="chain").value
    assert result.best("distance").layer == result.best("depth").layer == 1
    assert min(result.best("distance").value, result.best("depth").value) > 0.97
    assert result.best("distance", "Spearman").value > 0.9
    assert values["UUAS", "distance", 0, "rank 16"] == pytest.approx(chain, abs=0.08)
    assert abs(values["Spearman", "depth", 0, "rank 16"]) < 0.15
    assert values["UUAS", "distance", 1, "rank 1"] < 0.7


def test_parse_repeats_the_studys_tree_and_refuses_other_weights(bert, ud, tmp_path, monkeypatch):
    monkeypatch.setattr("probes.methods.structural.MAX_ROUNDS", 1)
    options = {"layers": [1], "ranks": [2, 8], "example": 3, "dtype": "float32"}
    example = probes.structure(bert, *ud, out=tmp_path / "run", **options).details["example"]
    found = probes.parse(
        tmp_path / "run", read_corpus(ud.test).sentences[2].text, out=tmp_path / "p"
    )
    assert found.words == list(example["words"])
    assert found.depths == pytest.approx(example["depths"], abs=1e-3)
    edges = {frozenset((word, head - 1)) for word, head in enumerate(found.heads) if head}
    assert edges == set(map(frozenset, example["edges"]))
    assert (found.heads.count(0), found.heads[-1]) == (1, None)
    probes.parse(tmp_path / "run", "a $b$ <i>x \x01y =SUM(A1) 猫", out=tmp_path / "odd")
    texts = {node.text for node in ElementTree.parse(tmp_path / "odd/figures/tree.svg").iter()}
    assert {"$b$", "<i>x", "猫"} <= texts
    assert "<i>" not in (tmp_path / "odd/index.html").read_text()
    assert "'=SUM(A1" in (tmp_path / "odd/parse.csv").read_text()
    with pytest.raises(probes.InputError, match="other weights"):
        probes.parse(tmp_path / "run", "the film", model=save(tiny(seed=5), tmp_path / "other"))
    recased = shutil.copytree(bert, tmp_path / "recased")
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    tokenizer.backend_tokenizer.normalizer.lowercase = True
    tokenizer.save_pretrained(recased)
    with pytest.raises(probes.InputError, match="another tokenizer"):
        probes.parse(tmp_path / "run", "the film", model=recased)


def next_piece_model():
    """A BERT whose head 2-2 attends to the next position, and whose other heads are flat."""
    model, tokenizer = tiny(hidden_size=128, max_position_embeddings=64)
    for name, weight in model.named_parameters():
        weight.data.fill_(float("LayerNorm.weight" in name))
    model.embeddings.position_embeddings.weight.data = torch.eye(64, 128)
    attention = model.encoder.layer[1].attention.self
    attention.query.weight.data[64:, :64] = torch.eye(64).roll(1, 0)
    attention.key.weight.data[64:, :64] = torch.eye(64)
    return model, tokenizer


def test_heads_finds_a_planted_head_in_both_directions(tmp_path):
    # det points at the next word, fixed at the one before, and far at neither.
    for split, word in (("dev", "film"), ("test", "filming")):
        line = f"is/4/X/far good/4/X/far the/4/X/det {word}/0/X/root story/4/X/fixed"
        write(tmp_path / f"{split}.conllu", conllu(line, line.replace("good", "dull")))
    files = tmp_path / "dev.conllu", tmp_path / "test.conllu"
    result = probes.heads(
        next_piece_model(), *files, min_arcs=2, dtype="float32", out=tmp_path / "o"
    )
    assert result.best("det").variant == "head 2-2, dependent to head"
    assert result.best("fixed").variant == "head 2-2, head to dependent"
    assert result.best("det").value == result.best("fixed").value == 1
    offsets = {name: result.best(name, condition="offset") for name in ("det", "fixed", "far")}
    assert [(own.variant, own.value) for own in offsets.values()] == [
        ("+1", 1),
        ("-1", 1),
        ("+2", 0.5),
    ]
    assert result.arrays["det by head"][0, 1, 1] == 1


def test_heads_scores_apart_the_arcs_that_a_decoder_cannot_see(ud):
    result = probes.heads(tiny("gpt2"), ud.dev, ud.test, min_arcs=1000)
    found, sentences = result.details["relations"]["all arcs"], read_corpus(ud.test).sentences
    ahead = sum(head > word for s in sentences for word, head in enumerate(s.parents))
    is_upward = found["direction"] == "dependent to head"
    assert found["hidden arcs"] == (ahead if is_upward else found["arcs"] - ahead)
    on_visible = result.best("all arcs", "accuracy on visible arcs").value
    expected = on_visible * (1 - found["hidden arcs"] / found["arcs"])
    assert result.best("all arcs").value == pytest.approx(expected)


def test_compare_pairs_sentences(planted, sst, tmp_path):
    first, out = planted
    arrays = noise_and(sst, parent_sentiment)
    arrays["test"][1, :30] = 0  # the same run but for a few sentences
    second = probes.ancestors(arrays, *sst, levels=["parent1", "root"], seeds=2)
    result = probes.compare([out, second], out=tmp_path)
    change = result.best("parent1", condition="run 2")
    assert change.value == pytest.approx(
        second.best("parent1").value - first.best("parent1").value, abs=1e-6
    )
    assert change.low < change.value < 0
    f1 = result.best("parent1", "macro F1", "run 2")
    before, after = (own.best("parent1", "macro F1").value for own in (first, second))
    assert f1.low < f1.value == after - before < 0
    assert "parent1: macro F1" in (tmp_path / "index.html").read_text()
    (same,) = result.rows(target="root", layer=0)
    assert (same.low, same.value, same.high) == (0, 0, 0)
    swapped = sst.train, sst.test, sst.dev
    other = probes.ancestors(
        noise_and(swapped, parent_sentiment), *swapped, levels=["root"], seeds=1
    )
    with pytest.raises(probes.InputError, match="different test data"):
        probes.compare([first, other])


def test_random_weights_are_seeded_and_leave_the_global_generator_alone(bert):
    network, state = TextModel(bert, "float32", "cpu"), torch.get_rng_state()
    digests = [network.randomised(seed).weights_digest() for seed in (1, 1, 2)]
    assert digests[0] == digests[1] != digests[2] != network.weights_digest()
    assert torch.equal(state, torch.get_rng_state())


def test_sentences_too_long_to_draw_are_scored_and_the_page_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("probes.methods.structural.MAX_ROUNDS", 1)
    for split in SPLITS:
        words = (f"{'ab'[n % 2]}/{n}/{'AB'[n % 2]}" for n in range(1, 101))
        write(tmp_path / f"{split}.conllu", conllu(f"{split}/0 {' '.join(words)}"))
    files, model = splits(tmp_path, "conllu"), tiny()
    for result in (
        probes.ancestors(model, *files, layers=[0], seeds=1, out=tmp_path / "ancestors"),
        probes.structure(model, *files, layers=[0], ranks=[2], out=tmp_path / "structure"),
        probes.heads(model, *files[1:], min_arcs=1, out=tmp_path / "heads"),
    ):
        page = (tmp_path / result.command / "index.html").read_text()
        assert result.scores
        assert "none is drawn" in page
        assert not result.details.get("example")
        assert not result.details.get("examples")
