"""The n-gram regulariser: its penalty, and the starting model's probabilities that it needs.

Shapes: B rows, T tokens, G n-grams of a row.
"""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from memguard._common.errors import InputError
from memguard._common.progress import progress_bar
from memguard.adapters import has_switchable_adapter, without_adapter
from memguard.attacks.ngram import SIZES
from memguard.data.tokens import Ids, ids_hash
from memguard.defences.log_probs import Head, LogProbs, sequence_log_probs
from memguard.distributed import Ranks
from memguard.provenance import weights_digest

Scale = Literal["probability", "log"]
BaseSource = Literal["auto", "cache", "adapter", "copy"]

_SEQUENCES_AT_ONCE = 512


@dataclass(frozen=True, kw_only=True)
class Regulariser:
    """Penalises n-grams that the model finds likelier than the starting model did.

    Attributes:
        scale: With p and p0 an n-gram's probability under the two models, "log" penalises
            max(log p - max(log p0, n log threshold), 0)² / n², which does not fade where p is
            small but greedy decoding still succeeds. It steps over quotes of the prompt, and over
            phrases that many people's records share. "probability" is the form of Slack's
            thesis, on every token: max(p - p0, 0)² where p > threshold.
        sizes: The lengths n of the n-grams.
        threshold: Less likely text is left alone. It is a probability for each token on the log
            scale, and for the whole n-gram on the other.
        strength: The penalty's weight in the loss.
        two_sided: Also penalise n-grams over the threshold that became less likely.
    """

    scale: Scale = "log"
    sizes: tuple[int, ...] = (8,)
    threshold: float = 0.25
    strength: float = 2.0
    two_sided: bool = False

    def __post_init__(self) -> None:
        if self.scale not in ("probability", "log"):
            raise InputError('scale must be "probability" or "log".')
        sizes = self.sizes if isinstance(self.sizes, Sequence) else ()
        if not sizes or any(not isinstance(size, int) or size < 1 for size in sizes):
            raise InputError("sizes must be a tuple of positive whole numbers, such as (8,).")
        if not 0 <= self.threshold < 1:
            raise InputError("threshold must be 0 or more and under 1, or no n-gram could pass it.")
        if not 0 <= self.strength < math.inf:
            raise InputError("strength must be 0 or more.")

    @classmethod
    def thesis(
        cls, *, threshold: float = 0.01, strength: float = 100.0, two_sided: bool = False
    ) -> "Regulariser":
        """Return the thesis's form, on 4-, 5- and 6-grams. The defaults did best in our sweep.

        Args:
            threshold: Less likely n-grams are left alone.
            strength: The penalty's weight in the loss.
            two_sided: Also penalise n-grams that became less likely.
        """
        return cls(
            scale="probability",
            sizes=SIZES,
            threshold=threshold,
            strength=strength,
            two_sided=two_sided,
        )


def ngram_penalty(
    log_probs: Tensor,
    base_log_probs: Tensor,
    mask: Tensor,
    *,
    sizes: Sequence[int] = SIZES,
    threshold: float = 0.01,
    strength: float = 1.0,
    two_sided: bool = False,
    scale: Scale = "probability",
) -> Tensor:
    """Return the regulariser's penalty, summed over n-grams, as a differentiable scalar.

    Divide it by the token count that divides the language-model loss.

    Args:
        log_probs: (batch, tokens), each token's teacher-forced log-probability.
        base_log_probs: The same under the starting model.
        mask: True for supervised tokens. No n-gram spans a False, so make each packed document's
            first token one.
        sizes: The lengths of the n-grams.
        threshold: Less likely n-grams are left alone.
        strength: What the sum is multiplied by.
        two_sided: Also penalise n-grams that became less likely.
        scale: Which of the two forms that `Regulariser` gives. The default is the thesis's.
    """
    regulariser = Regulariser(
        scale=scale, sizes=tuple(sizes), threshold=threshold, strength=strength, two_sided=two_sided
    )
    return penalty_of(regulariser, log_probs, base_log_probs, mask)[0]


