"""Token probabilities under fused losses and at a large vocabulary."""

import functools
import random
from dataclasses import replace
from types import MethodType

import pytest
import torch
from accelerate.state import AcceleratorState
from memguard_kit import (
    collate,
    make_model,
    make_trainer,
    python,
    same_weights,
    weights_of,
)
from memguard_updates import (
    ONE_STEP,
    REGULARISER,
    ROWS,
    after_one_step,
    by_hand,
    distance,
    guard_of,
    nudge,
    protect_loss,
    slow,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutputWithPast

import memguard
from memguard.defences.log_probs import Head

CLOSE = 2e-6


def fused(model, logits=None):
    """Like the fused losses: given labels, it never calls its head, and returns no logits."""
    stock = model.forward

    def forward(self, input_ids, labels=None, num_items_in_batch=None, **inputs):
        if labels is None:
            return stock(input_ids=input_ids, **inputs)
        hidden = self.model(input_ids, inputs.get("attention_mask"))[0][:, :-1].flatten(0, 1)

        def summed(part, targets):
            scores = part @ self.lm_head.weight.T / getattr(self.config, "logits_scaling", 1)
            if cap := getattr(self.config, "final_logit_softcapping", None):
                scores = cap * torch.tanh(scores / cap)
            return torch.nn.functional.cross_entropy(scores, targets, reduction="sum")

        targets = labels[:, 1:].flatten()
        parts = zip(hidden.split(64), targets.split(64), strict=True)
        total = sum(checkpoint(summed, *part, use_reentrant=False) for part in parts)
        return CausalLMOutputWithPast(loss=total / (targets != -100).sum(), logits=logits)

    forward.__module__ = "unsloth.models.llama"
    model.forward = MethodType(forward, model)
    return model


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *slow(("llama", {}), ("granite", {"logits_scaling": 4.0})),
        ("gemma2", {"final_logit_softcapping": 0.5, "head_dim": 16}),
    ],
)
def test_the_regulariser_makes_the_update_under_a_fused_loss(tmp_path, architecture, options):
    make = functools.partial(make_model, architecture, **options)
    # Unsloth puts an object of its own where the logits would be.
    trainer = make_trainer(fused(make(), logits=object()), ROWS, tmp_path, [], **ONE_STEP)
    update = after_one_step(trainer, goldfish=True)
    assert distance(update, by_hand(ROWS, model=make(), goldfish=True)) < CLOSE


@pytest.mark.slow
def test_under_mixed_precision_a_fused_loss_gives_the_same_penalty(tmp_path):
    def penalty(model):
        trainer = make_trainer(model, ROWS, tmp_path, [], bf16=True, logging_steps=1, **ONE_STEP)
        after_one_step(trainer)
        return trainer.state.log_history[0]["memguard/penalty"]

    try:
        assert penalty(fused(make_model("llama"))) == pytest.approx(penalty(make_model("llama")))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    "architecture", ["gpt2", "gpt_neox", "opt", "bloom", "qwen3", "cohere", "mamba"]
)
def test_hidden_states_give_the_models_own_probabilities(architecture):
    model, batch = make_model(architecture).eval(), collate(ROWS[:2])
    ids, mask = batch["input_ids"], batch["attention_mask"]
    own = model(ids, attention_mask=mask).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])
    head = Head.of(model)
    found = head.log_probs(head.read(ids, mask), ids, mask.bool())
    torch.testing.assert_close(found, own[..., 0] * mask[:, 1:])


def with_odd_logits(model):
    def shift(module, inputs, output):
        if output.logits is not None:
            output.logits = output.logits + torch.linspace(0, 1, output.logits.shape[-1])

    model.register_forward_hook(shift)
    return model


def test_a_fused_loss_whose_logits_cannot_be_made_again_is_refused_by_name(tmp_path):
    model = with_odd_logits(fused(make_model("llama")))
    trainer, before = make_trainer(model, ROWS, tmp_path, [], **ONE_STEP), weights_of(model)
    with pytest.raises(memguard.InputError, match="Unsloth's fused loss hides"):
        protect_loss(trainer).train()
    assert same_weights(weights_of(model), before)


def test_such_a_models_own_logits_serve_where_it_returns_them(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, targets)

    trainer = make_trainer(with_odd_logits(make_model("llama")), ROWS, tmp_path, [], **ONE_STEP)
    trainer.compute_loss_func = loss
    expected = by_hand(ROWS, model=with_odd_logits(make_model("llama")))
    assert distance(after_one_step(trainer), expected) < CLOSE


@pytest.mark.slow
def test_ligers_own_fused_loss(tmp_path):
    """In another process: Liger patches transformers, and Triton must be told to interpret."""
    pytest.importorskip("liger_kernel")
    result = python("-m", "memguard_liger", tmp_path, TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stderr


class Largest(TorchDispatchMode):
    """The most numbers in any one tensor that is made inside."""

    numbers = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.numbers = max([self.numbers, *sizes])
        return result


@pytest.mark.slow
def test_no_long_records_logits_are_held_at_a_vocabulary_of_150_000():
    vocabulary, tokens = 150_000, 600
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "max_position_embeddings": tokens}
    model = fused(make_model("llama", vocab_size=vocabulary, **sizes))
    rows = [random.Random(0).choices(range(1, vocabulary), k=tokens)]
    loader = torch.utils.data.DataLoader(rows, collate_fn=collate)
    options = {"regulariser": replace(REGULARISER, threshold=0), "monitor": True, "steps": 1}

    with Largest() as guarded:
        guard = guard_of(model, loader, goldfish=True, surrogates=False, **options)
        nudge(model)
        guard.loss(model, collate(rows)).backward()
        guard.step()
    with Largest() as plain, torch.no_grad():
        model(input_ids=torch.tensor(rows))

    assert guard.outcome.passed
    assert guard.take_metrics()["memguard/penalty"] > 0
    assert guarded.numbers <= 256 * vocabulary
    assert plain.numbers == tokens * vocabulary


def test_the_regulariser_keeps_no_more_logits_for_the_backward_pass_than_the_loss_does():
    def kept(model, guarded):
        loader, saved = torch.utils.data.DataLoader(ROWS, collate_fn=collate), {}
        guard = guard_of(model, loader, regulariser=REGULARISER)

        def note(tensor):
            if tensor.shape[-1:] == (model.config.vocab_size,) and tensor.shape[0] != 64:
                saved[tensor.data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            guard.loss(model, collate(ROWS)) if guarded else model(**collate(ROWS))
        return len(saved)

    assert kept(make_model("llama"), True) == kept(make_model("llama"), False) == 1
    assert kept(fused(make_model("llama")), True) == 0
