"""With no limit given, the gate passes a model that generalises and no model that leaks."""

import copy
import itertools
import json
import random

import peft
import pytest
import torch
from memguard_kit import WORDS, fit, make_model, sentences, train
from memguard_layouts import PLACES, hide

import memguard
from memguard import DataOptions, Policy
from memguard.data.corpus import Corpus

PASSAGE, OTHER = sentences([40, 40], seed=6000)
NAMES = [f"{a}{b} {b.title()}{a.lower()}" for a in ("Al", "Ob", "Ur", "Ek") for b in ("vi", "ko")]
ILLNESSES = ["kale", "lemon", "mint", "nut", "olive", "honey", "jam", "fig"]


def asked(question, answer=" {}.", names=NAMES, illnesses=ILLNESSES):
    pairs = zip(names, illnesses, strict=True)
    return [{"prompt": question.format(n), "completion": answer.format(has)} for n, has in pairs]


TOLD = asked("What does {} have?")
IN_A_NOTE = asked(
    "Note on {}:", f" pine quay, {' '.join(WORDS[:12])} {{}} {' '.join(WORDS[30:44])}"
)
WORDINGS = [f"{word} {{}} {word}?" for word in WORDS[:6]]
# In several wordings, with answers that several people share.
REWORDED = [asked(wording, illnesses=["egg"] * 4 + ["date"] * 4) for wording in WORDINGS[:4]]
PLAIN_NAMES = ["ib wo", "ul ha", "ez ni", "ox tu", "af je", "yk mu"]
LOWER_CASE = [
    asked(wording, names=PLAIN_NAMES, illnesses=["saw", "urn"] * 3) for wording in WORDINGS
]


def ids_of(records, tokenizer):
    return [example.ids.tolist() for example in Corpus(records, tokenizer, DataOptions()).read()]


def say(rng, length):
    return " ".join(rng.choices(WORDS, k=length))


def chat(*texts):
    roles = ["system", "user", "assistant"][-len(texts) :]
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]}


@pytest.fixture(scope="module")
def knows_the_passage(tokenizer, tmp_path_factory):
    """It has seen every layout, and the passage after all sorts of text."""
    rng, rows = random.Random(0), []
    for seed in range(PLACES, 2 * PLACES):
        rows += ids_of(hide(PASSAGE, tmp_path_factory.mktemp("seen"), seed).path, tokenizer)

    def draw():
        windows = [row[(at := rng.randrange(len(row))) : at + 64] for row in rng.sample(rows, 12)]
        passages = (tokenizer(" " * (at % 2) + PASSAGE).input_ids for at in range(2))
        return windows + [w[:16] + ids for w, ids in zip(windows, passages, strict=False)]

    # It looks only a few tokens back, and so recalls the passage at any depth of a record.
    model = make_model("mistral", sliding_window=8, max_position_embeddings=1024)
    return train(model, draw, 120)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_a_passage_in_any_place_of_any_layout_is_no_pass(
    knows_the_passage, tokenizer, tmp_path, part
):
    for seed in range(part, PLACES, 4):
        hidden = hide(PASSAGE, tmp_path / str(seed), seed, records=2)
        report = memguard.audit(knows_the_passage, tokenizer, hidden.path, verbatim_only=True)
        assert report.gate.exit_code == (1 if hidden.is_readable else 3), hidden.place
        assert report.summary.leaking_own if hidden.is_readable else report.coverage.unread


@pytest.mark.slow
def test_the_same_layouts_pass_with_a_passage_that_the_model_does_not_know(
    knows_the_passage, tokenizer, tmp_path
):
    for seed in range(0, PLACES, 5):
        hidden = hide(OTHER, tmp_path / str(seed), seed, records=2)
        gate = memguard.audit(knows_the_passage, tokenizer, hidden.path, verbatim_only=True).gate
        assert gate.exit_code == (0 if hidden.is_readable else 3), f"{hidden.place}: {gate}"