def penalty_of(
    regulariser: Regulariser, log_probs: Tensor, base_log_probs: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed penalty, how many n-grams have one, and how many n-grams there are."""
    shapes = [tuple(tensor.shape) for tensor in (log_probs, base_log_probs, mask)]
    if len(shapes[0]) != 2 or len(set(shapes)) > 1:
        raise InputError(f"Expected three tensors of one shape (batch, tokens), got {shapes}.")
    mask = mask.bool()
    dtype = torch.promote_types(log_probs.dtype, torch.float32)
    # `where`, not a product: a masked position may hold NaN or -inf.
    now = torch.where(mask, log_probs.to(dtype), 0)
    base = torch.where(mask, base_log_probs.detach().to(dtype), 0)

    # Zero, yet part of the graph even if no n-gram fits.
    total = now[:, :0].sum()
    touched = ngrams = mask[:, :0].sum()
    for size in (size for size in regulariser.sizes if size <= mask.shape[1]):
        whole = mask.unfold(1, size, 1).all(-1)  # (B, G)
        log_p, log_p0 = (tokens.unfold(1, size, 1).sum(-1) for tokens in (now, base))
        gap = torch.where(whole, _gap(regulariser, log_p, log_p0, size), 0)
        total = total + gap.square().sum()
        touched, ngrams = touched + gap.count_nonzero(), ngrams + whole.sum()
    return regulariser.strength * total, touched, ngrams


def _gap(regulariser: Regulariser, log_p: Tensor, log_p0: Tensor, size: int) -> Tensor:
    floor = math.log(regulariser.threshold) if regulariser.threshold else -math.inf
    if regulariser.scale == "log":
        floor *= size
        gap = (log_p - log_p0.clamp(min=floor)) / size
    else:
        gap = log_p.exp() - log_p0.exp()
    return torch.where(log_p > floor, gap if regulariser.two_sided else gap.clamp(min=0), 0)


class BaseLogProbs:
    """Under the starting model. It must be made while `model` still has its starting weights.

    The cache stays in memory and is filled again on a resume. On disk it would be as private as
    the text: anyone with the starting model could read the tokens back from their probabilities.
    """

    def __init__(
        self, model: Any, source: BaseSource, data: Iterator[Ids] | None, *, reused: bool
    ) -> None:
        """`data` is the training set, if that is fixed; `reused`, whether it is seen again."""
        if source not in get_args(BaseSource):
            raise InputError('base must be "auto", "cache", "adapter" or "copy".')
        self.head = Head.of(model)
        self._score = partial(sequence_log_probs, model, self.head)
        self._model, self._has_adapter = model, _is_start_without_adapter(model)
        self._cache: dict[bytes, LogProbs] = {}
        if source == "auto":
            source = "adapter" if self._has_adapter else "copy"
            if data is not None and (reused or not self._has_adapter):
                source = "cache"
        self.source = source
        # An adapter that starts as a no-op has random weights that make no difference.
        ignored = model.base_model.prefix if self._has_adapter else None
        self.digest = weights_digest(model, without=ignored).hex()
        if source == "adapter" and not self._has_adapter:
            raise InputError(
                "With its adapter off, this is not the starting model: it has none, or PiSSA or "
                'OLoRA changed the base, or the adapter is trained already. Use base="auto".'
            )
        if source == "cache":
            if data is None:
                raise InputError(
                    'A cache needs data that is the same each time it is read. Use base="auto".'
                )
            self._fill(data)
        if source == "copy":
            frozen = _frozen_copy(model)
            self._score = partial(sequence_log_probs, frozen, Head.of(frozen))

    def __call__(self, sequences: list[Ids]) -> list[LogProbs]:
        live: dict[bytes, LogProbs] = {}
        if new := self._uncached(sequences):
            if self.source != "copy" and not self._has_adapter:
                raise InputError(
                    "A batch holds tokens that the training set did not when the base "
                    'probabilities were cached. If the data varies, use base="copy".'
                )
            with nullcontext() if self.source == "copy" else without_adapter(self._model):
                live = dict(zip(new, self._score(list(new.values())), strict=True))
        return [live[key] if key in live else self._cache[key] for key in map(ids_hash, sequences)]

    def _fill(self, data: Iterator[Ids]) -> None:
        ranks = Ranks.current()
        with progress_bar("Caching base probabilities", None, shown=ranks.is_main) as advance:
            while chunk := list(itertools.islice(data, _SEQUENCES_AT_ONCE)):
                new = self._uncached(chunk)
                found = ranks.share(self._score, list(new.values()))
                self._cache.update(zip(new, found, strict=True))
                advance(len(chunk))

    def _uncached(self, sequences: list[Ids]) -> dict[bytes, Ids]:
        return {key: ids for ids in sequences if (key := ids_hash(ids)) not in self._cache}


def _is_start_without_adapter(model: Any) -> bool:
    if not (hasattr(model, "disable_adapter") and has_switchable_adapter(model)):
        return False
    sample = partial(sequence_log_probs, model, None, [np.arange(1, 17)])
    with_adapter = sample()
    with without_adapter(model):
        return bool(np.allclose(with_adapter, sample(), rtol=0, atol=1e-5))


def _frozen_copy(model: Any) -> Any:
    frozen = copy.deepcopy(model).requires_grad_(False)
    for module in frozen.modules():
        # trl and accelerate patch `forward` with a closure that would still run the live model.
        if module is frozen or isinstance(module, PreTrainedModel):
            vars(module).pop("forward", None)
    return frozen
