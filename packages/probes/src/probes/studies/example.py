"""The test sentence that a page draws."""

from probes._common.errors import InputError
from probes.corpus import Corpus, Sentence

MAX_WORDS = 100


def awkwardness(sentence: Sentence) -> int:
    """0 for a whole sentence of 8 to 12 words. It takes no account of how a probe does."""
    is_long = len(sentence.words) > MAX_WORDS
    return max(0, abs(len(sentence.words) - 10) - 2) + (sentence.words[-1] != ".") + is_long


def is_drawable(sentence: Sentence, notes: list[str]) -> bool:
    """A longer one could not be read, and its figure would take longer than the study."""
    if len(sentence.words) > MAX_WORDS:
        notes.append(f"Test sentences of over {MAX_WORDS} words are scored, but none is drawn.")
    return len(sentence.words) <= MAX_WORDS


def choose_example(corpus: Corpus, number: int | None, kept: Corpus | None = None) -> int:
    """The file's sentence `number`, counting from 1, or else the first that is easy to read.

    Returns its place in `kept`, the corpus without the sentences that were too long.
    """
    whole, sentences = corpus.whole or corpus, (kept or corpus).sentences
    lengths = whole.lengths
    if number is None:
        return min(range(len(sentences)), key=lambda index: awkwardness(sentences[index]))
    if not 1 <= number <= len(lengths):
        raise InputError(f"--example must be from 1 to {len(lengths):,}, for {corpus.path}.")
    if lengths[number - 1] > MAX_WORDS:
        raise InputError(f"Sentence {number} has over {MAX_WORDS} words. Choose another --example.")
    if (chosen := whole.sentences[number - 1]) not in corpus.sentences:
        raise InputError(
            f"Sentence {number} is also in train or dev, so it is left out. "
            "Choose another --example, or pass --keep-overlap."
        )
    if chosen not in sentences:
        raise InputError(f"Sentence {number} is too long for the model. Choose another --example.")
    return sentences.index(chosen)
