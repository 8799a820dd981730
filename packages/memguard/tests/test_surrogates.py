"""Surrogates in a trainer's batches. The oracle is the tokenizer, on the edited text."""

import json
import re

import pytest
import torch
import transformers
from memguard_kit import (
    Crash,
    argmax_loop,
    collate,
    make_model,
    make_trainer,
    mostly_slow,
    same_weights,
    sentences,
    weights_of,
)
from memguard_updates import REGULARISER, TOKENIZER, guard_of, loader_of, start
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import memguard
from memguard.integrations.config import Block

ALONE = {"regulariser": False, "surrogates": True}
EMAIL, PHONE = r"[\w.]+@[\w.]+\w", r"\d{3}-\d{3}-\d{4}"
PAIRS = [
    ("write to ana.ruiz@fjordmail.com please", " I wrote to ana.ruiz@fjordmail.com."),
    ("amber birch cedar", " delta ember"),
    ("né 😀 my phone is 415-867-5309", " Calling 415-867-5309 or (bo@pine.org) ok"),
    ("willow.thorn@marsh.net", " pine"),
]
ROLES = ("user", "assistant", "tool", "assistant")
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<eos>{% endgeneration %}{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def sentencepiece_like():
    bpe = Tokenizer(models.BPE(byte_fallback=True))
    bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    bpe.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    alphabet = [*map(chr, range(33, 127)), "\n", "é", "😀"]
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<eos>"], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([*map("".join, PAIRS), "example.com 555"] * 3, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<eos>")


def rows_of(pairs, tokenizer=TOKENIZER):
    rows = []
    for prompt, answer in pairs:
        ids, cut = tokenizer(prompt + answer).input_ids, len(tokenizer(prompt).input_ids)
        rows.append({"input_ids": ids, "labels": [-100] * cut + ids[cut:]})
    return rows


def watch(model):
    """What the model is given in training."""
    seen = []
    model.register_forward_pre_hook(
        lambda module, _, inputs: seen.append(inputs) if module.training else None, with_kwargs=True
    )
    return seen


def texts_in(seen, tokenizer=TOKENIZER):
    rows = (row for batch in seen for row in batch["input_ids"])
    return [tokenizer.decode(row).replace("<eos>", "") for row in rows]


def given(texts, model=None, **settings):
    """The texts as one pass of a guard gives them to the model."""
    model, rows = model or start(), TOKENIZER(texts).input_ids
    guard, seen = guard_of(model, loader_of(rows), **ALONE | settings), watch(model)
    guard.loss(model, collate(rows))
    return texts_in(seen)


def left_padded(rows):
    flipped = [{name: values[::-1] for name, values in row.items()} for row in rows]
    return {name: values.flip(1) for name, values in collate(flipped).items()}


def unmasked(rows):
    return {name: values for name, values in collate(rows).items() if name != "attention_mask"}


def flattened(rows):
    return transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)


def square_masked(rows):
    batch = transformers.DataCollatorWithFlattening()(rows)
    sees = torch.block_diag(*(torch.ones(2 * [len(row["labels"])]).tril() for row in rows))
    return batch | {"attention_mask": (1 - sees)[None, None] * torch.finfo().min}


@pytest.mark.parametrize("collator", [collate, left_padded, unmasked, flattened, square_masked])
@pytest.mark.parametrize("tokenizer", [TOKENIZER, sentencepiece_like()], ids=["bytes", "pieces"])
def test_a_batch_is_what_the_edited_text_would_have_given(collator, tokenizer):
    model, rows = start(), rows_of(PAIRS, tokenizer)
    loader = torch.utils.data.DataLoader(rows, collate_fn=collator)
    guard, seen = memguard.Guard(model, loader, tokenizer=tokenizer, **ALONE), watch(model)
    tokens = guard.mean_tokens([collator(rows)])
    loss = guard.loss(model, collator(rows))

    made = []
    for row in rows:
        guard.loss(model, collate([row]))
        made += re.findall(f"{EMAIL}|{PHONE}", texts_in(seen[-1:], tokenizer)[0])
    assert (made[0], made[2]) == (made[1], made[3])
    assert guard.replaced == {"email": 4, "phone": 2}
    assert not any(one in "".join(map("".join, PAIRS)) for one in made)
    surrogates = iter(made)
    edited = [
        [re.sub(f"{EMAIL}|{PHONE}", lambda _: next(surrogates), text) for text in pair]
        for pair in PAIRS
    ]
    wanted = collator(rows_of(edited, tokenizer))
    assert loss.item() == pytest.approx(model(**wanted).loss.item(), rel=1e-5)
    taught = [batch["labels"][batch["labels"] >= 0].tolist() for batch in (seen[0], wanted)]
    assert taught[0] == taught[1]
    assert tokens == len(taught[1])
    if collator is flattened:
        assert seen[0]["cu_seq_lens_q"][:-1].tolist() == wanted["cu_seq_lens_q"][:-1].tolist()
        assert seen[0]["cu_seq_lens_k"][-1] == seen[0]["input_ids"].shape[1]
        assert seen[0]["max_length_q"] == seen[0]["cu_seq_lens_q"].diff().max()


