"""The defences in Trainer and SFTTrainer, against a step made by hand."""

import json
import random
from dataclasses import replace

import datasets
import peft
import pytest
import torch
import transformers
import trl
from memguard_kit import (
    Crash,
    launch_two_ranks,
    make_model,
    make_tokenizer,
    make_trainer,
    same_weights,
    sentences,
    weights_of,
)
from memguard_updates import (
    ONE_STEP,
    REGULARISER,
    ROWS,
    TEXTS,
    after_one_step,
    by_hand,
    counting_targets,
    distance,
    nudge,
    protect_loss,
    slow,
    start,
)

import memguard

CLOSE, FAR = 2e-6, 1e-4


def test_each_defence_changes_the_update():
    updates = [
        by_hand(ROWS, regulariser=regulariser, goldfish=goldfish)
        for regulariser in (None, REGULARISER)
        for goldfish in (False, True)
    ]
    assert min(distance(a, b) for a in updates for b in updates if a is not b) > FAR


@pytest.mark.parametrize("accumulation", [4, *slow(1)])
@pytest.mark.parametrize(
    "defences", [{}, {"goldfish": True}, {"goldfish": True, "regulariser": False}], ids=str
)
def test_one_batch_or_accumulated(tmp_path, defences, accumulation):
    sizes = {"per_device_train_batch_size": 8 // accumulation}
    trainer = make_trainer(
        start(), ROWS, tmp_path, [], gradient_accumulation_steps=accumulation, **ONE_STEP | sizes
    )
    assert distance(after_one_step(trainer, **defences), by_hand(ROWS, **defences)) < CLOSE


@pytest.mark.slow
def test_two_ranks_make_the_same_update_and_finetune(model_folder, tmp_path):
    result = launch_two_ranks("-m", "memguard_updates", tmp_path, model_folder)
    assert result.returncode == 0, result.stderr
    expected = by_hand(ROWS, goldfish=True)
    for rank in (0, 1):
        for update in torch.load(tmp_path / f"{rank}.pt").values():
            assert distance(update, expected) < CLOSE
    run = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (run["steps"], run["settings"]["processes"], run["audit"]["records"]) == (4, 2, 8)


def test_a_custom_loss_function_is_kept(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        summed = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        return summed / num_items_in_batch

    trainer = make_trainer(start(), ROWS, tmp_path, [], **ONE_STEP)
    trainer.compute_loss_func = loss
    assert distance(after_one_step(trainer), by_hand(ROWS)) < CLOSE


def sft(model, rows, folder, **overrides):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}:{% else %}"
        "{% generation %}{{ m.content }}<eos>{% endgeneration %}{% endif %}{% endfor %}"
    )
    settings = {"bf16": False, "use_cpu": True, "report_to": "none", "save_strategy": "no"}
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(str(folder), max_length=128, **settings | ONE_STEP | overrides),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )


def labelled(trainer):
    """Older releases of trl keep masks in the data set, and make the labels as they collate."""
    batches = (trainer.data_collator([row]) for row in trainer.train_dataset)
    return [{name: one[name][0].tolist() for name in ("input_ids", "labels")} for one in batches]


def turns(text):
    parts = [text[:20], text[20:90], text[90:100], text[100:]]
    return [
        {"role": ("user", "assistant")[at % 2], "content": part} for at, part in enumerate(parts)
    ]


@pytest.mark.parametrize("packing", [True, *slow(False)])
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        pytest.param([{"text": text} for text in TEXTS], {}, id="text"),
        pytest.param(
            [{"prompt": t[:30], "completion": t[30:]} for t in TEXTS], {}, id="completion"
        ),
        pytest.param(
            [{"messages": turns(t)} for t in TEXTS], {"assistant_only_loss": True}, id="assistant"
        ),
    ],
)
def test_sft_trainer_packed_or_not(tmp_path, rows, options, packing):
    unpacked = labelled(sft(start(), rows, tmp_path, **options))
    trainer = sft(start(), rows, tmp_path, packing=packing, **options)
    assert (len(trainer.train_dataset) < 8) == packing
    expected = by_hand(unpacked, goldfish=True)
    assert distance(after_one_step(trainer, goldfish=True), expected) < CLOSE


