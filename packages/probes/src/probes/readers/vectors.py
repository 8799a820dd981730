"""Static word vectors in GloVe's or word2vec's text format."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from probes._common.errors import InputError, at_line
from probes._common.text import read_lines

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?(e-?[0-9]+)?")


def read_vectors(
    path: Path, wanted: set[str], most: int | None = None
) -> dict[str, NDArray[np.float32]]:
    """Only the wanted words are kept: the whole file may be many GB."""
    vectors: dict[str, NDArray[np.float32]] = {}
    width = 0
    for number, line in _lines(path):
        # Not str.split(): some words hold a no-break space.
        fields = line.replace("\t", " ").strip(" \r\n").split(" ")
        if not width and re.fullmatch("[0-9]+ [0-9]{1,9}", " ".join(fields)):
            width = int(fields[1])  # word2vec's header
            continue
        width = width or len(fields) - 1
        # A word may hold spaces, as ". . ." does in GloVe 840B, but not end in a number.
        has_extra = len(fields) > width + 1 and _NUMBER.fullmatch(fields[-width - 1])
        if len(fields) <= width or not width or has_extra:
            problem = f"expected a word and {width or 'its'} numbers, found {len(fields)} fields."
            raise at_line(path, number, problem)
        word = " ".join(fields[:-width])
        if word in wanted and word not in vectors:
            vectors[word] = _numbers(path, number, fields[-width:])
        if len(vectors) == most:
            break
    if not vectors:
        raise InputError(f"{path} has a vector for none of the data's words.")
    return vectors


def _numbers(path: Path, line: int, fields: list[str]) -> NDArray[np.float32]:
    try:
        vector = np.array(fields, dtype=np.float32)
    except ValueError as error:
        raise at_line(path, line, f"expected a word, then numbers ({error}).") from error
    if not np.isfinite(vector).all():
        raise at_line(path, line, "this vector holds nan or inf.")
    return vector


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        yield from (pair for pair in enumerate(read_lines(path), 1) if pair[1].strip())
    except InputError as error:
        raise InputError(
            f"{error} For a model, name its folder. Binary word2vec files must be saved as text."
        ) from None
