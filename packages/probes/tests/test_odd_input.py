"""Unusual data and checkpoints get the right result, a note or an error."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from probes_kit import SPLITS, conllu, save, splits, tiny, tokenizer, write

import probes
from probes.features import cache
from probes.features.models import TextModel
from probes.features.options import FeatureSettings
from probes.readers.corpora import read_corpus, read_splits
from probes.readers.images import find_images, read_image

QUICK = {"protocol": "thesis", "levels": ["leaf"], "layers": [0], "seeds": 1}


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr("probes.methods.classifiers.MAX_ROUNDS", 1)
    monkeypatch.setattr("probes.methods.structural.MAX_ROUNDS", 1)
    monkeypatch.setattr("probes.methods.structural.ROUND_STEPS", 1)
    monkeypatch.setattr("probes.reports.pages.sweep_sections", lambda *_: [])
    monkeypatch.setattr(
        "probes.reports.publishing.write_page", lambda _, folder: (folder / "index.html").touch()
    )


def tables(folder, *labels):
    for split, own in zip(SPLITS, labels, strict=True):
        rows = (f"{split} {number},{label}\n" for number, label in enumerate(own.split()))
        write(folder / f"{split}.csv", "text,label\n" + "".join(rows))
    return splits(folder, "csv")


def noise(files):
    random = np.random.default_rng(0)
    return {
        split: random.normal(size=(len(read_corpus(file).words), 4))
        for split, file in zip(SPLITS, files, strict=True)
    }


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


def test_trees_labelled_0_and_1_get_a_note(tmp_path):
    for split in SPLITS:
        write(tmp_path / f"{split}.txt", f"(1 (0 {split}) (1 b))")
    (note,) = read_splits(splits(tmp_path, "txt"))[1]
    assert "0 is very negative, 1 is negative" in note


@pytest.mark.parametrize("tag", ["PUNCT", "_", ",", "_/punct"])
def test_punctuation_is_dropped_under_any_tag_set(tag, tmp_path):
    for split in SPLITS:
        write(tmp_path / f"{split}.conllu", conllu(f"{split}/0 ,/1/{tag} b/1 c/3 ''/1/{tag}"))
    files = splits(tmp_path, "conllu")
    result = probes.structure(noise(files), *files, ranks=[2])
    assert result.best("distance", condition="chain").value == 1
    assert any("No word is tagged PUNCT" in note for note in result.notes) == (tag != "PUNCT")


def test_example_counts_the_files_sentences_when_long_ones_are_skipped(tmp_path):
    for split in SPLITS:
        long = f"{split}{'x.' * 100}/0"
        write(tmp_path / f"{split}.conllu", conllu(long, f"{split}/0/A b/1", f"c/0 {split}/1"))
    files, model = splits(tmp_path, "conllu"), tiny()
    for study, options in ((probes.ancestors, QUICK), (probes.structure, {"layers": [0]})):
        result = study(model, *files, example=2, skip_long=True, **options)
        assert result.details["example"]["words"] == ("test", "b")
        with pytest.raises(probes.InputError, match="Sentence 1 is too long"):
            study(model, *files, example=1, skip_long=True, **options)


def test_numpy_integers_serve_as_options(bert, ud, tmp_path):
    one = np.int64(1)
    probes.structure(noise(ud), *ud, ranks=np.array([2]), seed=one, out=tmp_path / "a")
    assert probes.load_result(tmp_path / "a").settings["ranks"] == [2]
    controls = ["random-weights", "erasure"]
    probes.ancestors(bert, *ud, seed=one, controls=controls, out=tmp_path / "b", **QUICK)
    files = tables(tmp_path, "a b", "a b", "a b")
    probes.finetune(bert, *files, out=tmp_path / "c", epochs=one, batch_size=one, seed=one)
    assert probes.load_result(tmp_path / "c").settings["steps"] == 2


@pytest.mark.parametrize("labels", [("b", "a"), ("a", "b"), ("x", "y")])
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


def test_a_sweep_does_not_keep_results_from_another_tokenizer_or_config(sst, tmp_path):
    model = save(tiny(), tmp_path / "model")
    options = sst._asdict() | QUICK | {"out": tmp_path / "out"}
    (first,) = probes.sweep(probes.ancestors, [model], **options)
    assert probes.sweep(probes.ancestors, [model], **options)[0].minutes == first.minutes
    for changed in (tiny(layer_norm_eps=0.5), (tiny()[0], tokenizer("bytes"))):
        save(changed, model)
        with pytest.raises(probes.InputError, match=r"differs in: the config or tokenizer of"):
            probes.sweep(probes.ancestors, [model], **options)


def test_a_sweep_under_the_home_folder_is_all_there(bert, sst, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    probes.sweep(probes.ancestors, [bert], **sst._asdict() | QUICK, out="~/out")
    assert not (tmp_path / "~").exists()
    (run,) = json.loads((tmp_path / "home/out/sweep.json").read_text())["runs"]
    assert probes.load_result(f"~/out/{run['folder']}").command == "ancestors"


def test_a_sweep_says_when_its_models_skipped_different_sentences(tmp_path, run):
    for split in SPLITS:
        write(tmp_path / f"{split}.txt", f"(4 {split})\n(1 {'x' * 20}{split})\n")
    models = [save(tiny(max_position_embeddings=n), tmp_path / f"m{n}") for n in (128, 16)]
    flags = [f"--{split}={file}" for split, file in splits(tmp_path, "txt")._asdict().items()]
    flags += ["--protocol=thesis", "--layers=0", "--seeds=1", "--skip-long"]
    _, printed, _ = run("ancestors", *models, *flags, "--out", tmp_path / "out")
    for text in (printed, (tmp_path / "out/index.html").read_text()):
        assert f"{models[1]}: test.txt: 1 of 2 sentences exceed 16 tokens" in text
        assert "were not scored on the same sentences" in text


def test_a_diverged_checkpoint_is_refused_by_heads_and_vision(ud, tmp_path):
    model, own = tiny()
    model.encoder.layer[2].attention.self.query.weight.data.fill_(torch.nan)
    with pytest.raises(probes.InputError, match="nan or inf"):
        probes.heads((model, own), ud.dev, ud.test)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, intermediate_size=8, image_size=16, patch_size=8)
    viewer = transformers.ViTModel(config)
    viewer.embeddings.cls_token.data.fill_(torch.nan)
    viewer.save_pretrained(tmp_path / "vit")
    Image.new("RGB", (16, 16)).save(tmp_path / "a.png")
    with pytest.raises(probes.InputError, match="nan or inf"):
        probes.vision(tmp_path / "vit", tmp_path / "a.png")


@pytest.mark.parametrize("kind", ["xlm-roberta-xl", "data2vec-text", "roberta-prelayernorm", "esm"])
def test_the_length_limit_of_robertas_relatives_is_the_real_one(kind):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, intermediate_size=8, max_position_embeddings=10, pad_token_id=1
    )
    pair = transformers.AutoModel.from_config(config), tokenizer("bytes")
    network = TextModel(pair, "float32", "cpu")
    network.hidden_states(torch.full((1, network.max_tokens), 5), [1])
    assert network.max_tokens == 8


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


def test_split_folders_are_not_classes_and_32_bit_pixels_are_not_clipped(tmp_path):
    for name in ("train/cat", "train/dog", "Val/cat"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name / "1.png")
    with pytest.raises(probes.InputError, match="splits, not classes"):
        find_images(tmp_path)
    assert find_images(tmp_path / "train").labels == ["cat", "dog"]
    Image.fromarray(np.full((8, 8), 0.5, np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(probes.InputError, match=r"a.tif.*32-bit"):
        read_image(tmp_path / "a.tif", 8)


def test_heads_refuses_a_model_without_attention(ud):
    config = transformers.MambaConfig(vocab_size=400, hidden_size=8, num_hidden_layers=1)
    with pytest.raises(probes.InputError, match="no attention map"):
        probes.heads((transformers.MambaModel(config), tokenizer("bytes")), ud.dev, ud.test)
