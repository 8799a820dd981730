"""Collecting a study's scores into a result."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probes.corpus import Corpus
from probes.method.scoring import Bootstrap, Tally
from probes.results import Result, Score


class Ledger:
    def __init__(self, seed: int) -> None:
        self.seed = int(seed)  # torch refuses NumPy's integers
        self.scores: list[Score] = []
        self.notes: list[str] = []
        self.details: dict[str, Any] = {}
        self.arrays: dict[str, NDArray[Any]] = {}
        self._started = time.monotonic()
        self._bootstrap: Bootstrap | None = None

    def add(self, target: str, metric: str, condition: str, tally: Tally, **fields: Any) -> None:
        """With its interval. A score that no sentence can earn is left out."""
        if tally.value is None:
            return
        self._bootstrap = self._bootstrap or Bootstrap(len(tally.earned), self.seed)
        low, high = self._bootstrap.interval(tally)
        self.scores.append(
            Score(target, metric, condition, tally.value, low=low, high=high, **fields)
        )
        self.arrays[self.scores[-1].key] = np.stack([tally.earned, tally.possible], dtype="f4")

    def result(
        self, command: str, model: str, data: dict[str, dict[str, Any]], settings: Mapping[str, Any]
    ) -> Result:
        minutes = (time.monotonic() - self._started) / 60
        notes, settings = list(dict.fromkeys(self.notes)), {**settings, "seed": self.seed}
        return Result(
            command, model, settings, data, self.scores, notes, minutes, self.details, self.arrays
        )


def described(corpora: Mapping[str, Corpus]) -> dict[str, dict[str, Any]]:
    return {
        split: {
            "path": str(corpus.path),
            "sentences": len(corpus.sentences),
            "words": sum(corpus.lengths),
            "overlap": corpus.overlap,
            "digest": corpus.digest(),
        }
        for split, corpus in corpora.items()
    }
