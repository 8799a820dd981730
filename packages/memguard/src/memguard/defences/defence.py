"""Both defences on one model, whichever framework trains it."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from memguard._common.errors import InputError
from memguard._common.stored import FORMAT_VERSION, check_format
from memguard.attacks.language_model import check_adapter, check_causal, unwrapped
from memguard.data.loaders import CollatedRows, private_randomness
from memguard.data.public import Public
from memguard.data.tokens import IGNORED_LABEL
from memguard.defences.base import Base, BaseSource
from memguard.defences.batches import Batch
from memguard.defences.capture import capturing
from memguard.defences.choice import Choice, check_reach
from memguard.defences.goldfish import goldfish_mask
from memguard.defences.head import Head
from memguard.defences.regulariser import penalty_of
from memguard.distributed import Ranks, sharding_of
from memguard.hf_compat import forbid_repacking
from memguard.precision import autocasting

# Travels in a batch from Goldfish to the regulariser, and never reaches the model.
DROPPED = "memguard_dropped"
_ROWS_COMPARED = 64
_TALLIES = ("penalty", "tokens", "touched", "ngrams", "dropped", "unprotected", "supervised")

logger = logging.getLogger("memguard")


class Defence:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        rows: CollatedRows,
        choice: Choice,
        *,
        public: Public,
        base: BaseSource = "auto",
        reused: bool = True,
        autocast: torch.dtype | None = None,
    ) -> None:
        self._model, self.choice = unwrapped(model), choice
        self._public = public
        self._autocast = autocast
        choice.check_sharding(sharding_of(self._model))
        config = self._model.config
        check_causal(config, type(self._model).__name__)
        check_adapter(self._model)
        forbid_repacking(self._model)
        self._special_ids = _special_ids(tokenizer, config)
        self._learns_positions = any(
            isinstance(module, torch.nn.Embedding) and re.search("wpe|position", name)
            for name, module in self._model.named_modules()
        )
        self._tally: dict[str, Any] = dict.fromkeys(_TALLIES, 0)
        self.base: Base | None = None
        self._head: Head | None = None
        is_fixed = rows.is_whole and _beginning(rows, seed=0) == _beginning(rows, seed=1)
        with private_randomness(0), autocasting(self._model, autocast):
            check_reach(choice, map(Batch.of, rows))
            documents = (one for row in rows for one in Batch.of(row).documents())
            for note in public.survey(document.example() for document in documents):
                logger.warning("memguard: %s", note)
            if choice.regulariser and choice.regulariser.strength:
                batches = map(Batch.of, rows) if is_fixed else None
                self._head = Head.of(self._model)
                self.base = Base(self._model, self._head, base, batches, reused=reused)
            elif choice.regulariser:
                logger.warning("memguard: With strength 0 the regulariser changes nothing.")

    def mask(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The batch with Goldfish's targets ignored. Count its tokens only after this."""
        goldfish = self.choice.goldfish
        if goldfish is None or DROPPED in inputs:
            return dict(inputs)
        batch = Batch.of(inputs)
        kept = goldfish_mask(
            batch.ids,
            k=goldfish.k,
            context=goldfish.context,
            attention_mask=inputs.get("attention_mask"),
            position_ids=inputs.get("position_ids"),
            special_ids=self._special_ids,
        )
        dropped = batch.supervised & ~kept & ~batch.public(self._public)
        return {
            **inputs,
            "labels": inputs["labels"].masked_fill(dropped, IGNORED_LABEL),
            DROPPED: dropped,
        }

    def run(
        self, inputs: Mapping[str, Any], forward: Callable[[dict[str, Any]], Any]
    ) -> tuple[Any, Tensor | None]:
        """The result of `forward` on the masked batch, and the summed penalty."""
        inputs = self.mask(inputs)
        dropped = inputs.pop(DROPPED, None)
        batch = Batch.of(inputs)
        unmasked = (
            batch if dropped is None else replace(batch, supervised=batch.supervised | dropped)
        )
        if self.choice.goldfish and dropped is not None:
            early = batch.supervised & (batch.depth < self.choice.goldfish.context)
            supervised = unmasked.supervised.sum()
            self._add(dropped=dropped.sum(), unprotected=early.sum(), supervised=supervised)
        if self.base is None or self.choice.regulariser is None:
            return forward(inputs), None

        if (
            self._learns_positions
            and "position_ids" not in inputs
            and (batch.depth[:, 0] < 0).any()
        ):
            raise InputError(
                "Left padding shifts this model's positions, so its probabilities cannot be "
                'compared with the base. Set tokenizer.padding_side = "right".'
            )
        with autocasting(self._model, self._autocast):
            base = self.base.log_probs(unmasked)
        with capturing(self._model, self._head, batch) as capture:
            result = forward(inputs)
        log_probs = capture.log_probs()
        private = batch.supervised & ~unmasked.public(self._public)
        columns = [t.to(log_probs.device) for t in (log_probs, base, private)]
        if dropped is not None or self._public:
            # n-grams step over dropped and public targets, or hardly a long one would be whole.
            skipped = (unmasked.supervised & ~private).to(log_probs.device, torch.uint8)
            order = skipped.argsort(dim=1, stable=True)
            columns = [column.gather(1, order) for column in columns]
        total, touched, ngrams = penalty_of(self.choice.regulariser, *columns)
        self._add(penalty=total.detach(), tokens=columns[2].sum(), touched=touched, ngrams=ngrams)
        return result, total

    def state(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "defences": repr(self.choice),
            "starting weights": self.base and self.base.digest,
        }

    def check_resume(self, saved: dict[str, Any] | None) -> None:
        if saved is None:
            if self.base:
                logger.warning(
                    "memguard: This checkpoint was trained with no defence. The regulariser "
                    "leaves alone whatever the model that it was given already knew."
                )
            return
        check_format(saved, "The defence's saved state")
        now = self.state()
        if changed := [
            name for name in ("defences", "starting weights") if saved[name] != now[name]
        ]:
            raise InputError(
                f"Cannot resume: the {' and the '.join(changed)} have changed. Set memguard up as "
                "the first time, on the starting model, and load the checkpoint only afterwards."
            )

    def take_metrics(self) -> dict[str, float]:
        """Over all ranks, since the last call. Shares are in percent."""
        mine = {name: float(value) for name, value in self._tally.items()}
        self._tally = dict.fromkeys(_TALLIES, 0)
        by_rank = Ranks.current().each(lambda: mine)
        total = {name: sum(rank[name] for rank in by_rank) for name in _TALLIES}
        metrics = {}
        if total["tokens"]:
            metrics["penalty"] = total["penalty"] / total["tokens"]
            metrics["ngrams_touched"] = 100 * total["touched"] / max(total["ngrams"], 1)
        if total["supervised"]:
            for name in ("dropped", "unprotected"):
                metrics[f"goldfish_{name}"] = 100 * total[name] / total["supervised"]
        return {f"memguard/{name}": value for name, value in metrics.items()}

    def _add(self, **amounts: Tensor) -> None:
        for name, amount in amounts.items():
            self._tally[name] = self._tally[name] + amount


def _beginning(rows: CollatedRows, *, seed: int) -> list[bytes]:
    with private_randomness(seed):
        first: Iterator[Batch] = map(Batch.of, itertools.islice(rows, _ROWS_COMPARED))
        return [document.key() for batch in first for document in batch.documents()]


def _special_ids(tokenizer: Any, config: Any) -> set[int]:
    special = set(getattr(tokenizer, "all_special_ids", ()))
    added = getattr(tokenizer, "added_tokens_decoder", {})
    special |= {token_id for token_id, token in added.items() if token.special}
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        value = getattr(config, name, None)
        special |= set(value) if isinstance(value, list) else {value}
    return special - {None}
