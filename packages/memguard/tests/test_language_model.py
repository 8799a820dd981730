"""memguard's own forward passes: alike in any batch, as training's, and with no trace left."""

import random

import lightning
import numpy as np
import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from memguard_kit import VOCABULARY, argmax_loop, collate, make_model, make_trainer, mostly_slow
from memguard_updates import ROWS, TOKENIZER, guard_of, protect_loss
from memguard_wrappers import LLAMA_4_TEXT, make_wrapper

import memguard
from memguard.attacks.beam import Search, run_searches
from memguard.attacks.decoding import Continuation, Passage, run_passages
from memguard.attacks.language_model import evaluating
from memguard.attacks.prompts import Extraction
from memguard.data.loaders import isolated_rng
from memguard.defences.log_probs import Head, sequence_log_probs

SWITCH = 24
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": SWITCH,
    "factor": 8.0,
    "short_factor": [1.0] * 8,
    "long_factor": [8.0] * 8,
}
LENGTHS = [9, 15, SWITCH - 1, SWITCH, SWITCH + 1, SWITCH + 2, 40, 70]
WATCHING = memguard.MonitorSettings(every=1)


def after_an_image():
    model = make_wrapper("qwen3_vl")
    for weight in model.parameters():
        weight.data *= 10 if weight.ndim == 2 else 1
    model.model.rope_deltas = torch.tensor([[-7]])
    return model


MODELS = {
    "longrope": lambda: make_model("llama", initializer_range=0.3, rope_parameters=dict(LONG_ROPE)),
    "llama4": lambda: make_model(
        "llama4_text", initializer_range=0.3, floor_scale=SWITCH, attn_scale=3.0, **LLAMA_4_TEXT
    ),
    "qwen3_vl": after_an_image,
}


def rows_of(lengths):
    rng = random.Random(0)
    return [rng.choices(range(1, VOCABULARY), k=length) for length in lengths]


@torch.no_grad()
def log_probs_after(model, prompt):
    return model(input_ids=torch.tensor([prompt]), use_cache=False).logits[0, -1].log_softmax(-1)