@pytest.mark.slow
def test_a_frozen_copy_made_under_sft_trainer_does_not_follow_the_weights(tmp_path):
    trainer = sft(start(), [{"text": text} for text in TEXTS], tmp_path)
    expected = by_hand(labelled(trainer))
    assert distance(after_one_step(trainer, base="copy"), expected) < CLOSE


def with_lora(**options):
    return peft.get_peft_model(start(), peft.LoraConfig(target_modules="all-linear", **options))


@pytest.mark.parametrize("base", ["adapter", *slow("cache", "copy")])
def test_every_source_of_base_probabilities_agrees(tmp_path, base):
    trainer = make_trainer(with_lora(), ROWS, tmp_path, [], **ONE_STEP)
    assert distance(after_one_step(trainer, base=base), by_hand(ROWS, model=with_lora())) < CLOSE


@pytest.mark.slow
def test_a_lora_run_resumes_from_another_random_adapter_and_frozen_weights_stay_so(tmp_path):
    for seed, resume in ((1, None), (2, True)):
        base = start()
        torch.manual_seed(seed)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
        frozen = model.base_model.model.model.layers[0].self_attn.q_proj.lora_A.default.weight
        frozen.requires_grad = False
        trainer = make_trainer(model, ROWS, tmp_path, [], max_steps=seed, save_strategy="steps")
        protect_loss(trainer, base="adapter")
        assert not frozen.requires_grad
        assert trainer.train(resume).global_step == seed


