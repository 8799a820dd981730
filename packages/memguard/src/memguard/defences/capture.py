"""The token probabilities of a training step, taken from the forward pass that it makes anyway.

Shapes: B rows, T tokens, V vocabulary.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from memguard._common.errors import InputError
from memguard.attacks.language_model import core_model
from memguard.data.tokens import IGNORED_LABEL
from memguard.defences.batches import Batch
from memguard.defences.head import Head, Hidden

_FUSED_LOSSES = {
    "liger_kernel": "Liger's fused loss",
    "unsloth": "Unsloth's fused loss",
    "cut_cross_entropy": "Cut Cross Entropy",
    "trl": "trl's chunked loss",
}


class Capture:
    """Takes the cheapest source that the pass offers."""

    def __init__(self, model: Any, head: Head | None, batch: Batch) -> None:
        self._model, self._head, self._batch = model, head, batch
        self._found: Tensor | None = None
        self._logits: object = None
        self.hidden: list[Hidden] = []

    def log_probs(self) -> Tensor:
        """(B, T), lined up with the ids. Only those of supervised tokens mean anything."""
        ids, supervised = self._batch.ids, self._batch.supervised
        # Hidden states come before logits, which some loss kernels overwrite with the gradient.
        if self._found is None and self._head and self.hidden:
            self._keep(self._head.log_probs(self.hidden[0], ids, supervised))
        if self._found is None and isinstance(self._logits, Tensor):
            self._keep(-token_losses(self._logits, ids)[:, :-1])
        if self._found is None:
            raise InputError(
                f"{_loss_name(self._model)} hides its token probabilities, and for this model "
                "they cannot be had from the hidden states either, so the regulariser would do "
                "nothing. Switch the fused loss off, or use Goldfish."
            )
        return F.pad(self._found, (1, 0))

    def loss_function(
        self, logits: Tensor, labels: Tensor, num_items_in_batch: Any = None, **_: Any
    ) -> Tensor:
        """The stock loss, token by token: a second softmax would cost a large part of a step."""
        losses = token_losses(logits, labels)
        self._keep(-losses[:, :-1])
        if num_items_in_batch is None:
            num_items_in_batch = (labels[:, 1:] != IGNORED_LABEL).sum()
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(losses.device)
        loss: Tensor = losses.sum() / num_items_in_batch
        return loss

    def read_output(self, module: object, inputs: object, output: Any) -> None:
        if (log_probs := getattr(output, "log_probs", None)) is not None:  # trl's fused head
            self._keep(log_probs)
        self._logits = getattr(output, "logits", None)

    def _keep(self, log_probs: Tensor) -> None:
        if self._found is None and log_probs.requires_grad:
            self._found = log_probs


@contextmanager
def capturing(model: Any, head: Head | None, batch: Batch) -> Iterator[Capture]:
    capture = Capture(model, head, batch)
    core = core_model(model)
    with ExitStack() as stack:
        stack.enter_context(model.register_forward_hook(capture.read_output))
        if head is not None:
            capture.hidden = stack.enter_context(head.listening())
        if getattr(core, "loss_function", None) is ForCausalLMLoss:
            stack.callback(setattr, core, "loss_function", ForCausalLMLoss)
            core.loss_function = lambda logits, labels, *_, **rest: capture.loss_function(
                logits, labels, **rest
            )
        yield capture


def _loss_name(model: Any) -> str:
    """A fused loss replaces the model's `forward`, so that function's home tells whose it is."""
    forward = core_model(model).forward
    homes = [getattr(one, "__module__", None) or "" for one in (forward, inspect.unwrap(forward))]
    names = (name for home in homes for key, name in _FUSED_LOSSES.items() if home.startswith(key))
    return next(names, "The model's loss")


def token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """(B, T, V) and (B, T) to the loss of each next token (B, T), without copying the logits."""
    following = F.pad(labels, (0, 1), value=IGNORED_LABEL)[:, 1:].to(logits.device)
    losses = F.cross_entropy(logits.float().flatten(0, 1), following.flatten(), reduction="none")
    return losses.view(following.shape)
