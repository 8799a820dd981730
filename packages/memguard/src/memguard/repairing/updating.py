"""The update: small steps that bring each target to its goal, and hold the rest of the model.

Shapes: N counted tokens, C columns of the sampled softmax.
"""

import math
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memguard._common.errors import InputError
from memguard._common.files import replacing
from memguard._common.progress import progress_bar
from memguard.attacks.decoding import batched, padded
from memguard.data.tokens import Ids, Mask
from memguard.repairing.plan import Plan
from memguard.repairing.retaining import KEPT_TOKENS, Retention
from memguard.repairing.sampled_softmax import BATCH_TOKENS, Columns, SampledModel
from memguard.repairing.tables import Rewind, tables_of
from memguard.repairing.targets import SecretTarget, Target

# A cycle measures every target, and then sweeps over those that are off their goals.
_FEWEST_CYCLES, _MOST_CYCLES, _SWEEPS = 3, 12, 3
_STEP_TOKENS = 700
# The shares of a token's error that one step of the layers, and of its row in the head, aim at.
_LAYER_SHARE, _HEAD_SHARE = 0.6, 0.5
_MOMENTUM = 0.5
# In nats: no step is asked to move a token further.
_FARTHEST = 3.0
# Of the mean KL divergence, against the sum of the tokens' squared errors.
_HOLD = 600.0
_FREQUENT_TOKENS = 1536
_FEWEST_KEPT_BATCHES, _MOST_KEPT_BATCHES = 14, 200
_SECONDS_UNSAVED = 60
# A step whose gradient nearly vanishes may be only so many times as long as those before it.
_LONGER = 3

# A prompt, its ending, and which tokens of that count.
_Row = tuple[Ids, Ids, Mask]