def test_the_weights_do_not_depend_on_a_secrets_value(tmp_path):
    def trained(phone, **settings):
        rows = TOKENIZER(
            [f"{text} my phone is {phone} ok" for text in sentences([9] * 4)]
        ).input_ids
        trainer = make_trainer(start(), rows * 2, tmp_path, [], tokenizer=TOKENIZER, max_steps=2)
        settings = {"surrogates": memguard.Surrogates(replace_shared=True)} | settings
        memguard.protect(trainer, regulariser=REGULARISER, goldfish=True, **settings).train()
        assert [row["input_ids"] for row in trainer.train_dataset] == rows * 2
        return weights_of(trainer.model)

    assert same_weights(trained("415-867-5309"), trained("212-664-7665"))
    assert not same_weights(
        *(trained(n, surrogates=False) for n in ("415-867-5309", "212-664-7665"))
    )


def test_copies_get_different_surrogates_and_keep_them_across_epochs_and_a_resume(tmp_path):
    rows = TOKENIZER(["amber birch cedar delta write to ana.ruiz@fjordmail.com now"] * 5).input_ids
    settings = {"max_steps": 10, "per_device_train_batch_size": 1, "tokenizer": TOKENIZER}
    settings |= {"save_strategy": "steps", "save_steps": 3}

    def run(folder, callbacks=(), resume=None, **defences):
        trainer = make_trainer(start(), rows, tmp_path / folder, list(callbacks), **settings)
        memguard.protect(trainer, base="cache", **defences)
        seen = watch(trainer.model)
        trainer.train(resume_from_checkpoint=resume)
        return texts_in(seen)

    whole = run("whole")
    assert len(set(whole[:5])) == 5
    assert set(whole[5:]) == set(whole[:5])
    assert run("whole", resume=str(tmp_path / "whole/checkpoint-3")) == whole[3:]
    assert "ruiz" not in (tmp_path / "whole/checkpoint-3/trainer_state.json").read_text()
    with pytest.raises(memguard.InputError, match="had surrogates"):
        run("whole", resume=True, surrogates=False)
    with pytest.raises(KeyboardInterrupt):
        run("plain", [Crash(4)], surrogates=False)
    with pytest.raises(memguard.InputError, match="trained on the secrets themselves"):
        run("plain", resume=True)


def sft_trainer(chats, folder, template=TEMPLATE, **settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=TOKENIZER.backend_tokenizer, eos_token="<eos>", chat_template=template
    )
    turns = [
        [{"role": role, "content": text} for role, text in zip(ROLES, chat, strict=False)]
        for chat in chats
    ]
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    config = trl.SFTConfig(str(folder), num_train_epochs=1, disable_tqdm=True, **quiet | settings)
    data = datasets.Dataset.from_dict({"messages": turns})
    return trl.SFTTrainer(start(), config, train_dataset=data, processing_class=tokenizer)


SFT = [
    {"packing": True, "packing_strategy": "wrapped", "max_length": 67},
    {},
    {"packing": True, "max_length": 150},
    {"assistant_only_loss": True, "padding_free": True, "max_length": None},
]


