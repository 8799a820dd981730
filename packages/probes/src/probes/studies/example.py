"""The test sentence that a page draws."""

from probes.corpus import Corpus, Sentence
from probes.errors import InputError

MAX_WORDS = 100


def awkwardness(sentence: Sentence) -> int:
    """0 for a whole sentence of 8 to 12 words. It takes no account of how a probe does."""
    return max(0, abs(len(sentence.words) - 10) - 2) + (sentence.words[-1] != ".")


def choose_example(corpus: Corpus, number: int | None) -> int:
    """Sentence `number`, counting from 1, or else the first that is easy to read."""
    lengths = corpus.lengths
    if number is None:
        return min(range(len(lengths)), key=lambda index: awkwardness(corpus.sentences[index]))
    if not 1 <= number <= len(lengths):
        raise InputError(f"--example must be from 1 to {len(lengths):,}, for {corpus.path}.")
    if lengths[number - 1] > MAX_WORDS:
        raise InputError(f"Sentence {number} has over {MAX_WORDS} words. Choose another --example.")
    return number - 1
