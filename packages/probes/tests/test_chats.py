"""Chats reach the model as its template writes them, and features are a plain hook's."""

from pathlib import Path

import pytest
import torch
from probes_chats import TEMPLATES, chat_model, hooked, labelled, turns
from probes_kit import save, tiny

from probes import InputError
from probes.corpus import Splits
from probes.features.activations import load_features
from probes.features.encoding import TextEncoder
from probes.features.models import TextModel
from probes.features.options import FeatureSettings
from probes.features.texts import TextReader
from probes.readers.corpora import read_corpus

CALL = {"type": "function", "function": {"name": "rate", "arguments": {"film": "Up"}}}
TOOLS = [{"type": "function", "function": {"name": "rate", "description": "Rates."}}]
LONG = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "<think>hm</think> Well", "tool_calls": [CALL]},
    {"role": "tool", "content": "5 ★"},
    {"role": "assistant", "content": "user"},
]


def encode(pair, row, pooling="mean", **options):
    """The ids, the text of the pooled tokens, and the notes."""
    encoder = TextEncoder(
        TextModel(pair, "auto", "cpu"), FeatureSettings(pooling=pooling, **options)
    )
    _, (found, *_), notes = encoder.corpus(read_corpus([{"label": 1, **own} for own in row]))
    return found.ids.tolist(), pair[1].decode(found.ids[found.pooled]), notes


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_those_of_apply_chat_template(name):
    pair = chat_model(name)
    chats = [turns(" the film "), turns("Café?", "good\n"), turns("a", "b", "c")]
    for chat in chats + [LONG] * (name != "inst"):
        if name == "parts":
            chat = [t | {"content": [{"type": "text", "text": t["content"]}] * 2} for t in chat]
        options = {"add_generation_prompt": chat[-1]["role"] == "user", "tools": TOOLS}
        expected = pair[1].apply_chat_template(chat, **options)["input_ids"]
        assert encode(pair, [{"messages": chat, "tools": TOOLS}])[0] == expected


@pytest.mark.parametrize(
    ("name", "pooling", "expected"),
    [
        ("chatml", "system", "Be brief"),
        ("chatml", "user", "assistant"),
        ("chatml", "tool", "5 ★"),
        ("chatml", "last-turn", "user"),
        ("chatml", "last", "\n"),
        ("rewriting", "user", "assistant"),
        ("rewriting", "last-turn", "user"),
    ],
)
def test_pooling_takes_what_a_turn_said_and_none_of_the_template(name, pooling, expected):
    assert encode(chat_model(name), [{"messages": LONG}], pooling)[1] == expected


def test_tool_calls_count_as_the_assistants_and_dropped_reasoning_does_not():
    said = encode(chat_model("rewriting"), [{"messages": LONG}], "assistant")[1]
    assert [word in said for word in ("Well", "rate", "Up", "hm", "5")] == [1, 1, 1, 0, 0]
    hidden = [*turns("a"), {"role": "assistant", "content": "b", "reasoning_content": "why"}]
    assert "leaves out" in encode(chat_model(), [{"messages": hidden}])[2][0]
    odd = [{"role": "doctor", "content": "a"}]
    assert "have a role that is not" in encode(chat_model(), [{"messages": odd}])[2][0]


def test_parts_and_strings_are_given_as_the_template_takes_them():
    parts = [{"type": "text", "text": "the "}, {"type": "text", "text": "film"}]
    assert encode(chat_model(), [{"messages": turns(parts)}])[1] == "the film"
    assert encode(chat_model("parts"), [{"messages": turns("the film")}])[1] == "the film"


@pytest.mark.parametrize("name", ["chatml", "inst"])
def test_templated_text_is_unchanged_and_its_turns_are_found(name):
    pair = chat_model(name)
    for chat in (turns("the film"), turns("a", "b", "c", "good")):
        options = {"add_generation_prompt": len(chat) == 1, "tokenize": False}
        text = pair[1].apply_chat_template(chat, **options)
        for pooling in ("mean", "user", "last", "last-turn"):
            found = encode(pair, [{"text": text}], pooling)
            assert found[:2] == encode(pair, [{"messages": chat}], pooling)[:2]
            assert encode(pair, [{"prompt": text}], pooling) == found
        assert "already templated" in found[2][0]
    assert pair[1].decode(encode(pair, [{"text": " Answer:\n"}])[0]) == "<s>Answer:\n"


