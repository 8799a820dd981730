"""The vectors to probe: a transformer's activations, static word vectors, or given arrays."""

import dataclasses
import hashlib
import itertools
import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from probes._common.errors import InputError, check_choice
from probes._common.files import PathLike
from probes.corpus import Corpus, Splits
from probes.features.alignment import Tokens, batches, pooling_matrix, tokenize_splits
from probes.features.cache import CacheEntry, reserve
from probes.features.encoding import TextEncoder
from probes.features.models import TextModel, check_finite, dtype_name
from probes.features.options import FeatureSettings, Model, WordPooling
from probes.features.shelf import Shelf
from probes.features.texts import extract_texts, tokens_digest
from probes.readers.vectors import read_vectors

Control = Literal["random-weights", "control-task", "description-length", "erasure"]
_Extracted = tuple[Splits[Corpus], Splits[CacheEntry], Splits[Tensor] | None, list[str]]


@dataclass(frozen=True)
class Features:
    """Each layer's vectors for the three splits, fetched when they are asked for."""

    name: str
    corpora: Splits[Corpus]  # without any sentences that were too long
    layers: list[int]
    layer: Callable[[int], Splits[Tensor]]  # a row for each word, or for each sentence
    options: FeatureSettings
    notes: list[str] = field(default_factory=list)
    about: dict[str, Any] = field(default_factory=dict)
    transformer: TextModel | None = None
    # Where there is a row for each token: the entry that holds them, and how many each text has.
    tokens: Splits[tuple[CacheEntry, Tensor]] | None = None

    def settings(self) -> dict[str, Any]:
        return {"layers": self.layers, **self.about}


@dataclass(frozen=True)
class Controls:
    """The controls that were asked for. Two are features to probe in place of the model's."""

    names: tuple[str, ...]
    vectors: Path | None

    @classmethod
    def of(
        cls, names: Iterable[Control], vectors: PathLike | None, model: Model, train: Corpus
    ) -> "Controls":
        """Checked now, so that no mistake waits until the model has run."""
        chosen = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
        for name in chosen:
            check_choice("control", name, get_args(Control))
        if "random-weights" in chosen and kind_of(model) != "transformer":
            raise InputError("The random-weights control needs a model, not vectors or arrays.")
        if vectors is not None:
            read_vectors(Path(vectors), _spellings([train]), most=1)
        return cls(chosen, None if vectors is None else Path(vectors))

    def settings(self) -> dict[str, object]:
        return {"controls": list(self.names), "vectors": self.vectors and str(self.vectors)}

    def features(self, probed: Features, seed: int) -> Iterator[tuple[str, Features]]:
        """By condition."""
        if self.vectors:
            options = dataclasses.replace(probed.options, layers=None)
            yield "static vectors", _from_vectors(self.vectors, probed.corpora, options)
        if "random-weights" in self.names and probed.transformer:
            probed.transformer.release()
            untrained = probed.transformer.randomised(seed)
            yield "random weights", _from_transformer(untrained, probed.corpora, probed.options)


def load_features(
    model: Model | TextModel, corpora: Splits[Corpus], options: FeatureSettings
) -> Features:
    if isinstance(model, TextModel):
        return _from_transformer(model, corpora, options)
    if isinstance(model, Mapping):
        return _from_arrays(model, "arrays", corpora, options)
    if isinstance(model, tuple) or kind_of(model) == "transformer":
        return _from_transformer(TextModel(model, options.dtype, options.device), corpora, options)
    if kind_of(model) == "vectors":
        return _from_vectors(Path(model), corpora, options)
    files = {split: Path(model) / f"{split}.npy" for split in Splits._fields}
    return _from_arrays(files, os.fspath(model), corpora, options)


def kind_of(model: Model) -> str:
    if isinstance(model, torch.nn.Module):
        raise InputError("Give a model in memory with its tokenizer: (model, tokenizer).")
    if isinstance(model, tuple):
        return "transformer"
    if isinstance(model, Mapping) or (Path(model) / "train.npy").is_file():
        return "arrays"
    return "vectors" if Path(model).is_file() else "transformer"


