"""Rewinding the rows of the embedding table and of the head that only the targets had trained.

Adam moves a rare token's row as far for one sighting as a common one's for many, so a secret that
was seen once stands out in any prompt. The layers can learn to mask that, but further training
unmasks it. So those rows get what fine-tuning did to tokens as rare that no target holds.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from memguard.attacks.language_model import core_model
from memguard.data.tokens import Ids

# A token that the kept records hold this often has earned its row, unless the targets outnumber it.
_COMMON = 7
# A mean of all donors would give many rows the same change, and so point at the secrets' tokens.
_DONORS = 4


def tables_of(model: Any) -> list[Tensor]:
    """The embedding table and the head's weights, which may be the same."""
    core = core_model(model)
    return [core.get_input_embeddings().weight, core.get_output_embeddings().weight]


class Rewind:
    """`kept` and `gone` count each token outside and inside the targets."""

    def __init__(self, base: Any, tokens: Ids, kept: Ids, gone: Ids, favoured: Ids) -> None:
        """Donors are among the `tokens`, and if possible among the `favoured`."""
        tables = tables_of(base)
        self._tokens = tokens[tokens < min(map(len, tables))]
        self._kept, self._gone = kept[self._tokens], gone[self._tokens]
        self._is_favoured = np.isin(self._tokens, favoured)
        self._base_rows = [table.detach()[self._tokens].float().cpu() for table in tables]

    @torch.no_grad()
    def __call__(self, table: Tensor, which: int, seed: int) -> None:
        """`which` is the table's place in `tables_of`."""
        kept, gone, start = self._kept, self._gone, self._base_rows[which]
        change = table[self._tokens].float().cpu() - start
        rarity, rng = np.log2(kept + 1).astype(int), np.random.default_rng(seed)
        is_rewound = (gone > 0) & ((kept < _COMMON) | (kept < gone))
        for level in np.unique(rarity[is_rewound]):
            rows = np.flatnonzero(is_rewound & (rarity == level))
            donors = np.flatnonzero((gone == 0) & (rarity == level))
            if self._is_favoured[donors].sum() >= 2 * _DONORS:
                donors = donors[self._is_favoured[donors]]
            # With no donor, the rows go back towards the base model's.
            drawn = rng.choice(donors, (len(rows), _DONORS)) if len(donors) else None
            usual = 0 if drawn is None else change[torch.from_numpy(drawn)].mean(1)
            share = torch.from_numpy(kept[rows] / (kept + gone)[rows]).float()[:, None]
            rewound = start[rows] + share * change[rows] + (1 - share) * usual
            table[self._tokens[rows]] = rewound.to(table)
