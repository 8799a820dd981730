"""What an earlier split has is not scored. The oracle is the same run on files without it."""

import json

import numpy as np
import pytest
import transformers
from PIL import Image
from probes_kit import SPLITS, STORED, splits, write

import probes
from probes.corpus import Splits
from probes.readers.corpora import read_corpus, read_splits


def leaky(clean, folder):
    """Dev gains one sentence of train at its start. Test gains two of train, and one of dev."""
    suffix = clean.train.suffix
    gap = "\n\n" if suffix == ".conllu" else "\n"
    train, dev, test = (file.read_text().strip().split(gap) for file in clean)
    parts = train, [train[0], *dev], [train[1], *test[:3], dev[0], train[2], *test[3:]]
    files = splits(folder, suffix[1:])
    for file, sentences in zip(files, parts, strict=True):
        write(file, gap.join(sentences) + gap)
    return files


STUDIES = {
    "ancestors": {"levels": ["root"], "layers": [1], "seeds": 1},
    "classify": {"layers": [1], "seeds": 1},
    "structure": {"ranks": [2], "layers": [1]},
    "heads": {"min_arcs": 30},
    "finetune": {"epochs": 1},
}


@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.usefixtures("quickly")
def test_every_study_scores_as_if_the_files_had_no_overlap(name, bert, sst, ud, tmp_path):
    clean = ud if name in ("structure", "heads") else sst
    shared = leaky(clean, tmp_path)

    def study(files, out, **more):
        files = files[1:] if name == "heads" else files
        return getattr(probes, name)(bert, *files, out=tmp_path / out, **STUDIES[name], **more)

    default, kept = study(shared, "default"), study(shared, "kept", keep_overlap=True)
    # `heads` trains nothing, so only what dev has is overlap.
    counts = {"dev": 0, "test": 1} if name == "heads" else {"train": 0, "dev": 1, "test": 3}
    for result in (default, kept):
        assert {split: own["overlap"] for split, own in result.data.items()} == counts
    assert kept.data["test"]["sentences"] == 28
    assert default.data["test"]["sentences"] == 28 - counts["test"]
    assert default.scores != kept.scores
    if name != "heads":
        assert default.scores == study(clean, "clean").scores


@pytest.mark.parametrize("by_word", [True, False])
@pytest.mark.usefixtures("quickly")
def test_arrays_have_rows_for_the_whole_files(by_word, sst, ud, tmp_path):
    clean = ud if by_word else sst

    def study(files):
        arrays = {}
        for split, file in zip(SPLITS, files, strict=True):
            units = [s.words if by_word else [s.text] for s in read_corpus(file).sentences]
            seeds = (list(one.encode()) for own in units for one in own)
            arrays[split] = np.array([np.random.default_rng(own).random(8, "f4") for own in seeds])
        return probes.classify(arrays, *files, seeds=1)

    assert study(leaky(clean, tmp_path)).scores == study(clean).scores


def test_the_count_is_in_the_terminal_the_json_and_the_page(bert, sst, tmp_path, run):
    files = [f"--{split}={file}" for split, file in leaky(sst, tmp_path)._asdict().items()]
    for flags, fate in (([], "left out"), (["--keep-overlap"], "kept")):
        out = tmp_path / fate
        code, printed, _ = run(
            "classify", bert, *files, "--layers=1", "--seeds=1", "--out", out, *flags
        )
        note = "2 of 28 test sentences are also in train (the first: test.txt, line 1). They are "
        assert code == 0
        assert note + fate in printed
        assert note + fate in (out / "index.html").read_text()
        stored = json.loads((out / "result.json").read_text())
        assert stored["data"]["test"]["overlap"] == 3
        assert stored["settings"]["keep_overlap"] == bool(flags)


def test_case_unicode_form_and_labels_do_not_make_a_sentence_new(tmp_path):
    texts = "Café au lait,1\nb,0", "CAFE\u0301  au lait,0\nc,1", "café au laits,1\nC,0"
    files = Splits(*(write(tmp_path / f"{n}.csv", f"text,label\n{t}") for n, t in enumerate(texts)))
    corpora, _ = read_splits(files)
    assert [own.text for own in (*corpora.dev.sentences, *corpora.test.sentences)] == [
        "c",
        "café au laits",
    ]
    with pytest.raises(probes.InputError, match=r"All 2 .* also in train \(.*\) or dev"):
        read_splits(files._replace(test=write(tmp_path / "both.csv", "text,label\nb,1\nc,0")))


@pytest.mark.usefixtures("quickly")
def test_example_counts_the_files_sentences(bert, sst, tmp_path):
    files = leaky(sst, tmp_path)
    result = probes.ancestors(bert, *files, **STUDIES["ancestors"], example=7)
    assert result.details["example"]["line"] == 7
    with pytest.raises(probes.InputError, match="Sentence 5 is also in train or dev"):
        probes.ancestors(bert, *files, example=5)


@pytest.mark.usefixtures("quickly")
def test_runs_that_differ_in_overlap_are_not_compared_in_silence(bert, sst, tmp_path):
    files = leaky(sst, tmp_path)
    default, kept, other_seed = (
        probes.classify(bert, *files, **STUDIES["classify"], **more)
        for more in ({}, {"keep_overlap": True}, {"seed": 1})
    )
    with pytest.raises(probes.InputError, match="run 2 kept what test shares"):
        probes.compare([default, kept])
    assert "3 test sentences are also in" in " ".join(probes.compare([default, other_seed]).notes)
    assert probes.load_result(STORED / "ancestors").keeps_overlap
    only_dev = files._replace(test=sst.test)
    runs = [
        probes.classify(bert, *only_dev, **STUDIES["classify"], keep_overlap=keep)
        for keep in (False, True)
    ]
    assert "differ in: keep_overlap, dev data" in " ".join(probes.compare(runs).notes)


@pytest.mark.usefixtures("quickly")
def test_a_sweep_does_not_mix_the_two_ways(bert, sst, tmp_path):
    options = {**leaky(sst, tmp_path)._asdict(), **STUDIES["classify"], "out": tmp_path / "out"}
    probes.sweep(probes.classify, [bert], **options, keep_overlap=True)
    with pytest.raises(probes.InputError, match="was run with --keep-overlap"):
        probes.sweep(probes.classify, [bert], **options)
    (result,) = probes.sweep(probes.classify, [bert], **options, overwrite=True)
    assert result.data["test"]["sentences"] == 25


def test_copies_of_images_cannot_teach_random_classes(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=16, patch_size=4, intermediate_size=16)
    transformers.ViTModel(config).save_pretrained(tmp_path / "vit")
    random = np.random.default_rng(0)
    for name in "ab":
        (tmp_path / "images" / name).mkdir(parents=True)
        for number in range(45):
            image = Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8))
            for copy in range(30 if number == 0 else 1):
                image.save(tmp_path / f"images/{name}/{number}-{copy}.{('png', 'bmp')[copy % 2]}")
    default, kept = (
        probes.vision(tmp_path / "vit", tmp_path / "images", shots=[14], keep_overlap=keep)
        for keep in (False, True)
    )
    scores = [result.best("14-shot", condition="pixels") for result in (default, kept)]
    assert scores[0].value < 0.6 < scores[1].value
    scored = [own.arrays[s.key].shape[1] for own, s in zip((default, kept), scores, strict=True)]
    assert scored[1] - scored[0] == default.data["test"]["overlap"] > 20
    with pytest.raises(probes.InputError, match="run 2 kept"):
        probes.compare([default, kept])