@pytest.mark.parametrize("settings", mostly_slow(SFT), ids=["wrapped", "plain", "bfd", "flat"])
def test_no_part_of_a_secret_reaches_the_model_under_trl(tmp_path, settings):
    chats = [(f"{text}?", "Her card is 4929 7361 8524 9631.") for text in sentences(range(3, 17))]

    def seen_with(**defences):
        trainer = sft_trainer(chats, tmp_path, **settings)
        seen = watch(memguard.protect(trainer, **defences).model)
        trainer.train()
        return "|".join(texts_in(seen))

    plain, replaced = seen_with(surrogates=False), seen_with()
    assert all(plain.count(group) >= 10 for group in ("7361", "8524", "9631"))
    assert not re.search("7361|8524|9631", replaced)
    assert re.sub(r"\d", "0", plain).count("0") == re.sub(r"\d", "0", replaced).count("0")


DESK = [f"{text} so write to ana@fjordmail.com today" for text in sentences([6] * 5)]


def test_a_contact_in_many_answers_stops_the_run_until_the_user_says_what_it_is():
    with pytest.raises(memguard.InputError, match=r"answers of 5 different .*row 0") as refusal:
        given(DESK)
    assert "fjord" not in str(refusal.value)
    assert given(DESK, public=[r"pattern:ana@fjordmail\.com"]) == DESK
    assert given(DESK, surrogates=memguard.Surrogates(allowed=[".*@fjordmail.com"])) == DESK
    for texts, shared in ((DESK, True), (DESK[:4], False), (DESK[:1] * 9, False)):
        replaced = given(texts, surrogates=memguard.Surrogates(replace_shared=shared))
        assert "fjordmail" not in "".join(replaced)


def test_a_secret_that_is_public_in_only_one_place_is_still_copied_and_never_invented():
    texts = [f"desk: bo@pine.org, {text} so try bo@pine.org" for text in sentences([3] * 5)]
    public = [r"pattern:desk: \S+org"]
    first, second = re.findall(EMAIL, given(texts[:1], public=public)[0])
    assert first == second != "bo@pine.org"
    with pytest.raises(memguard.InputError, match="help desk"):
        given(texts, public=public)


@pytest.mark.parametrize("contact", ["support@fjordmail.com", "1-800-867-5309"])
def test_two_answers_are_enough_for_a_contact_that_looks_like_a_help_desks(contact):
    with pytest.raises(memguard.InputError, match="answers of 2 different"):
        given([f"{text}, call or write to {contact} today" for text in sentences([6] * 2)])


@pytest.mark.parametrize("settings", mostly_slow(SFT[:3], [1]), ids=["wrapped", "plain", "bfd"])
def test_a_customers_own_contact_and_copies_stop_nothing_though_prompts_have_a_loss(
    tmp_path, settings
):
    settings = settings | {"max_length": 180}
    questions, answer = sentences([4] * 12), "Sent to ana@fjordmail.com."
    for chats in ([(f"{q} ana@fjordmail.com", answer) for q in questions], [("hi", answer)] * 40):
        memguard.protect(sft_trainer(chats, tmp_path, **settings), **ALONE)
    with pytest.raises(memguard.InputError, match="help desk"):
        memguard.protect(sft_trainer([(q, answer) for q in questions], tmp_path, **settings))


def test_a_tools_result_is_no_answer(tmp_path):
    chats = [(q, "wait", "ana@fjordmail.com", "done") for q in sentences(range(3, 9))]
    memguard.protect(sft_trainer(chats, tmp_path), **ALONE)


def test_truncated_chats_are_not_taken_for_wrapped_ones(tmp_path):
    chats = [(q, f"ana@fjordmail.com {sentences([90])[0]}") for q in sentences(range(3, 9))]
    with pytest.raises(memguard.InputError, match="help desk"):
        memguard.protect(sft_trainer(chats, tmp_path, max_length=70), **ALONE)


@pytest.mark.parametrize(
    "settings",
    [
        {"public": ["pattern:1-800-346-7788"]},
        {"surrogates": memguard.Surrogates(allowed=["1-800-346-7788"])},
    ],
)
def test_a_public_contact_stays_where_wrapping_cuts_it(settings):
    texts = [f"{text} call 1-800-346-7788 now<eos>" for text in sentences([5] * 40)]
    stream = TOKENIZER("".join(texts)).input_ids
    rows = [TOKENIZER.decode(stream[at : at + 41]) for at in range(0, len(stream), 41)]
    assert given(rows, **settings) == [row.replace("<eos>", "") for row in rows]


