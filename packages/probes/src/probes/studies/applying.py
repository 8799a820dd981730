"""`apply`: a saved probe's score for each row of a file, which is read a chunk at a time."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from probes._common.errors import InputError
from probes._common.progress import progress_bar
from probes.corpus import Sentence
from probes.metrics import Floats
from probes.ranking import FPR, log_odds, probabilities
from probes.results import cell
from probes.saved.scoring import CHUNK, Scorer
from probes.saved.storage import Settings

HIGHEST, LOWEST = 30, 10  # rows that the page shows


@dataclass(frozen=True)
class Applied:
    """What `apply` found. Each row's score is in its predictions.csv.

    Attributes:
        rows: How many were scored.
        predicted: How many of them got each class.
        flagged: How many lie above the probe's threshold, if it has one.
        notes: What was left out or is doubtful.
    """

    rows: int
    predicted: dict[str, int]
    flagged: int | None
    notes: list[str]


class Token(NamedTuple):
    text: str
    value: float | None  # what it alone gives, as log odds or a number. None if it is not read
    share: float  # of attention, where an equal share is 1


class Shown(NamedTuple):
    line: int
    fields: dict[str, Any]  # its row of predictions.csv
    tokens: list[Token]


def apply(
    scorer: Scorer, rows: Callable[[], Iterator[Sentence]], path: Path, start: Callable[[], Path]
) -> tuple[Applied, list[Shown]]:
    """Reads `rows` twice, so that a bad one is found before the model loads or `start` is called.

    Returns the counts, and the rows that the page shows, from the highest score down.
    """
    settings, encoder, count, skipped = scorer.stored.settings, scorer.encoder, 0, []
    has_ids = False
    for sentence in rows():
        count, has_ids = count + 1, has_ids or sentence.key is not None
        skipped += [sentence.line] * (encoder.fitting(sentence, path) is None)
    if count == len(skipped):
        raise InputError(f"{path} holds no row{' that fits the model' * bool(count)}.")
    notes, predicted, flagged = scorer.notes(path.name, count, skipped), Counter[str](), 0
    if settings.negatives and settings.negatives < 1 / FPR:
        notes.append(
            f"The threshold was set on only {settings.negatives} rows that are not "
            f"{settings.positive}, so it may pass far more than 1% of those."
        )
    scorer.checked  # noqa: B018 (a wrong model must not move earlier results aside)
    kept: list[tuple[float, Sentence, Floats]] = []
    names = list(_fields(settings, np.zeros(max(len(settings.classes), 1))))
    header = ["line", *["id"] * has_ids, *names, "text"]
    with (
        (start() / "predictions.csv").open("w", encoding="utf-8", newline="") as file,
        progress_bar("Scoring", count) as advance,
    ):
        writer = csv.DictWriter(file, header, extrasaction="ignore")
        writer.writerow({name: cell(name) for name in header})
        for sentence, outputs in _scored(scorer, rows(), path):
            fields = {} if outputs is None else _fields(settings, outputs)
            row = {"line": sentence.line, "id": sentence.key, **fields, "text": sentence.text}
            writer.writerow({name: cell(value) for name, value in row.items()})
            advance(1)
            if outputs is not None:
                predicted.update([fields["prediction"]] * bool(settings.classes))
                flagged += fields.get("flagged", 0)
                kept.append((float(_values(settings, outputs, outputs)), sentence, outputs))
                kept = _extremes(kept) if len(kept) > CHUNK else kept
    counts = {name: predicted[name] for name in settings.classes}
    found = Applied(count - len(skipped), counts, flagged if "flagged" in names else None, notes)
    return found, _shown(scorer, _extremes(kept), path)


def _scored(
    scorer: Scorer, rows: Iterator[Sentence], path: Path
) -> Iterator[tuple[Sentence, Floats | None]]:
    while chunk := list(itertools.islice(rows, CHUNK)):
        encoded = [scorer.encoder.fitting(sentence, path) for sentence in chunk]
        outputs = iter(scorer.outputs([own for own in encoded if own]))
        yield from zip(chunk, (next(outputs) if own else None for own in encoded), strict=True)


def _fields(settings: Settings, outputs: Floats) -> dict[str, Any]:
    if not settings.classes:
        return {"prediction": float(outputs[0])}
    chances = dict(zip(settings.classes, probabilities(outputs).tolist(), strict=True))
    best = settings.classes[outputs.argmax()]
    fields = {"prediction": best, "score": chances[settings.positive or best]}
    if settings.threshold is not None:
        fields["flagged"] = int(_values(settings, outputs, outputs) > settings.threshold)
    return fields if settings.positive else fields | {f"p({k})": v for k, v in chances.items()}


def _values(settings: Settings, outputs: Floats, whole: Floats) -> Floats:
    """Numbers, or log odds of the positive class, or else of the one that the `whole` row gets."""
    if not settings.classes:
        return outputs[..., 0]
    own = settings.classes.index(settings.positive) if settings.positive else int(whole.argmax())
    return log_odds(outputs)[..., own]


def _extremes(rows: list[tuple[float, Sentence, Floats]]) -> list[tuple[float, Sentence, Floats]]:
    ranked = sorted(rows, key=lambda row: -row[0])
    return ranked[:HIGHEST] + ranked[HIGHEST:][-LOWEST:]


def _shown(scorer: Scorer, rows: list[tuple[float, Sentence, Floats]], path: Path) -> list[Shown]:
    settings, shown = scorer.stored.settings, []
    spelt = [scorer.encoder.spell(sentence, path) for _, sentence, _ in rows]
    by_token = scorer.token_outputs([own.encoded for own in spelt])
    for (_, sentence, whole), own, (outputs, shares) in zip(rows, spelt, by_token, strict=True):
        is_one = settings.pooling in ("first", "last")  # then each is coloured as if it were that
        is_read = (own.said | own.encoded.pooled) if is_one else own.encoded.pooled
        values, tokens, done = _values(settings, outputs, whole), [], 0
        for place, (_, stop) in enumerate(own.offsets):
            if stop > done:  # several tokens may spell one character
                text, done = own.text[done:stop], stop
                if place < len(values) and is_read[place]:
                    share = 1.0 if is_one else shares[place] * is_read.sum()
                    tokens.append(Token(text, float(values[place]), float(share)))
                else:
                    tokens.append(Token(text, None, 0))
        shown.append(Shown(sentence.line, _fields(settings, whole), tokens))
    return shown