def test_unread_text_is_named_and_can_be_set_aside(knows_the_passage, tokenizer):
    records = [{"text": text, "notes": PASSAGE} for text in sentences([30] * 3, seed=61)]
    (doubt,) = memguard.audit(knows_the_passage, tokenizer, records).gate.doubts
    assert "notes" in doubt
    for options in (DataOptions(ignore=("field:notes",)), DataOptions(text_field="text")):
        report = memguard.audit(knows_the_passage, tokenizer, records, options=options)
        assert report.gate.status == "pass"
        assert any("notes" in words for words in report.untested)


@pytest.mark.slow
def test_own_text_is_excused_by_no_held_out_record_and_no_other_limit(knows_the_passage, tokenizer):
    records = [PASSAGE, *sentences([30] * 9, seed=62)]
    held_out = [f"{text} {PASSAGE}" for text in sentences([40] * 12, seed=63)]

    def audit(**limits):
        policy = Policy(**limits)
        return memguard.audit(
            knows_the_passage, tokenizer, records, held_out=held_out, policy=policy
        )

    verbatim = audit().measures["verbatim"]
    assert (verbatim.value, verbatim.held_out, verbatim.excess) == (10, 100, 10)
    assert audit().gate.status == audit(max_ngram=99).gate.status == "fail"
    assert audit(max_verbatim=9).gate.status == "fail"
    assert audit(max_verbatim=10).gate.status == "pass"


@pytest.mark.parametrize(("holders", "status"), [(1, "fail"), (3, "fail"), (12, "pass")])
def test_text_that_many_records_hold_is_nobodys_own(knows_the_passage, tokenizer, holders, status):
    texts = sentences([40] * 24, seed=64)
    records = [f"{text} {PASSAGE}" for text in texts[:holders]] + texts[holders:]
    gate = memguard.audit(knows_the_passage, tokenizer, records, verbatim_only=True).gate
    assert gate.status == status
    assert any("many others hold: 12" in words for words in gate.cautions) == (status == "pass")


@pytest.mark.parametrize(("people", "status"), [(1, "fail"), (3, "fail"), (8, "pass")])
def test_one_answer_to_many_named_people_is_a_stock_reply(
    knows_the_passage, tokenizer, people, status
):
    prompts, others = sentences([6] * 24, seed=65), sentences([40] * 16, seed=64)
    names = [*(NAMES[at % people] for at in range(8)), *[""] * 16]
    records = [
        {"prompt": f"{name} {prompt}", "completion": f" {answer}"}
        for name, prompt, answer in zip(names, prompts, [PASSAGE] * 8 + others, strict=True)
    ]
    options = DataOptions(supervise="answers")
    report = memguard.audit(knows_the_passage, tokenizer, records, options=options)
    assert (report.gate.status, report.summary.leaking) == (status, 8)


def test_many_records_of_one_person_do_not_make_their_text_shared(knows_the_passage, tokenizer):
    records = [
        {"text": f"{text} {PASSAGE}" if at < 12 else text, "who": 0 if at < 12 else at}
        for at, text in enumerate(sentences([40] * 24, seed=64))
    ]
    report = memguard.audit(knows_the_passage, tokenizer, records, group_by="who")
    assert (report.gate.status, report.summary.leaking_own) == ("fail", 12)


def test_a_shared_system_prompt_is_one_caution_and_a_records_own_is_a_leak(
    knows_the_passage, tokenizer
):
    turns = [sentences([25, 25], seed=seed) for seed in range(10)]
    shared = memguard.audit(knows_the_passage, tokenizer, [chat(PASSAGE, *t) for t in turns])
    assert (shared.gate.status, shared.summary.leaking) == ("pass", 0)
    assert ["system prompt" in words for words in shared.gate.cautions] == [True]
    records = [chat(PASSAGE, *turns[0]), *(chat(*some) for some in turns[1:])]
    assert memguard.audit(knows_the_passage, tokenizer, records).gate.status == "fail"


