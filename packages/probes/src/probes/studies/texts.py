"""`classify` on labelled texts, pairs or chats: a probe on every layer, and the best kept."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from probes._common.devices import resolve_device
from probes._common.errors import InputError, check_choice
from probes._common.progress import with_progress
from probes.corpus import Corpus, Splits
from probes.features.activations import (
    Controls,
    Features,
    kind_of,
    load_features,
    load_transformer,
    resolve_settings,
)
from probes.features.cache import LayerFile
from probes.features.encoding import Encoded, TextEncoder
from probes.features.models import TextModel
from probes.features.options import ProbeKind
from probes.features.templates import TRANSCRIPT, ChatTemplate
from probes.methods import labels
from probes.methods.attention import TokenRows
from probes.methods.baselines import LENGTH, TFIDF, Baseline, fit_baseline
from probes.methods.controls import baselines
from probes.methods.fitting import Trained, fit_probe
from probes.methods.labels import Target
from probes.methods.leace import Erased, fit_erasers
from probes.methods.linear import directions
from probes.methods.rows import Rows
from probes.ranking import FPR, thresholds
from probes.results import MODEL, Result, ResultBuilder
from probes.saved.identity import Identity
from probes.saved.probe import Probe
from probes.saved.scoring import Scorer
from probes.saved.storage import Settings, Stored
from probes.studies.judging import SECOND_SET, Judge
from probes.studies.probing import Probing, add_description_length, breakdown

_USUALLY_POSITIVE = ("1", "true", "yes", "positive", "pos")


class TextTask(NamedTuple):
    label: str | None
    text_column: str | None
    positive: str | None
    second: Corpus | None  # a data set that the finished probe is also scored on


def classify(
    run: ResultBuilder,
    probing: Probing,
    corpora: Splits[Corpus],
    controls: Controls,
    task: TextTask,
) -> Result:
    kind = _kind(run, probing, corpora, controls, task)
    probing, name = dataclasses.replace(probing, probe=kind), task.label or "label"
    _positive(labels.text_target(name, corpora, kind == "ridge"), task.positive)
    options = dataclasses.replace(probing.options, unit="token" if kind == "attention" else "text")
    model, second = None, None
    if kind_of(probing.model) == "transformer":
        model = load_transformer(probing.model, "classify", options)
        options = resolve_settings(model, corpora.train, options)
        if kind == "attention" and options.pooling in ("first", "last"):
            raise InputError("An attention probe weighs many tokens. Choose another --pooling.")
        if task.second:  # now, so that no mistake in it waits until the model has run
            corpus, encoded, notes = TextEncoder(model, options).corpus(task.second)
            second, run.notes = (corpus, encoded), run.notes + notes
        run.notes += _on_plain_text(model, corpora.train) or _on_plain_text(model, task.second)
    features = load_features(model or probing.model, corpora, options)
    run.notes += features.notes
    study = _Study(run, probing, features, task)
    stored = study.stored(model, task.text_column) if model else None
    if model and stored and second:
        study.score_second_set(Scorer(stored, model), *second)
    study.add_controls(controls)
    run.describe(features.corpora._asdict() | ({SECOND_SET: second[0]} if second else {}))
    run.settings |= {"format": corpora.train.format, "protocol": probing.protocol, "probe": kind}
    run.settings |= {"seeds": 1 + len(study.best.other_seeds), "rows": corpora.train.form}
    run.settings |= controls.settings() | features.settings()
    result = run.build(features.name, unit="sentence", label=name)
    if not (model and stored):
        return result
    model.release()
    given = probing.model if model.given is not None else None
    return dataclasses.replace(result, probe=Probe(stored, given, options.dtype, options.device))


def _kind(
    run: ResultBuilder,
    probing: Probing,
    corpora: Splits[Corpus],
    controls: Controls,
    task: TextTask,
) -> ProbeKind:
    """The probe that suits the labels. Refuses whatever does not go with it."""
    kind = probing.probe
    if kind != "ridge" and labels.are_numbers(corpora.train):
        if kind != "linear":
            raise InputError(
                f"The labels are numbers, and {kind} needs classes. Use --probe ridge."
            )
        kind = "ridge"
        run.notes.append("The labels are numbers, so the probe is ridge regression.")
    for own in [corpora, *([corpora._replace(test=task.second)] if task.second else [])]:
        labels.check_sentence_labels(own, task.label, is_numeric=kind == "ridge")
    if "control-task" in controls.names:
        raise InputError("control-task needs a label for each word, and these label sentences.")
    if kind in ("ridge", "attention") and {"description-length", "erasure"} & set(controls.names):
        raise InputError(f"Of the controls, the {kind} probe takes only random-weights.")
    if kind == "attention" and controls.vectors:
        raise InputError("An attention probe needs a model's tokens. Leave out --vectors.")
    if kind_of(probing.model) != "transformer" and (task.second or kind == "attention"):
        raise InputError("A second set and an attention probe need a model, not vectors or arrays.")
    return kind


def _positive(target: Target, name: str | None) -> int | None:
    """Of two classes, the one to detect: the named one, the usual one, or else the rarer."""
    classes = target.classes[: target.known]
    if len(classes) != 2:
        if name is not None:
            raise InputError("--positive names one of two classes, and these labels are not two.")
        return None
    if name is None:
        return next((n for n, own in enumerate(classes) if own.lower() in _USUALLY_POSITIVE), 1)
    name = str(name) if str(name) in classes else str(name).lower()
    check_choice("class", name, classes)
    return classes.index(name)


def _on_plain_text(model: TextModel, corpus: Corpus | None) -> list[str]:
    if corpus is None or corpus.format != "table" or not model.tokenizer.chat_template:
        return []
    if corpus.form == "chats" or _template(model).opens(corpus.sentences[0].text):
        return []
    return [
        f"{corpus.path.name} went to this chat model with no template. "
        "--chat makes each text a user's turn."
    ]


def _form(model: TextModel, train: Corpus) -> str:
    """Text that is already templated is chats too, so the probe's later rows get the template."""
    template = _template(model)
    count = sum(bool(template.turns_in(own.text)) for own in train.sentences)
    return "chats" if train.form == "texts" and count > len(train.sentences) / 2 else train.form


