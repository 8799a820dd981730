"""Scoring replies while `generate` writes them, from the passes that it makes anyway."""

from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel, StoppingCriteriaList

from probes._common.errors import InputError, note
from probes.features.layers import is_reading
from probes.features.models import TextModel
from probes.metrics import Floats
from probes.ranking import probabilities
from probes.saved.scoring import encoder_for, scores_of
from probes.saved.storage import Stored

_ONE_AT_A_TIME = (
    "A probe can watch greedy decoding or sampling from input_ids, one token a step. It cannot "
    "follow {}. Score the finished chat with probe.score instead."
)


class Watch:
    """What a probe has seen of the latest `generate`. `Probe.watch` makes one.

    A token is seen when it goes back into the model, so the last one of a reply is not.
    """

    def __init__(self, stored: Stored, model: TextModel) -> None:
        """For the probe that is `stored`, on a `model` that has been checked."""
        self._settings, self._model = stored.settings, model
        self._readout, self._encoder = stored.readout, encoder_for(stored.settings, model)
        self._generator: Any = next(
            part for part in model.module.modules() if isinstance(part, PreTrainedModel)
        )
        ends = getattr(getattr(self._generator, "generation_config", None), "eos_token_id", None)
        ends = [*(ends if isinstance(ends, list) else [ends]), model.tokenizer.eos_token_id]
        self._ends = [own for own in (*ends, model.tokenizer.pad_token_id) if own is not None]
        self._hooks, self._may_note = ExitStack(), stored.settings.form == "chats"
        self._ids = self._in_prompt = torch.zeros(0, 0, dtype=torch.long)
        self._states: list[Tensor] = []
        self._new_tokens = 0  # of the pass that is running
        self._stopped: dict[int, int] = {}  # by row, the tokens that it had when it was stopped

    @property
    def scores(self) -> Floats:
        """Each chat's score so far, as `Probe.score` gives it, or nan before any pooled token."""
        states, pooled = self._seen(), torch.cat([self._in_prompt, self._in_reply()], 1)
        pooling = self._settings.pooling
        if pooling in ("first", "last"):
            counts = pooled.cumsum(1)
            pooled &= counts == (1 if pooling == "first" else counts[:, -1:])
        elif pooling not in ("mean", "last-turn", "assistant"):
            pooled[:, self._in_prompt.shape[1] :] = False
        return self._scored(self._readout.pool(states, pooled.to(states.device)))

    @property
    def token_scores(self) -> Floats:
        """The score of each new token alone, as [rows, tokens]. It is nan past a reply's end."""
        states = self._seen()[:, self._in_prompt.shape[1] :]
        scores = self._scored(self._readout(states))
        scores[~self._in_reply().numpy()] = np.nan
        return scores

    def stop_above(self, threshold: float | None = None) -> StoppingCriteriaList:
        """Return `stopping_criteria` for `generate`, which end each reply once its score is higher.

        Args:
            threshold: By default the probe's own, which was set on whole texts.
        """
        settings = self._settings
        if len(settings.classes) > 2 or (threshold is None and settings.threshold is None):
            raise InputError("stop_above needs a probe of two classes, or a number's threshold.")
        limit = threshold if threshold is not None else probability_of(settings.threshold or 0)

        def has_passed(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            for row in np.flatnonzero(self.scores > limit).tolist():
                self._stopped.setdefault(row, self._ids.shape[1])
            return ids.new_tensor([row in self._stopped for row in range(len(ids))]).bool()

        return StoppingCriteriaList([has_passed])

    def __enter__(self) -> Self:
        self._hooks.enter_context(self._model.layers.hook(self._settings.layer, self._keep))
        begin = self._generator.register_forward_pre_hook(self._begin, with_kwargs=True)
        self._hooks.enter_context(begin)
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def _begin(self, _: Any, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        """Tell a prompt from the next step of a reply, with a cache or without."""
        if is_reading.get():
            return
        if (ids := given[0] if given else named.get("input_ids")) is None:
            raise InputError(_ONE_AT_A_TIME.format("embeddings that are given in their place"))
        ids, cache = ids.cpu(), next((v for v in named.values() if isinstance(v, Cache)), None)
        if cache is not None and "reorder_cache" not in vars(cache):
            vars(cache)["reorder_cache"] = _refuse_beams  # the only sign of beam search
            self._hooks.callback(delattr, cache, "reorder_cache")
        if past := int(cache.get_seq_length()) if cache is not None else 0:
            if (len(ids), past, ids.shape[1]) != (*self._ids.shape, 1):
                raise InputError(_ONE_AT_A_TIME.format("a draft model, or a prompt in pieces"))
            self._ids, self._new_tokens = torch.cat([self._ids, ids], 1), 1
        elif cache is None and self._states and ids[:, :-1].equal(self._ids):
            self._ids, self._new_tokens = ids, 1
        else:
            self._ids, self._new_tokens, self._states, self._stopped = ids, ids.shape[1], [], {}
            self._in_prompt = self._pooled_in(ids, named.get("attention_mask"))

    def _pooled_in(self, ids: Tensor, mask: Any) -> Tensor:
        if isinstance(mask, Tensor) and mask.shape == ids.shape:
            pooled = mask.cpu().bool().clone()
        else:  # a static cache comes with a mask of another shape
            padding = self._model.tokenizer.pad_token_id
            pooled = (ids != (-1 if padding is None or mask is None else padding)).cumsum(1) > 0
        if self._settings.pooling not in ("first", "last"):
            for own, row in zip(pooled, ids, strict=True):
                own[own.clone()] = torch.tensor(self._encoder.pooled_in_prompt(row[own].numpy()))
        for text in self._encoder.notes("The watched prompts", len(ids), []):
            if self._may_note:
                note(text)
            self._may_note = False
        return pooled

    def _keep(self, state: Tensor) -> None:
        if self._new_tokens:
            self._states.append(state.detach()[:, -self._new_tokens :].clone())
            self._new_tokens = 0

    def _seen(self) -> Tensor:
        if not self._states:
            raise InputError("Nothing has been generated yet. Call generate inside the `with`.")
        self._states = [torch.cat(self._states, 1)]
        if self._readout.mean.device != self._states[0].device:
            self._readout = self._readout.to(self._states[0].device)
        return self._states[0]

    def _in_reply(self) -> Tensor:
        start = self._in_prompt.shape[1]
        ids = self._ids[:, start:]
        is_live = torch.isin(ids, ids.new_tensor(self._ends)).cumsum(1) == 0
        for row, length in self._stopped.items():
            is_live[row, length - start :] = False
        return is_live & ~torch.isin(ids, ids.new_tensor(self._encoder.special))

    def _scored(self, outputs: Tensor) -> Floats:
        return scores_of(self._settings, outputs.cpu().double().numpy())


def probability_of(odds: float) -> float:
    """From log odds."""
    return float(probabilities(np.array([0, odds]))[1])


def _refuse_beams(*_: Any) -> None:
    raise InputError(_ONE_AT_A_TIME.format("beam search"))
