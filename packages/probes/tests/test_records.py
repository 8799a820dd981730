"""Texts, pairs and chats from files and from memory, and how one set of them is split."""

import json
from collections import Counter

import pandas as pd
import pytest
from probes_chats import turns, write_lines

from probes import InputError
from probes.corpus import Chat
from probes.methods.labels import strata
from probes.readers.corpora import read_corpus
from probes.readers.records import Labelled
from probes.readers.splitting import split_corpus

CHAT = turns("Hi", "Hello")
ROWS = [{"messages": CHAT, "label": "a"}, {"messages": turns('It\'s "x"\n'), "label": "b"}]


def read(data, **options):
    return [(own.given, own.label) for own in read_corpus(data, **options).sentences]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "response": "Hello"},
        {"Question": "Hi", "Answer": "Hello"},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"messages": json.dumps(CHAT)},
        {"messages": [turn | {"tool_calls": None} for turn in CHAT], "tools": None},
    ],
)
def test_each_layout_is_the_same_chat(row):
    assert read([row | {"label": 1}]) == [(Chat(CHAT, {}), "1")]


def test_pairs_prompts_and_named_columns():
    row = {"a": "Hi", "b": "Hello", "y": True}
    assert read([row], text_column="a,b", label="y") == [(("Hi", "Hello"), "true")]
    assert read([row], text_column="a,b", label="y", chat=True)[0][0].turns == CHAT
    ((found, _),) = read([{"system": "S", "instruction": "Hi", "input": "there", "label": 0}])
    assert found.turns == [{"role": "system", "content": "S"}, *turns("Hi\n\nthere")]


def test_every_container_gives_the_same_rows(tmp_path):
    frame, expected = pd.DataFrame(ROWS), read(write_lines(tmp_path / "a.jsonl", ROWS))
    frame.to_csv(tmp_path / "a.csv")
    pairs = [(row["messages"], row["label"]) for row in ROWS]
    apart = Labelled(frame["messages"], frame["label"])
    for data in (ROWS, frame, frame.to_dict("list"), pairs, apart, tmp_path / "a.csv"):
        assert read(data) == expected


@pytest.mark.slow
def test_a_dataset_names_its_classes():
    import datasets

    data = datasets.Dataset.from_list(ROWS).class_encode_column("label")
    assert read(data) == read(ROWS)
    assert read(data.to_pandas())[0] == (Chat(CHAT, {}), "0")
    with pytest.raises(InputError, match="give one split"):
        read(datasets.DatasetDict(train=data))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"messages": turns([{"type": "image"}]), "label": 1}], r"turn 1 .* not text \(image\)"),
        ([{"messages": [{"content": "a"}], "label": 1}], "turn 1 needs a role"),
        ([{"messages": [], "label": 1}], "line 1: messages is empty"),
        ([{"messages": turns(" "), "label": 1}], "every turn is empty"),
        ([{"messages": '[{"role": "user", ', "label": 1}], "not valid JSON"),
        (
            pd.DataFrame({"text": ["a", "b"], "label": pd.array([1, None])}),
            "line 2: label is empty",
        ),
        (["a", "b"], "has no labels"),
        ([CHAT], "has no labels"),
        (Labelled(["a", "b"], [1]), "2 rows and 1 labels"),
    ],
)
def test_bad_rows(data, message):
    with pytest.raises(InputError, match=message):
        read(data)


def split(rows, seed=0, **options):
    corpus = read_corpus(rows, **options)
    return split_corpus(corpus, strata(corpus, False), seed)


def test_a_split_keeps_each_classs_share_and_follows_the_seed():
    rows = [(f"row {n}", "rare" if n < 10 else "ab"[n % 2]) for n in range(210)]
    parts, _ = split(rows)
    counts = [Counter(own.label for own in part.sentences) for part in parts]
    assert counts == [{"rare": n, "a": 10 * n, "b": 10 * n} for n in (6, 2, 2)]
    assert split(rows)[0] == parts != split(rows, 1)[0]


@pytest.mark.parametrize("seed", range(3))
def test_copies_and_groups_stay_on_one_side(seed):
    rows = [
        {"text": f"row {n}", "label": n % 2, "user": n // 4 * (1, 1.0)[n % 2]} for n in range(200)
    ]
    rows += [{"text": f"ROW  {n}", "label": 0, "user": 100 + n // 10} for n in range(0, 100, 5)]
    parts, notes = split(rows, seed, group_by="user")
    for key in (lambda s: float(s.group), lambda s: s.words[1]):
        sides = [set(map(key, part.sentences)) for part in parts]
        assert sum(map(len, sides)) == len(set().union(*sides))
    assert [len(part.sentences) for part in parts] == pytest.approx([132, 44, 44], abs=4)
    assert "20 rows are copies" in notes[1]
    assert "10 have another label" in notes[1]


def test_a_bad_cell_among_numbers_is_named():
    with pytest.raises(InputError, match="line 31: the label 'n/a' is not a number"):
        split([*((f"row {n}", n % 15 / 7) for n in range(30)), ("last", "n/a")])


def test_too_few_groups_are_refused():
    rows = [{"text": f"row {n}", "label": n % 2, "user": n % 2} for n in range(50)]
    with pytest.raises(InputError, match="50 rows are 2 once"):
        split(rows, group_by="user")


def test_a_prompt_that_is_named_as_the_text_is_plain_text():
    row = {"prompt": "Hi", "response": "Hello", "label": 1}
    assert read([row], text_column="prompt") == [("Hi", "1")]
    assert read([row], text_column="prompt", chat=True)[0][0].turns == CHAT[:1]
    assert read([row], text_column="prompt,response")[0][0].turns == CHAT


def test_the_baselines_and_the_search_for_copies_see_a_turns_reasoning():
    rows = [
        {"messages": [CHAT[0], CHAT[1] | {"reasoning_content": f"plan {n}"}], "label": n % 2}
        for n in range(20)
    ]
    assert read_corpus(rows).sentences[3].text == "Hi\nplan 3\nHello"
    assert len(split(rows)[1]) == 1


def test_a_group_that_looks_like_a_missing_value_is_named():
    users = ["N/A"] * 6 + list(range(44))
    rows = [{"text": f"row {n}", "label": n % 2, "user": user} for n, user in enumerate(users)]
    assert "6 rows have the group 'N/A'" in split(rows, group_by="user")[1][1]
    assert len(split(rows[6:], group_by="user")[1]) == 1
