"""What a text's label is predicted by with no model at all: its words, or just its length."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, SplineTransformer

from probes.corpus import Corpus, Splits
from probes.methods.fitting import Tried, best_on_dev
from probes.methods.labels import Target
from probes.metrics import Floats

TFIDF, LENGTH = "TF-IDF", "length"
_PENALTIES = (0.1, 1.0, 10.0, 100.0, 1000.0)
_MOST_TERMS = 50_000
# A word or a mark. In scripts with no spaces (Thai, Lao, Burmese, Khmer, kana, Han), a character.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_TERM = rf"[^\W{_UNSPACED}]+|\S"


@dataclass(frozen=True)
class Baseline:
    """Tuned and calibrated on dev, as a probe is."""

    tried: Tried
    _raw: Callable[[Sequence[str]], Floats]

    def __call__(self, texts: Sequence[str]) -> Floats:
        return self._raw(texts) * self.tried.scale + self.tried.shift


def fit_baseline(name: str, corpora: Splits[Corpus], target: Target) -> Baseline:
    """A linear model on TF-IDF of words and word pairs, or on a spline of the length's log."""
    if name == TFIDF:
        features = TfidfVectorizer(
            token_pattern=_TERM, ngram_range=(1, 2), sublinear_tf=True, max_features=_MOST_TERMS
        )
    else:
        features = make_pipeline(FunctionTransformer(_lengths), SplineTransformer())
    train = features.fit_transform([sentence.text for sentence in corpora.train.sentences])
    dev = features.transform([sentence.text for sentence in corpora.dev.sentences])

    def candidates() -> Iterator[tuple[Any, Floats]]:
        for c in _PENALTIES:
            model = Ridge(1 / c) if target.is_numeric else LogisticRegression(C=c, max_iter=1000)
            yield model.fit(train, target.labels.train.numpy()), _outputs(model, dev)

    best, tried = best_on_dev(candidates(), target)
    return Baseline(tried, lambda texts: _outputs(best, features.transform(texts)))


def _lengths(texts: Sequence[str]) -> Floats:
    return np.log1p([[len(text)] for text in texts])


def _outputs(model: Any, rows: Any) -> Floats:
    if isinstance(model, Ridge):
        return np.asarray(model.predict(rows)[:, None])
    logits = model.decision_function(rows)
    return np.stack([-logits, logits], 1) / 2 if logits.ndim == 1 else np.asarray(logits)