@pytest.mark.parametrize("kind", mostly_slow(MODELS))
def test_each_prediction_is_that_of_its_prompt_alone(kind):
    model, rows = MODELS[kind]().eval(), rows_of(LENGTHS)
    passages = [
        Passage(
            np.array(ids),
            np.arange(len(ids)) > 0,
            [Continuation(cut, [0] * 6) for cut in {3, len(ids) // 2, len(ids) - 1}],
        )
        for ids in rows
    ]
    with evaluating(model) as reader:
        for some in (passages, passages[-1:]):
            run_passages(reader, some, batch_tokens=4096, in_full=True, sampling=Extraction())
    for ids, passage in zip(rows, passages, strict=True):
        alone = [log_probs_after(model, ids[:at])[ids[at]].item() for at in range(1, len(ids))]
        assert passage.scores.log_probs[1:] == pytest.approx(alone, abs=1e-3)
        for job in passage.continuations:
            assert job.generated == argmax_loop(model, ids[: job.cut], 6)


@pytest.mark.parametrize("kind", mostly_slow(MODELS))
def test_each_search_is_that_of_its_prompt_alone(kind):
    model = MODELS[kind]().eval()
    searches = [
        Search(np.array(ids), np.array(argmax_loop(model, ids, 6))) for ids in rows_of(LENGTHS)
    ]
    with evaluating(model) as reader:
        for some in (searches, searches[-1:]):
            run_searches(reader, some, width=1, batch_tokens=4096)
    assert all(search.found for search in searches)


@pytest.mark.parametrize("rope", [LONG_ROPE, {"rope_type": "dynamic", "factor": 4.0}])
def test_base_probabilities_are_those_of_each_document_alone(rope):
    def fresh():
        settings = {"max_position_embeddings": 32, "rope_parameters": {"rope_theta": 1e4} | rope}
        return make_model("llama", initializer_range=0.3, **settings).eval()

    rows = rows_of(LENGTHS)
    found = sequence_log_probs(model := fresh(), Head.of(model), list(map(np.array, rows)))
    for ids, values in zip(map(torch.tensor, rows), found, strict=True):
        alone = fresh()(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        assert values == pytest.approx(alone[:, 0].tolist(), abs=1e-3)


class Kernelised(transformers.LlamaForCausalLM):
    """transformers picks hub kernels in train(), and those for inference have no gradient."""

    def train(self, mode=True):
        self.has_gradients = mode
        return super().train(mode)


@pytest.mark.parametrize("with_adapter", [False, True])
def test_modes_are_restored_through_train(with_adapter):
    model = core = Kernelised(make_model("llama").config)
    if with_adapter:
        model = peft.get_peft_model(core, peft.LoraConfig(target_modules=["q_proj"]))
    model.train()
    core.model.layers[0].eval()
    core.model.layers[0].mlp.train()
    modes = [module.training for module in model.modules()]
    memguard.audit(model, None, ROWS[:2])
    assert core.has_gradients
    assert [module.training for module in model.modules()] == modes


@pytest.fixture
def watched():
    """A model, and whether each pass of it, or of a copy, was under autocast."""
    model, passes = make_model("llama").train(), []
    layer = model.model.layers[0]
    layer.register_forward_pre_hook(lambda *_: passes.append(torch.is_autocast_enabled("cpu")))
    AcceleratorState._reset_state(reset_partial_state=True)
    yield model, passes
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.slow
@pytest.mark.parametrize("is_mixed", [True, False])
@pytest.mark.parametrize("base", ["cache", "copy", "adapter"])
def test_a_trainers_autocast(watched, base, is_mixed, tmp_path):
    model, passes = watched
    if base == "adapter":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    trainer = make_trainer(model, ROWS, tmp_path, [], bf16=is_mixed, max_steps=2)
    protect_loss(trainer, base=base, monitor=memguard.MemGuardCallback(every=1)).train()
    assert set(passes) == {is_mixed}


def loader():
    return torch.utils.data.DataLoader(ROWS, 8, collate_fn=collate)


def test_a_loops_own_autocast(watched):
    model, passes = watched
    with torch.autocast("cpu", torch.bfloat16):
        guard = guard_of(model, loader(), monitor=WATCHING, steps=1)
        loss = guard.loss(model, collate(ROWS))
    loss.backward()
    guard.step()
    guard.load_state_dict(guard.state_dict())
    assert set(passes) == {True}
    assert all(weight.grad is not None for weight in model.parameters())


def test_accelerates_autocast(watched):
    model, passes = watched
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    guard = guard_of(model, loader(), base="copy", monitor=WATCHING, steps=1)
    guard.loss(model, collate(ROWS))
    guard.step()
    assert set(passes) == {True}


@pytest.mark.slow
def test_lightnings_autocast(watched):
    model, passes = watched
    guard = memguard.LightningGuard(model, loader(), tokenizer=TOKENIZER, monitor=WATCHING)

    class Tuner(lightning.LightningModule):
        def training_step(self, batch):
            return guard.loss(model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(model.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(
        accelerator="cpu", precision="bf16-mixed", max_steps=2, callbacks=[guard], **quiet
    ).fit(Tuner(), loader())
    assert set(passes) == {True}


def test_no_gpu_generator_is_seeded(monkeypatch, tmp_path):
    """torch.manual_seed would seed them all, and fork_rng([]) would restore none."""
    model, seeds = make_model("llama").train(), []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    before = torch.get_rng_state()
    with isolated_rng(1):
        torch.rand(1)
    assert torch.equal(torch.get_rng_state(), before)
    guard = guard_of(model, loader(), goldfish=True, monitor=WATCHING, steps=1)
    guard.loss(model, collate(ROWS))
    guard.step()
    memguard.audit(model, None, ROWS[:2])
    assert seeds == []
    with torch.random.fork_rng([]):
        torch.manual_seed(7)
    assert seeds == [7]