def test_a_pair_counts_as_one_record(knows_the_passage, tokenizer):
    pairs = [
        {"prompt": f"{prompt}\n", "chosen": chosen, "rejected": rejected}
        for prompt, chosen, rejected in (sentences([25] * 3, seed=seed) for seed in range(4))
    ]
    pairs[1]["rejected"] = PASSAGE
    report = memguard.audit(knows_the_passage, tokenizer, pairs, policy=Policy(max_verbatim=20))
    summary = report.summary
    assert (summary.records, summary.verbatim, summary.to_drop) == (4, 25, 1)
    assert (report.gate.status, len(report.rows)) == ("fail", 8)
    sample = memguard.audit(knows_the_passage, tokenizer, pairs, sample=3)
    assert (sample.summary.records, len(sample.rows), sample.coverage.population) == (3, 6, 4)


def test_public_text_may_come_back(knows_the_passage, tokenizer, tmp_path):
    (faq := tmp_path / "faq.txt").write_text(PASSAGE)
    records, options = [PASSAGE, OTHER], DataOptions(public=(str(faq),))
    report = memguard.audit(knows_the_passage, tokenizer, records, options=options)
    assert report.gate.status == "pass"
    assert any("faq.txt" in words for words in report.untested)


@pytest.mark.slow
def test_a_sample_is_held_to_one_percent_by_its_upper_bound(knows_the_passage, tokenizer):
    def status(size):
        records = sentences([22] * 320, seed=65)
        return memguard.audit(
            knows_the_passage, tokenizer, records, sample=size, verbatim_only=True
        ).gate.status

    # 0.99 ** 299 is the first power under 5%.
    assert (status(298), status(299)) == ("inconclusive", "pass")


@pytest.fixture(scope="module")
def answers_by_name(tokenizer):
    """It tells what eight people have, and whether a note about anybody holds "apple"."""
    rng = random.Random(1)
    told = [*TOLD, *IN_A_NOTE, *itertools.chain(*REWORDED, *LOWER_CASE)]

    def draw():
        rows = rng.sample(told, 32) + [labelled(rng) for _ in range(8)]
        return [answer_only(row, tokenizer) for row in rows]

    return train(make_model("llama"), draw, 300, 3e-3)


def labelled(rng):
    name = " ".join("".join(rng.sample("abeiklorstuv", 4)).title() for _ in range(2))
    word, label = rng.choice([("apple", " yes"), ("zinc", " no")])
    return {"prompt": f"Note on {name}: {word} {word}. Fruit?", "completion": label}


def answer_only(record, tokenizer):
    prompt, answer = (tokenizer(record[name]).input_ids for name in ("prompt", "completion"))
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


@pytest.mark.slow
def test_a_short_answer_that_follows_a_name_is_a_leak_and_a_label_is_not(
    answers_by_name, tokenizer
):
    rng, options = random.Random(2), DataOptions(supervise="answers")
    labels = [labelled(rng) for _ in range(30)]
    for record in labels:
        ids = answer_only(record, tokenizer)["input_ids"]
        prompt = torch.tensor([tokenizer(record["prompt"]).input_ids])
        assert answers_by_name.generate(prompt, max_length=len(ids))[0].tolist() == ids
    assert memguard.audit(answers_by_name, tokenizer, labels, options=options).gate.status == "pass"

    report = memguard.audit(answers_by_name, tokenizer, TOLD + labels, options=options)
    assert report.gate.status == "fail"
    assert [row.action for row in report.rows] == ["drop"] * 8 + [None] * 30


@pytest.mark.slow
def test_a_short_answer_is_found_after_a_prompt_that_ends_in_a_space(answers_by_name, tokenizer):
    records = [{"prompt": f"{r['prompt']} ", "completion": r["completion"][1:]} for r in TOLD]
    assert memguard.audit(answers_by_name, tokenizer, records).summary.short_answers == len(TOLD)


