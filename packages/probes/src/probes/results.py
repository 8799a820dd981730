"""What a study returns, how it is collected, and how it is stored."""

import csv
import dataclasses
import io
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from probes._common.columns import spreadsheet_text
from probes._common.errors import InputError, check_at_least, first_line
from probes._common.files import PathLike, write_bytes, write_text
from probes._common.stored import read_json, stamped, to_json
from probes.corpus import Corpus
from probes.metrics import Bootstrap, Counts, Ints, accuracy, macro_f1

MODEL = "model"  # the condition of the thing studied; every other is a baseline or a control
MACRO_F1 = "macro F1"
RESULT_FILES = {"result.json", "scores.csv", "arrays.safetensors", "index.html", "figures"}
PROBE_FOLDER = "probe"
_APART = ("arrays", "probe")  # a result's fields that result.json does not hold


@dataclass(frozen=True)
class Score:
    """One figure on the test split, and one row of scores.csv.

    Attributes:
        target: What was predicted, such as `root`, `distance` or a label's column.
        metric: Such as `accuracy`, `macro F1` or `UUAS`.
        condition: `model`, or a baseline or control. In a comparison, the later run.
        value: Accuracies are fractions. In a comparison, the difference.
        layer: None for a baseline. Layer 0 is the embeddings.
        variant: A probe's rank or penalty, an attention head, an offset, or a steering strength.
        low: The lower end of a 95% bootstrap interval over test sentences.
        high: Its upper end.
        spread: The standard deviation over seeds.
        dev: The same score on the dev split.
        steps: How long the probe was trained.
        selected: Whether this is the row that stands for its target, metric and condition.
    """

    target: str
    metric: str
    condition: str
    value: float
    layer: int | None = None
    variant: str = ""
    low: float | None = None
    high: float | None = None
    spread: float | None = None
    dev: float | None = None
    steps: int | None = None
    selected: bool = True

    @property
    def key(self) -> str:
        """This score's name in `Result.arrays`."""
        return f"{self.target}|{self.metric}|{self.condition}|{self.layer}|{self.variant}"


@dataclass(frozen=True)
class Result:
    """What a study found.

    Attributes:
        command: The study's name.
        model: The name of what was probed.
        settings: The options that it ran with.
        data: Each split's path, size, overlap and digest.
        scores: Every score of the model, its baselines and its controls.
        notes: What was left out, guessed or is doubtful.
        minutes: How long it took.
        details: Breakdowns, and the examples that the page draws.
        arrays: Probes and attention maps, and under a score's `key` its credit earned and possible
            in each test sentence (for macro F1, each row's sentence, label and predictions).
        probe: The best `Probe`, from `classify` on texts or chats. `load_probe` reads it back.
    """

    command: str
    model: str
    settings: dict[str, Any]
    data: dict[str, dict[str, Any]]
    scores: list[Score]
    notes: list[str]
    minutes: float
    details: dict[str, Any] = field(default_factory=dict, repr=False)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict, repr=False, compare=False)
    probe: Any = field(default=None, repr=False, compare=False)

    @property
    def keeps_overlap(self) -> bool:
        """Whether it scored what an earlier split has too, as every run of 0.1.0 did."""
        return bool(self.settings.get("keep_overlap", True))

    def rows(self, **fields: Any) -> list[Score]:
        """Return the scores that match, as in `rows(target="root", condition="model")`.

        Args:
            **fields: Attributes of `Score`, with the values wanted.
        """
        return [s for s in self.scores if all(getattr(s, k) == v for k, v in fields.items())]

    def best(self, target: str, metric: str | None = None, condition: str = MODEL) -> Score:
        """Return the score at the selected layer, or raise `KeyError` if there is none.

        Args:
            target: What was predicted.
            metric: By default, the target's main one.
            condition: `model`, or a baseline or control.
        """
        for score in self.rows(target=target, condition=condition, selected=True):
            if metric in (None, score.metric):
                return score
        raise KeyError(f"There is no {metric or 'score'} for {target!r} under {condition!r}.")


