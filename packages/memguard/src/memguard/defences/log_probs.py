"""A model's log-probability of each token: in a pass of our own, or from a training step's.

Shapes: B rows, T tokens, N wanted tokens, D hidden width, V vocabulary.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import ForCausalLMLoss

from memguard._common.errors import InputError
from memguard.attacks.decoding import batched, padded
from memguard.attacks.language_model import (
    Scaling,
    Transform,
    core_model,
    find_transform,
    in_eval_mode,
)
from memguard.data.tokens import IGNORED_LABEL, Ids
from memguard.hf_compat import autocast_now

LogProbs = NDArray[np.float32]

_BATCH_TOKENS = 1024
_LOGITS_AT_ONCE, _MIN_SLICE = 1 << 24, 256
_FUSED_LOSSES = {
    "liger_kernel": "Liger's fused loss",
    "unsloth": "Unsloth's fused loss",
    "cut_cross_entropy": "Cut Cross Entropy",
    "trl": "trl's chunked loss",
}


def sequence_log_probs(model: Any, head: "Head | None", sequences: list[Ids]) -> list[LogProbs]:
    """Of every token after a sequence's first. Without a `head`, whole logits are made.

    Each is read alone, with no cache, so a packed row's neighbours cannot reach it.
    """
    device = model.get_input_embeddings().weight.device
    found: dict[int, LogProbs] = {}
    order, scaling = list(range(len(sequences))), Scaling(model.config)
    with in_eval_mode(model):
        for group in batched(
            order,
            lambda at: len(sequences[at]),
            _BATCH_TOKENS,
            group_of=lambda at: scaling.reading_group(len(sequences[at])),
        ):
            ids, mask = (t.to(device) for t in padded([sequences[at] for at in group]))
            if head is None:
                logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
                table = -_token_losses(logits, ids)
            else:
                table = head.log_probs(head.read(ids, mask), ids, mask.bool())
            for at, row in zip(group, table.cpu().numpy(), strict=True):
                found[at] = row[: len(sequences[at]) - 1].copy()
    if not all(np.isfinite(values).all() for values in found.values()):
        raise InputError("The starting model's probabilities are not finite. Load it in float32.")
    return [found[at] for at in order]


class _Hidden(NamedTuple):
    states: Tensor  # (B, T, D)
    # Of the pass that made them: the head is applied once that has ended.
    autocast: torch.dtype | None


class Head:
    """The output layer with any scale or soft cap after it. It makes logits a slice at a time."""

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
    def recording(self) -> Iterator[list[_Hidden]]:
        """Collects the hidden states of the forward passes made inside."""
        recorded: list[_Hidden] = []

        def keep(body: object, inputs: object, output: Any) -> None:
            recorded.append(_Hidden(output[0], autocast_now(output[0].device.type)))

        with self._body.register_forward_hook(keep):
            yield recorded

    def read(self, ids: Tensor, mask: Tensor) -> _Hidden:
        """A forward pass in which the model's own call of its head gets no position."""
        skipped = self._layer.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, :0],))
        with skipped, self.recording() as recorded:
            self._model(input_ids=ids, attention_mask=mask, use_cache=False)
        return recorded[0]

    def log_probs(self, hidden: _Hidden, ids: Tensor, wanted: Tensor) -> Tensor:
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
        with in_eval_mode(self._model), self.recording() as recorded:
            ids = torch.arange(1, 9, device=device)[None]
            logits = self._model(input_ids=ids, use_cache=False).logits
            if len(recorded) != 1 or recorded[0].states.shape[-1] != width:
                return None
            return find_transform(self._apply(*recorded[0]), logits, self._model.config)


class Capture:
    """The log-probabilities of a training step, from the cheapest source that its pass offers."""

    def __init__(self, model: Any, head: Head | None) -> None:
        self._model, self._head = model, head
        self._found: Tensor | None = None
        self._logits: object = None
        self._hidden: list[_Hidden] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        core = core_model(self._model)
        with ExitStack() as stack:
            stack.enter_context(self._model.register_forward_hook(self._read_output))
            if self._head is not None:
                self._hidden = stack.enter_context(self._head.recording())
            if getattr(core, "loss_function", None) is ForCausalLMLoss:
                stack.callback(setattr, core, "loss_function", ForCausalLMLoss)
                core.loss_function = self._loss
            yield

    def log_probs(self, ids: Tensor, supervised: Tensor) -> Tensor:
        """(B, T), lined up with the ids. Only those of supervised tokens mean anything."""
        # Hidden states come before logits, which some loss kernels overwrite with the gradient.
        if self._found is None and self._head and self._hidden:
            self._keep(self._head.log_probs(self._hidden[0], ids, supervised))
        if self._found is None and isinstance(self._logits, Tensor):
            self._keep(-_token_losses(self._logits, ids)[:, :-1])
        if self._found is None:
            raise InputError(
                f"{_loss_name(self._model)} hides its token probabilities, and for this model "
                "they cannot be had from the hidden states either, so the regulariser would do "
                "nothing. Switch the fused loss off, or use Goldfish."
            )
        return F.pad(self._found, (1, 0))

    def _loss(
        self, logits: Tensor, labels: Tensor, *_: Any, num_items_in_batch: Any = None, **__: Any
    ) -> Tensor:
        """The stock loss, token by token: a second softmax would cost a large part of a step."""
        losses = _token_losses(logits, labels)
        self._keep(-losses[:, :-1])
        if num_items_in_batch is None:
            num_items_in_batch = (labels[:, 1:] != IGNORED_LABEL).sum()
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(losses.device)
        loss: Tensor = losses.sum() / num_items_in_batch
        return loss

    def _read_output(self, module: object, inputs: object, output: Any) -> None:
        if (log_probs := getattr(output, "log_probs", None)) is not None:  # trl's fused head
            self._keep(log_probs)
        self._logits = getattr(output, "logits", None)

    def _keep(self, log_probs: Tensor) -> None:
        if self._found is None and log_probs.requires_grad:
            self._found = log_probs


def _loss_name(model: Any) -> str:
    """A fused loss replaces the model's `forward`, so that function's home tells whose it is."""
    forward = core_model(model).forward
    homes = [getattr(one, "__module__", None) or "" for one in (forward, inspect.unwrap(forward))]
    names = (name for home in homes for key, name in _FUSED_LOSSES.items() if home.startswith(key))
    return next(names, "The model's loss")


def _token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """(B, T, V) and (B, T) to the loss of each next token (B, T), without copying the logits."""
    following = F.pad(labels, (0, 1), value=IGNORED_LABEL)[:, 1:].to(logits.device)
    losses = F.cross_entropy(logits.float().flatten(0, 1), following.flatten(), reduction="none")
    return losses.view(following.shape)
