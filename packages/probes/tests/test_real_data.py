"""Counts and baselines of public treebanks, which need no model."""

import json

import numpy as np
import pytest
from probes_kit import SPLITS, write

import probes
from probes.corpus import Splits
from probes.features import alignment
from probes.features.models import TextModel
from probes.features.options import FeatureSettings
from probes.methods import controls, structural
from probes.methods.labels import Target, ancestor_labels
from probes.readers.corpora import read_corpus, read_splits

pytestmark = pytest.mark.real_data


def test_ssts_majority_and_lookup_rows(real_data):
    corpora = Splits(*(read_corpus(real_data / f"treebanks/sst/{split}.txt") for split in SPLITS))
    assert [len(corpus.sentences) for corpus in corpora] == [8544, 1101, 2210]
    assert [s.line for s in corpora.train.sentences if "\xa0" in s.text] == [4342, 5799, 7409]
    rows = []
    for level in ("leaf", "parent1", "parent2", "parent3", "root"):
        labels = (
            [one for s in c.sentences for one in ancestor_labels(s, s.labels, level)]
            for c in corpora
        )
        target = Target.of(level, Splits(*labels))
        guesses = 0, controls.word_lookup(target, corpora.train.words, corpora.test.words)
        rows.append(
            [round(100 * float((own == target.labels.test).double().mean()), 2) for own in guesses]
        )
    majority, lookup = zip(*rows, strict=True)
    assert majority == (85.66, 58.23, 44.54, 36.02, 23.95)
    assert lookup == pytest.approx((98.46, 59.93, 46.94, 41.61, 27.98), abs=0.01)


def test_ewts_chain_baseline(real_data):
    test = read_corpus(real_data / "treebanks/ud_english_ewt/en_ewt-ud-test.conllu")
    kept = [np.array(sentence.columns["upos"]) != "PUNCT" for sentence in test.sentences]
    chains = [structural.chain_distances(length) for length in test.lengths]
    tally = structural.uuas(chains, [sentence.parents for sentence in test.sentences], kept)
    assert (tally.earned.sum(), tally.possible.sum()) == (8589, 19952)
    assert (test.lengths.count(1), sum(not mask.any() for mask in kept)) == (151, 31)


def test_welsh_surface_text_is_the_treebanks(real_data):
    file = real_data / "treebanks/ud_welsh_ccg/cy_ccg-ud-test.conllu"
    sentences = read_corpus(file).sentences
    lines = file.read_text(encoding="utf-8").split("\n")
    texts = [
        line.removeprefix("# text = ").split() for line in lines if line.startswith("# text = ")
    ]
    assert [sentence.text.split() for sentence in sentences] == texts
    assert sum(sentence.text != " ".join(sentence.words) for sentence in sentences) == 949


def test_craft_has_shared_and_overlong_sentences(real_data):
    corpora, notes = read_splits(
        Splits(*(real_data / f"treebanks/craft/{s}.trees" for s in SPLITS)), keep_overlap=True
    )
    assert [len(corpus.sentences) for corpus in corpora] == [18951, 2780, 9099]
    (shared,) = (note for note in notes if "test sentences are also in train" in note)
    assert int(shared.split()[0]) / 9099 == pytest.approx(0.08, abs=0.01)
    network = TextModel("google-bert/bert-base-cased", "auto", "cpu")
    kept = [
        alignment.tokenize(network, corpus, FeatureSettings(skip_long=True)).corpus
        for corpus in corpora
    ]
    # A fourth, dev's line 1480, would be too long if its -LRB- and -RRB- were left escaped.
    assert [len(corpus.sentences) for corpus in kept] == [18951 - 3, 2780, 9099]


def test_gum_and_parsed_sst_read_whole(real_data, tmp_path):
    found = probes.inspect(real_data / "treebanks/gum_const/test.ptb")
    assert found["sentences"] == 491
    assert not {"ROOT", "NP-SBJ"} & set(found["labels"])
    lines = (real_data / "treebanks/sst_parsed/dev.jsonl").read_text(encoding="utf-8").splitlines()
    parsed = write(
        tmp_path / "parsed.txt", "\n".join(json.loads(own)["tagged_parse"] for own in lines)
    )
    assert read_corpus(parsed).lengths == read_corpus(real_data / "treebanks/sst/dev.txt").lengths
