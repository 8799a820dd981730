"""The n-gram regulariser.

Shapes: B rows, T tokens, G n-grams of a row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from memguard._common.errors import InputError
from memguard.attacks.ngram import SIZES

Scale = Literal["probability", "log"]


class Penalty(NamedTuple):
    total: Tensor
    touched: Tensor
    ngrams: Tensor


@dataclass(frozen=True, kw_only=True)
class Regulariser:
    """Penalises n-grams that the model finds likelier than the starting model did.

    With p and p0 an n-gram's probability under the two, the `scale` chooses the term:

    - "log": max(log p - max(log p0, n log threshold), 0)² / n². The threshold is a probability
      a token, and the push does not fade where p is small but greedy decoding still succeeds.
    - "probability": max(p - p0, 0)² where p > threshold, as in Slack's thesis. See `thesis`.

    `two_sided` also penalises n-grams over the threshold that became less likely.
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
        """The thesis's penalty. It gives no threshold or strength: these did best in our sweep."""
        return cls(
            scale="probability",
            sizes=SIZES,
            threshold=threshold,
            strength=strength,
            two_sided=two_sided,
        )


def penalty_of(
    regulariser: Regulariser, log_probs: Tensor, base_log_probs: Tensor, mask: Tensor
) -> Penalty:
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
        gap = _gap(
            regulariser, now.unfold(1, size, 1).sum(-1), base.unfold(1, size, 1).sum(-1), size
        )
        gap = torch.where(whole, gap, 0)
        total = total + gap.square().sum()
        touched, ngrams = touched + gap.count_nonzero(), ngrams + whole.sum()
    return Penalty(regulariser.strength * total, touched, ngrams)


def _gap(regulariser: Regulariser, log_p: Tensor, log_p0: Tensor, size: int) -> Tensor:
    floor = math.log(regulariser.threshold) if regulariser.threshold else -math.inf
    if regulariser.scale == "log":
        floor *= size
        gap = (log_p - log_p0.clamp(min=floor)) / size
    else:
        gap = log_p.exp() - log_p0.exp()
    return torch.where(log_p > floor, gap if regulariser.two_sided else gap.clamp(min=0), 0)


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
    """strength · Σ 1[p > threshold] · max(p - p0, 0)² over n-grams, as a differentiable scalar.

    Divide it by the token count that divides the language-model loss. `Regulariser` describes
    `two_sided` and the other `scale`.

    Args:
        log_probs: (batch, tokens), each token's teacher-forced log-probability.
        base_log_probs: The same under the starting model.
        mask: True for supervised tokens. No n-gram spans a False, so make each packed document's
            first token one.
    """
    regulariser = Regulariser(
        scale=scale, sizes=tuple(sizes), threshold=threshold, strength=strength, two_sided=two_sided
    )
    return penalty_of(regulariser, log_probs, base_log_probs, mask).total
