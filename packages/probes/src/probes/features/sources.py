"""Where vectors come from: a transformer, a file of word vectors, or the user's arrays."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probes._common.errors import InputError
from probes._common.files import PathLike
from probes.corpus import Corpus, Splits
from probes.features import cache, extraction, pieces
from probes.features.loading import dtype_name
from probes.features.network import Network
from probes.features.options import Extraction, Model
from probes.readers.vectors import read_vectors

_NORMED_LAST = "Layer {} is taken after the model's final norm, if it has one; the others are not."


@dataclass(frozen=True)
class Features:
    name: str
    corpora: Splits[Corpus]  # without any sentences that were too long
    layers: list[int]
    layer: Callable[[int], Splits[Tensor]]  # a row for each word, or for each sentence
    options: Extraction
    notes: list[str] = field(default_factory=list)
    about: dict[str, Any] = field(default_factory=dict)
    network: Network | None = None

    def settings(self) -> dict[str, Any]:
        return {"layers": self.layers, **self.about}


def kind_of(model: Model) -> str:
    if isinstance(model, tuple):
        return "network"
    if isinstance(model, Mapping) or (Path(model) / "train.npy").is_file():
        return "arrays"
    return "vectors" if Path(model).is_file() else "network"


def require_network(model: Model, command: str) -> PathLike | tuple[Any, Any]:
    if isinstance(model, Mapping) or kind_of(model) != "network":
        raise InputError(f"`probes {command}` needs a Hugging Face model, not a file or arrays.")
    return model


def load_features(model: Model, corpora: Splits[Corpus], options: Extraction) -> Features:
    if isinstance(model, Mapping):
        return _from_arrays(model, "arrays", corpora, options)
    if isinstance(model, tuple) or kind_of(model) == "network":
        return from_network(Network(model, options.dtype, options.device), corpora, options)
    if kind_of(model) == "vectors":
        return from_vectors(Path(model), corpora, options)
    files = {split: Path(model) / f"{split}.npy" for split in Splits._fields}
    return _from_arrays(files, os.fspath(model), corpora, options)


def settled(network: Network, corpus: Corpus, options: Extraction) -> Extraction:
    """A decoder's earlier pieces have not seen the rest of their word, so it gives its last."""
    pooling = options.pooling
    if pooling == "auto":
        pooling = "last" if network.is_causal else "mean"
    is_split = corpus.format in ("sentiment", "brackets")
    return dataclasses.replace(options, pooling=pooling, feed="words" if is_split else options.feed)


def from_network(network: Network, corpora: Splits[Corpus], options: Extraction) -> Features:
    options = settled(network, corpora.train, options)
    layers = options.chosen_layers(network.depth + 1, network.name)
    corpora, encoded, notes = pieces.admit_splits(network, corpora, options)
    entries = Splits(
        *(
            extraction.entry_for(network, *pair, options)
            for pair in zip(corpora, encoded, strict=True)
        )
    )
    cache.reserve(entries, layers, network.name)
    for split, entry, sentences in zip(Splits._fields, entries, encoded, strict=True):
        extraction.fill(entry, network, sentences, layers, f"Extracting {split}")
    if network.is_causal and network.depth in layers:
        notes.append(_NORMED_LAST.format(network.depth))
    about = {
        "source": network.source,
        "weights": network.weights_digest(),
        "tokenizer": network.tokenizer_digest,
        "dtype": dtype_name(network.dtype),
        "pooling": options.pooling,
        "feed": options.feed,
        "start_token": options.start_token,
    }
    network.release()

    def layer(number: int) -> Splits[Tensor]:
        return entries.map(lambda entry: entry.layer(number))

    return Features(network.name, corpora, layers, layer, options, notes, about, network)


def check_vectors(path: Path, corpus: Corpus) -> None:
    """Read as far as the first word that the corpus has."""
    read_vectors(path, {form for word in corpus.words for form in (word, word.lower())}, most=1)


