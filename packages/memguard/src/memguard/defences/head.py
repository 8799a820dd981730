"""Token probabilities from a model's last hidden states, with logits for a slice at a time.

Shapes: B rows, T tokens, N wanted tokens, D hidden width, V vocabulary.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from memguard.attacks.language_model import Transform, core_model, find_transform, in_eval_mode
from memguard.precision import autocast_now

_LOGITS_AT_ONCE = 1 << 24
_MIN_SLICE = 256


class Hidden(NamedTuple):
    states: Tensor  # (B, T, D)
    # Of the pass that made them: the head is applied once that has ended.
    autocast: torch.dtype | None


class Head:
    """The output layer, with whatever scaling or capping the model puts after it."""

    def __init__(self, model: Any) -> None:
        core = core_model(model)
        self._model, self._body = model, core.get_decoder()
        self._layer = core.get_output_embeddings()
        self._transform: Transform = lambda logits: logits

    @classmethod
    def of(cls, model: Any) -> "Head | None":
        """None unless it gives the very logits that the model does."""
        head = cls(model)
        if head._layer is None or (transform := head._find_transform()) is None:
            return None
        head._transform = transform
        return head

    @contextmanager
    def listening(self) -> Iterator[list[Hidden]]:
        """Collects the hidden states of the forward passes made inside."""
        heard: list[Hidden] = []

        def keep(body: object, inputs: object, output: Any) -> None:
            heard.append(Hidden(output[0], autocast_now(output[0].device)))

        with self._body.register_forward_hook(keep):
            yield heard

    def read(self, ids: Tensor, mask: Tensor) -> Hidden:
        """A forward pass in which the model's own call of its head gets no position."""
        starved = self._layer.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, :0],))
        with starved, self.listening() as heard:
            self._model(input_ids=ids, attention_mask=mask, use_cache=False)
        return heard[0]

    def log_probs(self, hidden: Hidden, ids: Tensor, wanted: Tensor) -> Tensor:
        """(B, T - 1): of each wanted token after a row's first, and 0 for the others.

        The backward pass makes each slice's logits again, so none are kept for it.
        """
        states = hidden.states
        wanted = wanted[:, 1:].to(states.device)
        targets = ids[:, 1:].to(states.device)[wanted]

        def of_slice(part: Tensor, tokens: Tensor) -> Tensor:
            logits = self._transform(self._apply(part, hidden.autocast)).float()  # (N, V)
            found = logits.log_softmax(-1).gather(1, tokens.to(logits.device)[:, None])
            return found[:, 0].to(states.device)

        size = max(_LOGITS_AT_ONCE // self._model.config.get_text_config().vocab_size, _MIN_SLICE)
        slices = zip(states[:, :-1][wanted].split(size), targets.split(size), strict=True)
        found = torch.cat([checkpoint(of_slice, *pair, use_reentrant=False) for pair in slices])
        return found.new_zeros(wanted.shape).masked_scatter(wanted, found)

    def _apply(self, states: Tensor, autocast: torch.dtype | None) -> Tensor:
        if self._layer.weight.is_floating_point():
            states = states.to(self._layer.weight.dtype)
        with torch.autocast(states.device.type, autocast, enabled=autocast is not None):
            raw: Tensor = self._layer(states)
        return raw

    def _find_transform(self) -> Transform | None:
        device = self._model.get_input_embeddings().weight.device
        width = getattr(self._layer, "in_features", self._layer.weight.shape[-1])
        with in_eval_mode(self._model), self.listening() as heard:
            ids = torch.arange(1, 9, device=device)[None]
            logits = self._model(input_ids=ids, use_cache=False).logits
            if len(heard) != 1 or heard[0].states.shape[-1] != width:
                return None
            return find_transform(self._apply(*heard[0]), logits, self._model.config)
