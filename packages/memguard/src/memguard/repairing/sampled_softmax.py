"""A model whose head gives logits for a few thousand tokens only.

In a small model the head costs several times what all of its layers do. The tokens that matter
keep their own logits, and a random sample stands for the rest (Jean et al. 2015). Its error is
the same for a secret and its look-alikes, and nothing is judged by it.

Shapes: B rows, T tokens, N wanted positions, D hidden width.
"""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache

from memguard.attacks.language_model import LanguageModel, Reduce
from memguard.attacks.ranks import Floats, ending_log_probs
from memguard.data.tokens import Ids

BATCH_TOKENS = 4096
_SAMPLED = 1024


class Columns:
    """Which tokens have a logit: the `needed` ones, and then the sample."""

    def __init__(self, needed: Ids, vocabulary: int, seed: int) -> None:
        needed = np.unique(needed)
        rest = np.setdiff1d(np.arange(vocabulary), needed)
        sample = np.random.default_rng(seed).permutation(rest)[:_SAMPLED]
        self.tokens = np.append(needed, sample)
        self.of_token = np.zeros(vocabulary, np.int64)
        self.of_token[self.tokens] = np.arange(len(self.tokens))
        self.log_weights = torch.zeros(len(self.tokens))
        self.log_weights[len(needed) :] = math.log(max(len(rest) / _SAMPLED, 1))


class SampledModel(LanguageModel):
    """`hidden` (N, D) is what the head was given in the latest `read`."""

    def __init__(self, model: Any, columns: Columns) -> None:
        with torch.no_grad():
            super().__init__(model)
        self.columns, self.hidden = columns, torch.empty(0)
        # Fine-tuning often adds tokens, such as chat marks. The base reads them as its last.
        self._tokens = torch.from_numpy(columns.tokens.clip(max=self.vocabulary - 1))
        # Any other head makes all of its logits, and the columns are taken from those.
        self._is_plain = type(self._head) is nn.Linear and "forward" not in vars(self._head)
        self._is_plain &= self._transform is not None
        if self._is_plain:
            self._positions_at_once = BATCH_TOKENS

    def scores(self, prompt: Ids, endings: list[Ids]) -> list[Floats]:
        with torch.no_grad():
            return ending_log_probs(self, prompt, endings, BATCH_TOKENS, self.columns.of_token)

    def read(
        self,
        ids: Tensor,
        mask: Tensor,
        wanted: Tensor,
        reduce: Reduce,
        *,
        cache: Cache | None = None,
        keep_cache: bool = False,
    ) -> tuple[Tensor, Cache | None]:
        def weighted(logits: Tensor, part: slice) -> Tensor:
            logits = logits if self._is_plain else logits[:, self._tokens.to(logits.device)]
            return reduce(logits.float() + self.columns.log_weights.to(logits.device), part)

        def keep(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self.hidden = inputs[0].detach()[wanted.to(inputs[0].device)].float()

        head = self._head
        with head.register_forward_pre_hook(keep), ExitStack() as stack:
            if self._is_plain:
                rows = self._tokens.to(head.weight.device)
                weight, bias = head.weight[rows], None if head.bias is None else head.bias[rows]
                head.forward = lambda hidden: F.linear(hidden, weight, bias)
                stack.callback(delattr, head, "forward")
            ids = ids.clamp(max=self.vocabulary - 1)
            return super().read(ids, mask, wanted, weighted, cache=cache, keep_cache=keep_cache)
