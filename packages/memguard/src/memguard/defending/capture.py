"""The token probabilities of a training step, taken from the forward pass that it makes anyway.

Shapes: B rows, T tokens, V vocabulary.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from memguard.data.token_rows import IGNORED_LABEL
from memguard.errors import InputError
from memguard.method.language_model import core_model


class Capture:
    def __init__(self, labels: Tensor) -> None:
        self._labels = labels
        self._found: Tensor | None = None

    @property
    def log_probs(self) -> Tensor:
        """(B, T), lined up with the ids; 0 where the label is ignored."""
        if self._found is None:
            raise InputError(
                "The model's loss hides its token probabilities, as Liger's and other fused "
                "losses do, so the regulariser would do nothing. Switch the fused loss off "
                '(in SFTConfig: loss_type="nll", use_liger_kernel=False), or use Goldfish.'
            )
        return F.pad(self._found, (1, 0))

    def loss_function(
        self, logits: Tensor, labels: Tensor, num_items_in_batch: Any = None, **_: Any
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

    def read_output(self, module: object, inputs: object, output: Any) -> None:
        if self._found is not None:
            return
        if (log_probs := getattr(output, "log_probs", None)) is not None:  # trl's fused head
            self._keep(log_probs)
        elif (logits := getattr(output, "logits", None)) is not None and logits.requires_grad:
            self._keep(-_token_losses(logits, self._labels)[:, :-1])

    def _keep(self, log_probs: Tensor) -> None:
        if self._found is None and log_probs.requires_grad:
            self._found = log_probs


@contextmanager
def capturing(model: Any, labels: Tensor) -> Iterator[Capture]:
    capture = Capture(labels)
    core = core_model(model)
    with ExitStack() as stack:
        stack.enter_context(model.register_forward_hook(capture.read_output))
        if getattr(core, "loss_function", None) is ForCausalLMLoss:
            stack.callback(setattr, core, "loss_function", ForCausalLMLoss)
            core.loss_function = lambda logits, labels, *_, **rest: capture.loss_function(
                logits, labels, **rest
            )
        yield capture


def _token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """(B, T, V) and (B, T) to the loss of each next token (B, T), without copying the logits."""
    following = F.pad(labels, (0, 1), value=IGNORED_LABEL)[:, 1:].to(logits.device)
    losses = F.cross_entropy(logits.float().flatten(0, 1), following.flatten(), reduction="none")
    return losses.view(following.shape)
