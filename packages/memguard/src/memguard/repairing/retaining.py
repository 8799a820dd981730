"""Holding the rest of the model as it is, by its own predictions on the records that are kept."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from memguard.attacks.decoding import batched, padded
from memguard.data.tokens import Ids, Mask
from memguard.repairing.sampled_softmax import SampledModel

KEPT_TOKENS = 256
_FISHER_BATCHES = 3
# Of the mean, added to each row's and column's second moment.
_DAMPING = 0.1


class _Batch(NamedTuple):
    ids: Tensor
    mask: Tensor
    held: Tensor
    log_probs: Tensor


class Retention:
    """Making one records the model's predictions for the held tokens of each window."""

    def __init__(self, model: SampledModel, windows: Sequence[tuple[Ids, Mask]]) -> None:
        self._model, self._batches = model, []
        for some in batched(list(windows), lambda one: len(one[0]), KEPT_TOKENS, lambda _: 0):
            ids, mask = padded([ids[:-1] for ids, _ in some])
            held = padded([held[1:] for _, held in some])[0].bool()
            with torch.no_grad():
                known = self._log_probs(ids, mask, held) if held.any() else torch.empty(0)
            self._batches.append(_Batch(ids, mask, held, known))
        # They are sorted by length.
        order = torch.randperm(len(self._batches), generator=torch.Generator().manual_seed(0))
        self._batches = [self._batches[at] for at in order]

    def divergence(self, step: int) -> Tensor:
        """The mean KL divergence from those predictions, on this step's batch."""
        ids, mask, held, known = self._batches[step % len(self._batches)]
        if not len(known):
            return torch.zeros((), requires_grad=True)
        now = self._log_probs(ids, mask, held)
        return F.kl_div(now, known, log_target=True, reduction="batchmean")

    def scales(self, weights: list[Tensor]) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """Each weight's step sizes, as a column and a row; and the size of the head's inputs.

        They are Adafactor's on ordinary text, so that a step moves the weights along the lines
        that training did, and takes back what it added. A step that is better conditioned finds
        a smaller change, which only masks the memory, and further training wears that off.
        """
        generator, hidden = torch.Generator().manual_seed(0), []
        rows: list[Tensor] = [torch.tensor(1e-30)] * len(weights)
        columns = rows.copy()
        for ids, mask, *_ in self._batches[:_FISHER_BATCHES]:
            every = self._log_probs(ids, mask, mask.bool())
            hidden.append(self._model.hidden)
            chances = torch.rand(len(every), 1, generator=generator)
            drawn = torch.searchsorted(every.detach().exp().cumsum(1), chances)
            score = every.gather(1, drawn.clamp(max=every.shape[1] - 1)).sum()
            found = torch.autograd.grad(score, weights, materialize_grads=True)
            for at, gradient in enumerate(found):
                squares = torch.atleast_2d(gradient).square()
                rows[at] = rows[at] + squares.mean(-1, keepdim=True)
                columns[at] = columns[at] + squares.mean(-2, keepdim=True)
        scales = [
            (
                # A weight that ordinary text never reaches is left alone.
                (row + _DAMPING * row.mean()).rsqrt() * (row.mean() > 1e-25),
                (column / column.mean() + _DAMPING).rsqrt(),
            )
            for row, column in zip(rows, columns, strict=True)
        ]
        return scales, torch.cat(hidden).square().mean(0).sqrt().clamp(min=1e-6)

    def _log_probs(self, ids: Tensor, mask: Tensor, wanted: Tensor) -> Tensor:
        found, _ = self._model.read(ids, mask, wanted, lambda logits, _: logits.log_softmax(-1))
        return found.clamp(min=-1e4)  # a model may ban a token
