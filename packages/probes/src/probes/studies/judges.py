"""What scores a steered reply. It is never the probe, which its own direction would fool."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import ArrayLike

from probes._common.devices import resolve_device
from probes._common.errors import InputError, check_choice, note
from probes._common.files import PathLike
from probes._common.stored import read_json
from probes.features import loading
from probes.methods import labels
from probes.methods.baselines import TFIDF, fit_baseline
from probes.metrics import Floats, central
from probes.ranking import AUROC, SPEARMAN, STATISTICS, Labels, probabilities
from probes.readers.corpora import read_corpus
from probes.readers.records import Data
from probes.readers.splitting import split_corpus
from probes.results import ResultBuilder
from probes.saved.storage import Settings

Scoring = Callable[[Sequence[str]], ArrayLike]


class ReplyJudge(NamedTuple):
    name: str
    score: Scoring
    doubt: str = ""  # why its scores show nothing, if so


def word_judge(
    run: ResultBuilder, folder: PathLike, data: Data | None, settings: Settings, towards: str | None
) -> ReplyJudge:
    """The TF-IDF baseline, fitted again, since its vocabulary is too near the data to be saved."""
    record = Path(folder).expanduser() / "result.json"
    known = read_json(record, "details")["details"].get("labelled", {}) if record.is_file() else {}
    if data is None and Path(known.get("file", "")).is_file():
        data = known["file"]
    if data is None:
        raise InputError(
            f"The replies need a judge, and the file that {folder} was trained on is not at hand. "
            "Give it with --data, or name a text classifier with --judge."
        )
    label = known.get("label") or (None if settings.label == "label" else settings.label)
    corpus = read_corpus(data, label=label, text_column=known.get("text_column"))
    is_numeric = not settings.classes
    corpora, _ = split_corpus(corpus, labels.strata(corpus, is_numeric), run.seed)
    target = labels.text_target(settings.label, corpora, is_numeric)
    name = f"{TFIDF} fitted to {corpus.path.name}"
    gold, own = target.labels.test.numpy(), 0
    if towards is not None:
        check_choice(f"class in {corpus.path} named", towards, target.classes[: target.known])
        own = target.classes.index(towards)
        gold = gold == own
    fitted = fit_baseline(TFIDF, corpora, target)

    def score(texts: Sequence[str]) -> Floats:
        return (fitted(texts) if is_numeric else probabilities(fitted(texts)))[:, own]

    found = score([sentence.text for sentence in corpora.test.sentences])
    return ReplyJudge(name, score, _doubt(run, found, gold, is_numeric=is_numeric))


def _doubt(run: ResultBuilder, found: Floats, gold: Labels, *, is_numeric: bool) -> str:
    """A judge that cannot tell its own held-out rows apart is moved by any change of words."""
    metric, chance = (SPEARMAN, 0.0) if is_numeric else (AUROC, 0.5)
    outputs = found[:, None] if is_numeric else np.stack([-found, found], 1)
    rows = np.arange(len(gold))
    resampled = run.bootstrap(len(rows)).resampled(STATISTICS[metric], outputs, gold, rows)
    low, high = central(resampled) if np.isfinite(resampled).any() else (chance, chance)
    quality = f"{metric} on {len(rows):,} held-out rows is {low:.3f} to {high:.3f} (95% interval)"
    if low > chance:
        run.notes.append(f"The judge's {quality}.")
        return ""
    return f"The judge may be no better than chance: its {quality}. Name a classifier with --judge."


def model_judge(name: str, label: str | None, device: str) -> ReplyJudge:
    """A Hugging Face text classifier's probability of `label`, or its one output."""
    config = loading.load(transformers.AutoConfig, name, "config")
    classes = [str(config.id2label[n]).lower() for n in range(config.num_labels)]
    if len(classes) > 1 and str(label).lower() not in classes:
        raise InputError(
            f"{name} has no class {label!r}. Choose one with --judge-class: {', '.join(classes)}."
        )
    tokenizer = loading.load_tokenizer(name, None)
    model = loading.load_weights(transformers.AutoModelForSequenceClassification, name)
    model = model.to(resolve_device(device)).eval()

    @torch.no_grad()
    def score(text: str) -> float:
        inputs = tokenizer(text or ".", return_tensors="pt", truncation=True).to(model.device)
        if inputs.encodings and inputs.encodings[0].overflowing:
            note(f"A reply is too long for {name}, which judges only its start.")
        logits = model(**inputs).logits[0].float()
        if len(classes) == 1:
            return float(logits[0])
        return float(logits.softmax(0)[classes.index(str(label).lower())])

    return ReplyJudge(name, lambda texts: np.array([score(text) for text in texts]))
