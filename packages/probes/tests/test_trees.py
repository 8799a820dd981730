"""`structure` and `parse`, on vectors in which a tree is planted or absent."""

import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import transformers
from probes_kit import (
    ONE_PROBE,
    SPLITS,
    conllu,
    noise,
    noise_and,
    random_parents,
    save,
    splits,
    tiny,
    write,
)

import probes
from probes.readers.corpora import read_corpus


@pytest.mark.usefixtures("few_rounds")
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


@pytest.mark.usefixtures("few_rounds")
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


@pytest.mark.parametrize("tag", ["PUNCT", "_", ",", "_/punct"])
@pytest.mark.usefixtures("quickly")
def test_punctuation_is_dropped_under_any_tag_set(tag, tmp_path):
    for split in SPLITS:
        write(tmp_path / f"{split}.conllu", conllu(f"{split}/0 ,/1/{tag} b/1 c/3 ''/1/{tag}"))
    files = splits(tmp_path, "conllu")
    result = probes.structure(noise(files), *files, ranks=[2])
    assert result.best("distance", condition="chain").value == 1
    assert any("No word is tagged PUNCT" in note for note in result.notes) == (tag != "PUNCT")


@pytest.mark.usefixtures("quickly")
def test_example_counts_the_files_sentences_when_long_ones_are_skipped(tmp_path):
    for split in SPLITS:
        long = f"{split}{'x.' * 100}/0"
        write(tmp_path / f"{split}.conllu", conllu(long, f"{split}/0/A b/1", f"c/0 {split}/1"))
    files, model = splits(tmp_path, "conllu"), tiny()
    for study, options in ((probes.ancestors, ONE_PROBE), (probes.structure, {"layers": [0]})):
        result = study(model, *files, example=2, skip_long=True, **options)
        assert result.details["example"]["words"] == ("test", "b")
        with pytest.raises(probes.InputError, match="Sentence 1 is too long"):
            study(model, *files, example=1, skip_long=True, **options)
