"""Records render as trl's own trainers render them, and what those train on is tested."""

import copy
import datetime
import itertools
import json
import re
from pathlib import Path

import datasets
import jinja2
import numpy as np
import pytest
import trl
from memguard_kit import make_model, sentences
from memguard_layouts import LAYOUTS, call, exchange, sharegpt, turn

import memguard
from memguard.data import chat_templates
from memguard.data.corpus import Corpus
from memguard.tuning.splits import make_split

SHIPPED = Path(trl.__file__).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in SHIPPED.glob("*.jinja"))
# One of each way to treat thoughts, tools, parts and dates. The rest take minutes.
QUICK = ("qwen3", "gptoss", "llama3_2", "gemma3", "deepseek_r1_distill", "deepseekv3", "smolvlm")
WORD = re.compile(r"zq\d+x")
CHATML = (
    "{{ effort | default('medium') }}\n{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
needs_templates = pytest.mark.skipif(not TEMPLATES, reason="this trl ships no templates")


def speaker():
    """Every word is said once, so that each can be traced through a template."""
    numbers = itertools.count()
    return lambda: f"zq{next(numbers)}x zq{next(numbers)}x"


def with_tools(say, arguments):
    parameters = {"type": "object", "properties": {"q": {"type": "string", "description": say()}}}
    tool = {"name": "find", "description": say(), "parameters": parameters}
    return {
        "tools": json.dumps([{"type": "function", "function": tool}]),
        "messages": [
            turn("user", say()),
            turn("assistant", "", tool_calls=[call(arguments({"q": say()}))]),
            turn("tool", say(), tool_call_id="c1", name="find"),
            turn("assistant", say()),
        ],
    }


def in_parts(say):
    parts = [[{"type": "text", "text": say() + "\n"} for _ in range(2)] for _ in range(2)]
    return {"messages": [turn("user", parts[0]), turn("assistant", parts[1])]}


CHATS = {
    **{name: LAYOUTS[name] for name in ("chat", "weights", "think tags", "chat completion")},
    **{name: LAYOUTS[name] for name in ("reasoning_content", "reasoning", "thinking", "thought")},
    "parts": in_parts,
    "sharegpt": lambda say: {"conversations": sharegpt(say, "human", "gpt")},
    "tools": lambda say: with_tools(say, dict),
    "tools, with arguments as a string": lambda say: with_tools(say, json.dumps),
    "variables": lambda say: {
        "messages": exchange(say, reasoning_content=say()),
        "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "high"},
    },
}


def templated(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template, tokenizer.pad_token, tokenizer.bos_token = template, "<eos>", "<eos>"
    return tokenizer


def trainer_of(kind, tokenizer, record, folder, **settings):
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "max_length": None}
    config = getattr(trl, f"{kind}Config")(str(folder), **quiet | settings)
    models = [make_model(num_hidden_layers=1) for _ in range(1 + (kind != "SFT"))]
    rows = datasets.Dataset.from_list([record])
    return getattr(trl, f"{kind}Trainer")(
        *models, args=config, train_dataset=rows, processing_class=tokenizer
    )


def trained_on(trainer, record):
    """The ids and labels that the trainer's collator gives, or None if trl refuses the record."""
    rows = datasets.IterableDataset.from_generator(lambda: iter([copy.deepcopy(record)]))
    try:
        (row,) = trainer._prepare_dataset(
            rows, trainer.processing_class, trainer.args, False, None, "train"
        )
    except Exception:
        return None
    batch = trainer.data_collator([row])
    return batch["input_ids"][0].numpy(), batch["labels"][0].numpy() != -100


def words_of(tokenizer, ids, mask):
    """Each of the record's words that has a token in `mask`, and whether all its tokens are."""
    pieces = tokenizer.batch_decode(ids[:, None])
    owners = np.repeat(np.arange(len(ids)), list(map(len, pieces)))
    found = {}
    for word in WORD.finditer("".join(pieces)):
        if (covered := mask[owners[slice(*word.span())]]).any():
            found[word[0]] = found.get(word[0], False) or covered.all()
    return found


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.very_slow)
        for name in TEMPLATES
    ],
)
def test_every_word_that_sft_trains_on_is_tested(tokenizer, tmp_path, name):
    tokenizer = templated(tokenizer, (SHIPPED / f"{name}.jinja").read_text())
    compared = 0
    for answers_only in (False, True):
        first = in_parts(speaker()) if name.startswith(("idefics", "smolvlm", "llava")) else None
        first = first or {"messages": exchange(speaker())}
        try:
            trainer = trainer_of(
                "SFT", tokenizer, first, tmp_path, assistant_only_loss=answers_only
            )
        except ValueError:  # trl has no variant of this template that marks the answers
            assert answers_only
            continue
        except jinja2.TemplateError:  # it takes only parts, and trl starts by giving it a string
            if answers_only:
                continue
            trainer = trainer_of("SFT", templated(tokenizer, CHATML), first, tmp_path)
            trainer.processing_class = tokenizer
        for shape, make in CHATS.items():
            if (theirs := trained_on(trainer, record := make(speaker()))) is None:
                continue
            if not (trained := words_of(tokenizer, *theirs)):
                continue
            options = memguard.DataOptions(supervise="answers" if answers_only else None)
            ours = list(Corpus([record], tokenizer, options))
            tested = [words_of(tokenizer, example.ids, example.loss_mask) for example in ours]
            assert all(any(words.get(word) for words in tested) for word in trained), shape
            if not answers_only:
                assert theirs[0].tolist() in [example.ids.tolist() for example in ours], shape
            compared += 1
    assert compared


