"""Surrogates, the regulariser and Goldfish in a training step, whichever framework takes it.

Shapes: B rows, T tokens. Every per-token tensor here lines up with `input_ids`.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memguard._common.errors import InputError
from memguard._common.stored import FORMAT_VERSION, check_format
from memguard.attacks.language_model import check_adapter, check_causal, unwrapped
from memguard.data.loaders import CollatedRows, isolated_rng
from memguard.data.public import Public
from memguard.data.tokens import IGNORED_LABEL, Ids
from memguard.defences.batches import Batch, bare_example, count_targets, special_ids
from memguard.defences.goldfish import Goldfish, goldfish_mask
from memguard.defences.log_probs import Capture
from memguard.defences.own_tokens import OwnTokens
from memguard.defences.regulariser import BaseLogProbs, BaseSource, Regulariser, penalty_of
from memguard.defences.surrogates import BatchSurrogates
from memguard.distributed import Ranks, sharding_of, warn
from memguard.hf_compat import autocasting, forbid_repacking
from memguard.model_loading import find_tokenizer
from memguard.surrogates import Surrogates

# Marks a batch as prepared, and holds what Goldfish dropped. It never reaches the model.
_DROPPED = "memguard_dropped"
_ROWS_COMPARED = 64
_COUNTS = ("penalty", "tokens", "touched", "ngrams", "dropped", "unprotected", "supervised")


@dataclass(frozen=True)
class Defences:
    """Which are switched on."""

    regulariser: Regulariser | None
    goldfish: Goldfish | None
    surrogates: Surrogates | None = None

    @classmethod
    def of(cls, regulariser: object, goldfish: object, surrogates: object = None) -> "Defences":
        """From a user's arguments. True is the defaults. Surrogates come with any other."""
        others = _chosen(regulariser, Regulariser), _chosen(goldfish, Goldfish)
        return cls(*others, _chosen(any(others) if surrogates is None else surrogates, Surrogates))

    def __bool__(self) -> bool:
        return bool(self.regulariser or self.goldfish or self.surrogates)

    def tokenizer_for(self, model: Any, given: Any) -> Any:
        """Surrogates must read the token ids, so they fall back on the model's own."""
        if given is not None or not self.surrogates:
            return given
        name = getattr(unwrapped(model), "name_or_path", "")
        if name and (tokenizer := find_tokenizer(name)) is not None:
            return tokenizer
        raise InputError(
            "Surrogates need the tokenizer to find secrets, and none is saved with this model. "
            "Pass it (tokenizer= to a guard, processing_class= to a Trainer), or train on the "
            "secrets as they are with surrogates=False."
        )

    def check_sharding(self, sharding: str | None) -> None:
        if sharding and self.regulariser:
            raise InputError(
                f"The regulariser needs whole weights on each rank, and {sharding} spreads them. "
                "Use DDP, or Goldfish."
            )

    def check_data(self, batches: Iterable[Mapping[str, Any]]) -> None:
        """Refuse data that a defence could never touch."""
        regulariser, goldfish = self.regulariser, self.goldfish
        size = min(regulariser.sizes) if regulariser else 0
        has_ngram, has_context = not regulariser, not goldfish
        for batch in map(Batch.of, batches):
            if not has_ngram and batch.ids.shape[1] >= size:
                has_ngram = bool(batch.loss_mask.unfold(1, size, 1).all(-1).any())
            if goldfish and not has_context:
                has_context = bool((batch.loss_mask & (batch.depth >= goldfish.context)).any())
            if has_ngram and has_context:
                return
        if not has_ngram:
            raise InputError(
                f"The regulariser would do nothing: no record has {size} supervised tokens in a "
                "row. Check the labels, or choose smaller sizes with Regulariser(sizes=...)."
            )
        raise InputError(
            "Goldfish would do nothing: no supervised token has a whole context before it. "
            "Check the labels, or choose a smaller one with Goldfish(context=...)."
        )