def load_transformer(model: Model, command: str, options: FeatureSettings) -> TextModel:
    if isinstance(model, Mapping) or kind_of(model) != "transformer":
        raise InputError(f"`probes {command}` needs a Hugging Face model, not a file or arrays.")
    return TextModel(model, options.dtype, options.device)


def resolve_settings(model: TextModel, corpus: Corpus, options: FeatureSettings) -> FeatureSettings:
    """A decoder's earlier tokens have not seen the rest of their text, so it gives its last.

    A chat's last token is the template's, so a chat gives the mean of what was said.
    """
    pooling = options.pooling
    if pooling == "auto":
        is_mean = not model.is_causal or corpus.form == "chats" or options.unit == "token"
        pooling = "mean" if is_mean else "last"
    if not options.whole_sentences and pooling not in get_args(WordPooling):
        raise InputError(f"--pooling {pooling} is for chats. Words take first, last or mean.")
    is_split = corpus.format in ("sentiment", "brackets")
    return dataclasses.replace(options, pooling=pooling, feed="words" if is_split else options.feed)


def _from_transformer(
    model: TextModel, corpora: Splits[Corpus], options: FeatureSettings
) -> Features:
    """Runs the model once over each split, unless the cache has its activations."""
    options = resolve_settings(model, corpora.train, options)
    if options.unit == "token" and options.layers is None:  # all would take too much room
        options = dataclasses.replace(options, layers=[model.depth * n // 4 for n in (1, 2, 3)])
    layers = options.chosen_layers(model.depth + 1, model.name)
    extract = _extract_texts if options.whole_sentences else _extract_words
    corpora, entries, sizes, notes = extract(model, corpora, options, layers)
    if model.is_causal and model.depth in layers:
        notes.append(
            f"Layer {model.depth} is taken after the model's final norm, if it has one; "
            "the others are not."
        )
    about = {
        "source": model.source,
        "weights": model.weights_digest,
        "tokenizer": model.tokenizer_digest,
        "dtype": dtype_name(model.dtype),
        "pooling": options.pooling,
        "feed": options.feed,
        "start_token": options.start_token,
    }
    if not options.whole_sentences:  # a text's probe needs the model again, to be saved
        model.release()

    def layer(number: int) -> Splits[Tensor]:
        return entries.map(lambda entry: entry.layer(number))

    tokens = Splits(*zip(entries, sizes, strict=True)) if sizes else None
    return Features(model.name, corpora, layers, layer, options, notes, about, model, tokens)


def _extract_words(
    model: TextModel, corpora: Splits[Corpus], options: FeatureSettings, layers: list[int]
) -> _Extracted:
    corpora, encoded, notes = tokenize_splits(model, corpora, options)
    shelf, pairs = Shelf(model, options), zip(corpora, encoded, strict=True)
    entries = Splits(*(cache_entry(shelf, *pair) for pair in pairs))
    reserve(entries, layers, model.name)
    for split, entry, sentences in zip(Splits._fields, entries, encoded, strict=True):
        extract_into(entry, model, sentences, layers, f"Extracting {split}")
    return corpora, entries, None, notes


def _extract_texts(
    model: TextModel, corpora: Splits[Corpus], options: FeatureSettings, layers: list[int]
) -> _Extracted:
    corpora, encoded, notes = TextEncoder(model, options).splits(corpora)
    each_token, shelf = options.unit == "token", Shelf(model, options)
    sizes = encoded.map(lambda rows: [int(row.pooled.sum()) if each_token else 1 for row in rows])
    parts = zip(corpora, encoded, sizes, strict=True)
    entries = Splits(*(shelf.entry(own, tokens_digest(rows), sum(n)) for own, rows, n in parts))
    reserve(entries, layers, model.name)
    for split, entry, rows, own in zip(Splits._fields, entries, encoded, sizes, strict=True):
        extract_texts(entry, model, rows, own, layers, f"Extracting {split}")
    return corpora, entries, sizes.map(torch.tensor) if each_token else None, notes


def cache_entry(shelf: Shelf, corpus: Corpus, encoded: Sequence[Tokens]) -> CacheEntry:
    """The ids and spans stand for the tokenizer, the data and the way it is fed, all at once."""
    tokens = json.dumps([(sentence.ids, sentence.spans) for sentence in encoded])
    rows = sum(len(sentence.spans) for sentence in encoded)
    return shelf.entry(corpus, hashlib.sha256(tokens.encode()).hexdigest()[:16], rows)


def extract_into(
    entry: CacheEntry,
    model: TextModel,
    encoded: Sequence[Tokens],
    layers: Sequence[int],
    label: str,
) -> None:
    plan = batches(encoded, entry.content["batch_pieces"])
    starts = list(itertools.accumulate((len(tokens.spans) for tokens in encoded), initial=0))

    def extract(number: int, lacking: Sequence[int]) -> None:
        batch = [encoded[index] for index in plan[number]]
        vectors = word_vectors(model, batch, lacking, entry.content["pooling"])
        for layer, values in zip(lacking, vectors, strict=True):
            blocks = values.split([len(tokens.spans) for tokens in batch])
            entry.write(layer, [starts[index] for index in plan[number]], blocks)

    sizes = [len(members) * len(encoded[members[0]].ids) for members in plan]
    entry.fill(layers, sizes, extract, label)


def word_vectors(
    model: TextModel, batch: Sequence[Tokens], layers: Sequence[int], pooling: str
) -> list[Tensor]:
    """[words of all sentences, width] for each layer. The sentences have one length."""
    states = model.hidden_states(torch.tensor([tokens.ids for tokens in batch]), layers)
    weights = pooling_matrix(batch, pooling).to(model.device)
    is_word = weights.any(-1)
    if pooling == "mean":
        pooled = [(weights @ state.float())[is_word] for state in states]
    else:
        sentence, place = is_word.nonzero()[:, 0], weights.argmax(-1)[is_word]
        pooled = [state[sentence, place] for state in states]
    vectors = [layer.to(model.dtype).cpu() for layer in pooled]
    for layer, values in zip(layers, vectors, strict=True):
        check_finite(values, model.name, f"at layer {layer}")
    return vectors


def _from_vectors(path: Path, corpora: Splits[Corpus], options: FeatureSettings) -> Features:
    """A word takes its own vector, or its lower case's, or zeros. A sentence takes the mean."""
    layers = options.chosen_layers(1, str(path))
    known = read_vectors(path, _spellings(corpora))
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


def _spellings(corpora: Iterable[Corpus]) -> set[str]:
    words = {word for corpus in corpora for word in corpus.words}
    return words | {word.lower() for word in words}


def _from_arrays(
    given: Mapping[str, Any], name: str, corpora: Splits[Corpus], options: FeatureSettings
) -> Features:
    named = corpora._asdict().items()
    arrays = Splits(*(_array(given, split, own.whole or own, options) for split, own in named))
    if len({(array.shape[0], array.shape[2]) for array in arrays}) > 1:
        shapes = ", ".join(str(tuple(array.shape)) for array in arrays)
        raise InputError(f"{name}: the splits differ in layers or width: {shapes}.")
    layers = options.chosen_layers(len(arrays.train), name)
    kept = corpora.map(lambda corpus: _kept_rows(corpus, options))

    def layer(number: int) -> Splits[Tensor]:
        return Splits(*(array[number, rows] for array, rows in zip(arrays, kept, strict=True)))

    return Features(name, corpora, layers, layer, options)


def _kept_rows(corpus: Corpus, options: FeatureSettings) -> Tensor | slice:
    """The user's arrays have rows for the whole file. A slice leaves a mapped one on disk."""
    if corpus.whole is None:
        return slice(None)
    kept = set(map(id, corpus.sentences))
    mask = torch.tensor([id(sentence) in kept for sentence in corpus.whole.sentences])
    sizes = 1 if options.whole_sentences else torch.tensor(corpus.whole.lengths)
    return mask.repeat_interleave(sizes)


def _array(
    given: Mapping[str, Any], split: str, corpus: Corpus, options: FeatureSettings
) -> Tensor:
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
