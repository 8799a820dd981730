"""The gradient of each unit's own mean loss, which no other unit has touched.

Autograd on one unit at a time is right for any model: tied weights, fused layers, experts. Units
share a pass only where plain linear layers are all that trains, as with LoRA, and only if a trial
shows that this gives the same gradients.

Shapes: U units, B rows, T tokens, N supervised tokens, V vocabulary.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memguard._common.errors import InputError, require
from memguard.attacks.language_model import Scaling, core_model, in_eval_mode
from memguard.data.tokens import IGNORED_LABEL
from memguard.tuning.trainer import collate

Row = dict[str, list[int]]
Unit = list[Row]
# The units' losses (U), and for each trained weight their gradients (U, ...).
Gradients = tuple[Tensor, list[Tensor]]

_TRIAL_LENGTHS = (7, 3, 5)


class UnitGradients:
    """Call it with units. No pass has more than `rows` rows."""

    def __init__(self, model: Any, rows: int) -> None:
        self._model, self._rows = model, rows
        self._scaling = Scaling(model.config)
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._layers = [
            layer
            for layer in model.modules()
            if type(layer) is nn.Linear and layer.weight.requires_grad
        ]
        trial = [_made_up(length) for length in _TRIAL_LENGTHS]
        self._check_stateless(trial[0])
        self.shares_passes = self._can_share(trial)

    def __call__(self, units: list[Unit]) -> Iterator[Gradients]:
        """In no particular order."""
        waiting: list[Unit] = []
        for unit in units:
            if self.shares_passes and len(unit) <= self._rows and not self._is_rescaled(unit):
                waiting.append(unit)
            else:
                yield self._alone(unit)
        together: list[Unit] = []
        for unit in sorted(waiting, key=lambda unit: max(map(_length, unit))):
            if sum(map(len, together)) + len(unit) > self._rows:
                yield self._together(together)
                together = []
            together.append(unit)
        if together:
            yield self._together(together)

    def _is_rescaled(self, unit: Unit) -> bool:
        """Under LongRoPE, a long row would change the positions of all that share its pass."""
        return self._scaling.reading_group(max(map(_length, unit))) != 0

    def _alone(self, unit: Unit) -> Gradients:
        losses, totals, tokens = [], list[Tensor](), _supervised(unit)
        by_length = sorted(unit, key=_length)
        for _, alike in groupby(by_length, lambda row: self._scaling.reading_group(_length(row))):
            rows = list(alike)
            for first in range(0, len(rows), self._rows):
                loss = self._losses(rows[first : first + self._rows]).sum() / tokens
                found = torch.autograd.grad(loss, self.weights, materialize_grads=True)
                totals = list(map(torch.add, totals, found) if totals else found)
                losses.append(loss.detach())
        return torch.stack(losses).sum(0, keepdim=True), [total[None] for total in totals]

    def _together(self, units: list[Unit]) -> Gradients:
        by_rows = require("opacus.grad_sample", "--epsilon").compute_linear_grad_sample
        calls: list[tuple[Any, Tensor, Tensor]] = []
        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(
                    layer.register_forward_hook(lambda at, x, y: calls.append((at, x[0], y)))
                )
            by_row = self._losses([row for unit in units for row in unit])
        owners = [number for number, unit in enumerate(units) for _ in unit]
        index = torch.tensor(owners, device=by_row.device)
        tokens = by_row.new_tensor(list(map(_supervised, units)))
        losses = by_row.new_zeros(len(units)).index_add(0, index, by_row) / tokens
        upstream = torch.autograd.grad(losses.sum(), [output for *_, output in calls])
        totals = {weight: weight.new_zeros(len(units), *weight.shape) for weight in self.weights}
        for (layer, inputs, _), gradient in zip(calls, upstream, strict=True):
            found = by_rows(layer, [inputs.detach()], gradient.float())
            for weight, of_rows in found.items():
                totals[weight].index_add_(0, index, of_rows.to(weight.dtype))
        return losses.detach(), list(totals.values())

    def _losses(self, rows: list[Row]) -> Tensor:
        return summed_losses(self._model, collate(rows))

    def _check_stateless(self, unit: Unit) -> None:
        def buffers() -> dict[str, Tensor]:
            return {name: values.clone() for name, values in self._model.named_buffers()}

        before = buffers()
        self._model.train()
        self._losses(unit)
        if changed := [name for name, now in buffers().items() if not now.equal(before[name])]:
            raise InputError(
                f"This model keeps statistics of what it reads ({changed[0]}), which no noise "
                "would cover. Choose another model for --epsilon."
            )

    def _can_share(self, trial: list[Unit]) -> bool:
        linear = {weight for layer in self._layers for weight in layer.parameters()}
        # Experts may be sent tokens by what else is in the batch, which a trial could miss.
        has_experts = any("expert" in name for name, _ in self._model.named_modules())
        if has_experts or not linear.issuperset(self.weights):
            return False
        with in_eval_mode(self._model), torch.enable_grad():
            alone = map(torch.cat, zip(*(self._alone(unit)[1] for unit in trial), strict=True))
            try:
                together = self._together(trial)[1]
            except (RuntimeError, IndexError):  # some layer's input is not laid out by rows
                return False
        return all((a - b).norm() <= 1e-2 * a.norm() for a, b in zip(alone, together, strict=True))


def summed_losses(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """(B): each row's loss. The output layer sees the supervised positions only."""
    batch = {name: values.to(model.device) for name, values in batch.items()}
    following = F.pad(batch.pop("labels")[:, 1:], (0, 1), value=IGNORED_LABEL)
    wanted = following != IGNORED_LABEL

    def narrow(_: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        return (inputs[0][wanted][None],) if inputs[0].shape[:2] == wanted.shape else None

    with ExitStack() as stack:
        if (head := core_model(model).get_output_embeddings()) is not None:
            stack.enter_context(head.register_forward_pre_hook(narrow))
        logits = model(**batch, use_cache=False).logits
    logits = logits[wanted] if logits.shape[:2] == wanted.shape else logits.squeeze(0)  # (N, V)
    losses = F.cross_entropy(logits.float(), following[wanted], reduction="none")
    return losses.new_zeros(wanted.shape).masked_scatter(wanted, losses).sum(1)


def _length(row: Row) -> int:
    return len(row["input_ids"])


def _supervised(unit: Unit) -> int:
    return max(sum(label != IGNORED_LABEL for row in unit for label in row["labels"][1:]), 1)


def _made_up(length: int) -> Unit:
    ids = list(range(length, 2 * length))
    return [{"input_ids": ids, "labels": ids}]