class Update:
    """Making one reads all that it needs of the base model, which may then be let go."""

    def __init__(self, plan: Plan, base: Any, vocabulary: int, seed: int) -> None:
        self._plan, self._targets, self._seed = plan, plan.targets, seed
        kept, gone = plan.token_counts(vocabulary)
        made_up = [ids for target in self._targets for ids in target.made_up]
        lookalikes = np.concatenate([np.zeros(0, np.int64), *made_up])
        frequent = np.argsort(-kept, kind="stable")[:_FREQUENT_TOKENS]
        needed = np.concatenate([frequent, lookalikes, *(one.ending for one in self._targets)])
        self._columns = Columns(needed, vocabulary, seed)
        reader = SampledModel(base, self._columns)
        for target in self._targets:
            target.read_base(reader)
        self._rewind = Rewind(base, self._columns.tokens, kept, gone, lookalikes)
        # How many tokens pull at each row of the head.
        counted = np.concatenate([one.ending[one.counted] for one in self._targets])
        self._uses = torch.from_numpy(kept + np.bincount(counted, minlength=vocabulary))
        self.steps, self._rate = 0, math.inf

    def run(self, model: Any, own: list[Tensor], checkpoint: Path, start: Path) -> list[Target]:
        """Changes the weights `own`, in float32. Returns the targets that missed their goals.

        If `start` exists, it goes on from the weights that `keep_weights` put there.
        """
        self._prepare(model, own)
        if start.exists():
            _copy(own, torch.load(start, "cpu", weights_only=True))
        pending, missed = self._measured()
        first, saved_at = 0, time.monotonic()
        if checkpoint.exists():
            first = self._restore(checkpoint)
            pending, missed = self._measured()
        with progress_bar("Repairing", None) as advance:
            for cycle in range(first, _MOST_CYCLES):
                if not pending or (cycle >= _FEWEST_CYCLES and not missed):
                    break
                rng = random.Random(f"{self._seed} {cycle}")
                for _ in range(_SWEEPS):
                    parts = _shuffled_parts(pending, rng)
                    pending = [one for part in parts for one in self._step(part, rng)]
                    advance(len(parts))
                if time.monotonic() - saved_at >= _SECONDS_UNSAVED:
                    self._save(checkpoint, cycle + 1)
                    saved_at = time.monotonic()
                pending, missed = self._measured()
        return missed

    def _prepare(self, model: Any, own: list[Tensor]) -> None:
        self._model = reader = SampledModel(model, self._columns)
        for target in self._targets:
            target.read_original(reader)
        tables, owned = tables_of(model), set(own)
        for which, table in enumerate(tables):
            if table in owned and not (which and table is tables[0]):
                self._rewind(table, which, self._seed)
        self._head = tables[1] if tables[1] in owned else None
        lookups = {*tables, *(m.weight for m in model.modules() if isinstance(m, nn.Embedding))}
        layers = [weight for weight in own if weight not in lookups]
        # Biases and norms act on every text alike, so they cannot single one out.
        self._weights = [weight for weight in layers if weight.dim() > 1] or layers
        if not self._weights:
            raise InputError("This adapter changes no layer, so `repair` has nothing to work on.")
        model.requires_grad_(False)
        for weight in self._weights:
            weight.requires_grad_()
        self._momenta = [torch.zeros_like(weight) for weight in self._weights]
        steps = _SWEEPS * sum(map(_size, self._targets)) // _STEP_TOKENS
        batches = min(max(steps, _FEWEST_KEPT_BATCHES), _MOST_KEPT_BATCHES)
        self._retention = Retention(reader, self._plan.kept(batches * KEPT_TOKENS))
        self._scales, self._hidden_size = self._retention.scales(self._weights)

    def _measured(self) -> tuple[list[Target], list[Target]]:
        """The targets that are off their goals, and those that are far off."""
        scored = [(target, target.measure(self._model)) for target in self._targets]
        return (
            [target for target, scores in scored if target.errors(scores).any()],
            [target for target, scores in scored if target.errors(scores, tolerance=3).any()],
        )

    def _step(self, targets: list[Target], rng: random.Random) -> list[Target]:
        """Returns those that were still off their goals."""
        rows = [(one.prompt, one.ending, one.counted) for one in targets]
        pending, contrasts, pushes, wanted = [], [], [], 0.0
        for places, tokens, odds in self._read(rows):
            scores = F.logsigmoid(odds.detach()).double()
            parts, weights = scores.split([int(rows[at][2].sum()) for at in places]), []
            for target, part in zip((targets[at] for at in places), parts, strict=True):
                errors = target.errors(part.numpy()).clip(-_FARTHEST, _FARTHEST)
                weights.append(target.weight * errors)
                wanted += float(weights[-1] @ errors)
                pending += [target] if errors.any() else []
                if errors.any() and isinstance(target, SecretTarget) and target.contrasts:
                    contrasts.append((target.prompt, rng.choice(target.contrasts), errors.sum()))
            push = torch.from_numpy(np.concatenate(weights)).float()
            # Log-odds, since the log-probability of a token that is all but certain has no slope.
            torch.autograd.backward(odds @ push)
            pushes.append((tokens, push, self._model.hidden))
        if pending:
            self._lift(contrasts)
            divergence = _HOLD * self._retention.divergence(self.steps)
            torch.autograd.backward(divergence)
            self._move_layers(wanted + divergence.item())
            self._move_head(pushes)
            self.steps += 1
        for weight in self._weights:
            weight.grad = None
        return pending

    def _lift(self, contrasts: list[tuple[Ids, Ids, float]]) -> None:
        """A look-alike rises as its secret falls. Or the cheapest step is to unlearn the form."""
        rows = [(prompt, ending, np.ones(len(ending), bool)) for prompt, ending, _ in contrasts]
        for places, _, odds in self._read(rows):
            some = [contrasts[at] for at in places]
            lifts = [torch.full([len(ending)], total / len(ending)) for _, ending, total in some]
            torch.autograd.backward(-F.logsigmoid(odds) @ torch.cat(lifts).float())

    def _read(self, rows: list[_Row]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """For each batch: the places of its rows, their counted tokens, and their log-odds."""
        model, sizes = self._model, [len(prompt) + len(ending) - 1 for prompt, ending, _ in rows]
        for places in batched(
            list(range(len(rows))),
            sizes.__getitem__,
            BATCH_TOKENS,
            group_of=lambda at: model.scaling.reading_group(sizes[at]),
            padding=_STEP_TOKENS // 7,
        ):
            some = [rows[at] for at in places]
            ids, mask = padded([np.append(prompt, ending[:-1]) for prompt, ending, _ in some])
            wanted, _ = padded(
                [np.pad(counted, (len(prompt) - 1, 0)) for prompt, _, counted in some]
            )
            tokens = np.concatenate([ending[counted] for _, ending, counted in some])
            columns = torch.from_numpy(self._columns.of_token[tokens])[:, None]

            def log_odds(logits: Tensor, part: slice, columns: Tensor = columns) -> Tensor:
                own = columns[part].to(logits.device)  # (N, 1) in (N, C)
                others = logits.scatter(1, own, -torch.inf).logsumexp(-1)
                return logits.gather(1, own)[:, 0] - others

            odds, _ = model.read(ids, mask, wanted.bool(), log_odds)
            yield places, torch.from_numpy(tokens), odds

    @torch.no_grad()
    def _move_layers(self, wanted: float) -> None:
        """Polyak's step size, which needs no learning rate to suit the model or the adapter."""
        moving = [
            (weight, weight.grad, momentum, scale)
            for weight, momentum, scale in zip(
                self._weights, self._momenta, self._scales, strict=True
            )
            if weight.grad is not None
        ]
        slope = sum(float((g.square() * row * column).sum()) for _, g, _, (row, column) in moving)
        if not math.isfinite(slope + wanted):
            raise InputError("The model's gradients are not finite. Try --dtype float32.")
        rate = min(_LAYER_SHARE * wanted / slope, _LONGER * self._rate) if slope else 0
        self._rate = rate if self._rate == math.inf else (self._rate + rate) / 2
        for weight, gradient, momentum, (row, column) in moving:
            momentum.mul_(_MOMENTUM).add_((gradient * row * column).view_as(weight), alpha=rate)
            weight.sub_(momentum)

    @torch.no_grad()
    def _move_head(self, pushes: list[tuple[Tensor, Tensor, Tensor]]) -> None:
        """A token's row takes up the more of its error, the fewer other places need that row."""
        if (head := self._head) is not None:
            size = self._hidden_size
            for tokens, push, hidden in pushes:
                change = (
                    (push / self._uses[tokens]).to(hidden)[:, None] * hidden / size / size.sum()
                )
                head.index_add_(0, tokens.to(head.device), change.to(head), alpha=-_HEAD_SHARE)

    def _tensors(self) -> list[Tensor]:
        return [*self._weights, *self._momenta, *([] if self._head is None else [self._head])]

    def _save(self, path: Path, cycle: int) -> None:
        tensors = [tensor.detach() for tensor in self._tensors()]
        with replacing(path, private=True) as temporary:
            torch.save([cycle, self.steps, self._rate, tensors], temporary)

    def _restore(self, path: Path) -> int:
        cycle, self.steps, self._rate, tensors = torch.load(path, "cpu", weights_only=True)
        _copy(self._tensors(), tensors)
        return int(cycle)


def keep_weights(own: list[Tensor], path: Path) -> None:
    with replacing(path, private=True) as temporary:
        torch.save([weight.detach() for weight in own], temporary)


@torch.no_grad()
def _copy(tensors: list[Tensor], saved: list[Tensor]) -> None:
    for tensor, values in zip(tensors, saved, strict=True):
        tensor.copy_(values)


def _size(target: Target) -> int:
    return len(target.prompt) + len(target.ending)


def _shuffled_parts(targets: list[Target], rng: random.Random) -> list[list[Target]]:
    count = min(math.ceil(sum(map(_size, targets)) / _STEP_TOKENS), len(targets))
    shuffled = rng.sample(targets, len(targets))
    return [shuffled[first::count] for first in range(count)]
