"""The chance that an answer is right: how clearly it was drawn, calibrated on validation."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, FiniteFloat
from scipy.optimize import minimize
from scipy.special import expit, logit

from framecast.codecs import Array
from framecast.dataset import ClipDataset, subsample
from framecast.generate import predictions
from framecast.novelty import Detector, fit_detectors, novelty
from psvit import PSViT

_MOST_EXAMPLES, _BINS, _CURVE_POINTS = 3000, 10, 20
_SUREST = 0.995
_NOVELTY_DECAY = 4  # so that an input half as far again as the limit keeps a seventh


class Calibration(BaseModel, extra="forbid"):
    """Platt scaling of the answer codec's certainty, lowered for unfamiliar input."""

    slope: FiniteFloat
    intercept: FiniteFloat
    examples: int
    detectors: list[Detector]

    @classmethod
    def fit(cls, model: PSViT, train: ClipDataset, val: ClipDataset) -> Self:
        found = predictions(model, val, subsample(range(len(val)), _MOST_EXAMPLES))
        read = [(one.certainty, one.judged.merit == 1) for one in found if one.answer is not None]
        slope, intercept = platt(*np.array(read, float).reshape(-1, 2).T)
        detectors = fit_detectors(train, val)
        return cls(slope=slope, intercept=intercept, examples=len(read), detectors=detectors)

    def confidence(self, clips: ClipDataset, certainties: Sequence[float | None]) -> Array:
        """For every example. Its certainty is None where its answer is unreadable."""
        right = expit(self.slope * _log_odds(np.array(certainties, float)) + self.intercept)
        beyond = (novelty(self.detectors, clips, range(len(clips))) - 1).clip(0)
        return np.asarray(np.nan_to_num(right * np.exp(-_NOVELTY_DECAY * beyond)).round(4))


def platt(certainties: Array, is_right: Array) -> tuple[float, float]:
    """A weak prior keeps the line near the identity where examples are few, or all are right."""
    scores, signs = _log_odds(certainties), 2 * is_right - 1

    def loss(line: Array) -> float:
        prior = (line[0] - 1) ** 2 + line[1] ** 2 / 4
        return float(np.logaddexp(0, -signs * (line[0] * scores + line[1])).sum() + prior)

    slope, intercept = minimize(loss, np.array([1.0, 0]), bounds=[(0, None), (None, None)]).x
    return round(float(slope), 3), round(float(intercept), 3)


def _log_odds(certainties: Array) -> Array:
    return np.asarray(logit(certainties.clip(1 - _SUREST, _SUREST)))


def reliability(confidence: Array, is_right: Array) -> dict[str, Any]:
    """The expected calibration error, and the accuracy at each `--min-confidence`."""
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    error = np.abs(np.bincount(bins, confidence - is_right)).sum() / len(bins)
    shares = np.arange(_CURVE_POINTS) / _CURVE_POINTS
    curve = [
        {
            "min_confidence": least,
            "answered": float((confidence >= least).mean()),
            "accuracy": 100 * float(is_right[confidence >= least].mean()),
        }
        for least in np.unique(np.quantile(confidence, shares, method="lower")).tolist()
    ]
    return {"ece": float(error), "mean": float(confidence.mean()), "curve": curve}