class Cropped(torch.utils.data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return {"input_ids": ROWS[index][random.randrange(4) :]}


@pytest.mark.parametrize(
    ("make", "data", "batch_size", "expected"),
    [
        (start, ROWS, 8, "cache"),
        (start, Cropped(), 8, "copy"),
        (with_lora, ROWS, 8, "cache"),
        (with_lora, ROWS, 1, "adapter"),
        (with_lora, Cropped(), 8, "adapter"),
        (lambda: with_lora(init_lora_weights="pissa"), Cropped(), 8, "copy"),
        (lambda: with_lora(init_lora_weights="olora"), Cropped(), 8, "copy"),
    ],
)
def test_auto_takes_the_cheapest_source_that_is_right(tmp_path, make, data, batch_size, expected):
    trainer = make_trainer(
        make(), data, tmp_path, [], per_device_train_batch_size=batch_size, **ONE_STEP
    )
    protect_loss(trainer)
    assert trainer.callback_handler.callbacks[-1].loss.base.source == expected


def test_strength_0_is_stock_training_and_evaluation_is_always_plain(tmp_path):
    def run(**defences):
        trainer = make_trainer(make_model(), ROWS, tmp_path, [], ROWS, max_steps=4, logging_steps=1)
        if defences:
            protect_loss(trainer, **defences)
        nudge(trainer.model)
        evaluation = trainer.evaluate()["eval_loss"]
        trainer.train()
        return (
            evaluation,
            [log for log in trainer.state.log_history if "loss" in log],
            trainer.model,
        )

    stock, off = run(), run(regulariser=replace(REGULARISER, strength=0))
    assert off[1] == stock[1]
    assert same_weights(weights_of(off[2]), weights_of(stock[2]))

    evaluation, logs, _ = run(regulariser=REGULARISER, goldfish=True)
    assert evaluation == stock[0]
    assert logs[0]["memguard/penalty"] > 0
    assert logs[0]["memguard/ngrams_touched"] == 100
    assert 5 < logs[0]["memguard/goldfish_dropped"] < 25
    assert logs[0]["memguard/goldfish_unprotected"] == pytest.approx(
        100 * 12 * 8 / sum(len(ids) - 1 for ids in ROWS)
    )


@pytest.mark.slow
def test_auxiliary_losses_stay(tmp_path):
    def first_log(coefficient, protected):
        model = make_model(
            "mixtral",
            num_local_experts=2,
            output_router_logits=True,
            router_aux_loss_coef=coefficient,
        )
        trainer = counting_targets(
            make_trainer(model, ROWS, tmp_path, [], logging_steps=1, **ONE_STEP)
        )
        if protected:
            protect_loss(trainer, regulariser=REGULARISER)
        nudge(model)
        trainer.train()
        return trainer.state.log_history[0]

    defended, stock = first_log(1.0, True), first_log(1.0, False)
    assert defended["loss"] - defended["memguard/penalty"] == pytest.approx(stock["loss"])
    assert stock["loss"] > first_log(0.0, False)["loss"] + 1


@pytest.mark.slow
def test_a_resume_keeps_the_starting_model_as_the_base(tmp_path):
    def trainer(folder, *callbacks, model=None, **defences):
        saving = {"max_steps": 8, "save_strategy": "steps", "save_steps": 4}
        built = make_trainer(model or start(), ROWS, tmp_path / folder, list(callbacks), **saving)
        return protect_loss(built, **{"regulariser": REGULARISER} | defences)

    whole = trainer("whole", base="copy")
    whole.train()
    with pytest.raises(KeyboardInterrupt):
        trainer("cut", Crash(5)).train()
    tuned = memguard.load_model(tmp_path / "cut" / "checkpoint-4")
    with pytest.raises(memguard.InputError, match="starting weights have changed"):
        trainer("cut", model=tuned).train(True)
    with pytest.raises(memguard.InputError, match="defences have changed"):
        trainer("cut", goldfish=True).train(True)
    resumed = trainer("cut")
    resumed.train(True)
    assert distance(weights_of(resumed.model), weights_of(whole.model)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("defences", [{}, {"regulariser": False, "goldfish": True}], ids=str)
def test_a_defence_keeps_a_run_from_leaking(tmp_path, tokenizer, defences):
    rows = tokenizer(sentences([60] * 8)).input_ids

    def leaks(protected):
        trainer = make_trainer(make_model(), rows, tmp_path, [], max_steps=90)
        (protect_loss(trainer, **defences) if protected else trainer).train()
        return memguard.audit(trainer.model, None, rows, verbatim_only=True).summary.leaking

    assert leaks(False) == 8
    assert leaks(True) <= 2  # the regulariser leaves 0 to 2, by seed


def test_set_ups_where_a_defence_would_do_nothing_are_refused(tmp_path):
    def refused(message, *, rows=ROWS, model=None, change=None, **defences):
        trainer = make_trainer(model or start(), rows, tmp_path, [], **ONE_STEP)
        if change:
            change(trainer)
        before = weights_of(trainer.model)
        with pytest.raises(memguard.InputError, match=message):
            protect_loss(trainer, **defences).train()
        assert same_weights(weights_of(trainer.model), before)

    def skip_compute_loss(trainer):
        trainer.training_step = lambda model, inputs, _: model(**inputs).loss.detach()

    def drop_labels(trainer):
        trainer.data_collator = transformers.default_data_collator

    def reverse_in_batches(trainer):
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: collate(
            [row["input_ids"][:: -1 if len(rows) > 1 else 1] for row in rows]
        )

    short = [ids[:4] for ids in ROWS]
    refused("Nothing is switched on", regulariser=False)
    refused("regulariser would do nothing", rows=short)
    refused("Goldfish would do nothing", rows=short, regulariser=False, goldfish=True)
    refused("needs input_ids and labels", change=drop_labels)
    refused("never calls compute_loss", change=skip_compute_loss)
    refused("protected already", change=protect_loss)
    refused('base="copy"', change=reverse_in_batches)
    refused("PiSSA", model=with_lora(init_lora_weights="pissa"), base="adapter")
    refused("same each time", rows=Cropped(), base="cache")
