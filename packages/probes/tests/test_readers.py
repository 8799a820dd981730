"""Readers agree with nltk and conllu, take files as people save them, and name what is wrong."""

import gzip
import json

import conllu as conllu_library
import nltk
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from probes_kit import SPLITS, conllu, splits, write

import probes
from probes.corpus import Splits, split_text
from probes.methods.labels import ancestor_labels
from probes.readers.brackets import read_brackets
from probes.readers.corpora import read_corpus, read_splits
from probes.readers.vectors import read_vectors

PENN = """\
*x* Copyright notice *x*
( (S (NP-SBJ-1 (PRP$ Its) (-LRB- -LRB-) (NN and\\/or) (PUNCT )))
     (VP=2 (VBD fell)
        (S (NP (-NONE- *-1))))) )

(ROOT (TOP (NP (NNP New York)))) (VROOT (X café) (Y b))
(())
"""
WELSH = """\
# text = Mae iddo don't.
1\tMae\tbod\tVERB\t_\tMood=Ind\t0\troot\t_\t_
2-3\tiddo\t_\t_\t_\t_\t_\t_\t_\t_
2\ti\ti\tADP\t_\t_\t3\tcase\t_\t_
3\te\te\tPRON\t_\tCase=Acc|Person=3\t1\tobl\t_\t_
3.1\tghost\t_\t_\t_\t_\t_\t_\t1:x\t_
4-5\tdon't\t_\t_\t_\t_\t_\t_\t_\tSpaceAfter=No
4\tdo\tdo\tAUX\t_\t_\t1\taux\t_\t_
5\tn't\tnot\tPART\t_\t_\t4\tadvmod\t_\t_
6\t.\t.\tPUNCT\t_\t_\t1\tpunct\t_\t_
"""
TABLE = 'id,text,label\n1,"Café, ""so"" good",1\n2,dull,0\n'

trees = st.recursive(
    st.builds(
        lambda tag, word: nltk.Tree(tag, [word]),
        st.sampled_from("ABC"),
        st.text("ab$#é'", min_size=1),
    ),
    lambda inner: st.builds(
        nltk.Tree, st.sampled_from(["S", "NP"]), st.lists(inner, min_size=1, max_size=3)
    ),
    max_leaves=12,
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(trees, st.sampled_from([20, 1000]))
def test_ancestors_are_those_of_nltks_tree(tree, margin):
    (sentence,) = read_brackets("a.ptb", tree.pformat(margin).split("\n")).sentences
    assert list(sentence.words) == tree.leaves()
    places = [place[:-1] for place in tree.treepositions("leaves")]
    for height, level in enumerate(["leaf", "parent1", "parent2", "parent3"]):
        expected = [
            tree[p[: len(p) - height]].label() if height <= len(p) else "(none)" for p in places
        ]
        assert ancestor_labels(sentence, sentence.labels, level) == expected
    assert set(ancestor_labels(sentence, sentence.labels, "root")) == {tree.label()}


def test_penn_trees_lose_wrappers_tags_traces_and_escapes(tmp_path):
    corpus = read_corpus(write(tmp_path / "a.mrg", PENN))
    first, second, third = corpus.sentences
    assert first.words == ("Its", "(", "and/or", ")", "fell")
    assert first.labels == ("PRP$", "-LRB-", "NN", "PUNCT", "VBD", "S", "NP", "VP")
    assert (second.words, second.label, third.label) == (("New York",), "NP", "VROOT")
    assert [sentence.line for sentence in corpus.sentences] == [2, 6, 6]
    assert corpus.dropped == {"traces": 1, "trees without a word": 1}
    assert read_corpus(corpus.path, function_tags=True).sentences[0].labels[-2:] == ("NP-SBJ", "VP")


def test_a_no_break_space_stays_inside_its_word(tmp_path):
    corpus = read_corpus(write(tmp_path / "sst.txt", "(3 (2 8\xa01\\/2) (4 a\x85b))\n"))
    assert (corpus.format, corpus.words) == ("sentiment", ["8\xa01/2", "a\x85b"])


def test_conllu_gives_integer_ids_as_words_and_the_surface_text(tmp_path):
    corpus = read_corpus(write(tmp_path / "cy.txt", WELSH))
    (sentence,), (theirs,) = corpus.sentences, conllu_library.parse(WELSH)
    words = theirs.filter(id=lambda own: isinstance(own, int))
    assert list(sentence.words) == [word["form"] for word in words]
    assert list(sentence.parents) == [word["head"] - 1 for word in words]
    assert sentence.features() == [word["feats"] or {} for word in words]
    assert sentence.text == theirs.metadata["text"]
    assert [sentence.text[a:b] for a, b in sentence.spans] == [
        "Mae",
        "iddo",
        "iddo",
        "do",
        "n't",
        ".",
    ]
    assert ancestor_labels(sentence, sentence.labels, "parent2")[:3] == ["(none)", "VERB", "(none)"]
    assert corpus.dropped == {"empty nodes": 1}


SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "trailing space": lambda text: text.replace("\n", " \n").encode(),
    "gz": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_saved_another_way_is_the_same_corpus(saving, tmp_path):
    for text in (PENN, WELSH, TABLE):
        other = tmp_path / f"mes données.{saving}"
        other.write_bytes(SAVINGS[saving](text))
        assert read_corpus(other).digest() == read_corpus(write(tmp_path / "clean", text)).digest()


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        'My reviews;\n\n Sentence ;LABEL\n"Café, ""so"" good";1.0\n;\ndull;0.0\n',
        'sentence\tlabel\nCafé, "so" good\t1\ndull\t0\n',
        '{"text": "Café, \\"so\\" good", "label": 1}\n\n{"Text": "dull", "label": "0"}\n',
        json.dumps(
            [{"text": 'Café, "so" good', "label": 1.0}, {"text": "dull", "label": 0}], indent=2
        ),
    ],
)
def test_tables_in_any_layout(text, tmp_path):
    sentences = read_corpus(write(tmp_path / "table", text)).sentences
    assert [(own.text, own.label) for own in sentences] == [('Café, "so" good', "1"), ("dull", "0")]


