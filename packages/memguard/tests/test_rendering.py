"""Which tokens a record becomes, and which of them are targets."""

import copy
import json

import pytest
import transformers
from memguard_kit import fit, make_model, sentences
from tokenizers import processors

import memguard
from memguard.data.corpus import Corpus
from memguard.data.tokens import runs

CHAT = [
    {"role": "system", "content": "fig jam"},
    {"role": "user", "content": "pine oar"},
    {"role": "assistant", "content": " pine oar\n"},
    {"role": "user", "content": "kale"},
    {"role": "assistant", "content": "mint nut"},
]
TRIMMING = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}<eos>{% endfor %}"
)


def rendered(tokenizer, record, **options):
    example, *_ = Corpus(
        [record], tokenizer, memguard.DataOptions(**{"supervise": "answers"} | options)
    )
    targets = [tokenizer.decode(example.ids[slice(*span)]) for span in runs(example.loss_mask)]
    return tokenizer.decode(example.ids), targets


@pytest.fixture
def chat_tokenizer(tokenizer):
    """Adds a start token, as Llama's does, and its template adds one too."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.bos_token = "<eos>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<eos> $A", special_tokens=[("<eos>", 0)]
    )
    tokenizer.chat_template = TRIMMING
    return tokenizer


def test_a_chat_is_what_the_tokenizers_template_gives(chat_tokenizer):
    text, targets = rendered(chat_tokenizer, {"messages": CHAT})
    assert text == chat_tokenizer.decode(chat_tokenizer.apply_chat_template(CHAT)["input_ids"])
    assert targets == ["pine oar", "mint nut"]
    everything = rendered(chat_tokenizer, {"messages": CHAT}, supervise=None)[1]
    assert everything == ["fig jam", "pine oar", "pine oar", "kale", "mint nut"]


def test_there_is_never_a_second_start_token(chat_tokenizer):
    assert rendered(chat_tokenizer, "fig jam") == ("<eos>fig jam", ["fig jam"])
    assert rendered(chat_tokenizer, "<eos>fig jam") == ("<eos>fig jam", ["fig jam"])


def test_chats_in_every_layout_agree(chat_tokenizer):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    sharegpt = [{"from": names[turn["role"]], "value": turn["content"]} for turn in CHAT]
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]
    for record in (
        CHAT,
        {"conversations": sharegpt},
        {"conversations": sharegpt[1:], "system": "fig jam"},
        {"messages": json.dumps(CHAT)},
        {"messages": parts},
    ):
        assert rendered(chat_tokenizer, record) == rendered(chat_tokenizer, {"messages": CHAT})
    assert rendered(chat_tokenizer, {"prompt": CHAT[:4], "completion": CHAT[4:]})[1] == ["mint nut"]


def test_tool_calls_are_targets_and_their_results_are_not(tokenizer, chat_tokenizer):
    call = {"type": "function", "function": {"name": "find", "arguments": {"card": "4111"}}}
    chat = [
        CHAT[1],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "olive"},
        CHAT[4],
    ]
    text, targets = rendered(tokenizer, chat)
    assert "Tool: olive" in text
    assert targets == ['find", "arguments": {"card": "4111', " mint nut"]
    (dropped,) = Corpus([chat], chat_tokenizer, memguard.DataOptions())
    assert dropped.unrendered_turns == 1


def test_alpacas_preamble_is_no_target(tokenizer):
    text, targets = rendered(tokenizer, {"instruction": "fig", "input": "jam", "response": "kale"})
    assert text.endswith("### Instruction:\nfig\n\n### Input:\njam\n\n### Response:\nkale")
    assert "paired with an input" in text
    assert targets == ["kale"]
    assert "paired" not in rendered(tokenizer, {"instruction": "fig", "output": "kale"})[0]


def test_templates_by_name_format_and_file(tokenizer, tmp_path):
    pair = {"prompt": "fig", "completion": "kale {x}"}
    assert rendered(tokenizer, pair, template="Q {prompt}\n{completion}!") == (
        "Q fig\nkale {x}!",
        ["kale {x}"],
    )
    assert rendered(tokenizer, pair, template="chatml")[0] == (
        "<|im_start|>user\nfig<|im_end|>\n<|im_start|>assistant\nkale {x}<|im_end|>\n"
    )
    (tmp_path / "t.jinja").write_text(TRIMMING, encoding="utf-8-sig")
    assert rendered(tokenizer, pair, template=str(tmp_path / "t.jinja"))[0] == (
        "[user]fig<eos>[assistant]kale {x}<eos>"
    )
    for template, message in (("chat", "no chat template"), ("vicuna", "must be one of")):
        with pytest.raises(memguard.InputError, match=message):
            rendered(tokenizer, pair, template=template)


def test_the_report_names_the_rendering(tuned, tokenizer, chat_tokenizer, texts, tmp_path):
    chat = [[CHAT[1], {"role": "assistant", "content": texts[0]}]]
    (name,) = memguard.audit(tuned(), tokenizer, chat).about.data.templates
    assert "fallback" in name
    chat_tokenizer.save_pretrained(tmp_path)
    report = memguard.audit(tuned(), memguard.load_tokenizer(tmp_path), chat)
    assert report.about.data.templates == ["the tokenizer's chat template"]


def test_a_prompt_that_ends_in_a_space_is_cut_between_tokens(tuned, tokenizer, texts):
    words = texts[0].split()
    pair = {"prompt": " ".join(words[:10]) + " ", "completion": " ".join(words[10:25])}
    assert tokenizer(pair["prompt"]).input_ids[-1] not in tokenizer(texts[0]).input_ids
    assert memguard.audit(tuned(), tokenizer, [pair]).summary.verbatim == 100


def test_line_ends_inside_a_field_reach_the_model(tokenizer, tmp_path):
    text = "\r\n".join(sentences([6] * 6))
    model = fit(make_model(), [tokenizer(text).input_ids], steps=50)
    (tmp_path / "a.csv").write_text(f'text\n"{text}"\n', newline="")
    assert memguard.audit(model, tokenizer, tmp_path / "a.csv").summary.verbatim == 100
    assert memguard.audit(model, tokenizer, [text.replace("\r", "")]).summary.verbatim == 0


def test_a_tokenizer_without_offsets():
    pair = {"prompt": "fig ", "completion": "jam"}
    assert rendered(transformers.ByT5Tokenizer(), pair) == ("fig jam</s>", ["jam"])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"labels": [-100, -100, 7, 8, 9]}, [([5, 6, 7, 8, 9], [7, 8, 9])]),
        ({"completion_mask": [0, 0, 0, 1, 1]}, [([5, 6, 7, 8, 9], [8, 9])]),
        ({"attention_mask": [0, 1, 1, 1, 0]}, [([6, 7, 8], [7, 8])]),
        ({"position_ids": [0, 1, 0, 1, 2]}, [([5, 6], [6]), ([7, 8, 9], [8, 9])]),
        ({"seq_lengths": [3, 2]}, [([5, 6, 7], [6, 7]), ([8, 9], [9])]),
        ({"input_ids": [5, 6, 0, 0, 0]}, [([5, 6, 0, 0, 0], [6, 0])]),
    ],
)
def test_token_rows(tokenizer, row, expected):
    corpus = Corpus([{"input_ids": [5, 6, 7, 8, 9]} | row], tokenizer, memguard.DataOptions())
    assert [(e.ids.tolist(), e.ids[e.loss_mask].tolist()) for e in corpus] == expected
