"""The regulariser and Goldfish in a training step, whichever framework takes it.

Shapes: B rows, T tokens. Every per-token tensor here lines up with `input_ids`.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memguard._common.errors import InputError
from memguard._common.stored import FORMAT_VERSION, check_format
from memguard.attacks.language_model import check_adapter, check_causal, unwrapped
from memguard.data.loaders import CollatedRows, document_positions, isolated_rng
from memguard.data.public import Public
from memguard.data.tokens import IGNORED_LABEL, Example, Ids, Source, runs
from memguard.defences.goldfish import Goldfish, goldfish_mask
from memguard.defences.log_probs import Capture
from memguard.defences.regulariser import BaseLogProbs, BaseSource, Regulariser, penalty_of
from memguard.distributed import Ranks, sharding_of, warn
from memguard.hf_compat import autocasting, forbid_repacking

# Travels in a batch from Goldfish to the regulariser, and never reaches the model.
_DROPPED = "memguard_dropped"
_ROWS_COMPARED = 64
_COUNTS = ("penalty", "tokens", "touched", "ngrams", "dropped", "unprotected", "supervised")


@dataclass(frozen=True)
class Defences:
    """Which are switched on."""

    regulariser: Regulariser | None
    goldfish: Goldfish | None

    @classmethod
    def of(cls, regulariser: object, goldfish: object) -> "Defences":
        """From a user's arguments, where True stands for the defaults."""
        return cls(_chosen(regulariser, Regulariser), _chosen(goldfish, Goldfish))

    def __bool__(self) -> bool:
        return bool(self.regulariser or self.goldfish)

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
    ) -> None:
        self._model = model = unwrapped(model)
        self._regulariser, self._goldfish = defences.regulariser, defences.goldfish
        self._public, self._autocast = public, autocast
        defences.check_sharding(sharding_of(model))
        check_causal(model.config, type(model).__name__)
        check_adapter(model)
        forbid_repacking(model)
        self._special_ids = _special_ids(tokenizer, model.config)
        self._learns_positions = any(
            isinstance(module, torch.nn.Embedding) and re.search("wpe|position", name)
            for name, module in model.named_modules()
        )
        self._counts: dict[str, Any] = dict.fromkeys(_COUNTS, 0)
        self.base: BaseLogProbs | None = None
        is_fixed = rows.is_whole and _beginning(rows, seed=0) == _beginning(rows, seed=1)
        with isolated_rng(0), autocasting(model, autocast):
            defences.check_data(rows)
            warn(*public.survey(map(_example, _sequences(rows))))
            if self._regulariser and self._regulariser.strength:
                data = _sequences(rows) if is_fixed else None
                self.base = BaseLogProbs(model, base, data, reused=reused)
            elif self._regulariser:
                warn("With strength 0 the regulariser changes nothing.")

    def mask(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The batch with Goldfish's targets ignored. Count its tokens only after this."""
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
        """The result of `forward` on the masked batch, and the summed penalty."""
        inputs = self.mask(inputs)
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
            base = unmasked.log_probs(self.base)
        capture = Capture(self._model, self.base.head)
        with capture.recording():
            result = forward(inputs)
        log_probs = capture.log_probs(batch.ids, batch.loss_mask)
        private = batch.loss_mask & ~unmasked.public(self._public)
        columns = [t.to(log_probs.device) for t in (log_probs, base, private)]
        if self._goldfish or self._public:
            # n-grams step over dropped and public targets, or hardly a long one would be whole.
            skipped = (unmasked.loss_mask & ~private).to(log_probs.device, torch.uint8)
            order = skipped.argsort(dim=1, stable=True)
            columns = [column.gather(1, order) for column in columns]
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
        }

    def check_resume(self, saved: dict[str, Any] | None) -> None:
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


def count_targets(inputs: Mapping[str, Any]) -> Tensor:
    """What the model's own mean loss divides by."""
    return torch.count_nonzero(inputs["labels"][:, 1:] != IGNORED_LABEL)


class _Document(NamedTuple):
    row: int
    start: int
    ids: Ids


@dataclass(frozen=True, repr=False)
class Batch:
    """A collated batch, seen as documents."""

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
            mask[row, start : start + len(ids)] = public.mask(_example(ids))
        return torch.from_numpy(mask).to(self.loss_mask.device) & self.loss_mask

    def log_probs(self, base: BaseLogProbs) -> Tensor:
        """(B, T): under the starting model, and 0 outside documents."""
        documents, table = self.documents(), np.zeros(self.ids.shape, np.float32)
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


def _example(ids: Ids) -> Example:
    return Example(Source(None, 0), ids, np.ones(len(ids), bool))


def _beginning(rows: CollatedRows, *, seed: int) -> list[bytes]:
    with isolated_rng(seed):
        return [ids.tobytes() for ids in _sequences(itertools.islice(rows, _ROWS_COMPARED))]


def _special_ids(tokenizer: Any, config: Any) -> set[int]:
    special = set(getattr(tokenizer, "all_special_ids", ()))
    added = getattr(tokenizer, "added_tokens_decoder", {})
    special |= {token_id for token_id, token in added.items() if token.special}
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        value = getattr(config, name, None)
        special |= set(value) if isinstance(value, list) else {value}
    return special - {None}
