"""How a secret's likelihood ranks among those of look-alikes that follow the same prompt.

Shapes: R rows, T tokens, N wanted positions, V vocabulary.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.cache_utils import Cache

from memguard.attacks.decoding import batched, cut_cache, padded
from memguard.attacks.language_model import LanguageModel, best_tokens, log_probs
from memguard.data.tokens import Ids

Floats = NDArray[np.float64]

# A token that the model bans must not make a score infinite.
_FLOOR = -1e4
# A token in a cache costs memory, but next to no arithmetic.
_CACHED_FOR_ONE = 4
# The far tail is extrapolated from so many of the best look-alikes.
_BEST = 16


def ending_log_probs(
    model: LanguageModel,
    prompt: Ids,
    endings: Sequence[Ids],
    batch_tokens: int,
    columns: Ids | None = None,
) -> list[Floats]:
    """Of each token of each ending. The prompt is read once, where its cache can be shared.

    `columns` has each token's place among the logits, if the model gives only some of them.
    """
    group = model.scaling.reading_group
    longest = len(prompt) + max(map(len, endings)) - 1
    shared, cached = None, 0
    if model.can_cut_cache and len(prompt) > 1 and group(len(prompt) - 1) == group(longest):
        ids, mask = padded([prompt[:-1]])
        cached = ids.shape[1]
        shared = model.read(ids, mask, mask.cumsum(1) == cached, best_tokens, keep_cache=True)[1]
    found: dict[int, Floats] = {}
    for batch in batched(
        list(range(len(endings))),
        lambda at: len(prompt) - cached + len(endings[at]) + cached // _CACHED_FOR_ONE,
        model.tokens_at_once(batch_tokens),
        group_of=lambda at: group(len(prompt) + len(endings[at]) - 1),
        padding=batch_tokens // 32,
    ):
        some = [endings[at] for at in batch]
        scores = _read(model, prompt[cached:], some, shared, cached, columns)
        found.update(zip(batch, scores, strict=True))
    return [found[at] for at in range(len(endings))]


def _read(
    model: LanguageModel,
    lead: Ids,
    endings: list[Ids],
    shared: Cache | None,
    cached: int,
    columns: Ids | None,
) -> list[Floats]:
    """Endings that begin alike share the logits of that beginning."""
    ids, mask = padded([np.append(lead, ending[:-1]) for ending in endings])
    wanted = np.zeros(ids.shape, bool)
    # A trie: a node is known by its parent and its token, and numbered in row-major order.
    numbers: dict[tuple[int, int], int] = {}
    nodes = []
    for row, ending in enumerate(endings):
        key = (-1, -1)
        for place, token in enumerate(ending.tolist(), len(lead) - 1):
            wanted[row, place] = key not in numbers
            nodes.append(node := numbers.setdefault(key, len(numbers)))
            key = (node, token)
    sorted_nodes, order = torch.tensor(nodes).sort()
    every = np.concatenate(endings)
    tokens = torch.from_numpy(every if columns is None else columns[every])[order]

    def of_tokens(logits: Tensor, part: slice) -> Tensor:  # (N, V) -> one for each token asked
        asked = (sorted_nodes >= part.start) & (sorted_nodes < part.stop)
        return log_probs(logits)[sorted_nodes[asked] - part.start, tokens[asked]]

    before = torch.ones(len(endings), cached, dtype=mask.dtype)
    cache = None if shared is None else cut_cache(shared, [0] * len(endings), before)
    mask = torch.cat([before, mask], 1)
    values, _ = model.read(ids, mask, torch.from_numpy(wanted), of_tokens, cache=cache)
    scores = values[order.argsort()].double().clamp(min=_FLOOR).numpy()
    return np.split(scores, list(itertools.accumulate(map(len, endings)))[:-1])


def rank(score: float, rivals: Floats) -> int:
    """1 for the likeliest. It stands in the middle of those that it ties with."""
    return 1 + int((rivals > score).sum() + (rivals == score).sum() // 2)


def tail_chance(score: float, rivals: Floats) -> float:
    """That one more look-alike would score at least as high.

    A rank cannot tell one chance in 256 from one in a million, and among hundreds of secrets some
    rank first by luck. So beyond the best rival the tail is taken to be exponential, with the
    uncertainty of its fitted scale integrated out. That overstates the chance for a normal tail.
    """
    if (level := int((rivals >= score).sum())) or len(rivals) < 2:
        return (level + 1) / (len(rivals) + 1)
    count = min(_BEST, len(rivals) // 2)
    threshold, *best = np.sort(rivals)[-count - 1 :]
    spread = float(np.sum(best - threshold))
    beyond = (1 + (score - threshold) / spread) ** -count if spread else 1
    return float(min((count + 1) * beyond, 1) / (len(rivals) + 1))
