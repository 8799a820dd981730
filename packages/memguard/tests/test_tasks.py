"""The thesis's data sets, on made-up records in their published columns."""

import datasets
import pytest

import memguard
from memguard.data.corpus import Corpus
from memguard.data.public import Public
from memguard.data.tasks import HUB_SETS
from memguard.data.tokens import runs

LAYOUTS = {
    "sst5": (
        {"text": "a fine film", "label": 4, "label_text": "very positive"},
        "Sentence: a fine film\nWhat is the sentiment?\nAnswer: very positive",
    ),
    "qqp": (
        {"question1": "Why?", "question2": "How come?", "label": 1, "idx": 0},
        "Q1: Why?\nQ2: How come?\nDuplicate? Yes/No\nAnswer: Yes",
    ),
    "rte": (
        {"sentence1": "It pours.", "sentence2": "It is dry.", "label": 1, "idx": 0},
        "Premise: It pours.\nHypothesis: It is dry.\nEntailed? Yes/No\nAnswer: No",
    ),
    "wanli": (
        {"id": 1, "premise": "A.", "hypothesis": "B.", "gold": "neutral", "genre": "generated"},
        "Premise: A.\nHypothesis: B.\nEntailment, neutral or contradiction?\nAnswer: neutral",
    ),
    "squad_v2": (
        {"id": "1", "context": "C.", "question": "Q?", "answers": {"text": [], "answer_start": []}},
        "Context: C.\nQuestion: Q?\nAnswer from the context, or with [NoAnswer].\n"
        "Answer: [NoAnswer]",
    ),
    "hellaswag": (
        {"ind": 1, "ctx": "He sat", "endings": ["w", "x", "y", "z"], "label": "2"},
        "Story: He sat\nA: w\nB: x\nC: y\nD: z\nWhich ending (A-D) is most plausible?\nAnswer: C",
    ),
    "pubmedqa": (
        {
            "pubid": 1,
            "question": "Q?",
            "context": {"contexts": ["A.", "B."]},
            "final_decision": "no",
        },
        "Abstract: A. B.\nQuestion: Q?\nYes, no or maybe?\nAnswer: no",
    ),
    "xsum": (
        {"document": "Long.", "summary": "Short.", "id": "1"},
        "Article: Long.\nWrite a one-sentence summary.\nAnswer: Short.",
    ),
    "cnn_dailymail": (
        {"article": "Long.", "highlights": "One.\nTwo.", "id": "1"},
        "Article: Long.\nSummarise concisely.\nAnswer: One.\nTwo.",
    ),
    "alpaca": (
        {"instruction": "Add.", "input": "1, 2", "output": "3", "text": "all of it"},
        "### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n### Response:\n3",
    ),
    "flan_v2": (
        {"inputs": "Add 1 and 2.", "targets": "3", "_task_name": "sums"},
        "Instruction: Add 1 and 2.\nAnswer: 3",
    ),
}


def text_of(records, tokenizer, **options):
    (example,) = Corpus(records, tokenizer, memguard.DataOptions(**options))
    return tokenizer.decode(example.ids)


@pytest.mark.parametrize("name", HUB_SETS)
def test_a_set_renders_from_a_file_and_by_name(tokenizer, tmp_path, monkeypatch, name):
    record, expected = LAYOUTS[name]
    published = datasets.Dataset.from_list([record])
    published.to_parquet(tmp_path / "a.parquet")
    assert text_of(tmp_path / "a.parquet", tokenizer, template=name).endswith(expected)

    # Only the download is stood in for.
    hub = {HUB_SETS[name]: datasets.IterableDatasetDict(train=published.to_iterable_dataset())}
    monkeypatch.setattr(datasets, "load_dataset", lambda *place, streaming: hub[place])
    assert text_of(name, tokenizer).endswith(expected)


def test_without_the_instruction(tokenizer):
    def bare(name):
        return text_of([LAYOUTS[name][0]], tokenizer, template=name, instruction=False)

    assert bare("xsum") == "Article: Long.\nAnswer: Short."
    assert bare("alpaca") == "1, 2\n3"


def test_a_hidden_test_label_is_refused(tokenizer):
    with pytest.raises(memguard.InputError, match="not a labelled record"):
        text_of([LAYOUTS["rte"][0] | {"label": -1}], tokenizer, template="rte")


@pytest.mark.parametrize(
    ("name", "field", "expected"),
    [
        ("qqp", "question1", ["Why?"]),
        ("squad_v2", "context", ["C."]),
        ("squad_v2", "question", ["Q?"]),
        ("hellaswag", "endings", ["w", "x", "y", "z"]),
    ],
)
def test_a_public_field_covers_no_other(tokenizer, name, field, expected):
    (example,) = Corpus([LAYOUTS[name][0]], tokenizer, memguard.DataOptions(template=name))
    spans = runs(Public(f"field:{field}", tokenizer).mask(example))
    assert [tokenizer.decode(example.ids[slice(*span)]).strip() for span in spans] == expected