class DefendedLoss:
    """The defences on one model. It must be made while that has its starting weights."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        rows: CollatedRows,
        defences: Defences,
        *,
        public: Public,
        base: BaseSource,
        autocast: torch.dtype | None,
        reused: bool = True,
        marks: Sequence[Sequence[str]] | None = None,
        people: Sequence[str] = (),
    ) -> None:
        """For each row, `marks` holds its marked secrets and `people` says whose it is."""
        self._model = model = unwrapped(model)
        self._regulariser, self._goldfish = defences.regulariser, defences.goldfish
        self._public, self._autocast = public, autocast
        defences.check_sharding(sharding_of(model))
        check_causal(model.config, type(model).__name__)
        check_adapter(model)
        forbid_repacking(model)
        self._special_ids = special_ids(tokenizer, model.config)
        self._learns_positions = any(
            isinstance(module, torch.nn.Embedding) and re.search("wpe|position", name)
            for name, module in model.named_modules()
        )
        self._counts: dict[str, Any] = dict.fromkeys(_COUNTS, 0)
        self.base: BaseLogProbs | None = None
        self._own: OwnTokens | None = None
        self.surrogates: BatchSurrogates | None = None
        is_fixed = rows.is_whole and _beginning(rows, seed=0) == _beginning(rows, seed=1)
        with isolated_rng(0), autocasting(model, autocast):
            defences.check_data(rows)
            warn(*public.survey(map(bare_example, _sequences(rows))))
            seen: Iterable[Mapping[str, Any]] = rows
            if settings := defences.surrogates:
                self.surrogates = BatchSurrogates(
                    settings, tokenizer, model.config, rows, public, marks
                )
                of_stream = "" if rows.is_whole else " That counts only the stream's beginning."
                warn(self.surrogates.summary + of_stream)
                seen = self.surrogates.previewed(rows)
            if self._regulariser and self._regulariser.strength:
                if self._regulariser.scale == "log":  # the thesis's form acts on every token
                    self._own = OwnTokens(rows, tokenizer, model.config, public, people)
                data = _sequences(seen) if is_fixed else None
                self.base = BaseLogProbs(model, base, data, reused=reused)
            elif self._regulariser:
                warn("With strength 0 the regulariser changes nothing.")

    def prepare(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The batch with surrogates, and without Goldfish's targets. Count tokens only after."""
        if self.surrogates and _DROPPED not in inputs:
            return {_DROPPED: None, **self._masked(self.surrogates(inputs))}
        return self._masked(inputs)

    def count_targets(self, batches: Iterable[Mapping[str, Any]]) -> list[int]:
        """How many each of the next batches will have, once it is prepared."""
        seen = self.surrogates.previewed(batches) if self.surrogates else batches
        return [int(count_targets(self._masked(batch))) for batch in seen]

    def _masked(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if self._goldfish is None or _DROPPED in inputs:
            return dict(inputs)
        batch = Batch.of(inputs)
        kept = goldfish_mask(
            batch.ids,
            k=self._goldfish.k,
            context=self._goldfish.context,
            attention_mask=inputs.get("attention_mask"),
            position_ids=inputs.get("position_ids"),
            special_ids=self._special_ids,
        )
        dropped = batch.loss_mask & ~kept & ~batch.public(self._public)
        labels = inputs["labels"].masked_fill(dropped, IGNORED_LABEL)
        return {**inputs, "labels": labels, _DROPPED: dropped}

    def run(
        self, inputs: Mapping[str, Any], forward: Callable[[dict[str, Any]], Any]
    ) -> tuple[Any, Tensor | None]:
        """The result of `forward` on the prepared batch, and the summed penalty."""
        inputs = self.prepare(inputs)
        dropped = inputs.pop(_DROPPED, None)
        batch = unmasked = Batch.of(inputs)
        if self._goldfish:
            unmasked = replace(batch, loss_mask=batch.loss_mask | dropped)
            early = batch.loss_mask & (batch.depth < self._goldfish.context)
            supervised = unmasked.loss_mask.sum()
            self._count(dropped=dropped.sum(), unprotected=early.sum(), supervised=supervised)
        if self.base is None or self._regulariser is None:
            return forward(inputs), None

        needs_right_padding = self._learns_positions and "position_ids" not in inputs
        if needs_right_padding and (batch.depth[:, 0] < 0).any():
            raise InputError(
                "Left padding shifts this model's positions, so its probabilities cannot be "
                'compared with the base. Set tokenizer.padding_side = "right".'
            )
        with autocasting(self._model, self._autocast):
            base = _base_log_probs(unmasked, self.base)
        capture = Capture(self._model, self.base.head)
        with capture.recording():
            result = forward(inputs)
        log_probs = capture.log_probs(batch.ids, batch.loss_mask)
        private = batch.loss_mask & ~unmasked.public(self._public)
        if self._own:
            private &= self._own.mask(unmasked)
        # n-grams step over the other targets, or hardly a long one would be whole.
        skipped = (unmasked.loss_mask & ~private).to(log_probs.device, torch.uint8)
        order = skipped.argsort(dim=1, stable=True)
        columns = [t.to(log_probs.device).gather(1, order) for t in (log_probs, base, private)]
        total, touched, ngrams = penalty_of(self._regulariser, *columns)
        self._count(penalty=total.detach(), tokens=columns[2].sum(), touched=touched, ngrams=ngrams)
        return result, total

    def take_metrics(self) -> dict[str, float]:
        """Over all ranks, since the last call. Shares are in percent."""
        by_rank = Ranks.current().each(lambda: {k: float(v) for k, v in self._counts.items()})
        self._counts = dict.fromkeys(_COUNTS, 0)
        total = {name: sum(rank[name] for rank in by_rank) for name in _COUNTS}
        metrics = {}
        if total["tokens"]:
            metrics["memguard/penalty"] = total["penalty"] / total["tokens"]
            metrics["memguard/ngrams_touched"] = 100 * total["touched"] / max(total["ngrams"], 1)
        if total["supervised"]:
            for name in ("dropped", "unprotected"):
                metrics[f"memguard/goldfish_{name}"] = 100 * total[name] / total["supervised"]
        return metrics

    def state(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            # Stored checkpoints hold this very text.
            "defences": f"Choice(regulariser={self._regulariser}, goldfish={self._goldfish})",
            "starting weights": self.base and self.base.digest,
            "surrogates": self.surrogates and self.surrogates.state(),
        }

    def resume(self, saved: dict[str, Any] | None) -> None:
        if replaced := (saved or {}).get("surrogates"):
            if self.surrogates is None:
                raise InputError("Cannot resume: the run had surrogates. Switch them on again.")
            self.surrogates.resume(replaced)
        elif self.surrogates and self.surrogates.counts:
            raise InputError(
                "Cannot resume: this checkpoint was trained on the secrets themselves, which "
                "surrogates cannot undo. Start again, or go on with surrogates=False."
            )
        if saved is None:
            if self.base:
                warn(
                    "This checkpoint was trained with no defence. The regulariser leaves alone "
                    "whatever the model that it was given already knew."
                )
            return
        check_format(saved, "The defence's saved state")
        now = self.state()
        if changed := [key for key in ("defences", "starting weights") if saved[key] != now[key]]:
            raise InputError(
                f"Cannot resume: the {' and the '.join(changed)} have changed. Set memguard up as "
                "the first time, on the starting model, and load the checkpoint only afterwards."
            )

    def _count(self, **amounts: Tensor) -> None:
        for name, amount in amounts.items():
            self._counts[name] = self._counts[name] + amount


def _base_log_probs(batch: Batch, base: BaseLogProbs) -> Tensor:
    """(B, T): under the starting model, and 0 outside documents."""
    documents, table = batch.documents(), np.zeros(batch.ids.shape, np.float32)
    found = base([document.ids for document in documents])
    for (row, start, ids), values in zip(documents, found, strict=True):
        table[row, start + 1 : start + len(ids)] = values
    return torch.from_numpy(table)


def _chosen(value: object, kind: type) -> Any:
    if not isinstance(value, kind | bool | None):
        name = kind.__name__
        raise InputError(f"{name.lower()} must be True, False or a memguard.{name}.")
    return kind() if value is True else value or None


def _sequences(batches: Iterable[Mapping[str, Any]]) -> Iterator[Ids]:
    return (document.ids for batch in batches for document in Batch.of(batch).documents())


def _beginning(rows: CollatedRows, *, seed: int) -> list[bytes]:
    with isolated_rng(seed):
        return [ids.tobytes() for ids in _sequences(itertools.islice(rows, _ROWS_COMPARED))]
