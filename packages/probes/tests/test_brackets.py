"""The Penn historical corpora, against nltk."""

import random

import nltk
import pytest
from probes_kit import write

from probes.methods.labels import ancestor_labels
from probes.readers.corpora import read_corpus

NO_WORDS = [
    "(NP-SBJ *pro*)",
    "(NP-SBJ *con*)",
    "(NP-OB1 *T*-1)",
    "(CP-REL *ICH*-12)",
    "(NP-SBJ *-1)",
    "(VB *)",
    "(C 0)",
    "(P 0)",
    "(WADVP-2 0)",
    "(CP-THT (C 0) (IP-SUB (NP-SBJ *exp*)))",
    "(CODE {COM:torn})",
    "(META (NP (N Exit)))",
]


WORDS = [("NUM", "0"), ("N", "mill"), ("ADJ", "well-kept"), ("SYM", "*"), ("N", "ID"), ("D", "the")]


def grow(rng, depth):
    """A tree, and the same as a historical corpus would write it."""
    if depth == 0:
        tag, word = rng.choice(WORDS)
        return nltk.Tree(tag, [word]), nltk.Tree(tag, [word])
    label = rng.choice(["NP", "PP", "IP"])
    pairs = [grow(rng, rng.randrange(depth)) for _ in range(rng.randint(1, 3))]
    plain, written = map(list, zip(*pairs, strict=True))
    for extra in rng.sample(NO_WORDS, 2):
        written.insert(rng.randint(0, len(written)), nltk.Tree.fromstring(extra))
    return nltk.Tree(label, plain), nltk.Tree(f"{label}-PRN=1", written)


@pytest.mark.parametrize("name", ["a.psd", "a.txt"])
def test_historical_trees_are_nltks_without_what_is_no_word(name, tmp_path):
    rng = random.Random(0)
    plain, written = zip(*(grow(rng, 4) for _ in range(40)), strict=True)
    text = "/*\nA header (with a bracket\n*/\n// more\n( (CODE <P_1>))\n\n" + "".join(
        f"/~*\nIts text.\n*~/\n( (METADATA (AUTHOR A:B)) {tree.pformat(60)}\n (ID MILL,1.{n}))\n\n"
        for n, tree in enumerate(written)
    )
    corpus = read_corpus(write(tmp_path / name, text))
    for sentence, tree in zip(corpus.sentences, plain, strict=True):
        assert list(sentence.words) == tree.leaves()
        above = [tree[place[:-2]].label() for place in tree.treepositions("leaves")]
        assert ancestor_labels(sentence, sentence.labels, "parent1") == above
        assert len(sentence.labels) == len(list(tree.subtrees()))
    assert (corpus.dropped["ID nodes"], corpus.dropped["trees without a word"]) == (40, 1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(S (NP *pro*) (V ran))", "ran"),
        ("(S (C 0) (V ran))", "ran"),
        ("( (S (V ran)) (ID a.1))", "ran"),
        ("(IP-MAT (V ran) (CODE <b>))", "ran"),
        # Not historical, so each is a word.
        (
            "(S (META (UH *sigh*)) (NN 0) (HYPH *) (ID x) (NP (-NONE- *T*-1)) (-NONE- 0))",
            "*sigh* 0 * x",
        ),
        ("(2 (2 *pro*) (2 0))", "*pro* 0"),
        (
            "(IP-MAT (NS Hús-hús) (P 0) (NUM 0-0) (N a-b-a-b) (, ---) (. .-.))",
            "Hús 0 a-b - .",
        ),
    ],
)
def test_the_family_is_told_by_content(text, words, tmp_path):
    assert read_corpus(write(tmp_path / "trees", text)).words == words.split()