def test_a_bare_quotation_mark_in_a_tsv_swallows_no_row(tmp_path):
    file = write(tmp_path / "a.tsv", 'text\tlabel\n"so it began\t1\nand ended"\t0\n')
    assert [own.text for own in read_corpus(file).sentences] == ['"so it began', 'and ended"']


def test_typed_text_splits_at_spaces_and_outer_punctuation():
    words = ("“", "Don't", ",", "”", "e-mail", "हिन्दी", ".", ".", "3.5")
    assert split_text("“Don't,” e-mail  हिन्दी .. 3.5", 1).words == words


GOOD = "(2 (2 a) (2 b))\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD * 2 + "(2 (2 a) (2 b)\n" + GOOD + "(2 a))\n" + GOOD, "line 3: unbalanced.*lacks 1"),
        ("(S\n (A a))\n(S\n (NP (A a)\n (B b))\n(S\n (A a))", "line 3: unbalanced"),
        (GOOD + "(2 (2 a) (2 b)))\n", r"line 2: unbalanced brackets: a \) closes nothing"),
        (GOOD + "(NP the (NN dog))\n", "line 2: the word 'the' has no brackets"),
        (GOOD + "stray\n", "line 2: 'stray' stands outside"),
        ("(A " * 5000, "line 1: brackets nest over 400"),
        (conllu("a/0", "a/0 b/3 c/4 d/3"), "line 5: the heads form a cycle: 3 -> 4 -> 3"),
        (conllu("a/1"), "line 1: the heads form a cycle"),
        (conllu("a/0 b/1 c/0"), "line 3: two roots: words 1 and 3"),
        (conllu("a/0 b/7"), "line 2: the head is '7'"),
        pytest.param(conllu("a/" + "9" * 5000), "line 1: the head is '999", id="a huge head"),
        (conllu("a/0 b/_"), "line 2: the head is '_'"),
        (conllu("a/0").strip() + "\n" + conllu("b/0"), "line 2: .*blank line between"),
        (conllu("a/0") + "1\tb\t_\n", "line 3: CoNLL-U has 10 columns.* has 3"),
        ("text,label\na,1\nb, c,0\n", "line 3: 3 fields"),
        ('text,label\n"a\nb",1\nc,\n', "line 4: label is empty"),
        ('text,label\na,1\n"b,0\nc,1\n', "line 3: .*Close its quotes"),
        (
            '{"text": "a", "label": 1}\n{"text": "b", "label": }\n',
            "line 2: .*not valid JSON",
        ),
        (
            '{"text": "a", "label": 1}\n{"text": "b", "y": 1}\n',
            "line 2: there is no label.*--label",
        ),
        ("just some prose\n", "or a table with a header"),
        ("\n# nothing\n", "holds no sentence"),
    ],
)
def test_bad_files_are_named_with_line_and_cause(text, message, tmp_path):
    with pytest.raises(probes.InputError, match=f"bad.txt.*{message}"):
        read_corpus(write(tmp_path / "bad.txt", text))


