"""`classify`, its second set, `score` and `apply` give the model the same input for a row."""

import csv

import pytest
from probes_chats import chat_model, labelled, turns, write_lines

import probes

OPTIONS = {"layers": [1], "dtype": "float32"}
ROWS = [
    {"prompt": row["messages"][1]["content"], "response": f"take {n}", "label": row["label"]}
    for n, row in enumerate(labelled(30))
]
PROMPTS = [row["prompt"] for row in ROWS]


def test_a_probe_reads_the_column_that_it_was_trained_on(chat_folder, tmp_path):
    result = probes.classify(chat_folder, ROWS, text_column="prompt", chat=True, **OPTIONS)
    result.probe.save(tmp_path / "probe")
    file = write_lines(tmp_path / "new.jsonl", ROWS)
    found = probes.apply(tmp_path / "probe", file, out=tmp_path / "out")
    with (tmp_path / "out/predictions.csv").open(encoding="utf-8") as table:
        assert [row["text"] for row in csv.DictReader(table)] == [own.strip() for own in PROMPTS]
    assert "only 3 rows" in found.notes[0]
    assert result.probe.score(ROWS) == pytest.approx(result.probe.score(PROMPTS), abs=1e-5)


def test_a_label_with_the_name_of_a_reply_is_not_read_as_one(chat_folder):
    rows = [{"prompt": row["prompt"], "answer": row["label"]} for row in ROWS]
    probe = probes.classify(chat_folder, rows, label="answer", **OPTIONS).probe
    assert probe.score(rows) == pytest.approx(probe.score(PROMPTS), abs=1e-5)


def test_plain_text_is_a_users_turn_to_a_probe_of_templated_text(chat_folder):
    apply = chat_model()[1].apply_chat_template
    texts = [apply(turns(own), add_generation_prompt=True, tokenize=False) for own in PROMPTS]
    labels = [row["label"] for row in ROWS]
    probe = probes.classify(chat_folder, texts, labels=labels, pooling="mean", **OPTIONS).probe
    assert probe.score(PROMPTS) == pytest.approx(probe.score(texts), abs=1e-5)


def test_a_second_set_of_texts_is_read_as_the_probe_of_chats_reads_it(chat_folder):
    second = [{"text": row["prompt"], "label": row["label"]} for row in ROWS]
    data = [*labelled(30, 1), {"text": "the good film", "label": "good"}]
    result = probes.classify(chat_folder, data=data, test=second, positive="good", **OPTIONS)
    worst = result.details["second set"]["worst"]
    chances = result.probe.score([PROMPTS[row["line"] - 1] for row in worst])
    assert worst
    assert [row["predicted"][-5:] for row in worst] == [f"({max(p, 1 - p):.0%})" for p in chances]
    assert any("30 chats and 1 texts" in note for note in result.notes)
