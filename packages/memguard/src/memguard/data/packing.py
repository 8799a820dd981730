"""Where the documents lie in a batch of padded or packed rows.

Shapes: B rows, T tokens.
"""

import torch
from torch import Tensor

from memguard._common.errors import InputError


def not_padding(attention_mask: Tensor) -> Tensor:
    """(B, T), also from the (B, 1, T, T) mask of packed rows, in which a token sees itself."""
    if attention_mask.ndim != 4:
        return attention_mask != 0
    own = attention_mask[:, 0].diagonal(dim1=1, dim2=2)
    return own == 0 if own.is_floating_point() else own != 0


def depths(ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
    """(B, T): how many tokens of its own document come before each; -1 for padding."""
    present = torch.ones_like(ids, dtype=torch.bool)
    if attention_mask is not None:
        present = not_padding(attention_mask)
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
