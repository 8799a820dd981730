"""The test sentence that a page draws."""

from probes.corpus import Corpus
from probes.errors import InputError

MAX_WORDS = 100
_READABLE = range(8, 13)


def choose_example(corpus: Corpus, number: int | None) -> int:
    """Sentence `number`, counting from 1, or else the first that is easy to read."""
    lengths = corpus.lengths
    if number is None:
        return min(range(len(lengths)), key=lambda i: min(abs(lengths[i] - n) for n in _READABLE))
    if not 1 <= number <= len(lengths):
        raise InputError(f"--example must be from 1 to {len(lengths):,}, for {corpus.path}.")
    if lengths[number - 1] > MAX_WORDS:
        raise InputError(f"Sentence {number} has over {MAX_WORDS} words. Choose another --example.")
    return number - 1