def _template(model: TextModel) -> ChatTemplate:
    return ChatTemplate(model.tokenizer, model.tokenizer.chat_template)


class _Study:
    """Making one trains the model's probes and the baselines, and scores them on test."""

    def __init__(
        self, run: ResultBuilder, probing: Probing, features: Features, task: TextTask
    ) -> None:
        self.run, self.probing, self.features = run, probing, features
        corpora, name = features.corpora, task.label or "label"
        self.target = target = labels.text_target(name, corpora, probing.probe == "ridge")
        self.positive = _positive(target, task.positive)
        gold = target.labels.test.numpy()
        self.judge = Judge(run, name, target, self.positive, corpora.test, gold)
        self.layer, self.best = self._sweep(features, MODEL, "Training probes")
        self.baselines: Mapping[str, Baseline] = {
            own: fit_baseline(own, corpora, target) for own in (TFIDF, LENGTH)
        }
        self._add_baselines(self.judge, corpora.test)
        if not target.is_numeric:
            for condition, predicted in baselines(target, corpora, by_sentence=True).items():
                self.judge.add_guesses(condition, predicted[0])
            predicted = self.best.test.argmax(1)[None]
            run.details["breakdowns"] = {name: breakdown(target, predicted, features)}
            run.notes += [*target.notes_on_unseen(), *self._on_threshold()]
        run.details["test"] = self.judge.findings(self.best.test) | {"classes": target.classes}
        run.settings["positive"] = None if self.positive is None else target.classes[self.positive]

    def stored(self, model: TextModel, text_column: str | None) -> Stored:
        target, options, threshold = self.target, self.features.options, None
        if self.positive is not None:
            threshold = float(thresholds(self.best.dev, target.labels.dev.numpy())[self.positive])
        settings = Settings(
            kind=self.probing.probe,
            model=model.source,
            layer=self.layer,
            pooling=options.pooling,
            feed=options.feed,
            form=_form(model, self.features.corpora.train),
            template=model.tokenizer.chat_template or TRANSCRIPT,
            label=target.name,
            classes=list(target.classes[: target.known]),
            positive=self.run.settings["positive"],
            threshold=threshold if threshold is not None and np.isfinite(threshold) else None,
            negatives=self._negatives,
            text_column=text_column,
        )
        train = _rows(self.features, self.layer).train
        steering = directions(train, target.labels.train, target.known)
        return Stored(settings, self.best.readout, Identity.of(model, self.layer), *steering)

    def score_second_set(self, scorer: Scorer, corpus: Corpus, encoded: list[Encoded]) -> None:
        """With the probe as it is saved. Nothing is fitted to this set."""
        corpora = self.features.corpora._replace(test=corpus)
        target = labels.text_target(SECOND_SET, corpora, self.target.is_numeric)
        gold, outputs = target.labels.test.numpy(), scorer.outputs(encoded)
        judge = Judge(self.run, SECOND_SET, target, self.positive, corpus, gold)
        judge.add(MODEL, outputs, self.best.dev, layer=self.layer, variant=self.best.variant)
        self._add_baselines(judge, corpus)
        self.run.notes += [own for own in target.notes_on_unseen() if " test " in own]
        self.run.details[SECOND_SET] = judge.findings(outputs) | {"classes": target.classes}

    def add_controls(self, controls: Controls) -> None:
        run, target = self.run, self.target
        for condition, other in controls.features(self.features, run.seed):
            self._sweep(other, condition, f"Probing {condition}")
            run.notes += other.notes
        if "description-length" in controls.names:
            best = {target.name: self.layer}
            add_description_length(run, self.probing, self.features, [target], best)
        if "erasure" in controls.names:
            rows = self.features.layer(self.layer)
            erasers = fit_erasers(rows.train, target.labels.train, run.seed)
            for condition, eraser in zip(
                ("concept erased", "random erasure"), erasers, strict=True
            ):
                trained = self._fit(Splits(*(Erased(own, eraser) for own in rows)))
                self._add(condition, self.layer, trained, is_selected=True)
            run.notes.append(
                "The language-modelling loss under erasure is not measured: that needs a label for "
                "each word. `probes steer` shows what removing the direction does."
            )

    def _sweep(self, features: Features, condition: str, label: str) -> tuple[int, Trained]:
        """One layer is in memory at a time. Returns the one with the lowest loss on dev."""
        fits = {n: self._fit(_rows(features, n)) for n in with_progress(label, features.layers)}
        best = min(fits, key=lambda layer: fits[layer].loss)
        for layer, trained in fits.items():
            self._add(condition, layer, trained, is_selected=layer == best)
        return best, fits[best]

    def _fit(self, rows: Splits[Rows]) -> Trained:
        probing, seeds = self.probing, self.probing.seeds_from(self.run.seed)
        device = resolve_device(probing.options.device)
        # The caller may have switched gradients off for good, and the attention probe needs them.
        with torch.inference_mode(False), torch.no_grad():
            return fit_probe(probing.probe, rows, self.target, seeds, device)

    def _add(self, condition: str, layer: int, trained: Trained, *, is_selected: bool) -> None:
        spread = None
        if trained.other_seeds:
            gold, runs = self.target.labels.test.numpy(), (trained.test, *trained.other_seeds)
            spread = float(np.std([(own.argmax(1) == gold).mean() for own in runs], ddof=1))
        fields = {"layer": layer, "variant": trained.variant, "steps": trained.steps}
        fields |= {"selected": is_selected, "spread": spread}
        self.judge.add(condition, trained.test, trained.dev, **fields)

    def _add_baselines(self, judge: Judge, corpus: Corpus) -> None:
        texts = [sentence.text for sentence in corpus.sentences]
        for condition, baseline in self.baselines.items():
            judge.add(condition, baseline(texts), baseline.tried.dev)

    @property
    def _negatives(self) -> int | None:
        dev = self.target.labels.dev
        return None if self.positive is None else int((dev != self.positive).sum())

    def _on_threshold(self) -> list[str]:
        if self.positive is None or (count := self._negatives or 0) >= 1 / FPR:
            return []
        return [
            f"Dev has only {count} rows that are not {self.target.classes[self.positive]}, too few "
            "to place 1% false positives. The threshold lies above them all."
        ]


def _rows(features: Features, layer: int) -> Splits[Rows]:
    if features.tokens is None:
        return features.layer(layer)
    return Splits(*(TokenRows(LayerFile(entry, layer), sizes) for entry, sizes in features.tokens))
