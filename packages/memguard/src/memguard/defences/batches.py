"""A collated batch, seen as documents.

Shapes: B rows, T tokens. Every per-token tensor here lines up with `input_ids`.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memguard._common.errors import InputError
from memguard.data.loaders import depths
from memguard.data.public import Public
from memguard.data.tokens import IGNORED_LABEL, Example, Ids, Source, runs


def count_targets(inputs: Mapping[str, Any]) -> Tensor:
    """What the model's own mean loss divides by."""
    return torch.count_nonzero(inputs["labels"][:, 1:] != IGNORED_LABEL)


class Document(NamedTuple):
    row: int
    start: int
    ids: Ids

    def example(self) -> Example:
        return Example(Source(None, self.row), self.ids, np.ones(len(self.ids), bool))

    def key(self) -> bytes:
        """Unkeyed: it must never leave memory."""
        return hashlib.blake2b(self.ids.tobytes(), digest_size=16).digest()


@dataclass(frozen=True, repr=False)
class Batch:
    ids: Tensor  # (B, T)
    depth: Tensor  # (B, T)
    supervised: Tensor  # (B, T): never a document's first token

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
        depth = depths(ids, inputs.get("attention_mask"), positions)
        return cls(ids, depth, (inputs["labels"] != IGNORED_LABEL) & (depth > 0))

    def public(self, public: Public) -> Tensor:
        """(B, T): the supervised tokens that are public."""
        if not public:
            return torch.zeros_like(self.supervised)
        mask = np.zeros(self.ids.shape, bool)
        for document in self.documents():
            place = slice(document.start, document.start + len(document.ids))
            mask[document.row, place] = public.mask(document.example())
        return torch.from_numpy(mask).to(self.supervised.device) & self.supervised

    def documents(self) -> list[Document]:
        """Each up to its last supervised token, so that padding of any kind leaves it the same."""
        ids, depth, supervised = (t.cpu().numpy() for t in (self.ids, self.depth, self.supervised))
        found = []
        for row in range(len(ids)):
            for start, stop in runs(depth[row] > 0):
                if len(targets := np.flatnonzero(supervised[row, start:stop])):
                    tokens = ids[row, start - 1 : start + targets[-1] + 1].astype(np.int64)
                    found.append(Document(row, start - 1, tokens))
        return found
