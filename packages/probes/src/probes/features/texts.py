"""The activations of whole texts and chats, with no more of the model run than they need."""

import copy
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from probes.features.cache import CacheEntry
from probes.features.encoding import Encoded
from probes.features.layers import backbone, learns_a_prompt
from probes.features.models import TextModel, check_finite
from probes.features.shelf import batch_tokens

_LEAST_SHARED = 8  # tokens that repay a pass of their own
_MOST_PADDING = 0.1  # of a row


@dataclass(frozen=True)
class Batch:
    members: list[int]  # the rows' numbers
    states: list[Tensor]  # [rows, tokens, width] for each layer. The last tokens may be missing
    pooled: Tensor  # [rows, tokens]

    def vectors(self, layer: int, *, each_token: bool) -> list[Tensor]:
        """For each row: its pooled tokens [tokens, width], or their mean [1, width]."""
        state = self.states[layer]
        if each_token:
            return list(state[self.pooled].split(self.pooled.sum(1).tolist()))
        total = state.where(self.pooled[..., None], 0).sum(1, dtype=torch.float32)
        return list((total / self.pooled.sum(1, keepdim=True)).split(1))


class TextReader:
    """Runs a model over rows, in batches of like length.

    In a decoder no token depends on a later one. So rows are padded on the right, the opening that
    all share (a system prompt) is run once, and nothing is run past the last pooled token. A model
    in memory gets whole rows with no padding, since its hooks may count on their positions.
    """

    def __init__(self, model: TextModel, rows: Sequence[Encoded]) -> None:
        self._model, self._rows = model, rows
        # LongRoPE turns every token by how long the whole row is.
        rope = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
        self._may_cut = model.is_causal and model.given is None and "longrope" not in rope
        self._lengths = [
            int(row.pooled.nonzero()[0][-1]) + 1 if self._may_cut else len(row.ids) for row in rows
        ]
        self.plan = list(self._batches())
        self._openings: dict[tuple[int, ...], tuple[Any, list[Tensor]] | None] = {}

    @property
    def sizes(self) -> list[int]:
        return [len(members) * self._lengths[members[0]] for members in self.plan]

    def read(self, members: list[int], layers: Sequence[int]) -> Batch:
        def padded(field: str) -> Tensor:
            rows = (getattr(self._rows[n], field)[: self._lengths[n]] for n in members)
            return pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)

        model, ids = self._model, padded("ids").long()
        inputs: dict[str, Any] = {}
        if any(seconds := [self._rows[n].second for n in members]):
            starts = torch.tensor([[second or ids.shape[1]] for second in seconds])
            inputs["token_type_ids"] = (torch.arange(ids.shape[1]) >= starts).long()
        if opening := self._opening(tuple(layers)):
            cache = copy.deepcopy(opening[0])
            cache.batch_repeat_interleave(len(members))
            rest = model.hidden_states(ids[:, self._shared :], layers, cache)
            pairs = zip(opening[1], rest, strict=True)
            states = [torch.cat([first.expand(len(ids), -1, -1), own], 1) for first, own in pairs]
        else:
            states = model.hidden_states(ids, layers, **inputs)
        return Batch(members, states, padded("pooled").to(model.device))

    def _batches(self) -> Iterator[list[int]]:
        budget, slack = batch_tokens(self._model.device), _MOST_PADDING * self._may_cut
        members: list[int] = []
        for row in sorted(range(len(self._rows)), key=lambda row: -self._lengths[row]):
            longest = self._lengths[members[0] if members else row]
            is_full = (len(members) + 1) * longest > budget
            if members and (is_full or self._lengths[row] < (1 - slack) * longest):
                yield members
                members = []
            members.append(row)
        yield members

    @cached_property
    def _shared(self) -> int:
        """How many tokens every row opens with. Each keeps one at least."""
        first, count = self._rows[0].ids, min(self._lengths) - 1
        for row in self._rows:
            count = int(np.append(row.ids[:count] != first[:count], True).argmax())
        return count

    def _opening(self, layers: tuple[int, ...]) -> tuple[Any, list[Tensor]] | None:
        """The keys, values and states of the shared tokens, if the model can go on from those."""
        model = self._model
        if not self._may_cut or len(self._rows) < 2 or self._shared < _LEAST_SHARED:
            return None
        if layers not in self._openings:
            self._openings[layers] = None
            if (cache := _plain_cache(model)) is not None:
                ids = torch.from_numpy(self._rows[0].ids[None, : self._shared]).long()
                states = model.hidden_states(ids, layers, cache)
                if cache.get_seq_length() == self._shared:
                    self._openings[layers] = cache, states
        return self._openings[layers]


def _plain_cache(model: TextModel) -> Any | None:
    """None if the model keeps more than keys and values, or counts positions in its own way."""
    is_odd = learns_a_prompt(model.module) or getattr(backbone(model.module), "_is_stateful", False)
    if is_odd or not model.cache_argument or "position_ids" not in model.arguments:
        return None
    cache = DynamicCache(config=model.config)
    kinds = set(map(type, cache.layers))
    return cache if kinds <= {DynamicLayer, DynamicSlidingWindowLayer} else None


def tokens_digest(rows: Sequence[Encoded]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(f"{len(row.ids)} {row.second} ".encode())
        digest.update(row.ids.tobytes() + row.pooled.tobytes())
    return digest.hexdigest()[:16]


def extract_texts(
    entry: CacheEntry,
    model: TextModel,
    rows: Sequence[Encoded],
    sizes: Sequence[int],
    layers: Sequence[int],
    label: str,
) -> None:
    """`sizes` gives each row's vectors: one for each pooled token, or one for their mean."""
    reader, starts = TextReader(model, rows), list(itertools.accumulate(sizes, initial=0))

    def extract(number: int, lacking: Sequence[int]) -> None:
        batch = reader.read(reader.plan[number], lacking)
        own = [sizes[row] for row in batch.members]
        for place, layer in enumerate(lacking):
            vectors = batch.vectors(place, each_token=max(own) > 1)
            values = torch.cat(vectors).to(model.dtype).cpu()
            check_finite(values, model.name, f"at layer {layer}")
            entry.write(layer, [starts[row] for row in batch.members], values.split(own))

    entry.fill(layers, reader.sizes, extract, label)