def test_a_model_without_a_template_reads_a_transcript():
    pair = chat_model(None)
    ids, said, notes = encode(pair, [{"prompt": "a", "response": "good"}], "assistant")
    assert (pair[1].decode(ids), said) == ("<s>User: a\nAssistant: good", " good")
    assert "no chat template" in notes[0]


def test_rows_that_cannot_be_used_are_named():
    rows = [{"messages": turns("a", "b")}, {"messages": turns("the " * 300)}]
    with pytest.raises(InputError, match=r"line 2: this row has \d+ tokens.*--skip-long"):
        encode(chat_model(), rows)
    assert "1 of 2 rows exceed 256 tokens" in encode(chat_model(), rows, skip_long=True)[2][0]
    with pytest.raises(InputError, match=r"line 2: the probe reads a turn of the assistant"):
        encode(chat_model(), rows, "assistant")
    with pytest.raises(InputError, match=r"line 1: .*refuses this chat \(Only user and"):
        encode(chat_model("inst"), [{"messages": LONG}])


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    ],
)
def test_features_equal_a_plain_hooks_though_far_less_is_run(kind, changes, tmp_path):
    pair = chat_model(kind=kind, **changes)
    pair[1].padding_side = "left"
    network, corpus = TextModel(save(pair, tmp_path), "float32", "cpu"), read_corpus(labelled(12))
    options, run = FeatureSettings(pooling="assistant", unit="text"), []
    _, rows, _ = TextEncoder(network, options).corpus(corpus)
    network.module.embed_tokens.register_forward_pre_hook(lambda _, ids: run.append(ids[0].numel()))
    features = load_features(network, Splits(*[corpus] * 3), options)
    assert sum(run) < 0.75 * sum(len(row.ids) for row in rows)
    for layer in range(4):
        expected = [hooked(pair[0], row.ids, layer)[row.pooled].mean(0) for row in rows]
        torch.testing.assert_close(
            features.layer(layer).dev, torch.stack(expected), atol=2e-5, rtol=0
        )
    reader = TextReader(network, rows)
    network.module.layers[1].register_forward_hook(lambda *_: pytest.fail("ran past its layer"))
    reader.read(reader.plan[0], [1])


def test_an_encoder_gets_a_pair_as_it_was_trained_to():
    model, tokenizer = tiny()
    tokenizer = type(tokenizer)(tokenizer_object=tokenizer.backend_tokenizer)
    tokenizer.model_input_names = ["input_ids", "token_type_ids"]
    corpus = read_corpus([{"premise": "the film", "hypothesis": "is good", "label": 1}])
    options = FeatureSettings(pooling="last-turn", unit="text")
    found = load_features((model, tokenizer), Splits(*[corpus] * 3), options).layer(3).test
    inputs = tokenizer("the film", "is good", return_tensors="pt")
    assert inputs["token_type_ids"].tolist() == [[0, 0, 1, 1]]
    torch.testing.assert_close(found[0], model(**inputs).last_hidden_state[0, 2:].mean(0))
    assert corpus.path == Path("data")


@pytest.mark.parametrize("opening", ["", "<think>\n", "<think>\n\n</think>\n\n"])
def test_turns_are_found_in_another_days_text_and_before_opened_reasoning(opening):
    pair = chat_model()
    dated = TEMPLATES["chatml"].replace("the critic", "{{ strftime_now('%d %b %Y') }}")
    pair[1].chat_template = dated = dated.replace("assistant\n{%", f"assistant\n{opening}{{%")
    then = dated.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")
    options = {"tokenize": False, "chat_template": then}
    text = pair[1].apply_chat_template(turns("the film"), add_generation_prompt=True, **options)
    assert ("26 Jul 2024" in text, text.endswith(opening)) == (True, True)
    _, said, notes = encode(pair, [{"text": text}])
    assert (said, len(notes)) == ("the film", 1)
    text = pair[1].apply_chat_template(LONG, **options)
    assert "turns that cannot be found" in encode(pair, [{"text": text}])[2][1]