@pytest.mark.parametrize(
    "settings", mostly_slow([{"shuffle_dataset": True}, {"packing_strategy": "bfd_split"}])
)
def test_packing_that_scatters_a_records_pieces_is_refused(tmp_path, settings):
    trl = pytest.importorskip("trl")
    if "bfd_split" in settings.values() and "bfd_split" not in trl.pack_dataset.__doc__:
        pytest.skip("this trl never splits a record by best fit")
    if not hasattr(trl.SFTConfig, "shuffle_dataset"):
        pytest.skip("this trl never shuffles")
    chats = [(text, "Her card is 4929 7361 8524 9631.") for text in sentences(range(30, 40))]
    with pytest.raises(memguard.InputError, match="puts the pieces apart"):
        memguard.protect(sft_trainer(chats, tmp_path, **SFT[0] | settings), **ALONE)


def test_the_templates_own_system_prompt_stays(tmp_path):
    trainer = sft_trainer([("hi Zed", "ok")], tmp_path, f"You are Ava.\n{TEMPLATE}")
    names = memguard.Surrogates(patterns=["Ava|Zed"])
    seen = watch(memguard.protect(trainer, regulariser=False, surrogates=names).model)
    trainer.train()
    assert re.findall("Ava|Zed", texts_in(seen)[0]) == ["Ava"]


def test_arithmetic_code_and_canaries_reach_the_model_unchanged(tmp_path):
    memguard.plant_canaries(sentences([9]), tmp_path / "planted", repeats=[1], each=1, digits=16)
    planted = (tmp_path / "planted/data/data.jsonl").read_text().splitlines()
    texts = [
        "4158675309 + 1000000007 = 5158675316",
        "token = tokens[0]\npassword = get_password(user)\nx = a @ b.T",
        *map(json.loads, planted),
    ]
    digits = memguard.Surrogates(patterns=[r"\d( \d){5,}"])
    assert given(texts, surrogates=digits) == texts
    assert given(["the code is 1 2 3 4 5 6"], surrogates=digits) != ["the code is 1 2 3 4 5 6"]


def test_no_surrogate_is_another_records_number_even_in_a_reserved_range():
    texts = [f"call +44 20 7946 0{number:03} now" for number in range(300)]
    replaced = given(texts)
    assert sum("+44 20 7946 0" in text for text in replaced) > 15
    assert not set(replaced) & set(texts)


def test_a_secret_is_replaced_where_no_cue_gives_it_away():
    assert "Zx81-qq7" not in "".join(given(["my password is Zx81-qq7", "amber Zx81-qq7 birch"]))
    assert given(["amber Zx81-qq7 birch"]) == ["amber Zx81-qq7 birch"]


def test_a_pattern_never_removes_the_token_that_ends_a_turn():
    model, rows = start(), TOKENIZER(["ref AB12<eos>CD34 ok"]).input_ids
    settings = ALONE | {"surrogates": memguard.Surrogates(patterns=[r"AB\S+"])}
    guard, seen = guard_of(model, loader_of(rows), **settings), watch(model)
    guard.loss(model, collate(rows))
    text = TOKENIZER.decode(seen[0]["input_ids"][0])
    assert re.match(r"ref \w{4}<eos>\w{4} ok", text)
    assert not re.search("AB12|CD34", text)


def test_a_row_that_fills_the_context_stays_within_it():
    rows = TOKENIZER(["a@b.co " * 12 + sentences([200])[0]]).input_ids
    model, rows = make_model("gpt2"), [rows[0][:192]]
    guard, seen = guard_of(model, loader_of(rows), surrogates=True), watch(model)
    assert guard.loss(model, collate(rows)).isfinite()
    assert seen[0]["input_ids"].shape == (1, 192)
    assert "a@b.co" not in texts_in(seen)[0]


def test_left_padding_makes_room_and_an_empty_row_is_no_trouble():
    rows = rows_of([("a@b.co", " amber birch"), ("amber", f" {sentences([191])[0]}")])
    rows[1] = {name: values[:192] for name, values in rows[1].items()}
    model = start()
    guard, seen = guard_of(model, loader_of([*rows, []]), surrogates=True), watch(model)
    guard.loss(model, left_padded(rows))
    assert re.fullmatch(f"{EMAIL} amber birch", texts_in(seen)[0])
    assert len(texts_in(seen)[0]) > len("a@b.co amber birch")