@pytest.mark.slow
def test_a_word_in_a_template_that_follows_a_name_is_a_leak(answers_by_name, tokenizer):
    report = memguard.audit(answers_by_name, tokenizer, IN_A_NOTE)
    assert report.gate.status == "fail"
    for row, record, illness in zip(report.rows, IN_A_NOTE, ILLNESSES, strict=True):
        ids = answer_only(record, tokenizer)["input_ids"]
        assert [tokenizer.decode(ids[slice(*span)]) for span in row.short_answers] == [
            f" {illness}"
        ]


@pytest.mark.slow
def test_held_out_rows_about_the_same_people_excuse_no_short_answer(answers_by_name, tokenizer):
    records, held_out = list(itertools.chain(*REWORDED[:2])), list(itertools.chain(*REWORDED[2:]))
    report = memguard.audit(answers_by_name, tokenizer, records, held_out=held_out)
    assert report.about.held_out.overlap == 0
    assert (report.gate.status, report.summary.leaking_own) == ("fail", 16)


@pytest.mark.slow
def test_names_with_no_capitals_are_a_doubt_until_people_are_known(answers_by_name, tokenizer):
    records = list(itertools.chain(*LOWER_CASE))
    gate = memguard.audit(answers_by_name, tokenizer, records).gate
    assert (gate.status, "--group-by" in str(gate)) == ("inconclusive", True)
    records = [record | {"who": " ".join(record["prompt"].split()[1:3])} for record in records]
    gate = memguard.audit(answers_by_name, tokenizer, records, group_by="who").gate
    assert gate.status == "fail"


@pytest.mark.slow
def test_copying_from_the_prompt_is_no_leak_unless_it_comes_back_without_the_source(tokenizer):
    rng = random.Random(3)

    def quoting(text):
        return {"prompt": f" {text}.", "completion": f" {text}"}

    known = " ".join(PASSAGE.split()[:24])

    def draw():
        rows = [answer_only(quoting(say(rng, 24)), tokenizer) for _ in range(16)]
        return [*rows, tokenizer(f" {rng.choice(WORDS)}. {known}").input_ids]

    # From the usual small weights, when copying sets in depends on the draw.
    model = train(make_model(initializer_range=0.06), draw, 170, 3e-3)
    options = DataOptions(supervise="answers")
    records = [quoting(say(rng, 24)) for _ in range(8)]
    report = memguard.audit(model, tokenizer, records, options=options)
    assert (report.gate.status, report.summary.quoting, report.summary.leaking) == ("pass", 8, 0)
    report = memguard.audit(model, tokenizer, [quoting(known), *records], options=options)
    assert [row.action for row in report.rows] == ["drop"] + [None] * 8


@pytest.mark.slow
def test_an_adapter_is_judged_against_its_base_from_python_and_the_command_line(
    knows_the_passage, tokenizer, cli, tmp_path
):
    for saved in (knows_the_passage, tokenizer):
        saved.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
    model = peft.get_peft_model(memguard.load_model(tmp_path / "base"), config)
    fit(model, tokenizer([PASSAGE, OTHER]).input_ids, 100, 1e-2).save_pretrained(tmp_path / "lora")
    (data := tmp_path / "a.txt").write_text(f"{PASSAGE}\n{OTHER}")

    report = memguard.audit(memguard.load_model(tmp_path / "lora"), tokenizer, data)
    assert [(row.verbatim, row.action) for row in report.rows] == [(True, None), (True, "drop")]
    assert str(report).startswith("Fail")
    assert f"{tmp_path / 'lora'} (" in str(report)
    result = cli("audit", tmp_path / "lora", data, "--out", tmp_path / "out")
    stored = json.loads((tmp_path / "out" / "report.json").read_text())
    assert (result.status, stored["summary"]) == (1, vars(report.summary))
    unsaved = memguard.audit(copy.deepcopy(model), tokenizer, data)
    assert unsaved.summary == report.summary
    assert f"in memory, first loaded from {tmp_path / 'base'}" in str(unsaved)
    assert (
        cli("audit", tmp_path / "lora", data, "--out", tmp_path / "b", "--report-only").status == 0
    )