@needs_templates
@pytest.mark.parametrize("has_trl", [True, False])
def test_an_earlier_thought_is_tested_as_trl_trains_on_it(
    tokenizer, tmp_path, monkeypatch, has_trl
):
    tokenizer = templated(tokenizer, (SHIPPED / "qwen3.jinja").read_text())
    record = LAYOUTS["reasoning_content"](speaker())
    trainer = trainer_of("SFT", tokenizer, record, tmp_path, assistant_only_loss=True)
    if not has_trl:
        monkeypatch.setattr(chat_templates.ChatRenderer, "_training_template", None)
    saved, swapped = Corpus([record], tokenizer, memguard.DataOptions())
    assert swapped.ids.tolist() == trainer.train_dataset[0]["input_ids"] != saved.ids.tolist()
    roles = ["user", "reasoning", "assistant"]
    assert [turn.role for turn in swapped.turns] == roles * 2
    assert not swapped.loss_mask[: swapped.turns[0].span.stop].any()


@pytest.mark.parametrize("shape", ["parts", "variables", "weights", "chat completion"])
def test_a_form_that_trainers_agree_on_has_one_rendering(tokenizer, tmp_path, shape):
    tokenizer, record = templated(tokenizer, CHATML), CHATS[shape](speaker())
    if shape == "variables":
        record = {"messages": exchange(speaker()), "chat_template_kwargs": {"effort": "high"}}
    (ours,) = Corpus([record], tokenizer, memguard.DataOptions())
    theirs = trainer_of("SFT", tokenizer, record, tmp_path).train_dataset[0]["input_ids"]
    assert ours.ids.tolist() == theirs


@pytest.mark.skipif(
    trl.__version__.startswith("0.24."), reason="its DPOTrainer fails to import with transformers 5"
)
@pytest.mark.parametrize("shape", ["text pair", "chat pair", "implicit pair", "implicit text pair"])
def test_both_answers_of_a_pair_follow_their_prompt(tokenizer, tmp_path, shape):
    tokenizer, record = templated(tokenizer, CHATML), LAYOUTS[shape](speaker())
    trainer = trainer_of("DPO", tokenizer, record, tmp_path)
    row = {name.replace("input_", ""): ids for name, ids in trainer.train_dataset[0].items()}
    ours = list(Corpus([record], tokenizer, memguard.DataOptions(supervise="answers")))
    assert [(example.preferred, example.source.part) for example in ours] == [(True, 0), (False, 1)]
    for example, answer in zip(ours, ("chosen_ids", "rejected_ids"), strict=True):
        theirs = np.array(row["prompt_ids"] + row[answer])
        assert example.ids.tolist() == theirs[: None if "text" not in shape else -1].tolist()
        is_answer = np.arange(len(theirs)) >= len(row["prompt_ids"])
        tested = words_of(tokenizer, example.ids, example.loss_mask)
        assert tested.keys() == words_of(tokenizer, theirs, is_answer).keys() != set()


