"""The documents in a torch DataLoader and its batches, read without disturbing the run.

Shapes: B rows, T tokens.
"""

import copy
import functools
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from memguard._common.errors import InputError, note
from memguard.data.layouts import TOKEN_FIELDS

_STREAM_ROWS = 20_000
_MODEL_INPUTS = ("input_ids", "labels", "attention_mask", "position_ids", "shift_labels")
# The set-up reads a stream's beginning several times.
_note_once = functools.cache(note)


class CollatedRows:
    """A data loader's rows as the model gets them, in the order of its data set."""

    def __init__(self, loaders: list[Any]) -> None:
        if not all(hasattr(loader, "collate_fn") for loader in loaders):
            raise InputError("Expected a torch DataLoader, with its data set and collator.")
        self._loaders = loaders

    @property
    def is_whole(self) -> bool:
        """False for a stream, of which only the beginning is read."""
        return not any(isinstance(loader.dataset, IterableDataset) for loader in self._loaders)

    def uncollated(self) -> Iterator[Any]:
        return (row for loader in self._loaders for row in _rows(loader.dataset))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for loader in self._loaders:
            for row in _rows(loader.dataset):
                batch = loader.collate_fn([row])
                if not isinstance(batch, Mapping) or "input_ids" not in batch:
                    raise InputError(
                        "The batches have no input_ids. Use a collator that gives them by name, "
                        "or, to monitor only, MemGuardCallback(records=...)."
                    )
                row = {name: batch[name] for name in _MODEL_INPUTS if name in batch}
                if isinstance(mask := row.get("attention_mask"), torch.Tensor):
                    row["attention_mask"] = _not_padding(mask)
                yield row


class TextRows:
    """A trainer's rows without their token ids. A stream is left alone: reading could use it up."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows = self._dataset
        is_stream = isinstance(rows, IterableDataset) or not hasattr(rows, "__len__")
        for at in range(0 if is_stream else len(rows)):
            if isinstance(row := rows[at], Mapping):
                yield {name: value for name, value in row.items() if name not in TOKEN_FIELDS}


def _rows(dataset: Any) -> Iterator[Any]:
    if hasattr(dataset, "process_index"):  # accelerate's wrapper, which yields one rank's share
        dataset = dataset.dataset
    if not isinstance(dataset, IterableDataset):
        return (dataset[index] for index in range(len(dataset)))
    try:
        # Reading the stream itself could use it up, or move it on.
        return _beginning(copy.deepcopy(dataset))
    except TypeError:
        raise InputError(
            "The data is a stream that cannot be read twice. Make its generator inside __iter__, "
            "or, to monitor only, pass a sample: MemGuardCallback(records=...)."
        ) from None


def _beginning(stream: Iterable[Any]) -> Iterator[Any]:
    for count, row in enumerate(stream):
        if count == _STREAM_ROWS:
            _note_once(f"memguard: Only the stream's first {count:,} rows are surveyed or watched.")
            return
        yield row


@contextmanager
def isolated_rng(seed: int) -> Iterator[None]:
    """Transforms and collators may draw numbers, which training must not miss."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            random.seed(seed % 2**32)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def document_positions(
    ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None
) -> Tensor:
    """(B, T): how many tokens of its own document come before each; -1 for padding."""
    present = torch.ones_like(ids, dtype=torch.bool)
    if attention_mask is not None:
        present = _not_padding(attention_mask)
        if present.shape != ids.shape:
            raise InputError(
                "attention_mask must be (batch, tokens) or (batch, 1, tokens, tokens)."
            )
    opens = torch.ones_like(present)
    opens[:, 1:] = ~present[:, :-1]
    if position_ids is not None:
        opens[:, 1:] |= position_ids.diff() <= 0
    index = torch.arange(ids.shape[1], device=ids.device)
    return torch.where(present, index - (index * opens).cummax(1).values, -1)


def _not_padding(attention_mask: Tensor) -> Tensor:
    """(B, T), also from the (B, 1, T, T) mask of packed rows, in which a token sees itself."""
    if attention_mask.ndim != 4:
        return attention_mask != 0
    own = attention_mask[:, 0].diagonal(dim1=1, dim2=2)
    return own == 0 if own.is_floating_point() else own != 0