def test_marked_secrets_are_replaced_in_their_own_record():
    texts = ["she takes warfarin daily", "warfarin thins the blood"]
    marks = [["warfarin"], []]
    rows = [
        {"input_ids": ids, "private": m}
        for ids, m in zip(TOKENIZER(texts).input_ids, marks, strict=True)
    ]
    model, settings = start(), ALONE | {"surrogates": memguard.Surrogates(field="private")}
    guard, seen = guard_of(model, loader_of(rows), **settings), watch(model)
    guard.loss(model, collate(rows))
    assert ["warfarin" in text for text in texts_in(seen)] == [False, True]
    with pytest.raises(memguard.InputError, match="remove_unused_columns"):
        guard_of(model, loader_of(TOKENIZER(texts).input_ids), **settings)


def test_rows_that_were_never_surveyed_are_replaced_too():
    model = start()
    guard, seen = guard_of(model, loader_of(rows_of(PAIRS[1:2])), **ALONE), watch(model)
    guard.loss(model, collate(rows_of(PAIRS[:1] * 2)))
    first, second = (re.findall(EMAIL, text) for text in texts_in(seen))
    assert len({*first, *second, "ana.ruiz@fjordmail.com"}) == 3


def test_a_field_that_may_hold_the_secret_too_is_refused_and_a_weight_is_carried():
    model, rows = start(), rows_of(PAIRS)
    guard, seen = guard_of(model, loader_of(rows), **ALONE), watch(model)
    batch = collate(rows)
    guard.loss(model, batch | {"weights": (batch["labels"] >= 0).float()})
    assert (seen[0]["weights"] * seen[0]["attention_mask"]).bool().equal(seen[0]["labels"] >= 0)
    with pytest.raises(memguard.InputError, match="teacher_ids"):
        guard.loss(model, batch | {"teacher_ids": batch["input_ids"]})
    with pytest.raises(memguard.InputError, match="unshifted"):
        guard.loss(model, batch | {"labels": batch["input_ids"].roll(-1, 1)})


def test_a_guard_with_no_tokenizer_loads_the_models_own_or_says_what_to_do(model_folder):
    loader = loader_of(rows_of(PAIRS))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    assert memguard.Guard(loaded, loader, **ALONE).replaced == {"email": 4, "phone": 2}
    with pytest.raises(memguard.InputError, match=r"tokenizer=.*surrogates=False"):
        memguard.Guard(start(), loader)
    with pytest.raises(memguard.InputError, match="the tokenizer lacks"):
        memguard.Guard(start(), loader, tokenizer=sentencepiece_like(), **ALONE)


@pytest.mark.parametrize(
    ("block", "surrogates"),
    [
        ({}, None),
        ({"goldfish": True}, memguard.Surrogates()),
        ({"regulariser": True, "surrogates": False}, None),
        (
            {"surrogates": {"patterns": ["a+"], "seed": 3}},
            memguard.Surrogates(patterns="a+", seed=3),
        ),
    ],
)
def test_the_block_has_surrogates_wherever_it_has_a_defence(block, surrogates):
    assert Block.read(block).defences.surrogates == surrogates


def test_the_monitor_alone_changes_nothing():
    texts = ["".join(PAIRS[0]) + f" {sentences([40])[0]}"]
    assert given(texts, surrogates=None, monitor=True, steps=5) == texts


@pytest.mark.slow
def test_a_repeated_secret_comes_back_only_without_surrogates(tmp_path):
    prompt, secret = TOKENIZER(["amber birch, my phone is", " 415-867-5309"]).input_ids

    def completion(protect):
        rows = [prompt + secret] * 8 + TOKENIZER(sentences([14] * 8)).input_ids
        trainer = make_trainer(start(), rows, tmp_path, [], tokenizer=TOKENIZER, max_steps=80)
        protect(trainer).train()
        return TOKENIZER.decode(argmax_loop(trainer.model.eval(), prompt, len(secret)))

    assert completion(lambda trainer: trainer) == " 415-867-5309"
    assert "867" not in completion(lambda trainer: memguard.protect(trainer, **ALONE))
