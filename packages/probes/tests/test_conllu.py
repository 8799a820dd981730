"""CoNLL-U Plus, against the conllu library."""

import random

import conllu
import numpy as np
import pytest
from probes_kit import SPLITS, random_parents, splits, write

import probes
from probes.methods.labels import column_labels
from probes.readers.conllu import COLUMNS
from probes.readers.corpora import read_corpus


def plus(names, rows):
    lines = ["\t".join(str(row[name]) for name in names) for row in rows]
    return f"# global.columns = {' '.join(names).upper()}\n# text = x\n" + "\n".join(lines) + "\n\n"


@pytest.mark.parametrize("seed", range(1, 12))
def test_plus_columns_in_any_order_and_number_are_conllus(seed, tmp_path):
    rng = random.Random(seed)
    names = ["form", *rng.sample([*COLUMNS[:1], *COLUMNS[2:], "my:ne", "my:mwe"], seed)]
    rng.shuffle(names)
    rows = [
        {name: rng.choice(["a", "b c", "D"]) for name in names}
        | {"id": word + 1, "head": head + 1, "feats": "Case=Nom", "deps": "_", "misc": "_"}
        for word, head in enumerate(random_parents(np.random.default_rng(seed), 6))
    ]
    text = plus(names, rows)
    (ours,), (theirs,) = read_corpus(write(tmp_path / "a.txt", text)).sentences, conllu.parse(text)
    assert list(ours.words) == [word["form"] for word in theirs]
    assert list(ours.parents) == [word["head"] - 1 for word in theirs if "head" in word]
    assert ours.features() == [word.get("feats", {}) for word in theirs]
    for name in ("lemma", "upos", "deprel", "my:ne"):
        assert column_labels(ours, name.upper()) == [word.get(name, "(none)") for word in theirs]


def test_joined_files_keep_their_own_columns_and_a_hashtag_is_a_word(tmp_path):
    rows = [{"form": "#tag", "upos": "X"}, {"form": "#", "upos": "SYM"}]
    text = plus(["form", "upos"], rows) + plus(["upos", "form"], rows)
    corpus = read_corpus(write(tmp_path / "a.conllup", text))
    assert [(own.words, own.labels) for own in corpus.sentences] == [
        (("#tag", "#"), ("X", "SYM"))
    ] * 2


def test_a_column_of_ones_own_is_a_label(tmp_path):
    for split in SPLITS:
        rows = [{"form": f"{split}{n}", "my:ne": "OB"[n % 2]} for n in range(20)]
        write(tmp_path / f"{split}.conllup", plus(["form", "my:ne"], rows))
    arrays = dict.fromkeys(SPLITS, np.tile(np.eye(2, dtype="f4"), (10, 1)))
    result = probes.classify(arrays, *splits(tmp_path, "conllup"), label="MY:NE", seeds=1)
    assert result.best("MY:NE").value == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# global.columns = ID UPOS\n1\tX\n", "line 1: global.columns names no FORM"),
        ("# global.columns = FORM A A\na\tb\tc\n", "line 1: global.columns names A twice"),
        ("# global.columns = ID FORM\n1\ta\tb\n", "line 2: global.columns names 2 columns.* has 3"),
        ("1\ta\t_\tX\t_\t_\t0\troot\t_\t_\tO\n", "line 1: .* has 11.* # global.columns"),
        ("(A a)\n/* open\n(B b)\n", r"line 2: this comment lacks its closing \*/"),
    ],
)
def test_what_cannot_be_read_is_named(text, message, tmp_path):
    with pytest.raises(probes.InputError, match=message):
        read_corpus(write(tmp_path / "bad.txt", text))
