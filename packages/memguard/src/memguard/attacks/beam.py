"""Whether beam search finds a target.

Shapes: J searches, W beams of each (one at first), T tokens.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from memguard.attacks.decoding import batched, cut_cache, padded
from memguard.attacks.language_model import LanguageModel, best_tokens, log_probs
from memguard.data.tokens import Ids

# So few prompts of one record are read faster in a batch with those of others.
_FEW = 4


@dataclass(eq=False, repr=False)
class Search:
    prompt: Ids
    target: Ids
    # Equal for searches whose prompts are all beginnings of the longest.
    origin: Hashable = field(default_factory=object)
    found: bool = False


def run_searches(
    model: LanguageModel, searches: list[Search], *, width: int, batch_tokens: int
) -> None:
    """A target is found if it is among the beams at its last token. No token ends a beam."""

    def run(some: list[Search], shared: Cache | None) -> None:
        for group in batched(
            some,
            lambda search: width * (len(search.prompt) + len(search.target)),
            batch_tokens,
            group_of=lambda one: model.scaling.decoding_group(len(one.prompt), len(one.target)),
        ):
            _search(model, group, min(width, model.vocabulary), shared)

    # Under LongRoPE a prompt before the switch is not read as the beginning of one after it.
    families: defaultdict[Hashable, list[Search]] = defaultdict(list)
    for search in searches:
        can_share = model.can_cut_cache and len(search.prompt) > 1
        side = model.scaling.reading_group(len(search.prompt))
        families[(search.origin, side) if can_share else search].append(search)
    run([search for some in families.values() if len(some) <= _FEW for search in some], None)
    for some in (some for some in families.values() if len(some) > _FEW):
        ids, mask = padded([max((search.prompt for search in some), key=len)])
        last = mask.cumsum(1) == ids.shape[1]
        run(some, model.read(ids, mask, last, best_tokens, keep_cache=True)[1])


def _search(model: LanguageModel, searches: list[Search], width: int, shared: Cache | None) -> None:
    """`shared` is the cache of one prompt that begins with all of theirs."""

    def best_next(logits: Tensor, _: slice) -> Tensor:
        return torch.stack([part.cpu().double() for part in log_probs(logits).topk(width)], -1)

    ids, mask = padded([search.prompt for search in searches], left=True)
    scores = torch.zeros(len(searches), 1, dtype=torch.float64)  # (J, W)
    on_target = torch.ones(len(searches), 1, dtype=torch.bool)  # (J, W)
    cache = None if shared is None else cut_cache(shared, [0] * len(searches), mask[:, :-1])
    step = 0
    while True:
        best, cache = model.step(ids, mask, cache, best_next)
        gains, choices = best.reshape(*scores.shape, width, 2).unbind(-1)
        first_rows = torch.arange(len(searches))[:, None] * scores.shape[1]
        scores, picks = (scores[:, :, None] + gains).flatten(1).topk(width)
        parents, tokens = picks // width, choices.flatten(1).gather(1, picks).long()
        expected = torch.tensor([search.target[step] for search in searches])
        on_target = on_target.gather(1, parents) & (tokens == expected[:, None])
        step += 1

        # Once a target has left the beams it cannot come back.
        going = []
        for index, search in enumerate(searches):
            if on_target[index].any():
                search.found = step == len(search.target)
                going += [] if search.found else [index]
        if not going:
            return
        rows = (first_rows + parents)[going].flatten()
        searches = [searches[index] for index in going]
        scores, on_target, latest = scores[going], on_target[going], tokens[going].reshape(-1, 1)
        ids = torch.cat([ids[rows], latest], 1)
        mask = torch.cat([mask[rows], torch.ones_like(latest)], 1)
        if cache is not None:
            cache.reorder_cache(torch.LongTensor(rows))