class ResultBuilder:
    """Collects a result while its study runs."""

    def __init__(self, command: str, seed: int, **settings: Any) -> None:
        check_at_least(0, seed=seed)
        self.command, self.seed = command, int(seed)  # torch refuses NumPy's integers
        self.settings = settings
        self.data: dict[str, dict[str, Any]] = {}
        self.scores: list[Score] = []
        self.notes: list[str] = []
        self.details: dict[str, Any] = {}
        self.arrays: dict[str, NDArray[Any]] = {}
        self._started = time.monotonic()
        self._bootstraps: dict[int, Bootstrap] = {}

    def bootstrap(self, sentences: int) -> Bootstrap:
        if sentences not in self._bootstraps:
            self._bootstraps[sentences] = Bootstrap(sentences, self.seed)
        return self._bootstraps[sentences]

    def add(
        self,
        target: str,
        metric: str,
        condition: str,
        counts: Counts,
        **fields: Any,
    ) -> None:
        """With its interval. A score that no sentence can earn is left out."""
        if counts.value is None:
            return
        low, high = self.bootstrap(len(counts.earned)).interval(counts)
        score = Score(target, metric, condition, counts.value, low=low, high=high, **fields)
        self.scores.append(score)
        self.arrays[score.key] = np.stack([counts.earned, counts.possible], dtype="f4")

    def add_predictions(
        self,
        target: str,
        condition: str,
        predicted: Ints,
        labels: Ints,
        group: Ints,
        **fields: Any,
    ) -> None:
        """Accuracy and macro F1. The arrays are those of `metrics.accuracy`."""
        self.add(target, "accuracy", condition, accuracy(predicted, labels, group), **fields)
        f1 = float(np.mean([macro_f1(one, labels) for one in predicted]))
        place = {name: fields[name] for name in ("layer", "selected") if name in fields}
        self.scores.append(score := Score(target, MACRO_F1, condition, f1, **place))
        if score.selected and condition == MODEL:
            # F1 is no sum over sentences, so `compare` needs the predictions themselves.
            self.arrays[score.key] = np.stack([group, labels, *predicted], dtype=np.int32)

    def describe(self, corpora: Mapping[str, Corpus]) -> None:
        for split, corpus in corpora.items():
            self.data[split] = {
                "path": str(corpus.path),
                "sentences": len(corpus.sentences),
                "words": sum(corpus.lengths),
                "overlap": corpus.overlap,
                "digest": corpus.digest(),
            }

    def build(self, model: str, **settings: Any) -> Result:
        settings = self.settings | settings | {"seed": self.seed}
        minutes = (time.monotonic() - self._started) / 60
        found = self.scores, distinct(self.notes), minutes, self.details, self.arrays
        return Result(self.command, model, settings, self.data, *found)


def load_result(folder: PathLike) -> Result:
    """Return the result that a command saved.

    Args:
        folder: The command's `--out`.

    Raises:
        InputError: It holds no result, a damaged one, or one from a newer release.
    """
    path = Path(folder).expanduser()
    if not (path / "result.json").is_file():
        raise InputError(f"{path} has no result.json. Give the --out folder of a finished run.")
    names = [own.name for own in dataclasses.fields(Result) if own.name not in _APART]
    stored = read_json(path / "result.json", *names)
    try:
        stored["scores"] = [Score(**row) for row in stored["scores"]]
        arrays = safetensors.numpy.load_file(path / "arrays.safetensors")
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Run it again.") from error
    return Result(**{name: stored[name] for name in names}, arrays=arrays)


def write_result(result: Result, folder: Path) -> None:
    """result.json comes last, so a folder that has it is whole."""
    arrays = {name: np.ascontiguousarray(array) for name, array in result.arrays.items()}
    write_bytes(folder / "arrays.safetensors", safetensors.numpy.save(arrays))
    rows = [{"model": result.model, **vars(score)} for score in result.scores]
    write_csv(folder / "scores.csv", rows)
    stored = {name: value for name, value in vars(result).items() if name not in _APART}
    write_json(folder / "result.json", stored | {"scores": [vars(s) for s in result.scores]})


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    write_text(path, to_json(stamped(value, "torch", "transformers"), allow_nan=False))


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0] if rows else ())
    writer.writerows([cell(value) for value in row.values()] for row in rows)
    write_bytes(path, text.getvalue().encode())


def cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    return spreadsheet_text(value) if isinstance(value, str) else value


def is_same_job(record: Path, job: Mapping[str, Any], *, overwrite: bool) -> bool:
    """False if there is nothing to resume. Another job's record is refused, with what differs."""
    if not record.exists():
        return False
    stored, given = read_json(record, "job")["job"], json.loads(to_json(job))
    changed = sorted(name for name in stored | given if stored.get(name) != given.get(name))
    if changed and not overwrite:
        raise InputError(
            f"{record.parent} holds a run that differs in: {', '.join(changed)}. Give the same to "
            "resume it, choose another --out, or pass --overwrite to start again."
        )
    return not changed


def distinct(values: Iterable[Any]) -> list[Any]:
    """In order of first appearance."""
    return list(dict.fromkeys(values))