def from_vectors(path: Path, corpora: Splits[Corpus], options: Extraction) -> Features:
    """A word takes its own vector, or its lower case's, or zeros. A sentence takes the mean."""
    layers = options.chosen_layers(1, str(path))
    words = {word for corpus in corpora for word in corpus.words}
    known = read_vectors(path, words | {word.lower() for word in words})
    index = {word: row for row, word in enumerate(known, 1)}
    table = torch.nn.functional.pad(torch.from_numpy(np.stack(list(known.values()))), (0, 0, 1, 0))
    rows = corpora.map(lambda c: [index.get(w) or index.get(w.lower(), 0) for w in c.words])
    vectors = []
    for corpus, own in zip(corpora, rows, strict=True):
        sizes = torch.tensor(corpus.lengths if options.whole_sentences else [1] * len(own))
        offsets = sizes.cumsum(0) - sizes
        vectors.append(torch.nn.functional.embedding_bag(torch.tensor(own), table, offsets))
    lacking = f"{rows.test.count(0):,} of {len(rows.test):,}"
    note = f"{path.name} lacks {lacking} test words, which get zeros."
    return Features(str(path), corpora, layers, lambda _: Splits(*vectors), options, [note])


def _from_arrays(
    given: Mapping[str, Any], name: str, corpora: Splits[Corpus], options: Extraction
) -> Features:
    arrays = Splits(
        *(
            _array(given, split, c.whole or c, options)
            for split, c in zip(Splits._fields, corpora, strict=True)
        )
    )
    if len({(array.shape[0], array.shape[2]) for array in arrays}) > 1:
        shapes = ", ".join(str(tuple(array.shape)) for array in arrays)
        raise InputError(f"{name}: the splits differ in layers or width: {shapes}.")
    layers = options.chosen_layers(len(arrays.train), name)
    kept = corpora.map(lambda corpus: _kept_rows(corpus, options))

    def layer(number: int) -> Splits[Tensor]:
        return Splits(*(array[number, rows] for array, rows in zip(arrays, kept, strict=True)))

    return Features(name, corpora, layers, layer, options)


def _kept_rows(corpus: Corpus, options: Extraction) -> Tensor | slice:
    """The user's arrays have rows for the whole file. A slice leaves a mapped one on disk."""
    if corpus.whole is None:
        return slice(None)
    kept = set(map(id, corpus.sentences))
    mask = torch.tensor([id(sentence) in kept for sentence in corpus.whole.sentences])
    sizes = 1 if options.whole_sentences else torch.tensor(corpus.whole.lengths)
    return mask.repeat_interleave(sizes)


def _array(given: Mapping[str, Any], split: str, corpus: Corpus, options: Extraction) -> Tensor:
    if split not in given:
        raise InputError(f"The arrays have no {split!r}. Give train, dev and test.")
    value = given[split]
    name = value if isinstance(value, Path) else f"The {split} array"
    try:
        with warnings.catch_warnings(action="ignore"):  # that it is read-only: nothing writes
            loaded = np.load(value, mmap_mode="r") if isinstance(value, Path) else value
            array = torch.as_tensor(loaded).detach().cpu()
    except (OSError, ValueError, TypeError, EOFError, RuntimeError) as error:
        raise InputError(f"{name}: cannot read it as an array of numbers ({error}).") from error
    unit = "sentences" if options.whole_sentences else "words"
    rows = len(corpus.sentences) if options.whole_sentences else sum(corpus.lengths)
    if array.ndim not in (2, 3) or array.shape[-2] != rows or not array.numel():
        raise InputError(
            f"{name} has shape {tuple(array.shape)}, and {corpus.path} has {rows:,} {unit}. "
            f"Expected (layers, {rows}, width) or ({rows}, width). Is it from other data?"
        )
    array = array if array.ndim == 3 else array[None]
    if not all(block.isfinite().all() for layer in array for block in layer.split(8192)):
        raise InputError(f"{name} holds nan or inf.")
    return array
