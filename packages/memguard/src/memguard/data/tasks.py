"""The thesis's eleven data sets: where each is published, its columns, and its template."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Task:
    fields: tuple[str, ...]
    headings: tuple[str, ...]
    instruction: str
    # From the fields' values to a text for each heading, then the answer.
    read: Callable[..., tuple[Any, ...]] = lambda *values: values

    def wording(self, *, instruction: bool) -> list[str]:
        """The fixed text before each value."""
        asking = f"\n{self.instruction}" if instruction and self.instruction else ""
        first, *others = (f"{heading}: " for heading in self.headings)
        return [first, *(f"\n{heading}" for heading in others), f"{asking}\nAnswer: "]


def _label(value: Any, names: Sequence[str]) -> str:
    if value in names:
        return str(value)
    if int(value) < 0:  # GLUE's mark for a hidden test label
        raise ValueError
    return names[int(value)]


def _labelled(*names: str) -> Callable[..., tuple[Any, ...]]:
    return lambda *values: (*values[:-1], _label(values[-1], names))


def _squad(context: str, question: str, answers: Any) -> tuple[str, ...]:
    return context, question, next(iter(answers["text"]), "[NoAnswer]")


def _hellaswag(context: str, endings: Any, label: Any) -> tuple[str, ...]:
    first, second, third, fourth = endings
    return context, first, second, third, fourth, _label(label, ["A", "B", "C", "D"])


def _pubmedqa(context: Any, question: str, decision: str) -> tuple[str, ...]:
    return " ".join(context["contexts"]), question, _label(decision, ["yes", "no", "maybe"])


# Alpaca, the eleventh, has the template of that name.
TASKS = {
    "sst5": Task(
        ("text", "label"),
        ("Sentence",),
        "What is the sentiment?",
        _labelled("very negative", "negative", "neutral", "positive", "very positive"),
    ),
    "qqp": Task(
        ("question1", "question2", "label"),
        ("Q1", "Q2"),
        "Duplicate? Yes/No",
        _labelled("No", "Yes"),
    ),
    "rte": Task(
        ("sentence1", "sentence2", "label"),
        ("Premise", "Hypothesis"),
        "Entailed? Yes/No",
        _labelled("Yes", "No"),
    ),
    "wanli": Task(
        ("premise", "hypothesis", "gold"),
        ("Premise", "Hypothesis"),
        "Entailment, neutral or contradiction?",
        _labelled("entailment", "neutral", "contradiction"),
    ),
    "squad_v2": Task(
        ("context", "question", "answers"),
        ("Context", "Question"),
        "Answer from the context, or with [NoAnswer].",
        _squad,
    ),
    "hellaswag": Task(
        ("ctx", "endings", "label"),
        ("Story", "A", "B", "C", "D"),
        "Which ending (A-D) is most plausible?",
        _hellaswag,
    ),
    "pubmedqa": Task(
        ("context", "question", "final_decision"),
        ("Abstract", "Question"),
        "Yes, no or maybe?",
        _pubmedqa,
    ),
    "xsum": Task(("document", "summary"), ("Article",), "Write a one-sentence summary."),
    "cnn_dailymail": Task(("article", "highlights"), ("Article",), "Summarise concisely."),
    # Its instructions are inside its inputs, and cannot be left out.
    "flan_v2": Task(("inputs", "targets"), ("Instruction",), ""),
}

HUB_SETS: dict[str, tuple[str, str | None]] = {
    "sst5": ("SetFit/sst5", None),
    "qqp": ("nyu-mll/glue", "qqp"),
    "rte": ("nyu-mll/glue", "rte"),
    "wanli": ("alisawuffles/WANLI", None),
    "squad_v2": ("rajpurkar/squad_v2", None),
    "hellaswag": ("Rowan/hellaswag", None),
    "pubmedqa": ("qiaojin/PubMedQA", "pqa_labeled"),
    "xsum": ("EdinburghNLP/xsum", None),
    "cnn_dailymail": ("abisee/cnn_dailymail", "3.0.0"),
    "alpaca": ("tatsu-lab/alpaca", None),
    "flan_v2": ("Open-Orca/FLAN", None),
}
