"""Goldfish loss (Hans et al., 2024): every copy of a passage drops the same targets."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from memguard._common.errors import InputError
from memguard.data.loaders import document_positions

# Products stay under 2**63, so the hash is the same on every device.
_PRIME = 2**31 - 1
_BASE = 1_103_515_245


@dataclass(frozen=True, kw_only=True)
class Goldfish:
    """Goldfish loss: leave some tokens out of the loss, the same ones in every copy of a passage.

    Attributes:
        k: One target in this many is dropped.
        context: A hash of this many ids before a target decides whether it is.
    """

    k: int = 4
    context: int = 13

    def __post_init__(self) -> None:
        if self.k < 2 or self.context < 1:
            raise InputError("Goldfish needs k of 2 or more, and a context of 1 or more.")


def goldfish_mask(
    input_ids: Tensor,
    *,
    k: int = 4,
    context: int = 13,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    special_ids: Collection[int] = (),
) -> Tensor:
    """Return (batch, tokens): True for targets that stay in the loss. Set other labels to -100.

    Args:
        input_ids: (batch, tokens).
        k: One target in this many is dropped.
        context: How many ids before a target are hashed. A document's first so many always stay.
        attention_mask: Needed for left padding.
        position_ids: Needed for packed rows, to tell where each document starts.
        special_ids: Tokens that always stay.
    """
    Goldfish(k=k, context=context)
    if input_ids.ndim != 2:
        raise InputError(f"Expected input_ids of shape (batch, tokens), got {input_ids.shape}.")
    ids = input_ids.long()
    hashes = torch.zeros_like(ids)
    for back in range(context, 0, -1):
        hashes = (hashes * _BASE + ids.roll(back, 1) + 1) % _PRIME
    for _ in range(2):  # or windows that differ only in their last id would hash side by side
        hashes = (hashes ^ (hashes >> 15)) * _BASE % _PRIME

    special = torch.isin(ids, torch.tensor(list(special_ids), dtype=ids.dtype, device=ids.device))
    has_context = document_positions(ids, attention_mask, position_ids) >= context
    return ~(has_context & (hashes < _PRIME // k) & ~special)