def test_another_encoding_is_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes(f"{GOOD}(2 (2 Очень) (2 хорошо))".encode("cp1251"))
    with pytest.raises(probes.InputError, match=r"a\.txt: its encoding is not UTF-8"):
        read_corpus(tmp_path / "a.txt")


def test_shared_sentences_are_counted_and_equal_splits_refused(tmp_path):
    texts = GOOD, "(2 c)\n(2 d)\n", "(3 e)\n(1 c)\n"
    files = Splits(*(write(tmp_path / f"{n}.txt", text) for n, text in enumerate(texts)))
    (note,) = read_splits(files)[1]
    assert note.startswith("1 of 2 test sentences are also in dev (the first: 2.txt, line 2)")
    with pytest.raises(probes.InputError, match=r"All 2 sentences of test .* also in dev"):
        read_splits(files._replace(test=write(tmp_path / "copy.txt", "(2 d)\r\n(2 c)")))


def test_labels_that_look_alike_get_a_note(tmp_path):
    texts = "a,pos\nb,neg", "c,neg\nd,Pos.\ne,Pos.", "f,pos"
    files = Splits(*(write(tmp_path / f"{n}.csv", f"text,label\n{t}") for n, t in enumerate(texts)))
    (note,) = read_splits(files)[1]
    assert note.startswith("1.csv, line 3: the label 'Pos.' looks like 'pos'")


def test_a_missing_label_of_r_is_never_a_class_in_silence(tmp_path):
    for labels in (("1", "0"), ("TRUE", "FALSE")):
        file = write(tmp_path / "r.csv", "text,label\na,{}\nb,NA\nc,{}\n".format(*labels))
        with pytest.raises(probes.InputError, match=r"r.csv, line 3: the label is NA, a missing"):
            read_corpus(file)
    texts = "a,EU\nb,NA\nc,NA", "d,EU", "e,NA\nf,EU"
    files = Splits(*(write(tmp_path / f"{n}.csv", f"text,label\n{t}") for n, t in enumerate(texts)))
    (note,) = read_splits(files)[1]
    assert note.startswith("0.csv, line 3: the label NA is counted as a class")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 1 2\nb 1\n", "line 2: expected a word and 2"),
        ("a 1 2\nb 1 x\n", "line 2: expected a word, then numbers"),
        ("a 1 2\nb 1 2 3\n", "line 2: expected a word and 2"),
        ("a 1 nan\n", "line 1: this vector holds nan"),
        ("c 1 2\n", "none of the data's words"),
    ],
)
def test_bad_vectors(text, message, tmp_path):
    with pytest.raises(probes.InputError, match=message):
        read_vectors(write(tmp_path / "v.txt", text), {"a", "b"})


def test_trees_labelled_0_and_1_get_a_note(tmp_path):
    for split in SPLITS:
        write(tmp_path / f"{split}.txt", f"(1 (0 {split}) (1 b))")
    (note,) = read_splits(splits(tmp_path, "txt"))[1]
    assert "0 is very negative, 1 is negative" in note


def test_a_space_after_each_comma_and_the_bare_na_of_r(tmp_path):
    spaced = write(tmp_path / "a.csv", 'text,label\n"a b", "pos"\n"c, d", "neg"\n')
    assert [(s.text, s.label) for s in read_corpus(spaced).sentences] == [
        ("a b", "pos"),
        ("c, d", "neg"),
    ]
    rows = '"","text","label"\n"1","a","NA"\n"2","b","EU"\n'
    assert [s.label for s in read_corpus(write(tmp_path / "r.csv", rows)).sentences] == ["NA", "EU"]
    with pytest.raises(probes.InputError, match="line 4: label is empty"):
        read_corpus(write(tmp_path / "r.csv", rows + '"3","c",NA\n'))
