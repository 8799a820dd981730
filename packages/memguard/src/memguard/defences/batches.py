"""A collated batch, seen as documents.

Shapes: B rows, T tokens. Every per-token tensor here lines up with `input_ids`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memguard._common.errors import InputError
from memguard.data.loaders import document_positions
from memguard.data.public import Public
from memguard.data.tokens import IGNORED_LABEL, Example, Ids, Source, runs


def count_targets(inputs: Mapping[str, Any]) -> Tensor:
    """What the model's own mean loss divides by."""
    return torch.count_nonzero(inputs["labels"][:, 1:] != IGNORED_LABEL)


class _Document(NamedTuple):
    row: int
    start: int
    ids: Ids


@dataclass(frozen=True, repr=False)
class Batch:
    ids: Tensor  # (B, T)
    depth: Tensor  # (B, T): a token's position in its document, or -1 for padding
    loss_mask: Tensor  # (B, T): never a document's first token

    @classmethod
    def of(cls, inputs: Mapping[str, Any]) -> "Batch":
        if not isinstance(inputs, Mapping) or "input_ids" not in inputs or "labels" not in inputs:
            raise InputError(
                "A defence needs input_ids and labels in every batch. Use a collator that makes "
                "them, such as DataCollatorForLanguageModeling(tokenizer, mlm=False)."
            )
        if "shift_labels" in inputs:
            raise InputError("The defences do not work with shift_labels. Give unshifted labels.")
        ids, positions = inputs["input_ids"], inputs.get("position_ids")
        if positions is not None and positions.ndim > 2:
            raise InputError(
                "These position_ids have several axes, as a vision-language model's do. The "
                "defences work only on text models."
            )
        depth = document_positions(ids, inputs.get("attention_mask"), positions)
        return cls(ids, depth, (inputs["labels"] != IGNORED_LABEL) & (depth > 0))

    @property
    def width(self) -> int:
        """Of a one-row batch, without its padding, which may have only its labels to show it."""
        is_padding = (self.depth[0] < 0) | ((self.ids[0] == self.ids[0, -1:]) & ~self.loss_mask[0])
        padding = int(is_padding.flip(0).cumprod(0).sum())
        return int((self.depth[0, : len(is_padding) - padding * (padding > 1)] >= 0).sum())

    def documents(self) -> list[_Document]:
        """Each up to its last supervised token, so that padding of any kind leaves it the same."""
        ids, depth, supervised = (t.cpu().numpy() for t in (self.ids, self.depth, self.loss_mask))
        found = []
        for row in range(len(ids)):
            for start, stop in runs(depth[row] > 0):
                if len(targets := np.flatnonzero(supervised[row, start:stop])):
                    tokens = ids[row, start - 1 : start + targets[-1] + 1].astype(np.int64)
                    found.append(_Document(row, start - 1, tokens))
        return found

    def public(self, public: Public) -> Tensor:
        """(B, T): the supervised tokens that are public."""
        if not public:
            return torch.zeros_like(self.loss_mask)
        mask = np.zeros(self.ids.shape, bool)
        for row, start, ids in self.documents():
            mask[row, start : start + len(ids)] = public.mask(bare_example(ids))
        return torch.from_numpy(mask).to(self.loss_mask.device) & self.loss_mask


def bare_example(ids: Ids) -> Example:
    return Example(Source(None, 0), ids, np.ones(len(ids), bool))


def special_ids(tokenizer: Any, config: Any) -> set[int]:
    special = set(getattr(tokenizer, "all_special_ids", ()))
    added = getattr(tokenizer, "added_tokens_decoder", {})
    special |= {token_id for token_id, token in added.items() if token.special}
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        value = getattr(config, name, None)
        special |= set(value) if isinstance(value, list) else {value}
    return special - {None}