def test_each_reply_of_a_tree_is_tested_once_after_its_own_path(tokenizer):
    record = LAYOUTS["whole tree"](speaker())

    def paths(node, before):
        here = [*before, *node["text"].split()]
        return [path for child in node["replies"] for path in paths(child, here)] or [here]

    ours = list(Corpus([record], tokenizer, memguard.DataOptions()))
    assert [WORD.findall(tokenizer.decode(e.ids)) for e in ours] == paths(record["prompt"], [])
    tested = [word for e in ours for word in words_of(tokenizer, e.ids, e.loss_mask)]
    assert sorted(tested) == sorted(WORD.findall(json.dumps(record)))

    def rows(node, parent):
        row = {"message_id": node["text"], "parent_id": parent}
        yield row | {"role": node["role"], "text": node["text"]}
        for child in node["replies"]:
            yield from rows(child, node["text"])

    flat = list(Corpus(list(rows(record["prompt"], None)), tokenizer, memguard.DataOptions()))
    assert {e.identity() for e in ours} < {e.identity() for e in flat}
    assert tested == [word for e in flat for word in words_of(tokenizer, e.ids, e.loss_mask)]


@pytest.mark.parametrize("supervise", ["answers", "all"])
def test_finetune_never_trains_on_a_rejected_or_unweighted_answer(
    tokenizer, model_folder, supervise
):
    good, bad = "fig jam", "kale mint"
    records = [
        {"prompt": "oar ", "chosen": good, "rejected": bad},
        {"prompt": "oar ", "completion": bad, "label": False},
        {"messages": [turn("user", "oar"), turn("assistant", bad)], "kto_tag": "false"},
        {"messages": [turn("assistant", bad, weight=0), turn("assistant", good)]},
    ]
    options = memguard.DataOptions(supervise=supervise)
    held_out = [{"prompt": "saw ", "chosen": good, "rejected": bad}]
    split = make_split(str(model_folder), tokenizer, records, held_out, options, carve=False)
    taught = [tokenizer.decode(e.ids[e.loss_mask]) for e in split.train + split.held_out]
    assert [(good in text, bad in text) for text in taught] == [(True, False)] * 3
    assert "Rejected answers left out: 3." in split.notes

    records = [records[1], {"prompt": "oar ", "completion": good, "label": True}]
    options = memguard.DataOptions(supervise=supervise, template="Q: {prompt}A: {completion}")
    split = make_split(str(model_folder), tokenizer, records, None, options, carve=False)
    assert [good in tokenizer.decode(example.ids) for example in split.train] == [True]


def test_an_audit_with_a_dated_template_resumes_on_the_next_day(
    tuned, tokenizer, tmp_path, monkeypatch
):
    tokenizer = templated(tokenizer, "{{ strftime_now('%A %-d %b %Y') }}\n" + CHATML)
    records = [[turn("user", "fig"), turn("assistant", text)] for text in sentences([20] * 6)]
    model, passes = copy.deepcopy(tuned()), itertools.count()

    def crash(*_):
        if next(passes) == 2:
            raise KeyboardInterrupt

    hook = model.register_forward_hook(crash)
    with pytest.raises(KeyboardInterrupt):
        memguard.audit(model, tokenizer, records, batch_size=2, out=tmp_path)
    hook.remove()
    today = datetime.date.today()

    class Tomorrow(datetime.date):
        @classmethod
        def today(cls):
            return today + datetime.timedelta(1)

    monkeypatch.setattr(datetime, "date", Tomorrow)
    (later,) = Corpus(records[:1], tokenizer, memguard.DataOptions())
    day = Tomorrow.today()
    assert tokenizer.decode(later.ids).startswith(f"{day:%A} {day.day} {day:%b %Y}\n")
    report = memguard.audit(model, tokenizer, records, batch_size=2, out=tmp_path)
    assert report.about.settings.date == str(today)


@pytest.mark.parametrize("template", [CHATML, "{{ messages[-1].content }}"], ids=["all", "last"])
def test_a_template_never_gets_the_same_chat_twice(tokenizer, monkeypatch, template):
    tokenizer, calls = templated(tokenizer, template), []
    apply = tokenizer.apply_chat_template

    def counting(*given, **more):
        calls.append(repr((given, more)))
        return apply(*given, **more)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
    records = [make(say) for say in [speaker()] for make in CHATS.values()]
    examples = list(Corpus(records, tokenizer, memguard.DataOptions()).read())
    assert len(set(calls)) == len(calls) > len(examples) >= len(records)
